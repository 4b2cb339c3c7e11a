"""Several shallow games that take turns in one context, so that a policy is trained at every position.

A deep tree is a long context. This gives the length without the depth: no game is deeper than its stage.
No two games of a context share a name. Advantages are computed game by game, and a game that the context
cuts off is worth what the critic says. Long games are cut off most often, so success is Kaplan and Meier's.
"""

from collections.abc import Callable

from tree_tasks.game.episode import Episode, Rules
from tree_tasks.game.moves import Move, Observation, Outcome, Step
from tree_tasks.game.streams import Stream
from tree_tasks.interfaces.base import View
from tree_tasks.interfaces.updown import UPDOWN

ACTIONS_PER_GAME = 14
"""A context holds up to one running game for every so many of its actions."""
SWITCH_CHANCE = 0.3


class SharedContext:
    """A `Playable`. After a move it may show another game, and a game that ends is replaced.

    Nodes get a name when they are first shown, so that no two games share one.
    """

    interface = UPDOWN
    node_names = ()
    """None is known beforehand, and all will come from the pool."""

    def __init__(
        self, new_game: Callable[[int], Episode], actions: int, name_pool: int, stream: Stream
    ) -> None:
        self._new_game = new_game
        self._actions = min(actions, name_pool)
        self.stream = stream
        self._spare = stream.distinct(self._actions, name_pool)
        self._names: dict[tuple[Episode, str], str] = {}
        self.steps_by_episode: dict[Episode, list[int]] = {}
        """Each game that has moved, and at which of the context's steps."""
        self._running = list(map(new_game, range(1 + stream.below(max(actions // ACTIONS_PER_GAME, 1)))))
        self._started = len(self._running)
        self._turn = 0
        self.steps: list[Step] = []
        self.observations: list[Observation] = []
        self.outcome: Outcome | None = None
        self.prompt_tokens = self.reply_tokens = 0
        self._show()

    @property
    def rules(self) -> Rules:
        return self._running[0].rules

    def view(self, turn: int = -1) -> View:
        return View(self.rules.k, *self.observations[turn])

    def step(self, move: Move | int) -> None:
        move = move if isinstance(move, Move) else Move(move)
        if move.error:
            self.outcome = move.error
            return
        game = self._running[self._turn]
        game.step(move)
        self.steps_by_episode.setdefault(game, []).append(len(self.steps))
        self.steps.append(Step(move, game.node, None))
        if len(self.steps) == self._actions:
            self.outcome = Outcome.STEP_LIMIT
            return
        if game.outcome:
            self._running[self._turn] = self._new_game(self._started)
            self._started += 1
        if self.stream.random() < SWITCH_CHANCE:
            self._turn = self.stream.below(len(self._running))
        self._show()

    def _show(self) -> None:
        game = self._running[self._turn]
        status, name = game.observation
        if (game, name) not in self._names:
            self._names[game, name] = f"n{self._spare.pop()}"
        self.observations.append(Observation(status, self._names[game, name]))
