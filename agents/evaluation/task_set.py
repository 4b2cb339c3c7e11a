"""The tasks of a run, drawn or the user's own, as a stream that can be read more than once."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from tree_tasks import benchmark
from tree_tasks.errors import InputError, require_at_least
from tree_tasks.task_files import TaskInput, read_tasks
from tree_tasks.tasks import NAME_POOL, Task

DEFAULT_DEPTHS = (1, 2, 3)


@dataclass
class TaskSet:
    """With `source`, `depths`, `shapes` and `episodes` select from it; otherwise they say what to draw."""

    source: TaskInput | None
    depths: Sequence[int] | None
    shapes: Sequence[str] | None
    episodes: int | None
    k: int | None
    goal_prior: Sequence[float] | None
    seed: int
    split: str = "test"
    config: str | None = None
    revision: str | None = None
    name_pool: int = NAME_POOL

    def __post_init__(self) -> None:
        require_at_least(1, episodes=self.episodes)
        if self.source is not None and self.goal_prior is not None:
            raise InputError("goal_prior does not apply to given tasks, which have their goals already.")
        if isinstance(self.source, Iterator):
            self.source = list(self.source)

    def read(self, check: Callable[[Task], None] | None = None) -> Iterator[Task]:
        """`check` sees every task that is to be played."""
        if self.source is not None:
            return self._select(self.source, check)
        families = benchmark.families_of(
            self.depths or DEFAULT_DEPTHS, self.shapes or "perfect", self.k, self.goal_prior, self.name_pool
        )
        tasks = benchmark.draw_tasks(
            families, self.episodes or benchmark.SPLIT_SIZES["test"], self.seed, self.split
        )
        return tasks if check is None else (check(task) or task for task in tasks)

    def _select(self, source: TaskInput, check: Callable[[Task], None] | None) -> Iterator[Task]:
        taken: dict[benchmark.Cell, int] = {}

        def wanted(task: Task) -> bool:
            return (
                task.depth in (self.depths or [task.depth])
                and task.shape in (self.shapes or [task.shape])
                and self.k in (None, task.k)
                and (self.episodes is None or taken.get(benchmark.Cell.of(task), 0) < self.episodes)
            )

        def check_wanted(task: Task) -> None:
            if check and wanted(task):
                check(task)

        for task in read_tasks(
            source, split=self.split, config=self.config, revision=self.revision, check=check_wanted
        ):
            if wanted(task):
                cell = benchmark.Cell.of(task)
                taken[cell] = taken.get(cell, 0) + 1
                yield task
        if not taken:
            raise InputError("none of the given tasks has the chosen depths, shape and k.")
