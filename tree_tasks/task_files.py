"""Reading tasks from JSON Lines, a JSON array, or a `datasets` dataset."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from tree_tasks.errors import InputError, first_line
from tree_tasks.files import atomic
from tree_tasks.records import task_from_record, task_record
from tree_tasks.tasks import MAX_DEPTH, Task

MAX_LINE_CHARACTERS = 64_000_000
"""Also the limit for a whole file that is not JSON Lines, since that is read at once."""

TaskInput = str | os.PathLike[str] | Iterable[Task | dict[str, Any]]
_Located = Iterator[tuple[str, Any]]


def read_tasks(
    source: TaskInput,
    *,
    split: str = "test",
    config: str | None = None,
    revision: str | None = None,
    check: Callable[[Task], None] | None = None,
) -> Iterator[Task]:
    """Stream validated tasks from a file, a dataset folder, a Hub id, or any iterable of records.

    `split` and `config` choose within a dataset. Errors, `check`'s too, name the line or row.
    """
    empty = True
    for where, record in _records(source, split, config, revision):
        try:
            task = record if isinstance(record, Task) else task_from_record(record)
            if check:
                check(task)
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
        empty = False
        yield task
    if empty:
        raise InputError(
            f"{source if isinstance(source, str | os.PathLike) else 'the input'} holds no tasks."
        )


def write_tasks(path: str | os.PathLike[str], tasks: Iterable[Task]) -> None:
    """Write tasks as JSON Lines, atomically."""
    with atomic(Path(path)) as partial, partial.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(task_record(task)) + "\n" for task in tasks)


def _records(source: TaskInput, split: str, config: str | None, revision: str | None) -> _Located:
    if not isinstance(source, str | os.PathLike):
        rows = _choose_split(source, split, "the dataset") if isinstance(source, dict) else source
        return ((f"row {number}", row) for number, row in enumerate(rows, 1))
    path = Path(source).expanduser()
    if path.is_file() and path.suffix != ".parquet":
        return _file_records(path)
    if not path.exists() and (
        path.suffix in (".json", ".jsonl", ".parquet") or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(source))
    ):
        raise InputError(f"{source} does not exist; give a task file, a dataset folder or a Hub id.")
    return _dataset_records(str(path) if path.exists() else str(source), split, config, revision)


def _dataset_records(name: str, split: str, config: str | None, revision: str | None) -> _Located:
    import datasets  # Slow to import, and task files do not need it.

    try:
        if any(Path(name, marker).exists() for marker in ("dataset_dict.json", "state.json")):
            loaded = datasets.load_from_disk(name)
        elif Path(name).is_file():
            loaded = datasets.load_dataset("parquet", data_files=name, streaming=True)
        else:
            loaded = datasets.load_dataset(name, config, revision=revision, streaming=Path(name).exists())
    except Exception as error:  # `datasets` raises many unrelated types for what it cannot open.
        raise InputError(f"cannot open the dataset {name}: {first_line(error)}") from error
    rows = _choose_split(loaded, split, name) if isinstance(loaded, dict) else loaded
    return ((f"{name} row {number}", row) for number, row in enumerate(rows, 1))


def _choose_split(splits: Any, split: str, name: str) -> Any:
    if split not in splits and len(splits) != 1:
        raise InputError(f"{name} has no {split} split; choose from {', '.join(splits)}.")
    return splits[split] if split in splits else next(iter(splits.values()))


def _file_records(path: Path) -> _Located:
    try:
        with path.open(encoding="utf-8-sig") as file:
            number = 0
            while line := file.readline(MAX_LINE_CHARACTERS + 1):
                number += 1
                if line.strip() and not _is_one_object(line):
                    yield from _document_records(path, number, line + file.read(MAX_LINE_CHARACTERS))
                    return
                if line.strip():
                    yield from _document_records(path, number, line)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text; save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None


def _is_one_object(line: str) -> bool:
    return (
        line.lstrip().startswith("{") and line.rstrip().endswith("}") and line.count("{") == line.count("}")
    )


def _document_records(path: Path, line: int, text: str) -> _Located:
    """Objects one after another, or arrays of them, each located at the line where it starts."""
    if len(text) > MAX_LINE_CHARACTERS:
        raise InputError(
            f"{path} line {line}: over {MAX_LINE_CHARACTERS:,} characters; write one task a line."
        )
    decoder, start, end, in_array = json.JSONDecoder(), 0, 0, False
    while token := re.compile(r"[^\s,\ufeff]").search(text, end):
        line += text.count("\n", start, token.start())
        start = token.start()
        if token[0] == ("]" if in_array else "["):
            in_array, end = not in_array, start + 1
            continue
        try:
            record, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(f"{path} line {line}: the task is not valid JSON ({error.msg}).") from None
        except (RecursionError, ValueError):
            raise InputError(
                f"{path} line {line}: a number is too long, or the tree passes the limit of depth "
                f"{MAX_DEPTH}."
            ) from None
        yield f"{path} line {line}", record
    if in_array:
        raise InputError(f"{path} line {line}: the array is never closed; the file may be cut short.")
