"""Reading tasks from a file, a dataset or any iterable of records, and writing them.

`datasets` says which files make a split. We read each file alone, since it would force the schema of the
first on the rest, and deeper trees nest differently. It is slow to import, so only its users import it.
"""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from tree_tasks.errors import InputError, errors_at, library_errors, warn
from tree_tasks.game.tasks import MAX_OWN_NODES, SPLITS, Stream, Task
from tree_tasks.sources import records
from tree_tasks.sources.parent_tables import tree_of_table
from tree_tasks.sources.python_source import python_files, read_python_source
from tree_tasks.sources.records import NO_GOAL, tree_from_record
from tree_tasks.sources.text_files import Records, json_records, read_table, tree_of_list
from tree_tasks.storage.files import JsonObject, atomic, read_text
from tree_tasks.storage.folders import CARD_FILE

FilePath = str | os.PathLike[str]
TaskInput = FilePath | Iterable[Task | JsonObject]
DRAWS, DRAWN_NODES = 200, 400_000
"""How many goals are drawn in a tree by default. A large tree gets as many as hold this many nodes."""
ALL_GOALS = "all"
"""The split of queries that has every goal."""
MAX_BYTES = 64_000_000
TABLES = (".csv", ".tsv")
LISTS = ("", ".txt", ".lst", ".list")
_TASK_FILE = re.compile(r"\.((nd)?jsonl?|[ct]sv|txt|parquet)\b", re.IGNORECASE)
_Splits = Mapping[str | None, Callable[[], Records]]
"""A function that reads each split. A source without splits has the one key None."""


class TaskReader:
    """A source of tasks, opened once and read as often as needed.

    `split` is the one that is really read: the one asked for, or else `test`, or else the only
    one. It is None for a source without splits. Queries, from a table or from Python source, are split
    by their goals. Unless a split is asked for, all are read or, with `held_out`, those of the test split.
    """

    def __init__(
        self,
        source: TaskInput,
        split: str | None = None,
        config: str | None = None,
        revision: str | None = None,
        queries: FilePath | None = None,
        held_out: bool = False,
    ) -> None:
        """Open the source, which may download it, and choose the split to read.

        With `queries`, that table is read now, and the source must hold just one tree.
        """
        self.name = os.fspath(source) if isinstance(source, str | os.PathLike) else "the input"
        if queries is None:
            opened = _open(source, config, revision)
        else:
            opened = _read_queries(Path(queries).expanduser(), read_tree(source))
        if isinstance(opened, list):
            opened = {name: partial(_with_goal_in, name, opened) for name in (*SPLITS, ALL_GOALS)}
            split = split or ("test" if held_out else ALL_GOALS)
        self.splits = list(filter(None, opened))
        self.split = None if None in opened else self._choose(split or "test")
        self._records = opened[self.split]

    def _choose(self, wanted: str) -> str:
        """Return the wanted split, or else with a warning the only one, and refuse if there are several.

        A lone test or validation split is refused in place of `train`.
        """
        splits = self.splits
        if wanted in splits:
            return wanted
        if len(splits) != 1 or (wanted == "train" and splits[0] in ("test", "validation")):
            raise InputError(f"{self.name} has no {wanted} split, only {', '.join(splits)}.")
        warn(f"{self.name} has no {wanted} split, so its only one, {splits[0]}, is used.")
        return splits[0]

    def trees(self) -> Iterator[Task]:
        """Yield each task with its place, which any error names too, and with `NO_GOAL` if it names no goal.

        A source with no tasks is refused.
        """
        tree = None
        for place, record in self._records():
            with errors_at(place):
                tree = record if isinstance(record, Task) else tree_from_record(record, tree)
            yield tree.read_at(place)
        if tree is None:
            in_split = f" in its {self.split} split" if self.split else ""
            advice = f"; the split {ALL_GOALS} has every goal" if ALL_GOALS in self.splits else ""
            raise InputError(f"{self.name} holds no tasks{in_split}{advice}.")


def with_goals(tree: Task, draws: int | None, seed: int) -> Iterator[Task]:
    """Yield `draws` tasks on a tree that names no goal, each with a leaf drawn with replacement as its goal.

    By default there are `DRAWS` of them, or fewer on a large tree.
    """
    stream = Stream("goals", seed, tree.digest.hex())
    for _ in range(draws or min(DRAWS, max(DRAWN_NODES // len(tree.names), 1))):
        yield tree.with_goal(stream.choice(tree.leaves))


def read_tasks(
    source: TaskInput,
    *,
    split: str | None = None,
    queries: FilePath | None = None,
    config: str | None = None,
    revision: str | None = None,
    draws: int | None = None,
    seed: int = 0,
) -> Iterator[Task]:
    """Stream validated tasks from a file, a dataset, a folder of Python source, or any iterable of records.

    `queries` is a table of queries and goals in the source's one tree. `split` and `config` choose within
    a dataset. Errors name the line or row.
    A tree that names no goal gives `draws` tasks, whose goals follow from `seed`.
    """
    for tree in TaskReader(source, split, config, revision, queries).trees():
        yield from with_goals(tree, draws, seed) if tree.goal == NO_GOAL else [tree]


def write_tasks(path: FilePath, tasks: Iterable[Task]) -> None:
    """Write tasks as JSON Lines, atomically."""
    with atomic(Path(path).expanduser()) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(records.task_record(task)) + "\n" for task in tasks)


def read_tree(source: TaskInput) -> Task:
    """Return the one tree of a source, without any goal that it names, and refuse several trees."""
    path = _path_of(source)
    if path and _is_python_source(path):
        return records.tree_of_paths(read_python_source(path))
    reader = TaskReader(source)
    first, *others = {tree.tree_id: tree for tree in reader.trees()}.values()
    if others:
        raise InputError(f"{reader.name} holds {len(others) + 1} trees, but queries are about one.")
    return first.with_goal(NO_GOAL)


def _path_of(source: TaskInput) -> Path | None:
    """Return the source as a path, or None if it is records in memory."""
    return Path(source).expanduser() if isinstance(source, str | os.PathLike) else None


def _open(source: TaskInput, config: str | None, revision: str | None) -> _Splits | list[Task]:
    """Open a file, folder, Hub id or iterable. Return a reader for each split, or Python source's tasks.

    It refuses a path that does not exist, and warns of a `config` or `revision` that has no effect.
    """
    path = _path_of(source)
    if revision and (path is None or path.exists()):
        warn("dataset_revision has no effect, since the tasks are not on the Hub.")
    if config and (path is None or path.is_file()):
        warn("dataset_config has no effect, since the tasks are not in a dataset with configurations.")
    if path is None:
        return _splits_of(source, "row")
    if _is_python_source(path):
        return _docstring_tasks(path)
    if path.is_file():
        if _is_hierarchy(path):
            return {None: partial(iter, [(str(path), _read_hierarchy(path))])}
        return {None: partial(_file_records, [path])}
    is_hub_id = re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(source)) and not _TASK_FILE.search(path.name)
    if not (path.exists() or is_hub_id):
        raise InputError(f"{source} does not exist; give a task file, a dataset folder or a Hub id.")
    return _open_dataset(path.as_posix(), config, revision)


def _is_python_source(folder: Path) -> bool:
    """Say whether a folder is Python source. One whose splits hold tasks is a dataset instead."""
    files = [file for pattern in ("*", "data/*", "*/*.parquet") for file in folder.glob(pattern)]
    return folder.is_dir() and not any(map(_is_part_of_dataset, files)) and any(python_files(folder))


def _is_part_of_dataset(file: Path) -> bool:
    """Say whether `datasets` saved a file, or it is named after a split and begins with a task."""
    if re.match(r"(train|test|validation|dev)([-_.].*)?\.(json|parquet)", file.name, re.IGNORECASE):
        with suppress(InputError):
            for _, record in _file_records([file]):
                return isinstance(record, dict) and not record.keys().isdisjoint(
                    ("tree", "parents", "children")
                )
    return file.match("dataset_dict.json") or file.match("data-00000-of-*.arrow")


def _docstring_tasks(folder: Path) -> list[Task]:
    """Return a task for each docstring in a folder of Python source, with its first sentence as the query.

    Sentences that several nodes share are dropped with a warning. It is an error if no task is left.
    """
    descriptions = read_python_source(folder)
    _, tasks = records.described_tasks(descriptions)
    total = sum(bool(text) for path, text in descriptions.items() if len(path) > 1)
    if len(tasks) < total:
        warn(
            f"{total - len(tasks):,} of the {total:,} queries in {folder} are dropped, since another node's "
            "docstring begins with the same sentence."
        )
    if not tasks:
        raise InputError(f"{folder} holds no docstrings to take for queries; give your own with --queries.")
    return tasks


def _splits_of(rows: Any, label: str) -> _Splits:
    """Return a reader for any iterable of records, or for each split in a dictionary of them."""
    splits = rows if isinstance(rows, dict) else {None: rows}
    return {split: partial(_numbered, part, label) for split, part in splits.items()}


def _numbered(rows: Iterable[object], label: str) -> Records:
    """Yield each row in a pair after its place, which is the label and its number from 1, such as "row 3"."""
    return ((f"{label} {number}", row) for number, row in enumerate(rows, 1))


def _with_goal_in(split: str, tasks: list[Task]) -> Records:
    """Yield the tasks whose goal belongs to this split, or all for `all`, each after its goal's name."""
    for task in tasks:
        if split == ALL_GOALS or records.split_of_goal(task) == split:
            yield f"the goal {task.labels[task.goal]}", task


def _read_queries(path: Path, tree: Task) -> list[Task]:
    """Return a task on the tree for each row of a table with the columns `query` and `goal`.

    The tasks are sorted by their hash, not by row. A bad row is refused with its line.
    """
    with library_errors("cannot read the queries"):
        text = read_text(path, MAX_BYTES)
    tasks = []
    for line, cells in read_table(text, path, {"query", "goal"}.issubset, "query,goal"):
        with errors_at(f"{path} line {line}"):
            goal = records.goal_named(tree, cells["goal"], has_query=True)
            tasks.append(tree.with_goal(goal, records.checked_query(cells["query"])))
    return records.in_fair_order(tasks)


def _is_hierarchy(path: Path) -> bool:
    """Say whether a file is a table or a list of paths: it has such a suffix, and does not begin as JSON."""
    with path.open("rb") as file:
        start = file.read(4096).decode("ascii", errors="ignore").replace("\0", "")
    return path.suffix.lower() in (*TABLES, *LISTS) and not re.match(r'\s*(\{\s*["}]|\[\s*[{\]])', start)


def _read_hierarchy(path: Path) -> Task:
    """Return the tree, without a goal, of a list of paths or a table of parents and children.

    The suffix tells which it is. An empty or overlarge file is refused.
    """
    text = read_text(path, MAX_BYTES)
    if text.count("\n") > 2 * MAX_OWN_NODES:
        raise InputError(f"{path} passes the limit of {MAX_OWN_NODES:,} nodes.")
    if not text.strip():
        raise InputError(f"{path} holds no tasks.")
    return tree_of_table(text, path) if path.suffix.lower() in TABLES else tree_of_list(text, path)


def _open_dataset(name: str, config: str | None, revision: str | None) -> _Splits:
    """Return a reader for each split of a dataset: a saved one, a folder of files, or one on the Hub."""
    import datasets

    folder = Path(name)
    with library_errors(f"cannot open the dataset {name}"):
        if any((folder / marker).exists() for marker in ("dataset_dict.json", "state.json")):
            saved = datasets.load_from_disk(name)
        elif folder.is_dir():
            return _open_folder(folder, config)
        elif (builder := datasets.load_dataset_builder(name, config, revision=revision)).name == "json":
            files = builder.config.data_files
            return {str(split): partial(_hub_json_records, urls) for split, urls in files.items()}
        else:
            saved = datasets.load_dataset(name, config, revision=revision)
    return _splits_of(saved, f"{name} row")


def _open_folder(folder: Path, config: str | None) -> _Splits:
    """Return a reader for each split that `datasets` finds among a folder's files.

    `datasets` takes a folder's name for a pattern, so it is shown empty stand-ins under a plain one.
    """
    import datasets

    originals: dict[Path, Path] = {}
    with tempfile.TemporaryDirectory() as scratch:
        for path in filter(Path.is_file, folder.rglob("*")):
            stem, dot, suffixes = path.name.partition(".")
            stand_in = Path(scratch, path.parent.relative_to(folder), stem + dot + suffixes.lower()).resolve()
            stand_in.parent.mkdir(parents=True, exist_ok=True)
            stand_in.write_bytes(path.read_bytes() if path.name == CARD_FILE else b"")
            originals[stand_in] = path
        try:
            files = datasets.load_dataset_builder(scratch, config).config.data_files
        except Exception as error:
            raise ValueError(str(error).replace(scratch, str(folder))) from error
    return {
        str(split): partial(_file_records, [originals[Path(name)] for name in names])
        for split, names in files.items()
    }


def _file_records(paths: list[Path]) -> Records:
    """Yield the records of Parquet, JSON and JSON Lines files, each in a pair after its place in them."""
    for path in paths:
        if path.suffix.lower() == ".parquet":
            yield from _parquet_records(path)
        else:
            yield from json_records(path, str(path))


def _parquet_records(path: Path) -> Records:
    """Yield the rows of a Parquet file, decoded as `datasets` would, each in a pair after its place."""
    import datasets
    from pyarrow.parquet import ParquetFile

    with library_errors(f"cannot open the dataset {path}"), path.open("rb") as file:
        table = ParquetFile(file)
        features = datasets.Features.from_arrow_schema(table.schema_arrow)
        rows = (row for batch in table.iter_batches(32) for row in batch.to_pylist())
        yield from _numbered(map(features.decode_example, rows), f"{path} row")


def _hub_json_records(urls: list[str]) -> Records:
    """Download JSON files from the Hub, and yield their records, each in a pair after its URL and line."""
    import datasets

    for url in urls:
        with library_errors(f"cannot open the dataset {url}"):
            path = datasets.DownloadManager().download(url)
        yield from json_records(Path(path), url)
