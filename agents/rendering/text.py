"""The rules and the compact transcript as one text, for a model with no chat template."""

from functools import lru_cache, partial

from transformers import PreTrainedTokenizerBase

from agents.rendering.base import Calls, PromptedFormat
from agents.rendering.encoding import Encoder, start_of_text
from tree_tasks.game.episode import Episode
from tree_tasks.text.messages import compact_transcript
from tree_tasks.text.prompts import Briefing, base_preamble, sample_episode


class TextFormat(PromptedFormat):
    name = "compact"

    def __init__(self, tokenizer: PreTrainedTokenizerBase, briefing: Briefing = Briefing()) -> None:
        self.tokenizer, self._briefing = tokenizer, briefing
        self._encoder = Encoder(tokenizer)
        self._start = start_of_text(tokenizer)
        self._spelled = lru_cache(1024)(partial(self._encoder.continuations, self._text(sample_episode())))

    def prompt(self, episode: Episode) -> list[int]:
        return self._start + self._encoder.encode(self._text(episode))

    def candidates(self, episode: Episode) -> Calls:
        calls = episode.interface.calls(episode.view())
        return self._spelled(tuple(self._encoder.literal(f" {call}") for call in calls))

    def _text(self, episode: Episode) -> str:
        preamble = base_preamble(episode.rules, self._briefing)
        return self._encoder.literal(f"{preamble} {compact_transcript(episode)}")
