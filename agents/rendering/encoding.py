"""Text and chats as token ids, such that no name in them becomes a control token."""

import copy
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date

from jinja2 import TemplateError
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from agents.rendering.base import Calls, common_length
from tree_tasks.errors import first_line
from tree_tasks.game.episode import Episode, Rules
from tree_tasks.interfaces import UPDOWN, Interface
from tree_tasks.text.prompts import (
    Briefing,
    Message,
    conversation,
    dropped_parts,
    sample_episode,
    tool_schemas,
    with_json_arguments,
)

TODAY = date(2026, 1, 1)
"""The date for templates that state one, so that a prompt is the same on any day."""
SAMPLE_REPLY = "ANSWER3141"
"""A reply that is easy to find again in what a template writes."""
_CUT = "\U0010fffd"
"""A private character that marks where encoding starts anew. It is never encoded itself."""


class TextEncoder:
    """Encodes text in which some parts, marked by `literal`, must never become control tokens.

    `split_special_tokens` cannot do this: it spares `<think>` and the like, and ruins a template.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        """Find the tokenizer's control tokens: the added ones that are special or begin like a tag."""
        self.tokenizer = tokenizer
        self.controls: dict[int, str] = {
            index: token.content
            for index, token in tokenizer.added_tokens_decoder.items()
            if len(token.content.strip()) > 1 and (token.special or token.content[0] in "<[◁")
        }
        any_control = "|".join(map(re.escape, self.controls.values())) or "(?!)"
        self._control_start = re.compile(f"(?=(?:{any_control}))(.)", re.DOTALL)

    def literal(self, text: str) -> str:
        """Mark the text, so that `encode` spells any control token in it as ordinary characters."""
        return self._control_start.sub(rf"\1{_CUT}", text)

    def encode(self, text: str) -> list[int]:
        """Return the tokens of the text, with no start or end token added."""
        first, *others = text.split(_CUT)
        ids: list[int] = self.tokenizer.encode(first, add_special_tokens=False, verbose=False)
        return ids + [token for part in others for token in self.encode_after("\n", part)]

    def encode_after(self, lead: str, text: str) -> list[int]:
        """Return the tokens that the text has after `lead`, or its own if the two would share a token.

        SentencePiece spells a word differently at the start of a text.
        """
        whole, alone = self.encode(lead + text), self.encode(lead)
        return whole[len(alone) :] if whole[: len(alone)] == alone else self.encode(text)

    def continuations(self, prompt: str, texts: Sequence[str]) -> Calls:
        """Return the tokens that each text has after the prompt, from the first that any of them changes."""
        wholes = [self.encode(prompt + text) for text in texts]
        start = self.encode(prompt)
        shared = min(common_length(start, whole) for whole in wholes)
        return tuple(tuple(whole[shared:]) for whole in wholes)


class ChatTemplate(TextEncoder):
    """A tokenizer's chat template, which writes the text that `encode` then takes.

    It shows a game by tool calls and results, or as `plain` user and assistant turns.
    `arguments` go to the template.
    """

    json_arguments = False
    """Whether it has turned out to take a call's arguments only as text, as DeepSeek's templates do."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        *,
        plain: bool = False,
        arguments: Mapping[str, object] | None = None,
    ) -> None:
        """Take the chat template, the one for tools unless `plain`, and fix its date at `TODAY`."""
        super().__init__(tokenizer)
        self.plain = plain
        template = with_fixed_date(tokenizer.get_chat_template(tools=None if plain else tool_schemas(3)))
        self._arguments = {**(arguments or {}), "chat_template": template, "tokenize": False}

    def text(self, episode: Episode, briefing: Briefing = Briefing()) -> str:
        """Return the prompt for the episode's coming move."""
        return self.apply(conversation(episode, plain=self.plain, briefing=briefing), episode.rules)

    def apply(self, messages: list[Message], rules: Rules, *, prompt: bool = True) -> str:
        """Return the messages as the template writes them, with the tools of the `rules` unless `plain`.

        `prompt` also opens a reply. If the template raises `TypeError`, calls' arguments are given as JSON
        text from then on.
        """
        shown = list(map(self._literal_message, messages))
        try:
            return str(
                self.tokenizer.apply_chat_template(
                    with_json_arguments(shown) if self.json_arguments else shown,
                    tools=None if self.plain else rules.interface.tools(rules.k),
                    add_generation_prompt=prompt,
                    **self._arguments,
                )
            )
        except TypeError:
            if self.json_arguments:
                raise
            self.json_arguments = True
            return self.apply(messages, rules, prompt=prompt)

    def problem(self, interface: Interface = UPDOWN) -> str | None:
        """Return why the template cannot show a game in the interface, or None if it can."""
        rules = sample_episode(0, interface).rules
        try:
            dropped = dropped_parts(lambda chat: len(self.apply(chat, rules)), interface, plain=self.plain)
        except (TemplateError, TypeError, ValueError) as error:
            return f"rejects the chat ({first_line(error)})"
        return f"drops the {' and '.join(dropped)}" if dropped else None

    def turn_ends(self) -> list[int]:
        """Return the control tokens that the template puts between a reply and the next message."""
        following = "NEXT2718"
        turns = [("user", "Go."), ("assistant", SAMPLE_REPLY), ("user", following)]
        text = self.apply([Message(role=role, content=said) for role, said in turns], sample_episode(0).rules)
        between = text.partition(SAMPLE_REPLY)[2].partition(following)[0]
        return [token for token in self.encode(between) if token in self.controls]

    def _literal_message(self, message: Message) -> Message:
        """Return a copy in which results and calls hold no control token. A model's own text keeps them."""
        if message["role"] != "assistant":
            return {**message, "content": self.literal(message["content"])}
        message = copy.deepcopy(message)
        for call in message.get("tool_calls", ()):
            arguments = call["function"]["arguments"]
            for name, value in arguments.items():
                if isinstance(value, str):
                    arguments[name] = self.literal(value)
        return message


def with_fixed_date(template: str) -> str:
    """Return the chat template with `TODAY` in the place of the current date."""
    return re.sub(
        r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""", lambda now: repr(TODAY.strftime(now[2])), template
    )


def response_template(
    tokenizer: PreTrainedTokenizerBase, config: PreTrainedConfig | None
) -> dict[str, object] | None:
    """Return the template by which `parse_response` reads the model's replies, or None if none is known.

    It is the tokenizer's own, or TRL's for its chat template, which is then set on the tokenizer, or that of
    transformers for its architecture.
    """
    from transformers.cli.serving.utils import get_response_template
    from trl.chat_template_utils import add_response_schema

    if getattr(tokenizer, "response_template", None) is None:
        with suppress(ValueError):
            add_response_schema(tokenizer)
    return get_response_template(tokenizer, config or PreTrainedConfig())


def start_of_text(tokenizer: PreTrainedTokenizerBase) -> list[int]:
    """Return a list with the tokenizer's start token, or else with its end token, or else an empty list."""
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    return [] if start is None else [start]


def stop_tokens(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> set[int]:
    """Return the ids that end a reply: the tokenizer's end token and those of the generation config."""
    ends = model.generation_config.eos_token_id
    return {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
