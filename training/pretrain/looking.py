"""A loss on where a few heads look. From the output alone, a head is slow to find its place."""

from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor

from agents.decoding.banded import Matched
from training.pretrain.sheets import Looks, Sheet
from training.pretrain.walks import Look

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


def look_losses(matched: Matched, looks: Looks, heads: list[Head]) -> Float[Tensor, "head item"]:
    """Minus the logarithm of the attention that falls where it should."""
    group = matched[0][0].shape[1] // matched[0][1].shape[1]
    queries = torch.stack([matched[block][0][:, number] for block, number in heads])
    keys = torch.stack([matched[block][1][:, number // group] for block, number in heads])
    scores = queries.take_along_dim(looks.positions[None, :, :, None], 2).float() @ keys.float().mT
    later = torch.arange(keys.shape[2], device=keys.device) > looks.positions[..., None]
    elsewhere = torch.ones_like(later).index_put(looks.wanted.unbind(1), later.new_zeros(()))
    total, there = (scores.masked_fill(hidden, -torch.inf).logsumexp(-1) for hidden in (later, elsewhere))
    return (total - there).flatten(1)[:, looks.real]


def aptest_heads(samples: Iterable[tuple[Matched, Sheet]], level: int) -> dict[Look, list[Head]]:
    """For each look, the heads that come nearest to it already."""
    sums: dict[Look, dict[Head, float]] = {look: {} for look in Look}
    for matched, sheet in samples:
        for look, (_, distances) in PLACES.items():
            for block in (level + each for each in distances if 0 <= level + each < len(matched)):
                heads = [(block, number) for number in range(matched[block][0].shape[1])]
                losses = look_losses(matched, sheet.looks[look], heads).sum(1).tolist()
                sums[look] |= {
                    head: sums[look].get(head, 0.0) + loss for head, loss in zip(heads, losses, strict=True)
                }
    chosen: dict[Look, list[Head]] = {}
    for look, each in sums.items():
        free = [head for head in each if not any(head in heads for heads in chosen.values())]
        chosen[look] = sorted(free, key=each.__getitem__)[: PLACES[look][0]]
    return chosen
