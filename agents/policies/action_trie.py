"""A distribution over the k + 1 actions when an action may span several tokens.

At each branch of the trie, where spellings part, the model chooses among the tokens that lead
to an action. Other tokens are forced. Illegal moves stay available. With one token an action
there is one branch, and this is a softmax over the action tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import PreTrainedModel

from agents.decoding.decoder import plain_states
from tree_tasks.errors import InputError

IMPOSSIBLE = -1e9
"""The logit of an unused option slot. Finite, so that 0 * log 0 stays 0."""


@dataclass
class Branch:
    stem: list[int]
    """The action's tokens that come before this choice."""
    options: list[int]
    leads_to: list[int]
    """For each option an action, or the bitwise complement of the next branch's index."""
    leaves: list[int]
    """For each option, how many actions it leads to."""


class BranchTable(NamedTuple):
    """Branches as padded tensors."""

    tokens: Int[Tensor, "branch option"]
    leaves: Float[Tensor, "branch option"]

    @classmethod
    def of(cls, branches: Sequence[Branch], width: int) -> "BranchTable":
        def padded(values: list[int]) -> list[int]:
            return values + [0] * (width - len(values))

        tokens = torch.tensor([padded(branch.options) for branch in branches])
        return cls(tokens, torch.tensor([padded(branch.leaves) for branch in branches], dtype=torch.float))

    @property
    def used(self) -> Bool[Tensor, "branch option"]:
        return self.leaves > 0


class ActionTrie:
    def __init__(self, actions: Sequence[Sequence[int]]) -> None:
        self.branches: list[Branch] = []
        self.paths: list[list[tuple[int, int]]] = [[] for _ in actions]
        """For each action, its (branch, option) choices."""
        self._grow(dict(enumerate(actions)), 0)
        self.table = BranchTable.of(self.branches, max(len(branch.options) for branch in self.branches))
        self.tokens, self.used = self.table.tokens, self.table.used

    def _grow(self, actions: dict[int, Sequence[int]], position: int) -> int:
        if len(actions) == 1:
            return next(iter(actions))
        if any(len(tokens) <= position for tokens in actions.values()):
            raise InputError("this tokenizer cannot tell the actions apart; use another model.")
        options = list(dict.fromkeys(tokens[position] for tokens in actions.values()))
        if len(options) == 1:
            return self._grow(actions, position + 1)
        index = len(self.branches)
        branch = Branch(list(next(iter(actions.values()))[:position]), options, [], [])
        self.branches.append(branch)
        for option, token in enumerate(options):
            group = {action: tokens for action, tokens in actions.items() if tokens[position] == token}
            for action in group:
                self.paths[action].append((index, option))
            branch.leaves.append(len(group))
            branch.leads_to.append(self._grow(group, position + 1))
        return ~index

    def logits(
        self, model: PreTrainedModel, hidden: Float[Tensor, "choice width"], branches: Int[Tensor, " choice"]
    ) -> Float[Tensor, "choice option"]:
        """Project onto the options alone, never onto the whole vocabulary."""
        head, tokens = model.get_output_embeddings(), self.tokens.flatten()
        bias = None if head.bias is None else head.bias[tokens].float()
        with torch.autocast(hidden.device.type, enabled=False):
            logits = F.linear(hidden.float(), head.weight[tokens].to(hidden.device, torch.float), bias)
        return self.options(logits, branches)

    def options(
        self, logits: Float[Tensor, "choice branch*option"], branches: Int[Tensor, " choice"]
    ) -> Float[Tensor, "choice option"]:
        """From the logits of every branch's options, those of each row's own branch."""
        if len(self.branches) == 1:
            return logits
        logits = logits.view(len(logits), *self.tokens.shape)[torch.arange(len(logits)), branches]
        return logits.masked_fill(~self.used.to(logits.device)[branches], IMPOSSIBLE)


@torch.no_grad()
def check_linear_head(model: PreTrainedModel) -> None:
    """`ActionTrie.logits` would be wrong for a model that rescales what its output layer gives."""
    ids = torch.arange(4, device=model.device)[None]
    ours = model.get_output_embeddings()(plain_states(model, ids))
    if not torch.allclose(
        ours.float(), model(ids, attention_mask=torch.ones_like(ids)).logits.float(), atol=1e-4
    ):
        raise InputError(
            f"{model.config.model_type} models scale or cap their logits, so they cannot be trained or "
            "constrained here."
        )


def sample(
    logits: Float[Tensor, "row option"], draws: Sequence[float], temperature: float
) -> Int[Tensor, " row"]:
    """Sample by inverting the CDF, so that each row depends on its own uniform draw alone."""
    if not torch.isfinite(logits.amax(-1)).all():
        raise InputError("the model's logits are not finite; its weights or its precision are at fault.")
    if temperature == 0:
        return logits.argmax(-1).cpu()
    # Only the choices leave the device. Not every device has float64, and a vocabulary is slow in it.
    precision = torch.float64 if logits.device.type == "cpu" and logits.shape[-1] < 10_000 else torch.float32
    logits = logits.to(precision)
    with torch.autocast(logits.device.type, enabled=False):
        cumulative = (logits if temperature == 1 else logits / temperature).softmax(-1).cumsum(-1)
    shares = torch.from_numpy(np.array(draws)).to(precision).clamp(max=1 - torch.finfo(precision).eps)
    points = shares.to(logits.device)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points, right=True)[:, 0].cpu()
