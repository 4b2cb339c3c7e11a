"""From a name to an agent. torch and openai are imported only for the agents that need them."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from agents.families.config import AgentConfig
from agents.options import BUILT_IN, ENDPOINT, PROMPT, RANKERS, AgentOptions
from agents.rollouts import Agent, SearcherAgent
from tree_tasks.game.searchers import SEARCHERS
from tree_tasks.interfaces.loading import load_interface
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
    """Load the agent of that name, and return it with the names of the options that have an effect on it.

    It is a reference searcher, an encoder baseline, an endpoint's model if `base_url` is set and the name is
    not built in, or else a local model. `k` is only used to build `constructed`.
    """
    agent: Agent
    used: set[str] = set()
    ranker, _, encoder = name.partition(":")
    if name in SEARCHERS:
        agent = SearcherAgent(name, SEARCHERS[name])
        agent.interface = load_interface(options.interface)
    elif ranker in RANKERS:
        from agents.policies.encoder import DEFAULT_ENCODER, EncoderRanker, EncoderSearcher, SentenceEncoder

        model = SentenceEncoder(encoder or DEFAULT_ENCODER, trust_remote_code=options.trust_remote_code)
        if ranker == "encoder-rank":
            agent = EncoderRanker(name, model)
        else:
            agent = EncoderSearcher(name, model, backtracks=ranker == "encoder-dfs")
        used = {"trust_remote_code"}
        agent.interface = load_interface(options.interface)
    elif options.base_url and name not in BUILT_IN:
        from agents.endpoints import EndpointAgent

        used = {*ENDPOINT, *PROMPT, "mode", "temperature", "max_new_tokens", "interface"}
        agent = EndpointAgent(name, _with_saved_defaults(Path(name), options))
        agent.keeps_interface = bool(options.interface)
        return agent, used
    else:
        from agents.families.loading import load_model
        from agents.policies import local_agent

        agent, used = local_agent(name, load_model(name, options, k=k), options)
    agent.batch_size = options.batch_size or agent.batch_size
    agent.keeps_interface |= bool(options.interface)
    return agent, used | {"batch_size", "interface"}


def _with_saved_defaults(folder: Path, options: AgentOptions) -> AgentOptions:
    """Return the options with an unset interface and limit on replies taken from the agent in the folder.

    A server's model may be named by such a folder. If it holds no agent, the options are returned as they
    are.
    """
    agent = AgentConfig.saved_in(folder) if (folder / "config.json").is_file() else None
    if not agent:
        return options
    limit = options.max_new_tokens
    if agent.family.writes_calls and not limit:
        limit = read_json(folder / "generation_config.json").get("max_new_tokens")
    return replace(options, interface=agent.interface_to_play(options.interface), max_new_tokens=limit)
