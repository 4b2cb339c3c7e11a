"""95% confidence intervals."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import TypedDict

import numpy as np
import scipy  # It loads `scipy.stats`, which is slow, on first use.
from numpy.typing import ArrayLike

_Z = NormalDist().inv_cdf(0.975)


class Estimate(TypedDict):
    mean: float
    low: float
    high: float


def proportion(successes: int, trials: int) -> Estimate:
    return wilson(successes / trials, trials)


def wilson(share: float, trials: int) -> Estimate:
    """Wilson's interval."""
    spread = _Z**2 / trials
    centre = (share + spread / 2) / (1 + spread)
    margin = (spread * share * (1 - share) + spread**2 / 4) ** 0.5 / (1 + spread)
    low, high = (0.0 if share == 0 else centre - margin), (1.0 if share == 1 else centre + margin)
    return {"mean": share, "low": low, "high": high}


def mean(samples: ArrayLike) -> Estimate:
    """Student's interval, for two or more independent samples."""
    values = np.asarray(samples, dtype=float)
    centre = float(values.mean())
    margin = float(scipy.stats.t.ppf(0.975, len(values) - 1) * values.std(ddof=1) / len(values) ** 0.5)
    return {"mean": centre, "low": centre - margin, "high": centre + margin}


def mean_of_shares(samples: Sequence[float], least: float = 0.0) -> Estimate:
    """For samples from `least` to 1. Student's interval with one more at each end, so it never collapses."""
    centre = sum(samples) / len(samples)
    padded = mean([*samples, least, 1.0])
    return {
        "mean": centre,
        "low": max(min(padded["low"], centre), least),
        "high": min(max(padded["high"], centre), 1.0),
    }


def paired(signs: Sequence[float]) -> Estimate:
    """The difference of two proportions, from 1, 0 or -1 for each pair, with Bonett and Price's interval."""
    better, worse = ((signs.count(sign) + 1) / (len(signs) + 2) for sign in (1, -1))
    margin = 1.96 * ((better + worse - (better - worse) ** 2) / (len(signs) + 2)) ** 0.5
    centre = better - worse
    return {"mean": sum(signs) / len(signs), "low": max(centre - margin, -1), "high": min(centre + margin, 1)}


def ratio(numerators: ArrayLike, denominators: ArrayLike) -> Estimate:
    """The ratio of two paired means, with an interval by the delta method."""
    top, bottom = np.asarray(numerators, dtype=float), np.asarray(denominators, dtype=float)
    centre = top.mean() / bottom.mean()
    return mean(centre + (top - centre * bottom) / bottom.mean())


def show(estimate: Estimate | None, digits: int = 2) -> str:
    if estimate is None:
        return "-"
    return f"{estimate['mean']:z.{digits}f} [{estimate['low']:z.{digits}f}, {estimate['high']:z.{digits}f}]"


def percent(share: float) -> str:
    """It rounds as `show` does, so that one rate never appears as both 8% and 0.09."""
    return f"{round(share, 2):z.0%}"
