"""A tokenizer's chat template, applied so that prompts are the same on any day and names stay text."""

import copy
import re
from collections.abc import Mapping
from datetime import date

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from agents.rendering.encoding import Encoder
from tree_tasks.errors import first_line
from tree_tasks.game.episode import Episode, Rules
from tree_tasks.interfaces.base import Interface
from tree_tasks.interfaces.updown import UPDOWN
from tree_tasks.text.messages import Message, tool_schemas, with_json_arguments
from tree_tasks.text.prompts import Briefing, conversation, dropped_parts, sample_episode

TODAY = date(2026, 1, 1)
"""For templates that state the date, so that a prompt is the same on any day."""


_NOW = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


def with_fixed_date(template: str) -> str:
    return _NOW.sub(lambda now: repr(TODAY.strftime(now[2])), template)


class ChatTemplate:
    """With tool calls and results, or as `plain` user and assistant turns. `arguments` go to the template."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        *,
        plain: bool,
        arguments: Mapping[str, object] | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.plain = plain
        self.encoder = Encoder(tokenizer)
        template = with_fixed_date(tokenizer.get_chat_template(tools=None if plain else tool_schemas(3)))
        self._arguments = {**(arguments or {}), "chat_template": template, "tokenize": False}
        self.json_arguments = False

    def text(self, episode: Episode, briefing: Briefing = Briefing()) -> str:
        """The prompt for the coming move."""
        return self.apply(conversation(episode, plain=self.plain, briefing=briefing), episode.rules)

    def apply(self, messages: list[Message], rules: Rules, *, prompt: bool = True) -> str:
        """The text to give to `encoder`. `rules` say which tools there are."""
        shown = list(map(self._literal, messages))
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    with_json_arguments(shown) if self.json_arguments else shown,
                    tools=None if self.plain else rules.interface.tools(rules.k),
                    add_generation_prompt=prompt,
                    **self._arguments,
                )
            )
        except TypeError:  # DeepSeek's templates take a call's arguments only as text.
            if self.json_arguments:
                raise
            self.json_arguments = True
            return self.apply(messages, rules, prompt=prompt)

    def problem(self, interface: Interface = UPDOWN) -> str | None:
        """Why the template cannot show a game this way, if it cannot."""
        rules = sample_episode(0, interface).rules
        try:
            dropped = dropped_parts(lambda chat: len(self.apply(chat, rules)), interface, plain=self.plain)
        except (TemplateError, TypeError, ValueError) as error:
            return f"rejects the chat ({first_line(error)})"
        return f"drops the {' and '.join(dropped)}" if dropped else None

    def turn_ends(self) -> list[int]:
        """The control tokens between a reply and the next message."""
        reply, following = "ANSWER3141", "NEXT2718"
        turns = [("user", "Go."), ("assistant", reply), ("user", following)]
        chat = [Message(role=role, content=content) for role, content in turns]
        between = self.apply(chat, sample_episode(0).rules).partition(reply)[2].partition(following)[0]
        return [token for token in self.encoder.encode(between) if token in self.encoder.controls]

    def _literal(self, message: Message) -> Message:
        """No name may become a control token, in a result or in a call. A model's own text keeps them."""
        literal = self.encoder.literal
        message = copy.deepcopy(message) if "tool_calls" in message else message
        for call in message.get("tool_calls", ()):
            arguments = call["function"]["arguments"]
            arguments |= {name: literal(value) for name, value in arguments.items() if isinstance(value, str)}
        return (
            message if message["role"] == "assistant" else {**message, "content": literal(message["content"])}
        )
