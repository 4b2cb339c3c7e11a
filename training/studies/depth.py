"""Does training on depths 1 and 2 carry over to deeper trees?"""

from collections import Counter
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from agents.reporting.plotting import BLUE, ORANGE, panels
from training.studies.measures import further_rows
from training.studies.study import (
    Check,
    Claim,
    Result,
    Results,
    Run,
    Study,
    seeds,
    successes,
)

DEPTH_TARGETS = {4: 0.99, 5: 0.97, 6: 0.90}
TEXT = """\
{% if "default" in results %}
{% set mistakes = first_mistakes(results.default) %}

## Depth

Success of the default recipe, on 500 trees a depth (200 at depth 6). Seed 0 is the bundled agent.
The last column is how often each child of the root is tried first, at depths 1 to 5.

| Seed | 2 | 3 | 4 | 5 | 6 | Irregular 4 | Irregular 5 | Irregular 6 | Circuit | Tried first |
| --- | --- | --- | --- | --- | --- | --- | --- | --- | --- | --- |
{% for run in results.default %}
| {{ run.recipe.seed }} |{{ rates(run, [2, 3, 4, 5, 6]) }}{{ rates(run, [4, 5, 6], "full") }} {{ run.circuit.verdict }} | {{ listed(run.first_moves) }} |
{% endfor %}

![Success by depth](results/depth.png)

Lost episodes on perfect trees over all seeds, by the first move that DFS would not have made:

| First mistake | Depth 4 | Depth 5 | Depth 6 |
| --- | --- | --- | --- |
{% for kind, _ in mistakes.all.most_common() %}
| {{ kind }} | {{ mistakes[4][kind] }} | {{ mistakes[5][kind] }} | {{ mistakes[6][kind] }} |
{% endfor %}
{% endif %}
"""


def _measure(run: Run, folder: Path) -> Result:
    further = [("perfect", [6], 200), ("full", [4, 5], 500), ("full", [6], 200)]
    return {"rows": [row for each in further for row in further_rows(run, folder, *each)]}


def first_mistakes(runs: list[Result]) -> dict[int | str, Counter[str]]:
    counts: dict[int | str, Counter[str]] = {depth: Counter() for depth in DEPTH_TARGETS}
    for row in (row for run in runs for row in run["rows"] if row["shape"] == "perfect"):
        counts.get(row["depth"], Counter()).update(row["first_mistakes"])
    return counts | {"all": sum(counts.values(), Counter())}


def _depth(depth: int) -> Check:
    def check(runs: list[Result]) -> tuple[str, bool]:
        rates = successes(runs, depth)
        return f"median {median(rates):.3f}, lowest {min(rates):.3f}", median(rates) >= DEPTH_TARGETS[
            depth
        ] and (depth > 4 or min(rates) >= 0.95)

    return check


def _irregular(runs: list[Result]) -> tuple[str, bool]:
    middle = median(successes(runs, 4, "full"))
    return f"median {middle:.3f}", middle >= DEPTH_TARGETS[4]


def _circuit(runs: list[Result]) -> tuple[str, bool]:
    found = sum(run["circuit"]["verdict"] == "found" for run in runs)
    return f"found in {found} of {len(runs)}", found == len(runs)


def _figure(results: Results) -> Figure:
    figure, (axis,) = panels(1, 1, (6.5, 3.4))
    for shape, colour, shift in (("perfect", BLUE, -0.06), ("full", ORANGE, 0.06)):
        rates = {
            depth: found for depth in range(1, 7) if (found := successes(results["default"], depth, shape))
        }
        axis.plot(
            [depth + shift for depth in rates],
            [median(found) for found in rates.values()],
            color=colour,
            label=f"{shape} trees: median, and each seed",
        )
        for depth, found in rates.items():
            axis.plot([depth + shift] * len(found), found, "o", color=colour, alpha=0.5, markersize=4)
    axis.axvspan(0.7, 2.3, color="black", alpha=0.06, linewidth=0, label="trained on")
    axis.set(xlabel="depth", ylabel="success")
    axis.legend(frameon=False, loc="lower left")
    return figure


STUDY = Study(
    seeds(5, "default"),
    [
        Claim(
            "Training on depths 1 and 2 generalises to depth 4",
            "Median 0.99, no seed under 0.95",
            ["default"],
            _depth(4),
        ),
        Claim("It generalises to irregular trees", "Median 0.99 at depth 4", ["default"], _irregular),
        Claim("Past the paper: depth 5", "Median 0.97", ["default"], _depth(5)),
        Claim("Past the paper: depth 6", "Median 0.90", ["default"], _depth(6)),
        Claim(
            "A history head and a failure head do the search",
            "The analysis finds both in every seed",
            ["default"],
            _circuit,
        ),
    ],
    TEXT,
    {"first_mistakes": first_mistakes},
    _measure,
    _figure,
)
