"""From a name to an agent. torch and openai are imported only for the agents that need them."""

import os
from typing import Any

from agents.options import AgentOptions
from agents.rollouts import Agent, SearcherAgent
from tree_tasks.searchers import SEARCHERS

BUILT_IN = (*SEARCHERS, "bundled", "constructed")
MODEL_HELP = f"a folder, a Hub id, or one of {', '.join(BUILT_IN)}"


def load_agent(name: str | os.PathLike[str], *, k: int = 3, **options: Any) -> Agent:
    """Load a folder, a Hub id, a built-in name or, with `base_url`, a model behind an endpoint.

    `options` are the fields of `AgentOptions`. `k` is only used to build `constructed`.
    """
    name, settings = os.fspath(name), AgentOptions(**options)
    agent: Agent
    if name in SEARCHERS:
        agent = SearcherAgent(name, SEARCHERS[name])
    elif settings.base_url and name not in BUILT_IN:
        from agents.endpoint import EndpointAgent

        return EndpointAgent(name, settings)
    else:
        agent = _local_agent(name, k, settings)
    agent.batch_size = settings.batch_size or agent.batch_size
    return agent


def _local_agent(name: str, k: int, options: AgentOptions) -> Agent:
    from agents.language_model import LanguageModelAgent
    from agents.models import load_model
    from agents.policy import Policy

    loaded = load_model(name, options, k=k)
    compact = loaded.trained_format()
    if compact is None:
        return LanguageModelAgent(name, loaded, options)
    notes = []
    if options.examples or options.mode != "auto":
        notes = ["A trained agent acts as it was trained to: mode and examples do not apply."]
    identity = loaded.identity | {"notes": notes}
    return Policy(loaded.model, compact, temperature=options.temperature, name=name, identity=identity)
