"""Reading a move out of a model's reply, or out of an endpoint's failure. A reply is never executed.

The reader drops the reasoning, then takes the first structured call, or else the last bare one: structured
calls are meant to be run, while bare ones also appear in passing. Under lenient rules it takes all the
structured calls, or else the last bare ones that stand together.
"""

import json
import re
from collections.abc import Iterator, Sequence
from enum import Enum
from functools import lru_cache
from itertools import islice

from tree_tasks.errors import first_line
from tree_tasks.game.moves import Move, Outcome
from tree_tasks.interfaces import Interface, View
from tree_tasks.text.calls import (
    MAX_CHARACTERS,
    MOST_MOVES,
    WRAPPER_KEYS,
    ZERO_WIDTH_SPACE,
    RawCall,
    in_brackets,
    leading_value,
    read_calls,
    written_arguments,
)

_MASK, _MASKS_TRIED = "entry3141", 64
_BETWEEN_CALLS = re.compile(r"[\s,;&`]*(?:and\s)?(?:then\s|[-*]\s|\d+[.)]\s)?[\s`]*")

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


class _CallFinder:
    """Finds the calls to one interface's tools in a text, in each syntax that models write."""

    def __init__(self, interface: Interface, k: int) -> None:
        """Compile the patterns. Where a syntax has no mark, only a tool's name shows a call."""
        functions = [tool["function"] for tool in interface.tools(k)]
        self._names = [function["name"] for function in functions]
        keys = [
            re.escape(key) for function in functions for key in function["parameters"].get("properties", ())
        ]
        tools = "|".join(self._names)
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
        # What follows a name: an object, a tagged value, or the end of the call.
        argument = rf"""(?P<object>\{{)
        | (?P<key>{"|".join(keys) or "(?!)"})(?:</arg_key>\s*<arg_value|"[^<>]*|)>
          \n?+(?P<value>(?s:.*?))
          (?: </(?:[^<>]*parameter|param|arg_value|(?P=key))>
            | (?=\n<|</function>|</tool_call>) )                  # The model left out the closing tag.
        | </(?:function|tool_call|[^<>]*invoke)> | <｜tool▁call▁end｜> | <\|(?:tool_call_end|call)\|>"""
        self._bare = re.compile(rf"\b({tools})\(", re.IGNORECASE)
        self._structured = re.compile(structured, re.VERBOSE | re.MULTILINE)
        self._argument = re.compile(argument, re.VERBOSE)
        self.begun = re.compile(
            rf"""<\|?tool_call|\[TOOL_CALLS\]|tool▁call|\{{\s*["']name["']:\s*["'](?:{tools})\b"""
        )

    def bare_calls(self, text: str, start: int = 0) -> Iterator[tuple[RawCall, int, int]]:
        """Yield each call that is written like `down(2)`, with its start and end in the text."""
        while match := self._bare.search(text, start):
            start = match.end()
            if (inside := in_brackets(text[start : start + MAX_CHARACTERS])) is not None:
                start += len(inside) + 1
                yield (match[1], inside), match.start(), start

    def opens_with_prose(self, text: str) -> bool:
        """Return whether the last line has words before its first call, as a note of what was tried does."""
        return any(map(str.isalpha, self._bare.split(text.rpartition("\n")[2])[0]))

    def structured_calls(self, text: str) -> Iterator[RawCall]:
        """Yield each call in JSON or in a model family's own syntax."""
        for match in self._structured.finditer(text):
            rest = text[match.end() : match.end() + MAX_CHARACTERS]
            if match["json"]:
                if call := self._json_call(leading_value(match[0] + rest)):
                    yield call
            elif match["python"]:
                name: str | None = match["python"]
                while name and (inside := in_brackets(rest)) is not None:  # As in `[up(), down(2)]`.
                    yield name, inside
                    following = re.match(r"(?s)[\s,]+(\w+)\((.*)", rest[len(inside) + 1 :])
                    name, rest = following.groups() if following else (None, "")
            elif match["react"]:
                argument = re.match(r"[\s*]*Action Input[\s*]*:[\s*`]*(\{(?s:.*)|[^\n`]*)", rest)
                yield match["react"], argument[1] if argument else None
            else:
                yield self._named_call(match["named"], rest)

    def _named_call(self, name: str, rest: str) -> RawCall:
        """Return the call of the tool `name`, whose arguments follow in brackets, tags or braces in `rest`.

        If the call breaks off before its arguments can be read, it returns `(None, None)`.
        """
        if rest.startswith("(") and (inside := in_brackets(rest[1:])) is not None:
            return name, inside
        tagged: dict[str, str] = {}
        for part in self._argument.finditer(rest):
            if part["key"]:
                tagged.setdefault(part["key"], part["value"].strip("\n"))
            elif not part["object"] or tagged:
                return name, tagged
            elif (value := leading_value(rest[part.start() :])) is not None:
                return name, value
            else:
                break
        return (name, tagged) if tagged else (None, None)

    def _json_call(self, value: object) -> RawCall | None:
        """Return the call that a JSON value describes, or None if it is just data."""
        if not isinstance(value, dict):
            return None
        if len(value) == 1 and value.keys() <= set(self._names):
            return next(iter(value.items()))
        name = next((value[key] for key in _NAME_KEYS if isinstance(value.get(key), str)), None)
        arguments = next((value[key] for key in WRAPPER_KEYS if key in value), None)
        # Without arguments, only a known tool is a call: {"name": "n17"} is just data.
        if name is None or (arguments is None and name not in self._names):
            return None
        return name, value if arguments is None else arguments


_call_finder = lru_cache(maxsize=64)(_CallFinder)


def read_reply(reply: str, interface: Interface, view: View, *, cut_off: bool = False) -> Move:
    """Return the move in a reply, or a `Move` whose `error` says why there is none.

    If the reply was `cut_off`, a bare call counts only if it opens or ends the reply: one in the
    middle of unfinished prose may not be what the model was going to choose.
    """
    move = _read_unmasked(reply, interface, view, cut_off)
    if not move.error:
        return move._replace(reply=reply)
    for action, masked in islice(_with_a_name_masked(reply, view), _MASKS_TRIED):
        entries = (*view.entries[: action - 1], _MASK, *view.entries[action:])
        renamed = view._replace(children=entries) if view.children else view._replace(siblings=entries)
        if _read_unmasked(masked, interface, renamed, cut_off).action == action:
            return Move(action, reply=reply)
    return move._replace(reply=reply)


def _read_unmasked(reply: str, interface: Interface, view: View, cut_off: bool) -> Move:
    """Return the move in a reply's structured calls, or else in its last bare ones, or an error move.

    Reasoning is ignored. If the reply was `cut_off`, a bare call counts only if it opens or ends it.
    """
    text = without_reasoning(reply)[-MAX_REPLY_CHARACTERS:].strip()
    finder = _call_finder(interface, view.k)
    calls = list(islice(finder.structured_calls(text), MOST_MOVES if view.lenient else 1))
    begun = finder.begun.search(text)  # Prose in front of a broken call is not the call.
    if not calls and (bare := list(finder.bare_calls(text, begun.start() if begun else 0))):
        call, start, end = bare.pop()
        calls = [call]
        while view.lenient and bare and _BETWEEN_CALLS.fullmatch(text, bare[-1][2], start):
            if "\n" in text[bare[-1][2] : start] and finder.opens_with_prose(text[: bare[-1][2]]):
                break
            call, start, _ = bare.pop()
            calls.insert(0, call)
        if cut_off and start > 0 and end < len(text):
            calls = []
    return read_calls(calls, interface, view, cut_off=cut_off)


def _with_a_name_masked(reply: str, view: View) -> Iterator[tuple[int, str]]:
    """Yield a child's action and the reply with its name replaced by a plain word, once for each mention.

    Only names with unusual marks are masked, since they may look like syntax, as `</think>` or `1) a` do.
    """
    text = reply.replace(ZERO_WIDTH_SPACE, "")
    for action, name in sorted(enumerate(view.entries, 1), key=lambda entry: -len(entry[1])):
        if not re.fullmatch(r"\w[\w .-]*", name):
            shown = name.replace(ZERO_WIDTH_SPACE, "")
            spellings = (json.dumps(shown, ensure_ascii=False)[1:-1], json.dumps(shown)[1:-1], shown)
            for spelling in dict.fromkeys(filter(None, spellings)):
                for match in re.finditer(f"(?={re.escape(spelling)})", text):
                    yield action, text[: match.start()] + _MASK + text[match.start() + len(spelling) :]


def without_reasoning(reply: str) -> str:
    """Return the reply without its reasoning, also if that is unfinished."""
    return THOUGHT_START.split(THOUGHT_END.split(_THOUGHT_MESSAGE.sub(r"\1 ", reply))[-1])[0]


def through_first_call(text: str, interface: Interface, view: View) -> str | None:
    """Return the text up to the end of its first bare call, after which a base model would invent results.

    It is None if there is no such call yet, or if the first stands in reasoning or has an unclosed quote.
    """
    for (_, inside), start, end in islice(_call_finder(interface, view.k).bare_calls(text), 1):
        is_open_quote = str(inside).lstrip().startswith('"') and not written_arguments(str(inside))
        if without_reasoning(text[:end]).endswith(text[start:end]) and not is_open_quote:
            return text[:end]
    return None


class FailureCause(Enum):
    """Why an endpoint gave no plain answer, which decides whether the model is to blame.

    Providers agree on no codes, so each value is a pattern of their words. The first match counts.
    """

    NO_CREDIT = r"insufficient.(quota|balance|credit|funds)|credit balance|available credits"
    BAD_CALL = (
        r"tool_use_failed|failed_generation|output_parse_failed|malformed.function.call|"
        r"(error parsing|failed to parse) tool.call|tool call validation|tokens remaining in message header|"
        r"python-call-list:|json(:| parser) could not parse"  # From `transformers serve`.
    )
    REPLY_TOO_LONG = r"output limit was reached"
    PROMPT_TOO_LONG = (
        r"context.(length|window|size)|maximum context|max.model.len|model_length|"
        r"too (long|many tokens)|context limit|inputs.? (tokens|must have less than)|input token count"
    )
    NEEDS_REASONING = (
        r"^(?=.*(missing|must|require|expected))"
        r".*(reasoning.(content|details)|thought.?signature|thinking.{0,3}block)"
    )
    REFUSED = ""
    OUTAGE = "known by its status alone"


_AT_LIMIT = re.compile(r"length|max_(output_)?tokens", re.I)
_BY_MODEL = re.compile(
    r"stop(_sequence)?|eos(_token)?|end(_turn)?|completed?|tool_(calls?|use)|function_call", re.I
)
"""How providers say that the model itself ended its reply."""


def failure_cause(status: int | None, text: str) -> FailureCause:
    """Classify an endpoint's failure by its HTTP status and its message.

    Most causes are read from the message only with status 400, 404, 413 or 422. Otherwise it is an `OUTAGE`.
    """
    if status == 402:
        return FailureCause.NO_CREDIT
    cause = next(cause for cause in FailureCause if re.search(cause.value, text[:4000], re.I))
    is_too_long = cause is FailureCause.PROMPT_TOO_LONG and status == 403  # As Together answers.
    if (
        is_too_long
        or cause in (FailureCause.NO_CREDIT, FailureCause.BAD_CALL)
        or status in (400, 404, 413, 422)
    ):
        return cause
    return FailureCause.OUTAGE


class RequestError(Exception):
    """A request that got no plain answer. The `body` of the error may hold what the model wrote."""

    def __init__(self, text: str, status: int | None = None, body: object = None) -> None:
        """Work out the `cause` from the status and the text."""
        super().__init__(text)
        self.status = status
        self.cause = failure_cause(status, text)
        self._attempt = body.get("failed_generation") if isinstance(body, dict) else None

    def move(self, interface: Interface, view: View) -> Move:
        """Return the move that the failed request counts as.

        After a bad call or too long a reply, it is read from what the model wrote. Otherwise it is the error
        `CONTEXT_FULL` or `ENDPOINT_ERROR`, with the provider's message.
        """
        cut_off = self.cause is FailureCause.REPLY_TOO_LONG
        if cut_off or self.cause is FailureCause.BAD_CALL:
            return read_reply(str(self._attempt or ""), interface, view, cut_off=cut_off)
        is_full = self.cause is FailureCause.PROMPT_TOO_LONG
        return Move(None, Outcome.CONTEXT_FULL if is_full else Outcome.ENDPOINT_ERROR, first_line(self))


def read_answer(
    endings: Sequence[object], text: str, calls: Sequence[RawCall], interface: Interface, view: View
) -> Move:
    """Return the move in an endpoint's answer: in its `calls` if it parsed any, and otherwise in its `text`.

    `endings` are the reasons that it gives for the end of the reply, some of which may be None. Any but the
    model's own stop or a limit on tokens is a failure. Without a reason, a reply that cannot be read may have
    broken off, so that is not held against the model either.
    """
    stated = [str(ending) for ending in endings if ending]
    if not all(_BY_MODEL.fullmatch(ending) or _AT_LIMIT.fullmatch(ending) for ending in stated):
        return RequestError(f"the reply ended with {' and '.join(stated)}", 400).move(interface, view)
    cut_off = any(map(_AT_LIMIT.fullmatch, stated))
    if calls:
        move = read_calls(calls, interface, view, cut_off=cut_off)
    else:
        move = read_reply(text, interface, view, cut_off=cut_off)
    if move.error is Outcome.UNREADABLE_REPLY and not stated:
        return Move(None, Outcome.ENDPOINT_ERROR, "the reply held no call, and no reason for its end")
    return move


def excuse_default_limit(move: Move, *, users_limit: int | None) -> Move:
    """Return the move, with `REPLY_CUT_OFF` changed to the unscored `CUT_SHORT` if the user set no limit."""
    is_ours = move.error is Outcome.REPLY_CUT_OFF and users_limit is None
    return move._replace(error=Outcome.CUT_SHORT) if is_ours else move
