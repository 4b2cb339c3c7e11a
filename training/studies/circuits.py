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

REPEAT = "smollm2-search-repeat"
GROUPS = ("paper", "default", "bundled-gpt2", "distilgpt2", "bundled-chat", REPEAT)
CHAT_SIZES = {None: (16, 24), 4: (8, 16)}
"""Probes and games, at the usual depth and past training. More would take hours on a CPU."""
TEXT = """\
{% set analysed = GROUPS | select("in", results) | list %}
{% if analysed %}

## Each head's job

`tree-tasks study --only circuits` makes these tables. [circuits.md](circuits.md#method) defines the experiments. The first one
removes a role's fact and nothing else. It was found by trying it on `bundled` and `bundled-gpt2`, so **the other rows are its test.**
The table has the shares of the games that are lost by each mistake. Its last column is the range of success when random
sets of other heads get the same treatment, where a model has other heads.

The pretrained models are analysed at depth 2, and again at one depth past their training. `bundled-gpt2` stands for seed 0 of `distilgpt2`, and
`bundled-chat` for seed 1 of `smollm2-search`. That recipe's other two seeds were trained again for this page, as `{{ REPEAT }}`, with one new
warm-up and in float32. So they are not the very agents of [the chat model's tables](#a-chat-model). The chat agents were trained on depths 1 to 3, and
the others on 1 and 2. A chat agent gets {{ CHAT_SIZES[none][0] }} probes and {{ CHAT_SIZES[none][1] }} games in each condition, and at depth 4 only {{ CHAT_SIZES[4][0] }} and {{ CHAT_SIZES[4][1] }}.
{% for run in results.get(REPEAT, []) %}
On {{ games(run, 3) }} trees of depth 3, the new seed {{ run.recipe.seed }} wins {{ rate(success(run, 3)) }}.{{ " It has not been analysed at depth 4." if run.circuits | length == 1 }}
{% endfor %}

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
take that child. A chat agent is tested on only {{ CHAT_SIZES[none][0] // 2 }} such nodes at depth 2, and {{ CHAT_SIZES[4][0] // 2 }} at depth 4. An agent that wins under half its games gets no ablated games.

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
{% endif %}
"""


def circuits(run: Run, folder: Path) -> Result:
    """The run's own analysis, and another at one depth past its training if that was not already."""
    model = run.recipe if run.is_shipped else folder
    recipe = read_json(folder_of(model) / run_folder.RUN_FILE)["recipe"]

    def analysed(name: str, depth: int | None) -> Result:
        path = folder / name / CIRCUIT_FILE
        probes, episodes = CHAT_SIZES[depth] if recipe.get("format") == "chat" else (None, None)
        if not path.exists() or "removals" not in read_json(path):  # An earlier release wrote none.
            analyze(
                model,
                path.parent,
                depth=depth,
                probes=probes,
                episodes=episodes,
                seed=run.seed,
                overwrite=True,
            )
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
    [
        *seeds(5, "paper", "default"),
        Run("bundled-gpt2", 0),
        Run("bundled-chat", 1),
        Run(REPEAT, 0),
        Run(REPEAT, 2),
    ],
    [
        claim
        for title, (test, holds) in CLAIMS.items()
        for claim in on_both(title, test, ["default"], _in_every_seed(holds))
    ],
    TEXT,
    {
        "GROUPS": GROUPS,
        "REPEAT": REPEAT,
        "CHAT_SIZES": CHAT_SIZES,
        "spread": spread,
        "added_heads": added_heads,
        "stable_heads": stable_heads,
    },
    circuits,
    adds=("circuits",),
)
