"""Reading the text formats that hold tasks: JSON and JSON Lines, tables, and lists of paths.

Every error names its line. Text that would give another tree than the one that was meant is refused.
"""

import codecs
import csv
import io
import json
import lzma
import os
import re
import textwrap
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from tree_tasks.errors import InputError, errors_at, first_line
from tree_tasks.game.tasks import MAX_DEPTH, MAX_OWN_NODES, Task
from tree_tasks.sources.records import KEYS, ROOT, NodePath, checked_name, tree_of_paths
from tree_tasks.storage.files import JsonObject

MAX_LINE_CHARACTERS = 64_000_000
"""Also the limit for a whole file that is not JSON Lines, since that is read at once."""
FORMATS = (
    "Tasks are read from JSON or JSON Lines (plain, .gz, .bz2, .xz or .zip), Parquet, a list of paths "
    "(.txt), a table of parents and children (.csv), or a dataset folder"
)

Records = Iterator[tuple[str, Any]]
"""Records that are not yet validated, each after the words that say where it stands."""


def json_records(path: Path, name: str) -> Records:
    """Yield the records of a JSON or JSON Lines file, each in a pair after the file's `name` and its line.

    The suffix of `name` gives the compression. An unreadable file is refused with an `InputError`.
    """
    try:
        with LocalFileSystem().open(str(path), compression=infer_compression(name)) as raw:
            data = io.BufferedReader(raw)
            file = io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4]))
            lines = iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), "")
            for number, line in enumerate(lines, 1):
                rest = "" if line.isspace() or _is_one_object(line) else file.read(MAX_LINE_CHARACTERS)
                yield from _document_records(name, number, line + rest)
    except UnicodeError:
        raise InputError(f"{name} is not UTF-8 or UTF-16 text; save it as UTF-8. {FORMATS}.") from None
    except (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {name}: {first_line(error)}.") from None


def _repeated(names: Iterable[str]) -> list[str]:
    """Return the names that occur more than once."""
    return [name for name, count in Counter(names).items() if count > 1]


def _is_one_object(line: str) -> bool:
    """Say whether a line looks like a whole JSON object, as in JSON Lines."""
    line = line.strip()
    return line.startswith("{") and line.endswith("}") and line.count("{") == line.count("}")


def _without_doubled_keys(pairs: list[tuple[str, Any]]) -> JsonObject:
    """Build a JSON object from its pairs. A key given twice is refused if it is one of ours."""
    record = dict(pairs)
    if len(record) < len(pairs) and (doubled := KEYS.intersection(_repeated(key for key, _ in pairs))):
        raise InputError(f'the key "{min(doubled)}" is given twice; keep one.')
    return record


def _document_records(name: str, line: int, text: str) -> Records:
    """Yield the place and value of each record in JSON text that starts at `line` of the file `name`.

    Records stand one after another, or in arrays. Text that is invalid or too long is refused.
    """
    if len(text) > MAX_LINE_CHARACTERS:
        raise InputError(
            f"{name} line {line}: over {MAX_LINE_CHARACTERS:,} characters; write one task a line."
        )
    decoder = json.JSONDecoder(object_pairs_hook=_without_doubled_keys)
    start = end = 0
    in_array = False
    while token := re.compile(r"[^\s,\ufeff]").search(text, end):
        line += text.count("\n", start, token.start())
        start = token.start()
        where = f"{name} line {line}"
        if token[0] == ("]" if in_array else "["):
            in_array = not in_array
            end = start + 1
            continue
        try:
            record, end = decoder.raw_decode(text, start)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        except json.JSONDecodeError as error:
            advice = "" if token[0] == "{" else f". {FORMATS}"
            raise InputError(f"{where}: the task is not valid JSON ({error.msg}){advice}.") from None
        except (RecursionError, ValueError):
            raise InputError(
                f"{where}: a number is too long, or the tree passes the limit of depth {MAX_DEPTH}."
            ) from None
        yield where, record
    if in_array:
        raise InputError(f"{name} line {line}: the array is never closed; the file may be cut short.")


HEADER_WITHIN = 20
"""Rows, so that a title may stand above the header."""


class TableRow(NamedTuple):
    """A row of a table, with the line where it starts."""

    line: int
    cells: dict[str, str]
    """By title, in lower case and without spaces, dashes or underscores."""


def read_table(text: str, path: Path, is_header: Callable[[list[str]], bool], example: str) -> list[TableRow]:
    """Return the rows of a .csv or .tsv text below the first line whose titles satisfy `is_header`.

    The header decides the delimiter. A table without a header or rows is refused, and `example` is the header
    that the error suggests.
    """
    lines = io.StringIO(text, newline="").readlines()
    for start, line in enumerate(lines[:HEADER_WITHIN]):
        for delimiter in ",;\t":
            with suppress(csv.Error):
                cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                titles = [re.sub(r"[\s_-]", "", title.lower()) for title in cells]
                if is_header(titles):
                    if rows := list(_table_rows(lines, start + 1, delimiter, titles, path)):
                        return rows
                    raise InputError(f"{path} has no rows below its header.")
    raise InputError(f"{path} must have a row that names its columns, such as {example}.")


def _table_rows(
    lines: list[str], first: int, delimiter: str, titles: list[str], path: Path
) -> Iterator[TableRow]:
    """Yield the rows that are not blank, from the line with index `first` on. Missing cells are empty.

    A repeated title, a row with too many cells, or bad quoting is refused.
    """
    if doubled := _repeated(filter(None, titles)):
        raise InputError(f"{path} has two columns called {doubled[0]}; keep one.")
    trimmed = (re.sub(r'" +(\r?\n?)$', r'"\1', line) for line in lines[first:])
    reader = csv.reader(trimmed, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = first + 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[len(titles) :]):
                raise InputError(f"{path} line {line} has {len(cells)} cells for {len(titles)} columns.")
            if any(cells):
                yield TableRow(line, dict.fromkeys(titles, "") | dict(zip(titles, cells, strict=False)))
            line = first + reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f'{path} line {line}: {error}; put a cell that holds a " in quotes, and write that mark twice.'
        ) from None


_NO_PATH = {
    "part of a drawing": r"\s*([│├└]|[|`+\\]--|[-=\s]{4,}$)",
    "a heading": r"(?![A-Za-z]:$).*:$|\s*Directory( of|:) ",
    "a summary": r"total \d+\w?$|\d+ director(y|ies)(, \d+ files?)?$",
    "a line of a long listing": r"[-dl][-rwxsStT]{9}[.+@]?\s|[0-9a-f]{32,}\s|.*\S *\t",
    "a link or an edge": r".* (->|=>|→) |\s*\S+ -- \S+;?$",
    "the end of a tree in the Newick format": r"[^/]*\)[^/)]*;$",
    "a command, a message or a comment": r"\s*[$#>] |PS [A-Z]:.*>|[A-Z]:\\[^>]*>|(find|ls|tree): ",
    "a line of an indented outline": r"\s(?!.*[/\\].)",
}
"""Patterns of lines that are no paths, by what they are instead."""
_NO_LIST = {
    "an outline": r"\s*([-*+•]|\d+(\.\d+)+\.?)\s",
    "markup": r"\s*<.*>$",
    "a list of trails": r".* (>|»|›) ",
}
"""These may be names, but not of most lines."""
_FROM_FOLDER = r'\s*"?(\.?[/\\]|[A-Za-z]:[/\\]|\.$)'
_GIT_QUOTED = re.compile(r'"([^\\]|\\["\\abfnrtv]|\\[0-3][0-7]{2})*"')


def tree_of_list(text: str, path: Path) -> Task:
    """Return the tree, without a goal, of a text with one path a line, and refuse any other kind of text.

    Its root is the deepest folder that holds everything.
    """
    numbered = enumerate(textwrap.dedent(re.sub(r"\r\n?|\0", "\n", text)).split("\n"), 1)
    lines = {number: line.rstrip() for number, line in numbered if line.strip()}
    _require_path_list(lines, path)
    separators = _separators([line.strip() for line in lines.values()])
    paths: set[NodePath] = set()
    for number, line in lines.items():
        with errors_at(f"{path} line {number}"):
            parts = _path_parts(line.strip(), separators)
            while parts and parts not in paths:
                checked_name(parts[-1], "a name")
                paths.add(parts)
                parts = parts[:-1]
            if len(paths) > MAX_OWN_NODES:
                raise InputError(f"the tree passes the limit of {MAX_OWN_NODES:,} nodes.")
    inner = {parts[:-1] for parts in paths}
    folders = [parts[:-1] for parts in paths - inner]
    shared = os.path.commonprefix(folders)  # noqa: RUF071 - these are tuples of names
    below = (parts[len(shared) :] for parts in paths if len(parts) > len(shared))
    with errors_at(path):
        tree = tree_of_paths((shared[-1] if shared else ROOT, *parts) for parts in ((), *below))
    return replace(tree, root_path="/".join(shared))


def _require_path_list(lines: dict[int, str], path: Path) -> None:
    """Refuse lines, given by their numbers, that are not plainly a list of paths."""

    def matching(pattern: str) -> set[int]:
        """Return the numbers of the lines that match."""
        match = re.compile(pattern).match
        return {number for number, line in lines.items() if match(line)}

    odd = {kind: matching(pattern) for kind, pattern in _NO_PATH.items()}
    if len(from_folder := matching(_FROM_FOLDER)) > len(lines) / 2:
        odd["unlike the other lines, which begin with a folder"] = lines.keys() - from_folder
    for kind, pattern in _NO_LIST.items():
        if len(matching(pattern)) > len(lines) / 2:
            odd[f"part of {kind}"] = matching(pattern)
    if not any(odd.values()) and _is_table(lines.values()):
        odd["a row of a table"] = set(lines)
    for number in lines:
        for kind, numbers in odd.items():
            if number in numbers:
                raise InputError(
                    f"{path} line {number}: this is no path, but {kind}; give one whole path a line, as "
                    "`git ls-files`, `find` or `dir /s /b` prints them, or a .csv table with the columns "
                    "parent and child."
                )


def _is_table(lines: Collection[str]) -> bool:
    """Say whether lines look like a table's rows, and not like paths.

    All must hold one delimiter, and either the first two columns share a name, or no line has a slash and the
    delimiter is no space.
    """
    for delimiter in ",;| ":
        if all(delimiter in line for line in lines):
            rows = [[cell.strip() for cell in line.split(delimiter)] for line in lines]
            has_chain = not {row[0] for row in rows}.isdisjoint(row[1] for row in rows)
            if has_chain or (delimiter != " " and "/" not in "".join(lines)):
                return True
    return False


def _separators(texts: list[str]) -> str:
    """Return the characters that part folders. Where slashes do, a backslash is a letter of a name."""
    if any(re.match(r'"?([A-Za-z]:|\.|\\)\\', text) for text in texts):
        return "/\\"
    if any("/" in text for text in texts):
        return "/"
    return "\\" if any("\\" in text and not _GIT_QUOTED.fullmatch(text) for text in texts) else "/"


def _path_parts(line: str, separators: str) -> NodePath:
    """Split a path, which may be quoted, into its names, without empty ones and `.`.

    A path that is too deep is refused.
    """
    # git quotes an unusual name, and escapes its bytes.
    if separators == "/" and _GIT_QUOTED.fullmatch(line):
        line = unicodedata.normalize("NFC", codecs.escape_decode(line[1:-1].encode())[0].decode())
    elif re.fullmatch('".*"', line):
        line = line[1:-1]
    parts = [part.strip() for part in re.split(f"[{re.escape(separators)}]", line)]
    parts = [part for part in parts if part not in ("", ".")]
    if len(parts) > MAX_DEPTH:
        raise InputError(f"the path passes the limit of depth {MAX_DEPTH}.")
    return tuple(parts)
