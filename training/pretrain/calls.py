"""A chat model's warm-up on random walks: first the syntax of a call, and then recall."""

import copy
from collections.abc import Sequence
from typing import cast

import torch
from peft import PeftConfig, get_peft_model
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from agents.decoding.layers import modules_after_blocks
from agents.families.adapters import merged
from agents.families.backbones import backbone_of
from agents.rendering.tool_calls import ChatFormat
from training.config import PPOConfig
from training.preparing import adopt_format, choose_trained_weights, interfaces_to_train_in
from training.pretrain import teaching
from training.pretrain.switches import add_switches
from training.pretrain.walks import Lesson, lesson
from training.tasks import drawn_interface_of
from tree_tasks.game.streams import Stream
from tree_tasks.game.tasks import TaskFamily
from tree_tasks.interfaces.loading import InterfaceInput
from tree_tasks.sources.benchmark import FIND
from tree_tasks.sources.find import FindTasks

CALL_TURNS = (1, 1, 2, 2, 3, 6)
"""Of a step's chats on syntax. Most are short: a first call has no earlier one to copy."""
RECALL_TURNS = (7, 9, 11, 13, 15, 17)
"""Of a step's long chat on recall, in equal phases."""
SHORT_TURNS = 3
"""Of the chat that goes with it. That one has a query if a stage has tasks with queries."""
SHARPENING = 2.0
RATE, LORA_RATE, RECALL_RATE = 3e-4, 1e-3, 2e-4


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
            k = max(args.k - 1 + stream.weighted((0.35, 0.5, 0.15)), 2)
            trees = TaskFamily(
                2, k, "full", branch_probability=0.2, name_pool=max(args.name_pool, (k + 1) ** 2)
            )
            task = trees.task(args.seed, stream.below(2**31), "train")
            if has_queries and phase == "recall" and turns == SHORT_TURNS:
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
    is_kept = steps + recall_steps >= teaching.SAVE_STEPS
    if steps:
        teaching.teach(
            model, args, "syntax", steps, rate, lambda step: walks("calls", step, CALL_TURNS), is_kept=is_kept
        )
    model = (merged(model.cpu()) if peft_config else model).requires_grad_(True)
    if recall_steps:
        torch.manual_seed(args.seed)
        backbone_of(model).freeze(recall_layers or args.train_layers)

        def lessons(step: int) -> list[Lesson]:
            return walks(
                "recall", step, (RECALL_TURNS[len(RECALL_TURNS) * step // recall_steps], SHORT_TURNS)
            )

        model.to(args.device)
        aids = teaching.teach(model, args, "recall", recall_steps, RECALL_RATE, lessons, is_kept=is_kept)
        add_switches(model, aids, walks("recall", -1, (*RECALL_TURNS, SHORT_TURNS)), args.learning_rate)
        _sharpen(model)
    model.cpu().requires_grad_(True)
    agent.attach(model)
    return model


@torch.no_grad()
def _sharpen(model: PreTrainedModel) -> None:
    """Scale the logits. The likeliest token of a call is seldom wrong, but its rivals add up over a game."""
    for module in modules_after_blocks(model):
        for weight in module.parameters():
            weight.mul_(SHARPENING)
