"""The episode as a chat, through the model's own template."""

import re
from collections.abc import Callable, Mapping, Sequence
from datetime import date
from functools import cached_property, lru_cache

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from agents.rendering.base import Format, Tokens
from agents.rendering.encoding import Encoder
from tree_tasks.errors import first_line
from tree_tasks.game.episode import UP, Episode
from tree_tasks.interfaces import View
from tree_tasks.text.messages import Message, with_json_arguments
from tree_tasks.text.prompts import Briefing, conversation, dropped_parts, sample_episode
from tree_tasks.text.replies import THOUGHT_END, THOUGHT_START

TODAY = date(2026, 1, 1)
"""For templates that state the date, so that a prompt is the same on any day."""
_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_CLOSING = {"<|channel>thought": "<channel|>", "<|START_THINKING|>": "<|END_THINKING|>"}
_ANSWER, _NEXT = "ANSWER3141", "NEXT2718"


def with_fixed_date(template: str) -> str:
    return _NOW.sub(lambda now: repr(TODAY.strftime(now[2])), template)


class Chat(Format):
    """With tool calls and results, or as `plain` user and assistant turns. `arguments` go to the template."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        k: int,
        *,
        plain: bool,
        briefing: Briefing = Briefing(),
        arguments: Mapping[str, object] | None = None,
    ) -> None:
        self.tokenizer, self.k, self.interface = tokenizer, k, briefing.interface
        self._encoder = Encoder(tokenizer)
        self._plain, self._briefing, self.name = plain, briefing, "plain" if plain else "tools"
        tools = None if plain else self.interface.tools(k)
        template = with_fixed_date(tokenizer.get_chat_template(tools=tools))
        self._arguments = {**(arguments or {}), "chat_template": template, "tools": tools, "tokenize": False}
        self.json_arguments = False
        self._spelled = lru_cache(1024)(
            lambda *texts: self._encoder.continuations(self._sample_prompt, texts)
        )

    def text(self, episode: Episode) -> str:
        return self._render(self._messages(episode))

    def transcript(self, episode: Episode) -> Callable[[], list[int]]:
        return lambda: self._encoder.encode(self.text(episode))

    def actions_at(self, episode: Episode) -> Sequence[Tokens]:
        """As bare calls at the start of an answer."""
        return self._spelled(
            *(self._encoder.literal(str(call)) for call in self.interface.calls(View.of(episode)))
        )

    def problem(self) -> str | None:
        """Why the template cannot show a game this way, if it cannot."""
        try:
            dropped = dropped_parts(
                lambda messages: len(self._render(messages)), self.interface, plain=self._plain
            )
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
        messages = conversation(episode, plain=self._plain, briefing=self._briefing)
        return list(map(self._literal, messages))

    def _literal(self, message: Message) -> Message:
        """No name may become a control token, in a result or in a call. A model's own text keeps them."""
        literal = self._encoder.literal
        if message["role"] != "assistant":
            message["content"] = literal(message["content"])
        for arguments in (call["function"]["arguments"] for call in message.get("tool_calls", ())):
            arguments |= {name: literal(value) for name, value in arguments.items() if isinstance(value, str)}
        return message

    def _render(self, messages: list[Message], *, prompt: bool = True, **changes: object) -> str:
        shown = with_json_arguments(messages) if self.json_arguments else messages
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    shown, add_generation_prompt=prompt, **self._arguments | changes
                )
            )
        except TypeError:  # DeepSeek's templates take a call's arguments only as text.
            if self.json_arguments:
                raise
            self.json_arguments = True
            return self._render(messages, prompt=prompt, **changes)

    @cached_property
    def _sample_prompt(self) -> str:
        return self._before_answer(sample_episode())

    def _before_answer(self, episode: Episode) -> str:
        """Up to where an answer's text begins: past a channel's header, and past empty reasoning."""
        messages = self._messages(episode)
        prompt = self._render(messages)
        answered = self._render([*messages, {"role": "assistant", "content": _ANSWER}], prompt=False)
        shown, found, _ = answered.rpartition(_ANSWER)
        text = shown if found and not prompt.startswith(shown) else prompt
        opened = THOUGHT_START.search(text, len(text) - 20)
        if opened and not THOUGHT_END.search(text, opened.end()):
            closing = _CLOSING.get(opened[0], f"{opened[0][0]}/{opened[0][1:]}")
            text += f"\n{closing}\n\n"
        return text


class ScoredChat(Chat):
    """A chat whose transcript goes on to where the tokens of `actions_at` begin."""

    def transcript(self, episode: Episode) -> Callable[[], list[int]]:
        def so_far() -> list[int]:
            # The first token of an action may take in the end of the prompt, such as a space.
            up = self._encoder.literal(str(self.interface.call(UP, View.of(episode))))
            return self._encoder.encode(self._before_answer(episode) + up)[
                : -len(self.actions_at(episode)[UP])
            ]

        return so_far
