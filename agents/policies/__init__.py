"""The ways in which a language model comes to a move, and which of them plays a loaded model.

    constrained.py   chooses among the calls of its turn, token by token
    likelihood.py    scores whole calls by their likelihood
    writing.py       writes a reply freely, from which the call is read

Start at `base.py`, which has what they share. `encoder.py` holds the baselines that use a sentence encoder.
"""

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from agents.families.config import AgentConfig
from agents.families.loading import LoadedModel, format_of
from agents.options import LOCAL_REPLY_TOKENS, AgentOptions, loading_options
from agents.policies.action_trie import check_linear_head
from agents.policies.base import Policy
from agents.policies.constrained import ConstrainedPolicy
from agents.policies.likelihood import LikelihoodPolicy
from agents.policies.writing import WritingPolicy
from agents.rendering.base import Format
from agents.rendering.encoding import ChatTemplate, TextEncoder, stop_tokens
from agents.rendering.prompts import ChatPrompt, CompactPrompt, ScoredChatPrompt
from agents.rendering.text import ChatFormat, CompactFormat
from tree_tasks import InputError, Interface
from tree_tasks.errors import warn
from tree_tasks.interfaces.loading import load_interface
from tree_tasks.text.prompts import fallback_note

TrainablePolicy = ConstrainedPolicy | WritingPolicy
"""The policies that record what they sample, and can score it again."""
_BY_MODE: dict[str, type[Policy]] = {
    "constrained": ConstrainedPolicy,
    "likelihood": LikelihoodPolicy,
    "generate": WritingPolicy,
}


def trained_policy(
    model: PreTrainedModel, format: Format, interface: Interface, temperature: float, max_new_tokens: int
) -> TrainablePolicy:
    """Return a `WritingPolicy` for the chat format, and a `ConstrainedPolicy` for any other.

    It is the policy by which a model is trained, and plays afterwards.
    """
    policy_class = WritingPolicy if isinstance(format, ChatFormat) else ConstrainedPolicy
    return policy_class(model, format, interface, temperature, max_new_tokens)


def local_agent(name: str, loaded: LoadedModel, options: AgentOptions) -> tuple[Policy, set[str]]:
    """Return the policy that plays a loaded model, and the names of the options that have an effect on it.

    An agent that was trained here acts as in training, and any other model is told the rules. A model that
    cached decoding would get wrong is refused.
    """
    if config := loaded.config:
        policy = _policy_as_trained(loaded, config, options)
        used = policy.describe().keys() & {"temperature", "max_new_tokens"}
    else:
        policy = _prompted_policy(name, loaded, options)
        used = set(policy.describe())
    policy.name = name
    policy.backbone.check()
    return policy, used | loading_options(loaded.identity)


def _policy_as_trained(loaded: LoadedModel, config: AgentConfig, options: AgentOptions) -> Policy:
    """Return the policy of an agent that was trained here, which acts as it did in training.

    The options' mode and examples are ignored. Its notes say so, and whether the interface is new to it.
    """
    model, tokenizer, identity = loaded
    interface = config.interface_to_play(options.interface)
    notes = []
    if options.examples or options.mode != "auto":
        notes.append("A trained agent acts as it was trained to: mode and examples do not apply.")
    if config.imitation:
        notes.append("An imitation baseline: it was trained on games of DFS.")
    if not config.was_trained_in(interface):
        notes.append(f"It was trained in the interface {' and '.join(config.interface_names)}.")
    limit = options.max_new_tokens or model.generation_config.max_new_tokens or LOCAL_REPLY_TOKENS
    policy = trained_policy(model, format_of(model, tokenizer, config), interface, options.temperature, limit)
    policy.details = {**identity, "notes": notes, **config.departures()}
    return policy


def _prompted_policy(name: str, loaded: LoadedModel, options: AgentOptions) -> Policy:
    """Choose the mode and prompt format of a model that was not trained here, and return its policy.

    `auto` means `generate` for a chat model, else `likelihood`. The rules come in a chat for a chat model, or
    to generate with a chat template; otherwise, and always if `constrained`, in the compact format.
    """
    model, tokenizer, identity = loaded
    interface = load_interface(options.interface)
    is_chat_model = options.mode != "constrained" and ends_its_turns(loaded)
    mode = options.mode
    if mode == "auto":
        mode = "generate" if is_chat_model else "likelihood"
    notes: list[str] = []

    format: Format
    if mode == "constrained":
        check_linear_head(model)
        format = CompactFormat(tokenizer, options.briefing())
    elif is_chat_model or (tokenizer.chat_template and mode == "generate"):
        format, notes = _chat_prompt(name, tokenizer, interface, options, scored=mode == "likelihood")
    else:
        format = CompactPrompt(TextEncoder(tokenizer), options.briefing())
        if tokenizer.chat_template:
            notes.append(
                "It does not stop where its chat template ends a turn, so it plays as a base model. "
                "Mode generate uses the template."
            )

    settings = options.prompt_settings()
    settings.pop("request_fields", None)
    if format.name == "compact":
        settings.pop("chat_template_kwargs", None)
    details = {**identity, **settings, "notes": notes}
    policy = _BY_MODE[mode](model, format, interface, options.temperature, options.max_new_tokens, details)
    if isinstance(policy, WritingPolicy) and tokenizer.chat_template and not is_chat_model:
        template = ChatTemplate(tokenizer, plain=True, arguments=options.chat_template_kwargs)
        policy.ends.add(template.turn_ends()[0])
    return policy


def _chat_prompt(
    name: str,
    tokenizer: PreTrainedTokenizerBase,
    interface: Interface,
    options: AgentOptions,
    *,
    scored: bool,
) -> tuple[Format, list[str]]:
    """Return the format of a chat model, and a note if its template made it fall back to plain turns.

    Calls that are to be `scored` always come in plain turns. It raises `InputError` if even those fail, and
    warns of `chat_template_kwargs` that the template does not use.
    """
    notes = []
    for plain in [True] if scored else [False, True]:
        template = ChatTemplate(tokenizer, plain=plain, arguments=options.chat_template_kwargs)
        problem = template.problem(interface)
        if not problem:
            break
        notes.append(fallback_note(problem))
    else:
        raise InputError(f"the chat template of {name} {problem}, even in plain turns.")
    for key in options.chat_template_kwargs or ():
        if key not in str(tokenizer.chat_template):
            warn(f"the chat template of {name} does not use {key}.")
    prompt_class = ScoredChatPrompt if scored else ChatPrompt
    return prompt_class(template, options.briefing()), notes


def ends_its_turns(loaded: LoadedModel) -> bool:
    """Return whether the model has a chat template and stops where its turns end. Some base models do not.

    A template in which no end of a turn can be found counts as a chat model's.
    """
    if not loaded.tokenizer.chat_template:
        return False
    template = ChatTemplate(loaded.tokenizer, plain=True)
    ends = [] if template.problem() else template.turn_ends()
    return not ends or not stop_tokens(loaded.model, loaded.tokenizer).isdisjoint(ends)
