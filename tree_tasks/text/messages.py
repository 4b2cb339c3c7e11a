"""Episodes as text: tool schemas, chat messages, the compact transcript and the rules in words."""

import json
from typing import Any

from tree_tasks.rules import UP, Episode, Outcome, Step

Message = dict[str, Any]

_ERRORS = {
    Outcome.REPEATED_MOVE: "you already made that move at this node",
    Outcome.DOWN_AT_LEAF: "a dead end has no children",
    Outcome.UP_AT_ROOT: "the root has no parent",
    Outcome.NO_SUCH_ACTION: "there is no such tool or child",
    Outcome.UNREADABLE_REPLY: "the reply held no tool call",
    Outcome.REPLY_CUT_OFF: "the reply was too long",
}


def action_text(action: int) -> str:
    return "up()" if action == UP else f"down({action})"


def move_text(step: Step) -> str:
    """The action, or the reply itself where it named none."""
    move = step.move
    return (move.reply or "") if move.action is None else action_text(move.action)


def error_text(step: Step) -> str:
    return f"error: {_ERRORS[step.error]}." if step.error else ""


def result_text(episode: Episode, number: int) -> str:
    """What the tool returns at that step, or at -1 the last. A refused move gets its reason first."""
    number %= len(episode.steps)
    return f"{error_text(episode.steps[number])} {episode.observations[number + 1]}".lstrip()


def rules_text(k: int, *, lenient: bool = False) -> str:
    """The rules for models that were not trained on the task.

    They name the tools in words, because some templates and servers drop the schemas.
    """
    penalty = "wastes a step" if lenient else "loses the game"
    return (
        f"Find the goal in a hidden tree. You start at the root. Every node has {k} children or "
        "none, and one leaf is the goal. You see only the status and name of your current node: "
        "open (it has children), dead_end (a leaf) or goal.\n"
        f"Each turn, call exactly one tool: down(child) moves to that child, from down(1) to "
        f"down({k}), and up() moves to the parent.\n"
        f"An illegal move {penalty}: up at the root, down at a dead end, or a move you already "
        "made at the same node. So go up only when no child is left to try."
    )


def tool_schemas(k: int) -> list[dict[str, Any]]:
    """The two tools, in the JSON schema that chat templates and endpoints take."""

    def tool(name: str, description: str, **properties: dict[str, Any]) -> dict[str, Any]:
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        function = {"name": name, "description": description, "parameters": parameters}
        return {"type": "function", "function": function}

    child = {"type": "integer", "description": f"Which child, from 1 to {k}."}
    return [
        tool("down", "Move to a child of the current node.", child=child),
        tool("up", "Move to the parent of the current node."),
    ]


def turn_messages(number: int, action: int | None, content: str, result: str) -> list[Message]:
    """A call and its result or, without an action, plain assistant and user turns."""
    if action is None:
        return [{"role": "assistant", "content": content}, {"role": "user", "content": result}]
    name, arguments = ("up", {}) if action == UP else ("down", {"child": action})
    call_id = f"c{number:08d}"  # Mistral's templates insist on nine letters or digits.
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return [
        {"role": "assistant", "content": content, "tool_calls": [call]},
        {"role": "tool", "name": name, "tool_call_id": call_id, "content": result},
    ]


def chat_messages(episode: Episode, *, plain: bool = False) -> list[Message]:
    """The episode as a Hugging Face chat with tool calls, or as `plain` user and assistant turns."""
    messages: list[Message] = [{"role": "user", "content": str(episode.observations[0])}]
    for number, step in enumerate(episode.steps):
        action = None if plain else step.move.action
        content = step.move.reply or move_text(step) if action is None else step.move.content
        messages += turn_messages(number, action, content, result_text(episode, number))
    return messages


def with_json_arguments(messages: list[Message]) -> list[Message]:
    """Each call's arguments as text, as endpoints and a few templates want them."""

    def as_text(call: Message) -> Message:
        return call | {
            "function": call["function"] | {"arguments": json.dumps(call["function"]["arguments"])}
        }

    return [
        each | {"tool_calls": list(map(as_text, each["tool_calls"]))} if "tool_calls" in each else each
        for each in messages
    ]


def compact_transcript(episode: Episode) -> str:
    """For example `open n17 down(2) dead_end n42 up() open n17 down(3) goal n7`."""
    turns = (f"{move_text(step)} {result_text(episode, number)}" for number, step in enumerate(episode.steps))
    return " ".join([str(episode.observations[0]), *turns])
