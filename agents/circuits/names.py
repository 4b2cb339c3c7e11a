"""Names with which all decisions are spelled alike, so that a head's outputs can pass from one to another.

Where a call holds a name, `n42` and `n45` part one token later than `n42` and `n7`. The analysis draws
names again until the children of each node part at the same token. Names say nothing about the goal.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import islice

from agents.policies.action_trie import ActionTrie
from agents.rendering.base import TrainedFormat
from tree_tasks.errors import InputError
from tree_tasks.game.moves import OPEN, Observation
from tree_tasks.game.streams import Stream
from tree_tasks.game.tasks import NAME_POOL, Task
from tree_tasks.interfaces.base import Interface, View

Shape = list[list[tuple[int, int]]]
"""The `paths` of an `ActionTrie`."""
TRIES = 2000


def simplest_trie(format: TrainedFormat, interface: Interface, k: int) -> ActionTrie:
    """That of the listing, among a sample, whose calls take the fewest choices."""
    views = islice(_listings(View.sample(k), ()), 64)
    return min(
        (ActionTrie(format.calls(interface, view)) for view in views), key=lambda trie: len(trie.branches)
    )


def with_new_children(view: View, fits: Callable[[View], bool], taken: Collection[str]) -> View:
    for listing in islice(_listings(view, taken), TRIES):
        if fits(listing):
            return listing
    raise InputError(
        f"this tokenizer seldom spells {view.k} children so that they part at one token; lower k."
    )


def spelled_alike(task: Task, format: TrainedFormat, interface: Interface, shape: Shape) -> Task:
    """The task itself, where its names already are.

    Siblings' calls also get one length, so that a counterfactual moves no later token to another position.
    """

    def is_alike(view: View) -> bool:
        calls = format.calls(interface, view)
        return ActionTrie(calls).paths == shape and len(set(map(len, calls[1:]))) == 1

    for node in range(len(task.names)):
        if children := task.children(node):
            view = View.at(task, node, Observation(OPEN, task.names[node]))
            if not is_alike(view):
                names = with_new_children(view, is_alike, task.names).children
                task = replace(
                    task, names=(*task.names[: children.start], *names, *task.names[children.stop :])
                )
    return task


def _listings(view: View, taken: Collection[str]) -> Iterator[View]:
    stream = Stream("listing", view.name)
    used = set(taken)
    while True:
        names = tuple(f"n{number}" for number in stream.distinct(view.k, max(NAME_POOL, view.k * len(used))))
        if used.isdisjoint(names):
            yield view._replace(children=names)
