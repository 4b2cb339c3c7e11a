"""The benchmark `transfer`: the same trees, with real words as names, in each of the held-out interfaces."""

from collections.abc import Iterator
from dataclasses import replace

from tree_tasks.game.streams import Stream
from tree_tasks.game.tasks import Task, TaskFamily
from tree_tasks.interfaces import HELD_OUT, INTERFACES
from tree_tasks.interfaces.base import Interface
from tree_tasks.interfaces.vocabulary import distinct_names
from tree_tasks.sources.benchmark import TRANSFER_DEPTH, TRANSFER_GAMES
from tree_tasks.sources.picking import DrawnTasks
from tree_tasks.sources.task_files import Check


class TransferTasks(DrawnTasks):
    """A task's group is the name of its interface. The names are words that no training uses."""

    def __init__(self) -> None:
        super().__init__([TaskFamily(TRANSFER_DEPTH)], "test")

    def fixed(self, count: int | None, seed: int, check: Check | None = None) -> Iterator[Task]:
        trees = list(map(with_words, super().fixed(TRANSFER_GAMES if count is None else count, seed)))
        if check:
            for tree in trees:
                check(tree)
        for interface in HELD_OUT:
            yield from (tree.with_goal(tree.goal, group=interface.name) for tree in trees)

    def interface_of(self, task: Task) -> Interface:
        return INTERFACES[str(task.group)]


def with_words(task: Task) -> Task:
    names = distinct_names(len(task.names), Stream("transfer", task.digest.hex()), held_out=True)
    return replace(task, names=tuple(names))
