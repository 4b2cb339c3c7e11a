"""results.md and its figures, from the result files alone."""

from collections.abc import Iterator
from pathlib import Path

from jinja2 import Environment, StrictUndefined

from agents.circuits.anatomy import head_name
from agents.reporting.plotting import save
from training.studies import load_studies
from training.studies.study import Claim, Results, commonest_mistake, listed, success
from tree_tasks.files import read_json
from tree_tasks.folders import OutputFolder

STUDIES = load_studies()
FILES = ("results.md", *(f"results/{name}.png" for name, study in STUDIES.items() if study.figure))


def write_report(docs: Path) -> None:
    planned, results = sorted({run for study in STUDIES.values() for run in study.runs}), {}
    for recipe in {run.recipe for run in planned}:
        paths = [run.result_path(docs / "results") for run in planned if run.recipe == recipe]
        if all(path.exists() for path in paths):
            results[recipe] = [read_json(path) for path in paths]
    templates = Environment(undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    templates.filters["head_name"] = head_name
    templates.globals.update(success=success, listed=listed, commonest_mistake=commonest_mistake)
    source = Path(__file__).with_name("results.md.jinja").read_text(encoding="utf-8")
    with OutputFolder(docs, "study").writing() as staging:
        (staging / "results").mkdir()
        for name, study in STUDIES.items():
            source += study.text
            templates.globals.update(study.helpers)
            if study.figure and study.runs[0].recipe in results:
                save(study.figure(results), staging / "results" / f"{name}.png")
        table = _verdicts([claim for study in STUDIES.values() for claim in study.claims], results)
        text = templates.from_string(source).render(results=results, table=table)
        (staging / "results.md").write_text(text, encoding="utf-8")


def _verdicts(claims: list[Claim], results: Results) -> Iterator[tuple[str, ...]]:
    for claim, test, recipes, check in claims:
        if all(recipe in results for recipe in recipes):
            measured, holds = check(*(results[recipe] for recipe in recipes))
            yield claim, test, measured, "yes" if holds else "**no**"
        else:
            yield claim, test, "not run", "-"
