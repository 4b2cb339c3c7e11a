"""A model behind an OpenAI-compatible endpoint."""

import json
import os
import re
import threading
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

import openai

from agents.formats.prompts import conversation, dropped_parts, fallback_note, sample_episode
from agents.options import AgentOptions
from agents.rollouts import Act, Agent
from tree_tasks.errors import InputError, first_line
from tree_tasks.replies import move_from_call, parse_reply
from tree_tasks.rules import Episode, Move, Outcome
from tree_tasks.text import Message, tool_schemas

_TOO_LONG = re.compile(
    r"context.(length|window|size)|maximum context|max.model.len|too (long|many tokens)", re.I
)
_REFUSED = (openai.BadRequestError, openai.UnprocessableEntityError)


class _Malformed(Exception):
    """A 200 response that is no chat completion."""


_FAILED = (openai.APIError, _Malformed)


class EndpointAgent(Agent):
    """The `openai` client does the retrying. What still fails ends the episode as an endpoint error."""

    batch_size = 1

    def __init__(self, name: str, options: AgentOptions) -> None:
        self.name, self.concurrency, self._options = name, options.concurrency, options
        url = urlsplit(options.base_url or "")
        if url.scheme not in ("http", "https") or not url.hostname:
            raise InputError("base_url must be a URL such as http://localhost:8000/v1.")
        self._public_url = f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path.rstrip('/')}"
        self._key = os.environ.get(options.api_key_env, "").strip()
        self._client = openai.OpenAI(
            base_url=options.base_url,
            api_key=self._key or "none",
            max_retries=options.max_retries,
            timeout=options.timeout,
        )
        self._length_field = "max_tokens"
        self._lock = threading.Lock()
        self.prompt: str | None = None
        """`tools` or `plain`, once the endpoint has answered the template check."""
        self.notes: list[str] | None = None
        try:
            self._check_template()
        except _FAILED as error:
            if type(error) is openai.APIConnectionError:
                raise InputError(f"cannot connect to {self._public_url}; is the server running?") from None

    def describe(self) -> dict[str, Any]:
        options = self._options
        return {
            "source": "endpoint",
            "base_url": self._public_url,
            "mode": "generate",
            "prompt": self.prompt,
            "temperature": options.temperature,
            "examples": options.examples,
            "max_new_tokens": options.max_new_tokens,
            "notes": self.notes,
        }

    def begin(self, episodes: Sequence[Episode]) -> Act:
        return lambda live: [self._move(episodes[row]) for row in live]

    def _move(self, episode: Episode) -> Move:
        k = episode.task.k
        try:
            self._check_template()
            plain = self.prompt == "plain"
            messages = conversation(episode, plain=plain, examples=self._options.examples)
            response = self._request(
                messages, None if plain else k, self._options.max_new_tokens, episode.stream.below(2**31)
            )
        except _FAILED as error:
            full = _TOO_LONG.search(_text(error)) and getattr(error, "status_code", None) in (400, 413, 422)
            return Move(None, Outcome.CONTEXT_FULL if full else Outcome.ENDPOINT_ERROR, self._explain(error))
        if response.usage:
            episode.prompt_tokens += response.usage.prompt_tokens or 0
            episode.reply_tokens += response.usage.completion_tokens or 0
        choice = response.choices[0]
        text, cut_off = choice.message.content or "", choice.finish_reason == "length"
        function = (
            getattr(choice.message.tool_calls[0], "function", None) if choice.message.tool_calls else None
        )
        if function is None:
            return parse_reply(text, k, cut_off=cut_off)
        move = move_from_call(function.name, function.arguments, k=k)
        if cut_off and move.error is Outcome.UNREADABLE_REPLY:
            move = Move(None, Outcome.REPLY_CUT_OFF)
        call = json.dumps({"name": function.name, "arguments": function.arguments})
        return move._replace(reply=f"{text}\n{call}".strip(), content=text)

    def _request(self, messages: list[Message], k: int | None, length: int, seed: int = 0) -> Any:
        """Send a chat, with the tools if `k` is given. A wrong key or name ends the whole run."""
        arguments: dict[str, Any] = {self._length_field: length} | ({"tools": tool_schemas(k)} if k else {})
        wire: Any = [_on_the_wire(message) for message in messages]
        try:
            response = self._client.chat.completions.create(
                model=self.name, messages=wire, temperature=self._options.temperature, seed=seed, **arguments
            )
        except (openai.AuthenticationError, openai.PermissionDeniedError) as error:
            raise InputError(
                f"the endpoint refused the key in {self._options.api_key_env} (HTTP {error.status_code})."
            ) from None
        except openai.NotFoundError as error:
            raise InputError(
                f"{self._public_url} has no model {self.name}; check both. {self._explain(error)}"
            ) from None
        except openai.BadRequestError as error:
            if (
                "max_tokens" in arguments
                and "max_completion_tokens" in _text(error)
                and not _TOO_LONG.search(_text(error))
            ):
                self._length_field = "max_completion_tokens"
                return self._request(messages, k, length, seed)
            raise
        except json.JSONDecodeError as error:
            raise _Malformed("the response is not JSON") from error
        choices = getattr(response, "choices", None)
        if (
            not choices
            or choices[0].message is None
            or not isinstance(choices[0].message.content, str | None)
        ):
            raise _Malformed("the response holds no message")
        return response

    def _check_template(self) -> None:
        """Choose the chat style. If the endpoint is down now, a later episode tries again."""
        with self._lock:
            if self.prompt is not None:
                return

            def size(messages: list[Message], k: int | None = 3) -> int:
                usage = self._request(messages, k, 16).usage
                return (usage and usage.prompt_tokens) or 0

            plain = conversation(sample_episode(), plain=True)
            try:
                size(plain, None)
            except _REFUSED as error:
                raise InputError(
                    f"the endpoint rejects a plain chat with {self.name}: {self._explain(error)}"
                ) from None
            try:
                dropped = dropped_parts(size, plain=False)
                reason = f"drops the {' and '.join(dropped)}" if dropped else None
            except (*_REFUSED, openai.InternalServerError) as error:
                # Some servers answer 500 when a template raises. That differs from an outage
                # in that a plain chat still works, and the same chat with tools fails again.
                dropped, reason = [], f"rejects the chat (HTTP {error.status_code})"
                if isinstance(error, openai.InternalServerError):
                    size(plain, None)
                    if not self._fails_with_tools():
                        raise
            if len(dropped) == 3:
                self.prompt, self.notes = (
                    "tools",
                    ["The endpoint does not count prompt tokens, so its template is unchecked."],
                )
            else:
                self.prompt, self.notes = ("plain", [fallback_note(reason)]) if reason else ("tools", [])

    def _fails_with_tools(self) -> bool:
        try:
            self._request(conversation(sample_episode(), plain=False), 3, 16)
        except openai.InternalServerError as error:
            return error.status_code == 500
        return False

    def _explain(self, error: Exception) -> str:
        text = _text(error).replace(self._key, "***") if self._key else _text(error)
        return first_line(Exception(text or type(error).__name__))


def _text(error: Exception) -> str:
    """The error with what the server said, which the client's own message may leave out."""
    if isinstance(error, openai.APIStatusError):
        return f"HTTP {error.status_code} {' '.join(error.response.text.split())}"
    return str(error)


def _on_the_wire(message: Message) -> Message:
    """The API wants arguments as a JSON string, and no name on a tool result."""
    message = {key: value for key, value in message.items() if key != "name"}
    if "tool_calls" in message:
        message["tool_calls"] = [
            call | {"function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
    return message
