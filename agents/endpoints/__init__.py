"""A model behind an OpenAI-compatible endpoint.

Its template cannot be rendered, so a few short requests show whether the prompt's token count grows with
each part of a chat. A count that stops growing in a game means that the server drops early turns.
"""

import json
import re
import threading
from collections.abc import Sequence
from itertools import pairwise

import openai

from agents.endpoints.client import ChatClient, EndpointReply
from agents.options import AgentOptions, without_secrets
from agents.rollouts import Act, Agent, Description
from tree_tasks import Episode, InputError, Move, Outcome
from tree_tasks.errors import first_line
from tree_tasks.game.episode import Rules
from tree_tasks.game.memory import OWN
from tree_tasks.interfaces.base import UPDOWN, quoted
from tree_tasks.interfaces.loading import load_interface
from tree_tasks.storage.files import JsonObject
from tree_tasks.text.prompts import (
    MARKER,
    Message,
    conversation,
    dropped_parts,
    fallback_note,
    sample_episode,
    with_json_arguments,
    without_markup,
)
from tree_tasks.text.replies import (
    FailureCause,
    RequestError,
    excuse_default_limit,
    read_answer,
)

_UNFILTERED = {"repetition_penalty": 1.0, "min_p": 0.0, "top_k": -1}
"""Servers apply a model's own settings unless told not to. These are outside OpenAI's specification."""
_SIGNATURES = (
    "extra_content",
    "reasoning_details",
    "thinking_blocks",
    "thought_signature",
    "provider_specific_fields",
)
_NEEDS_REASONING = "The provider requires the model's reasoning, so it is sent back."
_UNTOLD = "The chat template drops the rules and the tools, but the model calls the tools without them."
_UNCHECKED = "The endpoint does not count prompt tokens, so its template is unchecked."

_Replies = dict[int, EndpointReply]
"""What the endpoint answered in an episode, by the turn of the reply's first move."""


class EndpointAgent(Agent):
    """A model that a server runs. A failure that is not the model's ends the game outside every rate."""

    batch_size = 1

    def __init__(self, name: str, options: AgentOptions) -> None:
        """Make a client and probe the server. Raise `InputError` if it is unreachable or rejects a chat.

        After any other outage, the first episode probes it again.
        """
        self.name = name
        self.concurrency = options.concurrency
        self.interface = load_interface(options.interface)
        self.prompt: str | None = None
        """`tools` or `plain`, once the endpoint has answered the check."""
        self._notes: list[str] = []
        self._options = options
        self._briefing = options.briefing()
        self._client = ChatClient(options)
        self._lock = threading.Lock()
        self._user_fields = dict(options.request_fields or {})
        if options.chat_template_kwargs:
            self._user_fields["chat_template_kwargs"] = options.chat_template_kwargs
        self._fields = _sampling_fields(options)
        """Those of our own fields that the server has not refused."""
        try:
            self._check_server()
        except RequestError as error:  # In an outage, a later episode tries again.
            if type(error.__cause__) is openai.APIConnectionError:
                raise InputError(f"cannot connect to {self._client.url}; is the server running?") from None

    @property
    def billed_tokens(self) -> int | None:  # type: ignore[override]
        return self._client.billed

    def describe(self) -> Description:
        """Return what results record about the endpoint and its settings, without secrets.

        What is learned from the server, such as the fields that it takes, is None until it has answered.
        """
        sent = self._fields | self._user_fields
        learned = {
            "prompt": self.prompt,
            "temperature": sent.get("temperature"),
            "sent_fields": sent,
            "refused_fields": sorted(_sampling_fields(self._options).keys() - sent.keys()),
            "notes": list(dict.fromkeys(self._notes)),
        }
        return without_secrets(
            {
                "source": "endpoint",
                "base_url": self._client.url,
                "mode": "generate",
                "max_new_tokens": self._options.max_new_tokens,
                **self._options.prompt_settings(),
                **(learned if self.prompt else dict.fromkeys(learned)),
            }
        )

    def first_prompt(self, episode: Episode) -> str | None:
        """Return the first request's messages and tools as JSON, or None until the server is checked."""
        chat = self._chat(self._messages(episode.default_to(self.interface)), episode.rules)
        return json.dumps(chat, indent=1, ensure_ascii=False) if self.prompt else None

    def begin(self, episodes: Sequence[Episode]) -> Act:
        """Return the function that asks the endpoint for each running episode's move.

        A reply that is cut off by a limit which the user did not set leaves its episode unscored.
        """
        replies: list[_Replies] = [{} for _ in episodes]
        own = self._user_fields
        limit = self._options.max_new_tokens or own.get("max_tokens") or own.get("max_completion_tokens")
        return lambda live: [
            excuse_default_limit(self._move(episodes[row], replies[row]), users_limit=limit) for row in live
        ]

    def _move(self, episode: Episode, replies: _Replies) -> Move:
        """Request the next move, add the reply to `replies`, and add its tokens to the episode's.

        A `RequestError` becomes a move that carries the failure. A model that needs `forget` and is never
        shown it gets the outcome `UNABLE`, with no request.
        """
        interface, view = episode.interface, episode.view()
        if episode.memory.kind == OWN and _UNTOLD in self._notes:
            return Move(None, Outcome.UNABLE, "It is never shown the tool forget().")
        seed = episode.stream.below(2**31)
        try:
            self._check_server()
            reply = self._next_reply(episode, replies, seed)
        except RequestError as error:
            return error.move(interface, view)
        replies[len(episode.steps)] = reply
        episode.prompt_tokens += reply.prompt_tokens
        episode.reply_tokens += reply.reply_tokens
        episode.cached_tokens += reply.cached_tokens
        episode.reasoning_tokens += reply.reasoning_tokens
        episode.served_by = tuple(dict.fromkeys([*episode.served_by, reply.served_by]))
        calls = [(call["function"].get("name"), call["function"].get("arguments")) for call in reply.calls]
        move = read_answer(reply.endings, reply.text, calls, interface, view)._replace(
            reasoning=reply.reasoning
        )
        if not calls:
            return move
        written = [reply.text, *(quoted({"name": name, "arguments": arguments}) for name, arguments in calls)]
        return move._replace(reply=move.reply or "\n".join(written).strip(), content=reply.text)

    def _next_reply(self, episode: Episode, replies: _Replies, seed: int) -> EndpointReply:
        """Send the episode's chat and return the reply. Raise `RequestError` if early turns were dropped.

        If the provider demands the model's earlier reasoning, the chat is sent again with it, as are all
        later ones.
        """
        with_text = _NEEDS_REASONING in self._notes
        messages = self._messages(episode)
        shown = episode.shown_turns
        places = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        for index, turn in zip(places, shown, strict=True):
            if turn in replies:
                _restore_reasoning(replies[turn], *messages[index : index + 2], with_text=with_text)
        try:
            reply = self._send(self._chat(messages, episode.rules), self._fields, seed)
        except RequestError as error:
            if error.cause is not FailureCause.NEEDS_REASONING or with_text:
                raise
            self._notes.append(_NEEDS_REASONING)
            return self._next_reply(episode, replies, seed)
        size = reply.prompt_tokens
        is_whole = len(shown) == len(episode.steps)  # Under a limited memory, it stops growing by design.
        if size and is_whole and _has_stalled(replies | {len(shown): reply}):
            # If a longer first observation changes nothing, the server dropped it.
            messages[0 if self.prompt == "plain" else 1]["content"] += MARKER
            longer = self._probe(messages, episode.rules).prompt_tokens
            if abs(longer - size) < 10 and _UNCHECKED not in self._notes:
                self._notes.append(
                    "The server silently drops early turns of long chats; those episodes are endpoint errors."
                )
                raise RequestError(f"the server cut the prompt to {size:,} tokens; enlarge its context")
        return reply

    def _messages(self, episode: Episode) -> list[Message]:
        """Return the episode so far as a chat, in plain turns if the server needs those."""
        return conversation(episode, plain=self.prompt == "plain", briefing=self._briefing)

    def _chat(self, messages: list[Message], rules: Rules | None) -> JsonObject:
        """Return a request's `messages`, and the `tools` of the rules unless the game is in plain turns.

        The API wants arguments as a JSON string, and no name on a tool result.
        """
        chat: JsonObject = {
            "messages": [
                {key: value for key, value in message.items() if key != "name"}
                for message in without_markup(with_json_arguments(messages), rules)
            ]
        }
        if rules and self.prompt != "plain":
            chat["tools"] = rules.interface.tools(rules.k)
        return chat

    def _send(self, chat: JsonObject, fields: JsonObject, seed: int = 0) -> EndpointReply:
        """Send a chat with `fields` and the user's own, and return the reply. `seed` fills a seed field."""
        seeded = fields | {"seed": seed} if "seed" in fields else fields
        return self._client.send({"model": self.name} | chat | seeded | self._user_fields)

    def _probe(self, messages: list[Message], rules: Rules | None) -> EndpointReply:
        """Send a chat that only tests the server. Return the reply, which is empty if the model spoils it.

        Until the check is over, a field that the server refuses is left out from then on, and the chat is
        sent again.
        """
        fields = self._fields
        while True:
            try:
                reply = self._send(self._chat(messages, rules), fields)
                break
            except RequestError as error:
                if error.cause in (FailureCause.BAD_CALL, FailureCause.REPLY_TOO_LONG):
                    reply = EndpointReply({})
                    break
                fewer = _without_refused(fields, str(error), guess=rules is None and error.status != 404)
                if self.prompt or error.cause is not FailureCause.REFUSED or fewer == fields:
                    raise
                fields = fewer
        self._fields = fields
        return reply

    def _check_server(self) -> None:
        """Learn, once, which fields the server takes and whether the game can be played with tools."""
        with self._lock:
            if self.prompt:
                return
            self.prompt, self._notes = self._choose_prompt()
            for name in sorted({"seed", "temperature"} - {*self._fields, *self._user_fields}):
                self._notes.append(f"The server refuses a {name}, so none is sent.")

    def _require_plain_chat(self) -> None:
        """Raise `InputError` if the server refuses even a chat without tools."""
        try:
            self._probe(conversation(sample_episode(0, self.interface), plain=True), None)
        except RequestError as error:
            if error.cause is FailureCause.OUTAGE:
                raise
            problem = f"the endpoint rejects a plain chat with {self.name}:"
            if error.status == 404:
                problem = f"{self._client.url} has no model {self.name}; check both."
            raise InputError(f"{problem} {first_line(error)}") from None

    def _choose_prompt(self, *, is_retry: bool = False) -> tuple[str, list[str]]:
        """Probe the server, and return `tools` or `plain` as the way to play, with notes for the results.

        It is `plain` if the server refuses tools, gives them a 500 twice, or is seen to drop a part of the
        chat that the model needs. It raises `InputError` if the model cannot play at all.
        """
        self._require_plain_chat()
        episode = sample_episode(2, self.interface)
        replies: list[EndpointReply] = []

        def size(messages: list[Message], rules: Rules | None = episode.rules) -> int:
            """Return the tokens that the server counts in a chat, with the tools of the `rules`."""
            replies.append(self._probe(messages, rules))
            return replies[-1].prompt_tokens

        try:
            dropped = dropped_parts(size, self.interface, plain=False)
            whole = replies[0]
            needs_no_rules = "rules" in dropped and "results" not in dropped and whole.calls
            if needs_no_rules and size(conversation(episode, plain=False), None) == whole.prompt_tokens:
                if self.interface is not UPDOWN:  # It is an agent in the compact format.
                    raise InputError(
                        f"{self.name} is never shown the rules or the tools, so it cannot read the "
                        f"interface {self.interface.name}."
                    )
                return "tools", [_UNTOLD]
        except RequestError as error:
            if error.cause is FailureCause.NEEDS_REASONING:  # The check's chat is made up, and has none.
                return "tools", [_NEEDS_REASONING]
            if error.status == 500 and not is_retry:
                return self._choose_prompt(is_retry=True)
            if error.cause is FailureCause.OUTAGE and error.status != 500:
                raise
            answer = first_line(error)
            return "plain", [f"The game is played in plain turns, since tools got the answer {answer}"]
        if len(dropped) == 3 or not all(reply.prompt_tokens for reply in replies):
            return "tools", [_UNCHECKED]
        if dropped:
            return "plain", [fallback_note(f"drops the {' and '.join(dropped)}")]
        return "tools", []


def _sampling_fields(options: AgentOptions) -> JsonObject:
    """Return a request's sampling fields: the temperature, a seed, any limit on replies, and all filters off.

    The least needed come first. Those that the user's `request_fields` set are left out.
    """
    config = {"do_sample": options.temperature > 0, "top_k": 0, "min_p": None, "repetition_penalty": 1.0}
    fields = {
        "generation_config": json.dumps(config),
        **_UNFILTERED,
        "top_p": 1.0,
        "seed": "drawn for each request",
    }
    if options.max_new_tokens:
        fields["max_tokens"] = options.max_new_tokens
    fields["temperature"] = options.temperature
    return {name: value for name, value in fields.items() if name not in (options.request_fields or ())}


def _without_refused(fields: JsonObject, error: str, *, guess: bool) -> JsonObject:
    """Return the fields without the one that the error names. A limit on replies is only ever renamed.

    If the error names none, `guess` leaves out those outside the specification.
    """
    fields = dict(fields)
    named = next((name for name in fields if re.search(rf"\b{name}\b", error)), None)
    if named == "max_tokens" and "max_completion_tokens" in error:
        fields["max_completion_tokens"] = fields.pop(named)
    elif named and not named.endswith("_tokens"):
        del fields[named]
    elif guess and not named:
        for name in ("generation_config", *_UNFILTERED):
            fields.pop(name, None)
    return fields


def _has_stalled(replies: _Replies) -> bool:
    """Return whether the last prompt grew by at most half as many tokens a turn as the slowest before it.

    With only two replies, it must not have grown at all. With fewer, the answer is False.
    """
    growth = [
        (replies[later].prompt_tokens - replies[turn].prompt_tokens) / (later - turn)
        for turn, later in pairwise(replies)
    ]
    return bool(growth) and 2 * growth[-1] <= max(min(growth[:-1], default=0), 0)


def _restore_reasoning(reply: EndpointReply, message: Message, result: Message, *, with_text: bool) -> None:
    """Copy the reply's signed reasoning into the message that stands for it in the chat.

    The reasoning's text goes back only `with_text`, since a local model's history has none.
    """
    keys = (*_SIGNATURES, "reasoning_content", "reasoning") if with_text else _SIGNATURES
    reasoning = {key: value for key in keys if (value := reply.message.get(key)) is not None}
    message.update(reasoning)  # type: ignore[typeddict-item]
    if reply.calls and "tool_calls" in message:
        call = reply.calls[0]
        signed = {key: value for key in _SIGNATURES if (value := call.get(key))}
        if (signed or reasoning) and call.get("id"):
            signed["id"] = result["tool_call_id"] = call["id"]
        message["tool_calls"][0].update(signed)
