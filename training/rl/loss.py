"""The terms of PPO's loss, with an entry for each action. `PPOTrainer.loss` weighs and adds them.

They are those of TRL's `GRPOTrainer` with an action in place of a token, and a test holds them equal.
"""

from typing import NamedTuple

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from training.config import PPOConfig
from training.rl.actor_critic import Scores
from training.rl.advantages import Rollout

PerAction = Float[Tensor, "row step"]


class StepSize(NamedTuple):
    """What a process's share of an optimizer step holds on average. Its micro-batches all divide by this."""

    rows: float
    actions: float
    trained_actions: float


class Surrogate(NamedTuple):
    """The clipped surrogate's loss for each action, and where either bound stopped the gradient."""

    loss: PerAction
    clipped_low: Bool[Tensor, "row step"]
    clipped_high: Bool[Tensor, "row step"]


def clipped_surrogate(log_probs: PerAction, minibatch: Rollout, args: PPOConfig) -> Surrogate:
    """Return PPO's loss, which makes good actions likelier, but only near the policy that played them."""
    advantages, active = minibatch.advantages, minibatch.step_mask
    log_ratio = log_probs - minibatch.log_probs
    mean_log_ratio = (log_ratio * active).sum(1, keepdim=True) / active.sum(1, keepdim=True)
    ratio = (mean_log_ratio if args.importance_sampling_level == "sequence" else log_ratio).exp()
    low, high = 1 - args.epsilon, 1 + (args.epsilon if args.epsilon_high is None else args.epsilon_high)

    unclipped = (ratio if args.delta is None else ratio.clamp(max=args.delta)) * advantages
    clipped = ratio.clamp(low, high) * advantages
    loss = -torch.min(unclipped, clipped)

    if args.off_policy_mask_threshold is not None:
        loss = loss * ((advantages >= 0) | (-mean_log_ratio <= args.off_policy_mask_threshold))
    return Surrogate(
        loss * minibatch.trained, (ratio < low) & (advantages < 0), (ratio > high) & (advantages > 0)
    )


def kl_penalty(log_probs: PerAction, reference: PerAction, minibatch: Rollout, args: PPOConfig) -> PerAction:
    """Return an estimate of the divergence from the reference that is never negative."""
    log_ratio = reference - log_probs
    divergence = log_ratio.expm1() - log_ratio
    return divergence * (log_probs - minibatch.log_probs).exp() if args.use_bias_correction_kl else divergence


def policy_weights(minibatch: Rollout, step: StepSize, args: PPOConfig) -> PerAction:
    """Return each action's weight in the surrogate and the KL penalty.

    Actions weigh the same and sum to 1 over a step. With `reinforce`, each weighs one over the number of
    rows, and with the loss type `grpo`, a row's actions share that weight.
    """
    active = minibatch.step_mask
    if args.reinforce:
        return active / step.rows
    if args.loss_type == "grpo":  # Every row counts the same, however long it is.
        return active / active.sum(1, keepdim=True) / step.rows
    return active / step.actions


@torch.no_grad()
def metrics_of(
    scores: Scores, surrogate: Surrogate, kl: PerAction | None, minibatch: Rollout, args: PPOConfig
) -> dict[str, Tensor]:
    """Return each action's metrics. As in TRL, `clip_ratio` counts only clipping that stops a gradient."""
    log_ratio = scores.log_probs - minibatch.log_probs
    change = log_ratio.expm1()
    most = args.epsilon if args.epsilon_high is None else args.epsilon_high
    return {
        "entropy": scores.entropies,
        "approx_kl": change - log_ratio,
        "clip_fraction": (change < -args.epsilon) | (change > most),
        "clip_ratio/low_mean": surrogate.clipped_low,
        "clip_ratio/high_mean": surrogate.clipped_high,
        "clip_ratio/region_mean": surrogate.clipped_low | surrogate.clipped_high,
    } | ({} if kl is None else {"kl": kl})
