"""A chat model's warm-up on random walks: first the syntax of a call, and then recall.

Recall is taught through two aids that are thrown away afterwards. A linear reader must find facts in the
model's state, such as whether an entry was called before. And a cue, which is added to that state, asks the
model to name an entry that it has called. Without the cue, the model writes uniformly random calls.
"""

import copy
from collections.abc import Callable, Sequence
from typing import cast

import torch
import torch.nn.functional as F
from jaxtyping import Float
from peft import PeftConfig, get_peft_model
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, get_wsd_schedule

from agents.decoding.banded import banded_attention
from agents.decoding.decoder import plain_states
from agents.decoding.layers import blocks_of
from agents.families.adapters import merged
from agents.families.backbones import backbone_of
from agents.rendering.tool_calls import ChatFormat
from training.config import PPOConfig
from training.preparing import adopt_format, choose_trained_weights, interfaces_to_train_in
from training.pretrain.walks import Fact, Lesson, lesson
from training.tasks import drawn_interface_of
from tree_tasks.cli.terminal import progress_bar
from tree_tasks.game.streams import Stream
from tree_tasks.game.tasks import TaskFamily
from tree_tasks.interfaces.loading import InterfaceInput
from tree_tasks.sources.benchmark import FIND
from tree_tasks.sources.find import FindTasks

CALL_TURNS = (1, 1, 2, 2, 3, 6)
"""Of a step's chats on syntax. Most are short: a first call has no earlier one to copy."""
RECALL_TURNS = (9, 9, 11, 13, 15)
"""Of a step's long chat on recall, in equal phases. A chat of three turns goes with it."""
QUERY_SHARE = 0.35
"""Of the short chats, if a stage has tasks with queries."""
RATE, LORA_RATE, RECALL_RATE, AID_RATE = 3e-4, 1e-3, 2e-4, 3e-3


class _Aids(nn.Module):
    """Both act on the input of one block."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.reader = nn.Linear(width, len(Fact))
        self.cue = nn.Parameter(0.05 * torch.randn(width))


def warm_up(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    args: PPOConfig,
    steps: int,
    peft_config: PeftConfig | None,
    interface: InterfaceInput | Sequence[InterfaceInput] = None,
    recall_steps: int = 0,
    recall_layers: int | None = None,
    call_layers: int | None = None,
) -> PreTrainedModel:
    """An adapter is merged, so that a KL penalty refers to the result."""
    interfaces = interfaces_to_train_in(model, interface)
    format, agent = adopt_format(model, tokenizer, args, interfaces)
    chat = cast(ChatFormat, format)
    has_queries = any(trees.shape == FIND for stage in args.mixtures for trees in stage.trees)

    def walks(phase: str, step: int, lengths: Sequence[int]) -> list[Lesson]:
        lessons = []
        for number, turns in enumerate(lengths):
            stream = Stream(phase, args.seed, step, number)
            k = max(args.k - 1 + stream.weighted((0.3, 0.5, 0.2)), 2)
            trees = TaskFamily(
                2, k, "full", branch_probability=0.2, name_pool=max(args.name_pool, (k + 1) ** 2)
            )
            task = trees.task(args.seed, stream.below(2**31), "train")
            if has_queries and turns <= 3 and stream.random() < QUERY_SHARE:
                task = FindTasks(tiers=["cut1", "cut2"], split="train").draw(args.seed, stream.below(2**31))
            shown = drawn_interface_of(task, interfaces, args.interface_shares, stream)
            lessons.append(lesson(chat, task, shown, turns, stream, recall=phase == "recall"))
        return lessons

    peft_config = copy.deepcopy(peft_config)
    syntax_args = copy.copy(args)
    syntax_args.train_layers = call_layers or args.train_layers
    choose_trained_weights(model, syntax_args, peft_config)
    torch.manual_seed(args.seed)
    model = (get_peft_model(model, peft_config) if peft_config else model).to(args.device).eval()
    rate = LORA_RATE if peft_config else RATE
    _teach(model, args, "syntax", steps, rate, lambda step: walks("calls", step, CALL_TURNS))
    model = (merged(model.cpu()) if peft_config else model).requires_grad_(True)
    if recall_steps:
        backbone_of(model).freeze(recall_layers or args.train_layers)

        def lessons(step: int) -> list[Lesson]:
            return walks("recall", step, (RECALL_TURNS[len(RECALL_TURNS) * step // recall_steps], 3))

        _teach(model.to(args.device), args, "recall", recall_steps, RECALL_RATE, lessons)
    model.cpu().requires_grad_(True)
    agent.attach(model)
    return model


def _teach(
    model: PreTrainedModel,
    args: PPOConfig,
    what: str,
    steps: int,
    rate: float,
    lessons: Callable[[int], list[Lesson]],
) -> None:
    """Trains the weights that require a gradient."""
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    aids = _Aids(model.get_output_embeddings().in_features).to(model.device)
    optimizer = torch.optim.AdamW(weights, rate, (0.9, 0.98), weight_decay=0, fused=True)
    optimizer.add_param_group({"params": aids.parameters(), "lr": AID_RATE})
    schedule = get_wsd_schedule(optimizer, min(steps // 10, 10), steps // 2, steps, decay_type="linear")
    blocks = blocks_of(model)
    # The aids act just above the lowest block that PPO trains, which can then learn to use both.
    block = blocks[min(len(blocks) - (args.train_layers or len(blocks) // 4) + 1, len(blocks) - 1)]

    recent: dict[str, float] = {}
    with banded_attention(model), progress_bar(quiet=args.process_index != 0) as bar:
        line = bar.add_task(f"Warm-up on {what}", total=steps)
        for step in range(steps):
            with torch.autocast(model.device.type, torch.bfloat16, enabled=bool(args.bf16)):
                losses = [_losses(model, block, aids, each) for each in lessons(step)]
            parts = {name: torch.cat([each[name] for each in losses]) for name in losses[0]}
            means = {name: values.mean() for name, values in parts.items() if len(values)}
            torch.stack(list(means.values())).sum().backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            for name, loss in means.items():
                recent[name] = 0.95 * recent.get(name, loss.item()) + 0.05 * loss.item()
            losses_text = ", ".join(f"{name} {loss:.2f}" for name, loss in recent.items())
            bar.update(line, advance=1, description=f"Warm-up on {what}; losses: {losses_text}")


def _losses(
    model: PreTrainedModel, block: nn.Module, aids: _Aids, taught: Lesson
) -> dict[str, Float[Tensor, " item"]]:
    """For each reply, its divergence from the target. For each fact, the reader's loss."""
    device = model.device
    positions = torch.tensor([target.position for target in taught.targets], device=device)
    cues = torch.tensor([target.cue for target in taught.targets], device=device)
    read: list[Tensor] = []

    def act(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        states, *others = inputs
        read.append(states[0])
        size = states[0, positions].detach().square().mean(-1, keepdim=True).sqrt()
        return states.index_add(
            1, positions, (cues[:, None] * size * aids.cue).to(states.dtype)[None]
        ), *others

    with block.register_forward_pre_hook(act):
        states = plain_states(model, torch.tensor([taught.ids], device=device))[0, positions]
    log_probs = model.get_output_embeddings()(states).float().log_softmax(-1)
    options = [
        (row, *option) for row, target in enumerate(taught.targets) for option in target.shares.items()
    ]
    rows, tokens, shares = (torch.tensor(column, device=device) for column in zip(*options, strict=True))
    is_first = positions.diff(prepend=positions[:1] - 2) > 1
    replies = (is_first.cumsum(0) - 1)[rows]
    divergences = (
        cues[is_first]
        .new_zeros(int(is_first.sum()))
        .index_add(0, replies, shares * (shares.log() - log_probs[rows, tokens]))
    )
    losses = {"calls": divergences[cues[is_first] == 0], "cued calls": divergences[cues[is_first] > 0]}
    for fact in Fact:
        asked = [(position, float(answer)) for position, kind, answer in taught.facts if kind is fact]
        found = read[0][[position for position, _ in asked]].float()
        answers = aids.reader(F.layer_norm(found, found.shape[-1:]))[:, fact].float()
        truth = answers.new_tensor([answer for _, answer in asked])
        losses[fact.name.lower().replace("_", " ")] = F.binary_cross_entropy_with_logits(
            answers, truth, reduction="none"
        )
    return losses
