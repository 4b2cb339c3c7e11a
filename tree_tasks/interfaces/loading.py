"""Finding an interface by what the user typed."""

from weakref import WeakSet

from tree_tasks.errors import InputError
from tree_tasks.interfaces import INTERFACES, built_in
from tree_tasks.interfaces.base import Interface
from tree_tasks.interfaces.checking import check_interface
from tree_tasks.interfaces.updown import UPDOWN
from tree_tasks.user_code import load_class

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
