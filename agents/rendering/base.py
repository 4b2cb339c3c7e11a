"""What policies, the trainer and the analysis may ask of a format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from transformers import PreTrainedTokenizerBase

from agents.rendering.encoding import Span
from tree_tasks.game.episode import Episode, Observation
from tree_tasks.game.tasks import Task
from tree_tasks.interfaces import Interface

Tokens = tuple[int, ...]


class Format(ABC):
    """An episode in one interface, as the token ids of one tokenizer."""

    name: str
    tokenizer: PreTrainedTokenizerBase
    interface: Interface
    k: int

    @abstractmethod
    def transcript(self, episode: Episode) -> Callable[[], list[int]]:
        """A function that gives the ids up to the coming move, as the episode goes on."""

    @abstractmethod
    def actions_at(self, episode: Episode) -> Sequence[Tokens]:
        """The tokens of each action, where the agent stands now."""


class TrainedFormat(Format):
    """A format that agents are trained in. Its ids only ever grow at their end."""

    @property
    @abstractmethod
    def actions(self) -> Sequence[Tokens]:
        """The tokens of each action. Raises `InputError` if they differ from node to node."""

    @abstractmethod
    def longest_game(self, episode: Episode, pool: int | None) -> int:
        """In tokens. `pool` is given where names are drawn anew."""

    @abstractmethod
    def spans(self, episode: Episode, seen: Sequence[Observation], actions: Sequence[int]) -> list[Span]:
        """The labelled transcript of an episode like this one, had it shown this and taken these actions."""

    def check(self, task: Task) -> None:
        """Raise `InputError` if the task cannot be shown."""
        task.require_k(self.k)
