"""The built-in interfaces, and finding an interface by what the user typed."""

from tree_tasks.errors import InputError
from tree_tasks.interfaces.base import Call, Interface, Tool, View
from tree_tasks.interfaces.file_system import FILES
from tree_tasks.interfaces.updown import UPDOWN
from tree_tasks.user_code import load_class

__all__ = ["FILES", "UPDOWN", "Call", "Interface", "Tool", "View"]

INTERFACES: dict[str, Interface] = {each.name: each for each in (UPDOWN, FILES)}
INTERFACE_HELP = f"how the game is shown: {', '.join(INTERFACES)}, or FILE.py:CLASS (the file is run)"
InterfaceInput = Interface | type[Interface] | str | None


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
        if given not in INTERFACES:
            raise InputError(
                f"interface is {given!r}; choose from {', '.join(INTERFACES)}, or FILE.py:CLASS."
            )
        return INTERFACES[given]
    try:
        interface = given if isinstance(given, Interface) else load_class(given, Interface, "interface")()  # type: ignore[type-abstract]
    except TypeError as error:
        raise InputError(f"cannot make the interface {given}: {error}.") from None
    if interface not in INTERFACES.values():
        _check(interface)
    return interface


def _check(interface: Interface) -> None:
    """A mistake here would be counted as the model's."""
    if interface.name in INTERFACES:
        raise InputError(f"a built-in interface is called {interface.name}; give yours another `name`.")
    view = View.sample(3)
    tools = {tool["function"]["name"]: tool["function"]["parameters"] for tool in interface.tools(view.k)}
    if not all(name.isidentifier() for name in tools):
        raise InputError(f"the tools of {interface.name} must be named in letters, digits and underscores.")
    for action, call in enumerate(interface.calls(view)):
        if (
            call.name not in tools
            or list(call.arguments) != list(tools[call.name].get("properties", ()))[: len(call.arguments)]
        ):
            raise InputError(
                f"{interface.name} writes {call}, which lacks a tool with those parameters in that order."
            )
        if (read := interface.action(call, view)) != action:
            raise InputError(f"{interface.name} writes action {action} as {call}, but reads that as {read}.")


def require_fixed(interface: Interface, k: int, user: str) -> list[Call]:
    """The calls, if they are the same at every node, and an observation is just a status and a name."""
    view, other = View.sample(k), View(k, "dead_end", "leaf", ("a", "b"), (), ("leaf",) * k)
    if interface.calls(view) != interface.calls(other) or interface.show(view) != UPDOWN.show(view):
        raise InputError(
            f"{user} cannot use the interface {interface.name}: it needs observations such as `open n17`, "
            "and calls that are the same at every node."
        )
    return interface.calls(view)
