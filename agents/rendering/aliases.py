"""The names that a model with one token a name reads in place of those that it does not know."""

import re
import zlib
from collections.abc import Sequence
from itertools import count

from tree_tasks import InputError
from tree_tasks.game.episode import Transcript


class Aliases(dict[str, str]):
    """Maps each of a tree's `names` to one in the model's `pool`. No two get the same.

    A name that the model knows stands for itself, and any other gets an unused one. If the tree has more
    nodes than the pool has names, every name gets one when it is first seen. Once all are given out,
    those that no shown turn has are used again.
    """

    def __init__(self, names: Sequence[str], pool: frozenset[str]) -> None:
        """Give each name outside the pool an unused alias now, unless there are more names than the pool has.

        In that case, aliases are given only as names are looked up.
        """
        self._size = len(pool)
        self._taken: set[str] = set()
        self._on_sight = len(names) > len(pool)
        self.is_full = False
        if self._on_sight or pool.issuperset(names):
            return
        self._taken.update(names)
        for name in names:
            if name not in pool:  # Drawn names start at their own number, and so stay as varied.
                self._assign(name, int(name[1:]) if re.fullmatch(r"n[0-9]+", name) else 0)

    def __missing__(self, name: str) -> str:
        """Return the name itself or, if the tree outgrows the pool, give it a free alias and return that.

        Raise `InputError` if no alias is free.
        """
        if not self._on_sight:
            return name
        if self.is_full:
            raise InputError(
                f"the game has met all {self._size} names that the agent knows; lower step_limit."
            )
        self._assign(name, zlib.crc32(name.encode()))
        self.is_full = len(self) == self._size
        return self[name]

    def keep_only(self, shown: Transcript) -> None:
        """Free the alias of every name that is not in these turns."""
        for name in self.keys() - {seen.name for seen in shown.observations}:
            self._taken.remove(self.pop(name))
        self.is_full = len(self) == self._size

    def _assign(self, name: str, start: int) -> None:
        """Give the name the first free alias from the number `start` on."""
        candidates = (f"n{number % self._size}" for number in count(start))
        self[name] = next(alias for alias in candidates if alias not in self._taken)
        self._taken.add(self[name])
