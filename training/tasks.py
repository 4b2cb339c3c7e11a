"""The tasks of each stage of training."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Self

from training.config import PPOConfig
from training.stages import Stage, Trees
from tree_tasks.errors import InputError, warn
from tree_tasks.game.streams import Stream
from tree_tasks.game.tasks import Task, TaskFamily
from tree_tasks.sources.benchmark import Fingerprints
from tree_tasks.sources.picking import DrawnTasks, OwnTasks, TaskSource
from tree_tasks.sources.task_files import TaskReader

DISTINCT_ENOUGH = 10**12
"""With more namings than this, a million episodes meet a given test task with a chance under 1e-6.

Such a family is drawn from without regard to splits, which takes a third of the draws.
"""


class StageTasks:
    """Picks a kind of tree by the shares of a stage, and then a task from the source of that kind."""

    def __init__(self, stages: Sequence[Stage], sources: Mapping[Trees, TaskSource], seed: int) -> None:
        self._stages, self._sources, self._seed = stages, sources, seed

    @classmethod
    def of(cls, args: PPOConfig, tasks: Iterable[Task] | None = None) -> Self:
        """Fresh tasks or, given the user's own, those of each stage's depths and shapes."""
        kinds = dict.fromkeys(trees for stage in args.mixtures for trees in stage.trees)
        if tasks is None:
            return cls(args.mixtures, {trees: _fresh(args.family(*trees)) for trees in kinds}, args.seed)
        given = list(tasks)
        for trees in kinds:
            if not any(map(trees.fits, given)):
                kind = f"{trees.shape} tree" if trees.shape else "tree"
                raise InputError(
                    f"the training tasks hold no {kind} of depth {trees.depth}; change the stages."
                )
        if unused := [task.depth for task in given if not any(trees.fits(task) for trees in kinds)]:
            warn(
                f"{len(unused)} of the training tasks are not used: no stage has such trees (depth "
                f"{', '.join(map(str, sorted(set(unused))))})."
            )
        return cls(
            args.mixtures, {trees: OwnTasks(TaskReader(given), trees.fits) for trees in kinds}, args.seed
        )

    @cached_property
    def fingerprint(self) -> str | None:
        """Of the user's own tasks, if any."""
        own = [source for source in self._sources.values() if not source.origin["drawn"]]
        tasks = (task for source in own for task in source.fixed(None, self._seed))
        return Fingerprints(tasks).overall() if own else None

    @property
    def kinds(self) -> list[Task | TaskFamily]:
        return [kind for source in self._sources.values() for kind in source.kinds]

    def draw(self, stage: int, index: int) -> Task:
        mixture, weights = self._stages[stage]
        choice = Stream("mixture", self._seed, index).weighted(weights) if len(mixture) > 1 else 0
        return self._sources[mixture[choice]].draw(self._seed, index)


def _fresh(family: TaskFamily) -> DrawnTasks:
    may_collide = math.perm(family.name_pool, family.k + 1) < DISTINCT_ENOUGH
    return DrawnTasks([family], "train" if may_collide else None)
