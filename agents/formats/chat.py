"""The episode as a chat, through the model's own template."""

import re
from collections.abc import Callable, Mapping
from datetime import date
from functools import cached_property
from typing import Any

from jinja2 import TemplateError

from agents.formats.encoding import Encoder
from tree_tasks.errors import first_line
from tree_tasks.rules import UP, Episode
from tree_tasks.text.messages import Message, action_text, tool_schemas, with_json_arguments
from tree_tasks.text.prompts import Briefing, conversation, dropped_parts, sample_episode
from tree_tasks.text.replies import THOUGHT_END, THOUGHT_START

TODAY = date(2026, 1, 1)
"""For templates that state the date, so that a prompt is the same on any day."""
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_CLOSING = {"<|channel>thought": "<channel|>", "<|START_THINKING|>": "<|END_THINKING|>"}
_ANSWER, _NEXT = "ANSWER3141", "NEXT2718"


class Chat:
    """With tool calls and results, or as `plain` user and assistant turns. The model writes the reply."""

    def __init__(
        self,
        tokenizer: Any,
        k: int,
        *,
        plain: bool,
        briefing: Briefing = Briefing(),
        arguments: Mapping[str, Any] | None = None,
    ) -> None:
        self._tokenizer, self._encoder, self._k = tokenizer, Encoder(tokenizer), k
        self._plain, self._briefing, self.name = plain, briefing, "plain" if plain else "tools"
        tools = None if plain else tool_schemas(k)
        template = _NOW.sub(
            lambda now: repr(TODAY.strftime(now[2])), tokenizer.get_chat_template(tools=tools)
        )
        self._arguments = {**(arguments or {}), "chat_template": template, "tools": tools, "tokenize": False}
        self._json_arguments = False

    def text(self, episode: Episode) -> str:
        return self._render(self._messages(episode))

    def transcript(self, episode: Episode) -> Callable[[], list[int]]:
        return lambda: self._encoder.encode(self.text(episode))

    def problem(self) -> str | None:
        """Why the template cannot show a game this way, if it cannot."""
        try:
            dropped = dropped_parts(lambda messages: len(self._render(messages)), plain=self._plain)
        except (TemplateError, TypeError, ValueError) as error:
            return f"rejects the chat ({first_line(error)})"
        return f"drops the {' and '.join(dropped)}" if dropped else None

    def turn_ends(self) -> list[int]:
        """The control tokens between a reply and the next message."""
        turns = [("user", "Go."), ("assistant", _ANSWER), ("user", _NEXT)]
        text = self._render([{"role": role, "content": content} for role, content in turns])
        between = text.partition(_ANSWER)[2].partition(_NEXT)[0]
        return [token for token in self._encoder.encode(between) if token in self._encoder.controls]

    def _messages(self, episode: Episode) -> list[Message]:
        """What the model wrote itself keeps its control tokens."""
        return [
            each
            if each["role"] == "assistant"
            else each | {"content": self._encoder.literal(each["content"])}
            for each in conversation(episode, plain=self._plain, briefing=self._briefing)
        ]

    def _render(self, messages: list[Message], *, prompt: bool = True) -> str:
        shown = with_json_arguments(messages) if self._json_arguments else messages
        try:
            return str(
                self._tokenizer.apply_chat_template(shown, add_generation_prompt=prompt, **self._arguments)
            )
        except TypeError:  # DeepSeek's templates take a call's arguments only as text.
            if self._json_arguments:
                raise
            self._json_arguments = True
            return self._render(messages, prompt=prompt)


class ScoredChat(Chat):
    """It goes on to where an answer's text begins: past a channel's header, and past empty reasoning."""

    @cached_property
    def actions(self) -> list[tuple[int, ...]]:
        texts = list(map(action_text, range(self._k + 1)))
        return self._encoder.continuations(self._before_answer(sample_episode()), texts)

    def transcript(self, episode: Episode) -> Callable[[], list[int]]:
        """The first token of an action may take in the end of the prompt, such as a space."""
        return lambda: self._encoder.encode(self._before_answer(episode) + action_text(UP))[
            : -len(self.actions[UP])
        ]

    def _before_answer(self, episode: Episode) -> str:
        messages = self._messages(episode)
        prompt = self._render(messages)
        answered = self._render([*messages, {"role": "assistant", "content": _ANSWER}], prompt=False)
        shown, found, _ = answered.rpartition(_ANSWER)
        text = shown if found and not prompt.startswith(shown) else prompt
        if (opened := THOUGHT_START.search(text, len(text) - 20)) and not THOUGHT_END.search(
            text, opened.end()
        ):
            text += f"\n{_CLOSING.get(opened[0], f'{opened[0][0]}/{opened[0][1:]}')}\n\n"
        return text
