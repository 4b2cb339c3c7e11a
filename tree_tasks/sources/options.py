"""The flags and keywords that choose tasks, for every command and integration."""

from argparse import BooleanOptionalAction
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tree_tasks.cli.flags import Options, as_list, flag
from tree_tasks.errors import InputError, warn
from tree_tasks.game.episode import ENVIRONMENT_HELP, Environment
from tree_tasks.game.memory import ALL, MEMORY_HELP, Memory
from tree_tasks.game.tasks import NAME_POOL, SHAPES, Task, TaskFamily
from tree_tasks.sources.benchmark import (
    BENCHMARK_DEPTHS,
    BENCHMARK_GAMES,
    BENCHMARKS,
    FIND,
    HORIZON,
    HORIZON_STEPS,
    MAX_TASKS,
    MEMORIES,
    MEMORY,
    TRANSFER,
    Cell,
)
from tree_tasks.sources.find import PUBLIC, TIERS, FindTasks
from tree_tasks.sources.picking import Cut, CutTasks, DrawnTasks, OwnTasks, TaskSource
from tree_tasks.sources.task_files import FilePath, TaskInput, TaskReader

DEFAULT_DEPTHS = (1, 2, 3)
MAX_STEPS = 10_000_000
_SHAPE_HELP = "perfect trees, irregular full ones, or ragged ones with up to k children"
_LENIENT_HELP = "the rules for real agents: several moves a reply, and no loss for a bad one"


@dataclass(frozen=True)
class TreeOptions(Options):
    """The settings that describe trees to draw, or name the user's own."""

    tasks: TaskInput | None = flag(
        None, "your own trees: a file, Python source, or a dataset's folder or Hub id"
    )
    queries: FilePath | None = flag(
        None, "a table with the columns query and goal, about the tree in --tasks"
    )
    cut: Sequence[int] | None = flag(
        None, "cut each of --tasks down around its goal", nargs=2, metavar=("LEVELS", "SIBLINGS")
    )
    k: int | None = flag(None, "children of every inner node (default 3)")
    shape: str | Sequence[str] | None = flag(None, _SHAPE_HELP, choices=SHAPES)
    goal_prior: Sequence[float] | None = flag(None, "the chance of each child holding the goal")
    name_pool: int = flag(NAME_POOL, "how many node names there are")
    seed: int = flag(0, "fixes tasks and samples")

    def __post_init__(self) -> None:
        """Check the values, and refuse settings that need the user's own tasks if there are none."""
        super().__post_init__()
        if self.tasks is None and (self.queries or self.cut):
            raise InputError("queries and cut apply to a hierarchy of your own; give that as tasks.")

    def families(self, depths: Sequence[int]) -> list[TaskFamily]:
        """Return one family of trees for each chosen shape, by default `perfect`, and each of the `depths`.

        Without `k`, the prior's length gives it, or else it is 3.
        """
        k = self.k
        if k is None:
            k = len(self.goal_prior) if self.goal_prior else 3
        return [
            TaskFamily(depth, k, shape, self.goal_prior, name_pool=self.name_pool)
            for shape in dict.fromkeys(as_list(self.shape or "perfect"))
            for depth in dict.fromkeys(depths)
        ]

    def training_source(self, family: TaskFamily) -> TaskSource:
        """Return what an environment draws from: the train split of `tasks` if given, or else the family.

        The user's tasks are cut down if `cut` is set.
        """
        if self.tasks is None:
            return DrawnTasks([family])
        return self._cut_if_asked(OwnTasks(TaskReader(self.tasks, "train", queries=self.queries)))

    def _cut_if_asked(self, source: TaskSource) -> TaskSource:
        """Return the source, with each task cut down around its goal if `cut` is set."""
        return CutTasks(source, Cut.of(self.cut)) if self.cut else source

    def warn_unused(self, tasks: str, *names: str) -> None:
        """Warn of each named setting that is not at its default, since it has no effect on `tasks`."""
        for name in names:
            if (value := getattr(self, name)) != getattr(type(self), name):
                warn(f"{name} {value} has no effect on {tasks}.")


@dataclass(frozen=True)
class GameOptions(TreeOptions):
    """The settings of a command that plays one kind of tree: `play` and `serve`."""

    shape: str | None = flag(None, _SHAPE_HELP, choices=SHAPES)
    depth: int = flag(2, "of the tree")
    lenient: bool = flag(False, _LENIENT_HELP)
    memory: str = flag(ALL, MEMORY_HELP)
    environment: str | None = flag(None, ENVIRONMENT_HELP)

    def family(self) -> TaskFamily:
        """Return the family of trees that the settings describe."""
        return self.families([self.depth])[0]


@dataclass(frozen=True)
class TaskOptions(TreeOptions):
    """The settings that choose the tasks to score on, and the rules they are played by.

    With `tasks`, the depths, shapes and k select from those.
    """

    depths: Sequence[int] | None = flag(None, "default: 1 2 3, or all that --tasks holds")
    episodes: int | None = flag(
        None, "for each depth and shape (default: 200, or all of --tasks)", 1, MAX_TASKS
    )
    split: str | None = flag(
        None, "the split to draw or read (default test; of queries, all unless an agent was trained here)"
    )
    dataset_config: str | None = flag(None, "the configuration of a --tasks dataset")
    dataset_revision: str | None = flag(None, "the revision of a --tasks dataset on the Hub")
    shuffle_queries: bool = flag(False, "the control: each task gets another's query")
    benchmark: str | None = flag(
        None,
        "lasting without a mistake, that under each memory, finding by a query, or new tools",
        choices=BENCHMARKS,
    )
    hierarchies: Sequence[str] | None = flag(
        None, f"of find: {', '.join(PUBLIC)}", choices=PUBLIC, metavar="H"
    )
    tiers: Sequence[str] | None = flag(None, f"of find: {', '.join(TIERS)}", metavar="T")
    lenient: bool | None = flag(
        None, f"{_LENIENT_HELP} (default in horizon, memory and find)", action=BooleanOptionalAction
    )
    memory: str | Sequence[str] | None = flag(None, f"{MEMORY_HELP}; each gets a row", metavar="M")
    no_goal: bool = flag(False, "leave the goal out, so that the whole tree must be searched")
    step_limit: int | None = flag(
        None, "default: four for each node; 100 with a query; 128 for the horizon", 1, MAX_STEPS
    )
    environment: Environment | str | None = flag(None, ENVIRONMENT_HELP)

    def __post_init__(self) -> None:
        """Check the values, and fill in the benchmark's defaults.

        Those are for `lenient`, `episodes` and `step_limit`.
        """
        super().__post_init__()
        if self.lenient is None:
            object.__setattr__(self, "lenient", self.benchmark in (HORIZON, MEMORY, FIND))
        if self.benchmark and not self.episodes:
            object.__setattr__(self, "episodes", BENCHMARK_GAMES.get(self.benchmark))
        if self.is_horizon:
            object.__setattr__(self, "step_limit", self.step_limit or HORIZON_STEPS)

    @property
    def is_horizon(self) -> bool:
        """Whether games end at their first mistake."""
        return self.benchmark in (HORIZON, MEMORY)

    @property
    def memories(self) -> list[str]:
        """The distinct memories to play with: those given, or the benchmark `memory`'s, or `all`."""
        given = as_list(self.memory or (MEMORIES if self.benchmark == MEMORY else ALL))
        return list(dict.fromkeys(str(Memory.of(memory)) for memory in given))

    def source(self, *, has_interface: bool = False, held_out: bool = False) -> TaskSource:
        """Return the source of the chosen tasks: a benchmark's, the user's own, or else drawn ones.

        Settings that conflict with a benchmark are refused. `has_interface` says that the user named one.
        With `held_out`, queries default to their test split.
        """
        if self.benchmark != FIND and (self.hierarchies or self.tiers):
            raise InputError(f"hierarchies and tiers choose among the tasks of the benchmark {FIND}.")
        if self.benchmark:
            self._refuse_changes_to_benchmark(has_interface)
        if self.benchmark == FIND:
            return FindTasks(self.hierarchies, self.tiers, self.split or "test")
        if self.tasks is not None:
            return self._cut_if_asked(self._own_tasks(self.tasks, held_out))
        self.warn_unused("drawn tasks", "dataset_config", "dataset_revision")
        depths = [BENCHMARK_DEPTHS[self.benchmark]] if self.benchmark else self.depths
        return DrawnTasks(self.families(depths or DEFAULT_DEPTHS), self.split or "test")

    def check_found(self, counts: Mapping[Cell, int]) -> None:
        """Warn of what was asked for and is not among the tasks counted, and refuse if there are none."""
        if not counts:
            raise InputError("none of the given tasks has the chosen depths, shape and k.")
        if not any(cell.group for cell in counts):
            for name, values in (("depth", self.depths), ("shape", self.shape)):
                for value in sorted(set(as_list(values)) - {getattr(cell, name) for cell in counts}, key=str):
                    warn(
                        f"the given tasks hold no tree of {name} {value}, so the results have no row for it."
                    )
        if (fewest := min(counts.values())) < (self.episodes or 0):
            warn(f"episodes is {self.episodes}, but the given tasks hold only {fewest} for some rows.")

    def _refuse_changes_to_benchmark(self, has_interface: bool) -> None:
        """Refuse settings that would change the named benchmark's trees or rules."""
        names = ["depths", "k", "goal_prior", "tasks", "shape", "no_goal"]
        if self.benchmark != FIND:
            names.append("split")
        conflicts = [name for name in names if getattr(self, name)]
        if self.benchmark == TRANSFER and has_interface:
            conflicts.append("interface")
        if conflicts:
            raise InputError(
                f"the benchmark {self.benchmark} has its own trees and rules; leave out {conflicts[0]}."
            )

    def _own_tasks(self, tasks: TaskInput, held_out: bool) -> TaskSource:
        """Return those of the user's tasks that have the chosen depth, shape and k.

        It refuses `goal_prior`, and warns of settings that have no effect. With `held_out`, queries default
        to their test split.
        """
        if self.goal_prior is not None:
            raise InputError("goal_prior does not apply to given tasks, which have their goals already.")
        tasks = list(tasks) if isinstance(tasks, Iterator) else tasks
        reader = TaskReader(
            tasks, self.split, self.dataset_config, self.dataset_revision, self.queries, held_out
        )
        if not reader.split:
            self.warn_unused(reader.name, "split")
        self.warn_unused(reader.name, "name_pool")
        return OwnTasks(reader, self._is_chosen)

    def _is_chosen(self, tree: Task) -> bool:
        """Say whether a tree has the chosen depth, shape and k."""
        return (
            (not self.depths or tree.depth in self.depths)
            and (not self.shape or tree.shape in as_list(self.shape))
            and self.k in (None, tree.k)
        )
