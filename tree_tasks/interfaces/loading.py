"""Loading an interface by what the user typed, and checking a user's own by playing sample episodes.

A mistake in an interface would be counted as the model's. So at each node, the text alone must tell a player
what kind of node this is and what to write, and each call must be read back as the move that it stands for.
"""

import json
from functools import cache
from typing import NoReturn

from tree_tasks.errors import InputError, first_line
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import DEAD_END, UP
from tree_tasks.game.tasks import RAGGED, TaskFamily
from tree_tasks.interfaces import INTERFACES, built_in
from tree_tasks.interfaces.base import Interface, View
from tree_tasks.text.replies import read_reply
from tree_tasks.user_code import is_users_file, load_class, place_of

INTERFACE_HELP = f"how the game is shown: {', '.join(INTERFACES)}, or FILE.py:CLASS (the file is run)"


InterfaceInput = Interface | type[Interface] | str | None


def load_interface(interface: InterfaceInput, trained_in: str | None = None) -> Interface:
    """Return the chosen interface, or else the built-in one that an agent was `trained_in`, or else `updown`.

    A choice of FILE.py:CLASS runs the file, and any interface that is not built in is checked once. With no
    choice, an agent that was trained in such an interface is refused.
    """
    if interface is None:
        if trained_in not in (None, *INTERFACES):
            raise InputError(
                f"the agent was trained in the interface {trained_in}, whose code it does not hold; give "
                f"that as --interface FILE.py:{trained_in}."
            )
        interface = trained_in or "updown"
    if isinstance(interface, str) and ":" not in interface:
        return built_in(interface)
    if not isinstance(interface, Interface):
        try:
            interface = load_class(interface, Interface, "interface")()  # type: ignore[type-abstract]
        except TypeError as error:
            raise InputError(f"cannot make the interface {interface}: {error}.") from None
    if interface not in INTERFACES.values():
        check_interface(interface)
    return interface


_SAMPLES = [TaskFamily(2, shape=shape).task(0, index) for shape in ("perfect", RAGGED) for index in (0, 1)]


@cache
def check_interface(interface: Interface) -> None:
    """Refuse a user's interface if it has a built-in name, or fails in a sample episode."""
    if interface.name in INTERFACES:
        raise InputError(f"a built-in interface is called {interface.name}; give yours another `name`.")
    try:
        for task in _SAMPLES:
            _check_episode(Episode(task, interface=interface))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{place_of(error)}the interface {interface.name} raised {type(error).__name__} in a sample "
            f"game ({first_line(error)})."
        ) from error


def require_counts(interface: Interface) -> None:
    """Refuse an interface that hides how many children a node has, which a ragged tree must show."""
    view = View.sample(3)._replace(ragged=True)
    if interface.show(view) == interface.show(view._replace(children=view.children[:2])):
        _refuse(interface, "show", "shows neither the children nor their number, which a ragged tree needs")


def _check_episode(episode: Episode) -> None:
    """Play an episode by depth-first search, and check the rules and each observation and call."""
    interface = episode.interface
    if not interface.rules(episode.task.k, False, episode.task.shape == RAGGED).strip():
        _refuse(interface, "rules", "has no rules")
    while episode.outcome is None:
        _check_observation(interface, episode.view())
        _check_calls(interface, episode.view())
        episode.step(episode.right_moves()[0])
    interface.show(episode.view())


def _check_observation(interface: Interface, view: View) -> None:
    """Refuse an observation that looks like a dead end's, or omits a name that a call needs."""
    text = interface.show(view)
    if not isinstance(text, str):
        _refuse(interface, "show", f"shows {text!r:.60}, which is no text")
    if not view.children:
        return
    if text == interface.show(view._replace(status=DEAD_END, children=())):
        _refuse(interface, "show", f"shows {text!r:.60} both for a dead end and for a node with children")
    for child in range(1, len(view.children) + 1):
        renamed = view._replace(children=(*view.children[: child - 1], "other", *view.children[child:]))
        if (
            interface.write(child, renamed) != interface.write(child, view)
            and interface.show(renamed) == text
        ):
            _refuse(interface, "show", f"never shows the name that {interface.write(child, view)} needs")


def _check_calls(interface: Interface, view: View) -> None:
    """Refuse calls that do not fit the tools, or are not read back as their own actions."""
    tools = {tool["function"]["name"]: tool["function"]["parameters"] for tool in interface.tools(view.k)}
    if not all(name.isidentifier() for name in tools):
        _refuse(interface, "tools", "must name its tools in letters, digits and underscores")
    for action, call in enumerate(interface.calls(view)):
        parameters = list(tools.get(call.name, {}).get("properties", ()))
        if call.name not in tools or list(call.arguments) != parameters[: len(call.arguments)]:
            _refuse(
                interface, "call", f"writes {call}, which lacks a tool with those parameters in that order"
            )
        for text in (str(call), json.dumps({"name": call.name, "arguments": dict(call.arguments)})):
            move = read_reply(text, interface, view)
            if move.error:
                _refuse(interface, "call", f"writes {call}, which does not fit the tool's schema")
            if move.action != action:
                _refuse(interface, "call", f"writes {call} for both action {move.action} and action {action}")
        is_legal = bool(view.ancestors if action == UP else view.children)
        if is_legal and (read := interface.action(call, view)) not in (None, action):
            _refuse(interface, "action", f"writes action {action} as {call}, but reads that as {read}")


def _refuse(interface: Interface, method: str, problem: str) -> NoReturn:
    """Raise an `InputError` that names the problem, and the file and line of the method at fault."""
    code = getattr(getattr(interface, method), "__code__", None)
    place = (
        f"{code.co_filename} line {code.co_firstlineno}: " if code and is_users_file(code.co_filename) else ""
    )
    raise InputError(f"{place}the interface {interface.name} {problem}; mend its `{method}`.")
