"""Turning a language model into an agent, and saving it as a stock model again."""

import copy
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from tokenizers import AddedToken
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from agents.formats.compact import CompactFormat
from agents.formats.vocabulary import COMPACT_TEMPLATE, SPECIAL_IDS, policy_generation_config
from agents.inference.caching import check_cache
from agents.inference.decoder import context_length
from agents.inference.layers import blocks_of, modules_after_blocks
from agents.kinds import AgentConfig, kind_of
from agents.policies.action_trie import check_linear_head
from agents.policies.constrained import ConstrainedPolicy
from agents.small import fast_path
from training.config import PPOConfig
from training.pretrain.small_model import freeze_embeddings, is_recall_base
from tree_tasks.errors import InputError
from tree_tasks.tasks import NAME_POOL, Task, TaskFamily
from tree_tasks.variants import Environment


def prepare_agent(
    model: Any,
    tokenizer: PreTrainedTokenizerBase,
    args: PPOConfig,
    tasks: Iterable[Task | TaskFamily],
    environment: Environment,
    peft_config: Any,
) -> tuple[CompactFormat, AgentConfig]:
    """Check that the model can be trained on such tasks, and set it up for that."""
    check_model(model.float(), args)  # In half precision, most updates would round to nothing.
    start = AgentConfig.of(model) or AgentConfig(args.k)
    untouched_base = is_recall_base(model)
    if start.name_pool is not None:
        _add_words(model, tokenizer, environment.words, args.seed)
    compact = CompactFormat(tokenizer, args.k, name_pool=start.name_pool)
    for task in tasks:
        check_fits(compact, context_length(model), task, environment)
    if untouched_base:  # Recall left it repeating its moves; PPO starts from a uniform policy.
        torch.nn.init.zeros_(model.get_output_embeddings().weight)
    _choose_trained_weights(model, start, args, peft_config)
    for module in model.modules():  # TRL only turns off `nn.Dropout`. Llama's attention keeps a plain number.
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and ("dropout" in name or name == "layerdrop"):
                setattr(module, name, 0.0)
    tokenizer.chat_template = COMPACT_TEMPLATE
    if tokenizer.pad_token is None or tokenizer.pad_token_id >= model.get_input_embeddings().num_embeddings:
        tokenizer.pad_token = tokenizer.eos_token
    for name in SPECIAL_IDS:
        setattr(model.config.get_text_config(), name, getattr(tokenizer, name))
    model.generation_config = policy_generation_config(model, compact.actions, args.temperature)
    return compact, replace(start, base=False, base_sha256=None)


def _choose_trained_weights(model: Any, start: AgentConfig, args: PPOConfig, peft_config: Any) -> None:
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if kind_of(start).fixed_embeddings:
        return freeze_embeddings(model)
    if args.train_layers:
        model.requires_grad_(False)
        for module in (*blocks_of(model)[-args.train_layers :], *modules_after_blocks(model)):
            module.requires_grad_(True)
    embeddings.requires_grad_(args.train_embeddings)
    head.requires_grad_(args.train_embeddings or start.name_pool is not None)  # That one is new.
    if peft_config:
        names = {module: name for name, module in model.named_modules()}
        whole = [names[module] for module in (embeddings, head) if module.weight.requires_grad]
        if whole:  # PEFT freezes all but its own weights.
            peft_config.modules_to_save = [*(peft_config.modules_to_save or ()), *whole]


@torch.no_grad()
def _add_words(model: Any, tokenizer: PreTrainedTokenizerBase, words: Sequence[str], seed: int) -> None:
    """Each new word gets a random embedding, spread as the keywords' are."""
    if count := tokenizer.add_tokens([AddedToken(word, single_word=True) for word in words]):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            table = model.resize_token_embeddings(len(tokenizer), mean_resizing=False).weight
            spread = table[: tokenizer.convert_tokens_to_ids("n0")].std(0)
            table[-count:] = torch.randn(count, len(spread)).to(spread) * spread


def parameter_rates(policy: ConstrainedPolicy, args: PPOConfig) -> dict[Tensor, float]:
    """The weights that train at another rate, with its factor. Short episodes would blur name matching."""
    model, matching = policy.model, policy.kind.matching_weights
    slow = [weight for name, weight in model.named_parameters() if matching and re.search(matching, name)]
    heads = [*model.get_output_embeddings().parameters(), *model.value_head.parameters()]
    rates = dict.fromkeys(heads if args.head_lr_scale != 1 else (), args.head_lr_scale)
    return dict.fromkeys(slow, args.attention_lr_scale) | rates


def check_fits(
    compact: CompactFormat, context: int, trees: Task | TaskFamily, environment: Environment
) -> None:
    """Refuse trees that the format cannot spell, or whose longest legal episode would not fit."""
    task = trees if isinstance(trees, Task) else replace(trees, shape="perfect").task(0, 0)
    compact.check(task)
    episode, aliases = environment(task), compact.aliases(task)
    seen = [episode.observe(node) for node in range(len(task.names))]
    lengths = [len(compact.word(aliases.get(name, name))) for _, name in seen]
    if isinstance(trees, TaskFamily) and compact.pool is None:
        numbers = range(trees.name_pool)[-NAME_POOL:]
        lengths = [max(len(compact.word(f"n{number}")) for number in numbers)] * len(lengths)
    turn = max(map(len, compact.actions)) + max(len(compact.word(status)) for status, _ in seen)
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
    config = AgentConfig.of(model.eval())
    if config and config.k != args.k:
        raise InputError(f"k is {args.k} but the model was built for k = {config.k}.")
    if not fast_path.applies_to(model):
        check_cache(model)
    check_linear_head(model)


def trained_weights(model: Any) -> dict[str, Tensor]:
    return {
        name: weight.detach().cpu().contiguous()
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }


def _merged(adapted: Any) -> Any:
    """An adapter may have changed only one of two tied layers, so they are merged apart."""
    model = copy.deepcopy(adapted)
    head = model.get_output_embeddings()
    head = getattr(head, "base_layer", head)
    if "weight" in head._parameters:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    model = model.merge_and_unload()
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if model.config.tie_word_embeddings and torch.equal(embeddings.weight, head.weight):
        head.weight = embeddings.weight
    else:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model


def save_agent(policy: ConstrainedPolicy, folder: Path) -> None:
    """Write the model without its critic, any adapter merged in."""
    model = policy.model
    if hasattr(model, "peft_config"):
        model = _merged(model)
    weights = {name: weight for name, weight in model.state_dict().items() if "value_head" not in name}
    model.config.use_cache = True  # `Trainer` turns it off.
    model.save_pretrained(folder, state_dict=weights)
    policy.compact.tokenizer.save_pretrained(folder)
