"""Does each head do the job that the paper gives it, and are those heads all that the search needs?"""

from collections.abc import Callable
from pathlib import Path

from agents import run_folder
from agents.circuits import analyze
from agents.circuits.anatomy import head_name
from agents.circuits.completeness import WholeCircuit
from agents.circuits.findings import MOST_NAMED
from agents.circuits.report import CIRCUIT_FILE
from agents.families.loading import folder_of
from training.studies.measures import circuit_of
from training.studies.study import Check, Result, Run, Study, on_both, seeds
from tree_tasks.storage.files import read_json

GROUPS = ("paper", "default", "bundled-gpt2", "distilgpt2")
TEXT = """\
{% set analysed = GROUPS | select("in", results) | list %}
{% if analysed %}

## Each head's job

**Every model has history heads and failure heads, and removing either fact causes the mistake that the paper predicts.** In two seeds of the small
model, removing the history also loses games at dead ends, because those heads relay some of the status. The two roles are the whole
circuit only in the small models.

![How the games of `bundled` end when its heads are ablated](../agents/bundled/small/analysis/ablations.png)

`tree-tasks study --only circuits` makes these tables, and [the manual](circuits.md#method) defines the experiments. The first one
removes a role's fact and nothing else. It was found by trying it on `bundled` and `bundled-gpt2`, so the other rows are its test.
The table has the shares of the games that are lost by each mistake. Its last column is the range of success when random
sets of other heads get the same treatment. `bundled-gpt2` stands for seed 0 of `distilgpt2`. [The chat agent](#the-chat-agents-heads) has a section of its own.

| Recipe | Seed | Depth | Fact removed | From heads | Lost by a repeat | Lost at a dead end | As predicted | Controls |
| --- | --- | --- | --- | --- | --- | --- | --- | --- |
{% for recipe in analysed %}
{% for run in results[recipe] %}
{% for circuit in run.get("circuits", []) %}
{% for role, found in circuit.removals.items() %}
{% set lost = [found.predicted_mistake, found.other_mistake] %}
| {{ recipe if loop.first }} | {{ run.recipe.seed if loop.first }} | {{ circuit.depth if loop.first }} | {{ role }} | {{ found.heads | heads }} | {{ estimate(lost[role != "history"]) }} | {{ estimate(lost[role == "history"]) }} | {{ "yes" if found.as_predicted else "**no**" }} | {{ spread(found.controls) }} |
{% endfor %}
{% endfor %}
{% endfor %}
{% endfor %}

The next table has success when all heads but those of the two roles are ablated, and the heads that must be added to reach 0.9 of
the intact success. Its last columns test the paper's account of an exhausted node: when one of its children is freed, the agent should
take that child. An agent that wins under half its games gets no ablated games.

| Recipe | Seed | Depth | Verdict | The two roles alone | Added heads | With them | Picked by every probe seed | Up at an exhausted node | Without the history | Takes a freed child |
| --- | --- | --- | --- | --- | --- | --- | --- | --- | --- | --- |
{% for recipe in analysed %}
{% for run in results[recipe] %}
{% for circuit in run.get("circuits", []) %}
{% set whole, exhausted = circuit.whole_circuit, circuit.exhausted %}
| {{ recipe }} | {{ run.recipe.seed }} | {{ circuit.depth }} | {{ circuit.verdict }} | {{ estimate(whole and whole.roles_alone) }} | {{ added_heads(whole) }} | {{ estimate(whole.success if whole and whole.added else none) }} | {{ stable_heads(circuit) }} | {{ estimate(exhausted and exhausted.up) }} | {{ estimate(exhausted and exhausted.up_without_history) }} | {{ estimate(exhausted and exhausted.freed_child) }} |
{% endfor %}
{% endfor %}
{% endfor %}

`bundled` needs a third head, as seed 4 does.

### Where GPT-2's history heads come from

**Reward recruited the induction heads that pretraining left, and built no new history head.** `python examples/gpt2_heads.py DIR` puts the
pretrained blocks back under the trained output layer, and compares the two on 64 pairs of depth 2 ([its output](results/gpt2_heads.json)).

![distilgpt2's heads before and after reward](results/gpt2_heads.png)

| Head | Attention on earlier moves, before → after (chance 0.07) | Norm of what it writes about the move | Cosine of that, before with after |
| --- | --- | --- | --- |
| L3H10 | 0.96 → 1.00 | 21 → 56 | 0.83 |
| L3H2 | 0.60 → 0.98 | 23 → 68 | 0.81 |
| L3H1 | 0.25 → 0.83 | 5 → 32 | 0.57 |

The heads still copy the earlier move, and training changed how the later layers read that. The Hub's distilgpt2 raises a tried child by
2 nats. With the new output layer alone its blocks lower that child by 5, and after training by 19.
{% endif %}
"""


def circuits(run: Run, folder: Path) -> Result:
    """The run's own analysis, and another at one depth past its training if that was not already."""
    model = run.recipe if run.is_shipped else folder
    recipe = read_json(folder_of(model) / run_folder.RUN_FILE)["recipe"]

    def analysed(name: str, depth: int | None) -> Result:
        path = folder / name / CIRCUIT_FILE
        if not path.exists() or "removals" not in read_json(path):  # Format 1 has none.
            analyze(model, path.parent, depth=depth, seed=run.seed, overwrite=True)
        return circuit_of(path.parent) or {}

    found = [analysed(run_folder.ANALYSIS, None)]
    past_training = max(recipe["depths"]) + 1
    if found[0]["depth"] < past_training:
        found.append(analysed(f"{run_folder.ANALYSIS}-depth{past_training}", past_training))
    return {"circuit": found[0], "circuits": [each | {"timeline": None} for each in found]}


def spread(rates: list[float]) -> str:
    ends = dict.fromkeys(f"{pick(rates):.2f}" for pick in (min, max) if rates)
    return " to ".join(ends) or "-"


def added_heads(whole: WholeCircuit | None) -> str:
    added = whole["added"] if whole else []
    if len(added) > MOST_NAMED:
        return f"{len(added)} heads"
    return "; ".join(f"{head_name(each['head'])} {each['job']}" for each in added) or "-"


def stable_heads(circuit: Result) -> str:
    roles = [role for role in circuit["roles"].values() if role["established"]]
    stable, picked = (sum(len(role[key]) for role in roles) for key in ("stable_heads", "heads"))
    return f"{stable} of {picked}"


def _in_every_seed(holds: Callable[[Result], bool]) -> Check:
    def check(runs: list[Result]) -> tuple[str, bool]:
        count = sum(holds(run["circuits"][0]) for run in runs)
        return f"{count} of {len(runs)} seeds", count == len(runs)

    return check


def fails_as_predicted(circuit: Result) -> bool:
    return [found["as_predicted"] for found in circuit["removals"].values()] == [True, True]


def needs_no_other_head(circuit: Result) -> bool:
    return bool(circuit["whole_circuit"]) and not circuit["whole_circuit"]["added"]


def follows_the_children(circuit: Result) -> bool:
    return bool(circuit["exhausted"] and circuit["exhausted"]["follows_the_children"])


CLAIMS = {
    "Without its history an agent repeats moves, and without the status it goes down at dead ends": (
        "Each removal causes its own mistake and not the other, in every seed",
        fails_as_predicted,
    ),
    "The two roles are the whole circuit": (
        "No head has to be added to them, in any seed",
        needs_no_other_head,
    ),
    "Up wins at an exhausted node because of which children were tried": (
        "A freed child wins instead, in every seed",
        follows_the_children,
    ),
}
STUDY = Study(
    [*seeds(5, "paper", "default"), Run("bundled-gpt2", 0)],
    [
        claim
        for title, (test, holds) in CLAIMS.items()
        for claim in on_both(title, test, ["default"], _in_every_seed(holds))
    ],
    TEXT,
    {"GROUPS": GROUPS, "spread": spread, "added_heads": added_heads, "stable_heads": stable_heads},
    circuits,
    adds=("circuits",),
)
