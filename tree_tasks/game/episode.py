"""The rules of the game. Training, evaluation, analysis and every integration step `Episode`."""

import copy
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol, Self

from tree_tasks.game.moves import DEAD_END, GOAL, NO_MOVE, OPEN, UP, Move, Observation, Outcome, Step
from tree_tasks.game.tasks import RAGGED, Stream, Task
from tree_tasks.interfaces import built_in, usual_interface
from tree_tasks.interfaces.base import Interface, View
from tree_tasks.user_code import load_class

STEPS_PER_NODE = 4
"""The default step limit. Legal play needs fewer than two steps a node."""
STEPS_WITH_QUERY = 100
"""The default where a query says what is sought. Any tree can be exhausted, so the budget is the test."""


_observation = lru_cache(maxsize=1 << 15)(Observation)
"""Shared, since a new one at every step would keep the garbage collector busy."""


@dataclass(frozen=True)
class Rules:
    """All that decides what a model is told before its first observation."""

    interface: Interface
    k: int
    lenient: bool
    ragged: bool
    environment: type["Episode"]
    has_query: bool = False


class Episode:
    """One attempt at a task.

    An illegal or unreadable move ends it. If `lenient`, such a move only costs a step.
    `stream` is the agent's source of randomness for this episode alone.
    `interface` puts it into words. Without one, it takes that of the agent which plays it.

    A subclass is a variant of the environment. It may override `observe`, `step` and `reward`.
    """

    words: tuple[str, ...] = ()
    """A variant's new words, which a model with one token a word must add to its vocabulary."""
    extra_rules = ""
    """What a prompted model is told about a variant."""
    ends_at_mistake = False
    """Whether the first move that no depth-first search would make ends the episode."""
    prompt_tokens = reply_tokens = cached_tokens = reasoning_tokens = 0
    """What the agent spent on the episode. The agent counts them."""
    canonical_replies: int | None = None
    """How many replies were written just as the chat template writes a call, if the agent counts that."""
    served_by: tuple[str, ...] = ()
    """What an endpoint said that it served."""

    def __init__(
        self,
        task: Task,
        stream: Stream | None = None,
        *,
        lenient: bool = False,
        step_limit: int | None = None,
        interface: Interface | str | None = None,
    ) -> None:
        self.task = task
        self.stream = stream or Stream("episode")
        self.lenient = lenient
        self.step_limit = step_limit or (STEPS_WITH_QUERY if task.query else STEPS_PER_NODE * len(task.names))
        self.node = 0
        self.steps: list[Step] = []
        self.outcome: Outcome | None = None
        self.detail: str | None = None
        self.left_early = False
        self._ancestors: list[int] = []
        self._untried: dict[int, list[int]] = {}
        self._interface: Interface | None = None
        self.default_to(built_in(interface) if isinstance(interface, str) else interface)
        self._observations: list[Observation] = []

    @property
    def interface(self) -> Interface:
        """The interface that it is played in: its own, or else the usual one for its task."""
        return self._interface or usual_interface(has_query=bool(self.task.query))

    def default_to(self, interface: Interface | None) -> Self:
        """Take this interface, unless the episode has its own."""
        if interface and not self._interface:
            self._interface = interface.for_task(self.task)
        return self

    def shown_in(self, interface: Interface) -> Self:
        """Return a copy to read in another interface. It shares the steps, so do not move in it."""
        other = copy.copy(self)
        other._interface = interface.for_task(self.task)
        return other

    @property
    def rules(self) -> Rules:
        """All that decides what a model is told before this episode."""
        task = self.task
        return Rules(self.interface, task.k, self.lenient, task.shape == RAGGED, type(self), bool(task.query))

    def view(self, turn: int = -1) -> View:
        """Return the view from which that turn's move was made. By default, where the agent stands now."""
        turn %= len(self.steps) + 1
        node = self.steps[turn - 1].node if turn else 0
        return View.at(self.task, node, self.observations[turn], is_first=not turn)

    def status(self, node: int) -> str:
        """Say whether a node is the goal, open or a dead end."""
        if node == self.task.goal:
            return GOAL
        return OPEN if self.task.first_child[node] else DEAD_END

    def observe(self, node: int) -> Observation:
        """Return what the agent sees on arriving at `node`. It is asked once a step."""
        return _observation(self.status(node), self.task.labels[node])

    @property
    def observations(self) -> list[Observation]:
        """The first observation, and one after each step."""
        if len(self._observations) <= len(self.steps):
            self._observations.append(self.observe(self.node))
        return self._observations

    @property
    def observation(self) -> Observation:
        """The latest observation."""
        return self.observations[-1]

    @property
    def node_names(self) -> Sequence[str]:
        """The unique label of every node of the tree."""
        return self.task.labels

    @property
    def steps_by_episode(self) -> Mapping["Episode", Sequence[int]]:
        """The numbers of the steps that belong to each episode, which here is only this one."""
        return {self: range(len(self.steps))}

    @property
    def reward(self) -> float:
        """1 if the goal was reached, and otherwise 0."""
        return float(self.outcome is Outcome.GOAL)

    def untried(self) -> list[int]:
        """Return the legal `down` actions here. They follow from the transcript; models never get them."""
        return list(self._untried_here())

    def right_moves(self) -> Sequence[int]:
        """Return the actions that a depth-first search might take here. The next step changes the list."""
        return self._untried_here() or (UP,)

    def _untried_here(self) -> list[int]:
        """Return the live, sorted list of the current node's children that were not yet entered."""
        if self.node not in self._untried:
            self._untried[self.node] = list(range(1, self.task.count(self.node) + 1))
        return self._untried[self.node]

    def step(self, move: Move | int) -> None:
        """Make a move, record it, and end the episode if the rules say so."""
        if self.outcome is not None:
            raise RuntimeError(f"the episode has ended ({self.outcome}); start a new one.")
        if not isinstance(move, Move):
            move = Move(int(move))
        if move.error in NO_MOVE:
            self.outcome, self.detail = move.error, move.reply
            return
        if len(self._observations) <= len(self.steps):  # What was seen here is recorded before it changes.
            self._observations.append(self.observe(self.node))
        error = move.error or self._walk(move.action)
        self.steps.append(Step(move, self.node, error))
        if self.node == self.task.goal:
            self.outcome = Outcome.GOAL
        elif error and not self.lenient:
            self.outcome = error
        elif self.left_early and self.ends_at_mistake:
            self.outcome = Outcome.LEFT_EARLY
        elif len(self.steps) >= self.step_limit:
            self.outcome = Outcome.STEP_LIMIT

    def _walk(self, action: int | None) -> Outcome | None:
        """Take the action and return None, or return why it is illegal."""
        task = self.task
        first_child = task.first_child[self.node]
        if action == UP:
            if not self._ancestors:
                return Outcome.UP_AT_ROOT
            if first_child and self._untried_here():
                self.left_early = True
            self.node = self._ancestors.pop()
            return None
        if action is None or not 0 < action <= (task.count(self.node) or task.k):
            return Outcome.NO_SUCH_ACTION
        if not first_child:
            return Outcome.DOWN_AT_LEAF
        untried = self._untried_here()
        place = bisect_left(untried, action)
        if place == len(untried) or untried[place] != action:
            return Outcome.REPEATED_MOVE
        del untried[place]
        self._ancestors.append(self.node)
        self.node = first_child + action - 1
        return None


class Transcript(Protocol):
    """What a model reads: a real episode, or a counterfactual of the analysis."""

    @property
    def rules(self) -> Rules: ...

    @property
    def interface(self) -> Interface: ...

    @property
    def steps(self) -> Sequence[Step]: ...

    @property
    def observations(self) -> Sequence[Observation]: ...

    @property
    def node_names(self) -> Sequence[str]: ...

    def view(self, turn: int = -1) -> View: ...


class Playable(Transcript, Protocol):
    """What a trained policy moves in: one episode, or several that take turns in a context."""

    stream: Stream
    outcome: Outcome | None
    prompt_tokens: int
    reply_tokens: int

    @property
    def steps_by_episode(self) -> Mapping[Episode, Sequence[int]]: ...

    def step(self, move: Move | int) -> None: ...


Environment = type[Episode]
ENVIRONMENT_HELP = "a variant: FILE.py:CLASS, a subclass of Episode. The file is run"


def load_environment(variant: Environment | str | None) -> Environment:
    """Return the subclass of `Episode` that is given, or named as FILE.py:CLASS, or else `Episode`."""
    return load_class(variant or Episode, Episode, "environment")


def variant_name(environment: Environment) -> str | None:
    """Return what records call a variant of `Episode`, or None for the standard one."""
    return None if environment is Episode else environment.__name__
