"""Keyed random streams. They rest on BLAKE2 alone, so no library upgrade can change a task."""

import copy
import hashlib
import struct
from collections.abc import Sequence

_WORDS = struct.Struct("<16I")


class Stream:
    """Uniform draws fixed by a key. Different keys give independent streams."""

    __slots__ = ("_block", "_key", "_words")

    def __init__(self, *key: str | int) -> None:
        self._key = "/".join(map(str, key)).encode()
        self._block = 0
        self._words: list[int] = []

    def random(self) -> float:
        """A draw from [0, 1), with 32 bits of resolution."""
        if not self._words:
            digest = hashlib.blake2b(b"%b#%d" % (self._key, self._block)).digest()
            self._words = list(_WORDS.unpack(digest))
            self._block += 1
        return self._words.pop() / 2**32

    def coming(self, count: int) -> list[float]:
        """The next draws of `random`, which are not used up."""
        ahead = copy.copy(self)
        ahead._words = list(self._words)
        return [ahead.random() for _ in range(count)]

    def below(self, bound: int) -> int:
        return int(self.random() * bound)

    def weighted(self, probabilities: Sequence[float]) -> int:
        remaining = self.random()
        for index, probability in enumerate(probabilities):
            remaining -= probability
            if remaining < 0:
                return index
        return max(range(len(probabilities)), key=probabilities.__getitem__)

    def distinct(self, count: int, bound: int) -> list[int]:
        """`count` numbers below `bound` without replacement, by a sparse Fisher-Yates shuffle."""
        moved: dict[int, int] = {}
        drawn = []
        for index in range(count):
            other = index + int(self.random() * (bound - index))
            drawn.append(moved.get(other, other))
            moved[other] = moved.get(index, index)
        return drawn
