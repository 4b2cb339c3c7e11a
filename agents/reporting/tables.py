"""The table behind every report, which renders to the terminal, Markdown, CSV and LaTeX.

On a page, the macro `table` of layout.html renders it. Cells may hold text from users and models, so each
form escapes them.
"""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass

import rich.box
import rich.table

from tree_tasks.cli.terminal import console

_LATEX_ESCAPES = str.maketrans(
    {letter: "\\" + letter for letter in "&%$#_{}"}
    # Without braces, the end of the row before would take one of these for an option.
    | {letter: "{" + letter + "}" for letter in "[]*"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
)


@dataclass
class Table:
    """Rows of cells under named columns. A cell is shown as `str` gives it."""

    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""

    def print(self) -> None:
        """Print the table in the terminal."""
        columns = (rich.table.Column(name, overflow="fold") for name in self.columns)
        table = rich.table.Table(*columns, box=rich.box.SIMPLE_HEAD, caption=self.caption, pad_edge=False)
        for row in self.rows:
            table.add_row(*map(str, row))
        console().print(table)

    def markdown(self) -> str:
        """Return the table as Markdown. Its columns and caption are our own words, and are not escaped."""
        lines = [self.columns, ["---"] * len(self.columns), *(map(escape_markdown, row) for row in self.rows)]
        table = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return f"{table}\n\n{self.caption}".rstrip()

    def latex(self) -> str:
        """Return the table as a LaTeX `tabular`, with its caption as a comment."""
        header, *body = (
            " & ".join(_one_line(cell).translate(_LATEX_ESCAPES) for cell in row) + r" \\"
            for row in (self.columns, *self.rows)
        )
        begin = rf"\begin{{tabular}}{{{'l' * len(self.columns)}}}"
        return "\n".join([f"% {self.caption}", begin, header, r"\hline", *body, r"\end{tabular}", ""])

    def csv(self) -> str:
        """Return the table as CSV, without its caption. Numbers keep all their digits, and None is empty."""
        text = io.StringIO()
        csv.writer(text).writerows(map(_escape_formula, row) for row in (self.columns, *self.rows))
        return text.getvalue()


def escape_markdown(value: object) -> str:
    """Return the value as one line that Markdown shows as it is."""
    return re.sub(r"([\\`*_\[\]<>|&!$~#])", r"\\\1", _one_line(value))


def _escape_formula(cell: object) -> object:
    """Put a quote before text that a spreadsheet would run as a formula."""
    if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")):
        return f"'{cell}"
    return cell


def _one_line(value: object) -> str:
    """Return the value as text, with each run of whitespace made one space and none at the ends."""
    return " ".join(str(value).split())
