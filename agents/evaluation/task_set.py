"""The tasks of a run, drawn or the user's own, as a stream that can be read more than once."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tree_tasks.errors import InputError, require_at_least, require_at_most, warn
from tree_tasks.game.tasks import NAME_POOL, Task
from tree_tasks.sources import benchmark
from tree_tasks.sources.task_files import TaskInput, TaskReader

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
    split: str | None = None
    """After construction, the split that is really used, if the source has any."""
    config: str | None = None
    revision: str | None = None
    name_pool: int = NAME_POOL

    def __post_init__(self) -> None:
        require_at_least(1, episodes=self.episodes)
        require_at_most(benchmark.MAX_TASKS, episodes=self.episodes)
        unused = {"dataset_config": self.config, "dataset_revision": self.revision}
        self._reader = None
        if self.source is None:
            self.split = self.split or "test"
        elif self.goal_prior is not None:
            raise InputError("goal_prior does not apply to given tasks, which have their goals already.")
        else:
            source = list(self.source) if isinstance(self.source, Iterator) else self.source
            self._reader = TaskReader(source, self.split, self.config, self.revision)
            unused = {"split": None if self._reader.split else self.split}
            unused["name_pool"] = None if self.name_pool == NAME_POOL else str(self.name_pool)
            self.split = self._reader.split
        tasks = self._reader.name if self._reader else "drawn tasks"
        for name in filter(unused.get, unused):
            warn(f"{name} {unused[name]} has no effect on {tasks}.")

    def warn_of_gaps(self, counts: Mapping[benchmark.Cell, int]) -> None:
        """Name what was asked for and is not among the tasks."""
        for name, asked in (("depth", self.depths), ("shape", self.shapes)):
            for value in sorted(set(asked or ()) - {getattr(cell, name) for cell in counts}, key=str):
                warn(f"the given tasks hold no tree of {name} {value}, so the results have no row for it.")
        if (fewest := min(counts.values())) < (self.episodes or 0):
            warn(f"episodes is {self.episodes}, but the given tasks hold only {fewest} for some rows.")

    def read(self, check: Callable[[Task], None] | None = None) -> Iterator[Task]:
        """`check` sees every task that is to be played."""
        if self._reader:
            return self._select(self._reader, check)
        families = benchmark.families_of(
            self.depths or DEFAULT_DEPTHS, self.shapes or "perfect", self.k, self.goal_prior, self.name_pool
        )
        tasks = benchmark.draw_tasks(
            families, self.episodes or benchmark.SPLIT_SIZES["test"], self.seed, str(self.split)
        )
        return tasks if check is None else (check(task) or task for task in tasks)

    def _select(self, reader: TaskReader, check: Callable[[Task], None] | None) -> Iterator[Task]:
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

        for task in reader.read(check_wanted, self.episodes, self.seed):
            if wanted(task):
                cell = benchmark.Cell.of(task)
                taken[cell] = taken.get(cell, 0) + 1
                yield task
        if not taken:
            asked = {"depths": self.depths, "shape": self.shapes, "k": self.k}
            chosen = ", ".join(f"{name} {value}" for name, value in asked.items() if value)
            raise InputError(f"none of the given tasks has the chosen {chosen}.")
