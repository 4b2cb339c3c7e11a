"""A language model as a policy over the k + 1 actions, reading the compact transcript."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedModel

from agents.decoding.decoder import Decoder, Sequences, context_length, is_hooked
from agents.policies.action_trie import ActionTrie, sample
from agents.policies.trained import Recorder, TrainedPolicy
from agents.rendering.base import TrainedFormat
from tree_tasks.game.episode import Episode, Move, Outcome, Transcript


class ConstrainedPolicy(TrainedPolicy):
    """Samples as `ActionTrie` describes. This is the distribution that PPO trains in the compact format."""

    def __init__(self, model: PreTrainedModel, format: TrainedFormat, **options: Any) -> None:
        super().__init__(model, format, **options)
        self.trie = ActionTrie(format.actions)
        self.table = self.trie.table

    def playing(
        self, episodes: Sequence[Transcript], decoder: Decoder, recorder: Recorder | None
    ) -> "Sampler":
        return Sampler(self, episodes, decoder, recorder)

    def logits(self, states: Tensor, branches: Tensor, options: Tensor) -> Tensor:
        return self.trie.logits(self.model, states, branches)

    def log_probs(self, logits: Tensor, options: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = (logits / self.temperature).log_softmax(-1)
        return log_probs.gather(1, options[:, None])[:, 0], log_probs

    def describe(self) -> dict[str, Any]:
        mode = "likelihood" if all(len(tokens) == 1 for tokens in self.format.actions) else "constrained"
        return {**self._identity, "mode": mode, "prompt": self.format.name, "temperature": self.temperature}


class Sampler:
    """A policy playing one batch of episodes."""

    def __init__(
        self,
        policy: ConstrainedPolicy,
        episodes: Sequence[Transcript],
        decoder: Decoder,
        recorder: Recorder | None,
    ) -> None:
        self._policy, self._episodes, self.decoder, self._recorder = policy, episodes, decoder, recorder
        self._room = context_length(policy.model) - max(len(branch.stem) for branch in policy.trie.branches)
        self._moves = [Move(action) for action in range(len(policy.format.actions))]
        self._transcripts = [policy.format.transcript(cast(Episode, each)) for each in episodes]
        self._fast = policy.backbone.shortcut(len(episodes))
        self.branches: dict[int, int] = {}
        """The branch at which each row of the forward pass under way stands."""

    @torch.no_grad()
    def __call__(self, live: list[int]) -> list[Move]:
        branches, actions = self._policy.trie.branches, self._policy.format.actions
        prompts = {row: ids for row in live if len(ids := self._transcripts[row]()) <= self._room}
        moves: dict[int, Move] = {}
        pending = dict.fromkeys(prompts, 0)
        sequences: dict[int, list[int]] = {}
        self.branches = {}
        while pending:
            self.branches |= pending
            # Rows that have chosen stay in the batch, or the decoder would drop their cache.
            for row, branch in pending.items():
                stem = branches[branch].stem
                sequences[row] = prompts[row] + stem if stem else prompts[row]
            chosen, pending = zip(pending.items(), self._choose(sequences, pending), strict=True), {}
            for (row, branch), option in chosen:
                if (lead := branches[branch].leads_to[option]) < 0:
                    pending[row] = ~lead
                else:
                    moves[row] = self._moves[lead]
                    self._episodes[row].prompt_tokens += len(prompts[row])
                    self._episodes[row].reply_tokens += len(actions[lead])
        full = Move(None, Outcome.CONTEXT_FULL)
        return [moves.get(row, full) for row in live]

    def _choose(self, sequences: Sequences, pending: dict[int, int]) -> list[int]:
        policy, rows = self._policy, list(pending)
        branches = torch.from_numpy(np.array([self.branches[row] for row in sequences]))
        logits, states = self._forward(sequences, branches)
        if len(pending) < len(sequences):
            slots = [slot for slot, row in enumerate(sequences) if row in pending]
            logits, states = logits[slots], states[slots]
        draws = [self._episodes[row].stream.random() for row in rows]
        options: list[int] = sample(logits, draws, policy.temperature).tolist()
        if self._recorder:
            read = {row: sequences[row] for row in rows} if len(rows) < len(sequences) else sequences
            self._recorder.add(read, list(pending.values()), options, logits, states)
        return options

    def _forward(self, sequences: Sequences, branches: Tensor) -> tuple[Tensor, Tensor]:
        """The options' logits, and the final hidden states. No shortcut passes a module with a hook."""
        model, trie = self._policy.model, self._policy.trie
        if self._fast and not self._fast.can_run(sequences):
            self._fast = None
        if not self._fast and is_hooked(model, model.get_output_embeddings()):
            logits = self.decoder.logits(sequences, [1] * len(sequences))
            return trie.options(logits[:, trie.tokens.flatten()], branches), self.decoder.states
        states = (self._fast or self.decoder).hidden(sequences)
        return trie.logits(model, states, branches), states
