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
from tree_tasks.interfaces.base import Interface
from tree_tasks.interfaces.updown import UPDOWN
from tree_tasks.sources.benchmark import FIND, Fingerprints
from tree_tasks.sources.cuts import Cut
from tree_tasks.sources.find import FindTasks
from tree_tasks.sources.picking import CutTasks, DrawnTasks, OwnTasks, TaskSource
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
        all_kinds = dict.fromkeys(trees for stage in args.mixtures for trees in stage.trees)
        kinds = [trees for trees in all_kinds if trees.shape != FIND]
        sources: dict[Trees, TaskSource] = {
            trees: FindTasks(tiers=[f"cut{trees.depth}"], split="train")
            for trees in all_kinds
            if trees.shape == FIND
        }
        if tasks is None:
            sources |= {trees: _fresh(args.family(*trees)) for trees in kinds}
        elif args.cut:
            levels, siblings = args.cut
            whole = OwnTasks(TaskReader(list(tasks)))
            sources |= {trees: CutTasks(whole, Cut(min(trees.depth, levels), siblings)) for trees in kinds}
        else:
            sources |= _own(list(tasks), kinds)
        return cls(args.mixtures, sources, args.seed)

    @cached_property
    def fingerprint(self) -> str | None:
        """Of the user's own tasks, if any."""
        own = [source for source in self._sources.values() if not source.origin["drawn"]]
        tasks = (task for source in own for task in source.fixed(None, self._seed))
        return Fingerprints(tasks).overall() if own else None

    @property
    def kinds(self) -> list[Task | TaskFamily]:
        kinds = (kind for source in self._sources.values() for kind in source.kinds)
        # Queries about one tree would all get the same checks.
        return list(
            {
                kind.tree_id if isinstance(kind, Task) and kind.query else id(kind): kind for kind in kinds
            }.values()
        )

    def draw(self, stage: int, index: int) -> Task:
        mixture, weights = self._stages[stage]
        choice = Stream("mixture", self._seed, index).weighted(weights) if len(mixture) > 1 else 0
        return self._sources[mixture[choice]].draw(self._seed, index)


def _fresh(family: TaskFamily) -> DrawnTasks:
    may_collide = math.perm(family.name_pool, family.k + 1) < DISTINCT_ENOUGH
    return DrawnTasks([family], "train" if may_collide else None)


def _own(given: list[Task], kinds: Sequence[Trees]) -> dict[Trees, TaskSource]:
    for trees in kinds:
        if not any(map(trees.fits, given)):
            kind = f"{trees.shape} tree" if trees.shape else "tree"
            raise InputError(f"the training tasks hold no {kind} of depth {trees.depth}; change the stages.")
    if unused := [task.depth for task in given if not any(trees.fits(task) for trees in kinds)]:
        warn(
            f"{len(unused)} of the training tasks are not used: no stage has such trees (depth "
            f"{', '.join(map(str, sorted(set(unused))))})."
        )
    return {trees: OwnTasks(TaskReader(given), trees.fits) for trees in kinds}


def drawn_interface_of(
    task: Task, interfaces: Sequence[Interface], shares: Sequence[float] | None, stream: Stream
) -> Interface:
    """By the shares, or else evenly. A query is not shown in `updown` if there is another interface."""
    weights = list(shares or [1.0] * len(interfaces))
    if task.query and UPDOWN in interfaces and len(interfaces) > 1:
        weights[interfaces.index(UPDOWN)] = 0.0
    return interfaces[stream.weighted([weight / sum(weights) for weight in weights])]
