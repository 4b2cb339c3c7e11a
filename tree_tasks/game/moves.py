"""What an agent sees and does in one step, the situations it decides in, and how an episode ends."""

from collections.abc import Callable
from enum import StrEnum
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tree_tasks.interfaces.base import View

UP = 0
"""Actions are integers: 0 goes up, and i from 1 to k goes to the i-th child."""
FORGET = -1
"""The action that erases the latest remembered turn. Only the memory `own:N` has it."""


OPEN, DEAD_END, GOAL = STATUSES = ("open", "dead_end", "goal")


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
    CUT_SHORT = "cut_short"
    """A reply met a limit on its length that the user did not choose."""
    GAVE_UP = "gave_up"
    """A baseline that never goes back has met a dead end."""
    LEFT_EARLY = "left_early"
    """Only where an episode `ends_at_mistake`. Otherwise going up with a child untried is legal."""
    MEMORY_FULL = "memory_full"
    """It held more turns than `own:N` allows."""
    UNABLE = "unable"
    """It kept making no move, or it has no word for a tool of the game."""
    SEARCHED_ALL = "searched_all"
    """It is back at the root of a tree without a goal, and has entered every node."""


UNREAD = (Outcome.UNREADABLE_REPLY, Outcome.REPLY_CUT_OFF)
"""No call could be read from the reply."""
UNSCORED = (Outcome.ENDPOINT_ERROR, Outcome.CUT_SHORT)
"""These say nothing about the model, so they count towards no rate."""
WON = (Outcome.GOAL, Outcome.SEARCHED_ALL)
NO_MOVE = (Outcome.CONTEXT_FULL, Outcome.GAVE_UP, Outcome.UNABLE, *UNSCORED)
"""These end an episode without a step."""


class Observation(NamedTuple):
    """All that an agent sees of the node it stands on."""

    status: str
    name: str

    def __str__(self) -> str:
        return f"{self.status} {self.name}"


class Move(NamedTuple):
    """An agent's turn: an action, or the reason there is none.

    `reply` is the model's raw text, and `content` the part of it that stood beside a tool call.
    """

    action: int | None
    error: Outcome | None = None
    reply: str | None = None
    content: str = ""
    reasoning: str = ""
    """What the model thought, where a provider gives that apart from the reply."""
    then: "Callable[[View], Move] | None" = None
    """Reads the same reply's next move, from where this one leads. Only a lenient episode plays that."""


class Step(NamedTuple):
    """A move, the node it led to, and what was wrong with it, if anything."""

    move: Move
    node: int
    error: Outcome | None

    @property
    def is_slip(self) -> bool:
        """Whether the reply was no move at all, legal or not."""
        return self.move.action is None

    @property
    def is_forget(self) -> bool:
        """Whether the step was a `forget()` that was not refused."""
        return self.move.action == FORGET and not self.error

    @property
    def went_up(self) -> bool:
        """Whether the step was a legal move to the parent."""
        return self.move.action == UP and not self.error

    @property
    def went_down(self) -> bool:
        """Whether the step was a legal move to a child."""
        return not self.error and self.move.action not in (UP, FORGET)

    def is_action(self, lenient: bool) -> bool:
        """Whether it counts as an action. Forgetting does not, nor does a slip under lenient rules."""
        return not (self.is_forget or (lenient and self.is_slip))


class Situation(StrEnum):
    """The four situations in which a search decides. Measures, the horizon and the analysis use them."""

    DEAD_END = "dead_end"
    NEW = "new"
    PARTLY_TRIED = "partly_tried"
    EXHAUSTED = "exhausted"

    @property
    def goes_up(self) -> bool:
        """Whether depth-first search goes up here. Otherwise it enters an untried child."""
        return self in (Situation.DEAD_END, Situation.EXHAUSTED)
