"""From a name to an agent. torch and openai are imported only for the agents that need them."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from agents.families.config import AgentConfig
from agents.options import BUILT_IN, ENDPOINT, PROMPT, AgentOptions
from agents.rollouts import Agent, SearcherAgent
from tree_tasks.game.searchers import SEARCHERS
from tree_tasks.interfaces import load_interface
from tree_tasks.storage.files import read_json


def load_agent(name: str | os.PathLike[str], *, k: int = 3, **options: Any) -> Agent:
    """Load a folder, a Hub id, a built-in name or, with `base_url`, a model behind an endpoint.

    `options` are the fields of `AgentOptions`. `k` is only used to build `constructed`.
    """
    settings = AgentOptions(**options)
    agent, used = open_agent(os.fspath(name), k, settings)
    settings.warn_unused(used, agent.name)
    return agent


def open_agent(name: str, k: int, options: AgentOptions) -> tuple[Agent, set[str]]:
    """The agent, and the options that have an effect on it."""
    agent: Agent
    used: set[str]
    if name in SEARCHERS:
        agent, used = SearcherAgent(name, SEARCHERS[name]), set()
        agent.interface = load_interface(options.interface)
    elif options.base_url and name not in BUILT_IN:
        from agents.endpoints.agent import EndpointAgent

        if (config := Path(name, "config.json")).is_file() and (
            own := AgentConfig.read(read_json(config).get("tree_tasks"))
        ):
            options = replace(options, interface=own.interface_to_play(options.interface))
        return EndpointAgent(name, options), {
            *ENDPOINT,
            *PROMPT,
            "mode",
            "temperature",
            "max_new_tokens",
            "interface",
        }
    else:
        from agents.families.loading import load_model
        from agents.policies.choosing import local_agent

        agent, used = local_agent(name, load_model(name, options, k=k), options)
    agent.batch_size = options.batch_size or agent.batch_size
    return agent, used | {"batch_size", "interface"}
