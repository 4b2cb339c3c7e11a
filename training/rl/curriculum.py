"""When a stage has been passed."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tree_tasks.game.moves import Outcome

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
        return min(len(self.passed_at), len(self.depths) - 1)

    @property
    def depth(self) -> int:
        return self.depths[self.stage]

    @property
    def complete(self) -> bool:
        return len(self.passed_at) == len(self.depths)

    def record(self, episodes: int, successes: float, lengths: Sequence[int] | None = None) -> None:
        """Given their `lengths`, stages are passed by episodes played, not by success."""
        self.episodes += episodes
        self.running_success += SMOOTHING * (successes / episodes - self.running_success)
        self.weight += SMOOTHING * (1 - self.weight)
        passed = self.running_success >= self.thresholds[self.stage]
        if not self.complete and (self.episodes >= sum(lengths[: self.stage + 1]) if lengths else passed):
            self.passed_at.append(self.episodes)
            if not self.complete:
                self.running_success = self.weight = 0.0


def success_rate(games: Sequence[tuple[int, Outcome | None]]) -> float:
    """From each game's length and outcome, which is None if its context cut it off.

    Long games are cut most, so the finished ones alone would mislead. As in Kaplan and Meier's estimate,
    a game that was cut hands its weight to those that went on for longer.
    """
    weight, wins, finished = 1.0, 0.0, 0.0
    in_order = sorted(games, key=lambda game: (game[0], game[1] is None))
    for longer, (_, outcome) in zip(reversed(range(len(games))), in_order, strict=True):
        if outcome is None:
            weight += weight / max(longer, 1)
        else:
            wins, finished = wins + weight * (outcome is Outcome.GOAL), finished + weight
    return wins / finished if finished else 0.0
