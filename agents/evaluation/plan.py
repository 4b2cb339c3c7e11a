"""The games that one command asks for."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from agents.evaluation.task_set import TaskSet
from tree_tasks.game.episode import Episode
from tree_tasks.game.streams import Stream
from tree_tasks.game.tasks import Task
from tree_tasks.game.variants import Environment
from tree_tasks.sources.benchmark import Cell, Fingerprints


class Slot(NamedTuple):
    """Which episode of a model this is, whatever command asks for it."""

    cell: Cell
    number: int


@dataclass
class Plan:
    tasks: TaskSet
    seed: int
    lenient: bool
    step_limit: int | None
    environment: Environment
    horizon: bool

    def __post_init__(self) -> None:
        self.fingerprints = Fingerprints(self.tasks.read())
        self.tasks.warn_of_gaps(self.fingerprints.counts)

    def slots(self) -> Iterator[tuple[Slot, Task]]:
        taken = Counter[Cell]()
        for task in self.tasks.read():
            yield Slot(cell := Cell.of(task), taken[cell]), task
            taken[cell] += 1

    def games(self, *, by_place: bool = False) -> Iterator[tuple[int, Slot, Episode]]:
        """A game's random stream follows from its task and the seed. A task that comes again gets another.

        A drawn task is known by its number, and a user's own by its content. Earlier releases went
        `by_place` in the whole list, and their folders go on so.
        """
        seen = Counter[bytes]()
        for index, (slot, task) in enumerate(self.slots()):
            key: tuple[str | int, ...] = (index if by_place else slot.number,)
            if self.tasks.source is not None and not by_place:
                key = (task.digest[:12].hex(), seen[task.digest])
                seen[task.digest] += 1
            stream = Stream("play", self.seed, *key)
            episode = self.environment(task, stream, lenient=self.lenient, step_limit=self.step_limit)
            episode.ends_at_mistake = episode.ends_at_mistake or self.horizon
            yield index, slot, episode
