"""How well do simple searchers and untrained models find what a query describes?"""

from matplotlib.figure import Figure

from agents.reporting.plotting import panels
from training.studies.study import Result, Results, Run, Study
from tree_tasks.sources.public import PUBLIC

_SMOL = (
    "--tiers cut2 --episodes 50 --mode likelihood --dtype bfloat16 --model HuggingFaceTB/SmolLM2-{}-Instruct"
)
RUNS = [
    Run(f"find-{name}", 0, evaluation=f"--benchmark find {flags}")
    for name, flags in {
        "baselines": "--model dfs encoder-dfs encoder-greedy",
        "shuffled": "--tiers cut2 cut3 --shuffle_queries --model encoder-dfs",
        "135m": _SMOL.format("135M"),
        "360m": _SMOL.format("360M"),
    }.items()
]
TIERS = ("cut to depth 2", "cut to depth 3", "whole")
TEXT = """\
{% if "find-baselines" in results %}

## Finding by a query

**A sentence encoder at least doubles the SPL of blind search in cut trees, and whole trees are hard for both.** With the queries
shuffled, it does no better than blind search. The two untrained chat models lose most games by an illegal move.
[The benchmark](finding.md#the-benchmark) defines the tasks and the measures.

![The share of goals found against the budget](results/find.png)

```bash
{% for run in FIND_RUNS %}
tree-tasks evaluate {{ run.evaluation }} --output_dir runs/{{ run.recipe }}
{% endfor %}
```

Each cell is the SPL with its 95% interval. ICD-10-CM and CWE are held out of all training and tuning.

| Trees | Model | Tasks | WordNet | Django | ICD-10-CM | CWE |
| --- | --- | --- | --- | --- | --- | --- |
{% for tier, model, rows in find_lines(results) %}
| {{ tier }} | {{ model }} | {{ rows[0].episodes }} |{% for row in rows %} {{ estimate(row.finding.spl) }} |{% endfor %}

{% endfor %}

These are the other measures of `encoder-dfs`.

| Trees | Found within 10 actions | Within 100 | First choice right | Recovered |
| --- | --- | --- | --- | --- |
{% for tier, model, rows in find_lines(results) if model == "encoder-dfs" %}
{% for row in rows %}
{% set found = row.finding %}
| {{ row.task_group }} | {{ estimate(found.success_within["10"]) }} | {{ estimate(found.success_within["100"]) }} | {{ estimate(found.first_choice) }} | {{ estimate(found.recovery) }} |
{% endfor %}
{% endfor %}
{% endif %}
"""


def find_lines(results: Results) -> list[tuple[str, str, list[Result]]]:
    """For each tier and model, its rows in the order of the hierarchies."""
    lines: dict[tuple[str, str], dict[str, Result]] = {}
    for row in (row for run in RUNS for result in results.get(run.recipe, ()) for row in result["rows"]):
        hierarchy, tier, *shuffled = row["task_group"].split(", ")
        model = row["model"].rpartition("/")[2] + ", shuffled queries" * bool(shuffled)
        lines.setdefault((tier, model), {})[hierarchy] = row
    in_order = sorted(lines, key=lambda line: TIERS.index(line[0]))
    return [(*line, [lines[line][hierarchy] for hierarchy in PUBLIC]) for line in in_order]


def _figure(results: Results) -> Figure:
    figure, axes = panels(1, len(TIERS), (11, 3.3))
    budgets = range(1, 101)
    for tier, model, rows in find_lines(results):
        curves = [row["finding"]["found_after"] for row in rows]
        shares = [
            sum(max((share for actions, share in curve if actions <= budget), default=0) for curve in curves)
            / len(rows)
            for budget in budgets
        ]
        axis = axes[TIERS.index(tier)]
        axis.step(budgets, shares, where="post", label=model)
        axis.set(title=tier, xscale="log", xlabel="budget of actions", ylim=(0, 1.02))
    axes[0].set_ylabel("goals found, over the four hierarchies")
    axes[-1].legend(*axes[0].get_legend_handles_labels(), frameon=False)
    return figure


STUDY = Study(RUNS, [], TEXT, {"FIND_RUNS": RUNS, "find_lines": find_lines}, figure=_figure)
