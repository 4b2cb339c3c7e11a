"""Trajectories as padded tensors. Only steps carry advantages and loss, so tool results never do."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from agents.trajectory import Trajectory
from training.rl.shared_context import SharedContext
from tree_tasks.rules import Episode

_COLUMNS = dict.fromkeys(("input_ids", "token_mask", "frozen_states"), "token") | dict.fromkeys(
    ("steps", "positions", "branches", "options", "choice_mask"), "choice"
)


@dataclass
class Batch:
    """A row for each trajectory. A step is an action, and a choice is a token sampled for one."""

    input_ids: Int[Tensor, "row token"]
    token_mask: Bool[Tensor, "row token"]
    steps: Int[Tensor, "row choice"]
    positions: Int[Tensor, "row choice"]
    branches: Int[Tensor, "row choice"]
    options: Int[Tensor, "row choice"]
    choice_mask: Bool[Tensor, "row choice"]
    step_mask: Bool[Tensor, "row step"]
    frozen_states: Float[Tensor, "row token width"] | None = None

    @classmethod
    def of(cls, trajectories: Sequence[Trajectory], device: torch.device) -> "Batch":
        def mask(lengths: list[int]) -> Tensor:
            return torch.from_numpy(np.arange(max(lengths)) < np.array(lengths)[:, None]).to(device)

        def padded(flat: Tensor, mask: Tensor) -> Tensor:
            return torch.zeros_like(mask, dtype=torch.long).masked_scatter(mask, flat.to(device))

        ids = torch.from_numpy(np.fromiter(chain.from_iterable(each.ids for each in trajectories), np.int64))
        token_mask = mask([len(each.ids) for each in trajectories])
        choice_mask = mask([each.choices.shape[0] for each in trajectories])
        choices = torch.cat([each.choices for each in trajectories])
        steps, positions, branches, options = (padded(column, choice_mask) for column in choices.T)
        step_mask = mask((steps.amax(1) + 1).tolist())
        frozen = [each.frozen_states for each in trajectories if each.frozen_states is not None]
        return cls(
            padded(ids, token_mask),
            token_mask,
            steps,
            positions,
            branches,
            options,
            choice_mask,
            step_mask,
            pad_sequence(frozen, batch_first=True) if frozen else None,
        )

    def trimmed(self, rows: slice = slice(None)) -> Self:
        """These rows, without the columns that only other rows need."""
        widths = {
            name: int(getattr(self, f"{name}_mask")[rows].sum(1).max())
            for name in ("token", "choice", "step")
        }
        tensors = {name: tensor for name, tensor in vars(self).items() if tensor is not None}
        return type(self)(
            **{name: tensor[rows, : widths[_COLUMNS.get(name, "step")]] for name, tensor in tensors.items()}
        )


@dataclass(kw_only=True)
class Rollout(Batch):
    """A batch with what PPO holds fixed while it learns from it."""

    log_probs: Float[Tensor, "row step"]
    advantages: Float[Tensor, "row step"]
    returns: Float[Tensor, "row step"]
    ref_log_probs: Float[Tensor, "row step"] | None = None


@dataclass
class Games:
    """Where each game's steps lie in a batch. A row is one game, unless several share its context."""

    finished: list[Episode]
    is_finished: Bool[Tensor, " game"]
    active: Bool[Tensor, "game step"]
    rows: Int[Tensor, " active_step"]
    steps: Int[Tensor, " active_step"]

    @classmethod
    def of(cls, trajectories: Sequence[Trajectory], device: torch.device) -> "Games":
        found: list[tuple[int, Episode, Sequence[int]]] = []
        for row, played in enumerate(trajectory.episode for trajectory in trajectories):
            shared = played.games if isinstance(played, SharedContext) else {played: range(len(played.steps))}
            found += [(row, game, steps) for game, steps in shared.items()]
        rows, games, steps = zip(*found, strict=True)
        lengths = np.array(list(map(len, steps)))
        arrays = (
            np.array([game.outcome is not None for game in games]),
            np.arange(lengths.max()) < lengths[:, None],
            np.repeat(rows, lengths),
            np.fromiter(chain.from_iterable(steps), np.int64),
        )
        return cls(
            [game for game in games if game.outcome], *(torch.from_numpy(each).to(device) for each in arrays)
        )

    def gather(self, by_row: Float[Tensor, "row step"]) -> Float[Tensor, "game step"]:
        return by_row.new_zeros(self.active.shape).masked_scatter(self.active, by_row[self.rows, self.steps])

    def scatter(self, by_game: Float[Tensor, "game step"], like: Tensor) -> Float[Tensor, "row step"]:
        return torch.zeros_like(like).index_put((self.rows, self.steps), by_game[self.active])
