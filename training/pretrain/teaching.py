"""The loop of one phase of the warm-up."""

import copy
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn
from transformers import PreTrainedModel, get_wsd_schedule

from agents.decoding.banded import banded_attention
from agents.decoding.layers import blocks_of
from training.config import PPOConfig
from training.pretrain.aids import Aids
from training.pretrain.progress import Progress
from training.pretrain.walks import Lesson
from tree_tasks.cli.terminal import progress_bar

AID_RATE = 5e-3
SAVE_STEPS, SAMPLE_STEPS = 100, 8


def teach(
    model: PreTrainedModel,
    args: PPOConfig,
    what: str,
    steps: int,
    rate: float,
    lessons: Callable[[int], list[Lesson]],
    *,
    is_kept: bool,
) -> Aids:
    """Trains the weights that require a gradient. One that `is_kept` goes on from where it last stopped."""
    weights = nn.ParameterList(weight for weight in model.parameters() if weight.requires_grad)
    # The aids act in the lowest block that PPO trains, which can then learn to use them.
    depth = len(blocks_of(model))
    level = max(depth - (args.train_layers or depth // 4 or 1), 0)
    aids = Aids(model.get_output_embeddings().in_features, level).to(model.device)
    optimizer = torch.optim.AdamW(weights, rate, (0.9, 0.99), weight_decay=0, fused=True)
    optimizer.add_param_group({"params": aids.parameters(), "lr": AID_RATE})
    schedule = get_wsd_schedule(optimizer, min(steps // 10, 10), 2 * steps // 3, steps, decay_type="linear")

    samples = [each for step in range(min(steps, SAMPLE_STEPS)) for each in lessons(step)]
    code = [Path(__file__).with_stem(name).read_bytes() for name in ("aids", "looking", "teaching", "walks")]
    job = (code, steps, rate, level, args.bf16, args.interface_shares, len(weights), samples)
    progress = Progress(model, job, [weights, aids, schedule], optimizer)
    working = _working_copy(model, torch.bfloat16 if args.bf16 else torch.float32)
    copies = [weight for weight in working.parameters() if weight.requires_grad]
    recent: dict[str, float] = {}
    with banded_attention(working), progress_bar(quiet=args.process_index != 0) as bar:
        aids.choose_heads(working, samples)
        done = progress.load()
        line = bar.add_task(f"Warm-up on {what}", total=steps, completed=done)
        for step in range(done, steps):
            for weight, own in zip(weights, copies, strict=True):
                own.data.copy_(weight.data)
            losses = [aids.losses(working, each) for each in lessons(step)]
            parts = {name: torch.cat([each[name] for each in losses]) for name in losses[0]}
            means = {name: values.mean() for name, values in parts.items() if len(values)}
            torch.stack(list(means.values())).sum().backward()
            for weight, own in zip(weights, copies, strict=True):
                weight.grad = None if own.grad is None else own.grad.to(weight.dtype)
                own.grad = None
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

            if is_kept and (steps - step - 1) % SAVE_STEPS == 0:
                progress.save(step + 1, is_last=step + 1 == steps)
            for name, loss in means.items():
                recent[name] = 0.97 * recent.get(name, loss.item()) + 0.03 * loss.item()
            losses_text = ", ".join(f"{name} {loss:.3f}" for name, loss in recent.items())
            bar.update(line, advance=1, description=f"Warm-up on {what}; losses: {losses_text}")
    return aids


def _working_copy(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """Autocast would convert each weight and each state in every pass. The rotation's buffers stay exact."""
    working = copy.deepcopy(model)
    for weight in working.parameters():
        weight.data = weight.data.to(dtype)
    return working
