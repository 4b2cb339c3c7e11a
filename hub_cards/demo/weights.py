"""A model's weights as the page's model.js reads them: each tensor is little-endian float32, in base64."""

import base64
from typing import Any

import torch
from torch import Tensor

from agents.circuits.lab import Lab
from agents.circuits.roles import ROLES
from agents.families.paper import PaperModel
from agents.rendering.vocabulary import keywords

MOST_NAMES = 512
"""The page draws its names from so many of the small model's."""


def page_weights(lab: Lab, positions: int) -> dict[str, Any]:
    """`positions` is the longest game, in tokens. Donors are what heads give when switched off."""
    model = lab.model
    k = lab.family.k
    pool = lab.family.name_pool
    donors = {
        role: [[list(probe[0]) for probe in layer] for layer in lab.without_fact(role)] for role in ROLES
    }
    found = {"k": k, "donors": donors}
    if isinstance(model, PaperModel):
        attention = model.model.attention
        found |= {
            "names": pool,
            "B": attention.B,
            "C": attention.C,
            "output": _linear(attention.output.weight),
        }
    else:
        trunk = model.transformer
        names = min(pool, MOST_NAMES)
        placed = trunk.wpe.weight[:positions]
        found |= {
            "names": names,
            "heads": lab.anatomy.heads_per_layer,
            "width": model.config.hidden_size,
            "words": trunk.wte.weight[: len(keywords(k)) + names],
            "positions": placed if placed.any() else placed[:0],
            "layers": [
                _layer(block) | {"window": lab.anatomy.window(n) or positions}
                for n, block in enumerate(trunk.h)
            ],
            "norm": _norm(trunk.ln_f),
            "output": _linear(model.lm_head.weight[lab.trie.branches[0].options]),
        }
    packed: dict[str, Any] = _packed(found)
    return packed


def _layer(block: Any) -> dict[str, Any]:
    parts = {name.rpartition(".")[2]: part for name, part in block.named_modules()}
    return {name: _norm(parts[name]) for name in ("ln_1", "ln_2")} | {
        name: _linear(part.weight, part.bias)
        for name, part in parts.items()
        if isinstance(part, torch.nn.Linear)
    }


def _linear(weight: Tensor, bias: Tensor | None = None) -> list[Any]:
    return [weight, torch.zeros(len(weight)) if bias is None else bias]


def _norm(norm: Any) -> list[Any]:
    return [norm.weight, norm.bias, norm.eps]


def _packed(value: Any) -> Any:
    if isinstance(value, Tensor):
        return base64.b64encode(value.detach().cpu().numpy().astype("<f4").tobytes()).decode()
    if isinstance(value, dict):
        return {key: _packed(item) for key, item in value.items()}
    return [_packed(item) for item in value] if isinstance(value, list) else value
