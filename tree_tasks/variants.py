"""Naming and finding variants of the environment, which are subclasses of `Episode`."""

import runpy
from pathlib import Path

from tree_tasks.errors import InputError, first_line
from tree_tasks.rules import Episode

Environment = type[Episode]
ENVIRONMENT_HELP = "a variant: FILE.py:CLASS, a subclass of Episode. The file is run"


def load_environment(variant: Environment | str | None) -> Environment:
    """The class itself, or `FILE.py:CLASS`. Only ever give it what the user typed, since it runs the file."""
    found: object = variant or Episode
    if isinstance(found, str):
        file, _, name = found.rpartition(":")
        try:
            found = runpy.run_path(str(Path(file).expanduser()))[name]
        except Exception as error:
            raise InputError(
                f"cannot load the environment {variant} ({type(error).__name__}: {first_line(error)}); give "
                "FILE.py:CLASS."
            ) from error
    if not (isinstance(found, type) and issubclass(found, Episode)):
        raise InputError(f"the environment {variant} must be a subclass of tree_tasks.Episode.")
    return found


def variant_name(environment: Environment) -> str | None:
    """What records call it. The standard environment has no name."""
    return None if environment is Episode else environment.__name__
