"""A model, opened for experiments on its heads. The analysis is built on this, and so can yours be."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields

import torch
from torch import Tensor

from agents.circuits.anatomy import Anatomy, Head
from agents.circuits.engine import intervening
from agents.circuits.limits import MAX_GAMES, check_sizes
from agents.circuits.measures import Sample
from agents.circuits.names import simplest_trie, spelled_alike
from agents.circuits.probe_set import Outputs, ProbeSet
from agents.circuits.probes import SITUATIONS, Probe, decisions, draw_probes, natural_weights
from agents.circuits.roles import FAILURE, ROLES, Pairs, move_pairs, status_pairs
from agents.circuits.transcripts import episode_of
from agents.decoding.caching import decoder_class
from agents.families.config import warn_of_other_environment
from agents.families.formats import format_of
from agents.families.loading import Loaded, load_model
from agents.options import AgentOptions, loading_options
from agents.policies.constrained import ConstrainedPolicy
from agents.rendering.compact import CompactFormat
from agents.rollouts import Agent, SearcherAgent, rollout, turns
from tree_tasks.errors import InputError, require_at_least, require_at_most, require_one_of
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import OPEN
from tree_tasks.game.searchers import SEARCHERS, randomized_dfs
from tree_tasks.game.streams import Stream
from tree_tasks.game.tasks import NAME_POOL, Task, TaskFamily
from tree_tasks.game.variants import Environment, load_environment, variant_name
from tree_tasks.interfaces.base import View
from tree_tasks.interfaces.loading import InterfaceInput, load_interface
from tree_tasks.interfaces.updown import UPDOWN
from tree_tasks.interfaces.varied import VARIED
from tree_tasks.text.prompts import Briefing

BLOCK = 1_000_000
PURPOSES = ("plays", "selection", "confirmation", "ablation", "timeline", "example")
"""Each has its own block of validation tasks, so no two of them share a game."""
MOST_GAMES = 8
"""For each probe that is asked for."""
FACT_FREE_PROBES = 24


class Lab:
    """A model, opened for your own experiments on its heads.

    Heads are (layer, head) pairs. `options` are those of `load_agent` that load a model.
    Probes are cut from games of DFS, unless `transcripts` is set to another agent, such as `policy`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Loaded,
        *,
        depth: int | None = None,
        k: int | None = None,
        seed: int = 0,
        environment: Environment | str | None = None,
        interface: InterfaceInput = None,
        **options: object,
    ) -> None:
        check_sizes(depth)
        self.loaded = loaded = (
            model if isinstance(model, Loaded) else load_to_analyze(os.fspath(model), k, options)
        )
        self.model = loaded.model.requires_grad_(False)
        self.anatomy = Anatomy(loaded.model)
        self.seed = seed
        self.heads, agent = self.anatomy.heads, loaded.config
        self.interface = agent.interface_to_play(interface) if agent else load_interface(interface)
        if self.interface is VARIED:
            raise InputError("a lab needs one interface for all its games; give an interface, such as files.")
        if k is None:
            k = agent.k if agent else 3
        self.environment = load_environment(environment)
        trained_in = agent.environment if agent else None
        warn_of_other_environment(self.model.name_or_path, trained_in, variant_name(self.environment))
        try:
            pool = (agent and agent.name_pool) or NAME_POOL
            self.family = TaskFamily(depth or loaded.family.analysis.depth, k, name_pool=pool)
        except InputError as error:
            raise InputError(str(error).replace(" or raise name_pool", "")) from None
        self.format = (
            format_of(self.model, loaded.tokenizer, agent)
            if agent
            else CompactFormat(loaded.tokenizer, Briefing())
        )
        self.format.check(self.family.task(seed, 0))
        self.policy = ConstrainedPolicy(self.model, self.format, interface=self.interface)
        self.trie = simplest_trie(self.format, self.interface, k)
        """The calls of every decision in the lab's games branch as these do."""
        renamed = View(k, OPEN, "there", ("top",), tuple(f"other{child}" for child in range(k)))
        self._calls_hold_names = self.interface.calls(View.sample(k)) != self.interface.calls(renamed)
        self.transcripts: Agent = SearcherAgent("dfs", randomized_dfs)
        self._played: dict[tuple[Agent, str], list[list[Probe]]] = {}
        self._fact_free: dict[tuple[Agent, str], Outputs] = {}

    def with_seed(self, seed: int) -> "Lab":
        """The same model, with other games and probes."""
        other = copy.copy(self)
        other.seed = seed
        other._played = {}
        other._fact_free = {}
        return other

    def games(self, count: int, purpose: str = "plays", first: int = 0) -> list[Episode]:
        require_one_of(PURPOSES, purpose=purpose)
        require_at_most(MAX_GAMES, count=count)
        first += BLOCK * (1 + PURPOSES.index(purpose))
        return [
            self.environment(self._task(index), Stream("analysis", self.seed, index)).default_to(
                self.interface
            )
            for index in range(first, first + count)
        ]

    def _task(self, index: int) -> Task:
        task = self.family.task(self.seed, index, "validation")
        return (
            spelled_alike(task, self.format, self.interface, self.trie.paths)
            if self._calls_hold_names
            else task
        )

    def probes(
        self, count: int, situations: Sequence[str] = SITUATIONS, purpose: str = "selection"
    ) -> list[Probe]:
        """Up to `count` transcripts of each situation, cut off at the decision."""
        require_at_least(1, count=count)
        require_at_most(MAX_GAMES, count=count)
        situations = [situations] if isinstance(situations, str) else situations
        for situation in situations:
            require_one_of(SITUATIONS, situation=situation)
        played = self._played.setdefault((self.transcripts, purpose), [])
        for size in range(count, MOST_GAMES * count + 1, -(-count // 2)):
            more = rollout(self.transcripts, self.games(size - len(played), purpose, len(played)))
            played += [decisions(self.format, game) for game in more]
            met = [{probe.situation for probe in game} for game in played[:size]]
            if all(sum(each in found for found in met) >= count for each in situations):
                break
        return draw_probes(played[:size], situations, count, Stream(purpose, self.seed, *situations))

    def probe(self, transcript: str | Episode) -> Probe:
        """The last decision of your episode, or of a transcript such as `open n17 down(2) dead_end n42`."""
        if isinstance(transcript, str):
            wording = UPDOWN if self._calls_hold_names else self.interface
            calls = [str(call) for call in wording.calls(View(self.family.k))]
            transcript = episode_of(transcript, calls, self.environment)
        if not isinstance(transcript, Episode):
            raise InputError(f"a probe is made from a transcript or an Episode, not {transcript!r:.60}.")
        self.format.check(transcript.default_to(self.interface).task)
        if any(step.error for step in transcript.steps[: -1 if transcript.outcome else None]):
            raise InputError("the episode went on after an illegal move; only strict games can be probed.")
        if not (made := decisions(self.format, transcript)):
            raise InputError("the episode ended before its first decision.")
        return made[-1]

    def run(self, probes: Sequence[Probe | str | Episode]) -> ProbeSet:
        """Cache the heads' outputs and attention at each probe's decision."""
        if isinstance(probes, Probe | str | Episode):
            probes = [probes]
        if not probes:
            raise InputError("give at least one probe, transcript or episode.")
        made = [each if isinstance(each, Probe) else self.probe(each) for each in probes]
        return ProbeSet(self.policy, self.anatomy, made)

    def without_fact(self, role: str) -> Outputs:
        """A source for `play` that removes one fact: the heads' outputs at decisions where it is absent."""
        require_one_of(tuple(ROLES), role=role)
        if (key := (self.transcripts, role)) not in self._fact_free:
            self._fact_free[key] = self.run(self.probes(FACT_FREE_PROBES, ROLES[role].absent)).outputs
        return self._fact_free[key]

    def pairs(self, role: str, count: int, purpose: str = "selection") -> Pairs:
        """Probes of `history` or `failure`, and counterfactuals that differ from them in that one fact."""
        require_one_of(tuple(ROLES), role=role)
        probes = self.probes(count, ROLES[role].situations, purpose)
        if role == FAILURE:  # Half of each situation, and never two from one game.
            half = len(probes) // 2
            used = {probe.episode for probe in probes[: half // 2]}
            others = [probe for probe in probes[half:] if probe.episode not in used]
            return status_pairs(self.policy, self.anatomy, (probes[: half // 2] + others)[:half])
        return move_pairs(self.run(probes), Stream(purpose, self.seed))

    def sample(self, count: int, purpose: str = "selection") -> Sample:
        probes = self.probes(count, SITUATIONS, purpose)
        return Sample(self.run(probes), natural_weights(self._played[self.transcripts, purpose], probes))

    def play(
        self, count: int, heads: Iterable[Head] = (), source: Outputs | None = None, purpose: str = "plays"
    ) -> list[Episode]:
        """Games in which, at each decision, these heads take their outputs from a random probe of `source`.

        By default that holds decisions of all kinds, so the heads are ablated.
        """
        require_at_least(1, count=count)
        games = self.games(count, purpose)
        gates = self.anatomy.mask(heads)
        if not gates.any():
            return list(rollout(self.policy, games))
        source = self.sample(16).donors(256, self.seed) if source is None else source
        generator = torch.Generator().manual_seed(self.seed)
        donors = torch.randint(source.shape[1], (count, games[0].step_limit), generator=generator)
        size = self.policy.batch_size
        for start in range(0, count, size):
            self._play_patched(games[start : start + size], gates, source, donors[start : start + size])
        return games

    def _play_patched(self, games: list[Episode], gates: Tensor, source: Outputs, donors: Tensor) -> None:
        run = self.policy.playing(games, decoder_class(self.model)(self.model), None)  # It passes every hook.

        def outputs(layer: int) -> Tensor:
            rows = list(run.branches)
            read = run.decoder.read[0].cpu()
            chosen = donors[rows, [len(games[row].steps) for row in rows]]
            return source[layer, chosen[read], torch.tensor(list(run.branches.values()))[read]]

        with intervening(self.anatomy, gates, lambda: run.decoder.read, outputs):
            for _ in turns(run, games):
                pass


def load_to_analyze(name: str, k: int | None, options: Mapping[str, object]) -> Loaded:
    if name in SEARCHERS:
        raise InputError(f"{name} has no attention heads; try constructed, which is DFS as a transformer.")
    for option in options.keys() - {spec.name for spec in fields(AgentOptions)}:
        raise InputError(f"Lab has no option {option}; it takes depth, k, seed and those that load a model.")
    settings = AgentOptions(**options)  # type: ignore[arg-type]
    loaded = load_model(name, settings, k=3 if k is None else k)
    settings.warn_unused(loading_options(loaded.identity), name)
    return loaded
