"""Stages of the curriculum, each a mixture of trees. Imports no torch."""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from tree_tasks.errors import InputError
from tree_tasks.game.tasks import Task


class Trees(NamedTuple):
    depth: int
    shape: str | None
    """None stands for the run's own `shape`. `find` stands for cuts of the hierarchies for training."""

    def fits(self, task: Task) -> bool:
        return task.depth == self.depth and self.shape in (None, task.shape)


class Stage(NamedTuple):
    trees: tuple[Trees, ...]
    weights: tuple[float, ...]

    @classmethod
    def parse(cls, text: str) -> "Stage":
        """`2`, or shares that sum to 1, as in `1:0.1+2:0.6+2full:0.3`."""
        pattern = r"(\d{1,9})(perfect|full|ragged|find)?(?::(\d*\.?\d+))?"
        terms = [
            re.fullmatch(pattern, term) for term in re.sub(r" *([:+]) *", r"\1", text.strip()).split("+")
        ]
        parts = [(Trees(int(term[1]), term[2]), float(term[3] or 1)) for term in terms if term]
        if len(parts) < len(terms) or abs(math.fsum(weight for _, weight in parts) - 1) > 0.011:
            raise InputError(
                f"the stage {text!r} must be a depth, or depths with shares that sum to 1, such as "
                "1:0.1+2:0.6+2full:0.3."
            )
        return cls(*zip(*(part for part in parts if part[1]), strict=True))

    @property
    def depth(self) -> int:
        return max(trees.depth for trees in self.trees)


def stages_of(stages: Sequence[str] | None, depths: Sequence[int]) -> list[Stage]:
    return [Stage.parse(str(text)) for text in stages or depths]
