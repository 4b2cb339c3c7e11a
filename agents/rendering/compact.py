"""The compact transcript, such as `open n17 down(2) dead_end n42`, in a model's own tokens."""

from collections.abc import Iterator
from functools import lru_cache, partial
from itertools import count

from transformers import PreTrainedTokenizerBase

from agents.rendering.base import Calls, Tokens, TrainedFormat, Turn
from agents.rendering.encoding import Encoder, start_of_text
from agents.rendering.lengths import tour_length, widest_views
from agents.rendering.spans import labelled
from tree_tasks.game.episode import Episode, Rules
from tree_tasks.game.moves import OPEN
from tree_tasks.game.transcript import Transcript
from tree_tasks.interfaces.base import Interface, View
from tree_tasks.text.messages import move_text, result_text
from tree_tasks.text.prompts import Briefing, base_preamble


class CompactFormat(TrainedFormat):
    """Each call and each result is split into tokens alone, so a transcript only ever grows at its end.

    With a `briefing`, the rules come first. An agent that was trained here reads none.
    """

    name = "compact"

    def __init__(self, tokenizer: PreTrainedTokenizerBase, briefing: Briefing | None = None) -> None:
        self.tokenizer = tokenizer
        self._briefing = briefing
        self._encoder = Encoder(tokenizer)
        self._tokens = lru_cache(maxsize=1 << 15)(self._split)
        self._opening = lru_cache(maxsize=256)(self._split_opening)

    def calls(self, interface: Interface, view: View) -> Calls:
        return tuple(self._tokens(str(call)) for call in interface.calls(view))

    def turns(self, episode: Transcript) -> Iterator[Turn]:
        for number in count():
            view = episode.view(number)
            seen = partial(self._seen, episode, number)
            move = self._tokens(move_text(episode, number - 1)) if number else ()
            yield Turn(move, seen(view), self.calls(episode.interface, view), partial(labelled, view, seen))

    def longest_episode(self, episode: Episode, pool: int | None) -> int:
        views = widest_views(episode, pool, self._tokens)
        lengths = [len(self._tokens(episode.interface.show(view))) for view in views]
        call = max(len(tokens) for view in views for tokens in self.calls(episode.interface, view))
        tour = tour_length(episode.task, [call + length for length in lengths])
        return (
            len(self._seen(episode, 0, views[0]._replace(query=episode.view(0).query)))
            + tour
            - lengths[episode.task.goal]
        )

    def _seen(self, episode: Transcript, number: int, view: View) -> Tokens:
        if number:
            return self._tokens(result_text(episode, number - 1, view))
        return self._opening(episode.rules) + self._tokens(episode.interface.observation(view))

    def _split(self, text: str) -> Tokens:
        return tuple(self._encoder.after(OPEN, f" {self._encoder.literal(text)}"))

    def _split_opening(self, rules: Rules) -> Tokens:
        preamble = "" if self._briefing is None else base_preamble(rules, self._briefing)
        return (*start_of_text(self.tokenizer), *self._encoder.encode(self._encoder.literal(preamble)))
