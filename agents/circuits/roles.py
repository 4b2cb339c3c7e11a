"""The paper's two roles, each as pairs of transcripts that differ in one fact, and a metric."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from agents.circuits import engine
from agents.circuits.anatomy import Anatomy, Head
from agents.circuits.probe_set import Outputs, ProbeSet
from agents.circuits.probes import NEW, PARTLY_TRIED, Probe
from agents.policies.constrained import ConstrainedPolicy
from tree_tasks.game.moves import DEAD_END, UP
from tree_tasks.game.streams import Stream

Metric = Callable[[Float[Tensor, "pair action"]], Float[Tensor, " pair"]]


class Role(NamedTuple):
    fact: str
    situations: tuple[str, ...]
    targets: tuple[str, ...]
    """The labels of the spans that hold the fact."""
    branch: int
    """Where the fact decides: between `up` and `down`, or among the children."""
    error: str
    """The mistake that the paper predicts without it."""
    absent: tuple[str, ...]
    """The situations in which the fact is absent: no child was tried, or the node is no dead end."""


HISTORY, FAILURE = "history", "failure"
ROLES = {
    HISTORY: Role(
        "which children were tried", (PARTLY_TRIED,), ("earlier_moves",), -1, "repeated_move", (NEW,)
    ),
    FAILURE: Role(
        "the current status",
        (DEAD_END, NEW),
        ("same_status", "current_status"),
        0,
        "down_at_leaf",
        (NEW, PARTLY_TRIED),
    ),
}


@dataclass(frozen=True)
class Pairs:
    """The metric, in nats, is higher on a probe than on its counterfactual if the model acts as DFS does."""

    probes: ProbeSet
    counterfactuals: ProbeSet
    metric: Metric

    @property
    def gap(self) -> Float[Tensor, " pair"]:
        return self.metric(self.probes.log_probs) - self.metric(self.counterfactuals.log_probs)

    def moved(self, heads: Iterable[Head]) -> Float[Tensor, "direction pair"]:
        """How far the metric moves when these heads' outputs come from the other transcript.

        Noising takes the fact from a probe, and denoising gives it to a counterfactual.
        """
        gates = self.probes.anatomy.mask(heads)
        return torch.stack([measure(gates) for measure in self._directions()])

    def faithfulness(self, heads: Iterable[Head]) -> float:
        """The share of the gap that they carry, in the weaker direction."""
        return float((self.moved(heads).mean(1) / self.gap.mean()).min())

    def attributions(self, among: Iterable[Head] | None = None) -> Float[Tensor, "layer head"]:
        """Each head's part in what all these heads carry, as a share of the gap."""
        anatomy = self.probes.anatomy
        gates = anatomy.mask(anatomy.heads if among is None else among)
        noising, denoising = (engine.attributions(measure, gates) for measure in self._directions())
        return (noising + denoising) / 2 / float(self.gap.mean())

    def without(self, heads: Sequence[Head], source: Outputs) -> "Pairs":
        """The heads give the same on both sides of each pair, so they carry nothing."""
        probes, counterfactuals = (
            each.without(heads, source) for each in (self.probes, self.counterfactuals)
        )
        return replace(self, probes=probes, counterfactuals=counterfactuals)

    def _directions(self) -> list[Callable[[engine.Gates], Tensor]]:
        def direction(sign: int, into: ProbeSet, source: ProbeSet) -> Callable[[engine.Gates], Tensor]:
            intact = self.metric(into.log_probs)
            return lambda gates: (
                sign * (intact - self.metric(into.to_log_probs(into.run((gates, source.outputs)))))
            )

        return [
            direction(1, self.probes, self.counterfactuals),
            direction(-1, self.counterfactuals, self.probes),
        ]


def status_pairs(policy: ConstrainedPolicy, anatomy: Anatomy, probes: Sequence[Probe]) -> Pairs:
    """A dead end, and the same transcript with an inner node there. The metric is the log-odds of `up`."""
    dead_ends = [probe if probe.situation == DEAD_END else probe.with_status_flipped() for probe in probes]
    first = ProbeSet(policy, anatomy, dead_ends)
    second = ProbeSet(policy, anatomy, [probe.with_status_flipped() for probe in dead_ends], first)
    return Pairs(first, second, lambda log_probs: log_probs[:, UP] - log_probs[:, 1:].logsumexp(-1))


def move_pairs(probes: ProbeSet, stream: Stream, *, here: bool = True) -> Pairs:
    """An earlier move takes another child. The metric is the log-odds of that child over the old one."""
    changed, old, new = zip(
        *(probe.with_move_changed(stream, here=here) for probe in probes.probes), strict=True
    )
    rows = range(len(changed))
    return Pairs(
        probes,
        ProbeSet(probes.policy, probes.anatomy, changed, probes),
        lambda log_probs: log_probs[rows, list(new)] - log_probs[rows, list(old)],
    )
