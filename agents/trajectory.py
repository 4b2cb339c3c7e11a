"""What a policy hands the trainer: trajectories, and the same as padded tensors."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from tree_tasks.game.transcript import Playable


class Choice(NamedTuple):
    """One sampled token. An action takes one at each branch of its trie; in a chat, every token is one."""

    step: int
    position: int
    """Of the last token that was read."""
    branch: int
    option: int


@dataclass
class Trajectory:
    """An episode as the model played it. Everything here comes from the sampling itself."""

    episode: Playable
    ids: list[int]
    """Up to the last choice."""
    choices: Sequence[Choice]
    logits: Float[Tensor, "choice option"]
    states: Float[Tensor, "choice width"]
    """Final hidden states, which the critic reads."""


@dataclass
class Batch:
    """A row for each trajectory. Only steps carry advantages and loss, so tool results never do."""

    input_ids: Int[Tensor, "row token"]
    token_mask: Bool[Tensor, "row token"]
    steps: Int[Tensor, "row choice"]
    positions: Int[Tensor, "row choice"]
    branches: Int[Tensor, "row choice"]
    options: Int[Tensor, "row choice"]
    choice_mask: Bool[Tensor, "row choice"]
    step_mask: Bool[Tensor, "row step"]

    @classmethod
    def of(cls, trajectories: Sequence[Trajectory], device: torch.device) -> "Batch":
        def mask(lengths: list[int]) -> Tensor:
            return torch.from_numpy(np.arange(max(lengths)) < np.array(lengths)[:, None]).to(device)

        def padded(flat: np.ndarray, mask: Tensor) -> Tensor:
            return torch.zeros_like(mask, dtype=torch.long).masked_scatter(
                mask, torch.from_numpy(flat).to(device)
            )

        token_mask = mask([len(each.ids) for each in trajectories])
        choice_mask = mask([len(each.choices) for each in trajectories])
        step_mask = mask([each.choices[-1].step + 1 for each in trajectories])
        ids = np.fromiter(chain.from_iterable(each.ids for each in trajectories), np.int64)
        choices = chain.from_iterable(each.choices for each in trajectories)
        columns = np.fromiter(chain.from_iterable(choices), np.int64).reshape(-1, len(Choice._fields)).T
        steps, positions, branches, options = (padded(column, choice_mask) for column in columns)
        return cls(
            padded(ids, token_mask), token_mask, steps, positions, branches, options, choice_mask, step_mask
        )

    def id_rows(self) -> list[tuple[int, ...]]:
        lengths = self.token_mask.sum(1).tolist()
        return [tuple(ids[:length]) for ids, length in zip(self.input_ids.tolist(), lengths, strict=True)]

    def trimmed(self, rows: slice = slice(None)) -> Self:
        """These rows, without the columns that only other rows need."""
        tokens, choices, steps = (
            int(mask[rows].sum(1).max()) for mask in (self.token_mask, self.choice_mask, self.step_mask)
        )
        widths = dict.fromkeys(("input_ids", "token_mask"), tokens)
        widths |= dict.fromkeys(("steps", "positions", "branches", "options", "choice_mask"), choices)
        tensors = {name: tensor for name, tensor in vars(self).items() if tensor is not None}
        return type(self)(
            **{name: tensor[rows, : widths.get(name, steps)] for name, tensor in tensors.items()}
        )
