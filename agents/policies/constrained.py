"""A language model as a policy over the k + 1 actions, reading the compact transcript."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from agents.formats.compact import CompactFormat
from agents.inference.caching import decoder_class
from agents.inference.decoder import Sequences, context_length, is_hooked
from agents.inference.layers import blocks_of, frozen_blocks, last_mlp_only_at
from agents.kinds import AgentConfig, kind_of
from agents.policies.action_trie import ActionTrie, sample
from agents.rollouts import Agent, turns
from agents.small import fast_path
from agents.trajectory import Trajectory
from tree_tasks.rules import Episode, Move, Outcome
from tree_tasks.tasks import Task


class ConstrainedPolicy(Agent):
    """Samples as `ActionTrie` describes. This is the distribution that PPO trains."""

    def __init__(
        self,
        model: Any,
        compact: CompactFormat,
        *,
        temperature: float = 1.0,
        fast: bool = True,
        name: str = "policy",
        identity: dict[str, Any] | None = None,
    ) -> None:
        self.model, self.compact, self.temperature, self.name = model, compact, temperature, name
        self.trie = ActionTrie(compact.actions)
        self.kind = kind_of(AgentConfig.of(model))
        self.fast, self.batch_size = fast, self.kind.batch_size
        self._identity = identity or {}

    def begin(self, episodes: Sequence[Episode]) -> "Sampler":
        return Sampler(self, episodes)

    def sample(self, episodes: Sequence[Episode], *, for_training: bool = False) -> list[Trajectory]:
        """Play the episodes to their ends. `for_training` saves work where lower layers are frozen."""
        sampler, frozen = Sampler(self, episodes, record=True), for_training and frozen_blocks(self.model)
        with sampler.keeping_input_of(frozen) if frozen else nullcontext():
            for _ in turns(sampler, episodes):
                pass
        return sampler.trajectories()

    def check(self, task: Task) -> None:
        self.compact.check(task)

    def describe(self) -> dict[str, Any]:
        mode = "likelihood" if all(len(tokens) == 1 for tokens in self.compact.actions) else "constrained"
        return {**self._identity, "mode": mode, "prompt": self.compact.name, "temperature": self.temperature}


class Sampler:
    """A policy playing one batch of episodes."""

    def __init__(
        self, policy: ConstrainedPolicy, episodes: Sequence[Episode], *, record: bool = False
    ) -> None:
        self._policy, self._episodes, self._record = policy, episodes, record
        self._room = context_length(policy.model) - max(len(branch.stem) for branch in policy.trie.branches)
        self._moves = [Move(action) for action in range(len(policy.compact.actions))]
        self._transcripts = [policy.compact.transcript(episode) for episode in episodes]
        fast = policy.fast and fast_path.applies_to(policy.model)
        self._fast = fast_path.FastDecoder(policy.model, len(episodes)) if fast else None
        self._inputs: list[tuple[tuple[Tensor, Tensor], Tensor]] = []
        self._read: dict[int, Any] = {}
        self._passes: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []
        self.decoder = decoder_class(policy.model)(policy.model)
        self.branches: dict[int, int] = {}
        """The branch at which each row of the forward pass under way stands."""

    @torch.no_grad()
    def __call__(self, live: list[int]) -> list[Move]:
        branches, actions = self._policy.trie.branches, self._policy.compact.actions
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

    @contextmanager
    def keeping_input_of(self, block: int) -> Iterator[None]:
        model = self._policy.model
        frozen = [weight for weight in model.parameters() if not weight.requires_grad]

        def keep(_: Any, inputs: tuple[Tensor]) -> None:
            rows, positions, real = self.decoder.written
            if not rows:
                rows, real = list(range(len(self._episodes))), real.expand(len(self._episodes), -1)
            slots, columns = real.nonzero(as_tuple=True)
            at = (torch.tensor(rows, device=real.device)[slots], positions.expand_as(real)[slots, columns])
            self._inputs.append((at, inputs[0].expand(len(rows), -1, -1)[slots, columns]))

        with (
            blocks_of(model)[block].register_forward_pre_hook(keep),
            last_mlp_only_at(model, lambda: self.decoder.read),
        ):
            try:
                for weight in frozen:  # Autocast keeps only a trainable weight's cast from pass to pass.
                    weight.requires_grad_(True)
                yield
            finally:
                for weight in frozen:
                    weight.requires_grad_(False)

    def trajectories(self) -> list[Trajectory]:
        rows, *recorded = map(torch.cat, zip(*self._passes, strict=True))
        order, sizes = rows.argsort(stable=True), rows.bincount(minlength=len(self._episodes)).tolist()
        choices, logits, states = (each[order].split(sizes) for each in recorded)
        trajectories = [
            Trajectory(episode, self._read[row], choices[row], logits[row], states[row])
            for row, episode in enumerate(self._episodes)
        ]
        if self._inputs:
            some = self._inputs[0][1]
            kept = some.new_zeros(len(trajectories), max(map(len, self._read.values())), some.shape[1])
            for at, written in self._inputs:
                kept[at] = written
            for trajectory, row in zip(trajectories, kept, strict=True):
                trajectory.frozen_states = row[: len(trajectory.ids)]
        return trajectories

    def _choose(self, sequences: Sequences, pending: dict[int, int]) -> list[int]:
        policy, rows = self._policy, list(pending)
        branches = torch.from_numpy(np.array([self.branches[row] for row in sequences]))
        logits, states = self._forward(sequences, branches)
        if len(pending) < len(sequences):
            slots = [slot for slot, row in enumerate(sequences) if row in pending]
            logits, states = logits[slots], states[slots]
        draws = [self._episodes[row].stream.random() for row in rows]
        options: list[int] = sample(logits, draws, policy.temperature).tolist()
        if self._record:
            self._read.update(sequences)
            steps = [len(self._episodes[row].steps) for row in rows]
            positions = [len(sequences[row]) - 1 for row in rows]
            columns = torch.from_numpy(np.array([rows, steps, positions, list(pending.values()), options]))
            self._passes.append((columns[0], columns[1:].T, logits, states))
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
