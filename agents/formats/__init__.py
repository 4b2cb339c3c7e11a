"""How an episode becomes token ids."""

from collections.abc import Callable
from typing import Protocol

from tree_tasks.rules import Episode


class Format(Protocol):
    name: str
    """What results call it."""
    actions: list[tuple[int, ...]]
    """The tokens of each action."""

    def transcript(self, episode: Episode) -> Callable[[], list[int]]:
        """A function that gives the ids up to the coming move, as the episode goes on."""
