"""results.md and its figures, from the result files alone."""

from collections import Counter
from pathlib import Path
from statistics import median

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from agents.circuits.anatomy import head_name
from agents.reporting.plotting import BLUE, GREEN, ORANGE, PURPLE, episode_axis, panels, save
from training.studies import claims
from training.studies.claims import Result, Results
from training.studies.plan import STUDIES
from tree_tasks.files import read_json, write_text
from tree_tasks.folders import OutputFolder

CURRICULA = {"default": "Depth 1, then 2", "depth2-only": "Depth 2 alone", "depth1-only": "Depth 1 alone"}


FILES = ("results.md", *(f"results/{name}.png" for name in ("depth", "curriculum", "pretrained")))


def write_report(docs: Path) -> None:
    with OutputFolder(docs, "study").writing() as staging:
        (staging / "results").mkdir()
        _write(docs / "results", staging)


def _write(stored: Path, docs: Path) -> None:
    folder, results = docs / "results", {}
    planned = sorted({run for runs in STUDIES.values() for run in runs})
    for recipe in {run.recipe for run in planned}:
        paths = [run.result_path(stored) for run in planned if run.recipe == recipe]
        if all(path.exists() for path in paths):
            results[recipe] = [read_json(path) for path in paths]
    mistakes: dict[int, Counter[str]] = {depth: Counter() for depth in claims.DEPTH_TARGETS}
    for row in (
        row for run in results.get("default", ()) for row in run["rows"] if row["shape"] == "perfect"
    ):
        mistakes.get(row["depth"], Counter()).update(row["first_mistakes"])
    if "default" in results:
        _depth_figure(results, folder / "depth.png")
        _curriculum_figure(results, folder / "curriculum.png")
    pretrained = {
        run.recipe: results[run.recipe][0] for run in STUDIES["pretrained"] if run.recipe in results
    }
    if pretrained:
        _pretrained_figure(pretrained, folder / "pretrained.png")
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters["head_name"] = head_name
    text = templates.get_template("results.md.jinja").render(
        results=results,
        pretrained=pretrained,
        claims=claims,
        table=claims.claims(results),
        mistakes=mistakes,
        curricula=CURRICULA,
        median=median,
        kinds=[kind for kind, _ in sum(mistakes.values(), Counter()).most_common()],
    )
    write_text(docs / "results.md", text)


def _depth_figure(results: Results, path: Path) -> None:
    figure, (axis,) = panels(1, 1, (6.5, 3.4))
    for shape, colour, shift in (("perfect", BLUE, -0.06), ("full", ORANGE, 0.06)):
        rates = {
            depth: found
            for depth in range(1, 7)
            if (found := claims.successes(results["default"], depth, shape))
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
    save(figure, path)


def _curriculum_figure(results: Results, path: Path) -> None:
    shown = [recipe for recipe in CURRICULA if recipe in results]
    figure, axes = panels(1, len(shown), (max(4.3 * len(shown), 8), 3.7), sharey=True)
    curves = claims.SKILLS | {"success": "success at depth 3"}
    for axis, recipe in zip(axes, shown, strict=True):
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
        axis.set_title(CURRICULA[recipe], pad=16, fontsize=11)
        episode_axis(axis, results[recipe][0]["stages"])
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    save(figure, path)


def _pretrained_figure(runs: dict[str, Result], path: Path) -> None:
    figure, axes = panels(1, len(runs), (5 * len(runs), 3.4), sharey=True)
    for axis, (recipe, run) in zip(axes, runs.items(), strict=True):
        axis.plot(run["history"]["episodes"], run["history"]["success"], color=GREEN)
        axis.set_title(recipe, pad=16, fontsize=11)
        episode_axis(axis, run["stages"])
    axes[0].set(ylabel="success in training", ylim=(0, 1.02))
    save(figure, path)
