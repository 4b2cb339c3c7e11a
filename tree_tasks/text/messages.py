"""An episode as chat messages, or as one compact line, in the words of an interface."""

import json
from typing import NotRequired, TypedDict

from tree_tasks.game.episode import Episode
from tree_tasks.game.transcript import Transcript
from tree_tasks.interfaces import UPDOWN, Call, Tool, View
from tree_tasks.interfaces.loading import InterfaceInput, load_interface
from tree_tasks.storage.files import JsonObject


class Message(TypedDict):
    role: str
    content: str
    tool_calls: NotRequired[list[JsonObject]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]


def rules_text(k: int, *, lenient: bool = False) -> str:
    """The rules of the default interface, in words."""
    return UPDOWN.rules(k, lenient, False)


def tool_schemas(k: int) -> list[Tool]:
    """The tools of the default interface, in the JSON schema that chat templates and endpoints take."""
    return UPDOWN.tools(k)


def call_at(episode: Transcript, turn: int) -> Call | None:
    """The call that was made at that turn, unless the reply named no action."""
    action = episode.steps[turn].move.action
    return (
        None if action is None else episode.interface.write(action, episode.view(turn % len(episode.steps)))
    )


def move_text(episode: Transcript, turn: int) -> str:
    """The call, or the reply itself where it named no action."""
    return str(call_at(episode, turn) or episode.steps[turn].move.reply or "")


def observation_text(episode: Transcript, turn: int) -> str:
    return episode.interface.observation(episode.view(turn))


def result_text(episode: Transcript, turn: int, view: View | None = None) -> str:
    """What the tool returns at that turn, or at -1 the last. A refused move gets its reason first.

    `view` is shown in place of the node that the move led to.
    """
    interface = episode.interface
    error = episode.steps[turn].error
    seen = interface.show(view or episode.view(turn % len(episode.steps) + 1))
    return f"error: {interface.refusals[error]}. {seen}" if error else seen


def turn_messages(turn: int, call: Call | None, content: str, result: str) -> list[Message]:
    """A call and its result or, without a call, plain assistant and user turns."""
    if call is None:
        return [{"role": "assistant", "content": content}, {"role": "user", "content": result}]
    call_id = f"c{turn:08d}"  # Mistral's templates insist on nine letters or digits.
    function = {"name": call.name, "arguments": dict(call.arguments)}
    return [
        {
            "role": "assistant",
            "content": content,
            "tool_calls": [{"id": call_id, "type": "function", "function": function}],
        },
        {"role": "tool", "name": call.name, "tool_call_id": call_id, "content": result},
    ]


def chat_messages(
    episode: Episode, *, plain: bool = False, interface: InterfaceInput = None
) -> list[Message]:
    """The episode as a Hugging Face chat with tool calls, or as `plain` user and assistant turns."""
    episode = episode.shown_in(load_interface(interface)) if interface else episode
    messages: list[Message] = [{"role": "user", "content": observation_text(episode, 0)}]
    for turn, (move, _, _) in enumerate(episode.steps):
        call = None if plain else call_at(episode, turn)
        content = move.content if call else move.reply or move_text(episode, turn)
        messages += turn_messages(turn, call, content, result_text(episode, turn))
    return messages


def with_json_arguments(messages: list[Message]) -> list[Message]:
    """Each call's arguments as text, as endpoints and a few templates want them."""

    def as_text(call: JsonObject) -> JsonObject:
        return call | {
            "function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        }

    return [
        {**each, "tool_calls": list(map(as_text, each["tool_calls"]))} if "tool_calls" in each else each
        for each in messages
    ]


def compact_transcript(episode: Episode, *, interface: InterfaceInput = None) -> str:
    """The episode as one line, such as `open n17 down(2) dead_end n42 up() open n17 down(3) goal n7`."""
    episode = episode.shown_in(load_interface(interface)) if interface else episode
    parts = [observation_text(episode, 0)]
    for turn in range(len(episode.steps)):
        parts += [move_text(episode, turn), result_text(episode, turn)]
    return " ".join(parts)
