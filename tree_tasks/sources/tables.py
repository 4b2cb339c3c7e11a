"""The rows of a .csv or .tsv file, by the titles of their columns."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from tree_tasks.errors import InputError

HEADER_WITHIN = 20
"""Rows, so that a title may stand above the header."""


class TableRow(NamedTuple):
    line: int
    cells: dict[str, str]
    """By title, in lower case and without spaces, dashes or underscores."""


def read_table(text: str, path: Path, is_header: Callable[[list[str]], bool], example: str) -> list[TableRow]:
    """The header decides the delimiter. `example` is one, for the message that there is none."""
    lines = io.StringIO(text, newline="").readlines()
    for start, line in enumerate(lines[:HEADER_WITHIN]):
        for delimiter in ",;\t":
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                titles = [re.sub(r"[\s_-]", "", title.lower()) for title in cells]
                if is_header(titles):
                    return list(_rows(lines, start + 1, delimiter, titles, path))
    raise InputError(f"{path} must have a row that names its columns, such as {example}.")


def _rows(lines: list[str], first: int, delimiter: str, titles: list[str], path: Path) -> Iterator[TableRow]:
    if doubled := [title for title, times in Counter(titles).items() if title and times > 1]:
        raise InputError(f"{path} has two columns called {doubled[0]}; keep one.")
    trimmed = (re.sub(r'" +(\r?\n?)$', r'"\1', line) for line in lines[first:])
    reader = csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[len(titles) :]):
                raise InputError(f"{path} line {line} has {len(cells)} cells for {len(titles)} columns.")
            swallowed = (part for cell in row for part in cell.splitlines()[1:])
            if any(part.count(delimiter) >= len(titles) - 1 for part in swallowed):
                raise csv.Error("a quoted cell runs on through other rows")
            if any(cells):
                yield TableRow(line, dict.fromkeys(titles, "") | dict(zip(titles, cells, strict=False)))
            line = first + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'{path} line {line}: {error}; put a cell that holds a " in quotes, and write that mark twice.'
        ) from None
