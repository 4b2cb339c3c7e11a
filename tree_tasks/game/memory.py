"""Which past turns an agent is shown. A *turn* is an observation and the move that was made there.

The rules, the query and the current observation are always shown.
"""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple, TypedDict

from tree_tasks.errors import InputError
from tree_tasks.game.moves import Step
from tree_tasks.game.tasks import Stream, Task

ALL, LAST, FOLDED, OWN = "all", "last", "folded", "own"
MEMORY_HELP = "which past turns are shown: all, last:N, folded, or own:N with the tool forget()"


class Memory(NamedTuple):
    """A rule for which past turns are shown: `all`, `last:N`, `folded` or `own:N`."""

    kind: str = ALL
    limit: int = 0

    @classmethod
    @lru_cache(maxsize=64)
    def of(cls, text: "str | Memory") -> "Memory":
        """Parse `all`, `folded`, `last:N` or `own:N` into a `Memory`, and refuse any other text."""
        if not re.fullmatch(r"all|folded|last:\d{1,6}|own:[1-9]\d{0,5}", str(text)):
            raise InputError(
                f"memory is {text!r}; give all, folded, last:N or own:N, where N is a number of turns "
                "below a million, and at least 1 for own."
            )
        kind, _, limit = str(text).partition(":")
        return cls(kind, int(limit or 0))

    def __str__(self) -> str:
        return f"{self.kind}:{self.limit}" if self.kind in (LAST, OWN) else self.kind

    def drawn(self, task: Task, stream: Stream) -> "Memory":
        """Return this memory with a random limit, from the fewest turns that reach any goal up to its own."""
        fewest = min(task.k * task.depth, self.limit)
        return Memory(self.kind, fewest + stream.below(self.limit - fewest + 1))

    def update(self, held: list[int], steps: Sequence[Step], turn: int) -> None:
        """Add this `turn` to the list of `held` turns, in place, and drop those that the memory loses.

        `last` drops the oldest beyond its limit, and `folded` the turns inside a subtree that was just left.
        A `forget()` only drops the latest turn, and a reply that was no move changes nothing.
        """
        step = steps[turn]
        if step.is_slip:
            return
        if step.is_forget:
            held.pop()
            return
        if self.kind == FOLDED and step.went_up:
            left = steps[turn - 1].node
            while not (steps[held[-1]].went_down and steps[held[-1]].node == left):
                held.pop()
        held.append(turn)
        if self.kind == LAST and len(held) > self.limit:
            del held[0]

    def held_along(self, steps: Sequence[Step]) -> Iterator[list[int]]:
        """Yield the turns that are held before each step, and after the last, as one list that changes."""
        held: list[int] = []
        for turn in range(len(steps)):
            yield held
            self.update(held, steps, turn)
        yield held


class MemoryUse(TypedDict):
    """How an agent that does its own forgetting used its memory in one episode."""

    needed_erased: list[int]
    """The turn of each `forget()` that erased what a depth-first search still needed."""
    most_held: int
    fewest_possible: int
    """The most turns that the same moves would have held with the best forgetting."""


def memory_use(memory: Memory, steps: Sequence[Step]) -> MemoryUse:
    """Find where an episode erased a needed turn, the most that it held, and the fewest that would do.

    A search needs the moves down from each node on its way from the root. The turn that goes up is needed by
    nothing, but is held until it can be erased.
    """
    use = MemoryUse(needed_erased=[], most_held=0, fewest_possible=0)
    needed: list[int] = []
    for turn, held in enumerate(memory.held_along(steps)):
        use["most_held"] = max(use["most_held"], len(held))
        if turn == len(steps) or steps[turn].is_slip:
            continue
        if steps[turn].is_forget:
            if held[-1] in needed:
                use["needed_erased"].append(turn)
            continue
        use["fewest_possible"] = max(use["fewest_possible"], len(needed) + 1)
        if not steps[turn].error:
            Memory(FOLDED).update(needed, steps, turn)
        if steps[turn].went_up:
            needed.pop()
    return use
