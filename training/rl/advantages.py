"""Credit assignment over actions."""

from collections.abc import Sequence

import torch
from jaxtyping import Bool, Float
from torch import Tensor


def generalized_advantages(
    rewards: Float[Tensor, "episode step"],
    values: Float[Tensor, "episode step"],
    active: Bool[Tensor, "episode step"],
    *,
    discount: float,
    trace_decay: float,
) -> Float[Tensor, "episode step"]:
    """GAE over actions, so the length of a tool result cannot change the credit."""
    values = values * active
    following = torch.cat([values[:, 1:], torch.zeros_like(values[:, :1])], dim=1)
    advantages = (rewards + discount * following - values) * active
    for step in reversed(range(values.shape[1] - 1)):
        advantages[:, step] += discount * trace_decay * advantages[:, step + 1]
    return advantages


def moments(values: Float[Tensor, " step"]) -> tuple[float, float, float]:
    """Count, sum and sum of squares, which add up across processes."""
    values = values.cpu().double()
    return len(values), float(values.sum()), float(values.square().sum())


def variance(count: float, total: float, squares: float) -> float:
    return max(squares - total * (total / max(count, 1)), 0.0) / max(count - 1, 1)


def whitened(
    advantages: Float[Tensor, "episode step"], totals: Sequence[float], *, std_floor: float
) -> Float[Tensor, "episode step"]:
    """Centre and scale. The floor keeps noise from being blown up once nearly every episode wins."""
    scaled: Tensor = (advantages - totals[1] / max(totals[0], 1)) / max(
        (variance(*totals) + 1e-8) ** 0.5, std_floor
    )
    return scaled
