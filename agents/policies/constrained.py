"""A language model as a policy over the k + 1 actions, reading the compact transcript."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from agents.formats.compact import CompactFormat, Transcript
from agents.inference.decoder import Decoder, Sequences, context_length
from agents.policies.action_trie import ActionTrie, sample
from agents.rollouts import Agent
from agents.small import fast_path
from tree_tasks.rules import Episode, Move, Outcome
from tree_tasks.tasks import Task


class Choices(NamedTuple):
    """What one forward pass sampled: an entry for each episode that stood at a branch."""

    episodes: list[int]
    steps: list[int]
    positions: list[int]
    branches: list[int]
    options: Int[Tensor, " choice"]
    logits: Float[Tensor, "choice option"]
    hidden: Float[Tensor, "choice width"]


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
        self.single_token = all(len(tokens) == 1 for tokens in compact.actions)
        self.fast = fast and compact.pool is not None and fast_path.applies_to(model)
        self.batch_size = 128 if compact.pool is not None else 32
        self._identity = identity or {}

    def begin(self, episodes: Sequence[Episode], record: list[Choices] | None = None) -> "Sampler":
        return Sampler(self, episodes, record)

    def check(self, task: Task) -> None:
        self.compact.check(task)

    def describe(self) -> dict[str, Any]:
        mode = "likelihood" if self.single_token else "constrained"
        return {**self._identity, "mode": mode, "prompt": "compact", "temperature": self.temperature}


class Sampler:
    """A policy playing one batch of episodes."""

    def __init__(
        self, policy: ConstrainedPolicy, episodes: Sequence[Episode], record: list[Choices] | None
    ) -> None:
        self._policy, self._episodes, self._record = policy, episodes, record
        self._room = context_length(policy.model) - max(len(branch.stem) for branch in policy.trie.branches)
        self._moves = [Move(action) for action in range(len(policy.compact.actions))]
        self.branches: dict[int, int] = {}
        """The branch at which each row of the forward pass under way stands."""
        self.transcripts = [Transcript(policy.compact, episode) for episode in episodes]
        self.decoder: Decoder | fast_path.FastDecoder = (
            fast_path.FastDecoder(policy.model, len(episodes)) if policy.fast else Decoder(policy.model)
        )

    @torch.no_grad()
    def __call__(self, live: list[int]) -> list[Move]:
        branches = self._policy.trie.branches
        prompts = {row: ids for row in live if len(ids := self.transcripts[row].ids()) <= self._room}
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
            options = self._choose(sequences, pending)
            leads = {
                row: branches[branch].leads_to[option]
                for (row, branch), option in zip(pending.items(), options, strict=True)
            }
            pending = {row: ~lead for row, lead in leads.items() if lead < 0}
            moves |= {row: self._moves[lead] for row, lead in leads.items() if lead >= 0}
        for row, move in moves.items():
            self._episodes[row].prompt_tokens += len(prompts[row])
            self._episodes[row].reply_tokens += len(self._policy.compact.actions[move.action or 0])
        full = Move(None, Outcome.CONTEXT_FULL)
        return [moves.get(row, full) for row in live]

    def _choose(self, sequences: Sequences, pending: dict[int, int]) -> list[int]:
        policy, rows, branches = self._policy, list(pending), list(pending.values())
        hidden = self.decoder.hidden(sequences)
        if len(pending) < len(sequences):
            hidden = hidden[[slot for slot, row in enumerate(sequences) if row in pending]]
        logits = policy.trie.logits(policy.model, hidden, torch.tensor(branches, device=hidden.device))
        options = sample(logits, [self._episodes[row].stream.random() for row in rows], policy.temperature)
        if self._record is not None:
            steps = [len(self._episodes[row].steps) for row in rows]
            positions = [len(sequences[row]) - 1 for row in rows]
            self._record.append(Choices(rows, steps, positions, branches, options, logits, hidden))
        chosen: list[int] = options.tolist()
        return chosen
