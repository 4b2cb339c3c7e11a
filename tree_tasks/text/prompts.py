"""An episode as text: chat messages or one compact line, and the instructions that stand before them."""

import re
from collections.abc import Callable
from copy import deepcopy
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

from tree_tasks.errors import InputError
from tree_tasks.game.episode import Episode, Rules, Transcript
from tree_tasks.game.memory import OWN
from tree_tasks.game.moves import DEAD_END, GOAL, UP, Move
from tree_tasks.game.searchers import randomized_dfs
from tree_tasks.game.tasks import NAME_POOL, RAGGED, Stream, Task, TaskFamily
from tree_tasks.interfaces import UPDOWN, Call, Interface, Tool, View
from tree_tasks.interfaces.base import quoted
from tree_tasks.interfaces.loading import InterfaceInput, load_interface
from tree_tasks.storage.files import JsonObject, read_text
from tree_tasks.text.calls import ZERO_WIDTH_SPACE
from tree_tasks.text.replies import read_reply


class Message(TypedDict):
    """One message of a chat, as chat templates and endpoints take it."""

    role: str
    content: str
    tool_calls: NotRequired[list[JsonObject]]
    tool_call_id: NotRequired[str]
    name: NotRequired[str]


def rules_text(k: int, *, lenient: bool = False) -> str:
    """Return the rules of the default interface, in words."""
    return UPDOWN.rules(k, lenient, False)


def tool_schemas(k: int) -> list[Tool]:
    """Return the tools of the default interface, as chat templates and endpoints take them."""
    return UPDOWN.tools(k)


def call_at(episode: Transcript, turn: int) -> Call | None:
    """Return the call that was made at that turn, or None if the reply named no action."""
    action = episode.steps[turn].move.action
    return (
        None if action is None else episode.interface.write(action, episode.view(turn % len(episode.steps)))
    )


def move_text(episode: Transcript, turn: int) -> str:
    """Write that turn's call as text, or return the reply itself if it named no action."""
    return str(call_at(episode, turn) or episode.steps[turn].move.reply or "")


def observation_text(episode: Transcript, turn: int) -> str:
    """Write what the agent saw before its move at that turn."""
    return episode.interface.observation(episode.view(turn))


def result_text(episode: Transcript, turn: int, view: View | None = None) -> str:
    """Write what the tool returned at that turn, or at -1 the last. A refused move gets its reason first.

    `view` is shown in place of the node that the move led to.
    """
    interface = episode.interface
    step = episode.steps[turn]
    view = view or episode.view(turn % len(episode.steps) + 1)
    if not step.error:
        return interface.show(view)
    reason = interface.refusals[step.error]
    if step.is_slip and view.lenient:
        tools = (tool["function"]["name"] for tool in interface.tools(view.k))
        reason += f"; reply with a call of {' or '.join(tools)}"
    return f"error: {reason}. {interface.show(view)}"


def turn_messages(turn: int, call: Call | None, content: str, result: str) -> list[Message]:
    """Return the messages of a call and its result or, without a call, plain assistant and user turns."""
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
    """Return the episode's shown turns as a Hugging Face chat with tool calls, or as `plain` turns."""
    shown = (episode.shown_in(load_interface(interface)) if interface else episode).shown
    messages: list[Message] = [{"role": "user", "content": observation_text(shown, 0)}]
    for turn, (move, _, _) in enumerate(shown.steps):
        call = None if plain else call_at(shown, turn)
        said = None if move.then else move.reply  # Each of a reply's several moves is a turn of its own.
        content = move.content if call else (said or move_text(shown, turn))
        messages += turn_messages(turn, call, content, result_text(shown, turn))
    return messages


def with_json_arguments(messages: list[Message]) -> list[Message]:
    """Return the chat with each call's arguments as JSON text, as endpoints and a few templates want them."""
    messages = deepcopy(messages)
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = quoted(call["function"]["arguments"])
    return messages


def compact_transcript(episode: Episode, *, interface: InterfaceInput = None) -> str:
    """Write the episode's shown turns as one line, such as `open n17 down(2) dead_end n42 up() open n17`."""
    shown = (episode.shown_in(load_interface(interface)) if interface else episode).shown
    parts = [observation_text(shown, 0)]
    for turn in range(len(shown.steps)):
        parts += [move_text(shown, turn), result_text(shown, turn)]
    return " ".join(parts)


MARKER = " ".join(map(str, range(40)))
"""Text that lengthens a message by enough to show in a token count."""
MAX_EXAMPLES, MAX_RULES_BYTES = 50, 100_000
_TAG_START = re.compile(r"(?=(<[^<>]+>|\[/?g?[A-Z_]{3,}\])).")
"""Matches a tag's first character, so that a tag within another is found too. Its group is the whole tag."""
_CONTROL_TOKEN = re.compile(r"<[|｜][^<>]+>|</?(s|think|tool_\w+|\w+_of_turn)>|\[/?INST\]")
"""Matches the control tokens of the common chat models."""


REVISIT_RULES = (
    "You may leave a node at any time, and may enter one again. You need not try everything. Each move "
    "costs an action, so take as few as you can."
)
FORGET_RULES = (
    "Your memory holds at most {limit} turns, where a turn is an observation and the move that you made "
    "there. Holding more loses the game. In place of a move, you can call the tool forget(). It erases the "
    "latest turn that you remember, leaves you where you are, and is not remembered itself."
)


class Briefing(NamedTuple):
    """What a user changes in a model's instructions."""

    examples: int = 0
    rules: str | None = None
    """The user's own, in place of ours. `{k}` stands for the number of children."""


def read_rules(name: str) -> str:
    """Return a user's own rules from the text file of that name, and refuse an unreadable or empty file."""
    try:
        text = read_text(Path(name).expanduser(), MAX_RULES_BYTES)
    except OSError as error:
        raise InputError(f"cannot read the rules {name}: {error.strerror}.") from None
    if not text.strip() or "\0" in text:
        raise InputError(f"{name} must hold the rules as plain text.")
    return "\n".join(line.rstrip() for line in text.strip().splitlines())


def instructions(rules: Rules, briefing: Briefing = Briefing()) -> str:
    """Return what a model is told before a game: the interface's or the briefing's rules, and any examples.

    The interface's rules gain advice where there is a query. Both gain the rules of `own:N` and of a variant.
    """
    if briefing.rules:
        text = briefing.rules.replace("{k}", str(rules.k))
    else:
        text = rules.interface.rules(rules.k, rules.lenient, rules.ragged)
        if rules.has_query and rules.lenient:
            text = f"{_without_ban(text, rules)} {REVISIT_RULES}"
        if rules.has_query:
            text = f"{text} {rules.interface.query_rules}".rstrip()
    if rules.memory.kind == OWN:
        text = f"{text}\n{FORGET_RULES.format(limit=rules.memory.limit)}"
    examples = [f"Example game: {_example_game(index, rules)}" for index in range(briefing.examples)]
    return "\n\n".join([f"{text} {rules.environment.extra_rules}".strip(), *examples])


def _without_ban(text: str, rules: Rules) -> str:
    """Return the text of lenient rules without their ban on entering a node again.

    It drops each sentence that the strict rules lack, as they do the ban, or that begins with "So".
    """
    strict = rules.interface.rules(rules.k, False, rules.ragged)
    sentences = re.split(r"(?<=\.\s)", text)
    return "".join(part for part in sentences if part in strict and not part.startswith("So ")).rstrip()


@lru_cache(maxsize=1024)
def _example_game(index: int, rules: Rules) -> str:
    """Return the compact transcript of a fixed game of randomized DFS on a train task, with an up in it.

    The tree has depth 2 for an even `index`, and otherwise depth 1.
    """
    k, shape = (min(rules.k, 3), RAGGED) if rules.ragged else (rules.k, "full")
    family = TaskFamily(2 - index % 2, k, shape, name_pool=max(NAME_POOL, k * k + k + 1))
    for attempt in range(index, 1000 * MAX_EXAMPLES, MAX_EXAMPLES):
        episode = rules.environment(family.task(0, attempt, "train"), Stream("example", attempt))
        while episode.outcome is None:
            episode.step(randomized_dfs(episode))
        if any(step.move.action == UP for step in episode.steps):
            break
    return compact_transcript(episode.shown_in(rules.interface))


def base_preamble(rules: Rules, briefing: Briefing = Briefing()) -> str:
    """Return the instructions and then "Game:", to stand before the compact transcript for a base model."""
    return f"{instructions(rules, briefing)}\n\nGame:"


def conversation(episode: Episode, *, plain: bool, briefing: Briefing = Briefing()) -> list[Message]:
    """Return the episode's chat with its instructions in front."""
    first, *rest = chat_messages(episode, plain=plain)
    return opening_messages(episode.rules, first["content"], plain, briefing) + rest


def opening_messages(rules: Rules, observation: str, plain: bool, briefing: Briefing) -> list[Message]:
    """Return the instructions as a system message, and the first observation as the user's.

    For `plain` turns both are in the user's message, with how to reply unless the briefing has rules.
    """
    text = instructions(rules, briefing)
    if not plain:
        return [{"role": "system", "content": text}, {"role": "user", "content": observation}]
    up, down, *_ = rules.interface.calls(View.sample(rules.k))
    how = "" if briefing.rules else f"\nReply with just your call, such as {down} or {up}."
    return [{"role": "user", "content": f"{text}{how}\n\n{observation}"}]


def without_markup(messages: list[Message], rules: Rules | None) -> list[Message]:
    """Return the chat with a zero-width space in whatever looks like a control token in an observation.

    This is for a server, whose tokenizer is unknown. An observation is the last paragraph of a user's or a
    tool's message. The interface's own tags, such as those of a web page, stay whole.
    """
    own = _own_tags(rules) if rules else set()

    def broken(text: str) -> str:
        """Put a zero-width space into each tag of the last paragraph that is not the interface's own."""
        before, newline, last = text.rpartition("\n\n")
        marked = _TAG_START.sub(
            lambda match: match[0] if match[1] in own else match[0] + ZERO_WIDTH_SPACE, last
        )
        return before + newline + marked

    return [
        {**message, "content": broken(message["content"])} if message["role"] in ("user", "tool") else message
        for message in messages
    ]


def refuse_control_tokens(task: Task) -> None:
    """Refuse a task that holds a control token, which TRL would not spell out as `evaluate` does."""
    if token := _CONTROL_TOKEN.search(" ".join([task.query or "", *task.names])):
        raise InputError(f"a name or query holds {token[0]}, which TRL takes for a control token; reword it.")


def _own_tags(rules: Rules) -> set[str]:
    """Return the tags that the interface itself writes in observations."""
    inner = View.sample(rules.k)._replace(ragged=rules.ragged)
    root = inner._replace(ancestors=(), siblings=(), query="something" if rules.has_query else "")
    views = [root, inner, *(inner._replace(status=status, children=()) for status in (DEAD_END, GOAL))]
    return {tag for view in views for tag in _TAG_START.findall(rules.interface.observation(view))}


def sample_episode(moves: int = 2, interface: Interface = UPDOWN) -> Episode:
    """Return a fixed episode after so many moves down, for trying out templates."""
    episode = Episode(TaskFamily(3).task(0, 0, "train"), interface=interface)
    for child in range(1, moves + 1):
        episode.step(child)
    return episode


def dropped_parts(size: Callable[[list[Message]], int], interface: Interface, *, plain: bool) -> list[str]:
    """Return which of a chat's rules, calls and results never reach the model.

    `size` measures a rendered chat. A part that is shown makes it larger when it is lengthened,
    which can be seen even through an endpoint that reports nothing but token counts.
    """
    episode = sample_episode(2, interface)
    whole = size(conversation(episode, plain=plain))
    dropped = []
    for part, index in {"rules": 0, "calls": -4, "results": -3}.items():
        messages = conversation(episode, plain=plain)
        if calls := messages[index].get("tool_calls"):
            arguments = calls[0]["function"]["arguments"]
            arguments[next(iter(arguments), "value")] = int("1234567890" * 4)
        else:
            messages[index]["content"] += MARKER
        if size(messages) <= whole:
            dropped.append(part)
    return dropped


def fallback_note(reason: str) -> str:
    """Write the note that a game is played in plain turns, because of a fault in the chat template."""
    return f"The chat template {reason}, so the game is played in plain turns."


def parse_reply(
    reply: str, k: int | Episode, *, cut_off: bool = False, interface: InterfaceInput = None
) -> Move:
    """Return the move in a model's reply, or a `Move` whose `error` says why there is none.

    `k` is the number of children. Where calls hold names, as in `files`, give the episode in its place.
    """
    if isinstance(k, Episode):
        return read_reply(
            reply, load_interface(interface) if interface else k.interface, k.view(), cut_off=cut_off
        )
    return read_reply(reply, load_interface(interface), View(k), cut_off=cut_off)
