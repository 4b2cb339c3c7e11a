"""The rules and the compact transcript as one text, for a model with no chat template."""

from collections.abc import Callable
from functools import lru_cache

from transformers import PreTrainedTokenizerBase

from agents.rendering.base import Format, Tokens
from agents.rendering.encoding import Encoder, start_of_text
from tree_tasks.game.episode import Episode
from tree_tasks.interfaces import Interface, View
from tree_tasks.text.messages import compact_transcript
from tree_tasks.text.prompts import sample_episode


class TextFormat(Format):
    """It is split anew each turn, as the tokenizer would split it. `CompactFormat` goes word by word."""

    name = "compact"

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, k: int, interface: Interface, preamble: str
    ) -> None:
        self.tokenizer, self.k, self.interface = tokenizer, k, interface
        self._encoder, self._start, self._preamble = Encoder(tokenizer), start_of_text(tokenizer), preamble
        sample = self._text(sample_episode())
        self._spelled = lru_cache(1024)(lambda *texts: self._encoder.continuations(sample, texts))

    def transcript(self, episode: Episode) -> Callable[[], list[int]]:
        return lambda: self._start + self._encoder.encode(self._text(episode))

    def actions_at(self, episode: Episode) -> list[Tokens]:
        return self._spelled(
            *(self._encoder.literal(f" {call}") for call in self.interface.calls(View.of(episode)))
        )

    def _text(self, episode: Episode) -> str:
        return self._encoder.literal(
            f"{self._preamble} {compact_transcript(episode, interface=self.interface)}"
        )
