"""A chat model's supervised warm-up on random walks: first the syntax of a call, and then recall.

Only runs with `call_steps` or `recall_steps` enter this package.
"""

import copy
import hashlib
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import cast

import torch
from accelerate.utils import send_to_device
from huggingface_hub import cached_assets_path
from peft import PeftConfig, get_peft_model
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import PreTrainedModel, PreTrainedTokenizerBase, get_wsd_schedule

from agents.decoding.passes import blocks_of, modules_after_blocks
from agents.families.backbones import backbone_of
from agents.families.loading import merge_adapter
from agents.rendering.text import ChatFormat
from training.chat_warmup.losses import RECORDING, AuxiliaryHeads
from training.chat_warmup.sampler import FIRST_LENGTHS, OPENING_TOKENS, ExampleSampler, WarmUpBatch, collate
from training.chat_warmup.switches import add_switches
from training.config import PPOConfig
from training.options import RunOptions
from training.preparing import adopt_format, choose_trained_weights, weights_hash
from tree_tasks import Interface
from tree_tasks.cli.terminal import progress_bar, usable_cores
from tree_tasks.storage.files import atomic

RATE, LORA_RATE, AUXILIARY_RATE = 3e-4, 1e-3, 5e-3
SHARPENING = 2.0
"""Multiplies the logits at the end. A call's likeliest token is seldom wrong, but its rivals add up."""
SAVE_STEPS = 100
BYTES_PER_STATE = 140
"""What a pass may take of a GPU's memory, for each token, layer and unit of width."""

StepBatches = list[tuple[float, WarmUpBatch]]
"""The batches of one step, each with its share of the loss."""


def warm_up(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    args: PPOConfig,
    run: RunOptions,
    peft_config: PeftConfig | None,
    interfaces: Sequence[Interface],
) -> PreTrainedModel:
    """Teach a chat model the syntax of calls and then recall, and return it on the CPU, marked as an agent.

    After recall, it doubles the logits. With `switches`, it adds neurons by which PPO can turn a fact into a
    move. The model is changed in place, and an adapter is merged, so a KL penalty refers to the result.
    """
    args, peft_config = copy.copy(args), copy.deepcopy(peft_config)
    if run.warm_up_seed is not None:
        args.seed = run.warm_up_seed
    format, agent = adopt_format(model, tokenizer, args, interfaces)
    chat = cast(ChatFormat, format)
    syntax_args = copy.copy(args)
    syntax_args.train_layers = run.call_layers or args.train_layers
    choose_trained_weights(model, syntax_args, peft_config)
    torch.manual_seed(args.seed)
    model = (get_peft_model(model, peft_config) if peft_config else model).to(args.device).eval()
    is_long = run.call_steps + run.recall_steps >= SAVE_STEPS
    if run.call_steps:
        sampler = ExampleSampler(chat, interfaces, args, run.call_steps)
        train_phase(model, sampler, LORA_RATE if peft_config else RATE, checkpoints=is_long)
    model = (merge_adapter(model.cpu()) if peft_config else model).requires_grad_(True)
    if run.recall_steps:
        torch.manual_seed(args.seed)
        backbone_of(model).freeze(run.recall_layers or args.train_layers)
        sampler = ExampleSampler(chat, interfaces, args, run.recall_steps, run.recall_tokens, run.switches)
        heads = train_phase(model.to(args.device), sampler, RATE, checkpoints=is_long)
        if run.switches:
            examples = [sampler.example(-1, length, n) for length in FIRST_LENGTHS for n in range(3)]
            add_switches(model, heads, examples, args.learning_rate * args.steps_per_rollout)
        for weight in nn.ModuleList(modules_after_blocks(model)).parameters():
            weight.data.mul_(SHARPENING)
    agent.attach(model.cpu().requires_grad_(True))
    return model


def train_phase(
    model: PreTrainedModel, sampler: ExampleSampler, rate: float, *, checkpoints: bool
) -> AuxiliaryHeads:
    """Train the weights that require a gradient on the sampler's examples, and return new auxiliary heads.

    The heads train along with them. With `checkpoints`, progress is saved under `HF_HOME/assets`, so a phase
    that was stopped goes on, and runs that share it do it once.
    """
    args, steps = sampler.args, sampler.steps
    weights = nn.ParameterList(weight for weight in model.parameters() if weight.requires_grad)
    # The auxiliary heads act in the lowest layer that PPO trains, which can then learn to use them.
    depth = len(blocks_of(model))
    layer = max(depth - (args.train_layers or depth // 4 or 1), 0)
    heads = AuxiliaryHeads(model.get_output_embeddings().in_features, layer).to(model.device)
    optimizer = torch.optim.AdamW(weights, rate, (0.9, 0.99), weight_decay=0, fused=True)
    optimizer.add_param_group({"params": heads.parameters(), "lr": AUXILIARY_RATE})
    schedule = get_wsd_schedule(optimizer, min(steps // 10, 10), 2 * steps // 3, steps, decay_type="linear")
    working = _working_copy(model, torch.bfloat16 if args.bf16 else torch.float32)
    working_weights = [weight for weight in working.parameters() if weight.requires_grad]
    first_steps = range(min(steps, 8))
    examples = [sampler.example(step, length) for step in first_steps for length, _ in sampler.groups(step)]
    heads.choose_supervised_heads(working, examples)

    sizes = (steps, sampler.recall_tokens, max(args.depths), layer, len(weights))
    checkpoint = _checkpoint_path(model, (sizes, rate, args.bf16, args.interface_shares, examples))
    saved_parts = [weights, heads, schedule, optimizer]
    done, states = torch.load(checkpoint, "cpu", weights_only=True) if checkpoint.exists() else (0, [])
    for part, state in zip(saved_parts, states, strict=False):
        part.load_state_dict(state)

    running_means: dict[str, Tensor] = {}
    with progress_bar(quiet=args.process_index != 0) as bar:
        line = bar.add_task(f"Warm-up on {sampler.phase}", total=steps, completed=done)
        for step, batches in enumerate(_batches(sampler, model, range(done, steps)), done + 1):
            for weight, working_weight in zip(weights, working_weights, strict=True):
                working_weight.data.copy_(weight.data)
            for share, batch in send_to_device(batches, model.device):
                losses = {
                    name: loss.mean() for name, loss in heads.losses(working, batch).items() if len(loss)
                }
                (share * torch.stack(list(losses.values())).sum()).backward()
                for name, loss in losses.items():
                    running_means[name] = running_means.get(name, loss).lerp(loss, 0.02).detach()
            for weight, working_weight in zip(weights, working_weights, strict=True):
                weight.grad = None if working_weight.grad is None else working_weight.grad.to(weight.dtype)
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            working.zero_grad()

            if checkpoints and (steps - step) % SAVE_STEPS == 0:
                if step == steps:
                    saved_parts.remove(optimizer)  # Its state is large, and of no more use.
                with atomic(checkpoint) as partial:
                    torch.save((step, [part.state_dict() for part in saved_parts]), partial)
            summary = ", ".join(f"{name} {loss:.3f}" for name, loss in running_means.items())
            bar.update(line, advance=1, description=f"Warm-up on {sampler.phase}; losses: {summary}")
    return heads


def _checkpoint_path(model: PreTrainedModel, settings: object) -> Path:
    """Return a path under `HF_HOME/assets` that these weights, these settings and our code decide."""
    digest = hashlib.sha256(repr((settings, weights_hash(model), torch.__version__)).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    return cached_assets_path("tree-tasks", "warm-ups") / f"{digest.hexdigest()[:16]}.pt"


def _batches(sampler: ExampleSampler, model: PreTrainedModel, steps: range) -> Iterable[StepBatches]:
    """Return the batches of these steps. A CPU takes one chat at a time.

    A GPU takes many, and would wait for one core to write them, so other processes do.
    """
    tokens = workers = 0
    if model.device.type == "cuda":
        states = len(blocks_of(model)) * model.get_output_embeddings().in_features
        tokens = torch.cuda.get_device_properties(model.device).total_memory // (BYTES_PER_STATE * states)
        workers = min(usable_cores() - 1, len(steps)) if sys.platform == "linux" else 0

    def batches_of(step: int) -> StepBatches:
        """Draw a step's chats, and return them as batches, each with its share of the loss."""
        groups, batches = sampler.groups(step), []
        for length, count in groups:
            examples = [sampler.example(step, length, number) for number in range(count)]
            size = max(tokens // (OPENING_TOKENS + length), 1)
            parts = (examples[start : start + size] for start in range(0, count, size))
            batches += [(len(part) / count / len(groups), collate(part)) for part in parts]
        return batches

    if not workers:
        return map(batches_of, steps)
    return DataLoader(
        steps,  # type: ignore[arg-type]
        batch_size=None,
        collate_fn=batches_of,  # type: ignore[arg-type]
        num_workers=workers,
        multiprocessing_context="fork",
        pin_memory=True,
    )


def _working_copy(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """Copy the model for the passes, with its weights in `dtype`. Its rotary buffers stay exact.

    Only a Llama records its queries and keys, so only its heads are supervised.
    """
    working = copy.deepcopy(model)
    for weight in working.parameters():
        weight.data = weight.data.to(dtype)
    if type(working).__name__ == "LlamaForCausalLM":
        working.set_attn_implementation(RECORDING)
    return working
