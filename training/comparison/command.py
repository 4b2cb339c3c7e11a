"""`tree-tasks compare`, and the forms in which it writes its table."""

import csv
from pathlib import Path

from rich import box
from rich.table import Column, Table

from agents.reporting.intervals import show
from agents.reporting.markup import as_cell, as_latex, markdown_table
from agents.reporting.pages import write_page
from training.comparison.lines import HORIZON, Line, compare
from tree_tasks.cli.flags import Parser
from tree_tasks.cli.terminal import console, say
from tree_tasks.storage.folders import OutputFolder

COLUMNS = ("Model", "Trees", "Measure", "Runs", "Result", "Difference [95%]", "Against")
LEGEND = (
    "One run has its 95% interval in brackets. Runs that differ only in seed have their median and range. "
    "A difference in horizon is the share of games in which the model lasted longer, less the share in which "
    "it lasted less long."
)
FILES = tuple(f"compare.{suffix}" for suffix in ("html", "csv", "md", "tex"))


def main(argv: list[str]) -> int:
    parser = Parser(
        "tree-tasks compare",
        description="Put evaluations and training runs side by side. Each is compared with the first.",
        usage="%(prog)s DIR... [flags]",
        example="runs/seed0 runs/seed1 runs/baselines",
    )
    parser.add_argument("folders", nargs="+", metavar="DIR", help="the output_dir of evaluate or of train")
    parser.add_argument("--output_dir", default="runs/comparison", help="default runs/comparison")
    args = parser.parse_args(argv)
    lines = compare(args.folders)
    folder = OutputFolder(args.output_dir, "compare")
    rows = list(map(_in_words, lines))
    with folder.claim(), folder.writing() as staging:
        page, table, markdown, latex = (staging / name for name in FILES)
        write_page(
            page, "comparison.html", columns=COLUMNS, rows=zip(lines, rows, strict=True), legend=LEGEND
        )
        _write_csv(table, lines)
        markdown.write_text(f"{markdown_table(COLUMNS, rows)}\n\n{LEGEND}\n", encoding="utf-8")
        latex.write_text(_latex(rows), encoding="utf-8")
    shown = Table(*(Column(name, overflow="fold") for name in COLUMNS), box=box.SIMPLE_HEAD, caption=LEGEND)
    for row in rows:
        shown.add_row(*row)
    console().print(shown)
    say(f"Open {folder.path / FILES[0]}. The table is beside it as CSV, Markdown and LaTeX.")
    return 0


def _in_words(line: Line) -> list[str]:
    def number(value: float | None) -> str:
        return "more" if value is None else f"{value:g}" if line.measure == HORIZON else f"{value:.3f}"

    low, high = number(line.low), number(line.high)
    spread = f"[{low}, {high}]" if line.runs == 1 else f"({low} to {high})"
    result = "-" if line.value is None else f"{'more than ' * line.more_than}{number(line.value)} {spread}"
    against = f"{line.against}: {line.note}" if line.against else "-"
    return [line.name, line.trees, line.measure, str(line.runs), result, show(line.difference, 3), against]


def _write_csv(path: Path, lines: list[Line]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*Line._fields[:-2], "difference", "difference_low", "difference_high", "note"])
        for *cells, difference, note in lines:
            numbers = difference.values() if difference else [None] * 3
            writer.writerow(
                [as_cell(each) if isinstance(each, str) else each for each in (*cells, *numbers, note)]
            )


def _latex(rows: list[list[str]]) -> str:
    header, *body = (" & ".join(map(as_latex, row)) + r" \\" for row in (COLUMNS, *rows))
    begin = rf"\begin{{tabular}}{{{'l' * len(COLUMNS)}}}"
    return "\n".join([f"% {LEGEND}", begin, header, r"\hline", *body, r"\end{tabular}", ""])
