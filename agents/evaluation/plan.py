"""The episodes that one command asks for."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from agents.evaluation.played import Slot
from tree_tasks.errors import InputError
from tree_tasks.game.episode import Episode
from tree_tasks.game.streams import Stream
from tree_tasks.game.tasks import Task
from tree_tasks.game.variants import Environment
from tree_tasks.interfaces.base import Interface
from tree_tasks.sources.benchmark import Cell, Fingerprints
from tree_tasks.sources.picking import TaskSource
from tree_tasks.sources.task_files import Check


@dataclass
class Plan:
    source: TaskSource
    episodes: int | None
    """For each kind of tree."""
    seed: int
    lenient: bool
    step_limit: int | None
    environment: Environment
    horizon: bool

    def __post_init__(self) -> None:
        self.fingerprints = Fingerprints()
        asked = set()
        interfaces: dict[Interface | None, None] = {}
        for task in self.source.fixed(self.episodes, self.seed):
            self.fingerprints.add(task)
            asked.add(bool(task.query))
            interfaces[self.source.interface_of(task)] = None
        if len(asked) > 1:
            raise InputError("only some of the tasks have a query; evaluate those and the others apart.")
        self.has_queries = True in asked
        self.interfaces = list(filter(None, interfaces))
        """Those that the tasks themselves choose."""

    def slots(self, check: Check | None = None) -> Iterator[tuple[Slot, Task]]:
        taken = Counter[Cell]()
        for task in self.source.fixed(self.episodes, self.seed, check):
            cell = Cell.of(task)
            yield Slot(cell, taken[cell]), task
            taken[cell] += 1

    def new_episodes(self) -> Iterator[tuple[int, Slot, Episode]]:
        """An episode's random stream follows from its task and the seed. A repeated task gets another.

        A drawn task is known by its number, and a user's own by its content.
        """
        seen = Counter[bytes]()
        for index, (slot, task) in enumerate(self.slots()):
            if self.source.origin["drawn"]:
                stream = Stream("play", self.seed, slot.number)
            else:
                digest = task.digest
                stream = Stream("play", self.seed, digest[:12].hex(), seen[digest])
                seen[digest] += 1
            episode = self.environment(task, stream, lenient=self.lenient, step_limit=self.step_limit)
            episode.default_to(self.source.interface_of(task))
            episode.ends_at_mistake = episode.ends_at_mistake or self.horizon
            yield index, slot, episode
