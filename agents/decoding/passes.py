"""The hidden states behind a batch's choices, from as few tokens and layers as give them exactly."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import chain

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer

from agents.decoding.caching import RowDecoder, decoder_class
from agents.decoding.decoder import plain_states, quickest_attention, trunk_of
from agents.decoding.layers import frozen_blocks, last_mlp_only_at, starting_at
from agents.policies.trajectory import Batch

PASS_TOKENS = 80
"""What one more forward pass costs a pretrained model on a CPU, in tokens: it reads every weight again."""
GPU_PASS_TOKENS = 4000
"""An estimate of how many a GPU could run in the time that it takes to launch a pass."""


def chosen_states(
    model: PreTrainedModel,
    batch: Batch,
    frozen: Float[Tensor, "row token width"] | None = None,
    *,
    one_pass: bool = False,
) -> Float[Tensor, "choice width"]:
    """What all rows begin with, such as the rules, is run once, and they attend to its keys and values.

    `frozen` is what the frozen lower layers give for the batch, if that is known.
    """
    lengths = batch.token_mask.sum(1).tolist()
    active = batch.choice_mask
    start = _shared_length(model, batch)
    cache = Cache(layer_class_to_replicate=DynamicLayer)
    if start:
        _run(model, batch, frozen, [0], slice(0, start), cache)
    cost = PASS_TOKENS if model.device.type == "cpu" else GPU_PASS_TOKENS
    own = [each - start for each in lengths]
    groups = [list(range(len(lengths)))] if one_pass else length_groups(own, cost)
    parts = []
    for rows in groups:
        columns = slice(start, max(lengths[row] for row in rows))
        states = _run(model, batch, frozen, rows, columns, _repeated(cache, len(rows)) if start else None)
        parts.append(nn.functional.pad(states, (0, 0, 0, max(lengths) - columns.stop)))
    states = torch.cat(parts)[torch.tensor(list(chain.from_iterable(groups))).argsort()]
    return states[active.nonzero()[:, 0], batch.positions[active] - start]


def _shared_length(model: PreTrainedModel, batch: Batch) -> int:
    if model.is_activation_checkpointing or decoder_class(model) is RowDecoder:
        return 0
    ids = batch.input_ids[:, : int(batch.positions[:, 0].min())]
    length = int((ids == ids[:1]).all(0).cumprod(0).sum())
    return length if length * (len(ids) - 1) > PASS_TOKENS + len(ids) else 0


def _repeated(cache: Cache, rows: int) -> Cache:
    """A layer that was skipped borrows the last one's entries, since masks are sized by the first."""
    repeated = Cache(layer_class_to_replicate=DynamicLayer)
    for index, layer in enumerate(cache.layers):
        source = layer if layer.is_initialized else cache.layers[-1]
        keys, values = (each.expand(rows, -1, -1, -1) for each in (source.keys, source.values))
        repeated.update(keys[:, :, :0], values[:, :, :0], index)
        repeated.layers[index].keys, repeated.layers[index].values = keys, values
    return repeated


def _run(
    model: PreTrainedModel,
    batch: Batch,
    frozen: Tensor | None,
    rows: list[int],
    columns: slice,
    cache: Cache | None,
) -> Tensor:
    ids, positions = batch.input_ids[rows, columns], batch.positions[rows]
    with ExitStack() as shortcuts:
        # Activation checkpointing would run the blocks again after the shortcuts had ended.
        if frozen is not None and not model.is_activation_checkpointing:
            chosen = batch.choice_mask[rows] & (positions < columns.stop)
            where = (chosen.nonzero()[:, 0], positions[chosen] - columns.start)
            shortcuts.enter_context(last_mlp_only_at(model, partial(tuple, where)))
            shortcuts.enter_context(starting_at(model, frozen_blocks(model), frozen[rows, columns]))
        if cache is None:
            return plain_states(model, ids)
        shortcuts.enter_context(quickest_attention(ids.device))
        states: Tensor = trunk_of(model)(
            input_ids=ids,
            attention_mask=ids.new_ones(len(ids), columns.stop),
            position_ids=torch.arange(columns.start, columns.stop, device=ids.device).expand_as(ids),
            cache=cache,
            use_cache=True,
        )[0]
        return states


def length_groups(lengths: Sequence[int], pass_tokens: int = PASS_TOKENS) -> list[list[int]]:
    """Split the rows into forward passes, with the least padding for the number of passes' cost."""
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    best: list[tuple[int, list[list[int]]]] = [(0, [])]  # For each count of rows: the cost, and the groups.
    for end in range(1, len(order) + 1):
        cost, start = min(
            (best[start][0] + pass_tokens + (end - start) * lengths[order[start]], start)
            for start in range(end)
        )
        best.append((cost, [*best[start][1], order[start:end]]))
    return best[-1][1]
