"""A rollout as tensors, and where each episode's steps lie in it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from agents.policies.trajectory import Batch, Trajectory
from tree_tasks.game.episode import Episode


@dataclass(kw_only=True)
class Rollout(Batch):
    """A batch with what PPO holds fixed while it learns from it."""

    log_probs: Float[Tensor, "row step"]
    advantages: Float[Tensor, "row step"]
    returns: Float[Tensor, "row step"]
    trained: Bool[Tensor, "row step"]
    """What the surrogate and the entropy bonus cover: all actions, but for `top_entropy_quantile`."""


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
        found = [
            (row, game, steps)
            for row, trajectory in enumerate(trajectories)
            for game, steps in trajectory.episode.steps_by_episode.items()
        ]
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
