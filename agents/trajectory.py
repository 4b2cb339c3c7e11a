"""What a policy hands to the trainer: trajectories, and a batch of them as padded tensors."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tree_tasks.game.episode import Playable


class Choice(NamedTuple):
    """One sampled token. An action takes one at each branch of its trie; in a chat, every token is one."""

    step: int
    """The number of the action that it is part of."""
    position: int
    """The position of the last token that was read before it."""
    branch: int
    """The number of its branch in the policy's `BranchTable`."""
    option: int
    """What was chosen: the index of one of the branch's options or, in a chat, a token id."""
    start: int = 0
    """The position of the first token that was read before it."""


@dataclass
class Trajectory:
    """An episode as a model played it. Everything here comes from the sampling itself."""

    episode: Playable
    ids: list[int]
    """The tokens that the model read, up to its last choice.

    Under a limited memory, they are several *contexts* end to end. A new one begins when a turn is dropped.
    """
    choices: Sequence[Choice]
    logits: Float[Tensor, "choice option"]
    states: Float[Tensor, "choice width"]
    """The final hidden states behind the choices, which the critic reads."""
    frozen_states: Float[Tensor, "token width"] | None = None
    """What the frozen lower blocks gave for `ids`, so that the loss need not run them again."""


@dataclass
class Batch:
    """Trajectories as tensors, a row for each, padded on the right.

    Only steps carry advantages and loss, so the tokens of tool results never do.
    """

    input_ids: Int[Tensor, "row token"]
    token_mask: Bool[Tensor, "row token"]
    steps: Int[Tensor, "row choice"]
    positions: Int[Tensor, "row choice"]
    branches: Int[Tensor, "row choice"]
    options: Int[Tensor, "row choice"]
    starts: Int[Tensor, "row choice"]
    choice_mask: Bool[Tensor, "row choice"]
    step_mask: Bool[Tensor, "row step"]
    frozen_states: Float[Tensor, "row token width"] | None = None

    @classmethod
    def of(cls, trajectories: Sequence[Trajectory], device: torch.device) -> "Batch":
        """Pad the trajectories into a batch on that device."""

        def mask_of(lengths: Iterable[int]) -> Tensor:
            """Return a mask whose rows begin with that many true entries."""
            ends = torch.tensor(list(lengths), device=device)
            return torch.arange(int(ends.max()), device=device) < ends[:, None]

        def padded(flat: np.ndarray, mask: Tensor) -> Tensor:
            """Return the values laid out where the mask is true, with zeros elsewhere."""
            return mask.long().masked_scatter(mask, torch.from_numpy(flat).to(device))

        ids = [trajectory.ids for trajectory in trajectories]
        choices = [trajectory.choices for trajectory in trajectories]
        frozen = [row.frozen_states for row in trajectories if row.frozen_states is not None]
        token_mask = mask_of(map(len, ids))
        choice_mask = mask_of(map(len, choices))
        flat_choices = np.fromiter(chain(*chain(*choices)), np.int64).reshape(-1, len(Choice._fields))
        steps, positions, branches, options, starts = (padded(part, choice_mask) for part in flat_choices.T)
        return cls(
            padded(np.fromiter(chain(*ids), np.int64), token_mask),
            token_mask,
            steps,
            positions,
            branches,
            options,
            starts,
            choice_mask,
            mask_of(row[-1].step + 1 for row in choices),
            pad_sequence(frozen, batch_first=True) if frozen else None,
        )

    def trimmed(self) -> Self:
        """Return the batch without the columns that hold only padding."""
        tokens, choices, steps = (
            int(mask.sum(1).max()) for mask in (self.token_mask, self.choice_mask, self.step_mask)
        )
        widths = dict.fromkeys(("input_ids", "token_mask", "frozen_states"), tokens)
        widths |= dict.fromkeys(
            ("steps", "positions", "branches", "options", "starts", "choice_mask"), choices
        )
        return type(self)(
            **{
                name: tensor[:, : widths.get(name, steps)]
                for name, tensor in vars(self).items()
                if tensor is not None
            }
        )

    def contexts(self) -> "Contexts":
        """Return the tokens with a row for each context, so that a plain forward pass can read them.

        The choices keep their order.
        """
        if not self.starts.any():
            return Contexts(self.input_ids, self.positions, self.choice_mask, self.frozen_states)
        active, width = self.choice_mask, self.input_ids.shape[1]
        flat_starts = active.nonzero()[:, 0] * width + self.starts[active]
        starts, counts = flat_starts.unique_consecutive(return_counts=True)
        choice_mask = torch.arange(int(counts.max()), device=counts.device) < counts[:, None]
        positions = choice_mask.long().masked_scatter(choice_mask, (self.positions - self.starts)[active])
        columns = torch.arange(int(positions.max()) + 1, device=counts.device)
        is_token = columns <= positions.amax(1, keepdim=True)
        ids = self.input_ids.take((starts[:, None] + columns) * is_token) * is_token
        return Contexts(ids, positions, choice_mask)


class Contexts(NamedTuple):
    """What a model reads for a batch: rows that are padded on the right, and where in each it chooses."""

    input_ids: Int[Tensor, "row token"]
    positions: Int[Tensor, "row choice"]
    choice_mask: Bool[Tensor, "row choice"]
    frozen_states: Float[Tensor, "row token width"] | None = None
