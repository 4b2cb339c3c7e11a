"""A language model as a policy over the actions that its turn offers."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from agents.decoding.decoder import Decoder, Sequences, context_length, is_hooked
from agents.policies.action_trie import Branch, sample
from agents.policies.trained import Recorder, TrainedPolicy
from agents.rendering.base import Calls
from agents.rollouts import Description
from tree_tasks.game.moves import Move, Outcome
from tree_tasks.game.transcript import Playable

_Decision = tuple[list[int], Calls, list[Branch], list[int]]
"""A row's prompt, its calls, the branches of their trie, and those branches' numbers in the table."""
_move = cache(Move)


class ConstrainedPolicy(TrainedPolicy):
    """Samples as `ActionTrie` describes. This is the distribution that PPO trains in the compact format."""

    def playing(self, episodes: Sequence[Playable], decoder: Decoder, recorder: Recorder | None) -> "Sampler":
        return Sampler(self, episodes, decoder, recorder)

    def logits(self, states: Tensor, branches: Tensor, options: Tensor) -> Tensor:
        return self.table.logits(self.model, states, branches)

    def log_probs(self, logits: Tensor, options: Tensor) -> tuple[Tensor, Tensor]:
        log_probs = (logits / self.temperature).log_softmax(-1)
        return log_probs.gather(1, options[:, None])[:, 0], log_probs

    def describe(self) -> Description:
        mode = "constrained" if self.backbone.family.reads_text else "likelihood"
        return {**self._identity, "mode": mode, "prompt": self.format.name, "temperature": self.temperature}


class Sampler:
    """A policy playing one batch of episodes."""

    def __init__(
        self,
        policy: ConstrainedPolicy,
        episodes: Sequence[Playable],
        decoder: Decoder,
        recorder: Recorder | None,
    ) -> None:
        self._policy, self._episodes, self.decoder, self._recorder = policy, episodes, decoder, recorder
        self._context = context_length(policy.model)
        self._renderings = list(map(policy.format.render, episodes))
        self._fast = policy.backbone.shortcut(len(episodes))
        self.branches: dict[int, int] = {}
        """The branch of its own trie at which each row of the forward pass under way stands."""

    @torch.no_grad()
    def __call__(self, live: list[int]) -> list[Move]:
        decisions: dict[int, _Decision] = {}
        known = None
        for row in live:
            prompt, calls = self._renderings[row].latest()
            if calls is not known:  # In a fixed vocabulary, every row has the same.
                known = calls
                trie, numbers = self._policy.table.trie_of(calls)
            if len(prompt) + len(trie.stem) <= self._context:
                decisions[row] = (prompt, calls, trie.branches, numbers)

        moves: dict[int, Move] = {}
        # Rows that have chosen stay in the batch, or the decoder would drop their cache.
        sequences: dict[int, list[int]] = {}
        in_table: dict[int, int] = {}
        self.branches = {}
        pending = dict.fromkeys(decisions, 0)
        while pending:
            self.branches |= pending
            for row, branch in pending.items():
                prompt, _, branches, numbers = decisions[row]
                stem = branches[branch].stem
                sequences[row] = prompt + stem if stem else prompt
                in_table[row] = numbers[branch]
            options = self._choose(sequences, in_table, list(pending))
            chosen = zip(pending.items(), options, strict=True)
            pending = {}
            for (row, branch), option in chosen:
                prompt, calls, branches, _ = decisions[row]
                if (lead := branches[branch].leads_to[option]) < 0:
                    pending[row] = ~lead
                else:
                    moves[row] = _move(lead)
                    self._episodes[row].prompt_tokens += len(prompt)
                    self._episodes[row].reply_tokens += len(calls[lead])
        full = Move(None, Outcome.CONTEXT_FULL)
        return [moves.get(row, full) for row in live]

    def _choose(self, sequences: Sequences, in_table: dict[int, int], rows: list[int]) -> list[int]:
        """An option for each of the rows that have yet to choose."""
        logits, states = self._forward(sequences, torch.from_numpy(np.array(list(in_table.values()))))
        if len(rows) < len(sequences):
            slots = [slot for slot, row in enumerate(sequences) if row in rows]
            logits, states = logits[slots], states[slots]
            sequences = {row: sequences[row] for row in rows}
        draws = [self._episodes[row].stream.random() for row in rows]
        options: list[int] = sample(logits, draws, self._policy.temperature).tolist()
        if self._recorder:
            self._recorder.add(sequences.items(), [in_table[row] for row in rows], options, logits, states)
        return options

    def _forward(self, sequences: Sequences, branches: Tensor) -> tuple[Tensor, Tensor]:
        """The options' logits, and the final hidden states. No shortcut passes a module with a hook."""
        model, table = self._policy.model, self._policy.table
        if self._fast and not self._fast.can_run(sequences):
            self._fast = None
        if not self._fast and is_hooked(model, model.get_output_embeddings()):
            logits = self.decoder.logits(sequences, [1] * len(sequences))
            return table.options(logits, branches), self.decoder.states
        states = (self._fast or self.decoder).hidden(sequences)
        return table.logits(model, states, branches), states
