"""`tree-tasks compare`, and the forms in which it writes its table."""

from agents.reporting.intervals import show
from agents.reporting.pages import write_page
from agents.reporting.tables import Meter, Table
from training.comparison.lines import HORIZON, SUCCESS, Line, compare
from tree_tasks.cli.flags import Parser
from tree_tasks.cli.terminal import say
from tree_tasks.storage.folders import OutputFolder

COLUMNS = ("Model", "Trees", "Measure", "Runs", "Result", "Difference [95%]", "Against")
LEGEND = (
    "One run has its 95% interval in brackets. Runs that differ only in seed have their median and range. "
    "A difference in horizon is the share of games in which the model lasted longer, less the share in which "
    "it lasted less long."
)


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
    table = Table(COLUMNS, list(map(_in_words, lines)), LEGEND, group_by=1)
    with folder.claim(), folder.writing() as staging:
        write_page(staging / "compare.html", "comparison.html", comparison=table)
        texts = {"csv": _numbers(lines).csv(), "md": table.markdown() + "\n", "tex": table.latex()}
        for suffix, text in texts.items():
            (staging / f"compare.{suffix}").write_bytes(text.encode())
    table.print()
    say(f"Open {folder.path / 'compare.html'}. The table is beside it as CSV, Markdown and LaTeX.")
    return 0


def _in_words(line: Line) -> list[object]:
    def number(value: float | None) -> str:
        return "more" if value is None else f"{value:g}" if line.measure == HORIZON else f"{value:.3f}"

    low, high = number(line.low), number(line.high)
    spread = f"[{low}, {high}]" if line.runs == 1 else f"({low} to {high})"
    result = "-" if line.value is None else f"{'more than ' * line.more_than}{number(line.value)} {spread}"
    against = f"{line.against}: {line.note}" if line.against else "-"
    meter = Meter(result, line.value if line.measure == SUCCESS else None)
    return [line.name, line.trees, line.measure, line.runs, meter, show(line.difference, 3), against]


def _numbers(lines: list[Line]) -> Table:
    columns = [*Line._fields[:-2], "difference", "difference_low", "difference_high", "note"]
    rows = [
        [*cells, *(difference.values() if difference else [None] * 3), note]
        for *cells, difference, note in lines
    ]
    return Table(columns, rows)
