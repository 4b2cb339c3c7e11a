"""The rules and the compact transcript as one text, for a model with no chat template."""

from collections.abc import Callable
from typing import Any

from agents.formats.encoding import Encoder, start_of_text
from tree_tasks.rules import Episode
from tree_tasks.text.messages import action_text, compact_transcript
from tree_tasks.text.prompts import sample_episode


class BaseFormat:
    """It is split anew each turn, as the tokenizer would split it. `CompactFormat` goes word by word."""

    name = "compact"

    def __init__(self, tokenizer: Any, k: int, preamble: str) -> None:
        self._encoder, self._start, self._preamble = Encoder(tokenizer), start_of_text(tokenizer), preamble
        texts = [f" {action_text(action)}" for action in range(k + 1)]
        self.actions = self._encoder.continuations(self._text(sample_episode()), texts)

    def transcript(self, episode: Episode) -> Callable[[], list[int]]:
        return lambda: self._start + self._encoder.encode(self._text(episode))

    def _text(self, episode: Episode) -> str:
        return self._encoder.literal(f"{self._preamble} {compact_transcript(episode)}")
