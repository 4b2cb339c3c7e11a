"""The four situations in which a search decides. Measures, the horizon and the analysis all use these."""

from collections import Counter
from collections.abc import Iterator, Sequence
from enum import StrEnum

from tree_tasks.game.tasks import Task


class Situation(StrEnum):
    DEAD_END = "dead_end"
    NEW = "new"
    PARTLY_TRIED = "partly_tried"
    EXHAUSTED = "exhausted"

    @classmethod
    def of(cls, children: int, tried: int) -> "Situation":
        """At a node with so many children, of which so many have been entered."""
        if not children:
            return cls.DEAD_END
        if not tried:
            return cls.NEW
        return cls.EXHAUSTED if tried == children else cls.PARTLY_TRIED

    @property
    def goes_up(self) -> bool:
        """Whether depth-first search goes up here. Otherwise it enters an untried child."""
        return self in (Situation.DEAD_END, Situation.EXHAUSTED)


def situations_along(task: Task, nodes: Sequence[int]) -> Iterator[Situation]:
    """The situation at the root, and then at each of the nodes that an episode's steps led to."""
    tried = Counter[int]()
    before = 0
    for node in (0, *nodes):
        if node > before:  # Nodes are numbered breadth first, so this move went down.
            tried[before] += 1
        yield Situation.of(task.count(node), tried[node])
        before = node
