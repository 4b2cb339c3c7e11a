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
from training.options import RunOptions
from training.preparing import adopt_format, choose_trained_weights, interfaces_to_train_in
from training.pretrain import teaching
from training.pretrain.switches import add_switches
from training.pretrain.syllabus import FIRST_LENGTHS, Syllabus
from tree_tasks.interfaces.loading import InterfaceInput

SHARPENING = 2.0
RATE, LORA_RATE = 3e-4, 1e-3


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
    recall_tokens: int = RunOptions.recall_tokens,
) -> PreTrainedModel:
    """An adapter is merged, so that a KL penalty refers to the result."""
    interfaces = interfaces_to_train_in(model, interface)
    format, agent = adopt_format(model, tokenizer, args, interfaces)
    chat = cast(ChatFormat, format)
    peft_config = copy.deepcopy(peft_config)
    syntax_args = copy.copy(args)
    syntax_args.train_layers = call_layers or args.train_layers
    choose_trained_weights(model, syntax_args, peft_config)
    torch.manual_seed(args.seed)
    model = (get_peft_model(model, peft_config) if peft_config else model).to(args.device).eval()
    rate = LORA_RATE if peft_config else RATE
    is_kept = steps + recall_steps >= teaching.SAVE_STEPS
    if steps:
        teaching.teach(model, Syllabus(chat, interfaces, args, steps), rate, is_kept=is_kept)
    model = (merged(model.cpu()) if peft_config else model).requires_grad_(True)
    if recall_steps:
        torch.manual_seed(args.seed)
        backbone_of(model).freeze(recall_layers or args.train_layers)
        syllabus = Syllabus(chat, interfaces, args, recall_steps, recall_tokens)
        aids = teaching.teach(model.to(args.device), syllabus, RATE, is_kept=is_kept)
        samples = [syllabus.lesson(-1, length, number) for length in FIRST_LENGTHS for number in range(3)]
        add_switches(model, aids, samples, args.learning_rate * args.steps_per_rollout)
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
