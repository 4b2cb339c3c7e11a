"""Fill the marked tables of the Markdown pages in a docs folder, and draw their figures.

A page asks for a table with these two lines. Only what stands between them is ever rewritten.

    <!-- table: depth -->
    <!-- end of table -->
"""

import re
from itertools import chain
from pathlib import Path

from agents.circuits.report import table_of
from agents.reporting.plotting import save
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
    """Fill the tables and draw the figures from the result files. A new folder first gets a bare page.

    It rewrites the Markdown pages under `docs_dir` in place, and refuses if none marks a table.
    """
    results = load_results(docs_dir)
    if not (docs_dir / "results.md").exists():
        write_text(docs_dir / "results.md", _bare_page())
    # Bytes that are not UTF-8, and the page's own line endings, must survive the round trip.
    pages = {path: path.read_bytes().decode(errors="surrogateescape") for path in docs_dir.rglob("*.md")}
    if not any(map(_REGION.search, pages.values())):
        raise InputError(f"no page in {docs_dir} marks a table; move results.md, or choose another docs_dir.")
    filled = {path: _fill_tables(path, text, results) for path, text in pages.items()}

    with OutputFolder(docs_dir, "study").writing() as staging:
        (staging / "results").mkdir()
        for study, draw in FIGURES.items():
            if results[STUDIES[study][0]]:
                save(draw(results), staging / "results" / f"{study}.png")
    for path, text in filled.items():
        if text != pages[path]:
            with atomic(path.resolve()) as partial:
                partial.write_bytes(text.encode(errors="surrogateescape"))
    say(f"Filled the tables and figures in {docs_dir}.")


def load_results(docs_dir: Path) -> Results:
    """Return the contents of each recipe's result files, in the order of the seeds.

    A recipe that lacks any seed gets an empty list, so that no table shows a selection.
    """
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


def _fill_tables(path: Path, text: str, results: Results) -> str:
    """Return a page's text with its marked tables filled. Refuse a marker that is unknown or not closed."""

    def marked_table(region: re.Match[str]) -> str:
        """Return the table that a region asks for, as Markdown between its two markers."""
        name, end = region.groups()
        if name not in TABLES:
            raise InputError(f"{path} marks the unknown table {name}; choose from {', '.join(TABLES)}.")
        if not end:
            raise InputError(f"{path}: the table {name} must be followed by the line {END_MARKER}.")
        return f"<!-- table: {name} -->\n\n{table_of(TABLES[name](results)).markdown()}\n\n{end}"

    return _REGION.sub(marked_table, text)
