"""Does training on depths 1 and 2 carry over to deeper trees?"""

from collections import Counter
from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from agents.reporting.plotting import BLUE, ORANGE, panels
from training.studies.measures import further_rows
from training.studies.study import PAPER, Check, Claim, Result, Results, Run, Study, on_both, seeds, successes

DEEPER = "Training on depths 1 and 2 generalises to depth 4"
IRREGULAR = "It generalises to irregular trees"
TEXT = """\
{% if "default" in results %}
{% set mistakes = first_mistakes(results.default) %}

## Depth

**Trained on depths 1 and 2, the small model searches trees of depth 6.**

![Success by depth](results/depth.png)

The table has the success of `tree-tasks train --seed SEED` on {{ games(results.default[0], 5) }} trees a depth ({{ games(results.default[0], 6) }} at depth 6). The recipe was tuned against
trees up to depth 5, and seeds 0 and 1 informed two of its settings, so seeds 2 to 4 and depth 6 are the clean test.
`bundled` is another run of seed 0, and [its card](../agents/bundled/small/README.md) has its own figures.

| Seed | 2 | 3 | 4 | 5 | 6 | Irregular 4 | Irregular 5 | Irregular 6 | Circuit |
| --- | --- | --- | --- | --- | --- | --- | --- | --- | --- |
{% for run in results.default %}
| {{ run.recipe.seed }} |{{ rates(run, [2, 3, 4, 5, 6]) }}{{ rates(run, [4, 5, 6], "full") }} {{ run.circuit.verdict }} |
{% endfor %}

These are the lost episodes on perfect trees over all seeds, by the first move that DFS would not have made:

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
    counts: dict[int | str, Counter[str]] = {depth: Counter() for depth in (4, 5, 6)}
    for row in (row for run in runs for row in run["rows"] if row["shape"] == "perfect"):
        counts.get(row["depth"], Counter()).update(row["first_mistakes"])
    return counts | {"all": sum(counts.values(), Counter())}


def _every_seed(runs: list[Result]) -> tuple[str, bool]:
    measured, holds = reaches(0.99, 4)(runs)
    return measured, holds and min(successes(runs, 4)) >= 0.95


def _within_budget(runs: list[Result]) -> tuple[str, bool]:
    measured, holds = reaches(0.95, 4)(runs)
    episodes = max(run["episodes"] for run in runs)
    minutes = max(run["training_seconds"] for run in runs) / 60
    return (
        f"{measured}; {episodes:,} episodes, {minutes:.0f} minutes",
        holds and episodes <= 1e6 and minutes <= 15,
    )


def reaches(target: float, depth: int, shape: str = "perfect") -> Check:
    def check(runs: list[Result]) -> tuple[str, bool]:
        rates = successes(runs, depth, shape)
        return f"median {median(rates):.3f}" + f", lowest {min(rates):.3f}" * (len(rates) > 1), median(
            rates
        ) >= target

    return check


def circuit_found(runs: list[Result]) -> tuple[str, bool]:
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
            DEEPER, "Median 0.95, within a million episodes and 15 minutes", ["paper"], _within_budget, PAPER
        ),
        Claim(DEEPER, "Median 0.99, no seed under 0.95", ["default"], _every_seed),
        Claim(IRREGULAR, "Median 0.95 at depth 4", ["paper"], reaches(0.95, 4, "full"), PAPER),
        Claim(IRREGULAR, "Median 0.99 at depth 4", ["default"], reaches(0.99, 4, "full")),
        Claim("Past the paper: depth 5", "Median 0.97", ["default"], reaches(0.97, 5)),
        Claim("Past the paper: depth 6", "Median 0.90", ["default"], reaches(0.9, 6)),
        *on_both(
            "A history head and a failure head do the search",
            "The analysis finds both in every seed",
            ["default"],
            circuit_found,
        ),
    ],
    TEXT,
    {"first_mistakes": first_mistakes},
    _measure,
    _figure,
)
