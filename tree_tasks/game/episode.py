"""The rules of the game. Training, evaluation, analysis and both environments step this class."""

from collections.abc import Mapping, Sequence
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple, Protocol

from tree_tasks.game.streams import Stream
from tree_tasks.game.tasks import RAGGED, Task

UP = 0
"""Actions are integers: 0 goes up, and i from 1 to k goes to the i-th child."""

OPEN, DEAD_END, GOAL = STATUSES = ("open", "dead_end", "goal")
STEPS_PER_NODE = 4
"""The default step limit. Legal play needs fewer than two steps a node."""


class Outcome(StrEnum):
    """Every way an episode can end."""

    GOAL = "goal"
    REPEATED_MOVE = "repeated_move"
    DOWN_AT_LEAF = "down_at_leaf"
    UP_AT_ROOT = "up_at_root"
    NO_SUCH_ACTION = "no_such_action"
    UNREADABLE_REPLY = "unreadable_reply"
    REPLY_CUT_OFF = "reply_cut_off"
    STEP_LIMIT = "step_limit"
    CONTEXT_FULL = "context_full"
    ENDPOINT_ERROR = "endpoint_error"
    LEFT_EARLY = "left_early"
    """Only where a game `ends_at_mistake`. Otherwise going up with a child untried is legal."""


UNREAD = (Outcome.UNREADABLE_REPLY, Outcome.REPLY_CUT_OFF)


class Observation(NamedTuple):
    """All that an agent sees of the node it stands on."""

    status: str
    name: str

    def __str__(self) -> str:
        return f"{self.status} {self.name}"


_observation = lru_cache(maxsize=1 << 15)(Observation)
"""Shared, since a new one at every step would keep the garbage collector busy."""


class Move(NamedTuple):
    """An agent's turn: an action, or the reason there is none.

    `reply` is the model's raw text, and `content` the part of it that stood beside a tool call.
    """

    action: int | None
    error: Outcome | None = None
    reply: str | None = None
    content: str = ""


class Step(NamedTuple):
    """A move, the node it led to, and what was wrong with it, if anything."""

    move: Move
    node: int
    error: Outcome | None


class Transcript(Protocol):
    """What a trained policy reads and moves in: one episode, or several that take turns in a context."""

    stream: Stream
    steps: list[Step]
    outcome: Outcome | None
    prompt_tokens: int
    reply_tokens: int

    @property
    def observations(self) -> list[Observation]: ...

    @property
    def node_names(self) -> Sequence[str]: ...

    @property
    def steps_by_episode(self) -> Mapping["Episode", Sequence[int]]: ...

    def step(self, move: Move | int) -> None: ...


class Episode:
    """One attempt at a task.

    An illegal or unreadable move ends it. If `lenient`, such a move only costs a step.
    `stream` is the agent's source of randomness for this episode alone.

    A subclass is a variant of the environment. It may override `observe`, `step` and `reward`.
    """

    words: tuple[str, ...] = ()
    """A variant's new words, which a model with one token a word must add to its vocabulary."""
    extra_rules = ""
    """What a prompted model is told about a variant."""
    ends_at_mistake = False
    """Whether the first move that no depth-first search would make ends the game."""
    cached_tokens = reasoning_tokens = 0
    served_by: tuple[str, ...] = ()
    """What an endpoint said that it served."""

    def __init__(
        self,
        task: Task,
        stream: Stream | None = None,
        *,
        lenient: bool = False,
        step_limit: int | None = None,
    ) -> None:
        self.task = task
        self.stream = stream or Stream("episode")
        self.lenient = lenient
        self.step_limit = step_limit or STEPS_PER_NODE * len(task.names)
        self.node = 0
        self.steps: list[Step] = []
        self.outcome: Outcome | None = None
        self.detail: str | None = None
        self.left_early = False
        self.prompt_tokens = 0
        self.reply_tokens = 0
        self.canonical_replies: int | None = None
        self._ancestors: list[int] = []
        self._tried = [0] * len(task.names)
        self._observations: list[Observation] = []

    def status(self, node: int) -> str:
        return OPEN if self.task.first_child[node] else GOAL if node == self.task.goal else DEAD_END

    def observe(self, node: int) -> Observation:
        """What the agent sees on arriving at `node`. It is asked once a step."""
        return _observation(self.status(node), self.task.labels[node])

    @property
    def observations(self) -> list[Observation]:
        """The first, and one after each step."""
        if len(self._observations) <= len(self.steps):
            self._observations.append(self.observe(self.node))
        return self._observations

    @property
    def observation(self) -> Observation:
        return self.observations[-1]

    @property
    def node_names(self) -> Sequence[str]:
        return self.task.labels

    @property
    def steps_by_episode(self) -> Mapping["Episode", Sequence[int]]:
        return {self: range(len(self.steps))}

    @property
    def reward(self) -> float:
        return float(self.outcome is Outcome.GOAL)

    def untried(self) -> list[int]:
        """The legal `down` actions here. It follows from the transcript; models never get it."""
        tried = self._tried[self.node]
        return [child for child in range(1, self.task.count(self.node) + 1) if not tried >> child & 1]

    def step(self, move: Move | int) -> None:
        if self.outcome is not None:
            raise RuntimeError(f"the episode has ended ({self.outcome}); start a new one.")
        if not isinstance(move, Move):
            move = Move(int(move))
        if move.error is Outcome.CONTEXT_FULL or move.error is Outcome.ENDPOINT_ERROR:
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
        node, task = self.node, self.task
        first = task.first_child[node]
        k = task.count(node) if first and task.shape == RAGGED else task.k
        if action == UP:
            if not self._ancestors:
                return Outcome.UP_AT_ROOT
            if first and self._tried[node].bit_count() < k:
                self.left_early = True
            self.node = self._ancestors.pop()
        elif action is None or not 0 < action <= k:
            return Outcome.NO_SUCH_ACTION
        elif not first:
            return Outcome.DOWN_AT_LEAF
        elif self._tried[node] >> action & 1:
            return Outcome.REPEATED_MOVE
        else:
            self._tried[node] |= 1 << action
            self._ancestors.append(node)
            self.node = first + action - 1
        return None
