"""The episode as a chat, through the model's own template."""

from collections.abc import Callable
from typing import Any

from jinja2 import TemplateError

from agents.formats.prompts import conversation, dropped_parts
from tree_tasks.errors import first_line
from tree_tasks.rules import Episode
from tree_tasks.text import Message, action_text, tool_schemas


class ChatFormat:
    """With tool calls and results, or as `plain` user and assistant turns."""

    def __init__(self, tokenizer: Any, k: int, *, plain: bool, examples: int = 0) -> None:
        self._tokenizer, self._plain, self._examples = tokenizer, plain, examples
        self._tools = None if plain else tool_schemas(k)
        self.name = "plain" if plain else "tools"
        self.actions = [self._encode(action_text(action)) for action in range(k + 1)]

    def transcript(self, episode: Episode) -> Callable[[], list[int]]:
        return lambda: self._render(conversation(episode, plain=self._plain, examples=self._examples))

    def problem(self) -> str | None:
        """Why the template cannot show a game this way, if it cannot."""
        try:
            dropped = dropped_parts(lambda messages: len(self._render(messages)), plain=self._plain)
        except (TemplateError, TypeError, ValueError) as error:
            return f"rejects the chat ({first_line(error)})"
        return f"drops the {' and '.join(dropped)}" if dropped else None

    def _render(self, messages: list[Message]) -> list[int]:
        render = self._tokenizer.apply_chat_template
        return list(
            self._encode(render(messages, tools=self._tools, add_generation_prompt=True, tokenize=False))
        )

    def _encode(self, text: str) -> tuple[int, ...]:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))
