"""The loop of one phase of the warm-up."""

import copy
import sys
from collections.abc import Iterable
from pathlib import Path

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, get_wsd_schedule

from agents.decoding.banded import banded_attention
from agents.decoding.layers import blocks_of
from training.pretrain.aids import Aids
from training.pretrain.progress import Progress
from training.pretrain.sheets import Sheet, sheet_of
from training.pretrain.syllabus import OPENING, Syllabus
from tree_tasks.cli.terminal import progress_bar, usable_cores

AID_RATE = 5e-3
SAVE_STEPS, SAMPLE_STEPS = 100, 8
BYTES_A_STATE = 140
"""What a pass may take of a GPU's memory, for each token, block and unit of width."""

Passes = list[tuple[float, Sheet]]
"""Those of one step, each with its share of the loss."""


def teach(model: PreTrainedModel, syllabus: Syllabus, rate: float, *, is_kept: bool) -> Aids:
    """Trains the weights that require a gradient. One that `is_kept` goes on from where it last stopped."""
    args, steps = syllabus.args, syllabus.steps
    weights = nn.ParameterList(weight for weight in model.parameters() if weight.requires_grad)
    # The aids act in the lowest block that PPO trains, which can then learn to use them.
    depth = len(blocks_of(model))
    level = max(depth - (args.train_layers or depth // 4 or 1), 0)
    aids = Aids(model.get_output_embeddings().in_features, level).to(model.device)
    optimizer = torch.optim.AdamW(weights, rate, (0.9, 0.99), weight_decay=0, fused=True)
    optimizer.add_param_group({"params": aids.parameters(), "lr": AID_RATE})
    schedule = get_wsd_schedule(optimizer, min(steps // 10, 10), 2 * steps // 3, steps, decay_type="linear")

    first_steps = range(min(steps, SAMPLE_STEPS))
    samples = [syllabus.lesson(step, group.length) for step in first_steps for group in syllabus.groups(step)]
    files = ("aids", "looking", "sheets", "syllabus", "teaching", "walks")
    code = [Path(__file__).with_stem(name).read_bytes() for name in files]
    sizes = (steps, syllabus.recall_tokens, max(args.depths), level, len(weights))
    job = (code, sizes, rate, args.bf16, args.interface_shares, samples)
    progress = Progress(model, job, [weights, aids, schedule], optimizer)
    working = _working_copy(model, torch.bfloat16 if args.bf16 else torch.float32)
    copies = [weight for weight in working.parameters() if weight.requires_grad]
    recent: dict[str, float] = {}
    with banded_attention(working), progress_bar(quiet=args.process_index != 0) as bar:
        aids.choose_heads(working, samples)
        done = progress.load()
        line = bar.add_task(f"Warm-up on {syllabus.phase}", total=steps, completed=done)
        for step, passes in enumerate(_passes(syllabus, model, range(done, steps)), done):
            for weight, own in zip(weights, copies, strict=True):
                own.data.copy_(weight.data)
            means: list[tuple[str, Tensor]] = []
            for share, sheet in send_to_device(passes, model.device):
                losses = {
                    name: each.mean() for name, each in aids.losses(working, sheet).items() if len(each)
                }
                (share * torch.stack(list(losses.values())).sum()).backward()
                means += [(name, loss.detach()) for name, loss in losses.items()]
            for weight, own in zip(weights, copies, strict=True):
                weight.grad = None if own.grad is None else own.grad.to(weight.dtype)
                own.grad = None
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()

            if is_kept and (steps - step - 1) % SAVE_STEPS == 0:
                progress.save(step + 1, is_last=step + 1 == steps)
            for name, loss in means:
                recent[name] = 0.98 * recent.get(name, loss.item()) + 0.02 * loss.item()
            losses_text = ", ".join(f"{name} {loss:.3f}" for name, loss in recent.items())
            bar.update(line, advance=1, description=f"Warm-up on {syllabus.phase}; losses: {losses_text}")
    return aids


def _passes(syllabus: Syllabus, model: PreTrainedModel, steps: range) -> Iterable[Passes]:
    """A CPU takes one chat at a time. A GPU takes many, and would wait for one core to write them."""
    tokens = workers = 0
    if model.device.type == "cuda":
        states = len(blocks_of(model)) * model.get_output_embeddings().in_features
        tokens = torch.cuda.get_device_properties(model.device).total_memory // (BYTES_A_STATE * states)
        workers = min(usable_cores() - 1, len(steps)) if sys.platform == "linux" else 0

    def of_step(step: int) -> Passes:
        groups, passes = syllabus.groups(step), []
        for length, chats in groups:
            lessons = [syllabus.lesson(step, length, number) for number in range(chats)]
            size = max(tokens // (OPENING + length), 1)
            parts = (lessons[start : start + size] for start in range(0, chats, size))
            passes += [(len(part) / chats / len(groups), sheet_of(part)) for part in parts]
        return passes

    if not workers:
        return map(of_step, steps)
    return DataLoader(
        steps,  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=of_step,  # type: ignore[arg-type]
        num_workers=workers,
        multiprocessing_context="fork",
        pin_memory=True,
    )


def _working_copy(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """Autocast would convert each weight and each state in every pass. The rotation's buffers stay exact."""
    working = copy.deepcopy(model)
    for weight in working.parameters():
        weight.data = weight.data.to(dtype)
    return working
