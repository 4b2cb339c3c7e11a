"""Reading tasks from a file, a dataset or any iterable of records, and writing them."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tree_tasks.errors import InputError, warn
from tree_tasks.sources.json_records import SUFFIXES, Located, json_records
from tree_tasks.sources.records import task_from_record, task_record
from tree_tasks.storage.files import atomic
from tree_tasks.tasks import Task

TaskInput = str | os.PathLike[str] | Iterable[Task | dict[str, Any]]
Check = Callable[[Task], None]


class TaskReader:
    """A source of tasks, opened once and read as often as needed.

    `split` is the one that is really read: the one asked for, or else `test`, or else the only
    one. It is None for a source without splits.
    """

    def __init__(
        self,
        source: TaskInput,
        split: str | None = None,
        config: str | None = None,
        revision: str | None = None,
    ) -> None:
        self.name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the input"
        self.split: str | None = None
        found = _open(source, config, revision)
        if isinstance(found, Mapping):
            self.split = self._choose(list(found), split or "test")
        self._records: Callable[[], Located] = found[self.split] if self.split else found

    def _choose(self, splits: list[str], wanted: str) -> str:
        if wanted in splits:
            return wanted
        if len(splits) != 1 or (wanted == "train" and splits[0] in ("test", "validation")):
            raise InputError(f"{self.name} has no {wanted} split, only {', '.join(splits)}.")
        warn(f"{self.name} has no {wanted} split, so its only one, {splits[0]}, is used.")
        return splits[0]

    def read(self, check: Check | None = None) -> Iterator[Task]:
        empty = True
        for where, record in self._records():
            try:
                task = record if isinstance(record, Task) else task_from_record(record)
                if check:
                    check(task)
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
            empty = False
            yield task
        if empty:
            raise InputError(f"{self.name} holds no tasks.")


def read_tasks(
    source: TaskInput,
    *,
    split: str = "test",
    config: str | None = None,
    revision: str | None = None,
    check: Check | None = None,
) -> Iterator[Task]:
    """Stream validated tasks from a file, a dataset folder, a Hub id, or any iterable of records.

    `split` and `config` choose within a dataset. Errors, `check`'s too, name the line or row.
    """
    yield from TaskReader(source, split, config, revision).read(check)


def write_tasks(path: str | os.PathLike[str], tasks: Iterable[Task]) -> None:
    """Write tasks as JSON Lines, atomically."""
    with atomic(Path(path).expanduser()) as partial, partial.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(task_record(task)) + "\n" for task in tasks)


def _open(source: TaskInput, config: str | None, revision: str | None) -> Any:
    """A function that yields records, or one for each split."""
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if revision and (path is None or path.exists()):
        warn("dataset_revision has no effect, since the tasks are not on the Hub.")
    if config and (path is None or path.is_file()):
        warn("dataset_config has no effect, since the tasks are not in a dataset with configurations.")
    if isinstance(source, dict):
        return {str(split): partial(_numbered, rows) for split, rows in source.items()}
    if path is None:
        return partial(_numbered, source)
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if path.is_file() and ".parquet" not in suffixes:
        return partial(json_records, path, str(path))
    if not path.exists() and (
        suffixes & {*SUFFIXES, ".parquet"} or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(source))
    ):
        raise InputError(f"{source} does not exist; give a task file, a dataset folder or a Hub id.")
    from tree_tasks.sources import dataset_records  # Only now, since `datasets` is slow to import.

    if path.is_file():
        return partial(dataset_records.parquet_records, path)
    return dataset_records.open_dataset(str(path) if path.exists() else str(source), config, revision)


def _numbered(rows: Any) -> Located:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))
