"""A model's way into training and out of it: from a language model to an agent, and on to stock files.

`prepare_agent` is the way in, and `save_agent` the way out. All three trainers use them.
"""

import copy
import hashlib
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from peft import PeftConfig, PeftModel
from tokenizers import AddedToken
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file
from trl import ModelConfig

from agents.decoding.decoder import context_length
from agents.families.backbones import backbone_of
from agents.families.config import AgentConfig, TrainingStage
from agents.families.loading import LoadedModel, format_of, kernels_asked_for, load_model, merge_adapter
from agents.families.paper import PaperModel
from agents.options import AgentOptions
from agents.policies.action_trie import check_linear_head
from agents.rendering.base import Format
from agents.rendering.stock import equip_chat, equip_compact
from agents.rendering.words import keywords
from agents.run_folder import PROCESSOR_FILES
from training.config import PPOConfig
from tree_tasks.cli.flags import as_list
from tree_tasks.errors import InputError, warn
from tree_tasks.game.episode import Environment
from tree_tasks.game.memory import OWN, Memory
from tree_tasks.game.tasks import RAGGED, Task, TaskFamily
from tree_tasks.interfaces import UPDOWN, Interface, View
from tree_tasks.interfaces.base import FORGET_CALL, with_forget
from tree_tasks.interfaces.loading import InterfaceInput, load_interface, require_counts
from tree_tasks.sources.records import NO_GOAL


def load_named_model(config: ModelConfig, trust_remote_code: bool) -> LoadedModel:
    """Load onto the CPU the model that TRL's model settings name."""
    options = AgentOptions(
        revision=config.model_revision, trust_remote_code=trust_remote_code, device="cpu", dtype=config.dtype
    )
    overrides = {"attn_implementation": config.attn_implementation} if config.attn_implementation else {}
    return load_model(config.model_name_or_path, options, **overrides)


def interfaces_to_train_in(
    model: PreTrainedModel, chosen: InterfaceInput | Sequence[InterfaceInput]
) -> list[Interface]:
    """Return the chosen interfaces, or else those that the model was trained in, or else `updown`.

    It refuses two chosen interfaces of the same name.
    """
    agent = AgentConfig.of(model)
    if agent and not chosen:
        return [load_interface(None, name) for name in agent.interface_names]
    interfaces = list(map(load_interface, as_list(chosen or UPDOWN)))
    if len({interface.name for interface in interfaces}) < len(interfaces):
        raise InputError("two of the interfaces have the same name; give each once.")
    return interfaces


def prepare_agent(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    args: PPOConfig,
    tasks: Sequence[Task | TaskFamily],
    environment: Environment,
    peft_config: PeftConfig | None,
    interfaces: Sequence[Interface] = (UPDOWN,),
) -> tuple[Format, AgentConfig]:
    """Check that the model can train on such tasks, set it up in place, and return its format and config.

    It casts the model to float32, freezes what does not train, turns dropout off, and zeroes the output layer
    of a recall base. The trainer completes the config and attaches it to the model.
    """
    has_adapter = isinstance(model, PeftModel)
    if has_adapter:
        model = _unwrap_adapted(model)
    elif hasattr(model, "peft_config"):
        raise InputError(
            "load the adapter by PeftModel.from_pretrained(..., is_trainable=True), not add_adapter."
        )
    if model.use_kernels and not kernels_asked_for():
        model.reset_kernels()
    check_model(model.float(), args)  # In half precision, most updates would round to nothing.
    is_base = _is_untouched_base(model)
    format, agent = adopt_format(model, tokenizer, args, interfaces, environment.words)
    for trees in tasks:
        if trees.k > args.k and not getattr(trees, "group", None):
            raise InputError(f"the tree has a node with {trees.k} children, but k is {args.k}; raise it.")
        check_fits(format, context_length(model), trees, environment, interfaces, args.memory)
    agent = agent.trained_in(interfaces, ragged=any(trees.shape == RAGGED for trees in tasks))
    if is_base:  # Recall left it repeating its moves; PPO starts from a uniform policy.
        torch.nn.init.zeros_(model.get_output_embeddings().weight)
    if not has_adapter:
        choose_trained_weights(model, args, peft_config)
    turn_off_dropout(model)
    return format, replace(agent, base=False, base_sha256=None)


def _unwrap_adapted(model: PeftModel) -> PreTrainedModel:
    """Return the model inside a `PeftModel`, whose layers still hold the adapter.

    It refuses an adapter that is frozen, or that is made of prompt tokens.
    """
    if model.active_peft_config.is_prompt_learning:
        raise InputError("an adapter of prompt tokens cannot be merged into a saved agent; use LoRA.")
    if not any(weight.requires_grad for weight in model.parameters()):
        raise InputError("the model's adapter is frozen; load it with is_trainable=True.")
    return model.get_base_model()


def check_model(model: PreTrainedModel, args: PPOConfig) -> None:
    """Refuse a model built for another k, or one whose policy we would compute wrongly.

    A chat agent may play any k. The model is left in evaluation mode.
    """
    agent = AgentConfig.of(model.eval())
    if agent and agent.k != args.k and not agent.family.writes_calls:
        raise InputError(f"k is {args.k} but the model was built for k = {agent.k}.")
    backbone_of(model).check()
    check_linear_head(model)


def adopt_format(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    args: PPOConfig,
    interfaces: Sequence[Interface],
    words: Sequence[str] = (),
) -> tuple[Format, AgentConfig]:
    """Return the format in which the model is shown the game, and the agent's config.

    It changes the model and tokenizer so that stock tools can play in that format, and refuses settings that
    do not suit it. A chat agent takes on `args.k`. `words` are those that a variant of the game adds.
    """
    if args.interface_shares and len(args.interface_shares) != len(interfaces):
        raise InputError(f"interface_shares needs an entry for each of the {len(interfaces)} interfaces.")
    stored = AgentConfig.of(model)
    if stored and args.format == "chat" and not stored.family.writes_calls:
        raise InputError("format chat needs a chat model, not an agent that reads the compact format.")
    if stored and args.format and not stored.family.stock_architecture:
        raise InputError("the paper's model reads one transition a token; leave out format.")
    agent = stored or AgentConfig(args.k)
    if agent.family.writes_calls:
        agent.k = args.k
    agent.format = args.format or agent.format
    agent.memory = args.memory
    family = agent.family
    is_updown = list(interfaces) == [UPDOWN]
    if any(args.context_actions or ()) and (
        family.writes_calls or not family.stock_architecture or not is_updown
    ):
        raise InputError("context_actions needs the compact format and the interface updown; leave it out.")
    for interface in interfaces:
        agent.interface_to_play(interface)  # It refuses one that the model cannot read.

    view, played = View.sample(agent.k), interfaces[0]
    if Memory.of(args.memory).kind == OWN:
        played, words = with_forget(played), [*words, str(FORGET_CALL)]
    if isinstance(model, PaperModel):
        if str(FORGET_CALL) in words and tokenizer.add_tokens(str(FORGET_CALL)):
            model.add_forget()
    elif not family.reads_text:
        _add_words(model, tokenizer, words, args.seed)
    if family.writes_calls:
        equip_chat(model, tokenizer, args.temperature, args.max_new_tokens, args.chat_template_kwargs)
    elif family.stock_architecture:
        actions = format_of(model, tokenizer, agent).calls(played, view)
        equip_compact(model, tokenizer, actions, args.temperature)
        if not is_updown:  # Those templates spell the calls of `updown`.
            tokenizer.chat_template = tokenizer.response_template = None
    format = format_of(model, tokenizer, agent)
    if family.writes_calls:
        needed = max(len(call) for interface in interfaces for call in format.calls(interface, view))
        if needed > args.max_new_tokens:
            warn(
                f"max_new_tokens is {args.max_new_tokens}, but a call takes {needed} tokens, and is cut off."
            )
    return format, agent.trained_in(interfaces)


@torch.no_grad()
def _add_words(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, words: Sequence[str], seed: int
) -> None:
    """Add a token for each new word, with a random embedding that is spread as the keywords' are."""
    if count := tokenizer.add_tokens([AddedToken(word, single_word=True) for word in words]):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            table = model.resize_token_embeddings(len(tokenizer), mean_resizing=False).weight
            spread = table[: tokenizer.convert_tokens_to_ids("n0")].std(0)
            table[-count:] = torch.randn(count, len(spread)).to(spread) * spread


def check_fits(
    format: Format,
    context: int,
    trees: Task | TaskFamily,
    environment: Environment,
    interfaces: Sequence[Interface],
    memory: str,
) -> None:
    """Refuse trees that the format cannot spell, or whose longest legal episode has over `context` tokens."""
    if isinstance(trees, Task):
        task = trees if trees.goal != NO_GOAL else trees.with_goal(trees.leaves[0])
    else:
        task = replace(trees, shape="perfect").task(0, 0)  # No tree of the family is larger.
        if trees.shape == RAGGED:
            task = replace(task, shape=RAGGED)
    format.check(task)
    for interface in interfaces:
        if task.shape == RAGGED:
            require_counts(interface)
        episode = environment(task, memory=memory).default_to(interface)
        if format.longest_episode(episode, context) > context:
            raise InputError(
                f"a tree of depth {task.depth} with k = {task.k} can need too many tokens: the model's "
                f"context is {context:,}. Use smaller trees, --cut, shorter names or a longer context."
            )


def choose_trained_weights(model: PreTrainedModel, args: PPOConfig, peft_config: PeftConfig | None) -> None:
    """Freeze all weights but those that `train_layers` and `train_embeddings` leave to train.

    With a `peft_config`, input and output embeddings that train are appended to its `modules_to_save`.
    """
    backbone_of(model).freeze(args.train_layers, args.train_embeddings)
    if peft_config:  # PEFT freezes all but its own weights, and the modules that it is told to save.
        ends = (model.get_input_embeddings(), model.get_output_embeddings())
        for name, module in model.named_modules():
            if module in ends and module.weight.requires_grad:
                peft_config.modules_to_save = [*(peft_config.modules_to_save or ()), name]


def turn_off_dropout(model: PreTrainedModel) -> None:
    """Zero the dropout rates that modules keep as plain numbers. TRL turns off only `nn.Dropout`."""
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and ("dropout" in name or name == "layerdrop"):
                setattr(module, name, 0.0)


def record_as_base(model: PreTrainedModel, k: int, name_pool: int) -> None:
    """Mark a small model as a recall base, with a hash of its present weights."""
    AgentConfig(k, name_pool, "small", base=True, base_sha256=weights_hash(model)).attach(model)


def _is_untouched_base(model: PreTrainedModel) -> bool:
    """Return whether the model is a recall base that has not been trained since.

    Other trainers keep the mark of a base, so it checks the weights too, and warns if they have changed.
    """
    agent = AgentConfig.of(model)
    if not (agent and agent.base):
        return False
    # Recall leaves the names' output rows at zero, and a language-model loss does not.
    predicts_names = model.lm_head.weight[len(keywords(agent.k)) :].any()
    if not predicts_names and agent.base_sha256 in (None, weights_hash(model)):
        return True
    warn("this recall base has been trained since, so PPO starts from its output layer as it is.")
    return False


def weights_hash(model: PreTrainedModel) -> str:
    """Return the SHA-256 of all weights as float32, in the order of their names."""
    digest = hashlib.sha256()
    for _, weight in sorted(model.named_parameters()):
        digest.update(weight.detach().float().cpu().numpy().tobytes())
    return digest.hexdigest()


def add_to_history(
    agent: AgentConfig, trainer: str, depths: Iterable[int], base_model: str | None = None
) -> None:
    """Note in an agent's config the training that is about to begin, with its present variant and rewards."""
    training: TrainingStage = {
        "trainer": trainer,
        "depths": sorted(set(depths)),
        "interface": " and ".join(agent.interface_names),
        "environment": agent.environment,
        "reward_funcs": agent.reward_funcs,
        "memory": agent.memory,
        "base_model": base_model,
    }
    agent.history = [*agent.history, training]


def trained_weights(model: PreTrainedModel) -> dict[str, torch.Tensor]:
    """Return the weights that require a gradient, by name, on the CPU."""
    return {
        name: weight.detach().cpu().contiguous()
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }


def save_agent(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Save the model and tokenizer as stock files, without the critic, and with any adapter merged in."""
    if isinstance(model, PeftModel):
        model = merge_adapter(_copy_to_cpu(model))
    weights = {name: weight for name, weight in model.state_dict().items() if "value_head" not in name}
    model.config.use_cache = True  # `Trainer` turns it off.
    model.save_pretrained(folder, state_dict=weights)
    tokenizer.save_pretrained(folder)
    copy_processor(model, folder)


def _copy_to_cpu(model: PreTrainedModel) -> PreTrainedModel:
    """Return a copy of the model on the CPU, without making a second one on its device."""
    copies = {id(buffer): buffer.to("cpu", copy=True) for buffer in model.buffers()}
    for weight in model.parameters():
        copies[id(weight)] = torch.nn.Parameter(weight.detach().to("cpu", copy=True), weight.requires_grad)
    return copy.deepcopy(model, copies)


def copy_processor(model: PreTrainedModel, folder: Path) -> None:
    """Copy into `folder` the files by which `AutoProcessor` opens a multimodal model, from its source.

    It does nothing for a model of text alone.
    """
    if model.config.get_text_config() is model.config or not model.name_or_path:
        return
    commit = getattr(model.config, "_commit_hash", None)
    for name in PROCESSOR_FILES:
        if path := cached_file(
            model.name_or_path, name, revision=commit, _raise_exceptions_for_missing_entries=False
        ):
            shutil.copyfile(path, folder / name)
