"""Which tasks to train on next, and when a stage has been passed."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

from training.config import PPOConfig
from tree_tasks.errors import InputError, warn
from tree_tasks.game.episode import Outcome
from tree_tasks.game.streams import Stream
from tree_tasks.game.tasks import Task, TaskFamily
from tree_tasks.sources.benchmark import Fingerprints

SMOOTHING = 0.2
"""The weight of the newest rollout in the running success, which starts each stage at zero."""
DISTINCT_ENOUGH = 10**12
"""With more namings than this, a million episodes meet a given test task with a chance under 1e-6.

Such a family is drawn from without regard to splits, which takes a third of the draws.
"""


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


class TaskSource:
    """Draws from a stage's mixture: fresh tasks or, given the user's own, those of the depth and shape."""

    def __init__(self, args: PPOConfig, tasks: Iterable[Task] | None = None) -> None:
        self._seed, self._stages = args.seed, args.mixtures
        wanted = dict.fromkeys(trees for stage in self._stages for trees in stage.trees)
        self._families = {trees: args.family(*trees) for trees in wanted if tasks is None}
        given = list(tasks or ())
        self._own = {
            trees: [task for task in given if trees in ((task.depth, None), (task.depth, task.shape))]
            for trees in wanted
            if tasks is not None
        }
        for (depth, shape), found in self._own.items():
            if not found:
                kind = f"{shape} tree" if shape else "tree"
                raise InputError(f"the training tasks hold no {kind} of depth {depth}; change the stages.")
        if unused := [t.depth for t in given if not wanted.keys() & {(t.depth, None), (t.depth, t.shape)}]:
            warn(
                f"{len(unused)} of the training tasks are not used: no stage has such trees (depth "
                f"{', '.join(map(str, sorted(set(unused))))})."
            )
        self.holds_out = True
        """Whether draws avoid the validation and test splits. A resumed run keeps what it began with."""

    @cached_property
    def fingerprint(self) -> str | None:
        """Of the user's own tasks, if any."""
        return Fingerprints(chain(*self._own.values())).overall() if self._own else None

    def samples(self) -> Sequence[Task | TaskFamily]:
        """The tasks, or their families, for checks before training."""
        return list(chain(*self._own.values())) or list(self._families.values())

    def draw(self, stage: int, index: int) -> Task:
        mixture, weights = self._stages[stage]
        trees = mixture[Stream("mixture", self._seed, index).weighted(weights) if mixture[1:] else 0]
        if own := self._own.get(trees):
            return own[Stream("own", self._seed, index).below(len(own))]
        family = self._families[trees]
        may_collide = math.perm(family.name_pool, family.k + 1) < DISTINCT_ENOUGH
        return family.task(self._seed, index, "train" if self.holds_out and may_collide else None)
