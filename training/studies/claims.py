"""Each claim beside what was measured. Whether it holds is computed from the result files."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any, NamedTuple

Result = dict[str, Any]
Results = dict[str, list[Result]]
"""By recipe, in the order of the seeds. A recipe appears only once all its seeds have run."""

DEPTH_TARGETS = {4: 0.99, 5: 0.97, 6: 0.90}
SKILLS = {
    "backtracks": "up at dead ends",
    "avoids_repeats": "no repeats",
    "leaves_exhausted": "up at exhausted nodes",
}
SKILL_LEVEL = 0.9


class Claim(NamedTuple):
    claim: str
    test: str
    measured: str
    holds: str


def success(result: Result, depth: int, shape: str = "perfect") -> float | None:
    return next(
        (row["success_rate"] for row in result["rows"] if (row["depth"], row["shape"]) == (depth, shape)),
        None,
    )


def successes(runs: list[Result], depth: int, shape: str = "perfect") -> list[float]:
    return [rate for run in runs if (rate := success(run, depth, shape)) is not None]


def listed(values: list[float | None] | list[float]) -> str:
    return ", ".join("-" if value is None else f"{value:.3f}" for value in values)


def appears_at(result: Result, skill: str) -> int | None:
    """The first snapshot from which the skill stays at `SKILL_LEVEL` or above."""
    timeline = result["circuit"]["timeline"]
    levels = timeline[skill]
    return next(
        (
            episodes
            for index, episodes in enumerate(timeline["episodes"])
            if min(levels[index:]) >= SKILL_LEVEL
        ),
        None,
    )


def commonest_mistake(result: Result) -> str:
    """Over the lost episodes of all of a run's evaluations."""
    counts = sum((Counter(row["first_mistakes"]) for row in result["rows"]), Counter[str]())
    return next((f"{kind} ({count / counts.total():.0%})" for kind, count in counts.most_common(1)), "-")


def minutes(result: Result, episodes: int) -> int:
    """The training time until the first log entry that covers these episodes."""
    history = result["history"]
    index = min(bisect_left(history["episodes"], episodes), len(history["seconds"]) - 1)
    return math.ceil(history["seconds"][index] / 60)


Check = Callable[..., tuple[str, bool]]


def _depth(depth: int) -> Check:
    def check(runs: list[Result]) -> tuple[str, bool]:
        rates = successes(runs, depth)
        return f"median {median(rates):.3f}, lowest {min(rates):.3f}", median(rates) >= DEPTH_TARGETS[
            depth
        ] and (depth > 4 or min(rates) >= 0.95)

    return check


def _irregular(runs: list[Result]) -> tuple[str, bool]:
    middle = median(successes(runs, 4, "full"))
    return f"median {middle:.3f}", middle >= DEPTH_TARGETS[4]


def _circuit(runs: list[Result]) -> tuple[str, bool]:
    found = sum(run["circuit"]["verdict"] == "found" for run in runs)
    return f"found in {found} of {len(runs)}", found == len(runs)


def _uniform(runs: list[Result]) -> tuple[str, bool]:
    worst = [max(run["unevenness"]) for run in runs]
    return listed(worst), max(worst) <= 0.05


def _needs_more_than(with_curriculum: list[Result], without: list[Result]) -> tuple[str, bool]:
    ours, theirs = successes(with_curriculum, 4)[: len(without)], successes(without, 4)
    return f"{listed(theirs)} against {listed(ours)}", median(theirs) < median(ours) - 0.1


def _in_stages(runs: list[Result]) -> tuple[str, bool]:
    orders = [[appears_at(run, skill) or float("inf") for skill in SKILLS] for run in runs]
    staged = sum(first <= second < third < float("inf") for first, second, third in orders)
    return f"{staged} of {len(runs)} runs", staged == len(runs)


def _ranked(runs: list[Result]) -> tuple[str, bool]:
    order, length = ([run["ranking"][key] for run in runs] for key in ("in_order", "length_ratio"))
    holds = all((share or 0) >= 0.95 for share in order) and all(
        abs((ratio or 0) - 1) <= 0.05 for ratio in length
    )
    return (
        f"in order {listed(order)}; length {listed(length)}; success {listed(successes(runs, 3))}",
        holds and min(successes(runs, 3)) >= 0.97,
    )


def _unranked(runs: list[Result]) -> tuple[str, bool]:
    order = [run["ranking"]["in_order"] for run in runs]
    return f"in order {listed(order)}", all((share or 0) < 0.5 for share in order)


def _generalises(runs: list[Result]) -> tuple[str, bool]:
    (run,) = runs
    return f"{success(run, 4):.3f}; circuit {run['circuit']['verdict']}", (success(run, 4) or 0) >= 0.9


def _learns(depth: int) -> Check:
    def check(runs: list[Result]) -> tuple[str, bool]:
        (before,), (after,) = successes([runs[0]["before"]], depth), successes(runs, depth)
        return f"{after:.3f}, from {before:.3f}", after >= 0.9

    return check


def _grows_circuit(runs: list[Result]) -> tuple[str, bool]:
    before, after = (stage["circuit"]["verdict"] for stage in (runs[0]["before"], runs[0]))
    return f"{after}, from {before}", after == "found"


_RANKED = "In order at 95% of nodes, length within 5% of ranked DFS, success 0.97"
_CLAIMS: list[tuple[str, str, list[str], Check]] = [
    (
        "Training on depths 1 and 2 generalises to depth 4",
        "Median 0.99, no seed under 0.95",
        ["default"],
        _depth(4),
    ),
    ("It generalises to irregular trees", "Median 0.99 at depth 4", ["default"], _irregular),
    ("Past the paper: depth 5", "Median 0.97", ["default"], _depth(5)),
    ("Past the paper: depth 6", "Median 0.90", ["default"], _depth(6)),
    (
        "A history head and a failure head do the search",
        "The analysis finds both in every seed",
        ["default"],
        _circuit,
    ),
    (
        "With balanced goals the policy is randomized DFS",
        "Total variation at most 0.05",
        ["default"],
        _uniform,
    ),
    (
        "The curriculum matters: depth 2 alone",
        "Median at depth 4 lower by 0.1",
        ["default", "depth2-only"],
        _needs_more_than,
    ),
    (
        "The curriculum matters: depth 1 alone",
        "Median at depth 4 lower by 0.1",
        ["default", "depth1-only"],
        _needs_more_than,
    ),
    (
        "The mechanism emerges in stages",
        "Up at dead ends no later than no repeats; exhausted nodes last",
        ["default"],
        _in_stages,
    ),
    ("A discount and imbalanced goals give ranked DFS", _RANKED, ["ranked"], _ranked),
    ("The order follows the prior", "The same, with a permuted prior", ["ranked-permuted"], _ranked),
    (
        "The order needs the discount",
        "In order at under 50% of nodes with discount 1",
        ["ranked-undiscounted"],
        _unranked,
    ),
    ("The paper's mild prior gives ranked DFS", "The same as for ranked DFS", ["ranked-mild"], _ranked),
    (
        "Reward alone is enough, with no recall base",
        "0.90 at depth 4, within our budget",
        ["no-base"],
        _generalises,
    ),
    ("Past the paper: learned positions", "0.90 at depth 4", ["gpt2-positions"], _generalises),
    ("It holds for k = 2", "0.90 at depth 4", ["k2"], _generalises),
    ("It holds for k = 4", "0.90 at depth 4", ["k4"], _generalises),
    ("Past the paper: distilgpt2 learns from reward", "0.90 at depth 1", ["distilgpt2-depth1"], _learns(1)),
    ("Past the paper: distilgpt2 learns to leave subtrees", "0.90 at depth 2", ["distilgpt2"], _learns(2)),
    (
        "Past the paper: distilgpt2 then keeps depth 1",
        "0.90 at depth 1, after depth 2",
        ["distilgpt2"],
        _learns(1),
    ),
    ("Past the paper: distilgpt2 generalises in depth", "0.90 at depth 3", ["distilgpt2"], _learns(3)),
    (
        "Past the paper: distilgpt2 grows the circuit",
        "The analysis finds both heads",
        ["distilgpt2"],
        _grows_circuit,
    ),
    ("Past the paper: SmolLM2 with LoRA learns from reward", "0.90 at depth 1", ["smollm2-lora"], _learns(1)),
]


def claims(results: Results) -> Iterator[Claim]:
    for claim, test, recipes, check in _CLAIMS:
        if all(recipe in results for recipe in recipes):
            measured, holds = check(*(results[recipe] for recipe in recipes))
            yield Claim(claim, test, measured, "yes" if holds else "**no**")
        else:
            yield Claim(claim, test, "not run", "-")
