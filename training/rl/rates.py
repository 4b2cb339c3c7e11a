"""Which weights learn at another rate than the rest, and when."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from agents.families.backbones import Backbone
from training.config import PPOConfig
from tree_tasks import InputError


def set_rates(
    optimizer: torch.optim.Optimizer, backbone: Backbone, args: PPOConfig, stage: Callable[[], int]
) -> None:
    """Apply `attention_lr_scale`, `head_lr_scale` and `frozen_later` to the optimizer.

    A whole weight gets a parameter group with its own rate. For a part of one, each step is scaled
    back after it is taken. `stage` returns the index of the current stage.
    """
    model = backbone.model
    scales = dict.fromkeys(backbone.matching_weights(), args.attention_lr_scale)
    if args.head_lr_scale != 1:
        heads = [*model.get_output_embeddings().parameters(), *_weights_under(model, "value_head")]
        scales |= dict.fromkeys(heads, args.head_lr_scale)
    for group in list(optimizer.param_groups):
        weights = group["params"]
        group["params"] = [weight for weight in weights if weight not in scales]
        for scale in dict.fromkeys(scales[weight] for weight in weights if weight in scales):
            moved = [weight for weight in weights if scales.get(weight) == scale]
            optimizer.add_param_group(group | {"params": moved, "lr": group["lr"] * scale})

    frozen_later = []
    for name in args.frozen_later or ():
        if not (weights := _weights_under(model, name)):
            raise InputError(f"frozen_later names {name!r}, but the model has no such weight or module.")
        frozen_later += weights
    before: list[Tensor] = []

    def before_step(*_: object) -> None:
        """Copy the slowly learning parts, and after the first stage drop `frozen_later`'s gradients."""
        before[:] = [part.clone() for part in backbone.matching_parts()]
        if stage() > 0:
            for weight in frozen_later:
                weight.grad = None

    def after_step(*_: object) -> None:
        """Scale the step that those parts just took by `attention_lr_scale`."""
        for part, old in zip(backbone.matching_parts(), before, strict=True):
            part.copy_(torch.lerp(old, part, args.attention_lr_scale))

    optimizer.register_step_pre_hook(before_step)
    optimizer.register_step_post_hook(after_step)


def _weights_under(model: nn.Module, name: str) -> list[nn.Parameter]:
    """Return the weights whose dotted path has this name as a whole part, or as several in a row."""
    return [weight for path, weight in model.named_parameters() if f".{name}." in f".{path}."]
