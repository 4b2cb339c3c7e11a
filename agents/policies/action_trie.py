"""A distribution over the k + 1 actions when an action may span several tokens.

At each branch of the trie, where spellings part, the model chooses among the tokens that lead
to an action. Other tokens are forced. Illegal moves stay available. With one token an action
there is one branch, and this is a softmax over the action tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import PreTrainedModel

from agents.decoding.decoder import plain_states
from agents.rendering.base import Calls, Tokens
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


class ActionTrie:
    def __init__(self, actions: Sequence[Sequence[int]]) -> None:
        self.branches: list[Branch] = []
        self.paths: list[list[tuple[int, int]]] = [[] for _ in actions]
        """For each action, its (branch, option) choices."""
        self._grow(dict(enumerate(actions)), 0)
        self.stem = max((branch.stem for branch in self.branches), key=len)
        """The longest that is read before a choice."""

    @cached_property
    def used(self) -> Bool[Tensor, "branch option"]:
        sizes = torch.tensor([len(branch.options) for branch in self.branches])
        return torch.arange(int(sizes.max())) < sizes[:, None]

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


class BranchTable:
    """The branches that a policy has met, as padded tensors. A trajectory refers to them by number."""

    def __init__(self) -> None:
        self.tokens: Int[Tensor, "branch option"] = torch.zeros(0, 0, dtype=torch.long)
        self.leaves: Float[Tensor, "branch option"] = torch.zeros(0, 0)
        self._numbers: dict[tuple[Tokens, Tokens], int] = {}
        self.trie_of = lru_cache(maxsize=1 << 12)(self._numbered_trie)

    def _numbered_trie(self, calls: Calls) -> tuple[ActionTrie, list[int]]:
        """The trie of these calls, and the number of each of its branches."""
        trie = ActionTrie(calls)
        return trie, list(map(self.number_of, trie.branches))

    def number_of(self, branch: Branch) -> int:
        key = (tuple(branch.options), tuple(branch.leaves))
        if key not in self._numbers:
            self._numbers[key] = len(self.tokens)
            self.tokens = _with_row(self.tokens, branch.options)
            self.leaves = _with_row(self.leaves, branch.leaves)
        return self._numbers[key]

    def logits(
        self, model: PreTrainedModel, hidden: Float[Tensor, "choice width"], branches: Int[Tensor, " choice"]
    ) -> Float[Tensor, "choice option"]:
        """Project onto the options alone, never onto the whole vocabulary."""
        head = model.get_output_embeddings()
        branches = branches.cpu()
        is_single = len(self.tokens) == 1
        tokens, places = (
            (self.tokens[0], None) if is_single else self.tokens[branches].unique(return_inverse=True)
        )
        bias = None if head.bias is None else head.bias[tokens].float()
        with torch.autocast(hidden.device.type, enabled=False):
            logits = F.linear(hidden.float(), head.weight[tokens].to(hidden.device, torch.float), bias)
        return (
            logits if places is None else self._masked(logits.gather(1, places.to(logits.device)), branches)
        )

    def options(
        self, logits: Float[Tensor, "choice vocabulary"], branches: Int[Tensor, " choice"]
    ) -> Float[Tensor, "choice option"]:
        """From the whole vocabulary's logits, those of each row's own branch."""
        return self._masked(logits.gather(1, self.tokens[branches.cpu()].to(logits.device)), branches.cpu())

    def _masked(self, logits: Tensor, branches: Tensor) -> Tensor:
        return logits.masked_fill((self.leaves[branches] == 0).to(logits.device), IMPOSSIBLE)


def _with_row(table: Tensor, row: list[int]) -> Tensor:
    width = max(table.shape[1], len(row))
    padded = table.new_tensor([row + [0] * (width - len(row))])
    return torch.cat([F.pad(table, (0, width - table.shape[1])), padded])


@torch.no_grad()
def check_linear_head(model: PreTrainedModel) -> None:
    """`BranchTable.logits` would be wrong for a model that rescales what its output layer gives."""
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
