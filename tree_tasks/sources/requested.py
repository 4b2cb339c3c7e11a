"""The episodes that a model is scored on, which are the same in `evaluate` and under Inspect."""

from collections import Counter
from collections.abc import Container, Iterator

from tree_tasks.errors import InputError
from tree_tasks.game.episode import Episode, load_environment
from tree_tasks.game.memory import ALL
from tree_tasks.game.tasks import Stream, Task
from tree_tasks.interfaces import HELD_OUT, INTERFACES
from tree_tasks.sources.benchmark import TRANSFER, Cell
from tree_tasks.sources.options import TaskOptions
from tree_tasks.sources.picking import in_held_out_interfaces, with_shuffled_queries, without_goal


class RequestedEpisodes:
    """The episodes that one command asks each model to play. Tasks are made anew on each pass."""

    def __init__(self, options: TaskOptions, *, has_interface: bool = False, held_out: bool = False) -> None:
        """Open the tasks and the environment, and count the tasks by kind of tree.

        A mix of tasks with and without queries is refused.
        """
        self.options = options
        self.source = options.source(has_interface=has_interface, held_out=held_out)
        self.environment = load_environment(options.environment)
        self.is_horizon = options.is_horizon
        self.counts: dict[Cell, int] = {}
        """The number of episodes for each kind of tree."""
        self.interfaces = HELD_OUT if options.benchmark == TRANSFER else ()
        """Those that the tasks themselves choose, by their group."""
        with_query = set()
        for (cell, number), task in self.tasks():
            self.counts[cell] = number + 1
            with_query.add(bool(task.query))
        if len(with_query) > 1:
            raise InputError("only some of the tasks have a query; evaluate those and the others apart.")
        self.has_queries = True in with_query
        options.check_found(self.counts)

    def fixed(self, seed: int) -> Iterator[Task]:
        """Yield the tasks that the command plays with this seed, changed as its settings ask."""
        tasks = self.source.fixed(self.options.episodes, seed)
        if self.interfaces:
            tasks = in_held_out_interfaces(tasks)
        if self.options.no_goal:
            tasks = map(without_goal, tasks)
        return with_shuffled_queries(tasks) if self.options.shuffle_queries else tasks

    def tasks(self) -> Iterator[tuple[tuple[Cell, int], Task]]:
        """Yield `(place, task)` for each task under each requested memory.

        A place is the task's kind of tree, and its number among those of that kind.
        """
        taken = Counter[Cell]()
        for memory in self.options.memories:
            for task in self.fixed(self.options.seed):
                cell = Cell.of(task, memory)
                yield (cell, taken[cell]), task
                taken[cell] += 1

    def new_episode(self, task: Task, memory: str = ALL, stream: Stream | None = None) -> Episode:
        """Return a new episode of the task under the command's rules, with the given memory.

        In the horizon benchmark, it ends at the first mistake.
        """
        options = self.options
        episode = self.environment(
            task, stream, lenient=bool(options.lenient), step_limit=options.step_limit, memory=memory
        )
        episode.ends_at_mistake |= self.is_horizon
        return episode.default_to(INTERFACES[task.group]) if self.interfaces and task.group else episode

    def episodes(self, finished: Container[tuple[Cell, int]]) -> Iterator[tuple[tuple[int, int], Episode]]:
        """Yield `((index, number), episode)` with a new episode for each place that is not `finished`.

        `index` counts all tasks, and `number` those of one kind of tree. The random stream follows from the
        seed, and from a drawn task's number or a user's task's content and repeats.
        """
        options = self.options
        repeats = Counter[tuple[bytes, str]]()
        for index, ((cell, number), task) in enumerate(self.tasks()):
            if self.source.origin["drawn"]:
                stream = Stream("play", options.seed, number)
            else:
                stream = Stream(
                    "play", options.seed, task.digest[:12].hex(), repeats[task.digest, cell.memory]
                )
                repeats[task.digest, cell.memory] += 1
            if (cell, number) not in finished:
                yield (index, number), self.new_episode(task, cell.memory, stream)
