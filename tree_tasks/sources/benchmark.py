"""The fixed benchmarks' sizes, and the fingerprints that tell whether two sets of tasks are the same."""

import hashlib
import json
from collections.abc import Iterable
from typing import NamedTuple

from tree_tasks.game.tasks import RAGGED, Task

VERSION = "v1"
SEED = 0
DEPTHS = (1, 2, 3, 4)
SHAPES = ("perfect", "full")
SPLIT_SIZES = {"train": 1000, "validation": 100, "test": 200}
"""Tasks for each depth and shape."""

MAX_TASKS = 10_000_000
"""The most tasks that a command draws for each depth and shape."""

FINGERPRINT = "b071c0ce5d2ec040"
TEST_FINGERPRINTS = {
    (1, "perfect"): "8ed9e9877960b9d8",
    (2, "perfect"): "10b5a42f6816e03e",
    (3, "perfect"): "837ee9a66247413e",
    (4, "perfect"): "22d9c24c85ffe1e4",
    (1, "full"): "c4fb37ff5855ef56",
    (2, "full"): "878ac10237eeae1b",
    (3, "full"): "bb7448ec996cb032",
    (4, "full"): "2158dd0cf1d1dee3",
}
"""The test split by depth and shape. These never change: other tasks would be another version."""


HORIZON = "horizon"
HORIZON_DEPTH, HORIZON_GAMES, HORIZON_STEPS = 6, 32, 128
"""The search horizon is measured on the first so many test trees of this depth, up to so many actions."""
HORIZON_FINGERPRINT = "0c6a03937302f88b"

FIND = "find"
FIND_FINGERPRINTS = {
    "wordnet, cut to depth 2": "86979d8c9fb12f1d",
    "django, cut to depth 2": "f6129c7f15e50ebb",
    "icd, cut to depth 2": "cdb2b19668125efb",
    "cwe, cut to depth 2": "dd556ebe320d6f6e",
    "wordnet, cut to depth 3": "f19b5ec7559b4ec6",
    "django, cut to depth 3": "1fe4f4b958c9dfd9",
    "icd, cut to depth 3": "2f0a4bc40683d7b0",
    "cwe, cut to depth 3": "8111bc40faf6f953",
    "wordnet, whole": "e70bf74dc832c6f8",
    "django, whole": "57c55b0e00a69d30",
    "icd, whole": "07cb31fb2031086c",
    "cwe, whole": "b5fc5e7b135fadfc",
}

TRANSFER = "transfer"
TRANSFER_DEPTH, TRANSFER_GAMES = 2, 100
TRANSFER_FINGERPRINTS = {
    "browser": "532e8093c684cf0f",
    "dungeon": "c05667c648bf0442",
    "files": "5a630dee9fd71120",
    "manual": "8428f14ca171f354",
    "phone": "7e37057542c1a3df",
    "shop": "79b78963115a0db9",
    "website": "4d6ade85df2d1a8f",
}


class Cell(NamedTuple):
    """The kind of task that one row of results covers. A group may hold trees of any depth and width."""

    depth: int
    shape: str
    k: int
    goal_prior: tuple[float, ...] | None
    group: str | None = None

    @classmethod
    def of(cls, task: Task) -> "Cell":
        """Return the cell whose row a task counts towards."""
        if task.group or task.query:
            return cls.of_group(task.group or "queries")
        return cls(task.depth, task.shape, task.k, task.goal_prior)

    @classmethod
    def of_group(cls, group: str) -> "Cell":
        """Return the cell of a named group of tasks."""
        return cls(0, RAGGED, 0, None, group)

    @property
    def identity(self) -> tuple[object, ...]:
        """The fields that fingerprints and keys are made of. A missing group is left out."""
        return tuple(self) if self.group else self[:-1]

    @property
    def key(self) -> str:
        """The cell as an evaluation's settings store it."""
        return json.dumps(self.identity)


class Fingerprints:
    """Hashes and counts tasks as they stream by, cell by cell."""

    def __init__(self, tasks: Iterable[Task] = ()) -> None:
        self._hashes: dict[Cell, hashlib._Hash] = {}
        self.counts: dict[Cell, int] = {}
        for task in tasks:
            self.add(task)

    def add(self, task: Task) -> None:
        """Hash and count a task in its cell."""
        self.add_digest(Cell.of(task), task.digest)

    def add_digest(self, cell: Cell, digest: bytes) -> None:
        """Hash and count a task of which only the digest is at hand."""
        self._hashes.setdefault(cell, hashlib.sha256(repr(cell.identity).encode())).update(digest)
        self.counts[cell] = self.counts.get(cell, 0) + 1

    def of(self, cell: Cell) -> str:
        """Return the fingerprint of one cell's tasks, in the order they came in."""
        return self._hashes[cell].hexdigest()[:16]

    def overall(self) -> str:
        """Return one fingerprint for all cells, whatever their order."""
        return hashlib.sha256(" ".join(sorted(map(self.of, self._hashes))).encode()).hexdigest()[:16]

    def benchmark(self, cell: Cell) -> str | None:
        """Return the benchmark's name and version if the cell's tasks are exactly one of its test cells."""
        fingerprint = self.of(cell)  # It covers the cell's identity, so it matches in no other cell.
        if fingerprint == HORIZON_FINGERPRINT:
            return f"{HORIZON}-{VERSION}"
        if fingerprint in FIND_FINGERPRINTS.values():
            return f"{FIND}-{VERSION}"
        if fingerprint in TRANSFER_FINGERPRINTS.values():
            return f"{TRANSFER}-{VERSION}"
        return VERSION if fingerprint in TEST_FINGERPRINTS.values() else None
