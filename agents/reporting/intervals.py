"""95% confidence intervals."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import TypedDict

import numpy as np
import scipy  # It loads `scipy.stats`, which is slow, on first use.
from numpy.typing import ArrayLike

_Z = NormalDist().inv_cdf(0.975)


class Estimate(TypedDict):
    """A value with the two ends of its 95% interval."""

    mean: float
    low: float
    high: float


def proportion(successes: int, trials: int) -> Estimate:
    """Return the share of successes with Wilson's interval."""
    return wilson(successes / trials, trials)


def wilson(share: float, trials: int) -> Estimate:
    """Return a share with Wilson's interval for that many independent trials."""
    spread = _Z**2 / trials
    centre = (share + spread / 2) / (1 + spread)
    margin = (spread * share * (1 - share) + spread**2 / 4) ** 0.5 / (1 + spread)
    low = 0.0 if share == 0 else centre - margin
    high = 1.0 if share == 1 else centre + margin
    return {"mean": share, "low": low, "high": high}


def mean(samples: ArrayLike) -> Estimate:
    """Return the mean of two or more independent samples with Student's interval."""
    values = np.asarray(samples, dtype=float)
    centre = float(values.mean())
    margin = float(scipy.stats.t.ppf(0.975, len(values) - 1) * values.std(ddof=1) / len(values) ** 0.5)
    return {"mean": centre, "low": centre - margin, "high": centre + margin}


def mean_of_shares(samples: Sequence[float], least: float = 0.0) -> Estimate:
    """Return the mean of samples that lie between `least` and 1.

    Its interval is Student's with one more sample at each end, so that it never collapses to a point.
    """
    centre = sum(samples) / len(samples)
    padded = mean([*samples, least, 1.0])
    return {
        "mean": centre,
        "low": max(min(padded["low"], centre), least),
        "high": min(max(padded["high"], centre), 1.0),
    }


def ratio(numerators: ArrayLike, denominators: ArrayLike) -> Estimate:
    """Return the ratio of two paired means, with an interval by the delta method."""
    top, bottom = np.asarray(numerators, dtype=float), np.asarray(denominators, dtype=float)
    centre = top.mean() / bottom.mean()
    return mean(centre + (top - centre * bottom) / bottom.mean())


def show(estimate: Estimate | None, digits: int = 2) -> str:
    """Return an estimate as text, such as `0.93 [0.89, 0.96]`, or a dash for None."""
    if estimate is None:
        return "-"
    return f"{estimate['mean']:z.{digits}f} [{estimate['low']:z.{digits}f}, {estimate['high']:z.{digits}f}]"


def percent(share: float) -> str:
    """Return a share as a percentage. It rounds as `show` does, so no rate appears as both 8% and 0.09."""
    return f"{round(share, 2):z.0%}"
