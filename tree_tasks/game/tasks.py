"""Tasks (a named tree and its goal), the families they are drawn from, and keyed random streams.

The paper does not say how it draws irregular trees. Here one random path reaches the stated
depth, and every other node above that depth branches with a stated probability. In a
ragged tree, the number of children is then drawn uniformly from 1 to k.
"""

import copy
import hashlib
import json
import math
import struct
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar, cast

from tree_tasks.errors import InputError, require_at_least, require_at_most, require_fraction, require_one_of

T = TypeVar("T")
_WORDS = struct.Struct("<16I")


class Stream:
    """Uniform random draws that are fixed by a key. Different keys give independent streams.

    They rest on BLAKE2 alone, so no library upgrade can change a task.
    """

    __slots__ = ("_block", "_key", "_words")

    def __init__(self, *key: str | int) -> None:
        self._key = "/".join(map(str, key)).encode()
        self._block = 0
        self._words: list[int] = []

    def random(self) -> float:
        """Draw a number from [0, 1), with 32 bits of resolution."""
        if not self._words:
            digest = hashlib.blake2b(b"%b#%d" % (self._key, self._block)).digest()
            self._words = list(_WORDS.unpack(digest))
            self._block += 1
        return self._words.pop() / 2**32

    def below(self, bound: int) -> int:
        """Draw an integer from 0 to `bound` - 1."""
        return int(self.random() * bound)

    def choice(self, items: Sequence[T]) -> T:
        """Draw one of the items uniformly."""
        return items[self.below(len(items))]

    def sample(self, items: Sequence[T], count: int) -> list[T]:
        """Draw `count` items without replacement, or all of them in a random order if there are fewer."""
        return [items[place] for place in self.distinct(min(count, len(items)), len(items))]

    def weighted(self, probabilities: Sequence[float]) -> int:
        """Draw an index with these probabilities."""
        remaining = self.random()
        for index, probability in enumerate(probabilities):
            remaining -= probability
            if remaining < 0:
                return index
        return max(range(len(probabilities)), key=probabilities.__getitem__)

    def distinct(self, count: int, bound: int) -> list[int]:
        """Draw `count` integers below `bound` without replacement, by a sparse Fisher-Yates shuffle."""
        moved: dict[int, int] = {}
        drawn = []
        for index in range(count):
            other = index + int(self.random() * (bound - index))
            drawn.append(moved.get(other, other))
            moved[other] = moved.get(index, index)
        return drawn


RAGGED = "ragged"
SHAPES = ("perfect", "full", RAGGED)
SPLITS = ("train", "validation", "test")
NAME_POOL = 2048
MAX_NAME_POOL = 100_000_000
MAX_NODES, MAX_DEEP_NODES = 100_000, 10**12
"""For a drawn tree that is listed, and for a perfect one that is computed as it is entered."""
GOAL_LEFT_OUT = -1
"""The `goal` of a task that has none, and is won by searching its whole tree."""
MAX_OWN_NODES, MAX_CHILDREN = 250_000, 10_000
"""For the trees that users bring."""
MAX_DEPTH = 100


class _TreeProperty(cached_property[T]):
    """A cached property that all tasks on one tree share, since `with_goal` passes on the cache."""

    def __get__(self, task: "Task", owner: type | None = None) -> T:  # type: ignore[override]
        if task is None:
            return self
        name = self.func.__name__
        if name not in task._known:
            task._known[name] = self.func(task)
        vars(task)[name] = task._known[name]  # From now on, it is found without a call.
        return cast(T, task._known[name])


@dataclass(frozen=True)
class Task:
    """A tree with one goal, which is a leaf unless a `query` says what is sought.

    Nodes are numbered breadth first from the root, 0. An inner node has k children or, if the shape is
    `ragged`, from one to k. Child `i` (from 1) of `node` is `first_child[node] + i - 1`; a leaf's
    entry is 0. Get tasks from `TaskFamily`, `read_tasks` or `task_from_record`, which validate them.
    """

    names: Sequence[str]
    first_child: Sequence[int]
    goal: int
    k: int
    shape: str
    goal_prior: tuple[float, ...] | None = None
    query: str | None = None
    group: str | None = None
    """What results call the row of this task, where its depth and shape would say too little."""
    root_path: str = field(default="", compare=False)
    """The folders that all lines of a list of paths begin with, down to the root. So may a goal's path."""
    place: str = field(default="", compare=False)
    """Where a user's task was read, such as a file and line, for errors."""
    _known: dict[str, object] = field(default_factory=dict, init=False, repr=False, compare=False)

    def children(self, node: int) -> range:
        """Return the numbers of a node's children."""
        first = self.first_child[node]
        return range(first, first + self.count(node))

    def count(self, node: int) -> int:
        """Return how many children a node has."""
        if self.shape == RAGGED:
            return self._counts[node]
        return self.k if self.first_child[node] else 0

    @_TreeProperty
    def _counts(self) -> list[int]:
        """Each node's number of children."""
        counts = [0] * len(self.names)
        end = len(self.names)
        for node in reversed(range(end)):
            if first := self.first_child[node]:
                counts[node] = end - first
                end = first
        return counts

    @_TreeProperty
    def labels(self) -> Sequence[str]:
        """Each node's unique label: its name, or its path from the root if another node has that name."""
        if len(set(self.names)) == len(self.names):
            return self.names
        uses = Counter(self.names)
        return tuple(
            name if uses[name] == 1 else "/".join(self.names[above] for above in self.path_to(node))
            for node, name in enumerate(self.names)
        )

    @_TreeProperty
    def node_of(self) -> Mapping[str, int]:
        """Each node's number, by its label."""
        return {label: node for node, label in enumerate(self.labels)}

    @_TreeProperty
    def name_set(self) -> frozenset[str]:
        """The nodes' names, for quick tests of membership."""
        return frozenset(self.names)

    def with_goal(self, goal: int, query: str | None = None, group: str | None = None) -> "Task":
        """Return a copy of the task with this goal, query and group. Its old query and group are not kept.

        The two share all that is computed about the tree, also later.
        """
        other = copy.copy(self)
        vars(other).update(goal=goal, query=query, group=group)
        return other

    def read_at(self, place: str) -> "Task":
        """Return a copy of the task that says where it was read."""
        other = copy.copy(self)
        vars(other).update(place=place)
        return other

    @_TreeProperty
    def parents(self) -> tuple[int, ...]:
        """Each node's parent, and -1 for the root."""
        return (-1, *(node for node, count in enumerate(self._counts) for _ in range(count)))

    @_TreeProperty
    def subtree_sizes(self) -> Sequence[int]:
        """How many nodes each node's subtree has, itself included."""
        sizes = [1] * len(self.names)
        for node in range(len(sizes) - 1, 0, -1):
            sizes[self.parents[node]] += sizes[node]
        return sizes

    @_TreeProperty
    def heights(self) -> Sequence[int]:
        """How many levels lie below each node."""
        heights = [0] * len(self.names)
        for node in range(len(heights) - 1, 0, -1):
            heights[self.parents[node]] = max(heights[self.parents[node]], heights[node] + 1)
        return heights

    @_TreeProperty
    def leaves(self) -> Sequence[int]:
        """The numbers of the nodes without children."""
        return [node for node, first in enumerate(self.first_child) if not first]

    def child_names(self, node: int) -> tuple[str, ...]:
        """Return the names of a node's children, in order."""
        children = self.children(node)
        return tuple(self.names[children.start : children.stop])

    def require_plain(self, k: int) -> None:
        """Refuse a task with a query, a ragged tree or another `k`, for an agent with one token a word."""
        if self.query:
            raise InputError(
                "an agent with one token a word cannot read a query; use a model that reads text."
            )
        if self.shape == RAGGED:
            raise InputError(
                f"the tree's nodes have different numbers of children, but the agent was built for k = {k}; "
                "use a model that reads the rules as text."
            )
        if self.k != k:
            raise InputError(
                f"the tree has k = {self.k} but the agent was built for k = {k}; use trees with that k."
            )

    def path_to(self, node: int) -> list[int]:
        """Return the nodes from the root down to `node`."""
        path = [node]
        while path[-1]:
            path.append(self.parents[path[-1]])
        return path[::-1]

    @property
    def depth(self) -> int:
        """The number of levels below the root."""
        return len(self.path_to(len(self.names) - 1)) - 1

    @property
    def digest(self) -> bytes:
        """A hash of the named tree, its goal and its query."""
        if self.query:
            return hashlib.sha256(json.dumps([self.tree_id, self.goal, self.query]).encode()).digest()
        return hashlib.sha256(b"%b, %d]" % (self._unclosed_json, self.goal)).digest()

    @_TreeProperty
    def tree_id(self) -> str:
        """A hash of the tree alone, without its goal and query."""
        kind = repr((self.k, self.shape, self.goal_prior)).encode()
        return hashlib.sha256(self._unclosed_json + kind).hexdigest()[:24]

    @_TreeProperty
    def _unclosed_json(self) -> bytes:
        """The tree as a JSON array without its closing bracket, so that a hash can add the goal."""
        return json.dumps([self.names, self.first_child]).encode()[:-1]

    @property
    def split(self) -> str:
        """The split that can draw this task. A hash fixes it, so splits never share a task."""
        return SPLITS[int.from_bytes(self.digest[:8], "big") % len(SPLITS)]


def checked_prior(prior: Sequence[float] | None, k: int) -> tuple[float, ...] | None:
    """Validate a goal prior of k probabilities, and return it as a tuple that sums to 1.

    A prior that is None or uniform gives None.
    """
    if prior is None:
        return None
    if len(prior) != k:
        raise InputError(f"goal_prior has {len(prior)} entries but k is {k}; give one per child.")
    if not all(0 <= p <= 1 for p in prior) or abs(math.fsum(prior) - 1) > 0.011:
        raise InputError(f"goal_prior {list(prior)} must be probabilities that sum to 1.")
    total = round(math.fsum(prior), 9)
    return None if len(set(prior)) == 1 else tuple(p / total for p in prior)


@dataclass(frozen=True)
class TaskFamily:
    """A distribution over tasks. `task(seed, index)` gives the same task on every machine."""

    depth: int
    k: int = 3
    shape: str = "perfect"
    goal_prior: Sequence[float] | None = None
    branch_probability: float = 0.7
    name_pool: int = NAME_POOL

    def __post_init__(self) -> None:
        """Refuse invalid settings and overlarge trees, and normalize `goal_prior`, to None if uniform."""
        require_at_least(2, k=self.k)
        require_at_least(1, depth=self.depth)
        require_at_most(MAX_NAME_POOL, name_pool=self.name_pool)
        require_one_of(SHAPES, shape=self.shape)
        require_fraction(branch_probability=self.branch_probability)
        object.__setattr__(self, "goal_prior", checked_prior(self.goal_prior, self.k))
        if self.goal_prior and self.shape == RAGGED:
            raise InputError("goal_prior needs the same number of children everywhere, unlike shape ragged.")
        tree = f"a tree of depth {self.depth} with k = {self.k}"
        limit = MAX_DEEP_NODES if self.shape == "perfect" else MAX_NODES
        if self.depth > MAX_DEPTH or self.max_nodes > limit:
            raise InputError(f"{tree} can pass the limit of {limit:,} nodes; lower depth or k.")
        require_at_most(MAX_CHILDREN if self.is_deep else MAX_NODES, k=self.k)
        if self.max_nodes > self.name_pool and not self.is_deep:
            raise InputError(
                f"{tree} has up to {self.max_nodes:,} nodes but the name pool holds "
                f"{self.name_pool:,}; lower the depth or raise name_pool."
            )

    @property
    def max_nodes(self) -> int:
        """The size of the family's perfect tree, which no other exceeds."""
        return (self.k ** (self.depth + 1) - 1) // (self.k - 1)

    @cached_property
    def is_deep(self) -> bool:
        """Whether its trees are perfect and too large to list, or to name from the pool. See `DeepTask`."""
        return self.shape == "perfect" and self.max_nodes > min(max(self.name_pool, NAME_POOL), MAX_NODES)

    def task(self, seed: int, index: int, split: str | None = None) -> Task:
        """Return the task that this seed and index always give, from that split if one is given."""
        stream = Stream("task", seed, index, split or "any", self.k, self.depth, self.shape)
        if split is None:
            return self._draw(stream)
        require_one_of(SPLITS, split=split)
        for _ in range(1000):
            task = self._draw(stream)
            if task.split == split:
                return task
        raise InputError(f"{self.name_pool} names are too few for a {split} split; raise name_pool.")

    def _draw(self, stream: Stream) -> Task:
        """Draw a task from the stream: first its tree's shape, then its goal, and then its names.

        A tree that is too large to list gives a `DeepTask`.
        """
        prior = None if self.goal_prior is None else tuple(self.goal_prior)
        if self.is_deep:
            from tree_tasks.game.deep_trees import DeepTask  # That module builds on this one.

            tree: Task = DeepTask.of(stream.below(2**32), self.depth, self.k, 0, prior)
            return tree.with_goal(_drawn_goal(tree, stream))
        first_child = self._perfect if self.shape == "perfect" else self._irregular(stream)
        goal = _drawn_goal(Task(("",) * len(first_child), first_child, 0, self.k, self.shape, prior), stream)
        names = tuple([f"n{number}" for number in stream.distinct(len(first_child), self.name_pool)])
        return Task(names, first_child, goal, self.k, self.shape, prior)

    @cached_property
    def _perfect(self) -> tuple[int, ...]:
        """The `first_child` of the family's perfect tree."""
        inner = (self.max_nodes - 1) // self.k
        return tuple(node * self.k + 1 if node < inner else 0 for node in range(self.max_nodes))

    def _irregular(self, stream: Stream) -> tuple[int, ...]:
        """Draw the `first_child` of a full or ragged tree. One path, the spine, always reaches the depth."""
        first_child: list[int] = []
        size, spine = 1, 0
        for _ in range(self.depth):
            counts = {}
            for node in range(len(first_child), size):
                if node == spine or stream.random() < self.branch_probability:
                    counts[node] = 1 + stream.below(self.k) if self.shape == RAGGED else self.k
                    first_child.append(size)
                    size += counts[node]
                else:
                    first_child.append(0)
            spine = first_child[spine] + stream.below(counts[spine])
        return (*first_child, *[0] * (size - len(first_child)))


def _drawn_goal(tree: Task, stream: Stream) -> int:
    """Draw a leaf, by choosing a child at each level: by the tree's prior, or else uniformly."""
    goal, prior = 0, tree.goal_prior
    while first := tree.first_child[goal]:
        goal = first + (stream.weighted(prior) if prior else stream.below(tree.count(goal)))
    return goal
