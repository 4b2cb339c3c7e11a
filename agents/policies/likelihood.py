"""Choosing among whole actions, by how likely the model finds each."""

from collections.abc import Sequence

import torch

from agents.formats.chat import ScoredChat
from agents.inference.decoder import Decoder, Sequences
from agents.policies.action_trie import sample
from agents.policies.prompted import PromptedPolicy
from agents.rollouts import Act
from tree_tasks.rules import Episode, Move


class LikelihoodPolicy(PromptedPolicy):
    mode, prompts, chat_class = "likelihood", ("plain",), ScoredChat

    def begin(self, episodes: Sequence[Episode]) -> Act:
        return self.acting(episodes, max(map(len, self.format_for(episodes).actions)), self._choose)

    def _choose(self, decoder: Decoder, prompts: Sequences, episodes: Sequence[Episode]) -> dict[int, Move]:
        actions, draws = self.format_for(episodes).actions, [episodes[row].stream.random() for row in prompts]
        scores = action_log_likelihoods(decoder, prompts, actions)
        chosen = dict(zip(prompts, sample(scores, draws, self._options.temperature).tolist(), strict=True))
        for row, action in chosen.items():
            episodes[row].reply_tokens += len(actions[action])
        return {row: Move(action) for row, action in chosen.items()}


def action_log_likelihoods(
    decoder: Decoder, prompts: Sequences, actions: Sequence[tuple[int, ...]]
) -> torch.Tensor:
    """The log-probability of each whole action after each prompt. Shared stems are run once."""
    stems: dict[tuple[int, ...], int] = {}
    passes = []
    for tokens in actions:  # `up()` first: the stem of the downs then stays cached for the next turn.
        if new := [tokens[:length] for length in range(len(tokens)) if tokens[:length] not in stems]:
            stems |= {stem: len(stems) + index for index, stem in enumerate(new)}
            passes.append(({row: [*prompt, *tokens[:-1]] for row, prompt in prompts.items()}, len(new)))
    *first, (sequences, count) = passes
    logits = decoder.logits(sequences, [count] * len(prompts), [decoder.hidden(*each) for each in first])
    spelled = sorted({token for tokens in actions for token in tokens})
    log_probs = (logits[:, spelled] - logits.logsumexp(-1, keepdim=True)).cpu()
    parts = log_probs.split([size * len(prompts) for _, size in passes])
    table = torch.cat([part.unflatten(0, (len(prompts), -1)) for part in parts], dim=1)
    scores = [
        table[
            :, [stems[tokens[:length]] for length in range(len(tokens))], [spelled.index(t) for t in tokens]
        ].sum(1)
        for tokens in actions
    ]
    return torch.stack(scores, dim=1)
