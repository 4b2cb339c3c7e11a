"""Does the curriculum matter, and in what order do the skills appear?"""

from statistics import median

from matplotlib.figure import Figure

from agents.reporting.plotting import BLUE, GREEN, ORANGE, PURPLE, episode_axis, panels
from training.studies.study import (
    PAPER,
    SMALL,
    Result,
    Results,
    Study,
    listed,
    of_paper,
    on_both,
    seeds,
    successes,
)

CURRICULA = {"default": "Depth 1, then 2", "depth2-only": "Depth 2 alone", "depth1-only": "Depth 1 alone"}
ROWS = [(PAPER, of_paper(recipe), title) for recipe, title in CURRICULA.items()]
ROWS += [(SMALL, recipe, title) for recipe, title in CURRICULA.items()]
SKILLS = {
    "backtracks": "up at dead ends",
    "avoids_repeats": "no repeats",
    "leaves_exhausted": "up at exhausted nodes",
}
SKILL_LEVEL = 0.9
_LOWER = "Median at depth 4 lower by 0.1 than with the curriculum"
_ORDER = "Up at dead ends no later than no repeats; exhausted nodes last"
TEXT = """\
{% if "default" in results %}

## Curriculum

**Depth 1 alone is not enough, but with our optimiser depth 2 alone is.** The skills do not always appear in the order that the paper predicts.

![Skills over training, seeds 0 to 2; the shading is seed 0's stages](results/curriculum.png)

A model's runs all have the same budget. A skill appears at the first snapshot from which the right kind of move keeps a
probability of {{ SKILL_LEVEL }} on DFS transcripts of depth 3. Snapshots are sparse, so these counts of episodes are upper bounds.
Trees of depth 1 have no exhausted node, so the curriculum itself puts that skill last. Only the runs on depth 2 alone
can show an order that comes from learning. Both models train with Adam and bonuses, so the paper's plain gradient ascent
may still need the curriculum.

| Model | Training | Seed | First stage passed | {{ SKILLS.values() | map("capitalize") | join(" | ") }} | Depth 2 | Depth 4 |
| --- | --- | --- | --- | --- | --- | --- | --- | --- |
{% for model, recipe, title in ROWS if recipe in results %}
{% for run in results[recipe][:3] %}
| {{ model if loop.first }} | {{ title if loop.first }} | {{ run.recipe.seed }} | {{ count(run.stages[0].passed_at) }} |{% for skill in SKILLS %} {{ count(appears_at(run, skill)) }} |{% endfor %}{{ rates(run, [2, 4]) }}
{% endfor %}
{% endfor %}
{% endif %}
"""


def appears_at(result: Result, skill: str) -> int | None:
    """The first snapshot from which the skill stays at `SKILL_LEVEL` or above."""
    timeline = result["circuit"]["timeline"]
    levels = timeline[skill]
    return next(
        (
            episodes
            for index, episodes in enumerate(timeline["episodes"])
            if min(levels[index:]) >= SKILL_LEVEL
        ),
        None,
    )


def _needs_more_than(with_curriculum: list[Result], without: list[Result]) -> tuple[str, bool]:
    ours = successes(with_curriculum, 4)[: len(without)]
    theirs = successes(without, 4)
    return f"{listed(theirs)} against {listed(ours)}", median(theirs) < median(ours) - 0.1


def _in_stages(runs: list[Result]) -> tuple[str, bool]:
    orders = [[appears_at(run, skill) or float("inf") for skill in SKILLS] for run in runs]
    staged = sum(first <= second < third < float("inf") for first, second, third in orders)
    tied = sum(first <= second == third < float("inf") for first, second, third in orders)
    return f"{staged} of {len(runs)} runs" + f"; the last two tie in {tied}" * bool(tied), staged == len(runs)


def _figure(results: Results) -> Figure:
    shown = [row for row in ROWS if row[1] in results]
    figure, axes = panels(2, 3, (13, 6.8), sharey=True)
    curves = SKILLS | {"success": "success at depth 3"}
    for axis, (model, recipe, title) in zip(axes, shown, strict=False):
        for (key, label), colour in zip(curves.items(), (ORANGE, BLUE, PURPLE, GREEN), strict=True):
            for seed, run in enumerate(results[recipe][:3]):
                timeline = run["circuit"]["timeline"]
                axis.plot(
                    timeline["episodes"],
                    timeline[key],
                    color=colour,
                    alpha=0.8,
                    linewidth=1.2,
                    label=None if seed or recipe != "default" else label,
                )
        axis.set_title(f"The {model} model: {title.lower()}", pad=16, fontsize=11)
        episode_axis(axis, results[recipe][0]["stages"])
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


STUDY = Study(
    seeds(3, *CURRICULA, *map(of_paper, CURRICULA)),
    [
        *on_both("Depth 2 alone is not enough", _LOWER, ["default", "depth2-only"], _needs_more_than),
        *on_both("Depth 1 alone is not enough", _LOWER, ["default", "depth1-only"], _needs_more_than),
        *on_both("Behaviours appear in order under the curriculum", _ORDER, ["default"], _in_stages),
        *on_both("They do so on depth 2 alone", _ORDER, ["depth2-only"], _in_stages),
    ],
    TEXT,
    {"ROWS": ROWS, "SKILLS": SKILLS, "SKILL_LEVEL": SKILL_LEVEL, "appears_at": appears_at},
    figure=_figure,
)
