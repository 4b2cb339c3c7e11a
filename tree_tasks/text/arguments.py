"""A call's arguments as its tool's schema wants them, from the many forms in which they arrive."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress

from jsonschema import Draft202012Validator

from tree_tasks.game.moves import Outcome
from tree_tasks.interfaces.base import Schema
from tree_tasks.text.literals import MAX_CHARACTERS, leading_value, written_arguments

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
