"""The whole episode as a chat, for a model that was not trained here."""

from functools import lru_cache, partial

from agents.rendering.base import Calls, PromptedFormat
from agents.rendering.chat_template import ChatTemplate
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import UP
from tree_tasks.text.messages import Message
from tree_tasks.text.prompts import Briefing, conversation, sample_episode
from tree_tasks.text.replies import THOUGHT_END, THOUGHT_START

_CLOSING = {"<|channel>thought": "<channel|>", "<|START_THINKING|>": "<|END_THINKING|>"}


_ANSWER = "ANSWER3141"


class Chat(PromptedFormat):
    """Its prompt is what a server would give the model, which then writes freely."""

    def __init__(self, template: ChatTemplate, briefing: Briefing = Briefing()) -> None:
        self.template, self._briefing = template, briefing
        self.tokenizer, self._encoder = template.tokenizer, template.encoder
        self.name = "plain" if template.plain else "tools"

    def prompt(self, episode: Episode) -> list[int]:
        return self._encoder.encode(self.template.text(episode, self._briefing))

    def candidates(self, episode: Episode) -> Calls:
        return ()


class ScoredChat(Chat):
    """Its prompt goes on to where an answer's text begins, and its candidates are bare calls."""

    def __init__(self, template: ChatTemplate, briefing: Briefing = Briefing()) -> None:
        super().__init__(template, briefing)
        sample = self._before_answer(sample_episode())
        self._spelled = lru_cache(1024)(partial(self._encoder.continuations, sample))

    def prompt(self, episode: Episode) -> list[int]:
        # The first token of an action may take in the end of the prompt, such as a space.
        up = self._encoder.literal(str(episode.interface.write(UP, episode.view())))
        return self._encoder.encode(self._before_answer(episode) + up)[: -len(self.candidates(episode)[UP])]

    def candidates(self, episode: Episode) -> Calls:
        calls = episode.interface.calls(episode.view())
        return self._spelled(tuple(self._encoder.literal(str(call)) for call in calls))

    def _before_answer(self, episode: Episode) -> str:
        """Past a channel's header, and past empty reasoning."""
        messages = conversation(episode, plain=self.template.plain, briefing=self._briefing)
        prompt = self.template.apply(messages, episode.rules)
        answer = Message(role="assistant", content=_ANSWER)
        answered = self.template.apply([*messages, answer], episode.rules, prompt=False)
        shown, found, _ = answered.rpartition(_ANSWER)
        text = shown if found and not prompt.startswith(shown) else prompt
        opened = THOUGHT_START.search(text, len(text) - 20)
        if opened and not THOUGHT_END.search(text, opened.end()):
            closing = _CLOSING.get(opened[0], f"{opened[0][0]}/{opened[0][1:]}")
            text += f"\n{closing}\n\n"
        return text
