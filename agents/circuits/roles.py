"""The roles that heads can have. Each is a fact, tested on pairs of transcripts that differ only in it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from agents.circuits.probes import DEAD_END, NEW, PARTLY_TRIED, Probe
from agents.circuits.schema import FAILURE, HISTORY, Head
from agents.reporting.intervals import Estimate, mean, ratio
from tree_tasks import UP, Stream


class Pair(NamedTuple):
    """A probe, its counterfactual, and the actions whose log-odds tell them apart."""

    probe: Probe
    counterfactual: Probe
    right: int
    """An action that is right in the probe, and wrong in the counterfactual."""
    rivals: Sequence[int] = ()
    """The actions that it is compared with. With none, it is compared with all else."""


def move_pair(probe: Probe, stream: Stream, *, here: bool = True) -> Pair:
    """Pair a probe with one in which an earlier move, at this node or else at another, took another child."""
    turn = stream.choice(probe.move_turns(here=here))
    old = probe.actions[turn]
    taken = probe.tried if here else [old]
    new = stream.choice(
        [child for child in range(1, len(probe.view(turn).children) + 1) if child not in taken]
    )
    return Pair(probe, probe.with_action(turn, new), new, [old])


def status_pair(probe: Probe, _: Stream) -> Pair:
    """Pair a dead end with the same transcript at a new inner node. The probe may be either."""
    if probe.situation is NEW:
        return Pair(probe.with_status_flipped(), probe, UP)
    return Pair(probe, probe.with_status_flipped(), UP)


class Role(NamedTuple):
    """A job that the paper gives to some heads: to bring one fact to the decision."""

    make_pair: Callable[[Probe, Stream], Pair]
    situations: tuple[str, ...]
    """Where its probes are cut."""
    absent: tuple[str, ...]
    """The situations in which the fact is absent: no child was tried, or the node is no dead end."""
    labels: tuple[str, ...]
    """Those of the spans that hold the fact."""
    branch: int
    """Where in a call the fact decides: first between `up` and `down`, and last among the children."""
    outcome: str
    """How the paper predicts that games are lost without the fact."""


ROLES = {
    HISTORY: Role(
        make_pair=move_pair,
        situations=(PARTLY_TRIED,),
        absent=(NEW,),
        labels=("earlier_moves",),
        branch=-1,
        outcome="repeated_move",
    ),
    FAILURE: Role(
        make_pair=status_pair,
        situations=(DEAD_END, NEW),
        absent=(NEW, PARTLY_TRIED),
        labels=("same_status", "current_status"),
        branch=0,
        outcome="down_at_leaf",
    ),
}
"""The roles of the search. A chat agent is also tested for `RANKING`, whose pairs differ in their query."""


class Pairs(ABC):
    """A model's decisions on pairs, with an intervention that passes the fact between them by chosen heads.

    A decision is measured by the log-odds of the pair's right action, in nats.
    """

    @property
    @abstractmethod
    def gap(self) -> Float[Tensor, " pair"]:
        """How much higher the log-odds are in each probe than in its counterfactual."""

    @abstractmethod
    def moved(self, heads: Iterable[Head]) -> Float[Tensor, "direction pair"]:
        """Return how far the log-odds move when these heads have the other transcript's fact."""

    def mean_gap(self) -> Estimate:
        """Return the mean of `gap`, with its interval."""
        return widened(mean(self.gap))

    def faithfulness(self, heads: Iterable[Head]) -> float:
        """Return the share of the gap that these heads carry, in the weaker direction."""
        return float((self.moved(heads).mean(1) / self.gap.mean()).min())

    def share(self, heads: Iterable[Head]) -> Estimate:
        """Return the share of a positive gap that these heads carry, with its interval.

        It is measured in the direction in which they carry less.
        """
        return widened(ratio(min(self.moved(heads), key=Tensor.mean), self.gap))


def widened(estimate: Estimate) -> Estimate:
    """Return a gap or a share with a margin of at least 0.01, since pairs that all agree would give none."""
    centre = estimate["mean"]
    margin = max(estimate["high"] - centre, 0.01)
    return estimate | {"low": centre - margin, "high": centre + margin}
