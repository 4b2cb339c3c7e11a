"""The tasks that a benchmark's name stands for."""

from collections.abc import Sequence
from dataclasses import replace

from tree_tasks.errors import InputError, require_one_of
from tree_tasks.sources.benchmark import FIND, HORIZON, HORIZON_DEPTH
from tree_tasks.sources.find import FindTasks
from tree_tasks.sources.picking import TaskOptions, TaskSource

BENCHMARKS = (HORIZON, FIND)


def source_of(
    benchmark: str | None,
    trees: TaskOptions,
    *,
    lenient: bool = False,
    hierarchies: Sequence[str] | None = None,
    tiers: Sequence[str] | None = None,
) -> TaskSource:
    """Without a benchmark, the tasks that the flags choose."""
    if benchmark != FIND and (hierarchies or tiers):
        raise InputError(f"hierarchies and tiers choose among the tasks of the benchmark {FIND}.")
    if not benchmark:
        return trees.source()
    require_one_of(BENCHMARKS, benchmark=benchmark)
    fixed = {name: vars(trees)[name] for name in ("depths", "k", "goal_prior", "tasks", "queries", "cut")}
    fixed["shape"] = trees.shapes
    if benchmark == HORIZON:
        fixed |= {"split": trees.split, "lenient": lenient}
    for name in filter(fixed.get, fixed):
        raise InputError(f"the benchmark {benchmark} has its own trees and rules; leave out {name}.")
    if benchmark == FIND:
        return FindTasks(hierarchies, tiers, trees.split or "test")
    return replace(trees, depths=[HORIZON_DEPTH]).source()
