"""Public names that are imported on first use, so that help and bad input need not wait for torch."""

import importlib
from collections.abc import Callable
from typing import Any


def on_first_use(**modules: str) -> Callable[[str], Any]:
    """Return a package's `__getattr__`, which imports each name from the module given for it."""

    def attribute(name: str) -> Any:
        """Import the module that defines the name, and return the name's value."""
        if name not in modules:
            raise AttributeError(name)
        return getattr(importlib.import_module(modules[name]), name)

    return attribute
