"""The policy that scores whole calls by how likely the model finds each."""

from collections.abc import Mapping
from itertools import chain

import torch
from jaxtyping import Float

from agents.decoding.decoder import Decoder, Sequences
from agents.policies.action_trie import IMPOSSIBLE
from agents.policies.base import Player, Policy
from agents.rendering.base import Calls, Tokens
from tree_tasks import Move


class LikelihoodPolicy(Policy):
    """Samples a call in proportion to its probability under the model. It cannot be trained."""

    mode = "likelihood"

    def choose(self, player: Player) -> dict[int, Move]:
        """Return a move for each of the player's prompts, drawn by the likelihoods of its calls."""
        scores = action_log_likelihoods(player.decoder, player.prompts, player.calls)
        actions = player.sample(player.prompts, scores)
        return {row: player.make_call(row, action) for row, action in actions.items()}


def action_log_likelihoods(
    decoder: Decoder, prompts: Sequences, calls: Mapping[int, Calls]
) -> Float[torch.Tensor, "row action"]:
    """Return the log-probability of each of a row's calls after its prompt, padded with `IMPOSSIBLE`.

    It is the sum over the call's tokens. Each action takes a forward pass, unless an earlier one has read all
    of its call but the last token.
    """
    log_probs: dict[tuple[int, Tokens], torch.Tensor] = {}  # Of the token after a row's beginning of a call.
    width = max(len(calls[row]) for row in prompts)
    for action in range(width):
        sequences = {}
        missing = []
        for row, prompt in prompts.items():
            call = calls[row][: action + 1][-1]  # A row with fewer calls repeats its last.
            sequences[row] = [*prompt, *call[:-1]]
            beginnings = [(row, call[:length]) for length in range(len(call))]
            missing.append([beginning for beginning in beginnings if beginning not in log_probs])
        if any(missing):
            logits = decoder.logits(sequences, list(map(len, missing)))
            log_probs.update(zip(chain(*missing), logits.log_softmax(-1), strict=True))

    totals = torch.full((len(prompts), width), IMPOSSIBLE, device=logits.device)
    for slot, row in enumerate(prompts):
        for action, call in enumerate(calls[row]):
            totals[slot, action] = sum(log_probs[row, call[:at]][token] for at, token in enumerate(call))
    return totals.cpu()
