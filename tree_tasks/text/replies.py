"""Reading a move out of a model's reply, with no tokenizer. Nothing in a reply is ever executed.

It drops the reasoning, then takes the first structured call, or else the last bare one: structured
calls are meant to be run, while bare ones also appear in passing.
"""

import json
import re
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import lru_cache
from itertools import islice
from typing import NamedTuple

from tree_tasks.game.moves import Move, Outcome
from tree_tasks.interfaces import Interface, View
from tree_tasks.text.calls import (
    MAX_CHARACTERS,
    WRAPPER_KEYS,
    ZERO_WIDTH_SPACE,
    in_brackets,
    leading_value,
    read_call,
    written_arguments,
)

_MASK, _MASKS_TRIED = "entry3141", 64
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
    | (?:\[|<tool_call>|<function_calls>|^Action:)\s*(?P<python>\w+)\(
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
    argument = rf"""(?P<object>\{{)
    | (?P<key>{"|".join(keys) or "(?!)"})(?:</arg_key>\s*<arg_value|"[^<>]*|)>
      (?P<value>(?s:.*?))</(?:[^<>]*parameter|param|arg_value|(?P=key))>
    | </(?:function|tool_call|[^<>]*invoke)> | <｜tool▁call▁end｜> | <\|(?:tool_call_end|call)\|>"""
    return _Patterns(
        re.compile(rf"\b({tools})\(", re.IGNORECASE),
        re.compile(structured, re.VERBOSE | re.MULTILINE),
        re.compile(rf"""<\|?tool_call|\[TOOL_CALLS\]|tool▁call|\{{\s*["']name["']:\s*["'](?:{tools})\b"""),
        re.compile(argument, re.VERBOSE),
        names,
    )


def read_reply(reply: str, interface: Interface, view: View, *, cut_off: bool = False) -> Move:
    """The move in a reply, or a `Move` whose `error` says why there is none.

    If the reply was `cut_off`, a bare call counts only if it opens or ends the reply: one in the
    middle of unfinished prose may not be what the model was going to choose.
    """
    move = _read(reply, interface, view, cut_off)
    for action, masked in islice(_with_a_name_masked(reply, view), _MASKS_TRIED if move.error else 0):
        entries = (*view.entries[: action - 1], _MASK, *view.entries[action:])
        renamed = view._replace(children=entries) if view.children else view._replace(siblings=entries)
        if _read(masked, interface, renamed, cut_off).action == action:
            return Move(action, reply=reply)
    return move._replace(reply=reply)


def _read(reply: str, interface: Interface, view: View, cut_off: bool) -> Move:
    text = without_reasoning(reply)[-MAX_REPLY_CHARACTERS:].strip()
    patterns = _patterns(interface, view.k)
    call = _first_structured(text, patterns)
    begun = patterns.begun.search(text)  # Prose in front of a broken call is not the call.
    if call is None and (bare := list(_bare_calls(text, patterns, begun.start() if begun else 0))):
        last, start, end = bare[-1]
        if not cut_off or start == 0 or end == len(text):
            call = last
    return read_call(*call or (None, None), interface, view, cut_off=cut_off)


def _with_a_name_masked(reply: str, view: View) -> Iterator[tuple[int, str]]:
    """A name may look like syntax, as `</think>` or `1) a` do. A plain word takes each place in turn."""
    text = reply.replace(ZERO_WIDTH_SPACE, "")
    for action, name in sorted(enumerate(view.entries, 1), key=lambda entry: -len(entry[1])):
        if not re.fullmatch(r"\w[\w .-]*", name):
            shown = name.replace(ZERO_WIDTH_SPACE, "")
            spellings = (json.dumps(shown, ensure_ascii=False)[1:-1], json.dumps(shown)[1:-1], shown)
            for spelling in dict.fromkeys(filter(None, spellings)):
                for found in re.finditer(f"(?={re.escape(spelling)})", text):
                    yield action, text[: found.start()] + _MASK + text[found.start() + len(spelling) :]


def _bare_calls(text: str, patterns: _Patterns, start: int = 0) -> Iterator[tuple[RawCall, int, int]]:
    """Each with its start and end."""
    while found := patterns.bare.search(text, start):
        start = found.end()
        if (inside := in_brackets(text[start : start + MAX_CHARACTERS])) is not None:
            start += len(inside) + 1
            yield (found[1], inside), found.start(), start


def without_reasoning(reply: str) -> str:
    return THOUGHT_START.split(THOUGHT_END.split(_THOUGHT_MESSAGE.sub(r"\1 ", reply))[-1])[0]


def through_first_call(text: str, interface: Interface, view: View) -> str | None:
    """The text up to the end of its first bare call. A base model would go on to invent results."""
    for (_, inside), start, end in islice(_bare_calls(text, _patterns(interface, view.k)), 1):
        is_open_quote = str(inside).lstrip().startswith('"') and not written_arguments(str(inside))
        if without_reasoning(text[:end]).endswith(text[start:end]) and not is_open_quote:
            return text[:end]
    return None


def _first_structured(text: str, patterns: _Patterns) -> RawCall | None:
    for found in patterns.structured.finditer(text):
        rest = text[found.end() : found.end() + MAX_CHARACTERS]
        if found["json"]:
            if call := _json_call(leading_value(found[0] + rest), patterns.names):
                return call
        elif found["python"]:
            if (inside := in_brackets(rest)) is not None:
                return found["python"], inside
        elif found["react"]:
            argument = re.match(r"[\s*]*Action Input[\s*]*:[\s*`]*(\{(?s:.*)|[^\n`]*)", rest)
            return found["react"], argument and argument[1]
        else:
            return _named_call(found["named"], rest, patterns)
    return None


def _named_call(name: str, rest: str, patterns: _Patterns) -> RawCall:
    if rest.startswith("(") and (inside := in_brackets(rest[1:])) is not None:
        return name, inside
    tagged: dict[str, str] = {}
    for part in patterns.argument.finditer(rest):
        if part["key"]:
            tagged.setdefault(part["key"], part["value"].strip("\n"))
        elif not part["object"] or tagged:
            return name, tagged
        elif (value := leading_value(rest[part.start() :])) is not None:
            return name, value
        else:
            break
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


class Cause(Enum):
    NO_CREDIT = auto()
    BAD_CALL = auto()
    REPLY_TOO_LONG = auto()
    PROMPT_TOO_LONG = auto()
    NEEDS_REASONING = auto()
    REFUSED = auto()
    OUTAGE = auto()


# Providers agree on no codes, so their words decide. The first match counts.
_WORDS = {
    Cause.NO_CREDIT: r"insufficient.(quota|balance|credit|funds)|credit balance|available credits",
    Cause.BAD_CALL: r"tool_use_failed|failed_generation|output_parse_failed|malformed.function.call|"
    r"(error parsing|failed to parse) tool.call|tool call validation|tokens remaining in message header|"
    r"python-call-list:|json(:| parser) could not parse",  # From `transformers serve`.
    Cause.REPLY_TOO_LONG: r"output limit was reached",
    Cause.PROMPT_TOO_LONG: r"context.(length|window|size)|maximum context|max.model.len|model_length|"
    r"too (long|many tokens)|context limit|inputs.? (tokens|must have less than)|input token count",
    Cause.NEEDS_REASONING: r"^(?=.*(missing|must|require|expected))"
    r".*(reasoning.(content|details)|thought.?signature|thinking.{0,3}block)",
}
BROKEN_FINISH = re.compile(
    "error|abort|cancel|content_filter|insufficient|malformed|model_length|context", re.I
)
"""Reasons for the end of a reply that make it a failure, though it came with a 200."""


def cause_of(status: int | None, text: str) -> Cause:
    found = Cause.NO_CREDIT if status == 402 else None
    found = found or next(
        (cause for cause, words in _WORDS.items() if re.search(words, text[:4000], re.I)), None
    )
    is_too_long = found is Cause.PROMPT_TOO_LONG and status == 403  # As Together answers.
    if found and (is_too_long or found in (Cause.NO_CREDIT, Cause.BAD_CALL)):
        return found
    return (found or Cause.REFUSED) if status in (400, 404, 413, 422) else Cause.OUTAGE


def move_after(cause: Cause, said: str, attempt: str, interface: Interface, view: View) -> Move:
    """What a failed request counts as. `attempt` is what the model wrote, where the provider says."""
    if cause in (Cause.BAD_CALL, Cause.REPLY_TOO_LONG):
        return read_reply(attempt, interface, view, cut_off=cause is Cause.REPLY_TOO_LONG)
    return Move(
        None, Outcome.CONTEXT_FULL if cause is Cause.PROMPT_TOO_LONG else Outcome.ENDPOINT_ERROR, said
    )


def unless_our_limit(move: Move, *, users_limit: int | None) -> Move:
    """A reply that was cut off is the model's mistake only under a limit that the user chose."""
    is_ours = move.error is Outcome.REPLY_CUT_OFF and users_limit is None
    return move._replace(error=Outcome.CUT_SHORT) if is_ours else move
