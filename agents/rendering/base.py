"""An episode is rendered once, into turns of token ids. Policies, the trainer and the analysis read those.

    turn 0:  [rules] open n17              calls: up()  down(1)  down(2)  down(3)
    turn 1:  down(2) dead_end n42          calls: up()  down(1)  down(2)  down(3)

A `Format` knows a tokenizer and how its model reads. The words come from the episode's own interface,
so one format serves a batch in which every episode has another. A format says what the tokens of one turn
are, and `Rendering.latest` alone puts turns together.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import pairwise
from os.path import commonprefix
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from tree_tasks import Episode, Interface, Task, View
from tree_tasks.game.episode import ShownTurns, Transcript
from tree_tasks.text.prompts import move_text

Tokens = tuple[int, ...]
Calls = tuple[Tokens, ...]
"""The tokens of each action's call, in the order of the actions."""


class Span(NamedTuple):
    """A labelled run of tokens. Turn t holds an observation, and the move that was made after it."""

    kind: str
    """`start` (the first token), `rules`, `template`, `query`, `status`, `name`, `entry` or `move`.

    The paper's model has only `transition`.
    """
    turn: int
    text: str
    tokens: Tokens

    def holds(self, kind: str, turns: Sequence[int]) -> bool:
        """Return whether the span shows that kind of fact for one of those turns.

        A transition shows its turn's observation, and the move that led there or else the start.
        """
        if self.kind != "transition":
            return self.kind == kind and self.turn in turns
        if kind in ("status", "name"):
            return self.turn in turns
        return kind == ("move" if self.turn else "start") and self.turn - 1 in turns


class Turn(NamedTuple):
    """What a model reads between one decision and the next, and what it may then write."""

    move: Tokens
    """Its last call. The first turn has none."""
    seen: Tokens
    """The result of that call or, in the first turn, the rules and the root."""
    calls: Calls
    label: Callable[[Tokens, int], list[Span]]
    """Cuts `seen` into spans, given the turn's number. It is a function, so that only its callers pay."""


class Rendering:
    """An episode's shown turns, which keep up with it as it is played. `make_turn` renders one of them."""

    def __init__(self, episode: Transcript, make_turn: Callable[[Transcript, int], Turn]) -> None:
        """Start with nothing rendered. Of an `Episode`, it follows only the turns that its memory shows."""
        self.episode = episode.shown if isinstance(episode, Episode) else episode
        self._whole_episode = episode
        self._make_turn = make_turn
        self._turns: list[Turn] = []
        self._ids: list[int] = []
        self._numbers: Sequence[int] = range(sys.maxsize)
        """The number that each rendered turn has in the whole episode."""
        self._replies: dict[int, Tokens] = {}

    def latest(self) -> tuple[list[int], Calls]:
        """Render any new turns, and return the tokens up to the coming move and that move's possible calls.

        Turns that a limited memory no longer shows are dropped. The list of tokens may later grow in place.
        """
        if isinstance(self.episode, ShownTurns):
            self._keep_only(self.episode.numbers)
        for place in range(len(self._turns), len(self.episode.steps) + 1):
            turn = self._make_turn(self.episode, place)
            if self._replies and place:
                turn = turn._replace(move=self._replies.get(self._numbers[place - 1], turn.move))
            self._turns.append(turn)
            self._ids += turn.move + turn.seen
        return self._ids, self._turns[-1].calls

    def _keep_only(self, numbers: list[int]) -> None:
        """Drop the rendered turns from the first one on that is no longer shown in its place."""
        kept = common_length(list(self._numbers[: len(self._turns)]), numbers)
        dropped = sum(len(turn.move) + len(turn.seen) for turn in self._turns[kept:])
        self._ids = self._ids[: len(self._ids) - dropped]
        self._turns, self._numbers = self._turns[:kept], numbers

    @property
    def turns(self) -> list[Turn]:
        """Every turn up to the coming move."""
        self.latest()
        return self._turns

    @property
    def ids(self) -> list[int]:
        """All tokens up to the coming move."""
        return self.latest()[0]

    @property
    def calls(self) -> Calls:
        """The calls that the coming move could be."""
        return self.latest()[1]

    @property
    def spans(self) -> list[Span]:
        """`ids`, cut into labelled runs."""
        spans = []
        for number, turn in enumerate(self.turns):
            if turn.move:
                spans.append(Span("move", number - 1, move_text(self.episode, number - 1), turn.move))
            spans += turn.label(turn.seen, number)
        return spans

    def wrote(self, reply: Sequence[int]) -> None:
        """Show the coming move as these tokens, which the model wrote, however the format would spell it."""
        self._replies[len(self._whole_episode.steps)] = tuple(reply)


class Format(ABC):
    """A way to show episodes to a model. Results record its `name` as the prompt."""

    name: str
    tokenizer: PreTrainedTokenizerBase
    can_forget = True
    """Whether it can spell the call `forget()`."""

    @abstractmethod
    def render(self, episode: Transcript) -> Rendering:
        """Return the episode's rendering, which follows it from now on."""

    @abstractmethod
    def calls(self, interface: Interface, view: View) -> Calls:
        """Return the tokens of each call that can be made at that view."""

    def longest_episode(self, episode: Episode, limit: int) -> int:
        """Play the longest legal game in this new episode, and return the most tokens that a move needed.

        That game enters every other child before the one that leads to the goal, and never calls `forget()`.
        It is given up as soon as it needs more than `limit` tokens.
        """
        task, rendering = episode.task, self.render(episode)
        to_goal = {
            (node, child - task.first_child[node] + 1) for node, child in pairwise(task.path_to(task.goal))
        }
        needed = 0
        while episode.outcome is None and needed <= limit:
            needed = max(needed, len(rendering.ids) + max(map(len, rendering.calls)))
            episode.step(min(episode.right_moves(), key=lambda action: (episode.node, action) in to_goal))
        return needed

    def check(self, task: Task, *, whole: bool = True) -> None:  # noqa: B027 - text can show any task
        """Raise `InputError` if the task cannot be shown: `whole`, or a part at a time."""


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    """Return the number of tokens that both sequences begin with."""
    if second[: len(first)] == first:  # The usual case, which this finds far more quickly.
        return len(first)
    return len(commonprefix([list(first), list(second)]))  # noqa: RUF071 - these are no paths


def opening_spans(tokens: Tokens) -> list[Span]:
    """Label what comes before the first observation: the first token, and then the rules."""
    return [Span("start", -1, "[start]", tokens[:1]), Span("rules", -1, "[rules]", tokens[1:])]
