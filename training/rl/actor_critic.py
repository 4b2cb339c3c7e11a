"""The model and its critic as one module, which scores the actions of a batch."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from agents.inference.decoder import plain_states
from agents.inference.layers import frozen_blocks, last_mlp_only_at, starting_at
from agents.policies.constrained import ConstrainedPolicy
from agents.small import fast_path
from training.rl.batch import Batch

PASS_TOKENS = 80
"""What one more forward pass costs a pretrained model on a CPU, in tokens: it reads every weight again."""


class Scores(NamedTuple):
    log_probs: Float[Tensor, "row step"]
    """Of the action that was taken."""
    entropies: Float[Tensor, "row step"]
    mean_log_probs: Float[Tensor, "row step"]
    """Over all actions."""
    values: Float[Tensor, "row step"]


class ActorCritic(nn.Module):
    """The critic is a linear head on the policy's final hidden state, and starts at zero."""

    def __init__(self, policy: ConstrainedPolicy) -> None:
        super().__init__()
        self.policy, self.model = policy, policy.model
        # It lives on the model, where `Trainer` looks for the weights to optimize.
        self.model.value_head = nn.Linear(
            self.model.get_output_embeddings().in_features, 1, device=self.model.device
        )
        nn.init.zeros_(self.model.value_head.weight)
        nn.init.zeros_(self.model.value_head.bias)

    def forward(self, batch: Batch, reference: Any = None) -> Scores:
        """Score the batch again, under the policy's model or a `reference`."""
        model, active = reference or self.model, batch.choice_mask
        if fast_path.applies_to(model):
            states = fast_path.hidden_states(model, batch.input_ids, batch.positions, active)
        else:
            states = self._states(model, batch)[active.nonzero()[:, 0], batch.positions[active]]
        return self.scores(batch, self.policy.trie.logits(model, states, batch.branches[active]), states)

    def scores(
        self, batch: Batch, logits: Float[Tensor, "choice option"], states: Float[Tensor, "choice width"]
    ) -> Scores:
        """Sum over each action's choices. The critic reads the state at the first of them.

        Only the branches that were sampled are known. Weighting each option by the actions under it
        gives both bonuses their maximum where all actions, not all options, are equally likely.
        """
        with torch.autocast(states.device.type, enabled=False):
            values = self.model.value_head(states.float())[:, 0]
        active = batch.choice_mask
        branches = batch.branches[active]
        leaves = self.policy.trie.leaves.to(logits.device)[branches]
        log_probs = (logits / self.policy.temperature).log_softmax(-1)
        per_choice = torch.stack(
            [
                log_probs.gather(1, batch.options[active][:, None])[:, 0],
                -(log_probs.exp() * (log_probs - leaves.clamp(min=1).log())).sum(-1)
                - leaves.sum(-1).log() * (branches > 0),
                (log_probs * leaves).sum(-1) / len(self.policy.trie.paths),
                values * (branches == 0),
            ]
        )
        rows, steps = batch.step_mask.shape
        cells = active.nonzero()[:, 0] * steps + batch.steps[active]
        totals = per_choice.new_zeros(len(per_choice), rows * steps).index_add(1, cells, per_choice)
        return Scores(*totals.view(-1, rows, steps))

    def _states(self, model: Any, batch: Batch) -> Float[Tensor, "row token width"]:
        lengths = batch.token_mask.sum(1).tolist()
        groups = [list(range(len(lengths)))] if self.policy.kind.tiny else length_groups(lengths)
        parts = []
        for rows in groups:
            width = max(lengths[row] for row in rows)
            with ExitStack() as shortcuts:
                # Activation checkpointing would run the blocks again after the shortcuts had ended.
                if (
                    batch.frozen_states is not None
                    and model is self.model
                    and not model.is_activation_checkpointing
                ):
                    chosen = batch.choice_mask[rows]
                    where = (chosen.nonzero()[:, 0], batch.positions[rows][chosen])
                    shortcuts.enter_context(last_mlp_only_at(model, partial(tuple, where)))
                    shortcuts.enter_context(
                        starting_at(model, frozen_blocks(model), batch.frozen_states[rows, :width])
                    )
                states = plain_states(model, batch.input_ids[rows, :width])
            parts.append(nn.functional.pad(states, (0, 0, 0, max(lengths) - states.shape[1])))
        return torch.cat(parts)[torch.tensor(list(chain.from_iterable(groups))).argsort()]


def length_groups(lengths: Sequence[int]) -> list[list[int]]:
    """Split the rows into forward passes, with the least padding for the number of passes' cost."""
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    best: list[tuple[int, list[list[int]]]] = [(0, [])]  # For each count of rows: the cost, and the groups.
    for end in range(1, len(order) + 1):
        cost, start = min(
            (best[start][0] + PASS_TOKENS + (end - start) * lengths[order[start]], start)
            for start in range(end)
        )
        best.append((cost, [*best[start][1], order[start:end]]))
    return best[-1][1]
