"""The models of one command. All are checked before any plays, but only one is held in memory at a time."""

import json
import os
from collections.abc import Mapping, Sequence

from agents.evaluation.plan import Plan
from agents.families.config import warn_of_other_environment
from agents.loading import open_agent
from agents.options import AgentOptions
from agents.rollouts import Agent, Description
from tree_tasks.errors import InputError
from tree_tasks.game.episode import Episode
from tree_tasks.game.tasks import RAGGED, Task, TaskFamily
from tree_tasks.game.variants import variant_name
from tree_tasks.interfaces.base import Interface
from tree_tasks.interfaces.checking import require_counts
from tree_tasks.interfaces.loading import load_interface

Model = str | os.PathLike[str] | Agent


def by_name(models: Model | Sequence[Model], names: Sequence[str] | None) -> dict[str, Model]:
    sources = [models] if isinstance(models, str | os.PathLike | Agent) else list(models)
    names = [names] if isinstance(names, str) else names
    names = names or [source.name if isinstance(source, Agent) else os.fspath(source) for source in sources]
    if len(names) != len(sources):
        raise InputError(f"there are {len(names)} names for {len(sources)} models; give one for each.")
    if not names or len(set(names)) < len(names):
        raise InputError("give at least one model, and each only once.")
    return dict(zip(names, sources, strict=True))


class Roster:
    def __init__(self, sources: Mapping[str, Model], options: AgentOptions, plan: Plan, first: Task) -> None:
        """Each first prompt is made from the task `first`."""
        self._sources, self._options, self._plan, self._first = sources, options, plan, first
        self._used: set[str] = set()
        self._loaded: dict[str, Agent] = {}
        self._endpoints: dict[str, Agent] = {}
        self._local_tokens = 0
        self.interfaces: dict[str, Interface] = {}
        self.descriptions: dict[str, Description] = {}
        for name in reversed(list(sources)):  # The first is then still loaded when it plays.
            self._check(name)
        options.warn_unused(self._used, " or ".join(sources))

    def agent(self, name: str) -> Agent:
        source = self._sources[name]
        if isinstance(source, Agent):
            return source
        if name not in self._endpoints | self._loaded:
            self._loaded.clear()
            k = next(iter(self._plan.fingerprints.counts)).k or self._first.k
            self._loaded[name], used = open_agent(os.fspath(source), k, self._options)
            self._used |= used
        return (self._endpoints | self._loaded)[name]

    def is_endpoint(self, name: str) -> bool:
        return name in self._endpoints

    def describe(self, name: str, agent: Agent) -> Description:
        """As it will be read back."""
        interface = self.interfaces[name]
        described = {**agent.describe(), "interface": interface.name}
        first = self._plan.environment(self._first, lenient=self._plan.lenient).default_to(interface)
        if prompt := agent.first_prompt(first):
            described["first_prompt"] = prompt
        if name != agent.name:
            described["model"] = agent.name
        return dict(json.loads(json.dumps(described)))

    def count(self, name: str, episode: Episode) -> None:
        if not self.is_endpoint(name):
            self._local_tokens += episode.prompt_tokens + episode.reply_tokens

    def spent(self) -> int:
        """For an endpoint this is all that it has billed, with checks and unfinished episodes."""
        return self._local_tokens + sum(agent.billed_tokens or 0 for agent in self._endpoints.values())

    def require_token_counts(self) -> None:
        for name, agent in self._endpoints.items():
            if agent.billed_tokens is None:
                raise InputError(
                    f"the endpoint of {name} does not say how many tokens it used, so token_budget cannot "
                    "hold; leave it out, and limit episodes instead."
                )

    def _check(self, name: str) -> None:
        agent = self.agent(name)
        self.interfaces[name] = (
            agent.interface
            if self._options.interface
            else agent.interface_for(queries=self._plan.has_queries)
        )
        if agent is self._sources[name] and self._options.interface:
            self.interfaces[name] = load_interface(self._options.interface)
            self._used.add("interface")
        if any(cell.shape == RAGGED for cell in self._plan.fingerprints.counts) and not self._plan.interfaces:
            require_counts(self.interfaces[name])
        try:
            for interface in self._plan.interfaces:
                agent.check_interface(interface)
            if self._plan.horizon:  # Such an episode sees little of its tree, so the size is no obstacle.
                agent.check(TaskFamily(1).task(0, 0))
            elif type(agent).check is not Agent.check:
                for _ in self._plan.slots(agent.check):
                    pass
        except InputError as error:
            raise InputError(f"{agent.name}: {error}") from None
        self.descriptions[name] = described = self.describe(name, agent)
        if described.get("source") == "endpoint":
            self._endpoints[name] = agent
        warn_of_other_environment(name, described.get("trained_in"), variant_name(self._plan.environment))
