"""Reading a move out of a model's reply, with no tokenizer. Nothing in a reply is ever executed.

It drops the reasoning, then takes the first structured call, or else the last bare one: structured
calls are meant to be run, while bare ones also appear in passing.
"""

import json
import re
from typing import Any

from tree_tasks.rules import UP, Move, Outcome

Call = tuple[Any, Any]
"""A tool's name and arguments, not yet checked. A call that breaks off has None for its name."""

MAX_REPLY_CHARACTERS = 200_000

THOUGHT_START = re.compile(
    r"<(?:\w+:)?think(?:ing)?>|<thought>|\[THINK\]|◁think▷|<\|START_THINKING\|>|<\|channel>thought", re.I
)
THOUGHT_END = re.compile(
    r"</(?:\w+:)?think(?:ing)?>|</thought>|\[/THINK\]|◁/think▷|<\|END_THINKING\|>|<channel\|>", re.I
)
# Reasoning as a message of its own, which ends as any other does. A server may have removed the tokens.
_THOUGHT_MESSAGE = re.compile(
    r"""(to=functions\.\w+\s*<\|channel\|>analysis)
    | (?:<\|channel\|>analysis<\|message\|>|to=self<\|message\|>|<\|content_thinking\|>|^analysis(?=[A-Z]))
      .*?(?:<\|(?:end|eom|end_message|start)\|>|assistant(?:final|commentary|(?=\ to=))|\Z)""",
    re.VERBOSE | re.DOTALL,
)
_BARE = re.compile(r"\b(down|up)\(([^()]{0,40})\)", re.IGNORECASE)
_STRUCTURED = re.compile(
    r"""(?P<json>\{(?=\s*["']))
    | (?:\[|<tool_call>|<function_calls>|^Action:)\s*(?P<python>\w+)\((?P<inside>[^()]{0,40})\)
    | ^[\s*]{0,8}Action[\s*]{0,4}:[\s*`]{0,8}(?P<react>\w+)[\s*`]{0,4}$
    | (?: <function=                                          # Qwen3-Coder, Nemotron, Llama
        | (?:invoke|<function)\ name="                        # DeepSeek V4, MiniMax, Muse
        | \[TOOL_CALLS\]\s*                                   # Mistral
        | \bto=(?=functions\.)                                # gpt-oss
        | <｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?     # DeepSeek V3
        | <\|tool_call_begin\|>\s*                            # Kimi
        | \bcall:(?=\w+\{)                                    # Gemma
        | <tool_call>\s*(?=[\w.-]+\s*<|(?:up|down)\s*[{`])    # GLM, Hunyuan
        | ^(?:>>>)?(?=(?:up|down)\n\{)                        # GLM-4, Functionary
      )(?P<named>[\w.-]+)""",
    re.VERBOSE | re.MULTILINE,
)
# What follows such a name: an object, a tagged value, or the end of a call with no arguments.
_ARGUMENTS = re.compile(
    r"""(?P<object>\{[^{}]*\})
    | child(?:</arg_key>\s*<arg_value|"[^<>]*|)>(?P<tagged>[^<]*)</
    | </(?:function|tool_call|[^<>]*invoke)> | <｜tool▁call▁end｜> | <\|(?:tool_call_end|call)\|>""",
    re.VERBOSE,
)
_CALL_START = re.compile(r"""<\|?tool_call|\[TOOL_CALLS\]|tool▁call|\{\s*["']name["']:\s*["'](?:up|down)\b""")
_NAME = re.compile(
    r"\s*(?:(?:functions?|tools?|default_api)[.:])?(\w+)(?::\d+|<\|.*|\((.*)\))?\s*", re.DOTALL
)
_NUMBER = re.compile(
    r"""[\s{]*(?:["']?child["']?\s*[=:]\s*)?(?:["']|<[^<>]+>)?(-?[0-9]{1,18})(?:\.0)?(?:["']|<[^<>]+>)?[\s}]*"""
)
_NAME_KEYS = ("name", "tool", "action", "tool_name", "function")
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "action_input", "input", "properties")


def parse_reply(reply: str, k: int, *, cut_off: bool = False) -> Move:
    """The move in a reply, or a `Move` whose `error` says why there is none.

    If the reply was `cut_off`, a bare call counts only if it opens or ends the reply: one in the
    middle of unfinished prose may not be what the model was going to choose.
    """
    text = without_reasoning(reply)[-MAX_REPLY_CHARACTERS:].strip()
    call = _first_structured(text)
    begun = _CALL_START.search(text)  # Prose in front of a broken call is not the call.
    if call is None and (bare := list(_BARE.finditer(text, begun.start() if begun else 0))):
        last = bare[-1]
        if not cut_off or last.start() == 0 or last.end() == len(text):
            call = (last[1], last[2])
    return move_from_call(*call or (None, None), k=k, cut_off=cut_off)._replace(reply=reply)


def without_reasoning(reply: str) -> str:
    return THOUGHT_START.split(THOUGHT_END.split(_THOUGHT_MESSAGE.sub(r"\1 ", reply))[-1])[0]


def through_first_call(text: str) -> str | None:
    """The text up to the end of its first bare call. A base model would go on to invent results."""
    found = _BARE.search(text)
    return (
        text[: found.end()] if found and without_reasoning(text[: found.end()]).endswith(found[0]) else None
    )


def move_from_call(name: Any, arguments: Any, *, k: int, cut_off: bool = False) -> Move:
    """Check a call that some parser has already taken apart."""
    unreadable = Move(None, Outcome.REPLY_CUT_OFF if cut_off else Outcome.UNREADABLE_REPLY)
    if not name:
        return unreadable
    found = _NAME.fullmatch(str(name).lower())
    if found and found[1] == "up":
        return Move(UP)
    if not found or found[1] != "down":
        return Move(None, Outcome.NO_SUCH_ACTION)
    if (child := _child(found[2] or arguments)) is None:
        return unreadable
    return Move(child) if 1 <= child <= k else Move(None, Outcome.NO_SUCH_ACTION)


def _child(value: Any) -> int | None:
    """Servers wrap the arguments in further strings, fences, lists and objects."""
    for _ in range(8):
        if isinstance(value, dict):
            value = next((value[key] for key in ("child", *_ARGUMENT_KEYS) if key in value), None)
        elif isinstance(value, list) and len(value) == 1:
            value = value[0]
        elif number := _NUMBER.fullmatch(str(value)[:200]):
            return int(number[1])
        elif isinstance(value, str) and (
            wrapped := re.match(r"\s*(?:```\w*\s*)?([\"'{\[].*)", value, re.DOTALL)
        ):
            value = _leading_json(wrapped[1])
    return None


def _first_structured(text: str) -> Call | None:
    for found in _STRUCTURED.finditer(text):
        rest = text[found.end() : found.end() + 400]
        if found["json"]:
            if call := _json_call(_leading_json(text[found.start() : found.start() + 2000])):
                return call
        elif found["python"]:
            return found["python"], found["inside"]
        elif found["react"]:
            argument = re.match(r"[\s*]*Action Input[\s*]*:[\s*`]*(\{[^}]*\}|[^\n`]*)", rest)
            return found["react"], argument and argument[1]
        elif python := re.match(r"\(([^()]{0,40})\)", rest):
            return found["named"], python[1]
        elif argument := _ARGUMENTS.search(rest):
            return found["named"], argument["object"] or argument["tagged"]
        else:
            return None, None
    return None


def _json_call(value: Any) -> Call | None:
    if not isinstance(value, dict):
        return None
    if len(value) == 1 and value.keys() <= {"up", "down"}:
        return next(iter(value.items()))
    name = next((value[key] for key in _NAME_KEYS if isinstance(value.get(key), str)), None)
    arguments = next((value[key] for key in _ARGUMENT_KEYS if key in value), None)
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
