"""How a game is put into words. `base.py` says what an interface is, and these are built in."""

from tree_tasks.errors import InputError
from tree_tasks.interfaces.base import FILES, UPDOWN, Call, Interface, Tool, View
from tree_tasks.interfaces.scripted import PRODUCTS
from tree_tasks.interfaces.varied import VARIED

__all__ = ["FILES", "UPDOWN", "VARIED", "Call", "Interface", "Tool", "View"]

INTERFACES: dict[str, Interface] = {
    interface.name: interface for interface in (UPDOWN, FILES, VARIED, *PRODUCTS)
}
HELD_OUT = (*PRODUCTS, FILES)
"""Those of the benchmark `transfer`."""


def built_in(name: str) -> Interface:
    """Return the built-in interface of that name, or raise an `InputError` that lists them."""
    if name not in INTERFACES:
        raise InputError(f"interface is {name!r}; choose from {', '.join(INTERFACES)}, or FILE.py:CLASS.")
    return INTERFACES[name]


def usual_interface(*, has_query: bool) -> Interface:
    """Return the default interface: `updown`, or `files` for a query, since `updown` lists no names."""
    return FILES if has_query else UPDOWN
