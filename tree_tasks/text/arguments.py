"""A call's arguments as its tool's schema wants them, from the many forms in which they arrive."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from tree_tasks.interfaces.base import Schema

WRAPPER_KEYS = ("arguments", "parameters", "args", "action_input", "input", "properties")
QUOTED = r"""(?:"(?:[^"\\\n]|\\.){0,1200}"|(?<!\w)'[^'\n]{0,1200}')"""
_WRITTEN = re.compile(
    rf"""\s*(?:(?P<mark>["']?)(?P<key>\w+)(?P=mark)\s*[=:]\s*)?
    (?: (?P<quoted>{QUOTED}) | <[^<>]+>(?P<marked>.*?)<[^<>]+> | (?P<bare>[^,]*[^,\s]) ) \s*(?:,|$)""",
    re.VERBOSE,
)
_WRAPPED = re.compile(r"""\s*(?:```\w*\s*)?(["'\\]*[{\[].*)""", re.DOTALL)
_INTEGER = re.compile(r"""\s*(?:["']|<[^<>]+>)?(-?[0-9]{1,18})(?:\.0)?(?:["']|<[^<>]+>)?\s*""")


def fitted(given: object, parameters: Schema) -> dict[str, object] | None:
    """The arguments by name, as their types. None if one that is required is missing or of another type."""
    schemas = parameters.get("properties", {})
    named = _by_name(given, list(schemas)) if schemas else {}
    typed = {name: _as_type(named.get(name), name, schema.get("type")) for name, schema in schemas.items()}
    arguments = {name: value for name, value in typed.items() if value is not None}
    return arguments if arguments.keys() >= set(parameters.get("required", ())) else None


def leading_json(text: str) -> object:
    for candidate in (text, text.replace("'", '"')):
        with suppress(ValueError, RecursionError):
            return json.JSONDecoder().raw_decode(candidate.lstrip())[0]
    return None


def _by_name(given: object, names: Sequence[str]) -> dict[str, object]:
    """Servers wrap the arguments in further strings, fences, lists and objects."""
    for _ in range(8):
        if isinstance(given, dict):
            if given.keys() & set(names):
                return given
            given = next((given[key] for key in WRAPPER_KEYS if key in given), None)
        elif isinstance(given, list) and len(given) == 1:
            given = given[0]
        elif not isinstance(given, str):
            return {names[0]: given}
        elif (inner := _unwrapped(given)) is not None:
            given = inner
        else:
            return _written_out(given, names)
    return {}


def _unwrapped(text: str) -> object:
    """The JSON in it. A quoted name such as `"{x}"` or `"[id]"` only begins like some."""
    wrapped = _WRAPPED.match(text)
    inner = leading_json(wrapped[1]) if wrapped else None
    is_name = isinstance(inner, str) and _unwrapped(inner) is None and not re.search("[:=]", inner)
    return None if is_name else inner


def _written_out(text: str, names: Sequence[str]) -> dict[str, object]:
    """From `2`, `child=2` or `{child: 2}`."""
    found: dict[str, object] = {}
    for position, part in enumerate(_WRITTEN.finditer(text[:4000].strip(" \t\n{}"))):
        if not part["key"] and position >= len(names):
            return {}
        value = part["marked"] or part["bare"]
        if quoted := part["quoted"]:
            value = quoted[1:-1] if quoted[0] == "'" else leading_json(quoted)
        found[part["key"] or names[position]] = value
    return found


def _as_type(value: object, name: str, kind: str | None) -> object:
    if kind == "integer":
        number = _INTEGER.fullmatch(str(_by_name(value, [name]).get(name))[:200])
        return int(number[1]) if number else None
    if kind == "string":
        return str(value) if type(value) in (str, int) else None
    return leading_json(value) if kind and isinstance(value, str) else value
