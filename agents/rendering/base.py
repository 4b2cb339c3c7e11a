"""An episode is rendered once, into turns. Policies, the trainer and the analysis all read those.

    turn 0:  [rules] open n17              calls: up()  down(1)  down(2)  down(3)
    turn 1:  down(2) dead_end n42          calls: up()  down(1)  down(2)  down(3)

A `Format` knows a tokenizer and how its model reads. The words come from the episode's own interface,
so one format serves a batch in which every episode has another.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from transformers import PreTrainedTokenizerBase

from tree_tasks.game.episode import Episode
from tree_tasks.game.tasks import Task
from tree_tasks.game.transcript import Transcript
from tree_tasks.interfaces.base import Interface, View
from tree_tasks.text.messages import move_text

Tokens = tuple[int, ...]
Calls = tuple[Tokens, ...]
"""The tokens of each action, in the order of the actions."""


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
        """A transition holds its turn's observation, and the move that led there or else the start."""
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
    """Given `seen` and the turn's number, its spans. Only the analysis pays for finding them."""


class Rendering:
    """One episode's turns, which keep up with it as it is played."""

    def __init__(self, episode: Transcript, turns: Iterator[Turn]) -> None:
        self.episode, self._coming = episode, turns
        self._turns: list[Turn] = []
        self._ids: list[int] = []
        self._replies: dict[int, Tokens] = {}

    def latest(self) -> tuple[list[int], Calls]:
        """All tokens up to the coming move, and the calls that it could be. The list grows in place."""
        turns, ids = self._turns, self._ids
        while len(turns) <= len(self.episode.steps):
            turn = next(self._coming)
            if self._replies and len(turns) in self._replies:
                turn = turn._replace(move=self._replies[len(turns)])
            turns.append(turn)
            ids += turn.move
            ids += turn.seen
        return ids, turns[-1].calls

    @property
    def turns(self) -> list[Turn]:
        self.latest()
        return self._turns

    @property
    def ids(self) -> list[int]:
        return self.latest()[0]

    @property
    def calls(self) -> Calls:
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
        """The coming move will stand in the transcript as these tokens, however its call is spelled."""
        self._replies[len(self.turns)] = tuple(reply)


class Format(ABC):
    name: str
    tokenizer: PreTrainedTokenizerBase

    @abstractmethod
    def render(self, episode: Episode) -> Rendering: ...


class TrainedFormat(Format):
    """A format that agents are trained in. Its ids only ever grow at their end."""

    def render(self, episode: Transcript) -> Rendering:
        return Rendering(episode, self.turns(episode))

    @abstractmethod
    def turns(self, episode: Transcript) -> Iterator[Turn]:
        """Without end. The next is asked for only once the episode has got there."""

    @abstractmethod
    def calls(self, interface: Interface, view: View) -> Calls: ...

    @abstractmethod
    def longest_episode(self, episode: Episode, pool: int | None) -> int:
        """In tokens, if every move is legal. `pool` is given where names are drawn anew."""

    def check(self, task: Task) -> None:
        """Raise `InputError` if the task cannot be shown. Text can show any."""


class PromptedFormat(Format):
    """For a model that was not trained here. As on a server, the whole prompt is made anew each turn.

    A template may rewrite earlier turns, and a tokenizer may join one turn's end to the next one's start.
    """

    def render(self, episode: Episode) -> Rendering:
        return _WholePrompts(episode, (self._turn(episode) for _ in count()))

    def _turn(self, episode: Episode) -> Turn:
        prompt = tuple(self.prompt(episode))
        return Turn(
            (), prompt, self.candidates(episode), lambda seen, turn: [Span("template", turn, "…", seen)]
        )

    @abstractmethod
    def prompt(self, episode: Episode) -> list[int]: ...

    @abstractmethod
    def candidates(self, episode: Episode) -> Calls: ...


class _WholePrompts(Rendering):
    """It keeps one turn, which holds all that came before."""

    _steps = -1

    def latest(self) -> tuple[list[int], Calls]:
        if self._steps != len(self.episode.steps):
            self._steps = len(self.episode.steps)
            self._turns = [next(self._coming)]
            self._ids = list(self._turns[0].seen)
        return self._ids, self._turns[0].calls
