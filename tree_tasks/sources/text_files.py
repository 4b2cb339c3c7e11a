"""Records from a file of JSON or JSON Lines, each with the line where it starts."""

import codecs
import csv
import io
import json
import lzma
import re
import unicodedata
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from tree_tasks.errors import InputError, first_line, warn
from tree_tasks.game.tasks import MAX_DEPTH, MAX_OWN_NODES
from tree_tasks.sources.records import KEYS, ROOT, Node, at_line, checked_name
from tree_tasks.storage.files import JsonObject

MAX_LINE_CHARACTERS = 64_000_000
"""Also the limit for a whole file that is not JSON Lines, since that is read at once."""
SUFFIXES = frozenset({".json", ".jsonl", ".ndjson"})
FORMATS = (
    "tasks are read from JSON or JSON Lines (plain, .gz, .bz2, .xz or .zip), Parquet, a list of paths "
    "(.txt), a table of parents and children (.csv), or a dataset folder"
)

Located = Iterator[tuple[str, Any]]


def json_records(path: Path, name: str) -> Located:
    """`name` is what the user calls the file. Its suffix gives the compression."""
    is_json = bool(SUFFIXES.intersection(Path(name.lower()).suffixes))
    try:
        with LocalFileSystem().open(str(path), compression=infer_compression(name)) as raw:
            data = io.BufferedReader(raw)
            file = io.TextIOWrapper(data, json.detect_encoding(data.peek(4)[:4]))
            number = 0
            while line := file.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                if not line.strip():
                    continue
                if not is_json and line.lstrip()[0] not in "{[":
                    raise InputError(f"{name} is in another format; {FORMATS}.")
                is_json = True
                rest = "" if _is_one_object(line) else file.read(MAX_LINE_CHARACTERS)
                yield from _document_records(name, number, line + rest)
    except UnicodeError:
        cause = "not UTF-8 or UTF-16 text; save it as UTF-8" if is_json else f"in another format; {FORMATS}"
        raise InputError(f"{name} is {cause}.") from None
    except (OSError, EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read {name}: {first_line(error)}.") from None


def _is_one_object(line: str) -> bool:
    return (
        line.lstrip().startswith("{") and line.rstrip().endswith("}") and line.count("{") == line.count("}")
    )


def _without_doubled_keys(pairs: list[tuple[str, Any]]) -> JsonObject:
    record = dict(pairs)
    if len(record) < len(pairs):
        for key in (key for key, count in Counter(key for key, _ in pairs).items() if count > 1):
            if key in KEYS:
                raise InputError(f'the key "{key}" is given twice; keep one.')
            warn(f"the key {key[:40]!r} is given twice in a task; neither is read.")
    return record


def _document_records(name: str, line: int, text: str) -> Located:
    """Objects one after another, or arrays of them."""
    if len(text) > MAX_LINE_CHARACTERS:
        raise InputError(
            f"{name} line {line}: over {MAX_LINE_CHARACTERS:,} characters; write one task a line."
        )
    decoder = json.JSONDecoder(object_pairs_hook=_without_doubled_keys)
    start = 0
    end = 0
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
            raise InputError(f"{where}: the task is not valid JSON ({error.msg}).") from None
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


Folder = dict[str, "Folder"]
_FORMS = (
    "give one whole path a line, as `git ls-files`, `find` or `dir /s /b` prints them, or a .csv table "
    "with the columns parent and child"
)
_NO_PATH = {
    "part of a drawing": r"[│├└]|[|`+\\]--|[-=\s]{4,}$",
    "a heading": r"(?![A-Za-z]:$).*:$|Directory of |Directory: ",
    "a summary": r"total \d+\w?$|\d+ director(y|ies)(, \d+ files?)?$",
    "a line of a long listing": r"[-dl][-rwxsStT]{9}[.+@]?\s|[0-9a-f]{32,}\s|.*\t",
    "a link or an edge": r".* (->|=>|→) |\S+ -- \S+;?$",
    "a command, a message or a comment": r"[$#>] |PS [A-Z]:.*>|[A-Z]:\\[^>]*>|(find|ls|tree): ",
}
"""By what the line is instead."""
_NO_LIST = {
    "an outline": r"([-*+•]|\d+(\.\d+)+\.?)\s",
    "markup": r"<.*>$",
    "a list of trails": r".* (>|»|›) ",
}
"""These may be names, but not of most lines."""
_ANCHOR = re.compile(r"\.?[/\\]|[A-Za-z]:[/\\]")
_GIT_QUOTED = re.compile(r'"([^\\]|\\["\\abfnrtv]|\\[0-3][0-7]{2})*"')


def tree_of_paths(text: str, path: Path) -> Node:
    """The root is the deepest folder that holds everything."""
    numbered = enumerate(re.split(r"\r\n|[\r\n\0]", text), 1)
    lines = {number: line.rstrip() for number, line in numbered if line.strip()}
    _require_list(lines, path)
    separators = _separators([line.strip() for line in lines.values()])
    top: Folder = {}
    size = 0
    for number, line in lines.items():
        with at_line(path, number):
            folder = top
            for part in _parts(line.strip(), separators):
                if part not in folder:
                    folder[checked_name(part, "a name")] = {}
                    size += 1
                folder = folder[part]
            if size > MAX_OWN_NODES:
                raise InputError(f"the tree passes the limit of {MAX_OWN_NODES:,} nodes.")
    name = ROOT
    while len(top) == 1 and any(top.values()):
        ((name, top),) = top.items()
    return _as_node(name, top)


def _require_list(lines: dict[int, str], path: Path) -> None:
    texts = [line.strip() for line in lines.values()]
    margin = min(len(line) - len(line.lstrip()) for line in lines.values())
    is_anchored = 2 * sum(bool(_ANCHOR.match(text.strip('"'))) for text in texts) > len(texts)
    patterns = {kind: re.compile(pattern) for kind, pattern in _NO_PATH.items()}
    for (number, line), text in zip(lines.items(), texts, strict=True):
        kind = next((kind for kind, pattern in patterns.items() if pattern.match(text)), None)
        if not kind and line[margin].isspace() and not re.search(r"[/\\].", text):
            kind = "a line of an indented outline"
        if not kind and is_anchored and text != "." and not _ANCHOR.match(text.strip('"')):
            kind = "unlike the other lines, which begin with a folder"
        if kind:
            raise InputError(f"{path} line {number}: this is no path, but {kind}; {_FORMS}.")
    if kind := _other_format(texts):
        raise InputError(f"{path} looks like {kind}, not a list of paths; {_FORMS}.")


def _other_format(texts: list[str]) -> str | None:
    for kind, pattern in _NO_LIST.items():
        if 2 * sum(bool(re.match(pattern, text)) for text in texts) > len(texts):
            return kind
    if re.search(r"\(.*,.*\).*;$", "".join(texts)[-100_000:]) and texts[0].startswith(("(", "[")):
        return "a tree in the Newick format"
    for delimiter in (",", ";", "|", " "):
        pairs = [[cell.strip() for cell in text.split(delimiter)] for text in texts]
        if all(len(pair) > 1 for pair in pairs):
            has_chain = not {pair[0] for pair in pairs}.isdisjoint(pair[1] for pair in pairs)
            if has_chain or (delimiter != " " and not any("/" in text for text in texts)):
                return "a table"
    if len(texts) == 1 and not re.search(r"[/\\]", texts[0]):
        return "one line of text"
    return None


def _separators(texts: list[str]) -> str:
    """Where slashes part the folders, a backslash is a letter of a name."""
    if any(re.match(r'"?([A-Za-z]:|\.|\\)\\', text) for text in texts):
        return "/\\"
    if any("/" in text for text in texts):
        return "/"
    return "\\" if any("\\" in text and not _GIT_QUOTED.fullmatch(text) for text in texts) else "/"


def _parts(line: str, separators: str) -> list[str]:
    if separators == "/" and _GIT_QUOTED.fullmatch(
        line
    ):  # git quotes an unusual name, and escapes its bytes.
        line = unicodedata.normalize("NFC", codecs.escape_decode(line[1:-1].encode())[0].decode())
    elif len(line) > 1 and line[0] == line[-1] == '"':
        line = line[1:-1]
    parts = [part.strip() for part in re.split(f"[{re.escape(separators)}]", line)]
    parts = [part for part in parts if part not in ("", ".")]
    if len(parts) > MAX_DEPTH:
        raise InputError(f"the path passes the limit of depth {MAX_DEPTH}.")
    return parts


def _as_node(name: str, folder: Folder) -> Node:
    return {"name": name, "children": [_as_node(*entry) for entry in sorted(folder.items())]}
