"""A player's mistakes, which are the moves that no depth-first search would make, and its search horizon."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple, TypedDict

import scipy  # It loads `scipy.special`, which is slow, on first use.

from tree_tasks.game.memory import ALL, Memory
from tree_tasks.game.moves import UP, Outcome, Situation, Step
from tree_tasks.game.tasks import Task

NOT_SHOWN, IGNORED = "fact no longer shown", "fact shown and ignored"
"""The two causes of a mistake of search."""


class Lifetime(NamedTuple):
    """How long a player lasted in one episode before a move that no depth-first search would make."""

    actions: int
    """Up to and including the first mistake, or all of them."""
    mistake: str | None
    """None if the game ended without one: at the goal, at a limit, or in an outage."""
    turn: int | None = None
    """That of the mistake, if it was a step."""


class Horizon(TypedDict):
    """The median lifetime of a player, with its interval."""

    actions: int
    """How many actions the player lasts in half its games."""
    more_than: bool
    """Whether it lasted for longer than the games could show."""
    low: int
    high: int | None
    """The 95% interval. None is more than the games could show. It is at least one action wide."""


_EARLY_UPS = {Situation.NEW: "up at a new node", Situation.PARTLY_TRIED: "up with children left"}


def situations_along(task: Task, steps: Sequence[Step]) -> Iterator[Situation]:
    """Yield the situation in which each step was made, and then the one after the last.

    A situation says whether the node is a dead end, or has none, some or all of its children tried.
    """
    tried: dict[int, set[int]] = {}
    node = 0
    for step in (*steps, None):
        children, entered = task.count(node), len(tried.get(node, ()))
        if not children:
            yield Situation.DEAD_END
        elif not entered:
            yield Situation.NEW
        else:
            yield Situation.EXHAUSTED if entered == children else Situation.PARTLY_TRIED
        if step and step.node > node:  # Nodes are numbered breadth first, so this move went down.
            tried.setdefault(node, set()).add(step.node)
        node = step.node if step else node


def mistakes(task: Task, steps: Sequence[Step], *, lenient: bool = False) -> Iterator[tuple[int, str]]:
    """Yield the turn and the kind of each mistake, which is a move that no depth-first search would make.

    Under lenient rules, a reply without a move is no mistake, and with a query neither is any legal move.
    """
    may_leave = lenient and task.query
    for turn, (step, situation) in enumerate(zip(steps, situations_along(task, steps), strict=False)):
        is_excused = not step.is_action(lenient) or (may_leave and not step.error)
        if not is_excused and (mistake := _mistake(step, situation)):
            yield turn, mistake


def lifetime(task: Task, steps: Sequence[Step], outcome: str, *, lenient: bool = False) -> Lifetime:
    """Return how many actions an episode lasted, up to and including its first mistake, and what that was.

    With no mistake, all its actions count. A full memory is a mistake, and so is a full context, which counts
    as one more action.
    """
    turn, mistake = next(mistakes(task, steps, lenient=lenient), (len(steps), None))
    actions = sum(step.is_action(lenient) for step in steps[: turn + 1])
    if mistake:
        return Lifetime(actions, mistake, turn)
    if outcome == Outcome.CONTEXT_FULL:
        return Lifetime(actions + 1, str(outcome))
    return Lifetime(actions, str(outcome) if outcome == Outcome.MEMORY_FULL else None)


def cause_of_loss(steps: Sequence[Step], turn: int | None, memory: Memory) -> str | None:
    """Return `IGNORED` if the fact that would have prevented a first mistake was shown, else `NOT_SHOWN`.

    It is None if the mistake has no `turn`, or was a reply without a move. A repeat needs the earlier
    turn with that move, and an early up the moves down from the node or, if none, the move into it.
    """
    if turn is None or (step := steps[turn]).is_slip:
        return None
    if memory.kind == ALL:
        return IGNORED
    nodes = [0, *(earlier.node for earlier in steps[:turn])]
    needed = [number for number in range(turn) if nodes[number] == nodes[turn] and steps[number].went_down]
    held = next(islice(memory.held_along(steps), turn, None))
    if step.error == Outcome.REPEATED_MOVE:
        needed = [number for number in needed if steps[number].move.action == step.move.action]
    elif step.move.action != UP:
        return IGNORED
    elif nodes[turn] and not needed:
        needed = [nodes.index(nodes[turn]) - 1]
    return IGNORED if set(held).issuperset(needed) else NOT_SHOWN


def _mistake(step: Step, situation: Situation) -> str | None:
    """Name what is wrong with a step, or return None if a depth-first search might take it."""
    if step.move.action == UP and not situation.goes_up:
        return _EARLY_UPS[situation]
    if step.error == Outcome.REPEATED_MOVE:
        return "repeat at an exhausted node" if situation.goes_up else "repeat with children left"
    if step.error == Outcome.DOWN_AT_LEAF:
        return "down at a leaf"
    return str(step.error) if step.error else None


def survival(episodes: Iterable[Lifetime]) -> tuple[list[tuple[int, float]], Horizon]:
    """Return the Kaplan-Meier curve of episodes without a mistake, and the length at which it passes a half.

    The interval holds the lengths at which that share may be a half. Its bounds are those of Fay, Brittain
    and Proschan's beta product procedure, which is Clopper and Pearson's where no episode ends early.
    """
    failed, ended = Counter[int](), Counter[int]()
    for actions, mistake, _ in episodes:
        (failed if mistake else ended)[actions] += 1
    longest = max(failed | ended)
    playing = failed.total() + ended.total()
    share = 1.0
    product = _BetaProduct(1.0, 1.0)
    curve: list[tuple[int, float]] = []
    below_half: dict[str, int] = {}
    for length in sorted({*failed, *ended, *(length + 1 for length in ended if length < longest)}):
        if mistakes := failed[length]:
            share *= 1 - mistakes / playing
            product = product.times(playing - mistakes + 1, mistakes)
            playing -= mistakes
        if mistakes or length == longest:
            curve.append((length, share))
        low = product.times(playing, 1).quantile(0.025) if playing else 0.0
        for name, value in {"actions": share, "low": low, "high": product.quantile(0.975)}.items():
            if value < 0.5 - 1e-9:
                below_half.setdefault(name, max(length - 1, 0))
        playing -= ended[length]
    lowest, highest = below_half.get("low", longest), below_half.get("high")
    return curve, Horizon(
        actions=below_half.get("actions", longest),
        more_than="actions" not in below_half,
        low=lowest,
        high=None if highest is None else max(highest, lowest + 1),
    )


class _BetaProduct(NamedTuple):
    """A product of independent beta variables, taken as the beta variable with the same two moments."""

    mean: float
    mean_square: float

    def times(self, a: int, b: int) -> "_BetaProduct":
        """Return this product multiplied by an independent Beta(a, b) variable."""
        mean = a / (a + b)
        return _BetaProduct(self.mean * mean, self.mean_square * mean * (a + 1) / (a + b + 1))

    def quantile(self, share: float) -> float:
        """Return the value below which that share of the distribution lies."""
        if self.mean == 1:
            return 1.0
        size = (self.mean - self.mean_square) / (self.mean_square - self.mean**2)
        return float(scipy.special.betaincinv(self.mean * size, (1 - self.mean) * size, share))


def horizon_text(horizon: Horizon) -> str:
    """Write a horizon with its interval, such as `12 [8, 20]` or `more than 128`."""
    text = f"more than {horizon['actions']}" if horizon["more_than"] else str(horizon["actions"])
    if horizon["more_than"] and horizon["low"] == horizon["actions"]:
        return text
    high = "more" if horizon["high"] is None else horizon["high"]
    return f"{text} [{horizon['low']}, {high}]"
