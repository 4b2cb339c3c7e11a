"""The networks of PPO: the model and its critic as one module, and the reference of the KL penalty."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from agents.policies import TrainablePolicy
from agents.trajectory import Batch


class Scores(NamedTuple):
    """What the actor-critic says of each action in a batch."""

    log_probs: Float[Tensor, "row step"]
    """Of the action that was taken."""
    entropies: Float[Tensor, "row step"]
    mean_log_probs: Float[Tensor, "row step"]
    """Over all actions."""
    values: Float[Tensor, "row step"]
    well_formed: Float[Tensor, "row step"]
    """The log-probability of keeping to some call of the turn, legal or not, along the sampled reply."""


class ActorCritic(nn.Module):
    """A policy with its critic, which is a linear head on the final hidden state and starts as a constant."""

    def __init__(
        self, policy: TrainablePolicy, *, detach_critic: bool = False, initial_value: float = 0.0
    ) -> None:
        """Add a `value_head` to the policy's model in place, which at first always predicts `initial_value`.

        With `detach_critic`, the value loss trains that head alone, and not the model.
        """
        super().__init__()
        self.policy = policy
        self.model = policy.model
        self.detach_critic = detach_critic
        # It lives on the model, where `Trainer` looks for the weights to optimize.
        self.model.value_head = nn.Linear(
            self.model.get_output_embeddings().in_features, 1, device=self.model.device
        )
        nn.init.zeros_(self.model.value_head.weight)
        nn.init.constant_(self.model.value_head.bias, initial_value)

    def forward(self, batch: Batch) -> Scores:
        """Run the model on the batch, and return each action's log-probability, entropy and other scores."""
        states = self.policy.backbone.states(batch.contexts())
        active = batch.choice_mask
        logits = self.policy.logits(states, batch.branches[active], batch.options[active])
        return self.scores(batch, logits, states)

    def scores(
        self, batch: Batch, logits: Float[Tensor, "choice option"], states: Float[Tensor, "choice width"]
    ) -> Scores:
        """Turn the logits and states of each choice into scores of each action, which may take several.

        The critic reads the state at an action's first choice. Only the branches that were sampled are
        known. Weighting each option by the actions under it gives both bonuses their maximum where all
        actions, not all options, are equally likely.
        """
        with torch.autocast(states.device.type, enabled=False):
            values = self.model.value_head((states.detach() if self.detach_critic else states).float())[:, 0]
        active = batch.choice_mask
        rows, steps = batch.step_mask.shape
        action_index = active.nonzero()[:, 0] * steps + batch.steps[active]  # In the flattened batch.
        branches = batch.branches[active]
        taken, log_probs = self.policy.log_probs(logits, batch.options[active])

        # A leaf of the trie is an action. A free reply can leave the trie, and then gets no bonus.
        leaves = self.policy.table.leaves[:, : log_probs.shape[1]].to(logits.device)[branches]
        on_trie = branches >= 0
        branch_size = leaves.sum(-1)
        trie_sizes = branch_size.new_ones(rows * steps)
        trie_size = trie_sizes.scatter_reduce(0, action_index, branch_size * on_trie, "amax")[action_index]
        entropies = -(log_probs.exp() * (log_probs - leaves.clamp(min=1).log())).sum(-1)
        # An earlier branch has already counted the actions under this one as equally likely.
        counted = branch_size.log() * (branch_size < trie_size)
        mean_log_probs = (log_probs * leaves).sum(-1) / trie_size

        is_first = action_index.diff(prepend=action_index[:1] - 1) > 0
        well_formed = self.policy.well_formed(logits)
        per_choice = torch.stack(
            [
                taken,
                (entropies - counted) * on_trie,
                mean_log_probs * on_trie,
                values * is_first,
                well_formed * on_trie,
            ]
        )
        totals = per_choice.new_zeros(len(per_choice), rows * steps).index_add(1, action_index, per_choice)
        return Scores(*totals.view(-1, rows, steps))


class StartingWeights:
    """A copy of the trainable weights as training found them, which is the reference of the KL penalty.

    Turning an adapter off would not do, since PiSSA moves weights into it.
    """

    def __init__(self, model: nn.Module) -> None:
        """Copy the present values of the model's weights that require a gradient."""
        self._other_values = {
            weight: weight.detach().clone() for weight in model.parameters() if weight.requires_grad
        }

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Put the starting weights in the model. Enter it outside autocast, which keeps its own copies."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        """Exchange the model's weights with the values that are kept here."""
        for weight, other in self._other_values.items():
            weight.data, self._other_values[weight] = other, weight.data
