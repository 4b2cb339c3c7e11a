"""Values as models write them: in JSON, in Python, or with bare keys. They are parsed, and never executed."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice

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
