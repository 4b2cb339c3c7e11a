"""What a model does in each situation. Each measure keeps an entry a probe, for intervals."""

from collections.abc import Iterable, Sequence
from functools import cached_property

import torch
from jaxtyping import Float
from torch import Tensor

from agents.circuits.anatomy import Head
from agents.circuits.direct import head_effects
from agents.circuits.probe_set import Outputs, ProbeSet
from agents.circuits.probes import EXHAUSTED, NEW, PARTLY_TRIED, SITUATIONS
from agents.circuits.roles import HISTORY
from tree_tasks.game.moves import DEAD_END, UP

TARGETS = {
    "earlier_moves": ((PARTLY_TRIED, EXHAUSTED), -1),
    "current_status": ((DEAD_END, NEW), 0),
    "same_status": ((DEAD_END, NEW), 0),
    "first_token": (SITUATIONS, 0),
}
"""The situations and the branch in which attention on each label is reported."""


class Sample:
    """Probes of every situation. `weights` say how often each arises in play."""

    def __init__(self, probes: ProbeSet, weights: Sequence[float]) -> None:
        self.probes = probes
        self.weights = torch.tensor(weights)
        self.means = torch.einsum("lpfhd,p->lfhd", probes.outputs, self.weights.to(probes.device))[:, None]

    def donors(self, count: int, seed: int) -> Outputs:
        """Heads' outputs at random decisions. To ablate a head is to give it these."""
        return self.probes.outputs[
            :, torch.multinomial(self.weights, count, True, generator=torch.Generator().manual_seed(seed))
        ]

    def ablated(self, heads: Iterable[Head], seed: int) -> Float[Tensor, "probe branch option"]:
        return self.probes.run((self.probes.anatomy.mask(heads), self.donors(len(self.weights), seed)))

    def attention(
        self, label: str
    ) -> tuple[Float[Tensor, "layer head probe"], Float[Tensor, "layer 1 probe"]]:
        """Each head's, and that of a uniform head in the same layer."""
        situations, branch = TARGETS[label]
        rows = self.probes.rows(*situations)
        return self.probes.attention_on(label, branch)[..., rows], self.probes.chance(label, branch)[
            ..., rows
        ]

    @cached_property
    def direct(self) -> Float[Tensor, "layer head probe action"]:
        return head_effects(self.probes, self.means)

    def by_kind(
        self, effects: Float[Tensor, "*any probe action"], situation: str
    ) -> dict[str, Float[Tensor, "*any probe"]]:
        """Effects on `up`, and the means over tried and over untried children, in one situation."""
        rows = self.probes.rows(situation)
        effects, tried = effects[..., rows, :], self.probes.tried[rows, 1:]
        kinds = {"tried": tried, "untried": ~tried}
        means = {
            kind: (effects[..., 1:] * mask).sum(-1) / mask.sum(-1)
            for kind, mask in kinds.items()
            if mask.any()
        }
        return means | {"up": effects[..., UP]}

    def role_effect(
        self, effects: Float[Tensor, "*any probe action"], role: str
    ) -> Float[Tensor, "*any probe"]:
        """History: untried over tried children. Failure: `up` over children, dead ends over new nodes."""
        if role == HISTORY:
            kinds = self.by_kind(effects, PARTLY_TRIED)
            return kinds["untried"] - kinds["tried"]
        dead_end, new = self.by_kind(effects, DEAD_END), self.by_kind(effects, NEW)
        return (dead_end["up"] - dead_end["untried"]) - (new["up"] - new["untried"])

    def errors(self, logits: Tensor) -> dict[str, Float[Tensor, " probe"]]:
        """The probability of each kind of mistake, where it can be made."""
        probes = self.probes
        chances = self.probes.to_log_probs(logits).exp()
        return {
            "repeated_move": (chances * probes.tried).sum(-1)[probes.rows(PARTLY_TRIED, EXHAUSTED)],
            "down_at_leaf": 1 - chances[probes.rows(DEAD_END), UP],
            "up_too_early": chances[probes.rows(NEW, PARTLY_TRIED), UP],
        }

    def right_moves(self, logits: Tensor) -> Float[Tensor, " probe"]:
        """The log-probability of a move that depth-first search might make."""
        probes = self.probes
        goes_up = torch.tensor([probe.situation.goes_up for probe in probes.probes])
        right = ~probes.tried & ~goes_up[:, None]
        right[:, UP] = goes_up
        return probes.to_log_probs(logits).masked_fill(~right, -torch.inf).logsumexp(-1)

    def skills(self) -> dict[str, float]:
        """How likely the right kind of move is: up at dead ends, a new child, up at exhausted nodes."""
        probes = self.probes
        chances = self.probes.log_probs.exp()
        untried = (chances * ~probes.tried)[:, 1:].sum(-1)
        found = {
            "backtracks": chances[probes.rows(DEAD_END), UP],
            "avoids_repeats": untried[probes.rows(PARTLY_TRIED)],
            "leaves_exhausted": chances[probes.rows(EXHAUSTED), UP],
        }
        return {name: float(values.mean()) for name, values in found.items() if len(values)}
