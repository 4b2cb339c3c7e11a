"""Reading tasks from a file, a dataset or any iterable of records, and writing them."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tree_tasks.errors import InputError, warn
from tree_tasks.game.tasks import MAX_OWN_NODES, SPLITS, Stream, Task
from tree_tasks.sources.parent_tables import tree_of_table
from tree_tasks.sources.python_source import is_python_source, read_python_source
from tree_tasks.sources.queries import described_tasks, read_queries, split_of_goal
from tree_tasks.sources.records import NO_GOAL, Node, task_record, tree_from_record
from tree_tasks.sources.text_files import SUFFIXES, Located, json_records, tree_of_paths
from tree_tasks.storage.files import JsonObject, atomic, read_text

FilePath = str | os.PathLike[str]
TaskInput = FilePath | Iterable[Task | JsonObject]
Check = Callable[[Task], None]
DRAWS, DRAWN_NODES = 200, 400_000
"""How many goals are drawn in a tree by default. A large tree gets as many as hold this many nodes."""


class TaskReader:
    """A source of tasks, opened once and read as often as needed.

    `split` is the one that is really read: the one asked for, or else `test`, or else the only
    one. It is None for a source without splits. Queries, from a table or from Python source, are split
    by their goals, and all are read unless a split is asked for.
    """

    def __init__(
        self,
        source: TaskInput,
        split: str | None = None,
        config: str | None = None,
        revision: str | None = None,
        queries: FilePath | None = None,
    ) -> None:
        self.name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the input"
        self.split: str | None = None
        found = _open(source, config, revision) if queries is None else _asked(source, queries)
        if isinstance(found, list):
            found = _by_goal(found) if split else partial(_located, found)
        self.splits = list(found) if isinstance(found, Mapping) else []
        if isinstance(found, Mapping):
            self.split = self._choose(self.splits, split or "test")
            found = found[self.split]
        self._records: Callable[[], Located] = found

    def _choose(self, splits: list[str], wanted: str) -> str:
        if wanted in splits:
            return wanted
        if len(splits) != 1 or (wanted == "train" and splits[0] in ("test", "validation")):
            raise InputError(f"{self.name} has no {wanted} split, only {', '.join(splits)}.")
        warn(f"{self.name} has no {wanted} split, so its only one, {splits[0]}, is used.")
        return splits[0]

    def trees(self, check: Check | None = None) -> Iterator[Task]:
        """Each task as it is given, with `NO_GOAL` if it names none. Every error names its place."""
        empty = True
        for where, record in self._records():
            try:
                tree = record if isinstance(record, Task) else tree_from_record(record)
                if check:
                    check(tree.with_goal(tree.leaves[0]) if tree.goal == NO_GOAL else tree)
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
            empty = False
            yield tree
        if empty:
            raise InputError(
                f"{self.name} holds no tasks{f' in its {self.split} split' if self.split else ''}."
            )


def with_goals(tree: Task, draws: int | None, seed: int) -> Iterator[Task]:
    """A tree that names no goal, with one drawn leaf after another."""
    leaves = tree.leaves
    stream = Stream("goals", seed, tree.digest.hex())
    for _ in range(draws or min(DRAWS, max(DRAWN_NODES // len(tree.names), 1))):
        yield tree.with_goal(leaves[stream.below(len(leaves))])


def read_tasks(
    source: TaskInput,
    *,
    split: str | None = None,
    queries: FilePath | None = None,
    config: str | None = None,
    revision: str | None = None,
    check: Check | None = None,
    draws: int | None = None,
    seed: int = 0,
) -> Iterator[Task]:
    """Stream validated tasks from a file, a dataset, a folder of Python source, or any iterable of records.

    `queries` is a table of queries and goals in the source's one tree. `split` and `config` choose within
    a dataset. Errors, `check`'s too, name the line or row.
    A tree that names no goal gives `draws` tasks, whose goals follow from `seed`.
    """
    for tree in TaskReader(source, split, config, revision, queries).trees(check):
        yield from with_goals(tree, draws, seed) if tree.goal == NO_GOAL else [tree]


def write_tasks(path: str | os.PathLike[str], tasks: Iterable[Task]) -> None:
    """Write tasks as JSON Lines, atomically."""
    with atomic(Path(path).expanduser()) as partial, partial.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(task_record(task)) + "\n" for task in tasks)


def read_tree(source: TaskInput) -> Task:
    """The one tree of a source, without any goal that it names."""
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if path and path.is_dir() and is_python_source(path):
        return described_tasks(read_python_source(path))[0]
    reader = TaskReader(source)
    first, *others = {tree.tree_id: tree for tree in reader.trees()}.values()
    if others:
        raise InputError(f"{reader.name} holds {len(others) + 1} trees, but queries are about one.")
    return first.with_goal(NO_GOAL)


def _asked(source: TaskInput, queries: FilePath) -> list[Task]:
    return read_queries(Path(queries).expanduser(), read_tree(source))


def _by_goal(tasks: list[Task]) -> dict[str, Callable[[], Located]]:
    splits = defaultdict(list)
    for task in tasks:
        splits[split_of_goal(task)].append(task)
    return {split: partial(_located, splits[split]) for split in SPLITS}


def _located(tasks: list[Task]) -> Located:
    return ((f"the goal {task.labels[task.goal]}", task) for task in tasks)


def _open(source: TaskInput, config: str | None, revision: str | None) -> Any:
    """A function that yields records, one for each split, or a list of tasks with queries."""
    path = Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
    if revision and (path is None or path.exists()):
        warn("dataset_revision has no effect, since the tasks are not on the Hub.")
    if config and (path is None or path.is_file()):
        warn("dataset_config has no effect, since the tasks are not in a dataset with configurations.")
    if isinstance(source, dict):
        return {str(split): partial(_numbered, rows) for split, rows in source.items()}
    if path is None:
        return partial(_numbered, source)
    if path.is_dir() and is_python_source(path):
        if tasks := described_tasks(read_python_source(path))[1]:
            return tasks
        raise InputError(f"{source} holds no docstrings to take for queries; give your own with --queries.")
    suffixes = {suffix.lower() for suffix in path.suffixes}
    if path.is_file() and is_hierarchy(path):
        return partial(iter, [(str(path), _hierarchy(path))])
    if path.is_file() and ".parquet" not in suffixes:
        return partial(json_records, path, str(path))
    if not path.exists() and (
        suffixes & {*SUFFIXES, *TABLES, ".txt", ".parquet"}
        or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(source))
    ):
        raise InputError(f"{source} does not exist; give a task file, a dataset folder or a Hub id.")
    from tree_tasks.sources import dataset_records  # Only now, since `datasets` is slow to import.

    if path.is_file():
        return partial(dataset_records.parquet_records, path)
    return dataset_records.open_dataset(str(path) if path.exists() else str(source), config, revision)


def _hierarchy(path: Path) -> Task:
    root = read_hierarchy(path)
    try:
        return tree_from_record({"tree": root})
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _numbered(rows: Any) -> Located:
    return ((f"row {number}", row) for number, row in enumerate(rows, 1))


MAX_BYTES = 64_000_000
TABLES = (".csv", ".tsv")
LISTS = ("", ".txt", ".lst", ".list")


def is_hierarchy(path: Path) -> bool:
    """By its suffix. A text file may hold JSON all the same."""
    with path.open("rb") as file:
        start = file.read(4096).decode("ascii", errors="ignore").replace("\0", "")
    return path.suffix.lower() in (*TABLES, *LISTS) and not re.match(r'\s*(\{\s*["}]|\[\s*[{\]])', start)


def read_hierarchy(path: Path) -> Node:
    text = read_text(path, MAX_BYTES)
    if text.count("\n") > 2 * MAX_OWN_NODES:
        raise InputError(f"{path} passes the limit of {MAX_OWN_NODES:,} nodes.")
    if not text.strip():
        raise InputError(f"{path} holds no tasks.")
    return tree_of_table(text, path) if path.suffix.lower() in TABLES else tree_of_paths(text, path)
