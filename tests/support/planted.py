"""The constructed model, rebuilt with many heads, so that its roles can be spread or cheated."""

import copy

import torch

from agents.families import constructed
from agents.families.constructed import BINDING_HEAD, BITS, FAILURE_HEAD, HISTORY_HEAD, SINK_HEAD

HEADS, SIZE = 24, 16
IS_BOS, UNUSED = 3, 2
"""Features of the constructed model for k = 3."""


@torch.no_grad()
def planted(copies):
    """`copies` maps each new head to an old one, and a factor on its output."""
    old, tokenizer = constructed.constructed_model()
    config, width = copy.deepcopy(old.config), constructed.WIDTH
    layers = ["local", "global", "global"]
    config.update(
        {"hidden_size": HEADS * SIZE, "num_heads": HEADS, "num_layers": 3, "attention_layers": layers}
    )
    config.update({"attention_types": [[layers, 1]], "max_position_embeddings": 256})
    model = type(old)(config).eval()
    for name, weight in model.named_parameters():
        is_scale = "ln_" in name and name.endswith("weight")
        weight.fill_(constructed.CONSTANT * (2 / config.hidden_size) ** 0.5 if is_scale else 0)
    model.transformer.wte.weight[:, :width] = old.transformer.wte.weight
    model.lm_head.weight[:, :width] = old.lm_head.weight
    for (layer, head), (source, factor) in copies.items():
        new, given = model.transformer.h[layer].attn.attention, old.transformer.h[source[0]].attn.attention
        to, start = slice(head * SIZE, (head + 1) * SIZE), source[1] * constructed.HEAD_SIZE
        for name in ("q_proj", "k_proj", "v_proj"):
            getattr(new, name).weight[to, :width] = getattr(given, name).weight[start : start + SIZE]
        new.out_proj.weight[:width, to] = factor * given.out_proj.weight[:, start : start + SIZE]
    return model, tokenizer


OTHERS = {(0, 0): (BINDING_HEAD, 1), (1, 23): (SINK_HEAD, 1)}


def spread():
    """Each role lies in twenty heads, at 5% each. Returns the history heads and the failure heads too."""
    history, failure = [(1, head) for head in range(2, 22)], [(0, head) for head in range(3, 23)]
    copies = dict.fromkeys(history, (HISTORY_HEAD, 0.05)) | dict.fromkeys(failure, (FAILURE_HEAD, 0.05))
    return planted(OTHERS | copies), history, failure


@torch.no_grad()
def shortcut():
    """It avoids every child that it has tried anywhere, which is perfect at depth 1."""
    model, tokenizer = constructed.constructed_model()
    attention = model.transformer.h[1].attn.attention
    attention.q_proj.weight[:BITS] = 0
    attention.k_proj.weight[BITS, IS_BOS] -= BITS
    attention.k_proj.weight[BITS, UNUSED] += BITS
    return model, tokenizer


@torch.no_grad()
def one_head_for_both():
    """The status reaches the output only through the history head, which at a dead end looks at dead ends."""
    model, tokenizer = constructed.constructed_model()
    attention, at_dead_end, relayed, row = model.transformer.h[1].attn.attention, 7, 63, BITS + 1
    read = torch.eye(constructed.WIDTH)[at_dead_end] - torch.eye(constructed.WIDTH)[UNUSED]
    attention.q_proj.weight[row] = constructed.SHARPNESS * (BITS + 5) * read
    attention.k_proj.weight[row] = attention.v_proj.weight[row] = read
    attention.out_proj.weight[relayed, row] = 1
    model.lm_head.weight[:, [at_dead_end, relayed]] = model.lm_head.weight[:, [relayed, at_dead_end]]
    return model, tokenizer
