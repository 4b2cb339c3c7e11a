"""Causal attention for one long chat on a CPU, in bands of queries that skip all later keys.

With its gradient, it takes about half the time of torch's kernels in bfloat16.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from jaxtyping import Float
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

BAND = 128

Matched = list[tuple[Float[Tensor, "head token size"], Float[Tensor, "key_head token size"]]]
"""Pass a list as `matched` to the model, and it gets each block's scaled queries and its keys."""


def _attention(
    module: nn.Module,
    queries: Float[Tensor, "1 head token size"],
    keys: Float[Tensor, "1 key_head token size"],
    values: Float[Tensor, "1 key_head token size"],
    mask: None,
    *,
    scaling: float,
    matched: Matched | None = None,
    **_: object,
) -> tuple[Float[Tensor, "1 token head size"], None]:
    (queries,), (keys,), (values,) = (each.to(values.dtype) for each in (queries, keys, values))
    heads, length, size = queries.shape
    if matched is not None:
        matched.append((queries * scaling, keys))
    later = values.new_full((length, length), -torch.inf).triu(1)
    bands = []
    for start in range(0, length, BAND):
        stop = min(start + BAND, length)
        stacked = queries[:, start:stop].reshape(len(keys), -1, size)
        bias = later[start:stop, :stop].repeat(heads // len(keys), 1)
        scores = torch.baddbmm(bias, stacked, keys[:, :stop].mT, alpha=scaling)
        bands.append((scores.softmax(-1) @ values[:, :stop]).view(heads, -1, size))
    return torch.cat(bands, 1).transpose(0, 1)[None], None


AttentionInterface.register("banded", _attention)


@contextmanager
def banded_attention(model: PreTrainedModel) -> Iterator[None]:
    """In here, a Llama takes one row at a time. Any other model is left as it is."""
    usual = model.config._attn_implementation
    if type(model).__name__ == "LlamaForCausalLM":
        model.set_attn_implementation("banded")
    try:
        yield
    finally:
        model.set_attn_implementation(usual)
