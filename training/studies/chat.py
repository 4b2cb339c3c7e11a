"""Does a chat model learn to search from reward, writing real tool calls with nothing forced?"""

from pathlib import Path

from agents import run_folder
from agents.circuits import analyze
from training.studies.measures import circuit_of, further_rows
from training.studies.study import Check, Claim, Result, Run, Study, seeds
from tree_tasks.storage.files import read_json

RECIPE = "smollm2-chat"
TEXT = """\
{% if "smollm2-chat" in results %}
{% set run = results["smollm2-chat"][0] %}
{% macro share(row, key) %}{{ "{:.1%} of {:,}".format(row[key], row.replies) if key in row else "-" }}{% endmacro %}

## A chat model

```bash
tree-tasks train --config smollm2-chat --output_dir runs/chat
```

`{{ run.recipe.model_name_or_path }}` reads the rules and tools through its chat template, and generates freely.
**This is one seed.** It played {{ count(run.episodes) }} episodes in {{ minutes(run) }} minutes on an {{ run.processor }}, and passed depth 1 after {{ count(run.stages[0].passed_at) }}.
The recipe was tuned on seeds 101 and 102, at depths 1 and 2. Seed 0 is not wholly clean: the bonus at depth 2 was set after
two runs of it of 3,072 episodes, which also stayed under 0.5 there. A run planned for 6,144 was level at about 0.4 in training
when it was stopped at 3,456, and none has gone further. The warm-up shows calls drawn uniformly, whatever the
observation. A reply is canonical if the template would write its call in the same tokens; only then does a server's next
prompt equal ours.

| Model | Depth | Success | Games | Unreadable replies | Not canonical |
| --- | --- | --- | --- | --- | --- |
{% for title, rows in (("Untuned", run.untuned), ("After the warm-up", run.warmed_up), ("After PPO", run.rows)) %}
{% for row in rows %}
| {{ title if loop.first }} | {{ row.depth }} | {{ intervals({"rows": [row]}, [row.depth]) }} | {{ row.episodes }} | {{ share(row, "unreadable_share") }} | {{ share(row, "not_canonical_share") }} |
{% endfor %}
{% endfor %}

The commonest first mistake in lost games is {{ commonest_mistake(run) }}. The circuit verdict at depth {{ run.circuit.depth }} is `{{ run.circuit.verdict }}`.
{% endif %}
"""


def _measure(run: Run, folder: Path) -> Result:
    start = read_json(folder / run_folder.RUN_FILE)["recipe"]["model_name_or_path"]
    if not circuit_of(folder / run_folder.ANALYSIS):
        analyze(folder, folder / run_folder.ANALYSIS, seed=run.seed)
    return {
        "circuit": circuit_of(folder / run_folder.ANALYSIS),
        "untuned": further_rows(run, folder, "perfect", [1], 50, start),
        "warmed_up": further_rows(run, folder, "perfect", [1], 200, folder / run_folder.BASE),
    }


def _wins(depth: int, target: float) -> Check:
    def check(runs: list[Result]) -> tuple[str, bool]:
        row = next(row for row in runs[0]["rows"] if row["depth"] == depth)
        rate, unread = row["success_rate"], row["unreadable_share"]
        return f"{rate:.3f}; {unread:.1%} unreadable", rate >= target and unread < 0.02

    return check


STUDY = Study(
    seeds(1, RECIPE),
    [
        Claim(
            "Past the paper: a chat model learns to search by tool calls",
            f"{target:.2f} at depth {depth}, under 2% of replies unreadable",
            [RECIPE],
            _wins(depth, target),
            "chat",
        )
        for depth, target in ((1, 0.9), (2, 0.8))
    ],
    TEXT,
    measure=_measure,
)
