"""Reading a move out of a model's reply. Nothing in a reply is ever executed.

The fallback parser drops the reasoning, then takes the first structured call, or else the last
bare one: structured calls are meant to be run, while bare ones also appear in passing.
"""

import json
import re
from typing import Any

from tree_tasks.rules import UP, Move, Outcome

Call = tuple[Any, Any]
"""A tool's name and arguments, not yet checked."""

MAX_REPLY_CHARACTERS = 200_000

_THOUGHT_END = re.compile(r"</think(?:ing)?>|\[/THINK\]", re.IGNORECASE)
_THOUGHT_START = re.compile(r"<think(?:ing)?>|\[THINK\]", re.IGNORECASE)
_BARE = re.compile(r"\b(down|up)\(([^()]{0,40})\)", re.IGNORECASE)
_STRUCTURED = re.compile(
    r"""(?P<json>\{(?=\s*["']))
    | <function=(?P<xml>[\w.-]+)>
    | \[TOOL_CALLS\]\s*(?P<mistral>\w+)\s*(?:\[ARGS\])?
    | ^[\s*]{0,8}Action[\s*]{0,4}:[\s*`]{0,8}(?P<react>\w+)[\s*`]{0,4}$
    | (?:\[|<tool_call>|^Action:)\s*(?P<python>\w+)\((?P<inside>[^()]{0,40})\)""",
    re.VERBOSE | re.MULTILINE,
)


def parse_reply(reply: str, k: int, *, cut_off: bool = False) -> Move:
    """The move in a reply, or a `Move` whose `error` says why there is none.

    If the reply was `cut_off`, a bare call counts only if it opens or ends the reply: one in the
    middle of unfinished prose may not be what the model was going to choose.
    """
    text = _THOUGHT_START.split(_THOUGHT_END.split(reply)[-1])[0][-MAX_REPLY_CHARACTERS:].strip()
    call = _first_structured(text)
    if call is None and (bare := list(_BARE.finditer(text))):
        last = bare[-1]
        if not cut_off or last.start() == 0 or last.end() == len(text):
            call = (last[1], last[2])
    if call is not None:
        return move_from_call(*call, k=k)._replace(reply=reply)
    return Move(None, Outcome.REPLY_CUT_OFF if cut_off else Outcome.UNREADABLE_REPLY, reply)


def through_first_call(text: str) -> str | None:
    """The text up to the end of its first bare call. A base model would go on to invent results."""
    found = _BARE.search(text)
    return text[: found.end()] if found else None


def move_from_call(name: Any, arguments: Any, *, k: int) -> Move:
    """Check a call that some parser has already taken apart."""
    tool = str(name).lower().removeprefix("functions.")
    if tool == "up":
        return Move(UP)
    if tool != "down":
        return Move(None, Outcome.NO_SUCH_ACTION)
    if isinstance(arguments, str) and arguments.lstrip().startswith("{"):
        arguments = _leading_json(arguments)
    if isinstance(arguments, dict):
        arguments = arguments.get("child")
    number = re.fullmatch(r"""\s*(?:child\s*[=:]\s*)?["']?(-?[0-9]{1,18})(?:\.0)?["']?\s*""", str(arguments))
    if number is None:
        return Move(None, Outcome.UNREADABLE_REPLY)
    return Move(int(number[1])) if 1 <= int(number[1]) <= k else Move(None, Outcome.NO_SUCH_ACTION)


def _first_structured(text: str) -> Call | None:
    for found in _STRUCTURED.finditer(text):
        rest = text[found.end() : found.end() + 400]
        if found["json"]:
            if call := _json_call(_leading_json(text[found.start() : found.start() + 2000])):
                return call
        elif found["xml"]:
            argument = re.match(r"\s*(?:<parameter=child>([^<]*)</|(\{[^}]*\}))", rest)
            return found["xml"], argument and (argument[1] or argument[2])
        elif found["mistral"]:
            return found["mistral"], _leading_json(rest)
        elif found["react"]:
            argument = re.match(r"[\s*]*Action Input[\s*]*:[\s*`]*(\{[^}]*\}|[^\n`]*)", rest)
            return found["react"], argument and argument[1]
        else:
            return found["python"], found["inside"]
    return None


def _json_call(value: Any) -> Call | None:
    if not isinstance(value, dict):
        return None
    name = next((value[key] for key in ("name", "tool", "action") if isinstance(value.get(key), str)), None)
    arguments = next(
        (value[key] for key in ("arguments", "parameters", "args", "action_input") if key in value), None
    )
    # Without arguments, only a known tool is a call: {"name": "n17"} is just data.
    if name is None or (arguments is None and name not in ("up", "down")):
        return None
    return name, value if arguments is None else arguments


def _leading_json(text: str) -> Any:
    for candidate in (text, text.replace("'", '"')):
        try:
            return json.JSONDecoder().raw_decode(candidate.lstrip())[0]
        except (ValueError, RecursionError):
            continue
    return None
