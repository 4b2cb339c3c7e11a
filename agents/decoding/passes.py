"""The forward pass of training, with two shortcuts that change nothing but rounding.

Rows of similar length are run together, which saves padding. And where the lower blocks are frozen, a
trajectory carries what they gave in sampling, so that the loss runs only the blocks above them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import PreTrainedModel

from agents.decoding.decoder import Decoder, RowDecoder, decoder_class, plain_states, trunk_of
from agents.trajectory import Contexts, Trajectory
from tree_tasks import InputError

PASS_TOKENS = 80
"""What one more forward pass costs a pretrained model on a CPU, in tokens: it reads every weight again."""
GPU_PASS_TOKENS = 4000
"""An estimate of how many a GPU could run in the time that it takes to launch a pass."""
_PLAIN_STACKS = ("gpt2", "gpt_neox", "llama")
"""Model types whose trunks treat every block alike, so that the lowest can be left out."""


def chosen_states(
    model: PreTrainedModel, batch: Contexts, *, one_pass: bool = False
) -> Float[Tensor, "choice width"]:
    """Run the batch, and return the final hidden state behind each of its choices, with gradients.

    Rows of similar length share a pass, unless `one_pass` puts all in one. If the batch has `frozen_states`,
    the frozen blocks are skipped, except under activation checkpointing.
    """
    lengths = (batch.positions.amax(1) + 1).tolist()
    pass_tokens = PASS_TOKENS if model.device.type == "cpu" else GPU_PASS_TOKENS
    groups = [list(range(len(lengths)))] if one_pass else length_groups(lengths, pass_tokens)
    parts = []
    for rows in groups:
        width = max(lengths[row] for row in rows)
        ids = batch.input_ids[rows, :width]
        # Activation checkpointing would run the blocks again, after their inputs were taken away.
        if batch.frozen_states is None or model.is_activation_checkpointing:
            states = plain_states(model, ids)
        else:
            with _skipping_frozen_blocks(model, batch.frozen_states[rows, :width]):
                states = plain_states(model, ids)
        parts.append(nn.functional.pad(states, (0, 0, 0, max(lengths) - width)))
    states = torch.cat(parts)[torch.tensor(list(chain.from_iterable(groups))).argsort()]
    return states[batch.choice_mask.nonzero()[:, 0], batch.positions[batch.choice_mask]]


def length_groups(lengths: Sequence[int], pass_tokens: int = PASS_TOKENS) -> list[list[int]]:
    """Split the rows into forward passes, for the fewest padded tokens plus `pass_tokens` a pass."""
    order = sorted(range(len(lengths)), key=lambda row: -lengths[row])
    best: list[tuple[int, list[list[int]]]] = [(0, [])]  # For each count of rows: the cost, and the groups.
    for end in range(1, len(order) + 1):
        cost, start = min(
            (best[start][0] + pass_tokens + (end - start) * lengths[order[start]], start)
            for start in range(end)
        )
        best.append((cost, [*best[start][1], order[start:end]]))
    return best[-1][1]


def sample_with_frozen_states(
    model: PreTrainedModel, sample: Callable[[Decoder], list[Trajectory]]
) -> list[Trajectory]:
    """Return what `sample` plays with a new decoder, with `frozen_states` filled in if blocks are frozen.

    The transcripts must only grow, as they do where all turns are shown.
    """
    decoder = decoder_class(model)(model)
    first_trained = frozen_blocks(model)
    if not first_trained:
        return sample(decoder)

    passes: list[tuple[list[int], Tensor, Tensor]] = []
    hook = blocks_of(model)[first_trained].register_forward_pre_hook(
        lambda _, inputs: passes.append((*decoder.written, inputs[0]))
    )
    with hook, _caching_casts(model):
        trajectories = sample(decoder)

    length = 2 + max(int(positions.max()) for _, positions, _ in passes)  # Padding lands in the last column.
    first_states = passes[0][-1]
    recorded = first_states.new_zeros(len(trajectories), length, first_states.shape[-1])
    for rows, positions, states in passes:
        recorded[torch.tensor(rows, device=recorded.device)[:, None], positions] = states
    for trajectory, states in zip(trajectories, recorded, strict=True):
        trajectory.frozen_states = states[: len(trajectory.ids)]
    return trajectories


@contextmanager
def _caching_casts(model: PreTrainedModel) -> Iterator[None]:
    """Mark the frozen weights as trainable for a while, since autocast casts any other anew in each pass."""
    frozen = [weight for weight in model.parameters() if not weight.requires_grad]
    try:
        for weight in frozen:
            weight.requires_grad_(True)
        yield
    finally:
        for weight in frozen:
            weight.requires_grad_(False)


@contextmanager
def _skipping_frozen_blocks(
    model: PreTrainedModel, states: Float[Tensor, "row token width"]
) -> Iterator[None]:
    """Take the frozen blocks out of the model for a while, and give the next block these states."""
    owner, name = _find_blocks(model)
    blocks = getattr(owner, name)
    trained = blocks[frozen_blocks(model) :]
    setattr(owner, name, trained)
    try:
        with trained[0].register_forward_pre_hook(lambda _, inputs: (states, *inputs[1:])):
            yield
    finally:
        setattr(owner, name, blocks)


def frozen_blocks(model: PreTrainedModel) -> int:
    """Return how many blocks at the bottom are frozen, and so can be skipped in the loss.

    It is 0 if the embeddings train, if no block trains, with a PEFT adapter, or for any model but a plain
    GPT-2, GPT-NeoX or Llama.
    """
    plain = model.config.model_type in _PLAIN_STACKS and decoder_class(model) is not RowDecoder
    if not plain or hasattr(model, "peft_config"):
        return 0
    blocks = blocks_of(model)
    above_embeddings = set(nn.ModuleList([blocks, *modules_after_blocks(model)]).parameters())
    if any(weight.requires_grad for weight in set(trunk_of(model).parameters()) - above_embeddings):
        return 0
    trained = [any(weight.requires_grad for weight in block.parameters()) for block in blocks]
    return trained.index(True) if any(trained) else 0


def blocks_of(model: PreTrainedModel) -> nn.ModuleList:
    """Return the model's transformer blocks, from the lowest."""
    blocks: nn.ModuleList = getattr(*_find_blocks(model))
    return blocks


def modules_after_blocks(model: PreTrainedModel) -> list[nn.Module]:
    """Return the trunk's modules that come after its blocks, such as the final norm."""
    owner, _ = _find_blocks(model)
    children = list(owner.children())
    return children[children.index(blocks_of(model)) + 1 :]


def _find_blocks(model: PreTrainedModel) -> tuple[nn.Module, str]:
    """Return the module that holds the list of blocks and that attribute's name, or raise `InputError`."""
    count = model.config.get_text_config().num_hidden_layers
    trunk = trunk_of(model)
    for owner in getattr(trunk, "language_model", trunk).modules():  # A vision tower may have as many.
        for name, child in owner.named_children():
            if isinstance(child, nn.ModuleList) and len(child) == count:
                return owner, name
    raise InputError(
        f"{model.config.model_type} models have no plain stack of layers; leave out train_layers."
    )
