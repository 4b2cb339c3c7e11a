"""The curriculum: stages of deeper trees, and shared contexts, which are long without being deep."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from tree_tasks import Episode, Move, Observation, Outcome, Stream, View
from tree_tasks.game.episode import Rules
from tree_tasks.game.memory import Memory
from tree_tasks.game.moves import Step
from tree_tasks.interfaces.base import UPDOWN

SMOOTHING = 0.2
"""The weight of the newest rollout in the running success, which starts each stage at zero."""


@dataclass
class Curriculum:
    """Progress through the stages. All of it goes into checkpoints."""

    depths: list[int]
    thresholds: list[float]
    episodes: int = 0
    running_success: float = 0.0
    passed_at: list[int] = field(default_factory=list)
    """For each stage passed so far, the episodes played by then."""
    weight: float = 0.0
    """What the running success would be had every game of this stage been won."""

    @property
    def stage(self) -> int:
        """The index of the stage that is being played. The last goes on after it is passed."""
        return min(len(self.passed_at), len(self.depths) - 1)

    @property
    def depth(self) -> int:
        """The depth of the current stage's trees."""
        return self.depths[self.stage]

    @property
    def complete(self) -> bool:
        """Whether every stage has been passed."""
        return len(self.passed_at) == len(self.depths)

    def record(self, episodes: int, successes: float, lengths: Sequence[int] | None = None) -> None:
        """Count a rollout's episodes and wins, and go on to the next stage if this one is passed.

        Given their `lengths`, stages are passed by episodes played, and not by success.
        """
        self.episodes += episodes
        self.running_success += SMOOTHING * (successes / episodes - self.running_success)
        self.weight += SMOOTHING * (1 - self.weight)
        if lengths:
            passed = self.episodes >= sum(lengths[: self.stage + 1])
        else:
            passed = self.running_success >= self.thresholds[self.stage]
        if passed and not self.complete:
            self.passed_at.append(self.episodes)
            if not self.complete:
                self.running_success = self.weight = 0.0


def success_rate(games: Sequence[tuple[int, Outcome | None]]) -> float:
    """Estimate the success rate from each game's length and outcome, which is None if it was cut off.

    Contexts cut long games most, so the finished ones alone would mislead. As in Kaplan and Meier's
    estimate, a game that was cut hands its weight to those that went on for longer.
    """
    weight, wins, finished = 1.0, 0.0, 0.0
    in_order = sorted(games, key=lambda game: (game[0], game[1] is None))
    for longer, (_, outcome) in zip(reversed(range(len(games))), in_order, strict=True):
        if outcome is None:
            weight += weight / max(longer, 1)
        else:
            finished += weight
            if outcome is Outcome.GOAL:
                wins += weight
    return wins / finished if finished else 0.0


ACTIONS_PER_GAME = 14
"""A context holds up to one running game for every so many of its actions."""
SWITCH_CHANCE = 0.3


class SharedContext:
    """Several shallow games that take turns in one context, which a policy plays as one `Playable`.

    A deep tree is a long context, and this trains late positions without the depth. After a move it may
    show another game, and a game that ends is replaced. Nodes get a name when they are first shown, so
    that no two games share one.
    """

    interface = UPDOWN
    memory = Memory()
    node_names = ()
    """None is known beforehand, and all will come from the pool."""

    def __init__(
        self, new_game: Callable[[int], Episode], actions: int, name_pool: int, stream: Stream
    ) -> None:
        """Start a random number of games by `new_game`, and show the first one's opening observation.

        The context lasts for `actions` moves, or for `name_pool` if that is fewer, since each may need a new
        name.
        """
        self._new_game = new_game
        self._actions = min(actions, name_pool)
        self.stream = stream
        self._unused_names = stream.distinct(self._actions, name_pool)
        self._names: dict[tuple[Episode, str], str] = {}
        self.steps_by_episode: dict[Episode, list[int]] = {}
        """Each game that has moved, and at which of the context's steps."""
        self._started = 1 + stream.below(max(actions // ACTIONS_PER_GAME, 1))
        self._running = list(map(new_game, range(self._started)))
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
        """Return what the agent is shown at that turn of the context."""
        return View(self.rules.k, *self.observations[turn])

    def step(self, move: Move | int) -> None:
        """Make the move in the game that was shown last, and show the next observation.

        A finished game is replaced, and another game may take the next turn. The context ends at its limit of
        actions, or at a move that carries an error.
        """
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
        """Add the current game's observation, under the name that its node has in this context."""
        game = self._running[self._turn]
        status, name = game.observation
        if (game, name) not in self._names:
            self._names[game, name] = f"n{self._unused_names.pop()}"
        self.observations.append(Observation(status, self._names[game, name]))
