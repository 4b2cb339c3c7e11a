"""The warm-up's chats: random walks in trees without a goal, and what there is to learn in each.

No target says which move comes next. At every turn, going up and every entry of the last listing are
equally good syntax, at a dead end too.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import NamedTuple

from agents.rendering.base import Calls, Tokens
from agents.rendering.tool_calls import ChatFormat
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import UP, Outcome
from tree_tasks.game.streams import Stream
from tree_tasks.game.tasks import Task
from tree_tasks.interfaces.base import Interface

UP_SHARE = 0.12
"""Of the moves at an inner node below the root. It is low, so that walks come back to a listing often."""
CUED_SHARE, STRONGEST_CUE = 0.6, 4.0


class Fact(IntEnum):
    """What a reader is asked. The first two are read at an entry, and the others where calls part."""

    WAS_CALLED = 0
    FITS_QUERY = 1
    IS_DEAD_END = 2
    ALL_WERE_CALLED = 3


class Target(NamedTuple):
    """What a model should write after the token at `position`."""

    position: int
    shares: dict[int, float]
    """By token."""
    cue: float
    """How strongly it is asked to name an entry that it has called before, in nats."""


class Lesson(NamedTuple):
    ids: list[int]
    targets: list[Target]
    facts: list[tuple[int, Fact, bool]]
    """Each with the position at which it is read."""


class _Walk(Episode):
    def _walk(self, action: int | None) -> Outcome | None:
        self.node = self.task.children(self.node)[action - 1] if action else self.task.parents[self.node]
        return None

    def random_move(self) -> int:
        children = self.task.count(self.node)
        goes_up = not children or (self.node > 0 and self.stream.random() < UP_SHARE)
        return UP if goes_up else 1 + self.stream.below(children)


def lesson(
    chat: ChatFormat, task: Task, interface: Interface, turns: int, stream: Stream, *, recall: bool
) -> Lesson:
    """Without `recall`, it has no facts and no cues."""
    walk = _Walk(
        task.with_goal(-1 - stream.below(2**30), task.query),
        stream,
        step_limit=turns + 1,
        interface=interface,
    )
    rendering = chat.render(walk)
    described = task.path_to(task.goal)
    called: set[int] = set()
    targets: list[Target] = []
    facts: list[tuple[int, Fact, bool]] = []
    for number in range(turns):
        turn, end = rendering.turns[-1], len(rendering.ids)
        children = task.children(walk.node)
        is_cued = recall and not called.isdisjoint(children) and stream.random() < CUED_SHARE
        cue = STRONGEST_CUE * stream.random() ** 0.5 if is_cued else 0.0
        weights = [1.0] * len(turn.calls)
        weights[1 : 1 + len(children)] = [math.exp(cue * (child in called)) for child in children]
        action = walk.random_move()
        for offset, shares in enumerate(_next_tokens(turn.calls, weights, turn.calls[action])):
            targets.append(Target(end - 1 + offset, shares, cue))
            if recall and len(shares) > 1:
                facts.append((end - 1 + offset, Fact.IS_DEAD_END, not children))
                facts += [(end - 1 + offset, Fact.ALL_WERE_CALLED, called.issuperset(children))] * bool(
                    children
                )
        position = end - len(turn.seen)
        for span in turn.label(turn.seen, number) if recall else ():
            if span.kind == "entry":
                child = children[task.child_names(walk.node).index(span.text)]
                places = range(position, position + len(span.tokens))
                facts += [(place, Fact.WAS_CALLED, child in called) for place in places]
                facts += [(places[-1], Fact.FITS_QUERY, child in described)] * bool(task.query)
            position += len(span.tokens)
        walk.step(action)
        called.add(walk.node)
    return Lesson(rendering.ids[: targets[-1].position + 1], targets, facts)


def _next_tokens(calls: Calls, weights: Sequence[float], written: Tokens) -> Iterator[dict[int, float]]:
    """Along the call that was written, each token's share among the calls that are still possible."""
    for offset in range(len(written)):
        mass = defaultdict[int, float](float)
        for call, weight in zip(calls, weights, strict=True):
            if call[:offset] == written[:offset]:
                mass[call[offset]] += weight
        yield {token: weight / sum(mass.values()) for token, weight in mass.items()}
