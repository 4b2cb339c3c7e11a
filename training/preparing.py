"""Turning a language model into an agent that is ready to train."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from peft import PeftConfig, PeftModel
from tokenizers import AddedToken
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from agents.decoding.decoder import context_length
from agents.families.backbones import backbone_of
from agents.families.config import AgentConfig
from agents.families.loading import format_of, kernels_asked_for
from agents.policies.action_trie import check_linear_head
from agents.rendering.base import TrainedFormat
from agents.rendering.stock import equip_chat, equip_compact
from training.config import PPOConfig
from training.history import history_of
from training.pretrain.small_model import is_recall_base
from tree_tasks.errors import InputError
from tree_tasks.game.tasks import RAGGED, Task, TaskFamily
from tree_tasks.game.variants import Environment
from tree_tasks.interfaces import InterfaceInput


def prepare_agent(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    args: PPOConfig,
    tasks: Iterable[Task | TaskFamily],
    environment: Environment,
    peft_config: PeftConfig | None,
    interface: InterfaceInput = None,
) -> tuple[TrainedFormat, AgentConfig]:
    """Check that the model can be trained on such tasks, and set it up for that. Returns its format."""
    adapted, model = isinstance(model, PeftModel), _without_wrapper(model)
    if model.use_kernels and not kernels_asked_for():
        model.reset_kernels()
    check_model(model.float(), args)  # In half precision, most updates would round to nothing.
    untouched_base = is_recall_base(model)
    format, start = adopt_format(model, tokenizer, args, interface, environment.words)
    for task in tasks:
        check_fits(format, context_length(model), task, environment)
    if untouched_base:  # Recall left it repeating its moves; PPO starts from a uniform policy.
        torch.nn.init.zeros_(model.get_output_embeddings().weight)
    if not adapted:
        choose_trained_weights(model, args, peft_config)
    turn_off_dropout(model)
    return format, replace(start, base=False, base_sha256=None)


def _without_wrapper(model: PreTrainedModel) -> PreTrainedModel:
    """The model inside a `PeftModel`. Its layers still hold the adapter, which is what trains."""
    if not isinstance(model, PeftModel):
        if hasattr(model, "peft_config"):
            raise InputError(
                "load the adapter by PeftModel.from_pretrained(..., is_trainable=True), not add_adapter."
            )
        return model
    if model.active_peft_config.is_prompt_learning:
        raise InputError("an adapter of prompt tokens cannot be merged into a saved agent; use LoRA.")
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError("the model's adapter is frozen; load it with is_trainable=True.")
    return model.get_base_model()


def turn_off_dropout(model: PreTrainedModel) -> None:
    """TRL turns off only `nn.Dropout`. Llama's attention keeps a plain number."""
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and ("dropout" in name or name == "layerdrop"):
                setattr(module, name, 0.0)


def adopt_format(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    args: PPOConfig,
    interface: InterfaceInput = None,
    words: Sequence[str] = (),
) -> tuple[TrainedFormat, AgentConfig]:
    """Settle the format, and give the model what stock tools need to play in it. `words` are a variant's."""
    start = AgentConfig.of(model) or AgentConfig(args.k)
    if args.format == "chat" and start.format != "chat" and AgentConfig.of(model):
        raise InputError("format chat needs a chat model, not an agent that reads the compact format.")
    if args.format and start.format == "transition":
        raise InputError("the paper's model reads one transition a token; leave out format.")
    start = replace(
        start,
        k=args.k if start.format == "chat" else start.k,
        format=args.format or start.format,
        history=history_of(model),
    )
    if start.format != "compact" and any(args.context_actions or ()):
        raise InputError("context_actions needs the compact format; leave it out.")
    interface = start.interface_to_play(interface)
    if start.format == "chat":
        equip_chat(model, tokenizer, args.temperature, args.max_new_tokens, args.chat_template_kwargs)
    elif start.format == "compact":
        equip_compact(model, tokenizer, format_of(model, tokenizer, start).actions, args.temperature)
        _add_words(model, tokenizer, words if start.name_pool else (), args.seed)
    return format_of(model, tokenizer, start, interface), start.trained_in(interface)


def choose_trained_weights(model: PreTrainedModel, args: PPOConfig, peft_config: PeftConfig | None) -> None:
    backbone_of(model).freeze(args.train_layers, args.train_embeddings)
    if peft_config:
        names = {module: name for name, module in model.named_modules()}
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        whole = [names[module] for module in ends if module.weight.requires_grad]
        if whole:  # PEFT freezes all but its own weights.
            peft_config.modules_to_save = [*(peft_config.modules_to_save or ()), *whole]


@torch.no_grad()
def _add_words(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, words: Sequence[str], seed: int
) -> None:
    """Each new word gets a random embedding, spread as the keywords' are."""
    if count := tokenizer.add_tokens([AddedToken(word, single_word=True) for word in words]):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            table = model.resize_token_embeddings(len(tokenizer), mean_resizing=False).weight
            spread = table[: tokenizer.convert_tokens_to_ids("n0")].std(0)
            table[-count:] = torch.randn(count, len(spread)).to(spread) * spread


def check_fits(
    format: TrainedFormat, context: int, trees: Task | TaskFamily, environment: Environment
) -> None:
    """Refuse trees that the format cannot spell, or whose longest legal episode would not fit."""
    task = trees if isinstance(trees, Task) else replace(trees, shape="perfect").task(0, 0)
    if isinstance(trees, TaskFamily) and trees.shape == RAGGED:
        task = replace(task, shape=RAGGED)
    format.check(task)
    if task.k > format.k:
        raise InputError(f"the tree has a node with {task.k} children, but k is {format.k}; raise it.")
    needed = format.longest_game(environment(task), None if isinstance(trees, Task) else trees.name_pool)
    if needed > context:
        raise InputError(
            f"a tree of depth {task.depth} with k = {format.k} needs up to {needed:,} tokens but the "
            f"model's context is {context:,}; use smaller trees, shorter names or a longer context."
        )


def check_model(model: PreTrainedModel, args: PPOConfig) -> None:
    """Refuse a model built for another k, or one whose policy we would compute wrongly."""
    config = AgentConfig.of(model.eval())
    if config and config.k != args.k and config.format != "chat":
        raise InputError(f"k is {args.k} but the model was built for k = {config.k}.")
    backbone_of(model).check()
    check_linear_head(model)
