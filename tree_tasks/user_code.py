"""Classes that users bring in a file of their own."""

import runpy
from pathlib import Path
from typing import TypeVar

from tree_tasks.errors import InputError, first_line

T = TypeVar("T")


def load_class(given: type[T] | str, base: type[T], what: str) -> type[T]:
    """The class itself, or `FILE.py:CLASS`. Only ever give it what the user typed, since it runs the file."""
    found: object = given
    if isinstance(given, str):
        file, _, name = given.rpartition(":")
        try:
            found = runpy.run_path(str(Path(file).expanduser()))[name]
        except Exception as error:
            raise InputError(
                f"cannot load the {what} {given} ({type(error).__name__}: {first_line(error)}); give "
                "FILE.py:CLASS."
            ) from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"the {what} {given} must be a subclass of tree_tasks.{base.__name__}.")
    return found
