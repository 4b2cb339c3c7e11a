"""Which policy plays a loaded model."""

from collections.abc import Mapping

from transformers import PreTrainedModel

from agents.families.formats import format_of
from agents.families.loading import Loaded
from agents.options import LOCAL_REPLY_TOKENS, AgentOptions, loading_options
from agents.policies.calling import CallingPolicy
from agents.policies.constrained import ConstrainedPolicy
from agents.policies.generating import GeneratingPolicy
from agents.policies.likelihood import LikelihoodPolicy
from agents.policies.prompted import PromptedConstrainedPolicy, is_chat_model
from agents.policies.trained import TrainedPolicy
from agents.rendering.base import TrainedFormat
from agents.rendering.tool_calls import ChatFormat
from agents.rollouts import Agent
from tree_tasks.interfaces.base import Interface

_BY_MODE = {each.mode: each for each in (GeneratingPolicy, LikelihoodPolicy, PromptedConstrainedPolicy)}


def trained_policy(
    model: PreTrainedModel,
    format: TrainedFormat,
    interface: Interface,
    temperature: float,
    max_new_tokens: int,
    identity: Mapping[str, object] | None = None,
) -> TrainedPolicy:
    if isinstance(format, ChatFormat):
        return CallingPolicy(
            model,
            format,
            interface=interface,
            temperature=temperature,
            identity=identity,
            max_new_tokens=max_new_tokens,
        )
    return ConstrainedPolicy(model, format, interface=interface, temperature=temperature, identity=identity)


def local_agent(name: str, loaded: Loaded, options: AgentOptions) -> tuple[Agent, set[str]]:
    """The agent, and the options that have an effect on it."""
    used = loading_options(loaded.identity)
    config = loaded.config
    if not config:
        default = "generate" if options.mode == "auto" and is_chat_model(loaded) else "likelihood"
        agent = _BY_MODE[default if options.mode == "auto" else options.mode](name, loaded, options)
        return agent, used | set(agent.describe())
    interface = config.interface_to_play(options.interface)
    notes = []
    if options.examples or options.mode != "auto":
        notes.append("A trained agent acts as it was trained to: mode and examples do not apply.")
    if config.imitation:
        notes.append("An imitation baseline: it was trained on games of DFS.")
    if not config.was_trained_in(interface):
        notes.append(f"It was trained in the interface {' and '.join(config.interface_names)}.")
    longest = options.max_new_tokens or loaded.model.generation_config.max_new_tokens or LOCAL_REPLY_TOKENS
    identity = {**loaded.identity, "notes": notes, **config.departures()}
    format = format_of(loaded.model, loaded.tokenizer, config)
    policy = trained_policy(loaded.model, format, interface, options.temperature, longest, identity)
    policy.name = name
    policy.backbone.check()
    return policy, used | {"temperature"} | (policy.describe().keys() & {"max_new_tokens"})
