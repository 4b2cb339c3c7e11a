"""Text from users and models, written so that Markdown, LaTeX and spreadsheets show it as it is."""

import re
from collections.abc import Iterable, Sequence

_LATEX = {"\\": "textbackslash", "~": "textasciitilde", "^": "textasciicircum", "<": "textless"}
_LATEX |= {">": "textgreater", "|": "textbar"}


def as_markdown(value: object) -> str:
    return re.sub(r"([\\`*_\[\]<>|&!$~#])", r"\\\1", " ".join(str(value).split()))


def markdown_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [columns, ["---"] * len(columns), *([*map(as_markdown, row)] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def as_latex(text: str) -> str:
    """A bracket or a star goes in braces, or the end of the row before would take it for an option."""

    def escaped(letter: str) -> str:
        if letter in _LATEX:
            return f"\\{_LATEX[letter]}{{}}"
        return f"\\{letter}" if letter in "&%$#_{}" else f"{{{letter}}}" if letter in "[]*" else letter

    return "".join(map(escaped, " ".join(text.split())))


def as_cell(text: str) -> str:
    """A spreadsheet would run a cell that begins like a formula."""
    return f"'{text}" if text.lstrip()[:1] in ("=", "+", "-", "@") else text
