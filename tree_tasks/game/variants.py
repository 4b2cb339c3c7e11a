"""Naming and finding variants of the environment, which are subclasses of `Episode`."""

from tree_tasks.game.episode import Episode
from tree_tasks.user_code import load_class

Environment = type[Episode]
ENVIRONMENT_HELP = "a variant: FILE.py:CLASS, a subclass of Episode. The file is run"


def load_environment(variant: Environment | str | None) -> Environment:
    return load_class(variant or Episode, Episode, "environment")


def variant_name(environment: Environment) -> str | None:
    """What records call it. The standard environment has no name."""
    return None if environment is Episode else environment.__name__
