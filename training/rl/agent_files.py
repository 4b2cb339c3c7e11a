"""Turning a language model into an agent, and saving it as a stock model again."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from agents.formats.compact import CompactFormat
from agents.formats.vocabulary import COMPACT_TEMPLATE, agent_mark, mark_as_agent, policy_generation_config
from agents.inference.decoder import check_cache, context_length
from agents.policies.action_trie import check_linear_head
from agents.policies.constrained import ConstrainedPolicy
from agents.small import fast_path
from training.config import PPOConfig
from training.pretrain.small_model import freeze_embeddings, is_recall_base
from tree_tasks.errors import InputError
from tree_tasks.rules import DEAD_END, OPEN
from tree_tasks.tasks import NAME_POOL, Task, TaskFamily


def prepare_agent(
    model: Any, tokenizer: PreTrainedTokenizerBase, args: PPOConfig, tasks: Iterable[Task | TaskFamily]
) -> CompactFormat:
    """Check that the model can be trained on such tasks, and mark it as an agent."""
    check_model(model, args)
    mark = agent_mark(model) or {"name_pool": None}
    compact = CompactFormat(tokenizer, args.k, name_pool=mark["name_pool"])
    for task in tasks:
        check_fits(compact, context_length(model), task)
    if is_recall_base(model):  # Recall left it repeating its moves; PPO starts from a uniform policy.
        torch.nn.init.zeros_(model.get_output_embeddings().weight)
    mark_as_agent(model, k=args.k, name_pool=mark["name_pool"])
    if mark["name_pool"] is not None:
        freeze_embeddings(model)
    elif not args.train_embeddings:
        model.get_input_embeddings().requires_grad_(False)
        model.get_output_embeddings().requires_grad_(False)
    for module in model.modules():  # TRL only turns off `nn.Dropout`. Llama's attention keeps a plain number.
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and ("dropout" in name or name == "layerdrop"):
                setattr(module, name, 0.0)
    tokenizer.chat_template = COMPACT_TEMPLATE
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for name in ("bos_token_id", "eos_token_id", "pad_token_id"):
        setattr(model.config, name, getattr(tokenizer, name))
    model.generation_config = policy_generation_config(model, compact.actions, args.temperature)
    return compact


def check_fits(compact: CompactFormat, context: int, trees: Task | TaskFamily) -> None:
    """Refuse trees that the format cannot spell, or whose longest legal episode would not fit."""
    task = trees if isinstance(trees, Task) else replace(trees, shape="perfect").task(0, 0)
    compact.check(task)
    lengths = [len(compact.word(name)) for name in compact.names(task)]
    if isinstance(trees, TaskFamily) and compact.pool is None:
        numbers = range(trees.name_pool)[-NAME_POOL:]
        lengths = [max(len(compact.word(f"n{number}")) for number in numbers)] * len(lengths)
    turn = max(map(len, compact.actions)) + max(len(compact.word(status)) for status in (OPEN, DEAD_END))
    # Each edge is walked twice, but for those down to the goal. The goal itself is never read.
    edges = sum(
        2 * turn + lengths[node] + lengths[parent] for node, parent in enumerate(task.parents) if node
    )
    saved = sum(turn + lengths[node] for node in task.path_to(task.goal)[:-1])
    needed = len(compact.prefix) + edges - saved + lengths[0] - lengths[task.goal]
    if needed > context:
        raise InputError(
            f"a tree of depth {task.depth} with k = {compact.k} needs up to {needed:,} tokens but the "
            f"model's context is {context:,}; use smaller trees, shorter names or a longer context."
        )


def check_model(model: Any, args: PPOConfig) -> None:
    """Refuse a model built for another k, or one whose policy we would compute wrongly."""
    mark = agent_mark(model.eval())
    if mark and mark["k"] != args.k:
        raise InputError(f"k is {args.k} but the model was built for k = {mark['k']}.")
    if not fast_path.applies_to(model):
        check_cache(model)
    check_linear_head(model)


def trained_weights(model: Any) -> dict[str, Tensor]:
    return {
        name: weight.detach().cpu().contiguous()
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }


def save_agent(policy: ConstrainedPolicy, folder: Path) -> None:
    """Write the model without its critic, any adapter merged in."""
    model = policy.model
    if hasattr(model, "peft_config"):
        model = copy.deepcopy(model).merge_and_unload()
    weights = {name: weight for name, weight in model.state_dict().items() if "value_head" not in name}
    model.config.use_cache = True  # `Trainer` turns it off.
    model.save_pretrained(folder, state_dict=weights)
    policy.compact.tokenizer.save_pretrained(folder)
