"""The one loop in which agents play, shared by training, evaluation and analysis."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from tree_tasks import FORGET, Episode, Interface, Move, Task
from tree_tasks.game.episode import Playable, Rules
from tree_tasks.game.memory import ALL
from tree_tasks.game.searchers import Searcher, should_forget
from tree_tasks.interfaces import FILES, UPDOWN, VARIED
from tree_tasks.interfaces.vocabulary import is_drawn_name
from tree_tasks.storage.files import JsonObject

T = TypeVar("T", bound=Playable)
Act = Callable[[list[int]], Sequence[Move | int]]
"""Given the indices of the episodes still running, return one move for each."""
Description = JsonObject
"""What `Agent.describe` gives. Each agent chooses its own keys."""


class Agent(ABC):
    """Whatever picks actions. Subclass it to evaluate an agent of your own."""

    name: str = "agent"
    batch_size: int = 256
    """How many episodes `begin` is given at once."""
    concurrency: int = 1
    """How many batches may be played at the same time, in threads."""
    billed_tokens: int | None = 0
    """What an endpoint has billed it so far. None if the endpoint does not say."""
    interface: Interface = UPDOWN
    """The interface of the episodes that it is given without one of their own."""
    keeps_interface = False
    """Whether that holds for every task, because the user chose it or it is a compact agent."""

    @abstractmethod
    def begin(self, episodes: Sequence[Episode]) -> Act:
        """Prepare for a batch of episodes, and return the function that moves in them."""

    def interface_for(self, task: Task) -> Interface:
        """Return the interface that it plays the task in: its own, or `files` where that does not suit.

        A query needs names, which `updown` does not list. And a user's tree should get no random wording.
        """
        if self.keeps_interface or self.interface not in (UPDOWN, VARIED):
            return self.interface
        is_own_tree = not is_drawn_name(task.names[0])
        return FILES if task.query or (is_own_tree and self.interface is VARIED) else self.interface

    def describe(self) -> Description:
        """Return what results record about this agent. An evaluation only continues while it is unchanged."""
        return {}

    def first_prompt(self, episode: Episode) -> str | None:
        """Return exactly what a prompted model reads before its first move, for results to keep."""
        return None

    def check(self, task: Task) -> None:  # noqa: B027 - most agents can play any task
        """Raise `InputError` if this agent cannot play the task."""

    def check_size(self, task: Task) -> None:  # noqa: B027 - most agents can play a tree of any size
        """Raise `InputError` if this agent cannot be shown all of the task's tree in one game."""

    def check_rules(self, rules: Rules) -> None:  # noqa: B027 - most agents can play by any
        """Raise `InputError` if this agent cannot play by these rules."""

    def check_interface(self, interface: Interface) -> None:  # noqa: B027 - most agents can read any
        """Raise `InputError` if this agent cannot play in the interface."""


class SearcherAgent(Agent):
    """An agent that plays by a function of the episode, such as a reference searcher.

    Under the memory `own:N`, it first forgets whatever a search no longer needs.
    """

    def __init__(self, name: str, searcher: Searcher) -> None:
        self.name = name
        self.searcher = searcher

    def begin(self, episodes: Sequence[Episode]) -> Act:
        """Return the function that asks the searcher for each running episode's move."""
        return lambda live: [
            FORGET if should_forget(episodes[row]) else self.searcher(episodes[row]) for row in live
        ]

    def describe(self) -> Description:
        """Return what results record: only that it is a reference searcher."""
        return {"mode": "reference"}


def check_playable(agent: Agent, episode: Episode) -> None:
    """Raise `InputError` if the agent cannot play the episode.

    A tree's size is no obstacle under a limited memory, or in a game that stops at the first mistake.
    """
    agent.check(episode.task)
    agent.check_rules(episode.rules)
    if episode.memory.kind == ALL and not episode.ends_at_mistake:
        agent.check_size(episode.task)


def turns(act: Act, episodes: Sequence[T]) -> Iterator[list[T]]:
    """Move in all running episodes, turn by turn, and yield those that each turn ended."""
    live = [index for index, episode in enumerate(episodes) if episode.outcome is None]
    while live:
        for index, move in zip(live, act(live), strict=True):
            episodes[index].step(move)
        yield [episodes[index] for index in live if episodes[index].outcome is not None]
        live = [index for index in live if episodes[index].outcome is None]


def rollout(agent: Agent, episodes: Sequence[Episode]) -> Sequence[Episode]:
    """Play the episodes to their ends, in place, and return them."""
    for episode in episodes:
        episode.default_to(agent.interface_for(episode.task))
        check_playable(agent, episode)
    for start in range(0, len(episodes), agent.batch_size):
        batch = episodes[start : start + agent.batch_size]
        for _ in turns(agent.begin(batch), batch):
            pass
    return episodes
