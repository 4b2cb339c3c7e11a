"""The stages of the curriculum, each a mixture of kinds of trees, and the tasks that are drawn in them."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

from tree_tasks import InputError, Interface, Stream, Task, TaskFamily
from tree_tasks.errors import warn
from tree_tasks.interfaces import UPDOWN
from tree_tasks.sources.benchmark import FIND, Fingerprints
from tree_tasks.sources.find import FindTasks
from tree_tasks.sources.picking import Cut, CutTasks, DrawnTasks, OwnTasks, TaskSource
from tree_tasks.sources.task_files import TaskReader

if TYPE_CHECKING:
    from training.config import PPOConfig

DISTINCT_ENOUGH = 10**12
"""With more namings than this, a million episodes meet a given test task with a chance under 1e-6.

Such a family is drawn from without regard to splits, which takes a third of the draws.
"""


class TreeKind(NamedTuple):
    """A depth and a shape of trees."""

    depth: int
    shape: str | None
    """None stands for the run's own `shape`. `find` stands for cuts of the hierarchies for training."""

    def matches(self, task: Task) -> bool:
        """Return whether the task's tree has this depth and shape."""
        return task.depth == self.depth and self.shape in (None, task.shape)


class Stage(NamedTuple):
    """One stage of the curriculum: kinds of trees, and the share of episodes that each gets."""

    trees: tuple[TreeKind, ...]
    weights: tuple[float, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a stage that is written as a depth, or as shares that sum to 1: `1:0.1+2:0.6+2full:0.3`."""
        pattern = r"\s*(\d{1,9})(perfect|full|ragged|find)?(?: *: *(\d*\.?\d+))?\s*"
        terms = [re.fullmatch(pattern, term) for term in text.split("+")]
        shares = [(TreeKind(int(term[1]), term[2]), float(term[3] or 1)) for term in terms if term]
        if not all(terms) or abs(math.fsum(share for _, share in shares) - 1) > 0.011:
            raise InputError(
                f"the stage {text!r} must be a depth, or depths with shares that sum to 1, such as "
                "1:0.1+2:0.6+2full:0.3."
            )
        return cls(*zip(*((kind, share) for kind, share in shares if share), strict=True))


@dataclass
class StageTasks:
    """The training tasks. It picks a kind of tree by a stage's shares, and asks that kind's source."""

    stages: Sequence[Stage]
    sources: Mapping[TreeKind, TaskSource]
    seed: int

    @classmethod
    def of(cls, args: "PPOConfig", tasks: Iterable[Task] | None = None) -> Self:
        """Return the tasks of a run: fresh ones, or those of the user's own `tasks` that suit a stage.

        With `cut`, the user's tasks are cut down to each stage's depth. Trees of the shape `find` always come
        from the benchmark's hierarchies.
        """
        kinds = [kind for kind in args.tree_kinds if kind.shape != FIND]
        sources: dict[TreeKind, TaskSource] = {
            kind: FindTasks(tiers=[f"cut{kind.depth}"], split="train")
            for kind in args.tree_kinds
            if kind.shape == FIND
        }
        if tasks is None:
            sources |= {kind: _drawn_source(args.family(*kind)) for kind in kinds}
        elif args.cut:
            levels, siblings = Cut.of(args.cut)
            whole = OwnTasks(TaskReader(list(tasks)))
            sources |= {kind: CutTasks(whole, Cut(min(kind.depth, levels), siblings)) for kind in kinds}
        else:
            sources |= _own_sources(list(tasks), kinds)
        return cls(args.mixtures, sources, args.seed)

    @cached_property
    def fingerprint(self) -> str | None:
        """A hash of the tasks that are not drawn afresh, or None if all are."""
        own = [source for source in self.sources.values() if not source.origin["drawn"]]
        tasks = (task for source in own for task in source.fixed(None, self.seed))
        return Fingerprints(tasks).overall() if own else None

    @property
    def kinds(self) -> list[Task | TaskFamily]:
        """The trees and families that a model must be able to play. One query stands for all about a tree."""
        distinct = {
            kind.tree_id if isinstance(kind, Task) and kind.query else id(kind): kind
            for source in self.sources.values()
            for kind in source.kinds
        }
        return list(distinct.values())

    def draw(self, stage: int, index: int) -> Task:
        """Return the task of the run's episode number `index`, if that is played in this stage."""
        kinds, weights = self.stages[stage]
        choice = Stream("mixture", self.seed, index).weighted(weights) if len(kinds) > 1 else 0
        return self.sources[kinds[choice]].draw(self.seed, index)


def _drawn_source(family: TaskFamily) -> DrawnTasks:
    """Return a source of fresh tasks that keeps to the train split wherever a test task could come up."""
    may_collide = math.perm(family.name_pool, family.k + 1) < DISTINCT_ENOUGH
    return DrawnTasks([family], "train" if may_collide else None)


def _own_sources(tasks: list[Task], kinds: Sequence[TreeKind]) -> dict[TreeKind, TaskSource]:
    """Return a source of the user's tasks for each kind. Refuse a kind with none, and warn of spare tasks."""
    for kind in kinds:
        if not any(map(kind.matches, tasks)):
            tree = f"{kind.shape} tree" if kind.shape else "tree"
            raise InputError(f"the training tasks hold no {tree} of depth {kind.depth}; change the stages.")
    if unused := [task.depth for task in tasks if not any(kind.matches(task) for kind in kinds)]:
        warn(
            f"{len(unused)} of the training tasks are not used: no stage has such trees (depth "
            f"{', '.join(map(str, sorted(set(unused))))})."
        )
    return {kind: OwnTasks(TaskReader(tasks), kind.matches) for kind in kinds}


def draw_interface(
    task: Task, interfaces: Sequence[Interface], shares: Sequence[float] | None, stream: Stream
) -> Interface:
    """Draw the interface in which a task is played, by the `shares` or else evenly.

    A query is not shown in `updown` if there is another interface.
    """
    weights = list(shares or [1.0] * len(interfaces))
    if task.query and UPDOWN in interfaces and len(interfaces) > 1:
        weights[interfaces.index(UPDOWN)] = 0.0
    return interfaces[stream.weighted([weight / sum(weights) for weight in weights])]
