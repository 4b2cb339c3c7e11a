"""Which tasks to train on next, and when a stage has been passed."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from training.config import PPOConfig
from tree_tasks.benchmark import Fingerprints
from tree_tasks.errors import InputError, warn
from tree_tasks.streams import Stream
from tree_tasks.tasks import Task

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

    @property
    def stage(self) -> int:
        return min(len(self.passed_at), len(self.depths) - 1)

    @property
    def depth(self) -> int:
        return self.depths[self.stage]

    @property
    def complete(self) -> bool:
        return len(self.passed_at) == len(self.depths)

    def record(self, episodes: int, successes: float) -> None:
        self.episodes += episodes
        self.running_success += SMOOTHING * (successes / episodes - self.running_success)
        if not self.complete and self.running_success >= self.thresholds[self.stage]:
            self.passed_at.append(self.episodes)
            if not self.complete:
                self.running_success = 0.0


class TaskSource:
    """Fresh tasks for each stage or, given the user's own, a random draw of that depth."""

    def __init__(self, args: PPOConfig, tasks: Iterable[Task] | None = None) -> None:
        self._seed = args.seed
        self._own: dict[int, list[Task]] = {}
        self._families = {} if tasks is not None else {depth: args.family(depth) for depth in args.depths}
        if tasks is not None:
            self._own = {depth: [] for depth in args.depths}
            others: Counter[int] = Counter()
            for task in tasks:
                self._own.get(task.depth, []).append(task)
                others[task.depth] += task.depth not in self._own
            for depth, found in self._own.items():
                if not found:
                    raise InputError(f"the training tasks hold no tree of depth {depth}; change depths.")
            if others.total():
                warn(
                    f"{others.total()} of the training tasks are not used: no stage has their depth "
                    f"({', '.join(map(str, sorted(+others)))})."
                )
        self.holds_out = True
        """Whether draws avoid the validation and test splits. A resumed run keeps what it began with."""

    @cached_property
    def fingerprint(self) -> str | None:
        """Of the user's own tasks, if any."""
        return Fingerprints(self.samples()).overall() if self._own else None

    def samples(self) -> list[Any]:
        """The tasks, or their families, for checks before training."""
        own = [task for tasks in self._own.values() for task in tasks]
        return own or list(self._families.values())

    def draw(self, depth: int, indices: Sequence[int]) -> list[Task]:
        if not self._own:
            family = self._families[depth]
            may_collide = math.perm(family.name_pool, family.k + 1) < DISTINCT_ENOUGH
            split = "train" if self.holds_out and may_collide else None
            return [family.task(self._seed, index, split) for index in indices]
        own = self._own[depth]
        return [own[Stream("own", self._seed, index).below(len(own))] for index in indices]
