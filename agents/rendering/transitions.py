"""The paper's input: one token for each transition (previous node, previous action, node, label)."""

from collections.abc import Iterator
from functools import partial
from itertools import count

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from agents.rendering.base import Span, Tokens, Turn
from agents.rendering.words import WordFormat
from tree_tasks.errors import InputError
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import STATUSES
from tree_tasks.game.transcript import Transcript
from tree_tasks.interfaces.updown import require_updown
from tree_tasks.text.messages import move_text


def unpacked(ids: Tensor, k: int, name_pool: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The four parts of each token. The first token's fillers are `name_pool` and k + 1."""
    arrival, departure = ids % (name_pool * len(STATUSES)), ids // (name_pool * len(STATUSES))
    return departure // (k + 2), departure % (k + 2), arrival // len(STATUSES), arrival % len(STATUSES)


class TransitionFormat(WordFormat):
    """The tokenizer only lists the words. A token's id is computed from its parts."""

    name = "transition"

    def __init__(self, tokenizer: PreTrainedTokenizerBase, k: int, name_pool: int) -> None:
        super().__init__(tokenizer, k, name_pool)
        self.actions = tuple((action,) for action in range(k + 1))
        self._arrivals = {
            (status, f"n{node}"): node * len(STATUSES) + label
            for node in range(name_pool)
            for label, status in enumerate(STATUSES)
        }

    def longest_episode(self, episode: Episode, pool: int | None) -> int:
        return 2 * len(episode.task.names)

    def turns(self, episode: Transcript) -> Iterator[Turn]:
        require_updown(episode.interface)
        label = partial(_transition_span, episode)
        aliases = self.aliases(episode.node_names)
        before = len(self.pool)
        for number in count():
            status, name = seen = episode.observations[number]
            arrival = self._arrivals.get((status, aliases.get(name, name)))
            if arrival is None:
                raise InputError(
                    f"the paper's model reads a status and a name, so it cannot read {str(seen)!r}."
                )
            action = episode.steps[number - 1].move.action if number else None
            departure = before * (self.k + 2) + (self.k + 1 if action is None else action)
            token = departure * len(self._arrivals) + arrival
            yield Turn((), (token,), self.actions, label)
            before = arrival // len(STATUSES)


def _transition_span(episode: Transcript, seen: Tokens, turn: int) -> list[Span]:
    move = f"{move_text(episode, turn - 1)} " if turn else ""
    return [Span("transition", turn, f"{move}{episode.observations[turn]}", seen)]
