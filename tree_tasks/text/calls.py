"""Reading a tool's name and arguments as a move. Values are parsed, and never executed.

Models write values in JSON, in Python or with bare keys, and servers wrap them further. A node's name may be
copied as we showed it, or typed as it looks.
"""

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice

from jsonschema import Draft202012Validator

from tree_tasks.game.moves import FORGET, Move, Outcome
from tree_tasks.interfaces.base import FORGET_CALL, Call, Interface, Schema, View, quoted

MAX_CHARACTERS = 8000
"""Of a call's arguments."""
_CLOSERS_TRIED = 32
_QUOTE_TOKENS = re.compile(r'<\|"\|>(.*?)<\|"\|>|<escape>(.*?)<escape>', re.DOTALL)
_JSON = json.JSONDecoder(strict=False, parse_float=str)
"""A number with a point keeps its spelling, since `1.10` may be a name."""
warnings.filterwarnings("ignore", module="<reply>")  # About escapes that Python does not know.

MOST_MOVES = 200
"""Of one reply. Any more are not played."""

RawCall = tuple[object, object]
"""A tool's name and arguments, not yet checked. A call that breaks off has None for its name."""
Arguments = tuple[list[object], dict[str, object]]


def leading_value(text: str) -> object:
    """Return the JSON value, or the object in braces, with which the text begins, or else None."""
    text = text.lstrip()[:MAX_CHARACTERS]
    with suppress(ValueError, RecursionError):
        return _JSON.raw_decode(text)[0]
    if text.startswith("{"):
        text = _QUOTE_TOKENS.sub(lambda match: json.dumps(match[1] or match[2] or ""), text)
        for source in _prefixes_ending_in(text, "}"):
            if isinstance(node := _parse_expression(source), ast.Dict):
                return _literal_value(node, source)
    return None


def written_arguments(text: str) -> Arguments | None:
    """Parse text like `2, key="a"` into positional and named arguments, or return None.

    A value that is no string, list or object stays the text that was written.
    """
    source = f"call({text})"
    node = _parse_expression(source)
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        return None
    named = {str(keyword.arg): _literal_value(keyword.value, source) for keyword in node.keywords}
    return [_literal_value(argument, source) for argument in node.args], named


def in_brackets(text: str) -> str | None:
    """Return a call's arguments as text, given all that follows its opening bracket, or None if unclosed."""
    candidates = [source[:-1] for source in _prefixes_ending_in(text[:MAX_CHARACTERS], ")")]
    parsed = (inside for inside in candidates if written_arguments(inside))
    balanced = (
        inside for inside in candidates if inside.count("(") == inside.count(")") and "\n" not in inside
    )
    is_quoted = bool(candidates) and bool(re.match(r"""\s*(\w+\s*=\s*)?["']""", text))
    return next(chain(parsed, balanced) if is_quoted else chain(balanced, parsed), None)


def _prefixes_ending_in(text: str, closer: str) -> Iterator[str]:
    """Yield the first few prefixes of the text that end in `closer`, shortest first."""
    return (text[: match.end()] for match in islice(re.finditer(re.escape(closer), text), _CLOSERS_TRIED))


def _parse_expression(source: str) -> ast.expr | None:
    """Parse a Python expression without running it, or return None if it is none."""
    try:
        return ast.parse(source, "<reply>", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _literal_value(node: ast.expr, source: str) -> object:
    """Return the string, list or dict that a syntax node spells, or else its source text."""
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {
            str(_literal_value(key, source)): _literal_value(value, source) for key, value in pairs if key
        }
    if isinstance(node, ast.List):
        return [_literal_value(item, source) for item in node.elts]
    written = ast.get_source_segment(source, node) or ""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        with suppress(ValueError):  # JSON's escapes differ from Python's for emoji and slashes.
            return json.loads(written)
        return node.value
    return written


WRAPPER_KEYS = ("arguments", "parameters", "args", "action_input", "input", "properties")
_FORM_KEYWORDS = ("type", "required", "anyOf", "oneOf")
"""The keywords of a schema that say what a call looks like. The others say which values exist."""
_JSON_WORDS = {"True": "true", "False": "false", "None": "null"}


def typed_arguments(raw: object, parameters: Schema) -> dict[str, object] | Outcome:
    """Return the arguments by name and in their schema's types, or else the `Outcome` of their misfit.

    That is `UNREADABLE_REPLY` for a missing argument or a wrong type, and otherwise `NO_SUCH_ACTION`. Null
    arguments, and those that the schema does not name, are dropped.
    """
    schemas = parameters.get("properties", {})
    named = _named_arguments(raw, list(schemas)) if schemas else {}
    arguments = {
        name: _as_type(named[name], schemas[name]) for name in schemas if named.get(name) is not None
    }
    broken = {error.validator for error in Draft202012Validator(parameters).iter_errors(arguments)}
    if broken:
        return Outcome.NO_SUCH_ACTION if broken.isdisjoint(_FORM_KEYWORDS) else Outcome.UNREADABLE_REPLY
    return arguments


def _named_arguments(raw: object, names: Sequence[str]) -> dict[str, object]:
    """Return arguments by name, without the strings, lists and objects that servers wrap them in.

    Values without a name are matched to `names` in order. What cannot be read gives an empty dictionary.
    """
    for _ in range(8):
        if isinstance(raw, dict) and raw.keys() & set(names):
            return raw
        if isinstance(raw, dict):
            raw = next((raw[key] for key in WRAPPER_KEYS if key in raw), None)
        elif isinstance(raw, list) and len(raw) == 1 and isinstance(raw[0], dict):
            raw = raw[0]
        elif isinstance(raw, list):
            return dict(zip(names, raw, strict=False)) if len(raw) <= len(names) else {}
        elif isinstance(raw, str):
            raw = _arguments_in_text(raw, names)
        else:
            return {names[0]: raw}
    return {}


def _arguments_in_text(text: str, names: Sequence[str]) -> object:
    """Parse arguments from an object in braces, perhaps quoted or fenced, or from a call's brackets.

    Any other text is the value of the only parameter, or gives None if there are several.
    """
    text = re.sub(r"^```\w*", "", text.strip()).strip()[:MAX_CHARACTERS]
    value = leading_value(text)
    if isinstance(value, dict):
        return value
    if (
        isinstance(value, str)
        and isinstance(inner := leading_value(value), dict)
        and inner.keys() & {*names, *WRAPPER_KEYS}
    ):
        return inner
    if (written := written_arguments(text)) and len(written[0]) <= len(names):
        return dict(zip(names, written[0], strict=False)) | written[1]
    if len(names) > 1:
        return None
    bare = re.sub(rf"""^["']?{re.escape(names[0])}["']?\s*[=:]\s*""", "", text)
    return {names[0]: _unwrapped(bare)}


def _as_type(value: object, schema: Schema) -> object:
    """Convert a value to its schema's type. Text may stand for a number or truth value, and vice versa.

    A value that cannot be converted is returned without an error.
    """
    validator = Draft202012Validator(schema)
    if isinstance(value, str) and schema.get("type") != "string" and not validator.is_valid(value):
        text = value.strip().strip("\"'")
        with suppress(ValueError, RecursionError):
            value = json.loads(_JSON_WORDS.get(text, text))
    if isinstance(value, list) and isinstance(schema.get("items"), dict):
        return [_as_type(item, schema["items"]) for item in value]
    if schema.get("type") == "string" and isinstance(value, int | float):
        return json.dumps(value)
    if schema.get("type") == "integer" and isinstance(value, float) and value.is_integer():
        return int(value)
    return value


ZERO_WIDTH_SPACE = "\u200b"
_NAME = re.compile(
    r"\s*(?:(?:functions?|tools?|default_api)[.:])?(\w+)(?::\d+|<\|.*|\((.*)\))?\s*", re.DOTALL
)
_PLAIN_MARKS = str.maketrans(
    "\u2018\u2019\u02bc\u201c\u201d\u2010\u2012\u2013\u2014\u2212", "'''\"\"-----", "\ufe0e\ufe0f"
)


def read_call(name: object, arguments: object, interface: Interface, view: View) -> Move:
    """Return the move in a call that a parser has taken apart, or a `Move` with an `error`."""
    return read_calls([(name, arguments)], interface, view)


def read_calls(
    calls: Sequence[RawCall],
    interface: Interface,
    view: View,
    *,
    cut_off: bool = False,
    room: int = MOST_MOVES,
) -> Move:
    """Return the move in the first of a reply's calls, or a `Move` with an `error`.

    Under lenient rules, its `then` reads the next of up to `room` moves, and a path is a move for each level.
    """
    (name, arguments), *later = calls or [(None, None)]
    unreadable = Move(None, Outcome.REPLY_CUT_OFF if cut_off else Outcome.UNREADABLE_REPLY)
    if not name:
        return unreadable
    tools = {tool["function"]["name"].lower(): tool["function"] for tool in interface.tools(view.k)}
    written = _NAME.fullmatch(str(name))
    if not written or not (tool := tools.get(written[1].lower())):
        return Move(None, Outcome.NO_SUCH_ACTION)
    typed = typed_arguments(written[2] or arguments, tool["parameters"])
    if isinstance(typed, Outcome):
        return unreadable if typed is Outcome.UNREADABLE_REPLY else Move(None, typed)
    call = Call(tool["name"], typed)
    action = _matching_action(call, interface, view)
    if action is None and view.lenient and (levels := interface.split(call, view)):
        call, later = levels[0], [*levels[1:], *later]
        action = _matching_action(call, interface, view)
    if call == FORGET_CALL == interface.write(FORGET, view):
        action = FORGET
    elif action not in range(view.k + 1):
        return Move(None, Outcome.NO_SUCH_ACTION)
    if later and view.lenient and room > 1:
        return Move(action, then=partial(_read_later, later, interface, cut_off, room - 1))
    return Move(action)


def _read_later(calls: Sequence[RawCall], interface: Interface, cut_off: bool, room: int, view: View) -> Move:
    """Return the move in the first of a reply's remaining calls, read from `view`.

    One with an error gets its call as its `reply`, since providers refuse an empty turn.
    """
    move = read_calls(calls, interface, view, cut_off=cut_off, room=room)
    name, arguments = calls[0]
    return move._replace(reply=quoted({"name": name, "arguments": arguments})) if move.error else move


def _matching_action(call: Call, interface: Interface, view: View) -> int | None:
    """Return the action that a call means, or None.

    It is tried as written, then by the interface's own reading, and last by how its names look.
    """
    offered = interface.calls(view)
    as_shown = [_map_strings(call, change) for change in (str, _unmarked, _unquoted, _unwrapped)]
    for reading in as_shown:
        if reading in offered:
            return offered.index(reading)
    for reading in as_shown:
        with suppress(ValueError, LookupError, TypeError):  # How a lookup says that there is no such entry.
            if (action := interface.action(reading, view._replace(children=view.entries))) is not None:
                return action
    looks = [_map_strings(reading, _lookalike_key) for reading in as_shown]
    alike = [action for action, other in enumerate(offered) if _map_strings(other, _lookalike_key) in looks]
    return alike[0] if len(alike) == 1 else None


def _map_strings(call: Call, change: Callable[[str], str]) -> Call:
    """Return the call with `change` applied to each argument that is text."""
    values = call.arguments.items()
    return Call(
        call.name, {name: change(value) if isinstance(value, str) else value for name, value in values}
    )


def _unmarked(text: str) -> str:
    """Remove each zero-width space after `<` or `[`, where `without_markup` puts them."""
    return re.sub(f"(?<=[<[]){ZERO_WIDTH_SPACE}", "", text)


def _unquoted(text: str) -> str:
    """Remove the quotes and escapes that a listing puts on a name, also if that is one part of a path."""
    return re.sub(r'"(?:\\.|[^"\\])*"', lambda name: str(leading_value(name[0])), _unmarked(text))


def _unwrapped(text: str) -> str:
    """Remove one pair of quotation marks around the whole text, and the spaces that `without_markup` adds."""
    return re.sub(r"""^(["'`])(.*)\1$""", r"\2", _unmarked(text))


def _lookalike_key(text: str) -> str:
    """Normalize text, so that texts which a reader cannot tell apart become equal."""
    plain = unicodedata.normalize("NFKC", text).translate(_PLAIN_MARKS)
    spaced = " ".join("".join(letter for letter in plain if unicodedata.category(letter) != "Cf").split())
    return re.sub(r"""(?<=[\["'`]) """, "", spaced)  # Our own chat template puts a space there.
