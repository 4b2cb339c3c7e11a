"""A model behind an OpenAI-compatible endpoint.

Its template cannot be rendered, so a few short requests show whether the prompt's token count grows with
each part of a chat. A count that stops growing in a game means that the server drops early turns.
"""

import json
import re
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import openai

from agents.endpoints.client import ChatClient, Failure, Reply
from agents.endpoints.secrets import without_secrets
from agents.options import AgentOptions
from agents.rollouts import Act, Agent, Description
from tree_tasks.errors import InputError, first_line
from tree_tasks.game.episode import Episode, Rules
from tree_tasks.game.moves import Move
from tree_tasks.interfaces import UPDOWN
from tree_tasks.interfaces.loading import load_interface
from tree_tasks.storage.files import JsonObject
from tree_tasks.text.calls import read_call
from tree_tasks.text.faults import Cause, move_after, unless_our_limit
from tree_tasks.text.messages import Message, with_json_arguments
from tree_tasks.text.prompts import (
    MARKER,
    conversation,
    dropped_parts,
    fallback_note,
    sample_episode,
    without_markup,
)
from tree_tasks.text.replies import read_reply

_UNFILTERED = {"repetition_penalty": 1.0, "min_p": 0.0, "top_k": -1}
"""Servers apply a model's own settings unless told not to. These are outside OpenAI's specification."""
_SIGNED = (
    "extra_content",
    "reasoning_details",
    "thinking_blocks",
    "thought_signature",
    "provider_specific_fields",
)
_REASONING = ("reasoning_content", "reasoning")
_NEEDS_REASONING = "The provider requires the model's reasoning, so it is sent back."
_UNCHECKED = "The endpoint does not count prompt tokens, so its template is unchecked."
_TRAINED = "The chat template drops the rules and the tools, but the model calls the tools without them."
_TRUNCATES = "The server silently drops early turns of long chats; those episodes are endpoint errors."


@dataclass
class _History:
    """What the endpoint has said in one episode."""

    replies: list[Reply | None] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)


class EndpointAgent(Agent):
    """A failure that is not the model's ends the episode as an endpoint error, outside every rate."""

    batch_size = 1

    def __init__(self, name: str, options: AgentOptions) -> None:
        self.name = name
        self.concurrency = options.concurrency
        self._options = options
        self._client = ChatClient(name, options)
        self._briefing = options.briefing()
        self.interface = load_interface(options.interface)
        self._own = dict(options.request_fields or {})
        if options.chat_template_kwargs:
            self._own["chat_template_kwargs"] = options.chat_template_kwargs
        sampling = {
            "do_sample": options.temperature > 0,
            "top_k": 0,
            "min_p": None,
            "repetition_penalty": 1.0,
        }
        # A server may refuse any of these. The least needed come first.
        self._optional = {"generation_config": json.dumps(sampling), **_UNFILTERED, "top_p": 1.0, "seed": 0}
        if options.max_new_tokens:
            self._optional["max_tokens"] = options.max_new_tokens
        self._optional["temperature"] = options.temperature
        self._users_limit = (
            options.max_new_tokens or self._own.get("max_tokens") or self._own.get("max_completion_tokens")
        )
        self._sent = [name for name in self._optional if name not in self._own]
        self._sample_rules = sample_episode(0, self.interface).rules
        self._lock = threading.Lock()
        self.prompt: str | None = None
        """`tools` or `plain`, once the endpoint has answered the template check."""
        self.notes: list[str] = []
        try:
            self._check_template()
        except Failure as failure:
            if type(failure.__cause__) is openai.APIConnectionError:
                raise InputError(f"cannot connect to {self._client.url}; is the server running?") from None

    @property
    def billed_tokens(self) -> int | None:  # type: ignore[override]
        return self._client.billed

    def describe(self) -> Description:
        fields = self._fields(self._sent, "drawn for each request")
        refused = sorted(self._optional.keys() - fields.keys())
        described = {
            "source": "endpoint",
            "base_url": self._client.url,
            "mode": "generate",
            "prompt": self.prompt,
            "temperature": fields.get("temperature") if self.prompt else None,
            "max_new_tokens": self._options.max_new_tokens,
            **self._options.prompt_settings(),
            "sent_fields": fields if self.prompt else None,
            "refused_fields": refused if self.prompt else None,
            "notes": list(self.notes) if self.prompt else None,
        }
        return without_secrets(described)

    def first_prompt(self, episode: Episode) -> str | None:
        messages = conversation(
            episode.default_to(self.interface), plain=self.prompt == "plain", briefing=self._briefing
        )
        chat = self._chat(messages, episode.rules)
        return json.dumps(chat, indent=1, ensure_ascii=False) if self.prompt else None

    def begin(self, episodes: Sequence[Episode]) -> Act:
        histories = [_History() for _ in episodes]

        def move(row: int) -> Move:
            return unless_our_limit(self._move(episodes[row], histories[row]), users_limit=self._users_limit)

        return lambda live: list(map(move, live))

    def _move(self, episode: Episode, history: _History) -> Move:
        interface = episode.interface
        view = episode.view()
        seed = episode.stream.below(2**31)
        reply = None
        try:
            self._check_template()
            reply = self._ask(episode, history, seed)
        except Failure as failure:
            return move_after(failure.cause, first_line(failure), failure.attempt, interface, view)
        finally:
            history.replies.append(reply)
        episode.prompt_tokens += reply.prompt_tokens
        episode.reply_tokens += reply.reply_tokens
        episode.cached_tokens += reply.cached_tokens
        episode.reasoning_tokens += reply.reasoning_tokens
        episode.served_by = tuple(dict.fromkeys([*episode.served_by, reply.served_by]))
        if reply.call is None:
            return read_reply(reply.text, interface, view, cut_off=reply.cut_off)
        call = {key: reply.call["function"].get(key) for key in ("name", "arguments")}
        move = read_call(call["name"], call["arguments"], interface, view, cut_off=reply.cut_off)
        return move._replace(reply=f"{reply.text}\n{json.dumps(call)}".strip(), content=reply.text)

    def _ask(self, episode: Episode, history: _History, seed: int) -> Reply:
        plain = self.prompt == "plain"
        returning = _NEEDS_REASONING in self.notes
        messages = conversation(episode, plain=plain, briefing=self._briefing)
        earlier = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for index, reply in zip(reversed(earlier), reversed(history.replies), strict=False):
            if reply:
                _return_reasoning(reply, *messages[index : index + 2], text_too=returning)
        try:
            reply = self._send(messages, episode.rules, seed)
        except Failure as failure:
            if failure.cause is not Cause.NEEDS_REASONING or returning:
                raise
            self._note(_NEEDS_REASONING)
            return self._ask(episode, history, seed)
        history.sizes.append(reply.prompt_tokens)
        *before, growth = [0, *(later - size for size, later in pairwise(history.sizes))]
        if before and reply.prompt_tokens and 2 * growth <= max(min(before[1:], default=0), 0):
            # The prompt has hardly grown. If a longer first observation changes nothing, that was dropped.
            messages[0 if plain else 1]["content"] += MARKER
            size = self._size(messages, episode.rules)
            if abs(size - reply.prompt_tokens) < 10 and _UNCHECKED not in self.notes:
                self._note(_TRUNCATES)
                raise Failure(
                    f"the server cut the prompt to {reply.prompt_tokens:,} tokens; enlarge its context"
                )
        return reply

    def _note(self, note: str) -> None:
        self.notes = list(dict.fromkeys([*self.notes, note]))

    def _chat(self, messages: list[Message], rules: Rules | None) -> JsonObject:
        """The API wants arguments as a JSON string, and no name on a tool result. `rules` give the tools."""
        wire = [
            {key: value for key, value in each.items() if key != "name"}
            for each in without_markup(with_json_arguments(messages), rules)
        ]
        return {"messages": wire} | (
            {"tools": rules.interface.tools(rules.k)} if rules and self.prompt != "plain" else {}
        )

    def _sample_chat(self, moves: int = 2, *, plain: bool = False) -> list[Message]:
        return conversation(sample_episode(moves, self.interface), plain=plain)

    def _fields(self, names: list[str], seed: int | str) -> JsonObject:
        values = self._optional | {"seed": seed, "max_completion_tokens": self._options.max_new_tokens}
        return {name: values[name] for name in names} | self._own

    def _send(self, messages: list[Message], rules: Rules | None, seed: int = 0) -> Reply:
        """Until the check is over, a field that the server refuses is left out from then on."""
        names = self._sent
        while True:
            try:
                reply = self._client.send(self._chat(messages, rules) | self._fields(names, seed))
            except Failure as failure:
                if failure.cause in (Cause.BAD_CALL, Cause.REPLY_TOO_LONG):
                    self._sent = names
                fewer = _without_refused(names, str(failure), guess=rules is None and failure.status != 404)
                if self.prompt or failure.cause is not Cause.REFUSED or fewer == names:
                    raise
                names = fewer
            else:
                self._sent = names
                return reply

    def _size(self, messages: list[Message], rules: Rules | None) -> int:
        """The prompt's tokens, or 0 if the server does not say."""
        try:
            return self._send(messages, rules).prompt_tokens
        except Failure as failure:
            if failure.cause not in (Cause.BAD_CALL, Cause.REPLY_TOO_LONG):
                raise
            return 0

    def _check_template(self) -> None:
        """Choose the chat style. If the endpoint is down now, a later episode tries again."""
        with self._lock:
            if self.prompt is None:
                self._check_plain_chat()
                self.prompt, self.notes = self._choose_chat()
                for name in sorted({"seed", "temperature"} - {*self._sent, *self._own}):
                    self._note(f"The server refuses a {name}, so none is sent.")

    def _check_plain_chat(self) -> None:
        try:
            self._size(self._sample_chat(0, plain=True), None)
        except Failure as failure:
            if failure.cause is Cause.OUTAGE:
                raise
            cause = (
                f"{self._client.url} has no model {self.name}; check both." if failure.status == 404 else None
            )
            cause = cause or f"the endpoint rejects a plain chat with {self.name}:"
            raise InputError(f"{cause} {first_line(failure)}") from None

    def _choose_chat(self) -> tuple[str, list[str]]:
        sizes: list[int] = []

        def size(messages: list[Message]) -> int:
            sizes.append(self._size(messages, self._sample_rules))
            return sizes[-1]

        try:
            dropped = dropped_parts(size, self.interface, plain=False)
            if "rules" in dropped and "results" not in dropped and self._calls_untold():
                if self.interface is not UPDOWN:
                    raise InputError(
                        f"{self.name} is never shown the rules or the tools, so it cannot read the "
                        f"interface {self.interface.name}."
                    )
                return "tools", [_TRAINED]
        except Failure as failure:
            if failure.cause is Cause.NEEDS_REASONING:  # The check's chat is made up, and has none.
                return "tools", [_NEEDS_REASONING]
            if failure.cause is Cause.OUTAGE and not self._template_raises(failure):
                raise
            if re.search("|".join(["schema", *map(re.escape, self._own)]), str(failure), re.I):
                raise InputError(f"the endpoint rejects a chat with tools: {first_line(failure)}") from None
            return "plain", [
                f"The game is played in plain turns, since tools got the answer {first_line(failure)}"
            ]
        if len(dropped) == 3 or not all(sizes):
            return "tools", [_UNCHECKED]
        return ("plain", [fallback_note(f"drops the {' and '.join(dropped)}")]) if dropped else ("tools", [])

    def _calls_untold(self) -> bool:
        """Whether it calls a tool though its template drops the tools too, as a compact agent does."""
        chat = self._sample_chat()
        told, untold = (self._send(chat, rules) for rules in (self._sample_rules, None))
        return told.prompt_tokens == untold.prompt_tokens and told.call is not None

    def _template_raises(self, failure: Failure) -> bool:
        """Some servers then answer 500. Unlike in an outage, a plain chat works, and tools fail again."""
        if failure.status == 500:
            self._check_plain_chat()
            try:
                self._size(self._sample_chat(), self._sample_rules)
            except Failure as again:
                return again.status == 500
        return False


def _without_refused(names: list[str], error: str, *, guess: bool) -> list[str]:
    """The fields to try next. If the error names none, `guess` leaves out those outside the specification."""
    named = next((name for name in names if re.search(rf"\b{name}\b", error)), None)
    if named == "max_tokens":
        return (
            [name.replace(named, "max_completion_tokens") for name in names]
            if "max_completion_tokens" in error
            else names
        )
    unusual = ("generation_config", *_UNFILTERED) if guess else ()
    return [
        name
        for name in names
        if name not in ([named] if named != "max_completion_tokens" and named else unusual)
    ]


def _return_reasoning(reply: Reply, message: Message, result: Message, *, text_too: bool) -> None:
    """Signatures always go back. Text goes only on demand, since a local model's history has none."""
    kept = (*_SIGNED, *_REASONING) if text_too else _SIGNED
    message.update({key: value for key in kept if (value := reply.message.get(key)) is not None})  # type: ignore[typeddict-item]
    if reply.call and "tool_calls" in message:
        signed = {key: value for key in _SIGNED if (value := reply.call.get(key))}
        if (signed or message.keys() & set(kept)) and reply.call.get("id"):
            signed["id"] = result["tool_call_id"] = reply.call["id"]
        message["tool_calls"][0].update(signed)
