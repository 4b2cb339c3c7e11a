"""Formats for a model that was not trained here, and so is told the rules.

As on a server, the whole prompt is made anew each turn. A template may rewrite earlier turns, and a
tokenizer may join one turn's end to the next one's start.
"""

from abc import abstractmethod
from functools import lru_cache, partial
from typing import cast

from agents.rendering.base import Calls, Format, Rendering
from agents.rendering.encoding import SAMPLE_REPLY, ChatTemplate, TextEncoder, start_of_text
from agents.rendering.text import PromptedChatFormat
from tree_tasks import UP, Episode, Interface, View, compact_transcript
from tree_tasks.game.episode import Transcript
from tree_tasks.text.prompts import Briefing, Message, base_preamble, conversation, sample_episode
from tree_tasks.text.replies import THOUGHT_END, THOUGHT_START

_CLOSING_TAGS = {"<|channel>thought": "<channel|>", "<|START_THINKING|>": "<|END_THINKING|>"}
"""For the tags that open a thought, and are not closed by the same tag with a slash."""


class PromptFormat(Format):
    """A format that writes the whole episode as one text, which a bare call then continues."""

    separator = ""
    """What stands between the text and a call."""

    def __init__(self, encoder: TextEncoder, briefing: Briefing = Briefing()) -> None:
        """Keep the encoder and briefing, and render the sample prompt after which calls are tokenized."""
        self.tokenizer = encoder.tokenizer
        self._encoder = encoder
        self._briefing = briefing
        self._spelled = lru_cache(1024)(partial(encoder.continuations, self._text(sample_episode())))

    @abstractmethod
    def _text(self, episode: Episode) -> str:
        """Return the prompt for the coming move, as text."""

    def prompt(self, episode: Episode) -> list[int]:
        """Return the tokens of the prompt for the coming move."""
        return self._encoder.encode(self._text(episode))

    def render(self, episode: Transcript) -> Rendering:
        """Return a rendering that makes the episode's whole prompt anew whenever it is read."""
        return _WholePrompt(self, cast(Episode, episode))

    def calls(self, interface: Interface, view: View) -> Calls:
        """Return the tokens that each call at that view has when it follows a prompt."""
        texts = (f"{self.separator}{call}" for call in interface.calls(view))
        return self._spelled(tuple(map(self._encoder.literal, texts)))


class _WholePrompt(Rendering):
    """A rendering that has no turns, only the prompt for the coming move."""

    episode: Episode

    def __init__(self, format: PromptFormat, episode: Episode) -> None:
        self._format = format
        self.episode = episode

    def latest(self) -> tuple[list[int], Calls]:
        """Return the prompt for the coming move, and the calls that the move could be."""
        calls = self._format.calls(self.episode.interface, self.episode.view())
        return self._format.prompt(self.episode), calls


class CompactPrompt(PromptFormat):
    """The rules and the compact transcript, for a base model."""

    name = "compact"
    separator = " "

    def prompt(self, episode: Episode) -> list[int]:
        """Return the start token and the tokens of the prompt for the coming move."""
        return start_of_text(self.tokenizer) + super().prompt(episode)

    def _text(self, episode: Episode) -> str:
        """Return the rules and the transcript so far, as one text."""
        preamble = base_preamble(episode.rules, self._briefing)
        return self._encoder.literal(f"{preamble} {compact_transcript(episode)}")


class ChatPrompt(PromptFormat):
    """The chat that a server would give the model, which then writes freely."""

    _encoder: ChatTemplate

    def __init__(self, template: ChatTemplate, briefing: Briefing = Briefing()) -> None:
        super().__init__(template, briefing)
        self.name = "plain" if template.plain else "tools"

    def _text(self, episode: Episode) -> str:
        """Return the chat so far, as the template writes it before a reply."""
        return self._encoder.text(episode, self._briefing)

    def by_turns(self, ends: set[int]) -> Format:
        """Return a format that shows the same chat turn by turn, with replies that stop at one of `ends`."""
        return PromptedChatFormat(self.tokenizer, ends, self._encoder, self._briefing)


class ScoredChatPrompt(ChatPrompt):
    """A chat in plain turns that goes on to where an answer's text begins, so that calls are scored there."""

    def prompt(self, episode: Episode) -> list[int]:
        """Return the tokens of the chat, up to the first token of a call."""
        # A call's first token may take in the end of the prompt, such as a space, so one is added and cut.
        interface, view = episode.interface, episode.view()
        up = self._encoder.literal(str(interface.write(UP, view)))
        return self._encoder.encode(self._text(episode) + up)[: -len(self.calls(interface, view)[UP])]

    def _text(self, episode: Episode) -> str:
        """Return the chat up to an answer's text, which is past any channel's header and empty reasoning."""
        messages = conversation(episode, plain=True, briefing=self._briefing)
        text = self._encoder.apply(messages, episode.rules)
        messages.append(Message(role="assistant", content=SAMPLE_REPLY))
        before_answer = self._encoder.apply(messages, episode.rules, prompt=False).rpartition(SAMPLE_REPLY)[0]
        if not text.startswith(before_answer):
            text = before_answer
        opened = THOUGHT_START.search(text, len(text) - 20)
        if opened and not THOUGHT_END.search(text, opened.end()):
            tag = opened[0]
            closing = _CLOSING_TAGS.get(tag, f"{tag[0]}/{tag[1:]}")
            text += f"\n{closing}\n\n"
        return text
