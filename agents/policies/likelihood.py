"""Choosing among whole actions, by how likely the model finds each."""

from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Float
from torch.nn.utils.rnn import pad_sequence

from agents.decoding.decoder import Decoder, Sequences
from agents.policies.action_trie import IMPOSSIBLE, sample
from agents.policies.prompted import PromptedPolicy
from agents.rendering.base import Rendering, Tokens
from agents.rendering.chat import ScoredChat
from agents.rollouts import Act
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import Move


class LikelihoodPolicy(PromptedPolicy):
    mode = "likelihood"
    prompts = ("plain",)
    chat_class = ScoredChat

    def begin(self, episodes: Sequence[Episode]) -> Act:
        return self.acting(episodes, self._choose)

    def _choose(
        self, decoder: Decoder, renderings: dict[int, Rendering], episodes: Sequence[Episode]
    ) -> dict[int, Move]:
        prompts = {row: rendering.ids for row, rendering in renderings.items()}
        actions = {row: rendering.calls for row, rendering in renderings.items()}
        scores = action_log_likelihoods(decoder, prompts, actions)
        draws = [episodes[row].stream.random() for row in prompts]
        chosen = dict(zip(prompts, sample(scores, draws, self._options.temperature).tolist(), strict=True))
        for row, action in chosen.items():
            episodes[row].reply_tokens += len(actions[row][action])
        return {row: Move(action) for row, action in chosen.items()}


def action_log_likelihoods(
    decoder: Decoder, prompts: Sequences, actions: Mapping[int, Sequence[Tokens]]
) -> Float[torch.Tensor, "row action"]:
    """The log-probability of each whole action after each prompt. Shared stems are run once."""
    slots: dict[tuple[int, Tokens], int] = {}  # Where the logits that follow a row's stem will lie.
    passes = []
    width = max(map(len, actions.values()))
    for action in range(width):  # Up first, so that the downs' stem stays cached.
        spellings = [own[min(action, len(own) - 1)] for own in actions.values()]
        sequences = {}
        counts = []
        for (row, prompt), tokens in zip(prompts.items(), spellings, strict=True):
            known = len(slots)
            for length in range(len(tokens)):
                slots.setdefault((row, tokens[:length]), len(slots))
            sequences[row] = [*prompt, *tokens[:-1]]
            counts.append(len(slots) - known)
        if any(counts):
            passes.append((sequences, counts))
    *first, last = passes
    logits = decoder.logits(*last, [decoder.hidden(*each) for each in first])
    spelled = [(row, tokens) for row in prompts for tokens in actions[row]]
    at = [slots[row, tokens[:length]] for row, tokens in spelled for length in range(len(tokens))]
    log_probs = logits[at, [token for _, tokens in spelled for token in tokens]] - logits.logsumexp(-1)[at]
    parts = log_probs.cpu().split([len(tokens) for _, tokens in spelled])
    by_row = torch.stack([part.sum() for part in parts]).split([len(actions[row]) for row in prompts])
    return pad_sequence(list(by_row), batch_first=True, padding_value=IMPOSSIBLE)
