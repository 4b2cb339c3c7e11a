"""Causal attention that gives away its queries and keys. Any padding must be on the right.

On a CPU it works in bands of queries that skip all later keys. With its gradient, that takes about half the
time of torch's kernels in bfloat16.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedModel

BAND = 128

Matched = list[tuple[Float[Tensor, "row head token size"], Float[Tensor, "row key_head token size"]]]
"""Pass a list as `matched` to the model, and it gets each block's scaled queries and its keys."""


def _attention(
    module: nn.Module,
    queries: Float[Tensor, "row head token size"],
    keys: Float[Tensor, "row key_head token size"],
    values: Float[Tensor, "row key_head token size"],
    mask: None,
    *,
    scaling: float,
    matched: Matched | None = None,
    **_: object,
) -> tuple[Float[Tensor, "row token head size"], None]:
    queries, keys = scaling * queries.to(values.dtype), keys.to(values.dtype)
    if matched is not None:
        matched.append((queries, keys))
    if queries.device.type != "cpu":
        mixed = F.scaled_dot_product_attention(
            queries, keys, values, is_causal=True, scale=1.0, enable_gqa=True
        )
        return mixed.transpose(1, 2), None
    rows, heads, length, size = queries.shape
    group = heads // keys.shape[1]
    keys, values = keys.flatten(0, 1), values.flatten(0, 1)
    later = values.new_full((length, length), -torch.inf).triu(1)
    bands = []
    for start in range(0, length, BAND):
        stop = min(start + BAND, length)
        stacked = queries[:, :, start:stop].reshape(len(keys), -1, size)
        scores = torch.baddbmm(later[start:stop, :stop].repeat(group, 1), stacked, keys[:, :stop].mT)
        bands.append((scores.softmax(-1) @ values[:, :stop]).view(rows, heads, -1, size))
    return torch.cat(bands, 2).transpose(1, 2), None


AttentionInterface.register("banded", _attention)


@contextmanager
def banded_attention(model: PreTrainedModel) -> Iterator[None]:
    """Only a Llama gets it. Any other model is left as it is."""
    usual = model.config._attn_implementation
    if type(model).__name__ == "LlamaForCausalLM":
        model.set_attn_implementation("banded")
    try:
        yield
    finally:
        model.set_attn_implementation(usual)
