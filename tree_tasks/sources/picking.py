"""The sources that evaluations, datasets, environments and training all take their tasks from."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain, groupby, islice, product
from typing import NamedTuple, Self, TypedDict

from tree_tasks.errors import InputError, warn
from tree_tasks.game.tasks import GOAL_LEFT_OUT, MAX_CHILDREN, MAX_DEPTH, RAGGED, Stream, Task, TaskFamily
from tree_tasks.interfaces import HELD_OUT
from tree_tasks.interfaces.vocabulary import distinct_names
from tree_tasks.sources.benchmark import SPLIT_SIZES, Cell
from tree_tasks.sources.records import NO_GOAL, breadth_first, goal_path
from tree_tasks.sources.task_files import TaskReader, with_goals

Kept = Mapping[int, Sequence[int]]
"""The children that a cut keeps of each of its inner nodes."""


class Cut(NamedTuple):
    """How far a hierarchy is cut down: to so many levels, with up to so many children a node."""

    levels: int
    siblings: int

    @classmethod
    def of(cls, numbers: Sequence[int]) -> Self:
        """Validate the two numbers of `--cut`, and return their cut."""
        if len(numbers) != 2 or not (1 <= numbers[0] <= MAX_DEPTH and 2 <= numbers[1] <= MAX_CHILDREN):
            raise InputError(
                f"cut takes the levels, from 1 to {MAX_DEPTH}, and the siblings, from 2 to "
                f"{MAX_CHILDREN:,}, as in --cut 2 4."
            )
        return cls(*numbers)

    def __str__(self) -> str:
        return f"cut to {self.levels} by {self.siblings}"

    def around_goal(self, task: Task, stream: Stream) -> Task:
        """Return the task on a small random part of its tree, in which the goal is a leaf.

        The new root is up to `levels` above the goal. The other branches reach the goal's level too where
        they can, since a short one would give itself away. The query is kept, and the group names the cut.
        """
        levels, siblings = self
        path = task.path_to(task.goal)[-levels - 1 :]
        kept: dict[int, list[int]] = {}
        level = path[:1]
        for depth, on_path in enumerate(path[1:], 1):
            levels_below = len(path) - 1 - depth
            for node in level:
                tall = [child for child in task.children(node) if task.heights[child] >= levels_below]
                short = [child for child in task.children(node) if task.heights[child] < levels_below]
                own = [on_path] if task.parents[on_path] == node else []
                drawn = [*own, *stream.sample(tall, siblings), *stream.sample(short, siblings)]
                kept[node] = list(dict.fromkeys(drawn))[:siblings]
            level = [child for node in level for child in kept[node]]
        tree, nodes = subtree(task, path[0], kept, siblings)
        group = ", ".join(filter(None, (task.group, str(self))))
        return tree.with_goal(nodes.index(task.goal), task.query, group)


def subtree(tree: Task, root: int, kept: Kept, k: int) -> tuple[Task, list[int]]:
    """Return the `kept` nodes under `root` as a tree without a goal, and their numbers in `tree`."""
    nodes, first_child = breadth_first(root, kept)
    return Task(tuple(tree.names[node] for node in nodes), first_child, NO_GOAL, k, RAGGED), nodes


SAMPLED_KINDS = 64
"""How many drawn tasks stand for all of them, in checks and sizes."""


class Origin(TypedDict):
    """Where a row's tasks came from, as results record it."""

    drawn: bool
    split: str | None
    name_pool: int | None


class TaskSource:
    """Where tasks come from: a fixed list to score on, and endless draws to train on."""

    origin: Origin

    def fixed(self, count: int | None, seed: int) -> Iterator[Task]:
        """Yield tasks to score on, `count` of each kind of tree. A larger count only adds to them.

        None means the source's default.
        """
        raise NotImplementedError

    def draw(self, seed: int, index: int) -> Task:
        """Return the task to train on for this seed and index. A source only for scoring has none."""
        raise NotImplementedError

    @cached_property
    def kinds(self) -> Sequence[Task | TaskFamily]:
        """Trees or families that stand for all the tasks in checks and sizes. By default, a sample."""
        return [self.draw(0, index) for index in range(SAMPLED_KINDS)]


class DrawnTasks(TaskSource):
    """Random trees from these families. Without a `split`, tasks come from any."""

    def __init__(self, families: Sequence[TaskFamily], split: str | None = None) -> None:
        self.kinds = self._families = families
        self._split = split
        self.origin = Origin(drawn=True, split=split, name_pool=families[0].name_pool)

    def fixed(self, count: int | None, seed: int) -> Iterator[Task]:
        """Yield the first `count` tasks of each family, by default as many as the benchmark has."""
        for family in self._families:
            for index in range(SPLIT_SIZES["test"] if count is None else count):
                yield family.task(seed, index, self._split)

    def draw(self, seed: int, index: int) -> Task:
        """Return the task of that index. The families take turns."""
        return self._families[index % len(self._families)].task(seed, index, self._split)


class OwnTasks(TaskSource):
    """Those of a user's tasks that are `wanted`. A tree that names no goal gets a new one each time."""

    def __init__(self, reader: TaskReader, wanted: Callable[[Task], bool] = lambda _: True) -> None:
        self._reader, self._wanted = reader, wanted
        self.origin = Origin(drawn=False, split=reader.split, name_pool=None)

    def fixed(self, count: int | None, seed: int) -> Iterator[Task]:
        """Yield the wanted tasks, up to `count` for each row of results, or all of them if it is None.

        Trees that name no goal get drawn ones. With a `count`, they take turns to fill what room is left, and
        a warning says if some are not played.
        """
        taken = Counter[Cell]()
        open_trees = defaultdict[Cell, list[Task]](list)

        for tree in filter(self._wanted, self._reader.trees()):
            if taken[Cell.of(tree)] == count:
                continue
            if tree.goal != NO_GOAL:
                taken[Cell.of(tree)] += 1
                yield tree
            elif count is None:
                yield from with_goals(tree, None, seed)
            else:
                open_trees[Cell.of(tree)].append(tree)
        for cell, trees in open_trees.items():
            room = (count or 0) - taken[cell]
            if room < len(trees):
                warn(
                    f"episodes is {count}, so {len(trees) - room} trees of depth {cell.depth} are not played."
                )
            goals = [with_goals(tree, count, seed) for tree in sorted(trees, key=lambda tree: tree.digest)]
            yield from islice(chain.from_iterable(zip(*goals, strict=True)), room)

    def draw(self, seed: int, index: int) -> Task:
        """Draw one of the wanted tasks, and a goal for it if it names none."""
        stream = Stream("own", seed, index)
        tree = stream.choice(self.kinds)
        return next(with_goals(tree, 1, stream.below(2**32))) if tree.goal == NO_GOAL else tree

    @cached_property
    def kinds(self) -> Sequence[Task]:
        """All the wanted tasks."""
        return list(filter(self._wanted, self._reader.trees()))


class CutTasks(TaskSource):
    """Another source's tasks, each cut down around its goal. Training gets a new cut every time."""

    def __init__(self, whole: TaskSource, cut: Cut) -> None:
        self._whole, self._cut = whole, cut
        self.origin = whole.origin

    def fixed(self, count: int | None, seed: int) -> Iterator[Task]:
        """Yield a cut of each of the other source's tasks. A goal that comes again gets another cut."""
        seen = Counter[tuple[str, int]]()
        for whole in self._whole.fixed(count, seed):
            key = whole.tree_id, whole.goal
            seen[key] += 1
            yield self._cut.around_goal(whole, Stream("cut", seed, *key, seen[key]))

    def draw(self, seed: int, index: int) -> Task:
        """Draw a task from the other source, and a new cut around its goal."""
        return self._cut.around_goal(self._whole.draw(seed, index), Stream("cut", seed, index))


def with_shuffled_queries(tasks: Iterable[Task]) -> Iterator[Task]:
    """Yield each task with the nearest query in its row that is meant for another goal, as a control.

    They get a group that ends in "shuffled". A row needs queries for two or more goals, or it is refused.
    """
    for cell, in_cell in groupby(tasks, Cell.of):
        row = list(in_cell)
        right = defaultdict(set)
        for task in row:
            right[goal_path(task)].add(task.query)
        for place, task in enumerate(row):
            own = right[goal_path(task)]
            queries = (row[other].query for other in chain(reversed(range(place)), range(len(row))))
            wrong = next((query for query in queries if query not in own), None)
            if not (task.query and wrong):
                raise InputError("shuffle_queries needs queries for two or more goals in each row.")
            yield task.with_goal(task.goal, wrong, f"{cell.group}, shuffled")


def without_goal(task: Task) -> Task:
    """Return the task's tree with its goal left out, in a group that says so. A query is refused."""
    if task.query:
        raise InputError("no_goal does not apply to tasks with a query.")
    kind = f"depth {task.depth}" if task.shape == "perfect" else f"depth {task.depth}, {task.shape}"
    return task.with_goal(GOAL_LEFT_OUT, group=f"{task.group or kind}, k = {task.k}, no goal")


def in_held_out_interfaces(trees: Iterable[Task]) -> Iterator[Task]:
    """Yield the trees, with real words as names, once for each held-out interface, as their group."""
    for interface, tree in product(HELD_OUT, map(with_words, trees)):
        yield tree.with_goal(tree.goal, group=interface.name)


def with_words(task: Task) -> Task:
    """Return the task with its nodes renamed, always alike, after words that are held out of training."""
    names = distinct_names(len(task.names), Stream("transfer", task.digest.hex()), held_out=True)
    return replace(task, names=tuple(names))
