"""A stock model's stack of blocks, and running no more of it than training needs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import PreTrainedModel

from agents.decoding.caching import RowDecoder, decoder_class
from agents.decoding.decoder import trunk_of
from tree_tasks.errors import InputError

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
