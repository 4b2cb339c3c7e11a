"""The forward pass of training, which runs as few tokens and blocks as give a batch's states exactly."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer

from agents.decoding.decoder import RowDecoder, decoder_class, plain_states, quickest_attention, trunk_of
from agents.trajectory import Batch
from tree_tasks.errors import InputError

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


_PLAIN_STACKS = ("gpt2", "gpt_neox", "llama")
"""Families whose trunks treat every block alike, so that the shortcuts here change no result."""


def _stack(model: PreTrainedModel) -> tuple[nn.Module, str]:
    count = model.config.get_text_config().num_hidden_layers
    trunk = trunk_of(model)
    for owner in getattr(trunk, "language_model", trunk).modules():  # A vision tower may have as many.
        for name, child in owner.named_children():
            if isinstance(child, nn.ModuleList) and len(child) == count:
                return owner, name
    raise InputError(
        f"{model.config.model_type} models have no plain stack of layers; leave out train_layers."
    )


def blocks_of(model: PreTrainedModel) -> Any:
    return getattr(*_stack(model))


def modules_after_blocks(model: PreTrainedModel) -> list[nn.Module]:
    children = list(_stack(model)[0].children())
    return children[children.index(blocks_of(model)) + 1 :]


def frozen_blocks(model: PreTrainedModel) -> int:
    """How many blocks at the bottom give the same output throughout training, where that can be used."""
    plain = model.config.model_type in _PLAIN_STACKS and decoder_class(model) is not RowDecoder
    if not plain or hasattr(model, "peft_config"):
        return 0
    above = {
        weight
        for module in (blocks_of(model), *modules_after_blocks(model))
        for weight in module.parameters()
    }
    if any(weight.requires_grad and weight not in above for weight in trunk_of(model).parameters()):
        return 0
    trained = [any(weight.requires_grad for weight in block.parameters()) for block in blocks_of(model)]
    return trained.index(True) if any(trained) else 0


@contextmanager
def starting_at(
    model: PreTrainedModel, block: int, states: Float[Tensor, "row token width"]
) -> Iterator[None]:
    """Skip the blocks below this one, and give it these states."""
    owner, name = _stack(model)
    blocks = getattr(owner, name)
    setattr(owner, name, blocks[block:])
    try:
        with blocks[block].register_forward_pre_hook(lambda _, inputs: (states, *inputs[1:])):
            yield
    finally:
        setattr(owner, name, blocks)


@contextmanager
def last_mlp_only_at(model: PreTrainedModel, where: Callable[[], tuple[Tensor, ...]]) -> Iterator[None]:
    """Nothing reads the last MLP's output but at these rows and columns, so it is zero elsewhere."""
    mlp = blocks_of(model)[-1].mlp
    shape = torch.Size()

    def select(_: object, inputs: tuple[Tensor]) -> tuple[Tensor]:
        nonlocal shape
        shape = inputs[0].shape
        return (inputs[0][where()],)

    def spread(_: object, __: object, output: Tensor) -> Tensor:
        return output.new_zeros(shape).index_put(where(), output)

    with mlp.register_forward_pre_hook(select), mlp.register_forward_hook(spread):
        yield
