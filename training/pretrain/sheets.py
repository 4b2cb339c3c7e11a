"""Lessons as tensors, for one pass of the model. A *cell* numbers a token through all the padded rows."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from training.pretrain.walks import Cues, Fact, Gates, Lesson, Look


class Looks(NamedTuple):
    """Those of one kind."""

    positions: Int[Tensor, "row look"]
    wanted: Int[Tensor, "place 3"]
    """A row, a look, and a position that it should look at."""
    real: Int[Tensor, " item"]
    """The looks that are no padding, numbered through the rows."""


class Sheet(NamedTuple):
    ids: Int[Tensor, "row token"]
    lengths: Int[Tensor, " row"]
    skipped: Int[Tensor, "row token"]
    """How many position ids were left out before each token."""
    targets: Int[Tensor, " target"]
    """Their cells."""
    cues: Int[Tensor, "target cue"]
    gates: Int[Tensor, "target gate"]
    """It has no rows in lessons on syntax."""
    options: Int[Tensor, "option 3"]
    """A target, a token that may follow it, and whether its cues allow that token."""
    shares: Float[Tensor, " option"]
    copies: Int[Tensor, " copy"]
    facts: dict[Fact, Int[Tensor, "question 3"]]
    """A cell, the place of the child that is asked about or else 0, and the answer."""
    looks: dict[Look, Looks]


def sheet_of(lessons: Sequence[Lesson]) -> Sheet:
    ids = pad_sequence([torch.tensor(each.ids) for each in lessons], batch_first=True)
    rows = [(row * ids.shape[1], each) for row, each in enumerate(lessons)]
    gaps = torch.tensor(
        [[each.gaps.get(position, 0) for position in range(ids.shape[1])] for each in lessons]
    )
    targets = [target for each in lessons for target in each.targets]
    options = (
        (number, token, token in (target.asked or target.shares))
        for number, target in enumerate(targets)
        for token in target.shares
    )
    facts = [
        (fact, (start + at, child, answer)) for start, each in rows for at, fact, child, answer in each.facts
    ]
    return Sheet(
        ids=ids,
        lengths=torch.tensor([len(each.ids) for each in lessons]),
        skipped=gaps.cumsum(1),
        targets=torch.tensor([start + target.position for start, each in rows for target in each.targets]),
        cues=_table((target.cues for target in targets), len(Cues._fields)),
        gates=_table((gates for each in lessons for gates in each.gates.values()), len(Gates._fields)),
        options=_table(options, 3),
        shares=torch.tensor([share for target in targets for share in target.shares.values()]),
        copies=torch.tensor([start + at for start, each in rows for at in each.copies], dtype=torch.long),
        facts={kind: _table((question for fact, question in facts if fact is kind), 3) for kind in Fact},
        looks={look: _looks(lessons, look) for look in Look},
    )


def _looks(lessons: Sequence[Lesson], look: Look) -> Looks:
    """Padding looks from the first token to itself."""
    rows = [[(at, places) for at, kind, places in each.looks if kind is look] for each in lessons]
    width = max(map(len, rows))
    padded = [row + [(0, [])] * (width - len(row)) for row in rows]
    wanted = (
        (row, number, place)
        for row, looks in enumerate(padded)
        for number, (_, places) in enumerate(looks)
        for place in places or [0]
    )
    real = [row * width + number for row, looks in enumerate(rows) for number in range(len(looks))]
    positions = torch.tensor([[at for at, _ in row] for row in padded], dtype=torch.long)
    return Looks(positions, _table(wanted, 3), torch.tensor(real, dtype=torch.long))


def _table(rows: Iterable[tuple[int, ...]], columns: int) -> Tensor:
    return torch.from_numpy(np.array(list(rows), np.int64).reshape(-1, columns))
