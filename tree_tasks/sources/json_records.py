"""Records from a file of JSON or JSON Lines, each with the line where it starts."""

import io
import json
import lzma
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fsspec.implementations.local import LocalFileSystem
from fsspec.utils import infer_compression

from tree_tasks.errors import InputError, first_line, warn
from tree_tasks.game.tasks import MAX_DEPTH
from tree_tasks.sources.records import KEYS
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
