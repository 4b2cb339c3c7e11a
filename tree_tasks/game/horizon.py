"""How long a player lasts before its first move that no depth-first search would make."""

import warnings
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypedDict

import numpy as np
import scipy  # It loads `scipy.stats`, which is slow, on first use.

from tree_tasks.game.episode import UP, Outcome


class Lifetime(NamedTuple):
    actions: int
    """Up to and including the first mistake, or all of them."""
    mistake: str | None
    """None if the game ended without one: at the goal, at a limit of ours, or in an outage."""


class Horizon(TypedDict):
    actions: int
    """How many actions the player lasts in half its games."""
    more_than: bool
    """Whether it lasted for longer than the games could show."""
    low: int
    high: int | None
    """The 95% interval. None is more than the games could show."""


def lifetime(
    parents: Sequence[int],
    actions: Sequence[int | None],
    nodes: Sequence[int],
    errors: Sequence[str | None] | None,
    outcome: str,
) -> Lifetime:
    """From each step's action, the node that it led to, and what was wrong with it."""
    children, tried = Counter(parents), Counter[int]()
    steps = zip([0, *nodes], actions, errors or [None] * len(actions), strict=False)
    for number, (node, action, error) in enumerate(steps, 1):
        left = children[node] - tried[node]
        if action == UP and left:
            return Lifetime(number, "up with children left" if tried[node] else "up at a new node")
        if error == Outcome.REPEATED_MOVE:
            return Lifetime(number, "repeat with children left" if left else "repeat at an exhausted node")
        if error:
            return Lifetime(number, "down at a leaf" if error == Outcome.DOWN_AT_LEAF else str(error))
        tried[node] += action != UP
    if outcome == Outcome.CONTEXT_FULL:
        return Lifetime(len(actions) + 1, str(outcome))
    return Lifetime(len(actions), None)


def survival(games: Iterable[Lifetime]) -> tuple[list[tuple[int, float]], Horizon]:
    """Kaplan and Meier's share of games without a mistake, after so many actions, and where it passes a half.

    The interval holds the lengths at which the curve's log-log band includes a half.
    """
    games = list(games)
    failed, ended = ([each.actions for each in games if bool(each.mistake) == kind] for kind in (True, False))
    curve = scipy.stats.ecdf(scipy.stats.CensoredData(failed, right=ended)).sf
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # It has no band at 0 and 1.
        band = curve.confidence_interval(method="log-log")
    lengths, shares = curve.quantiles.astype(int), curve.probabilities
    # There, the exact binomial bounds for the games that were still under way stand in.
    playing = len(games) - np.searchsorted(sorted(each.actions for each in games), lengths)
    low = np.where(shares == 1, 0.025 ** (1 / playing), np.nan_to_num(band.low.probabilities))
    high = np.where(
        shares == 0, 1 - 0.025 ** (1 / len(failed or [0])), np.nan_to_num(band.high.probabilities, nan=1)
    )

    def lasts(values: np.ndarray) -> int | None:
        return next((max(int(length) - 1, 0) for length in lengths[values < 0.5 - 1e-9]), None)

    longest, centre, least = int(lengths[-1]), lasts(shares), lasts(low)
    horizon: Horizon = {
        "actions": longest if centre is None else centre,
        "more_than": centre is None,
        "low": longest if least is None else least,
        "high": lasts(high),
    }
    kept = np.isin(lengths, [*failed, longest])
    return list(zip(lengths[kept].tolist(), shares[kept].tolist(), strict=True)), horizon


def horizon_text(horizon: Horizon) -> str:
    if horizon["more_than"] and horizon["low"] == horizon["actions"]:
        return f"more than {horizon['actions']}"
    high = "more" if horizon["high"] is None else horizon["high"]
    return f"{'more than ' * horizon['more_than']}{horizon['actions']} [{horizon['low']}, {high}]"
