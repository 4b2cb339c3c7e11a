"""Fill the marked tables of the Markdown pages in a docs folder, and draw their figures.

A page asks for a table with these two lines. Only what stands between them is ever rewritten.

    <!-- table: depth -->
    <!-- end of table -->
"""

import re
from itertools import chain
from pathlib import Path
from typing import Any, cast

from agents.circuits.schema import head_names
from agents.reporting.intervals import Estimate, show
from agents.reporting.plotting import save
from agents.reporting.tables import Table
from training.studies import STUDIES, Results, runs_of
from training.studies.figures import FIGURES
from training.studies.tables import TABLES
from tree_tasks import InputError
from tree_tasks.cli.terminal import say
from tree_tasks.storage.files import atomic, read_json, write_text
from tree_tasks.storage.folders import OutputFolder

END_MARKER = "<!-- end of table -->"
# A region holds only table rows and blank lines, so a lost end marker cannot make it swallow prose.
_REGION = re.compile(rf"^<!-- table: (\S+) -->(?:\s*\|.*)*\s*({END_MARKER})?", re.MULTILINE)


def update_report(docs_dir: Path) -> None:
    """Fill the tables and draw the figures from the result files. A new folder first gets a bare page."""
    results = load_results(docs_dir)
    if not (docs_dir / "results.md").exists():
        write_text(docs_dir / "results.md", _bare_page())
    # Bytes that are not UTF-8, and the page's own line endings, must survive the round trip.
    pages = {path: path.read_bytes().decode(errors="surrogateescape") for path in docs_dir.rglob("*.md")}
    _check_markers(pages, docs_dir)

    with OutputFolder(docs_dir, "study").writing() as staging:
        (staging / "results").mkdir()
        for study, draw in FIGURES.items():
            if results[STUDIES[study][0]]:
                save(draw(results), staging / "results" / f"{study}.png")
    for path, text in pages.items():
        filled = _REGION.sub(lambda region: _marked_table(region[1], results), text)
        if filled != text:
            with atomic(path.resolve()) as partial:
                partial.write_bytes(filled.encode(errors="surrogateescape"))
    say(f"Filled the tables and figures in {docs_dir}.")


def load_results(docs_dir: Path) -> Results:
    """Read the result files. A recipe that lacks a seed gets none, so that no table shows a selection."""
    results = {}
    for recipe in chain(*STUDIES.values()):
        paths = [run.result_path(docs_dir) for run in runs_of(recipe)]
        results[recipe] = list(map(read_json, paths)) if all(map(Path.exists, paths)) else []
    return results


def _bare_page() -> str:
    """Return a page with a heading and markers for every table, a link to every figure, and no prose."""
    tables = [f"## {name}\n\n<!-- table: {name} -->\n{END_MARKER}\n" for name in TABLES]
    figures = [f"![{study}](results/{study}.png)\n" for study in FIGURES]
    return "\n".join(
        ["# Results\n", *tables, "## Figures\n\nEach appears once its study has run.\n", *figures]
    )


def _check_markers(pages: dict[Path, str], docs_dir: Path) -> None:
    """Refuse a marker that is unknown or not closed, and a table that none of the pages marks."""
    marked = set()
    for path, text in pages.items():
        for name, end in _REGION.findall(text):
            if name not in TABLES:
                raise InputError(f"{path} marks the unknown table {name}; choose from {', '.join(TABLES)}.")
            if not end:
                raise InputError(f"{path}: the table {name} must be followed by the line {END_MARKER}.")
            marked.add(name)
    for name in TABLES:
        if name not in marked:
            raise InputError(
                f"no page in {docs_dir} marks the table {name}; add the lines <!-- table: {name} --> and "
                f"{END_MARKER}, or choose another docs_dir."
            )


def _marked_table(name: str, results: Results) -> str:
    """Return the named table as Markdown, between its two markers."""
    rows = list(TABLES[name](results))
    columns = list(rows[0]) if rows else ["Not run"]
    table = Table(columns, [[_format(row.get(column)) for column in columns] for row in rows])
    return f"<!-- table: {name} -->\n\n{table.markdown()}\n\n{END_MARKER}"


def _format(value: Any) -> str:
    """Return a value as the text of a cell. A dict is an estimate with its interval, and a list has heads."""
    match value:
        case None | []:
            return "-"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:.3f}"
        case dict():
            return show(cast(Estimate, value))
        case list():
            return head_names(value)
    return value
