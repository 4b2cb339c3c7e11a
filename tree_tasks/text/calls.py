"""From a tool's name and arguments to a move. A name may be copied as we showed it, or typed as it looks."""

import ast
import json
import re
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice

from jsonschema import Draft202012Validator

from tree_tasks.game.moves import Move, Outcome
from tree_tasks.interfaces.base import Call, Interface, Schema, View

MAX_CHARACTERS = 8000
"""Of a call's arguments."""
_CLOSERS_TRIED = 32
_QUOTE_TOKENS = re.compile(r'<\|"\|>(.*?)<\|"\|>|<escape>(.*?)<escape>', re.DOTALL)
_JSON = json.JSONDecoder(strict=False, parse_float=str)
"""A number with a point keeps its spelling, since `1.10` may be a name."""
warnings.filterwarnings("ignore", module="<reply>")  # About escapes that Python does not know.

Arguments = tuple[list[object], dict[str, object]]


def leading_value(text: str) -> object:
    """The JSON value, or the object in braces, with which the text begins. Otherwise None."""
    text = text.lstrip()[:MAX_CHARACTERS]
    with suppress(ValueError, RecursionError):
        return _JSON.raw_decode(text)[0]
    if text.startswith("{"):
        text = _QUOTE_TOKENS.sub(lambda found: json.dumps(found[1] or found[2] or ""), text)
        for source in _up_to(text, "}"):
            if isinstance(node := _parsed(source), ast.Dict):
                return _value(node, source)
    return None


def written_arguments(text: str) -> Arguments | None:
    """From `2, key="a"`. A value that is no string, list or object stays the text that was written."""
    source = f"call({text})"
    node = _parsed(source)
    if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
        return None
    named = {str(keyword.arg): _value(keyword.value, source) for keyword in node.keywords}
    return [_value(argument, source) for argument in node.args], named


def in_brackets(text: str) -> str | None:
    """Given what follows a call's opening bracket: all up to the bracket that closes it."""
    candidates = [source[:-1] for source in _up_to(text[:MAX_CHARACTERS], ")")]
    parsed = (inside for inside in candidates if written_arguments(inside))
    balanced = (
        inside for inside in candidates if inside.count("(") == inside.count(")") and "\n" not in inside
    )
    is_quoted = bool(candidates) and bool(re.match(r"""\s*(\w+\s*=\s*)?["']""", text))
    return next(chain(parsed, balanced) if is_quoted else chain(balanced, parsed), None)


def _up_to(text: str, closer: str) -> Iterator[str]:
    return (text[: found.end()] for found in islice(re.finditer(re.escape(closer), text), _CLOSERS_TRIED))


def _parsed(source: str) -> ast.expr | None:
    try:
        return ast.parse(source, "<reply>", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _value(node: ast.expr, source: str) -> object:
    if isinstance(node, ast.Dict):
        pairs = zip(node.keys, node.values, strict=True)
        return {str(_value(key, source)): _value(value, source) for key, value in pairs if key}
    if isinstance(node, ast.List):
        return [_value(item, source) for item in node.elts]
    written = ast.get_source_segment(source, node) or ""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        with suppress(ValueError):  # JSON's escapes differ from Python's for emoji and slashes.
            return json.loads(written)
        return node.value
    return written


WRAPPER_KEYS = ("arguments", "parameters", "args", "action_input", "input", "properties")
_OF_FORM = ("type", "required", "anyOf", "oneOf")
"""The keywords of a schema that say what a call looks like. The others say which values exist."""
_WORDS = {"True": "true", "False": "false", "None": "null"}


def typed_arguments(given: object, parameters: Schema) -> dict[str, object] | Outcome:
    """The arguments by name, or why they do not fit the schema."""
    schemas = parameters.get("properties", {})
    named = _by_name(given, list(schemas)) if schemas else {}
    arguments = {
        name: _as_type(named[name], schemas[name]) for name in schemas if named.get(name) is not None
    }
    broken = {error.validator for error in Draft202012Validator(parameters).iter_errors(arguments)}
    if broken:
        return Outcome.NO_SUCH_ACTION if broken.isdisjoint(_OF_FORM) else Outcome.UNREADABLE_REPLY
    return arguments


def _by_name(given: object, names: Sequence[str]) -> dict[str, object]:
    """Servers wrap the arguments in further strings, fences, lists and objects."""
    for _ in range(8):
        if isinstance(given, dict) and given.keys() & set(names):
            return given
        if isinstance(given, dict):
            given = next((given[key] for key in WRAPPER_KEYS if key in given), None)
        elif isinstance(given, list) and len(given) == 1 and isinstance(given[0], dict):
            given = given[0]
        elif isinstance(given, list):
            return dict(zip(names, given, strict=False)) if len(given) <= len(names) else {}
        elif isinstance(given, str):
            given = _from_text(given, names)
        else:
            return {names[0]: given}
    return {}


def _from_text(text: str, names: Sequence[str]) -> object:
    """From an object in braces, perhaps in quotes or a fence, or from what stands in a call's brackets."""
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
    return {names[0]: re.sub(r"""^(["'])(.*)\1$""", r"\2", bare)}


def _as_type(value: object, schema: Schema) -> object:
    """Text may stand for a number or a truth value, and those for text."""
    validator = Draft202012Validator(schema)
    if isinstance(value, str) and schema.get("type") != "string" and not validator.is_valid(value):
        text = value.strip().strip("\"'")
        with suppress(ValueError, RecursionError):
            value = json.loads(_WORDS.get(text, text))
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


def read_call(
    name: object, arguments: object, interface: Interface, view: View, *, cut_off: bool = False
) -> Move:
    """The move in a call that some parser has already taken apart."""
    unreadable = Move(None, Outcome.REPLY_CUT_OFF if cut_off else Outcome.UNREADABLE_REPLY)
    if not name:
        return unreadable
    tools = {tool["function"]["name"].lower(): tool["function"] for tool in interface.tools(view.k)}
    written = _NAME.fullmatch(str(name))
    if not written or not (tool := tools.get(written[1].lower())):
        return Move(None, Outcome.NO_SUCH_ACTION)
    given = typed_arguments(written[2] or arguments, tool["parameters"])
    if isinstance(given, Outcome):
        return unreadable if given is Outcome.UNREADABLE_REPLY else Move(None, given)
    action = _action(Call(tool["name"], given), interface, view)
    return Move(action) if action in range(view.k + 1) else Move(None, Outcome.NO_SUCH_ACTION)


def _action(call: Call, interface: Interface, view: View) -> int | None:
    offered = interface.calls(view)
    as_shown = [call, _with_texts(call, _unmarked), _with_texts(call, _unquoted)]
    for reading in as_shown:
        if reading in offered:
            return offered.index(reading)
    for reading in as_shown:
        with suppress(ValueError, LookupError, TypeError):  # How a lookup says that there is no such entry.
            if (action := interface.action(reading, view._replace(children=view.entries))) is not None:
                return action
    looks = [_with_texts(reading, _look) for reading in as_shown]
    alike = [action for action, other in enumerate(offered) if _with_texts(other, _look) in looks]
    return alike[0] if len(alike) == 1 else None


def _with_texts(call: Call, change: Callable[[str], str]) -> Call:
    values = call.arguments.items()
    return Call(
        call.name, {name: change(value) if isinstance(value, str) else value for name, value in values}
    )


def _unmarked(text: str) -> str:
    """Without what `without_markup` puts into a name."""
    return re.sub(f"(?<=[<[]){ZERO_WIDTH_SPACE}", "", text)


def _unquoted(text: str) -> str:
    """Without the quotes that a listing puts around a name, with or without their escapes."""
    text = _unmarked(text)
    if len(text) < 2 or not text[0] == text[-1] == '"':
        return text
    with suppress(ValueError):
        return str(json.loads(text))
    return text[1:-1]


def _look(text: str) -> str:
    """The same for texts that a reader cannot tell apart."""
    plain = unicodedata.normalize("NFKC", text).translate(_PLAIN_MARKS)
    spaced = " ".join("".join(letter for letter in plain if unicodedata.category(letter) != "Cf").split())
    return re.sub(r"""(?<=[\["'`]) """, "", spaced)  # Our own chat template puts a space there.
