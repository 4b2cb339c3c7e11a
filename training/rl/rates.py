"""Which weights learn at another rate than the rest, and when."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from agents.families.backbones import Backbone
from training.config import PPOConfig
from tree_tasks.errors import InputError


def set_rates(
    optimizer: torch.optim.Optimizer, backbone: Backbone, args: PPOConfig, stage: Callable[[], int]
) -> None:
    """Split the optimizer's groups where weights have a rate of their own."""
    model = backbone.model
    heads = [*model.get_output_embeddings().parameters(), *_named(model, "value_head", required=False)]
    scales = dict.fromkeys(backbone.matching_weights(), args.attention_lr_scale)
    scales |= dict.fromkeys(heads if args.head_lr_scale != 1 else (), args.head_lr_scale)
    for group in list(optimizer.param_groups):
        weights = group["params"]
        group["params"] = [w for w in group["params"] if w not in scales]
        for scale in dict.fromkeys(scales[weight] for weight in weights if weight in scales):
            moved = [weight for weight in weights if scales.get(weight) == scale]
            optimizer.add_param_group(group | {"params": moved, "lr": group["lr"] * scale})
    later = [weight for name in args.frozen_later or () for weight in _named(model, name)]
    before: list[Tensor] = []

    def before_step(*_: object) -> None:
        before[:] = [part.clone() for part in backbone.matching_parts()]
        for weight in later if stage() else ():
            weight.grad = None

    def after_step(*_: object) -> None:
        for part, old in zip(backbone.matching_parts(), before, strict=True):
            part.copy_(torch.lerp(old, part, args.attention_lr_scale))

    optimizer.register_step_pre_hook(before_step)
    optimizer.register_step_post_hook(after_step)


def _named(model: nn.Module, name: str, *, required: bool = True) -> list[nn.Parameter]:
    found = [weight for path, weight in model.named_parameters() if f".{name}." in f".{path}."]
    if required and not found:
        raise InputError(f"frozen_later names {name!r}, but the model has no such weight or module.")
    return found
