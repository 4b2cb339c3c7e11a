"""Finding an interface by what the user typed."""

import json
from typing import NoReturn
from weakref import WeakSet

from tree_tasks.errors import InputError, first_line
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import DEAD_END, UP
from tree_tasks.game.tasks import RAGGED, TaskFamily
from tree_tasks.interfaces import INTERFACES, built_in
from tree_tasks.interfaces.base import UPDOWN, Interface, View
from tree_tasks.text.replies import read_reply
from tree_tasks.user_code import is_users_file, load_class, place_of

INTERFACE_HELP = f"how the game is shown: {', '.join(INTERFACES)}, or FILE.py:CLASS (the file is run)"


InterfaceInput = Interface | type[Interface] | str | None


_CHECKED = WeakSet(INTERFACES.values())


def load_interface(given: InterfaceInput, trained_in: str | None = None) -> Interface:
    """The one given, or else the one that an agent was `trained_in`. Only what is given may name a file."""
    if given is None:
        if trained_in not in (None, *INTERFACES):
            raise InputError(
                f"the agent was trained in the interface {trained_in}, whose code it does not hold; give "
                f"that as --interface FILE.py:{trained_in}."
            )
        return INTERFACES[trained_in or UPDOWN.name]
    if isinstance(given, str) and ":" not in given:
        return built_in(given)
    try:
        interface = given if isinstance(given, Interface) else load_class(given, Interface, "interface")()  # type: ignore[type-abstract]
    except TypeError as error:
        raise InputError(f"cannot make the interface {given}: {error}.") from None
    if interface not in _CHECKED:
        check_interface(interface)
        _CHECKED.add(interface)
    return interface


_SAMPLES = [TaskFamily(2, shape=shape).task(0, index) for shape in ("perfect", RAGGED) for index in (0, 1)]


def check_interface(interface: Interface) -> None:
    if interface.name in INTERFACES:
        raise InputError(f"a built-in interface is called {interface.name}; give yours another `name`.")
    try:
        for task in _SAMPLES:
            _play(Episode(task, interface=interface))
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{place_of(error)}the interface {interface.name} raised {type(error).__name__} in a sample "
            f"game ({first_line(error)})."
        ) from error


def require_counts(interface: Interface) -> None:
    """In a ragged tree, a player must be able to tell how many children a node has."""
    view = View.sample(3)._replace(ragged=True)
    if interface.show(view) == interface.show(view._replace(children=view.children[:2])):
        _refuse(interface, "show", "shows neither the children nor their number, which a ragged tree needs")


def _play(episode: Episode) -> None:
    interface = episode.interface
    if not interface.rules(episode.task.k, False, episode.task.shape == RAGGED).strip():
        _refuse(interface, "rules", "has no rules")
    while episode.outcome is None:
        _check_observation(interface, episode.view())
        _check_calls(interface, episode.view())
        episode.step(episode.right_moves()[0])
    interface.show(episode.view())


def _check_observation(interface: Interface, view: View) -> None:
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
    code = getattr(getattr(interface, method), "__code__", None)
    place = (
        f"{code.co_filename} line {code.co_firstlineno}: " if code and is_users_file(code.co_filename) else ""
    )
    raise InputError(f"{place}the interface {interface.name} {problem}; mend its `{method}`.")
