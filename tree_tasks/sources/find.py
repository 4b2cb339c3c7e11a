"""The benchmark `find`: tasks with queries in four public hierarchies, cut down and whole.

A cut is made first, with the same number of children all along each level, and only then is its goal
drawn among the leaves. So nothing but the query says where the goal is.
"""

from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import product

from tree_tasks.errors import InputError, require_one_of
from tree_tasks.game.streams import Stream
from tree_tasks.game.tasks import SPLITS, Task
from tree_tasks.sources.benchmark import SPLIT_SIZES
from tree_tasks.sources.cuts import sampled, subtree
from tree_tasks.sources.picking import SAMPLED_KINDS, Origin, TaskSource
from tree_tasks.sources.public import PUBLIC, public_hierarchy
from tree_tasks.sources.queries import split_of_goal
from tree_tasks.sources.task_files import Check

WHOLE = "whole"
TIERS = ("cut2", "cut3", WHOLE)
FOR_TRAINING = tuple(name for name, public in PUBLIC.items() if not public.held_out)
FEWEST_CHILDREN, MOST_CHILDREN = 3, 5


class FindTasks(TaskSource):
    """A tier is `whole`, or `cut` and a number of levels. A held-out hierarchy is all test split."""

    def __init__(
        self,
        hierarchies: Sequence[str] | None = None,
        tiers: Sequence[str] | None = None,
        split: str = "test",
    ) -> None:
        require_one_of(SPLITS, split=split)
        names = hierarchies or (tuple(PUBLIC) if split == "test" else FOR_TRAINING)
        for name in names:
            require_one_of(tuple(PUBLIC), hierarchies=name)
            if PUBLIC[name].held_out and split != "test":
                raise InputError(
                    f"{name} is held out of all training and tuning, so it has no {split} split."
                )
        for tier in tiers or ():
            require_one_of(("cut1", *TIERS), tiers=tier)
        self._rows = list(product(dict.fromkeys(tiers or TIERS), dict.fromkeys(names)))
        self._split = split
        self.origin = Origin(drawn=True, split=split, name_pool=None)

    def fixed(self, count: int | None, seed: int, check: Check | None = None) -> Iterator[Task]:
        for (tier, name), index in product(
            self._rows, range(SPLIT_SIZES["test"] if count is None else count)
        ):
            task = self._task(tier, name, seed, index)
            if check:
                check(task)
            yield task

    def draw(self, seed: int, index: int) -> Task:
        return self._task(*self._rows[Stream("row", seed, index).below(len(self._rows))], seed, index)

    @cached_property
    def kinds(self) -> Sequence[Task]:
        return [self.draw(0, index) for index in range(SAMPLED_KINDS)]

    def _task(self, tier: str, name: str, seed: int, index: int) -> Task:
        stream = Stream("find", tier, name, self._split, seed, index)
        goals = _goals(name, self._split)
        if tier == WHOLE:
            task = _sought(name, self._split)[stream.below(len(goals))]
            return task.with_goal(task.goal, task.query, f"{name}, whole")
        levels = int(tier.removeprefix("cut"))
        while True:
            tree, nodes = _cut(name, levels, stream)
            leaf = tree.leaves[stream.below(len(tree.leaves))]
            if nodes[leaf] in goals:
                return tree.with_goal(leaf, goals[nodes[leaf]], f"{name}, cut to depth {levels}")


@cache
def _sought(name: str, split: str) -> list[Task]:
    _, tasks = public_hierarchy(name)
    return [task for task in tasks if PUBLIC[name].held_out or split_of_goal(task) == split]


@cache
def _goals(name: str, split: str) -> dict[int, str | None]:
    return {task.goal: task.query for task in _sought(name, split)}


@cache
def _branching(name: str, levels: int) -> dict[int, list[int]]:
    """The nodes under which a cut of that many levels fits, each with the children that it may keep."""
    tree, tasks = public_hierarchy(name)
    usable = _branching(name, levels - 1) if levels > 1 else {task.goal for task in tasks}
    children: dict[int, list[int]] = {}
    for node in sorted(usable):
        children.setdefault(tree.parents[node], []).append(node)
    return {node: kept for node, kept in children.items() if len(kept) >= FEWEST_CHILDREN}


def _cut(name: str, levels: int, stream: Stream) -> tuple[Task, list[int]]:
    root = sampled(list(_branching(name, levels)), 1, stream)[0]
    kept: dict[int, list[int]] = {}
    level = [root]
    for below in range(levels, 0, -1):
        choices = _branching(name, below)
        most = min(MOST_CHILDREN, *(len(choices[node]) for node in level))
        width = FEWEST_CHILDREN + stream.below(most - FEWEST_CHILDREN + 1)
        kept |= {node: sampled(choices[node], width, stream) for node in level}
        level = [child for node in level for child in kept[node]]
    return subtree(public_hierarchy(name)[0], root, kept, MOST_CHILDREN)
