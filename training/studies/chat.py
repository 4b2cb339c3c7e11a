"""Does a chat model learn to search from reward, writing real tool calls with nothing forced?"""

from collections import Counter
from statistics import median

from matplotlib.figure import Figure

from agents import run_folder
from agents.bundled import BUNDLED_CHAT
from agents.evaluation.schema import RESULTS_FILE
from agents.reporting.plotting import panels
from training.studies.study import Check, Claim, Result, Results, Run, Study, listed, successes
from tree_tasks.storage.files import read_json

RECIPE, RELEASE = "smollm2-search", "dc2099c"
TARGETS = {1: 0.98, 2: 0.95, 3: 0.8, 4: 0.5}
TEXT = """\
{% if "smollm2-search" in results %}
{% set runs = results["smollm2-search"] %}

## A chat model

**A chat model learns to search through real tool calls, but only through the tools that it was trained with.** It is less reliable in deep trees than the small model.

![Success by depth, for each seed](results/chat.png)

```bash
accelerate launch training/ppo.py --config smollm2-search --seed SEED --threads 1 --output_dir runs/chat
```

SmolLM2-135M-Instruct keeps all its layers and its own tokenizer, and writes every token of its calls. After a [warm-up](training.md#chat-models) on syntax and recall,
search comes from reward alone, in {{ count(runs[0].episodes) }} episodes. **The last {{ runs[0].recipe.stage_episodes[-1] }} of them include trees of depth 3.**
These runs used the code of {{ RELEASE }}, which has another call syntax and a simpler warm-up, so today's code may score otherwise.
The seeds share one warm-up, from which the recipe was also tuned against depths 2 and 3.

The table has success on 200 fresh perfect trees a depth, and on 50 in its last three columns. The last two are at depth 2.
The runs were in bfloat16, and three shared two cores of an {{ runs[0].processor }}.

| Seed | Minutes | Unreadable replies | Depth 1 | 2 | 3 | 4 | With words as names | In `files` |
| --- | --- | --- | --- | --- | --- | --- | --- | --- |
{% for run in runs %}
| {{ run.recipe.seed }} | {{ minutes(run) }} | {{ "{:.2%}".format(unreadable(run)) }} | {{ intervals(run, [1, 2, 3, 4]) }} | {{ intervals({"rows": [run.words]}, [2]) }} | {{ intervals({"rows": [run.files]}, [2]) }} |
{% endfor %}

Most mistakes are at a node that is partly tried. These are the wrong moves over all moves, up to a game's first mistake, summed over the seeds.

| Depth | New node | Partly tried | Exhausted | Dead end |
| --- | --- | --- | --- | --- |
{% for depth in (2, 3, 4) %}
| {{ depth }} | {{ wrong_moves(runs, depth) }} |
{% endfor %}

`bundled-chat` is the median seed at depth 3, which is seed {{ bundled_chat().seed }}. To fit in 15 MB, the change to each of its matrices is cut to a low rank.
So it is measured again, by `tree-tasks evaluate --model bundled-chat --output_dir runs/bundled-chat`:

| Depth 1 | 2 | 3 |
| --- | --- | --- |
| {{ intervals(bundled_chat(), [1, 2, 3]) }} |
{% endif %}
"""


def unreadable(run: Result) -> float:
    rows = run["rows"]
    return float(
        sum(row["unreadable_share"] * row["replies"] for row in rows) / sum(row["replies"] for row in rows)
    )


def wrong_moves(runs: list[Result], depth: int) -> str:
    rows = (row for run in runs for row in run["rows"] if row["depth"] == depth)
    moves = sum((Counter(row["moves"]) for row in rows), Counter[str]())
    counts = [
        (moves[f"wrong at {situation}"], moves[f"right at {situation}"])
        for situation in ("new", "partly_tried", "exhausted", "dead_end")
    ]
    return " | ".join(f"{wrong} of {wrong + right:,}" for wrong, right in counts)


def bundled_chat() -> Result:
    seed = read_json(BUNDLED_CHAT / run_folder.RUN_FILE)["recipe"]["seed"]
    return read_json(BUNDLED_CHAT / run_folder.EVALUATION / RESULTS_FILE) | {"seed": seed}


def _wins(depth: int) -> Check:
    def check(runs: list[Result]) -> tuple[str, bool]:
        rates = successes(runs, depth)
        return listed(rates), median(rates) >= TARGETS[depth] and max(map(unreadable, runs)) < 0.01

    return check


def _figure(results: Results) -> Figure:
    figure, (axis,) = panels(1, 1, (6.5, 3))
    for run in results[RECIPE]:
        rates = [successes([run], depth)[0] for depth in TARGETS]
        axis.plot(list(TARGETS), rates, marker="o", label=f"seed {run['recipe']['seed']}")
    axis.axvspan(0.8, 3.2, color="black", alpha=0.06, linewidth=0, label="trained on")
    axis.set(xlabel="depth", ylabel="success", xticks=list(TARGETS), ylim=(0, 1.03))
    axis.legend(frameon=False, loc="lower left")
    return figure


STUDY = Study(
    [Run(RECIPE, seed, release=RELEASE) for seed in range(3)],
    [
        Claim(
            "Past the paper: a chat model learns to search by tool calls, trained up to depth 3",
            f"Median {target:.2f} at depth {depth}, under 1% of replies unreadable",
            [RECIPE],
            _wins(depth),
            "chat",
        )
        for depth, target in TARGETS.items()
    ],
    TEXT,
    {"RELEASE": RELEASE, "unreadable": unreadable, "wrong_moves": wrong_moves, "bundled_chat": bundled_chat},
    figure=_figure,
)
