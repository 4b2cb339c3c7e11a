"""The fixed benchmarks' sizes, and the fingerprints that tell whether two sets of tasks are the same."""

import hashlib
import json
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from tree_tasks.game.memory import ALL
from tree_tasks.game.tasks import RAGGED, Task

VERSION = "v1"
DEPTHS = (1, 2, 3, 4)
SHAPES = ("perfect", "full")
SPLIT_SIZES = {"train": 1000, "validation": 100, "test": 200}
"""Tasks for each depth and shape."""

MAX_TASKS = 10_000_000
"""The most tasks that a command draws for each depth and shape."""

FINGERPRINT = "b071c0ce5d2ec040"
"""Of the whole test split."""

HORIZON, MEMORY, FIND, TRANSFER = BENCHMARKS = ("horizon", "memory", "find", "transfer")
BENCHMARK_DEPTHS = {HORIZON: 6, MEMORY: 6, TRANSFER: 2}
BENCHMARK_GAMES = {HORIZON: 32, MEMORY: 24, TRANSFER: 100}
"""These benchmarks are played on the first so many test trees of that depth."""
HORIZON_STEPS = 128
"""The search horizon is measured up to so many actions."""
MEMORIES = ("all", "last:24", "folded", "own:24")
"""The benchmark `memory` is the horizon under each of these."""

_CELL_FINGERPRINTS = {
    VERSION: (
        "8ed9e9877960b9d8",
        "10b5a42f6816e03e",
        "837ee9a66247413e",
        "22d9c24c85ffe1e4",
        "c4fb37ff5855ef56",
        "878ac10237eeae1b",
        "bb7448ec996cb032",
        "2158dd0cf1d1dee3",
    ),
    f"{HORIZON}-{VERSION}": ("0c6a03937302f88b",),
    f"{MEMORY}-{VERSION}": ("9c45a35038ad3297",),
    f"{FIND}-{VERSION}": (
        "86979d8c9fb12f1d",
        "f6129c7f15e50ebb",
        "cdb2b19668125efb",
        "dd556ebe320d6f6e",
        "f19b5ec7559b4ec6",
        "1fe4f4b958c9dfd9",
        "2f0a4bc40683d7b0",
        "8111bc40faf6f953",
        "e70bf74dc832c6f8",
        "57c55b0e00a69d30",
        "07cb31fb2031086c",
        "b5fc5e7b135fadfc",
    ),
    f"{TRANSFER}-{VERSION}": (
        "532e8093c684cf0f",
        "c05667c648bf0442",
        "5a630dee9fd71120",
        "8428f14ca171f354",
        "7e37057542c1a3df",
        "79b78963115a0db9",
        "4d6ade85df2d1a8f",
    ),
}
"""Those of each benchmark's test cells. They never change: other tasks would be another version."""

LENIENT_TAGS = {"horizon-v1": "horizon-v2", "find-v1": "find-v2", "memory-v1": "memory-v1"}
"""What the same tasks are called under lenient rules. The others are a benchmark only under the paper's."""
RULES_VERSION = 2
"""Of the lenient rules. In version 1, a slip cost an action, a reply was one move, and no node came twice."""


class Cell(NamedTuple):
    """The kind of task that one row of results covers. A group may hold trees of any depth and width."""

    depth: int
    shape: str
    k: int
    goal_prior: tuple[float, ...] | None
    group: str | None = None
    memory: str = ALL

    @classmethod
    def of(cls, task: Task, memory: str = ALL) -> "Cell":
        """Return the cell, or row of results, that a task counts towards when played with that memory.

        A task with a group goes by that alone, and any other with a query goes to the group "queries".
        """
        if task.group or task.query:
            return cls.of_group(task.group or "queries", memory)
        return cls(task.depth, task.shape, task.k, task.goal_prior, None, memory)

    @classmethod
    def of_group(cls, group: str, memory: str = ALL) -> "Cell":
        """Return the cell of a named group of tasks."""
        return cls(0, RAGGED, 0, None, group, memory)

    @property
    def identity(self) -> tuple[object, ...]:
        """The fields that say which tasks it holds, of which fingerprints are made."""
        return self[:5] if self.group else self[:4]

    @property
    def key(self) -> str:
        """The cell as JSON text, by which an evaluation's settings store it. The memory `all` is left out."""
        return json.dumps(self.identity if self.memory == ALL else self)


class Fingerprints:
    """Hashes and counts tasks as they stream by, cell by cell."""

    def __init__(self, tasks: Iterable[Task] = ()) -> None:
        """Begin by hashing and counting these tasks."""
        self._hashes: dict[Cell, hashlib._Hash] = {}
        self.counts = Counter[Cell]()
        for task in tasks:
            self.add(task)

    def add(self, task: Task) -> None:
        """Hash and count a task in its cell."""
        self.add_digest(Cell.of(task), task.digest)

    def add_digest(self, cell: Cell, digest: bytes) -> None:
        """Hash and count a task of which only the digest is at hand."""
        self._hashes.setdefault(cell, hashlib.sha256(repr(cell.identity).encode())).update(digest)
        self.counts[cell] += 1

    def of(self, cell: Cell) -> str:
        """Return the fingerprint of one cell's tasks, in the order they came in."""
        return self._hashes[cell].hexdigest()[:16]

    def overall(self) -> str:
        """Return one fingerprint for all cells, whatever their order."""
        return hashlib.sha256(" ".join(sorted(map(self.of, self._hashes))).encode()).hexdigest()[:16]

    def benchmark(self, cell: Cell) -> str | None:
        """Return the name and version of the benchmark that has exactly this cell's tasks, or else None."""
        fingerprint = self.of(cell)  # It covers the cell's identity, so it matches in no other cell.
        return next((name for name, known in _CELL_FINGERPRINTS.items() if fingerprint in known), None)
