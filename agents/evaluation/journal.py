"""An evaluation's episodes on disk, which are also the record of what it has finished.

transcripts.jsonl has a line for each episode, and trees.jsonl one for each tree, however often it is played.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache
from operator import itemgetter
from pathlib import Path
from typing import Self, TextIO, cast

from agents.evaluation.played import Played
from agents.evaluation.schema import Record
from tree_tasks.errors import InputError
from tree_tasks.game.tasks import Task
from tree_tasks.sources.records import stored_tree, task_record
from tree_tasks.storage import migrations
from tree_tasks.storage.files import JsonObject, check_version, well_formed
from tree_tasks.storage.folders import OutputFolder

FILE, TREES_FILE = FILES = ("transcripts.jsonl", "trees.jsonl")
OF_EPISODE = ("goal", "query", "task_group")
"""The parts of a task that differ between the episodes on one tree."""


class Journal:
    """Appends episodes. A tree is on disk before any line that refers to it."""

    def __init__(self, episodes: TextIO, trees: TextIO, known_trees: Iterable[str] = ()) -> None:
        self._episodes = episodes
        self._trees = trees
        self._known = set(known_trees)

    @classmethod
    @contextmanager
    def continuing(cls, folder: OutputFolder) -> Iterator[Self]:
        with folder.append(FILE) as episodes, folder.append(TREES_FILE) as trees:
            yield cls(episodes, trees, _tree_offsets(folder.path))

    def add(self, played: Played) -> None:
        if (tree := played.record["tree"]) not in self._known:
            self._known.add(tree)
            record = {key: value for key, value in task_record(played.task).items() if key not in OF_EPISODE}
            _write_line(self._trees, {"id": tree, **record})
        _write_line(self._episodes, played.record)


def write_episodes(folder: Path, episodes: Iterable[Played]) -> None:
    with (
        (folder / FILE).open("w", encoding="utf-8") as lines,
        (folder / TREES_FILE).open("w", encoding="utf-8") as trees,
    ):
        journal = Journal(lines, trees)
        for played in episodes:
            journal.add(played)


def read_episodes(
    folder: str | os.PathLike[str], planned: Callable[[], Mapping[int, tuple[object, int]]] = dict
) -> Iterator[Played]:
    """Every episode of an evaluation, with its `record`, `task` and `transcript`."""
    folder = Path(folder).expanduser()
    offsets = _tree_offsets(folder)

    @lru_cache(maxsize=64)
    def tree_of(tree: str) -> Task:
        if tree not in offsets:
            raise InputError(f"{folder / TREES_FILE} lacks the tree {tree}; restore it, or pass --overwrite.")
        with (folder / TREES_FILE).open("rb") as file:
            file.seek(offsets[tree])
            return stored_tree(json.loads(file.readline()))

    interfaces = migrations.interfaces(folder)

    @cache
    def numbers() -> dict[int, int]:
        return migrations.episode_numbers((line for _, line in _lines(folder / FILE, "outcome")), planned())

    for _, line in _lines(folder / FILE, "model", "index", "outcome"):
        record, own_task = migrations.episode(line, interfaces)
        tree = stored_tree(own_task) if own_task else tree_of(record["tree"])
        if own_task:
            record |= {"tree": tree.tree_id, "goal": tree.labels.index(own_task["goal"])}
            record["number"] = record["number"] if "number" in record else numbers()[record["index"]]
        task = tree.with_goal(record["goal"], record.get("query"), record.get("task_group"))
        yield Played(cast(Record, record), task)


def _tree_offsets(folder: Path) -> dict[str, int]:
    return {line["id"]: offset for offset, line in _lines(folder / TREES_FILE, "id")}


def _lines(path: Path, *keys: str) -> Iterator[tuple[int, JsonObject]]:
    """Every whole line, with its offset. A torn last one, left by a kill, is skipped."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            if not text.strip():
                continue
            try:
                line = json.loads(text)
                itemgetter(*keys)(line)
            except (ValueError, TypeError, KeyError):
                if not file.read(1):
                    return
                raise InputError(
                    f"{path} line {number} is damaged; delete it to have that episode played again."
                ) from None
            check_version(line, f"{path} line {number}")
            yield file.tell() - len(text), line


def _write_line(file: TextIO, line: Mapping[str, object]) -> None:
    text = json.dumps(line, separators=(",", ":"))
    if "\\ud" in text:
        text = well_formed(json.dumps(line, separators=(",", ":"), ensure_ascii=False))
    file.write(text + "\n")
    file.flush()
