"""The tasks that a benchmark's name stands for."""

from collections.abc import Sequence
from dataclasses import replace

from tree_tasks.errors import InputError, require_one_of
from tree_tasks.sources.benchmark import FIND, HORIZON, HORIZON_DEPTH, TRANSFER
from tree_tasks.sources.find import FindTasks
from tree_tasks.sources.picking import TaskOptions, TaskSource, TransferTasks

BENCHMARKS = (HORIZON, FIND, TRANSFER)


def source_of(
    benchmark: str | None,
    trees: TaskOptions,
    *,
    lenient: bool = False,
    has_interface: bool = False,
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
    if benchmark != FIND:
        fixed["split"] = trees.split
    fixed |= {
        "lenient": lenient and benchmark == HORIZON,
        "interface": has_interface and benchmark == TRANSFER,
    }
    for name in filter(fixed.get, fixed):
        raise InputError(f"the benchmark {benchmark} has its own trees and rules; leave out {name}.")
    if benchmark == FIND:
        return FindTasks(hierarchies, tiers, trees.split or "test")
    if benchmark == TRANSFER:
        return TransferTasks()
    return replace(trees, depths=[HORIZON_DEPTH]).source()
