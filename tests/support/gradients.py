"""The gradient of a run's first optimizer step."""

import torch
from transformers import TrainerCallback

from agents.families.loading import load_model
from tests.support.models import make_trainer


def first_gradient(folder, size, parts, **options):
    """Of the bundled agent, on one rollout that each process splits into `parts` of `size` episodes."""
    found = []

    class Keep(TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            found.extend(
                weight.grad.flatten().clone() for weight in model.parameters() if weight.requires_grad
            )

    sizes = {
        "per_device_train_batch_size": size,
        "gradient_accumulation_steps": parts,
        "steps_per_generation": parts,
    }
    fixed = {"max_steps": 1, "max_grad_norm": 0, "save_strategy": "no", "temperature": 3.0}
    make_trainer(folder, *load_model("bundled")[:2], callbacks=[Keep()], **sizes, **fixed, **options).train()
    return torch.cat(found)
