"""Whether the heads that were found can search alone, and which others they need."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from typing import TypedDict

from agents.circuits import engine
from agents.circuits.ablations import play_summary
from agents.circuits.anatomy import Head
from agents.circuits.lab import Lab
from agents.circuits.measures import Sample
from agents.circuits.probe_set import Outputs
from agents.circuits.probes import EXHAUSTED, NEW, PARTLY_TRIED
from agents.circuits.schema import Play
from agents.reporting.intervals import Estimate, mean
from tree_tasks.game.moves import DEAD_END

COMPLETE, PICKED_AT = 0.9, 0.95
"""Shares of the intact success. Heads are added until the second, and on other games until the first."""
JOBS = {
    DEAD_END: "helps it go up at dead ends",
    NEW: "keeps it from leaving new nodes",
    PARTLY_TRIED: "helps it choose an untried child",
    EXHAUSTED: "sends it up at exhausted nodes",
}
TARGETS = {
    "same_name": "this node's name, here and earlier",
    "same_status": "statuses like the current one",
    "earlier_moves": "earlier moves out of this node",
    "other_moves": "moves made at other nodes",
    "first_token": "the first token",
}
LEAST_RISE, LEAST_ATTENTION = 0.01, 0.3


class AddedHead(TypedDict):
    head: Head
    situation: str | None
    """Where the circuit errs most without this head. None if it clearly errs more nowhere."""
    job: str
    rise: Estimate
    """In the probability of a wrong move there."""


class WholeCircuit(TypedDict):
    roles_alone: Estimate
    """Success with every head ablated but those of the two roles."""
    added: list[AddedHead]
    success: Estimate
    """With the added heads too."""


def whole_circuit(
    lab: Lab, core: Sequence[Head], picking: Sample, testing: Sample, donors: Outputs, intact: Play
) -> WholeCircuit:
    """Other heads are ranked by integrated gradients, and real games decide how many are needed."""
    others = [head for head in lab.heads if head not in core]
    target = intact["success"]["mean"]
    source = picking.donors(len(picking.weights), lab.seed)
    harm = engine.attributions(
        lambda gates: picking.right_moves(picking.probes.run((gates, source))), lab.anatomy.mask(others)
    )
    others.sort(key=lambda head: harm[head])

    @cache
    def success(added: int, purpose: str) -> Estimate:
        return play_summary(lab.play(intact["episodes"], others[added:], donors, purpose))["success"]

    def is_enough(added: int) -> bool:
        return added >= len(others) or success(added, "ablation")["mean"] >= PICKED_AT * target

    fewest = most = 0
    while not is_enough(most):
        fewest = most + 1
        most = min(2 * most + 1, len(others))
    size = bisect_left(range(most), True, lo=fewest, key=is_enough)
    while size < len(others) and success(size, "plays")["mean"] < COMPLETE * target:
        size += 1 + size // 4
    return {
        "roles_alone": success(0, "plays"),
        "added": _jobs(testing, others[:size], others[size:], lab.seed),
        "success": success(size, "plays"),
    }


def _jobs(sample: Sample, added: list[Head], outside: list[Head], seed: int) -> list[AddedHead]:
    with_all = sample.right_moves(sample.ablated(outside, seed)).exp()
    found = list[AddedHead]()
    for head in added:
        rise = with_all - sample.right_moves(sample.ablated([*outside, head], seed)).exp()
        rises = {each: mean(rise[rows]) for each in JOBS if (rows := sample.probes.rows(each))}
        worst = max(rises, key=lambda each: rises[each]["mean"])
        is_clear = rises[worst]["low"] > 0 and rises[worst]["mean"] >= LEAST_RISE
        job = JOBS[worst] if is_clear else f"has no clear effect of its own{_where_it_looks(sample, head)}"
        found.append(
            {"head": head, "situation": worst if is_clear else None, "job": job, "rise": rises[worst]}
        )
    return found


def _where_it_looks(sample: Sample, head: Head) -> str:
    attention = {label: float(sample.probes.attention_on(label)[head].mean()) for label in TARGETS}
    most = max(attention, key=attention.__getitem__)
    return f", and looks mostly at {TARGETS[most]}" if attention[most] >= LEAST_ATTENTION else ""
