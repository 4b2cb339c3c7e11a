"""Reading a move out of a model's reply, with no tokenizer. Nothing in a reply is ever executed.

It drops the reasoning, then takes the first structured call, or else the last bare one: structured
calls are meant to be run, while bare ones also appear in passing.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from tree_tasks.game.episode import Move, Outcome
from tree_tasks.interfaces import UPDOWN, Call, Interface, View
from tree_tasks.text.arguments import QUOTED, WRAPPER_KEYS, fitted, leading_json

RawCall = tuple[object, object]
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
_INSIDE = rf"(?>{QUOTED}|[^()]){{0,40}}"
"""What stands between a call's brackets. A quoted string counts as one character."""
_NAME = re.compile(
    r"\s*(?:(?:functions?|tools?|default_api)[.:])?(\w+)(?::\d+|<\|.*|\((.*)\))?\s*", re.DOTALL
)
_NAME_KEYS = ("name", "tool", "action", "tool_name", "function")


class _Patterns(NamedTuple):
    bare: re.Pattern[str]
    structured: re.Pattern[str]
    begun: re.Pattern[str]
    argument: re.Pattern[str]
    """What follows a name: an object, a tagged value, or the end of the call."""
    names: list[str]


@lru_cache(maxsize=64)
def _patterns(interface: Interface, k: int) -> _Patterns:
    """Where a syntax has no mark of its own, only the names of the tools tell a call from prose."""
    functions = [tool["function"] for tool in interface.tools(k)]
    names = [function["name"] for function in functions]
    keys = [re.escape(key) for function in functions for key in function["parameters"].get("properties", ())]
    tools = "|".join(names)
    structured = rf"""(?P<json>\{{(?=\s*["']))
    | (?:\[|<tool_call>|<function_calls>|^Action:)\s*(?P<python>\w+)\((?P<inside>{_INSIDE})\)
    | ^[\s*]{{0,8}}Action[\s*]{{0,4}}:[\s*`]{{0,8}}(?P<react>\w+)[\s*`]{{0,4}}$
    | (?: <function=                                          # Qwen3-Coder, Nemotron, Llama
        | (?:invoke|<function)\ name="                        # DeepSeek V4, MiniMax, Muse
        | \[TOOL_CALLS\]\s*                                   # Mistral
        | \bto=(?=functions\.)                                # gpt-oss
        | <｜tool▁call▁begin｜>(?:function<｜tool▁sep｜>)?     # DeepSeek V3
        | <\|tool_call_begin\|>\s*                            # Kimi
        | \bcall:(?=\w+\{{)                                   # Gemma
        | <tool_call>\s*(?=[\w.-]+\s*<|(?:{tools})\s*[{{`])   # GLM, Hunyuan
        | ^(?:>>>)?(?=(?:{tools})\n\{{)                       # GLM-4, Functionary
      )(?P<named>[\w.-]+)"""
    argument = rf"""(?P<object>\{{(?>{QUOTED}|[^{{}}])*\}})
    | (?P<key>{"|".join(keys) or "(?!)"})(?:</arg_key>\s*<arg_value|"[^<>]*|)>(?P<value>[^<]*)</
    | </(?:function|tool_call|[^<>]*invoke)> | <｜tool▁call▁end｜> | <\|(?:tool_call_end|call)\|>"""
    return _Patterns(
        re.compile(rf"\b({tools})\(({_INSIDE})\)", re.IGNORECASE),
        re.compile(structured, re.VERBOSE | re.MULTILINE),
        re.compile(rf"""<\|?tool_call|\[TOOL_CALLS\]|tool▁call|\{{\s*["']name["']:\s*["'](?:{tools})\b"""),
        re.compile(argument, re.VERBOSE),
        names,
    )


def parse_reply(reply: str, k: int, *, cut_off: bool = False) -> Move:
    """`read_reply` in the default interface."""
    return read_reply(reply, UPDOWN, View(k), cut_off=cut_off)


def read_reply(reply: str, interface: Interface, view: View, *, cut_off: bool = False) -> Move:
    """The move in a reply, or a `Move` whose `error` says why there is none.

    If the reply was `cut_off`, a bare call counts only if it opens or ends the reply: one in the
    middle of unfinished prose may not be what the model was going to choose.
    """
    text, patterns = without_reasoning(reply)[-MAX_REPLY_CHARACTERS:].strip(), _patterns(interface, view.k)
    call = _first_structured(text, patterns)
    begun = patterns.begun.search(text)  # Prose in front of a broken call is not the call.
    if call is None and (bare := list(patterns.bare.finditer(text, begun.start() if begun else 0))):
        last = bare[-1]
        if not cut_off or last.start() == 0 or last.end() == len(text):
            call = (last[1], last[2])
    return read_call(*call or (None, None), interface, view, cut_off=cut_off)._replace(reply=reply)


def read_call(
    name: object, arguments: object, interface: Interface, view: View, *, cut_off: bool = False
) -> Move:
    """The move in a call that some parser has already taken apart."""
    unreadable = Move(None, Outcome.REPLY_CUT_OFF if cut_off else Outcome.UNREADABLE_REPLY)
    unknown = Move(None, Outcome.NO_SUCH_ACTION)
    if not name:
        return unreadable
    tools = {tool["function"]["name"].lower(): tool["function"] for tool in interface.tools(view.k)}
    written = _NAME.fullmatch(str(name))
    if not written or not (tool := tools.get(written[1].lower())):
        return unknown
    if (given := fitted(written[2] or arguments, tool["parameters"])) is None:
        return unreadable
    schemas = tool["parameters"].get("properties", {})
    if any(value not in schemas[key].get("enum", [value]) for key, value in given.items()):
        return unknown
    action = interface.action(Call(tool["name"], given), view)
    return Move(action) if action in range(view.k + 1) else unknown


def without_reasoning(reply: str) -> str:
    return THOUGHT_START.split(THOUGHT_END.split(_THOUGHT_MESSAGE.sub(r"\1 ", reply))[-1])[0]


def through_first_call(text: str, interface: Interface, view: View) -> str | None:
    """The text up to the end of its first bare call. A base model would go on to invent results."""
    found = _patterns(interface, view.k).bare.search(text)
    if found and without_reasoning(text[: found.end()]).endswith(found[0]):
        return text[: found.end()]
    return None


def _first_structured(text: str, patterns: _Patterns) -> RawCall | None:
    for found in patterns.structured.finditer(text):
        rest = text[found.end() : found.end() + 2000]
        if found["json"]:
            if call := _json_call(leading_json(found[0] + rest), patterns.names):
                return call
        elif found["python"]:
            return found["python"], found["inside"]
        elif found["react"]:
            argument = re.match(r"[\s*]*Action Input[\s*]*:[\s*`]*(\{[^\n]*\}|\{[^}]*\}|[^\n`]*)", rest)
            return found["react"], argument and argument[1]
        else:
            return _named_call(found["named"], rest, patterns)
    return None


def _named_call(name: str, rest: str, patterns: _Patterns) -> RawCall:
    if python := re.match(rf"\(({_INSIDE})\)", rest):
        return name, python[1]
    tagged: dict[str, str] = {}
    for part in patterns.argument.finditer(rest):
        if not part["key"]:
            return name, tagged or part["object"]
        tagged.setdefault(part["key"], part["value"].strip("\n"))
    return (name, tagged) if tagged else (None, None)


def _json_call(value: object, names: Sequence[str]) -> RawCall | None:
    if not isinstance(value, dict):
        return None
    if len(value) == 1 and value.keys() <= set(names):
        return next(iter(value.items()))
    name = next((value[key] for key in _NAME_KEYS if isinstance(value.get(key), str)), None)
    arguments = next((value[key] for key in WRAPPER_KEYS if key in value), None)
    # Without arguments, only a known tool is a call: {"name": "n17"} is just data.
    if name is None or (arguments is None and name not in names):
        return None
    return name, value if arguments is None else arguments
