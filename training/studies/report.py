"""results.md and its figures, from the result files alone."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from agents.circuits import verdict
from agents.reporting.plotting import save
from training.studies import load_studies
from training.studies.freshness import current_result
from training.studies.study import Claim, Results, commonest_mistake, listed, of_paper, success
from tree_tasks.storage.folders import OutputFolder

STUDIES = load_studies()
FILES = ("results.md", *(f"results/{name}.png" for name, study in STUDIES.items() if study.figure))


def write_report(docs: Path) -> None:
    planned = dict.fromkeys(run for study in STUDIES.values() for run in study.runs)
    results = {}
    for group in dict.fromkeys(run.recipe for run in planned):
        found = [current_result(run, docs / "results") for run in planned if run.recipe == group]
        if all(found):
            results[group] = [result for result in found if result]
    templates = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    templates.filters["heads"] = verdict.listed
    templates.globals.update(
        success=success, listed=listed, commonest_mistake=commonest_mistake, of_paper=of_paper
    )
    source = Path(__file__).with_name("results.md.jinja").read_text(encoding="utf-8")
    with OutputFolder(docs, "study").writing() as staging:
        (staging / "results").mkdir()
        for name, study in STUDIES.items():
            source += study.text
            templates.globals.update(study.helpers)
            if study.figure and study.runs[0].recipe in results:
                save(study.figure(results), staging / "results" / f"{name}.png")
        source += Path(__file__).with_name("measurements.md").read_text(encoding="utf-8")
        table = _verdicts([claim for study in STUDIES.values() for claim in study.claims], results)
        text = templates.from_string(source).render(results=results, table=table, cost=_cost(results))
        (staging / "results.md").write_text(text, encoding="utf-8")


def _verdicts(claims: list[Claim], results: Results) -> Iterator[tuple[str, ...]]:
    """Rows of one claim stand together, and do not repeat its words."""
    for title in dict.fromkeys(each.claim for each in claims):
        last = None
        for claim, test, recipes, check, model in (each for each in claims if each.claim == title):
            measured, holds = "not run", "-"
            if all(recipe in results for recipe in recipes):
                measured, passed = check(*(results[recipe] for recipe in recipes))
                holds = "yes" if passed else "**no**"
            yield "" if last else claim, model, "The same" if test == last else test, measured, holds
            last = test


def _cost(results: Results) -> dict[str, Any]:
    runs = [run for group in results.values() for run in group if "training_seconds" in run]
    return {
        "runs": len(runs),
        "hours": sum(run["training_seconds"] for run in runs) / 3600,
        "processors": sorted({run["processor"] for run in runs if run.get("processor")}),
    }
