"""A loss on where a few heads look. From the output alone, a head is slow to find its place."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from jaxtyping import Float
from torch import Tensor

from agents.decoding.banded import Matched
from training.pretrain.walks import Lesson, Look

PLACES = {
    Look.VISIT: (2, range(-7, -3)),
    Look.CALLS_HERE: (2, range(-4, 0)),
    Look.CALLED_ENTRIES: (1, range(-3, 0)),
    Look.OTHER_ENTRIES: (1, range(-3, 0)),
    Look.SOURCE: (5, range(1, 6)),
    Look.HERE: (2, range(-9, -4)),
}
"""How many heads each look gets, and in which blocks, counted from the reader's."""

Head = tuple[int, int]


def look_losses(matched: Matched, taught: Lesson, look: Look, head: Head) -> Float[Tensor, " item"]:
    """Minus the logarithm of the attention that falls where it should."""
    queries, keys = matched[head[0]]
    asked = [(position, places or [0]) for position, kind, places in taught.looks if kind is look]
    positions = torch.tensor([position for position, _ in asked], dtype=torch.long, device=keys.device)
    scores = queries[head[1], positions].float() @ keys[head[1] * len(keys) // len(queries)].float().T
    wanted = torch.zeros_like(scores, dtype=torch.bool)
    for row, (_, places) in enumerate(asked):
        wanted[row, places] = True
    later = torch.arange(scores.shape[1], device=keys.device) > positions[:, None]
    total, there = (scores.masked_fill(hidden, -torch.inf).logsumexp(1) for hidden in (later, ~wanted))
    return total - there


def aptest_heads(samples: Iterable[tuple[Matched, Lesson]], level: int) -> dict[Look, list[Head]]:
    """For each look, the heads that come nearest to it already."""
    sums: dict[Look, dict[Head, float]] = {look: {} for look in Look}
    for matched, taught in samples:
        found = replace(taught, looks=[each for each in taught.looks if each[2]])
        for look, (_, distances) in PLACES.items():
            for block in (level + each for each in distances if 0 <= level + each < len(matched)):
                for head in ((block, number) for number in range(len(matched[block][0]))):
                    loss = float(look_losses(matched, found, look, head).sum())
                    sums[look][head] = sums[look].get(head, 0.0) + loss
    chosen: dict[Look, list[Head]] = {}
    for look, each in sums.items():
        free = [head for head in each if not any(head in heads for heads in chosen.values())]
        chosen[look] = sorted(free, key=each.__getitem__)[: PLACES[look][0]]
    return chosen
