"""The paper's input: one token for each transition (previous node, previous action, node, label)."""

from collections.abc import Callable, Sequence

from torch import Tensor
from transformers import PreTrainedTokenizerBase

from agents.rendering.compact import CompactFormat
from agents.rendering.encoding import Span
from tree_tasks.errors import InputError
from tree_tasks.game.episode import STATUSES, Episode, Observation, Transcript


def unpacked(ids: Tensor, k: int, name_pool: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The four parts of each token. The first token's fillers are `name_pool` and k + 1."""
    arrival, departure = ids % (name_pool * len(STATUSES)), ids // (name_pool * len(STATUSES))
    return departure // (k + 2), departure % (k + 2), arrival // len(STATUSES), arrival % len(STATUSES)


class TransitionFormat(CompactFormat):
    """The tokenizer only lists the words. A token's id is computed from its parts."""

    name = "transition"

    def __init__(self, tokenizer: PreTrainedTokenizerBase, k: int, *, name_pool: int) -> None:
        super().__init__(tokenizer, k, name_pool=name_pool)
        self.actions, self._name_pool = [(action,) for action in range(k + 1)], name_pool
        self._arrivals = {
            (status, f"n{node}"): node * len(STATUSES) + label
            for node in range(name_pool)
            for label, status in enumerate(STATUSES)
        }

    def longest_game(self, episode: Episode, pool: int | None) -> int:
        return 2 * len(episode.task.names)

    def transcript(self, episode: Transcript) -> Callable[[], list[int]]:
        aliases, steps = self.aliases(episode.node_names), episode.steps
        ids: list[int] = []

        def so_far() -> list[int]:
            for seen in episode.observations[len(ids) :]:
                self._append(ids, steps[len(ids) - 1].move.action if ids else None, seen, aliases)
            return ids

        return so_far

    def spans(self, episode: Episode, seen: Sequence[Observation], actions: Sequence[int]) -> list[Span]:
        aliases, spans = self.aliases(episode.node_names), []
        ids: list[int] = []
        for turn, (action, now) in enumerate(zip([None, *actions], seen, strict=False)):
            self._append(ids, action, now, aliases)
            text = str(now) if action is None else f"{self.calls[action]} {now}"
            spans.append(Span("transition", turn, text, (ids[-1],)))
        return spans

    def _append(self, ids: list[int], action: int | None, seen: Observation, aliases: dict[str, str]) -> None:
        arrivals = self._arrivals
        arrival = arrivals.get((seen.status, aliases.get(seen.name, seen.name)) if aliases else seen)
        if arrival is None:
            raise InputError(f"the paper's model reads a status and a name, so it cannot read {str(seen)!r}.")
        before = ids[-1] % len(arrivals) // len(STATUSES) if ids else self._name_pool
        ids.append(
            (before * (self.k + 2) + (self.k + 1 if action is None else action)) * len(arrivals) + arrival
        )
