"""The policy that chooses among its turn's calls, token by token. PPO trains it in the compact format."""

import torch
from jaxtyping import Float, Int
from torch import Tensor

from agents.decoding.decoder import Sequences, is_hooked
from agents.families.fast_path import FastDecoder
from agents.policies.base import Player, Policy
from agents.rendering.base import Calls
from tree_tasks import Move


class ConstrainedPolicy(Policy):
    """Samples a token wherever the calls part, among those that lead to a call. See `ActionTrie`."""

    def __post_init__(self) -> None:
        """Set up the policy, and name its mode `constrained`, or `likelihood` if each call is one token."""
        super().__post_init__()
        # With one token a call, the two modes are the same.
        self.mode = "constrained" if self.backbone.family.reads_text else "likelihood"

    def room_needed(self, calls: Calls) -> int:
        """Return the most tokens of a call that are read before one of its choices."""
        return len(self.table.trie_of(calls)[0].stem)

    def choose(self, player: Player) -> dict[int, Move]:
        """Sample a move for each of the player's prompts, with one pass for each branch on the way to it.

        Each choice goes to the player's recorder, if it has one.
        """
        tries = {row: self.table.trie_of(player.calls[row]) for row in player.prompts}
        player.branches = dict.fromkeys(player.prompts, 0)
        moves: dict[int, Move] = {}
        while rows := [row for row in tries if row not in moves]:
            # Rows that have chosen stay in the pass, or the decoder would drop their cache.
            sequences = dict(player.prompts)
            numbers = {}
            for row, (trie, numbers_of_trie) in tries.items():
                numbers[row] = numbers_of_trie[player.branches[row]]
                if stem := trie.branches[player.branches[row]].stem:
                    sequences[row] = player.prompts[row] + stem
            logits, states = self._forward(player, sequences, torch.tensor(list(numbers.values())))
            if moves:
                slots = [slot for slot, row in enumerate(tries) if row not in moves]
                logits, states = logits[slots], states[slots]

            options = player.sample(rows, logits)
            if player.recorder:
                choices = [(row, sequences[row], numbers[row], options[row]) for row in rows]
                player.recorder.add(choices, logits, states)
            for row in rows:
                trie, choice = tries[row][0], (player.branches[row], options[row])
                if choice in trie.action_after:
                    moves[row] = player.make_call(row, trie.action_after[choice])
                else:
                    player.branches[row] = trie.branch_after[choice]
        return moves

    def _forward(self, player: Player, sequences: Sequences, branches: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits of each sequence's branch, and its final hidden state.

        The player loses its shortcut for good once the model has a hook, and a `FastDecoder` also once the
        sequences differ in length.
        """
        if isinstance(player.shortcut, FastDecoder) and len(set(map(len, sequences.values()))) > 1:
            player.shortcut = None
        if player.shortcut and is_hooked(*self.modules):
            player.shortcut = None
        if not player.shortcut and is_hooked(self.model, self.model.get_output_embeddings()):
            logits = player.decoder.logits(sequences, [1] * len(sequences))
            return self.table.options(logits, branches), player.decoder.states
        states = (player.shortcut or player.decoder).hidden(sequences)
        return self.table.logits(self.model, states, branches), states

    def logits(
        self, states: Float[Tensor, "choice width"], branches: Int[Tensor, " choice"], options: Tensor
    ) -> Float[Tensor, "choice option"]:
        """Return the logits that sampling recorded for these choices, computed again from their states."""
        return self.table.logits(self.model, states, branches)

    def log_probs(self, logits: Tensor, options: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-probabilities of the chosen options and of all options, at `self.temperature`."""
        log_probs = (logits / self.temperature).log_softmax(-1)
        return log_probs.gather(1, options[:, None])[:, 0], log_probs

    def well_formed(self, logits: Tensor) -> Tensor:
        """Return zeros: the log-probability that each choice keeps to some call, as it always does here."""
        return logits.new_zeros(len(logits))
