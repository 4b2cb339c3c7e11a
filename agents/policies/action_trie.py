"""A distribution over the k + 1 actions when an action's call may span several tokens.

The calls form a trie. At each branch of it, where spellings part, the model chooses among the tokens that
lead to an action. Other tokens are forced. Illegal moves stay available. With one token an action there
is one branch, and this is a softmax over the action tokens.
"""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
from transformers import PreTrainedModel

from agents.decoding.decoder import plain_states
from agents.rendering.base import Calls, Tokens
from tree_tasks import InputError

IMPOSSIBLE = -1e9
"""The logit of an unused option slot. It is finite, so that 0 * log 0 stays 0."""


@lru_cache(64)
def next_tokens(calls: Calls) -> dict[Tokens, Counter[int]]:
    """Return, for each beginning of a call, the tokens that can follow and how many calls have each."""
    following: dict[Tokens, Counter[int]] = {}
    for call in calls:
        for length, token in enumerate(call):
            following.setdefault(call[:length], Counter())[token] += 1
    return following


class Branch(NamedTuple):
    """A place where calls part: the tokens that come before it, and those to choose among."""

    stem: list[int]
    options: list[int]


class ActionTrie:
    """The branches of one turn's calls. A choice is the index of a branch and that of an option."""

    def __init__(self, calls: Sequence[Tokens]) -> None:
        """Find where the calls part. Raise `InputError` if one equals another or is a prefix of it."""
        following = next_tokens(tuple(calls))
        if len(set(calls) - following.keys()) < len(calls):
            raise InputError("this tokenizer cannot tell the actions apart; use another model.")
        self.branches = [
            Branch(list(stem), list(options)) for stem, options in following.items() if len(options) > 1
        ]
        self.stem = max((branch.stem for branch in self.branches), key=len)
        """The longest stem, which is the most that is read before a choice."""
        indices = {tuple(branch.stem): index for index, branch in enumerate(self.branches)}
        self.paths = [
            [
                (index, self.branches[index].options.index(token))
                for length, token in enumerate(call)
                if (index := indices.get(call[:length])) is not None
            ]
            for call in calls
        ]
        """For each action, the choices that lead to it."""
        self.action_after = {path[-1]: action for action, path in enumerate(self.paths)}
        """The action that a choice settles on, if it does."""
        self.branch_after = {choice: later[0] for path in self.paths for choice, later in pairwise(path)}
        """The branch that any other choice leads to."""


class BranchTable:
    """The branches that a policy has met, as padded tensors. A trajectory refers to them by number."""

    def __init__(self) -> None:
        """Start an empty table. `trie_of` caches the trie and branch numbers of each set of calls."""
        self.tokens: Int[Tensor, "branch option"] = torch.zeros(0, 0, dtype=torch.long)
        self.leaves: Float[Tensor, "branch option"] = torch.zeros(0, 0)
        """How many actions each option leads to. It is zero in the padding."""
        self._numbers: dict[tuple[tuple[int, int], ...], int] = {}
        self.trie_of = lru_cache(1 << 12)(self._numbered_trie)

    def _numbered_trie(self, calls: Calls) -> tuple[ActionTrie, list[int]]:
        """Return the trie of these calls, and the number that each of its branches has in this table."""
        trie = ActionTrie(calls)
        return trie, [self.number_of(next_tokens(calls)[tuple(branch.stem)]) for branch in trie.branches]

    def number_of(self, options: Counter[int]) -> int:
        """Return the number of the branch with these tokens and counts of actions, adding it if it is new."""
        if len(options) == 1:  # A token with no rival is no choice among actions, and adds no entropy.
            options = Counter(options.keys())
        key = tuple(options.items())
        if key not in self._numbers:
            self._numbers[key] = len(self.tokens)
            self.tokens = _with_row(self.tokens, list(options))
            self.leaves = _with_row(self.leaves, list(options.values()))
        return self._numbers[key]

    def logits(
        self, model: PreTrainedModel, hidden: Float[Tensor, "choice width"], branches: Int[Tensor, " choice"]
    ) -> Float[Tensor, "choice option"]:
        """Return the logits of each choice's options, without projecting onto the whole vocabulary."""
        head = model.get_output_embeddings()

        def project(tokens: Tensor) -> Tensor:
            """Return the logits of these tokens for each hidden state, in float32."""
            bias = None if head.bias is None else head.bias[tokens].float()
            with torch.autocast(hidden.device.type, enabled=False):
                return F.linear(hidden.float(), head.weight[tokens].to(hidden.device, torch.float), bias)

        if len(self.tokens) == 1:
            return project(self.tokens[0])
        tokens, columns = self.tokens[branches.cpu()].unique(return_inverse=True)
        return self._gather(project(tokens), columns, branches)

    def options(
        self, logits: Float[Tensor, "choice vocabulary"], branches: Int[Tensor, " choice"]
    ) -> Float[Tensor, "choice option"]:
        """Return the logits of each choice's options, out of those of the whole vocabulary."""
        return self._gather(logits, self.tokens[branches.cpu()], branches)

    def _gather(self, logits: Tensor, columns: Tensor, branches: Tensor) -> Tensor:
        """Take those columns from each row of the logits, with `IMPOSSIBLE` where its branch has padding."""
        is_padding = self.leaves[branches.cpu()] == 0
        return logits.gather(1, columns.to(logits.device)).masked_fill(
            is_padding.to(logits.device), IMPOSSIBLE
        )


def _with_row(table: Tensor, row: list[int]) -> Tensor:
    """Return the table with one more row, padding with zeros whichever of the two is narrower."""
    table = F.pad(table, (0, max(len(row) - table.shape[1], 0), 0, 1))
    table[-1, : len(row)] = torch.tensor(row)
    return table


@torch.no_grad()
def check_linear_head(model: PreTrainedModel) -> None:
    """Refuse a model that rescales what its output layer gives, since `BranchTable.logits` would be wrong."""
    ids = torch.arange(4, device=model.device)[None]
    ours = model.get_output_embeddings()(plain_states(model, ids))
    stock = model(ids, attention_mask=torch.ones_like(ids)).logits
    if not torch.allclose(ours.float(), stock.float(), atol=1e-4):
        raise InputError(
            f"{model.config.model_type} models scale or cap their logits, so they cannot be trained or "
            "constrained here."
        )


def sample(
    logits: Float[Tensor, "row option"], draws: Sequence[float], temperature: float
) -> Int[Tensor, " row"]:
    """Return an option for each row, on the CPU, by inverting the softmax's CDF at that row's uniform draw.

    At temperature 0 it is the likeliest option. A row whose greatest logit is not finite raises `InputError`.
    """
    if not torch.isfinite(logits.amax(-1)).all():
        raise InputError("the model's logits are not finite; its weights or its precision are at fault.")
    if temperature == 0:
        return logits.argmax(-1).cpu()
    # Only the choices leave the device. Not every device has float64, and a vocabulary is slow in it.
    precision = torch.float64 if logits.device.type == "cpu" and logits.shape[-1] < 10_000 else torch.float32
    with torch.autocast(logits.device.type, enabled=False):
        cumulative = (logits.to(precision) / temperature).softmax(-1).cumsum(-1)
    shares = torch.tensor(draws, dtype=precision).clamp(max=1 - torch.finfo(precision).eps)
    points = shares.to(logits.device)[:, None] * cumulative[:, -1:]
    return torch.searchsorted(cumulative, points, right=True)[:, 0].cpu()
