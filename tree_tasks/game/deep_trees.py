"""Perfect trees that are too large to list. Each node is computed when it is asked for."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache, partial
from typing import TypeVar, cast, overload

from tree_tasks.game.tasks import Stream, Task

T = TypeVar("T")


@dataclass(frozen=True)
class _Computed(Sequence[T]):
    """A read-only sequence whose items are a function of their index. `key` tells it from others."""

    size: int
    key: int
    item: Callable[[int], T] = field(compare=False)

    def __len__(self) -> int:
        return self.size

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[T, ...]: ...
    def __getitem__(self, index: int | slice) -> T | tuple[T, ...]:
        chosen = range(self.size)[index]
        return self.item(chosen) if isinstance(chosen, int) else tuple(map(self.item, chosen))


class DeepTask(Task):
    """A task on a perfect tree that takes no memory for its nodes. Their names are a seeded shuffle."""

    name_set = frozenset[str]()
    """It is only asked for words, and no drawn name is one."""

    @classmethod
    def of(cls, name_seed: int, depth: int, k: int, goal: int, prior: tuple[float, ...] | None) -> "DeepTask":
        """Return the task on the tree of this depth and k, whose names follow from `name_seed`."""
        inner = (k**depth - 1) // (k - 1)
        size = inner * k + 1
        stream = Stream("names", name_seed)
        keys = [stream.below(2**32) << 32 | stream.below(2**32) for _ in range(4)]
        names = _Computed(size, name_seed, lru_cache(1024)(partial(_shuffled_name, size, keys)))
        first_child = _Computed(size, k, lambda node: node * k + 1 if node < inner else 0)
        return cls(names, first_child, goal, k, "perfect", prior)

    @property
    def name_seed(self) -> int:
        """The seed from which the nodes' names follow."""
        return cast(_Computed[str], self.names).key

    @cached_property
    def labels(self) -> Sequence[str]:
        """Each node's label, which is its name, since no two nodes share one."""
        return self.names

    @cached_property
    def parents(self) -> Sequence[int]:  # type: ignore[override]
        """Each node's parent, and -1 for the root, computed when it is asked for."""
        return _Computed(len(self.names), self.k, lambda node: (node - 1) // self.k)

    @cached_property
    def leaves(self) -> Sequence[int]:
        """The range of the numbers of the nodes without children."""
        return range((len(self.names) - 1) // self.k, len(self.names))

    @cached_property
    def subtree_sizes(self) -> Sequence[int]:
        """How many nodes each node's subtree has, itself included, computed when it is asked for."""

        def size_below(node: int) -> int:
            """Return how many nodes the subtree of `node` has, itself included."""
            return 1 + self.k * size_below(self.first_child[node]) if self.first_child[node] else 1

        return _Computed(len(self.names), self.k, size_below)

    @cached_property
    def _unclosed_json(self) -> bytes:
        """The name seed, size and k as an unclosed JSON array, so that a hash can add the goal."""
        return json.dumps([self.name_seed, len(self.names), self.k]).encode()[:-1]


def _shuffled_name(size: int, keys: Sequence[int], node: int) -> str:
    """Return a node's name, by a permutation of the numbers below `size` that the keys choose.

    Each round is one to one on numbers of that many bits. A result that is too large goes through again.
    """
    bits = size.bit_length()
    while True:
        for key in keys:
            node = (node * (key | 1) + (key >> 20)) % (1 << bits)
            node ^= node >> (bits + 1) // 2
        if node < size:
            return f"n{node}"
