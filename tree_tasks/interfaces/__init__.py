"""How a game is put into words. `base.py` says what an interface is, and these are built in."""

from tree_tasks.errors import InputError
from tree_tasks.interfaces.base import FILES, UPDOWN, Call, Interface, Tool, View
from tree_tasks.interfaces.scripted import PRODUCTS
from tree_tasks.interfaces.varied import VARIED

__all__ = ["FILES", "UPDOWN", "VARIED", "Call", "Interface", "Tool", "View"]

INTERFACES: dict[str, Interface] = {each.name: each for each in (UPDOWN, FILES, VARIED, *PRODUCTS)}
HELD_OUT = (*PRODUCTS, FILES)
"""Those of the benchmark `transfer`."""


def built_in(name: str) -> Interface:
    if name not in INTERFACES:
        raise InputError(f"interface is {name!r}; choose from {', '.join(INTERFACES)}, or FILE.py:CLASS.")
    return INTERFACES[name]


def usual_interface(*, has_query: bool) -> Interface:
    """`updown` lists no names, so it leaves a query nothing to choose among."""
    return FILES if has_query else UPDOWN
