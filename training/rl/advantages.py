"""A rollout as tensors, and the advantages of its actions."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from agents.trajectory import Batch, Trajectory
from tree_tasks import Episode


def generalized_advantages(
    rewards: Float[Tensor, "episode step"],
    values: Float[Tensor, "episode step"],
    active: Bool[Tensor, "episode step"],
    *,
    discount: float,
    trace_decay: float,
) -> Float[Tensor, "episode step"]:
    """Return GAE's advantages. A step is an action, so the length of a tool result changes no credit."""
    values = values * active
    following = torch.cat([values[:, 1:], torch.zeros_like(values[:, :1])], dim=1)
    advantages = (rewards + discount * following - values) * active
    for step in reversed(range(values.shape[1] - 1)):
        advantages[:, step] += discount * trace_decay * advantages[:, step + 1]
    return advantages


def moments(values: Float[Tensor, " step"]) -> tuple[float, float, float]:
    """Return the count, the sum and the sum of squares, which add up across processes."""
    values = values.cpu().double()
    return len(values), float(values.sum()), float(values.square().sum())


def variance(count: float, total: float, squares: float) -> float:
    """Return the sample variance of values that have these `moments`."""
    return max(squares - total * (total / max(count, 1)), 0.0) / max(count - 1, 1)


def whitened(
    advantages: Float[Tensor, "episode step"], totals: Sequence[float], *, std_floor: float
) -> Float[Tensor, "episode step"]:
    """Centre and scale the advantages by `totals`, which are their `moments` over all processes.

    The floor keeps noise from being blown up once nearly every episode wins.
    """
    count, total, _ = totals
    std: float = (variance(*totals) + 1e-8) ** 0.5
    return (advantages - total / max(count, 1)) / max(std, std_floor)


@dataclass(kw_only=True)
class Rollout(Batch):
    """A batch with what PPO holds fixed while it learns from it."""

    log_probs: Float[Tensor, "row step"]
    advantages: Float[Tensor, "row step"]
    returns: Float[Tensor, "row step"]
    trained: Bool[Tensor, "row step"]
    """What the surrogate and the entropy bonus cover: all actions, but for `top_entropy_quantile`."""


@dataclass
class GameLayout:
    """Where each game's steps lie in a batch. A row is one game, unless several share its context."""

    finished: list[Episode]
    is_finished: Bool[Tensor, " game"]
    active: Bool[Tensor, "game step"]
    rows: Int[Tensor, " active_step"]
    steps: Int[Tensor, " active_step"]

    @classmethod
    def of(cls, trajectories: Sequence[Trajectory], device: torch.device) -> "GameLayout":
        """Find every game that moved in these trajectories, and the row and steps at which it did."""
        places = [
            (row, game, steps)
            for row, trajectory in enumerate(trajectories)
            for game, steps in trajectory.episode.steps_by_episode.items()
        ]
        rows, games, steps = zip(*places, strict=True)
        lengths = np.array(list(map(len, steps)))
        arrays = (
            np.array([game.outcome is not None for game in games]),
            np.arange(lengths.max()) < lengths[:, None],
            np.repeat(rows, lengths),
            np.fromiter(chain.from_iterable(steps), np.int64),
        )
        finished = [game for game in games if game.outcome]
        return cls(finished, *(torch.from_numpy(array).to(device) for array in arrays))

    def gather(self, by_row: Float[Tensor, "row step"]) -> Float[Tensor, "game step"]:
        """Rearrange values from a row for each context to a row for each game."""
        return by_row.new_zeros(self.active.shape).masked_scatter(self.active, by_row[self.rows, self.steps])

    def scatter(self, by_game: Float[Tensor, "game step"], like: Tensor) -> Float[Tensor, "row step"]:
        """Undo `gather`, into a tensor of the shape of `like`."""
        return torch.zeros_like(like).index_put((self.rows, self.steps), by_game[self.active])
