"""Cutting a hierarchy down to a few levels and siblings, for small models and small budgets."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from tree_tasks.errors import InputError
from tree_tasks.game.streams import Stream
from tree_tasks.game.tasks import MAX_CHILDREN, MAX_DEPTH, RAGGED, Task

Kept = Mapping[int, Sequence[int]]
"""The children that a cut keeps of each of its inner nodes."""


class Cut(NamedTuple):
    levels: int
    siblings: int

    @classmethod
    def of(cls, given: Sequence[int]) -> Self:
        if len(given) != 2 or not (1 <= given[0] <= MAX_DEPTH and 2 <= given[1] <= MAX_CHILDREN):
            raise InputError(
                f"cut takes the levels, from 1 to {MAX_DEPTH}, and the siblings, from 2 to "
                f"{MAX_CHILDREN:,}, as in --cut 2 4."
            )
        return cls(*given)

    def __str__(self) -> str:
        return f"cut to {self.levels} by {self.siblings}"


def subtree(tree: Task, root: int, kept: Kept, k: int) -> tuple[Task, list[int]]:
    """The cut as a tree without a goal, and the number that each of its nodes has in `tree`."""
    nodes = [root]
    first_child = []
    for node in nodes:
        first_child.append(len(nodes) if kept.get(node) else 0)
        nodes += sorted(kept.get(node, ()))
    return Task(tuple(tree.names[node] for node in nodes), tuple(first_child), 0, k, RAGGED), nodes


def sampled(nodes: Sequence[int], count: int, stream: Stream) -> list[int]:
    return [nodes[place] for place in stream.distinct(min(count, len(nodes)), len(nodes))]


class Cutter:
    """Cuts around a given goal, which becomes a leaf on the last level.

    The other branches reach that level too where they can, since a short one would give itself away.
    """

    def __init__(self, cut: Cut) -> None:
        self.cut = cut
        self._by_height: dict[tuple[str, int, int], tuple[list[int], list[int]]] = {}

    def around_goal(self, task: Task, stream: Stream) -> Task:
        path = task.path_to(task.goal)[-self.cut.levels - 1 :]
        kept: dict[int, list[int]] = {}
        level = path[:1]
        for depth, on_path in enumerate(path[1:], 1):
            for node in level:
                own = [on_path] if task.parents[on_path] == node else []
                kept[node] = self._children(task, node, len(path) - 1 - depth, own, stream)
            level = [child for node in level for child in kept[node]]
        tree, nodes = subtree(task, path[0], kept, self.cut.siblings)
        group = ", ".join(filter(None, (task.group, str(self.cut))))
        return tree.with_goal(nodes.index(task.goal), task.query, group)

    def _children(self, task: Task, node: int, height: int, own: list[int], stream: Stream) -> list[int]:
        key = (task.tree_id, node, height)
        if key not in self._by_height:
            tall = [child for child in task.children(node) if task.heights[child] >= height]
            short = [child for child in task.children(node) if task.heights[child] < height]
            self._by_height[key] = tall, short
        drawn = [child for pool in self._by_height[key] for child in sampled(pool, self.cut.siblings, stream)]
        return list(dict.fromkeys([*own, *drawn]))[: self.cut.siblings]
