"""From a tool's name and arguments to a move. A name may be copied as we showed it, or typed as it looks."""

import json
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress

from tree_tasks.game.moves import Move, Outcome
from tree_tasks.interfaces.base import Call, Interface, View
from tree_tasks.text.arguments import typed_arguments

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
