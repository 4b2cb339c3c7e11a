"""The rules of the game. Training, evaluation, analysis and every integration step `Episode`."""

import copy
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Protocol, Self

from tree_tasks.game.memory import ALL, OWN, Memory
from tree_tasks.game.moves import (
    DEAD_END,
    FORGET,
    GOAL,
    NO_MOVE,
    OPEN,
    UP,
    WON,
    Move,
    Observation,
    Outcome,
    Step,
)
from tree_tasks.game.tasks import GOAL_LEFT_OUT, RAGGED, Stream, Task
from tree_tasks.interfaces import built_in, usual_interface
from tree_tasks.interfaces.base import Interface, View, with_forget
from tree_tasks.user_code import load_class

STEPS_PER_NODE = 4
"""The default step limit. Legal play needs fewer than two steps a node."""
STEPS_WITH_QUERY = 100
"""The default where a query says what is sought. Any tree can be exhausted, so the budget is the test."""
MOST_SLIPS = 5
"""A lenient episode ends after so many replies in a row that are no move."""


_observation = lru_cache(maxsize=1 << 15)(Observation)
"""Shared, since a new one at every step would keep the garbage collector busy."""
move_of = cache(Move)
"""Returns the move with just that action. Moves and steps are shared too, since a long game has millions."""
step_of = lru_cache(maxsize=1 << 12)(Step)


@dataclass(frozen=True)
class Rules:
    """All that decides what a model is told before its first observation."""

    interface: Interface
    k: int
    lenient: bool
    ragged: bool
    environment: type["Episode"]
    has_query: bool = False
    memory: Memory = Memory.of(ALL)


class Episode:
    """One attempt at a task.

    Under the paper's rules, a reply is one move, and an illegal or unreadable one ends the episode. If
    `lenient`, a reply may hold several moves, one that holds none gets a reminder, an illegal move only
    costs an action, and with a query a node may be entered again.
    `memory` says which past turns the agent is shown, which `shown` gives.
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
        memory: Memory | str = ALL,
    ) -> None:
        """Begin an episode at the root. Without a `stream`, it gets a fixed one.

        The default `step_limit` is 100 actions with a query, and otherwise four for each node.
        """
        self.task = task
        self.stream = stream or Stream("episode")
        self.lenient = lenient
        self.step_limit = step_limit or (STEPS_WITH_QUERY if task.query else STEPS_PER_NODE * len(task.names))
        self.memory = Memory.of(memory)
        self.node = 0
        self.actions = 0
        self.steps: list[Step] = []
        self.outcome: Outcome | None = None
        self.detail: str | None = None
        self.left_early = False
        self._held: list[int] = []
        self._slips_in_a_row = 0
        self._may_revisit = lenient and bool(task.query)
        self._ancestors: list[int] = []
        self._untried: dict[int, list[int]] = {}
        self._interface: Interface | None = None
        self.default_to(built_in(interface) if isinstance(interface, str) else interface)
        self._observations: list[Observation] = []

    @property
    def plain_interface(self) -> Interface:
        """The episode's interface without `forget()`: its own, or else the usual one for its task."""
        return self._interface or usual_interface(has_query=bool(self.task.query))

    @property
    def interface(self) -> Interface:
        """The interface that it is played in. Under the memory `own:N`, that has the tool `forget()` too."""
        return with_forget(self.plain_interface) if self.memory.kind == OWN else self.plain_interface

    def default_to(self, interface: Interface | None) -> Self:
        """Give the episode this interface, unless it already has one, and return the episode."""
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
        forgives = self.lenient and not self.ends_at_mistake
        ragged = task.shape == RAGGED
        return Rules(self.interface, task.k, forgives, ragged, type(self), bool(task.query), self.memory)

    @property
    def shown_turns(self) -> Sequence[int]:
        """The numbers of the past turns that the memory shows the agent.

        Under a limited memory, a reply that was no move is shown only until the next move.
        """
        now = len(self.steps)
        if self.memory.kind == ALL:
            return range(now)
        return [*self._held, *range(now - self._slips_in_a_row, now)]

    @property
    def shown(self) -> "Transcript":
        """What the agent is shown of the episode: all, or under a limited memory only the shown turns."""
        return self if self.memory.kind == ALL else ShownTurns(self)

    def view(self, turn: int = -1) -> View:
        """Return the view from which that turn's move was made. By default, where the agent stands now."""
        turn %= len(self.steps) + 1
        node = self.steps[turn - 1].node if turn else 0
        view = View.at(self.task, node, self.observations[turn], is_first=not turn)
        return view._replace(lenient=True) if self.lenient else view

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
        """1 if the goal was reached, or a tree without one was searched whole, and otherwise 0."""
        return float(self.outcome in WON)

    def untried(self) -> list[int]:
        """Return the `down` actions, from 1, of the current node's children that were not yet entered."""
        return list(self._untried_here())

    def right_moves(self) -> Sequence[int]:
        """Return the actions that a depth-first search might take here: the untried children, or else `UP`.

        The list is not a copy, so the next step changes it.
        """
        return self._untried_here() or (UP,)

    def _untried_here(self) -> list[int]:
        """Return the live, sorted list of the current node's children that were not yet entered."""
        if self.node not in self._untried:
            self._untried[self.node] = list(range(1, self.task.count(self.node) + 1))
        return self._untried[self.node]

    def step(self, move: Move | int) -> None:
        """Make a move, record it, and set `outcome` if the episode ends. It raises if that has already ended.

        Under lenient rules, the reply's further moves follow, until one is refused. A move whose error is in
        `NO_MOVE`, such as an outage, ends the episode with no step recorded.
        """
        if self.outcome is not None:
            raise RuntimeError(f"the episode has ended ({self.outcome}); start a new one.")
        if not isinstance(move, Move):
            move = move_of(int(move))
        if move.error in NO_MOVE:
            self.outcome = move.error
            self.detail = f"{move.reasoning}\n{move.reply}" if move.reasoning else move.reply
            return
        if len(self._observations) <= len(self.steps):  # What was seen here is recorded before it changes.
            self._observations.append(self.observe(self.node))
        forgets = move.action == FORGET and self.memory.kind == OWN
        if forgets and not self._held:
            move = move._replace(action=None, error=Outcome.NO_SUCH_ACTION)
        error = move.error if forgets else move.error or self._walk(move.action)
        self.steps.append(step_of(move, self.node, error))
        self._slips_in_a_row = self._slips_in_a_row + 1 if move.action is None else 0
        if self.memory.kind != ALL:
            self.memory.update(self._held, self.steps, len(self.steps) - 1)
        self.actions += self.steps[-1].is_action(self.lenient)
        self.outcome = self._ending(error)
        if move.then and self.lenient and not (error or self.outcome):
            self.step(move.then(self.view()))

    def _ending(self, error: Outcome | None) -> Outcome | None:
        """Return how the last step ends the episode, or None. `error` is what was wrong with that step."""
        if self.node == self.task.goal:
            return Outcome.GOAL
        if self.lenient and self._slips_in_a_row:
            return Outcome.UNABLE if self._slips_in_a_row >= MOST_SLIPS else None
        if error and (self.ends_at_mistake or not self.lenient):
            return error
        if self.left_early and self.ends_at_mistake:
            return Outcome.LEFT_EARLY
        if len(self._held) > self.memory.limit and self.memory.kind == OWN:
            return Outcome.MEMORY_FULL
        if (
            not self.node
            and self.task.goal == GOAL_LEFT_OUT
            and not (self.left_early or self._untried_here())
        ):
            return Outcome.SEARCHED_ALL
        return Outcome.STEP_LIMIT if self.actions >= self.step_limit else None

    def _walk(self, action: int | None) -> Outcome | None:
        """Move up or to a child and return None, or stay and return why the action is illegal.

        Going up with a child untried is legal, but sets `left_early`.
        """
        task = self.task
        first_child = task.first_child[self.node]
        if action == UP:
            if not self._ancestors:
                return Outcome.UP_AT_ROOT
            if first_child and self._untried_here():
                self.left_early = True
            if not self._may_revisit:
                self._untried.pop(self.node, None)
            self.node = self._ancestors.pop()
            return None
        if action is None or not 0 < action <= (task.count(self.node) or task.k):
            return Outcome.NO_SUCH_ACTION
        if not first_child:
            return Outcome.DOWN_AT_LEAF
        untried = self._untried_here()
        place = bisect_left(untried, action)
        if place < len(untried) and untried[place] == action:
            del untried[place]
        elif not self._may_revisit:
            return Outcome.REPEATED_MOVE
        self._ancestors.append(self.node)
        self.node = first_child + action - 1
        return None


class ShownTurns:
    """An episode under a limited memory, as if its shown turns were its only ones. It follows the episode."""

    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        self.rules = episode.rules
        self.interface = episode.interface
        self.node_names = episode.node_names

    @property
    def numbers(self) -> list[int]:
        """The number that each shown turn, and then the coming one, has in the episode."""
        return [*self.episode.shown_turns, len(self.episode.steps)]

    @property
    def steps(self) -> list[Step]:
        """The steps of the shown turns."""
        return [self.episode.steps[turn] for turn in self.episode.shown_turns]

    @property
    def observations(self) -> list[Observation]:
        """The observation before each shown turn's move, and then the current one."""
        return list(map(self.episode.observations.__getitem__, self.numbers))

    def view(self, turn: int = -1) -> View:
        """Return the view at that shown turn. The first has the query, whichever turn it is."""
        numbers = self.numbers
        is_first = numbers[turn] == numbers[0]
        view = self.episode.view(numbers[turn])
        return view._replace(query=self.episode.task.query or "") if is_first else view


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
    memory: Memory
    outcome: Outcome | None
    prompt_tokens: int
    reply_tokens: int

    @property
    def steps_by_episode(self) -> Mapping[Episode, Sequence[int]]: ...

    def step(self, move: Move | int) -> None: ...


Environment = type[Episode]
ENVIRONMENT_HELP = "a variant: FILE.py:CLASS, a subclass of Episode. The file is run"


def load_environment(variant: Environment | str | None) -> Environment:
    """Return the subclass of `Episode` that is given, or named as FILE.py:CLASS, or else `Episode`.

    A file that is named is run.
    """
    return load_class(variant or Episode, Episode, "environment")


def variant_name(environment: Environment) -> str | None:
    """Return the class name of a variant of `Episode`, or None for `Episode` itself."""
    return None if environment is Episode else environment.__name__
