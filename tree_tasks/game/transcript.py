"""What rendering and playing need of an episode. `Episode` offers both, and so can a stand-in for one."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from tree_tasks.game.episode import Episode, Rules
from tree_tasks.game.moves import Move, Observation, Outcome, Step
from tree_tasks.game.streams import Stream
from tree_tasks.interfaces.base import Interface, View


class Transcript(Protocol):
    """What a model reads: a real episode, or a counterfactual of the analysis."""

    @property
    def rules(self) -> Rules: ...

    @property
    def interface(self) -> Interface: ...

    @property
    def steps(self) -> Sequence[Step]: ...

    @property
    def observations(self) -> Sequence[Observation]: ...

    @property
    def node_names(self) -> Sequence[str]: ...

    def view(self, turn: int = -1) -> View: ...


class Playable(Transcript, Protocol):
    """What a trained policy moves in: one episode, or several that take turns in a context."""

    stream: Stream
    outcome: Outcome | None
    prompt_tokens: int
    reply_tokens: int

    @property
    def steps_by_episode(self) -> Mapping[Episode, Sequence[int]]: ...

    def step(self, move: Move | int) -> None: ...
