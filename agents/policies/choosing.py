"""Which policy plays a loaded model."""

from collections.abc import Mapping

from transformers import PreTrainedModel

from agents.families.loading import Loaded
from agents.options import AgentOptions, loading_options
from agents.policies.calling import CallingPolicy
from agents.policies.constrained import ConstrainedPolicy
from agents.policies.generating import GeneratingPolicy
from agents.policies.likelihood import LikelihoodPolicy
from agents.policies.prompted import PromptedConstrainedPolicy, is_chat_model
from agents.policies.trained import TrainedPolicy
from agents.rendering.base import TrainedFormat
from agents.rendering.tool_calls import ChatFormat
from agents.rollouts import Agent

_BY_MODE = {each.mode: each for each in (GeneratingPolicy, LikelihoodPolicy, PromptedConstrainedPolicy)}


def trained_policy(
    model: PreTrainedModel,
    format: TrainedFormat,
    temperature: float,
    max_new_tokens: int,
    identity: Mapping[str, object] | None = None,
) -> TrainedPolicy:
    if isinstance(format, ChatFormat):
        return CallingPolicy(
            model, format, temperature=temperature, identity=identity, max_new_tokens=max_new_tokens
        )
    return ConstrainedPolicy(model, format, temperature=temperature, identity=identity)


def local_agent(name: str, loaded: Loaded, options: AgentOptions) -> tuple[Agent, set[str]]:
    """The agent, and the options that have an effect on it."""
    used, config, format = (
        loading_options(loaded.identity),
        loaded.config,
        loaded.trained_format(options.interface),
    )
    if not (config and format):
        default = "generate" if options.mode == "auto" and is_chat_model(loaded) else "likelihood"
        agent = _BY_MODE[default if options.mode == "auto" else options.mode](name, loaded, options)
        return agent, used | set(agent.describe())
    notes = []
    if options.examples or options.mode != "auto":
        notes.append("A trained agent acts as it was trained to: mode and examples do not apply.")
    if config.imitation:
        notes.append("An imitation baseline: it was trained on games of DFS.")
    if format.interface.name != config.interface:
        notes.append(f"It was trained in the interface {config.interface}.")
    longest = options.max_new_tokens
    if longest == AgentOptions.max_new_tokens:
        longest = loaded.model.generation_config.max_new_tokens or longest
    identity = {**loaded.identity, "notes": notes, **config.departures()}
    policy = trained_policy(loaded.model, format, options.temperature, longest, identity)
    policy.name = name
    policy.backbone.check()
    return policy, used | {"temperature"} | (policy.describe().keys() & {"max_new_tokens"})
