"""Turning a language model into an agent that is ready to train."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import torch
from peft import PeftConfig, PeftModel
from tokenizers import AddedToken
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from agents.decoding.decoder import context_length
from agents.families.backbones import backbone_of
from agents.families.config import AgentConfig
from agents.families.formats import format_of
from agents.families.loading import kernels_asked_for
from agents.policies.action_trie import check_linear_head
from agents.rendering.base import TrainedFormat
from agents.rendering.stock import equip_chat, equip_compact
from agents.rendering.tool_calls import ChatFormat
from agents.rendering.vocabulary import keywords
from training.config import PPOConfig
from tree_tasks.errors import InputError, warn
from tree_tasks.game.tasks import RAGGED, Task, TaskFamily
from tree_tasks.game.variants import Environment
from tree_tasks.interfaces.base import Interface, View
from tree_tasks.interfaces.checking import require_counts
from tree_tasks.interfaces.loading import InterfaceInput, load_interface
from tree_tasks.interfaces.updown import UPDOWN
from tree_tasks.sources.records import NO_GOAL


def prepare_agent(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    args: PPOConfig,
    tasks: Sequence[Task | TaskFamily],
    environment: Environment,
    peft_config: PeftConfig | None,
    interfaces: Sequence[Interface] = (UPDOWN,),
) -> tuple[TrainedFormat, AgentConfig]:
    """Check that the model can be trained on such tasks, and set it up for that. Returns its format."""
    adapted = isinstance(model, PeftModel)
    model = _without_wrapper(model)
    if model.use_kernels and not kernels_asked_for():
        model.reset_kernels()
    check_model(model.float(), args)  # In half precision, most updates would round to nothing.
    untouched_base = is_recall_base(model)
    format, start = adopt_format(model, tokenizer, args, interfaces, environment.words)
    for trees in tasks:
        if trees.k > args.k and not (isinstance(trees, Task) and trees.group):
            raise InputError(f"the tree has a node with {trees.k} children, but k is {args.k}; raise it.")
        check_fits(format, context_length(model), trees, environment, interfaces)
    is_ragged = any(trees.shape == RAGGED for trees in tasks)
    start = start.trained_in(interfaces, ragged=is_ragged)
    if untouched_base:  # Recall left it repeating its moves; PPO starts from a uniform policy.
        torch.nn.init.zeros_(model.get_output_embeddings().weight)
    if not adapted:
        choose_trained_weights(model, args, peft_config)
    turn_off_dropout(model)
    return format, replace(start, base=False, base_sha256=None)


def _check_room_for_calls(chat: ChatFormat, interfaces: Sequence[Interface], args: PPOConfig) -> None:
    needed = max(len(call) for interface in interfaces for call in chat.calls(interface, View.sample(args.k)))
    if needed > args.max_new_tokens:
        warn(f"max_new_tokens is {args.max_new_tokens}, but a call takes {needed} tokens, and is cut off.")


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


def interfaces_to_train_in(
    model: PreTrainedModel | None, given: InterfaceInput | Sequence[InterfaceInput]
) -> list[Interface]:
    """Those given, or else the model's own."""
    agent = AgentConfig.of(model) if model else None
    if isinstance(given, list | tuple) and given:
        interfaces = [load_interface(each) for each in given]
    elif given:
        interfaces = [load_interface(cast(InterfaceInput, given))]
    else:
        interfaces = [load_interface(None, name) for name in (agent.interface_names if agent else [None])]
    if len({interface.name for interface in interfaces}) < len(interfaces):
        raise InputError("two of the interfaces have the same name; give each once.")
    return interfaces


def adopt_format(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    args: PPOConfig,
    interfaces: Sequence[Interface] = (UPDOWN,),
    words: Sequence[str] = (),
) -> tuple[TrainedFormat, AgentConfig]:
    """Settle the format, and give the model what stock tools need to play in it. `words` are a variant's."""
    if args.interface_shares and len(args.interface_shares) != len(interfaces):
        raise InputError(f"interface_shares needs an entry for each of the {len(interfaces)} interfaces.")
    stored = AgentConfig.of(model)
    if stored and args.format == "chat" and not stored.family.writes_calls:
        raise InputError("format chat needs a chat model, not an agent that reads the compact format.")
    if stored and args.format and not stored.family.stock:
        raise InputError("the paper's model reads one transition a token; leave out format.")
    agent = stored or AgentConfig(args.k)
    agent = replace(
        agent, k=args.k if agent.family.writes_calls else agent.k, format=args.format or agent.format
    )
    family = agent.family
    is_updown = list(interfaces) == [UPDOWN]
    if any(args.context_actions or ()) and (family.writes_calls or not family.stock or not is_updown):
        raise InputError("context_actions needs the compact format and the interface updown; leave it out.")
    for interface in interfaces:
        agent.interface_to_play(interface)
    if family.writes_calls:
        equip_chat(model, tokenizer, args.temperature, args.max_new_tokens, args.chat_template_kwargs)
    elif family.stock:
        actions = format_of(model, tokenizer, agent).calls(interfaces[0], View.sample(agent.k))
        equip_compact(model, tokenizer, actions, args.temperature)
        _add_words(model, tokenizer, () if family.reads_text else words, args.seed)
        if not is_updown:  # Those templates spell the calls of `updown`.
            tokenizer.chat_template = tokenizer.response_template = None
    format = format_of(model, tokenizer, agent)
    if isinstance(format, ChatFormat):
        _check_room_for_calls(format, interfaces, args)
    return format, agent.trained_in(interfaces)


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
    format: TrainedFormat,
    context: int,
    trees: Task | TaskFamily,
    environment: Environment,
    interfaces: Sequence[Interface],
) -> None:
    """Refuse trees that the format cannot spell, or whose longest legal episode would not fit."""
    if isinstance(trees, Task):
        task = trees if trees.goal != NO_GOAL else trees.with_goal(trees.leaves[0])
        pool = None
    else:
        task = replace(trees, shape="perfect").task(0, 0)
        pool = trees.name_pool
        task = replace(task, shape=RAGGED) if trees.shape == RAGGED else task
    format.check(task)
    for interface in interfaces if task.shape == RAGGED else ():
        require_counts(interface)
    needed = max(format.longest_episode(environment(task).default_to(each), pool) for each in interfaces)
    if needed > context:
        raise InputError(
            f"a tree of depth {task.depth} with k = {task.k} needs up to {needed:,} tokens but the "
            f"model's context is {context:,}; use smaller trees, --cut, shorter names or a longer context."
        )


def check_model(model: PreTrainedModel, args: PPOConfig) -> None:
    """Refuse a model built for another k, or one whose policy we would compute wrongly."""
    config = AgentConfig.of(model.eval())
    if config and config.k != args.k and not config.family.writes_calls:
        raise InputError(f"k is {args.k} but the model was built for k = {config.k}.")
    backbone_of(model).check()
    check_linear_head(model)


def record_as_base(model: PreTrainedModel, k: int, name_pool: int) -> None:
    AgentConfig(k, name_pool, "small", base=True, base_sha256=_weights_hash(model)).attach(model)


def is_recall_base(model: PreTrainedModel) -> bool:
    """Whether it is as recall training left it. Other trainers carry its config along unchanged."""
    config = AgentConfig.of(model)
    if not (config and config.base):
        return False
    #  Recall leaves the names' output rows at zero, and a language-model loss does not.
    names_unspoken = not model.lm_head.weight[len(keywords(config.k)) :].any()
    if names_unspoken and config.base_sha256 in (None, _weights_hash(model)):
        return True
    warn("this recall base has been trained since, so PPO starts from its output layer as it is.")
    return False


def _weights_hash(model: PreTrainedModel) -> str:
    digest = hashlib.sha256()
    for _, weight in sorted(model.named_parameters()):
        digest.update(weight.detach().float().cpu().numpy().tobytes())
    return digest.hexdigest()
