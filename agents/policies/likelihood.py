"""The policy that scores whole calls by how likely the model finds each."""

from collections.abc import Mapping

import torch
from jaxtyping import Float
from torch.nn.utils.rnn import pad_sequence

from agents.decoding.decoder import Decoder, Sequences
from agents.policies.action_trie import IMPOSSIBLE
from agents.policies.base import Player, Policy
from agents.rendering.base import Calls, Tokens
from tree_tasks.game.moves import Move


class LikelihoodPolicy(Policy):
    """Samples a call in proportion to its probability under the model. It cannot be trained."""

    mode = "likelihood"

    def choose(self, player: Player) -> dict[int, Move]:
        scores = action_log_likelihoods(player.decoder, player.prompts, player.calls)
        actions = player.sample(player.prompts, scores)
        return {row: player.make_call(row, action) for row, action in actions.items()}


def action_log_likelihoods(
    decoder: Decoder, prompts: Sequences, calls: Mapping[int, Calls]
) -> Float[torch.Tensor, "row action"]:
    """Return the log-probability of each of a row's calls after its prompt.

    Each action takes a forward pass, unless an earlier one has read all of its call but the last token.
    """
    slots: dict[tuple[int, Tokens], int] = {}  # Where the logits after each beginning of a row's call lie.
    passes = []
    for action in range(max(len(calls[row]) for row in prompts)):
        sequences = {}
        counts = []
        for row, prompt in prompts.items():
            call = calls[row][: action + 1][-1]  # A row with fewer calls repeats its last.
            known = len(slots)
            for length in range(len(call)):
                slots.setdefault((row, call[:length]), len(slots))
            sequences[row] = [*prompt, *call[:-1]]
            counts.append(len(slots) - known)
        if any(counts):
            passes.append(decoder.logits(sequences, counts).log_softmax(-1))
    log_probs = torch.cat(passes)

    def total(row: int, call: Tokens) -> torch.Tensor:
        """Return the log-probability of one call."""
        return log_probs[[slots[row, call[:length]] for length in range(len(call))], list(call)].sum()

    totals = [torch.stack([total(row, call) for call in calls[row]]) for row in prompts]
    return pad_sequence(totals, batch_first=True, padding_value=IMPOSSIBLE).cpu()
