"""A model, opened for experiments on its heads: its games, their probes, and games with patched heads."""

import copy
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields, replace
from itertools import islice
from typing import Any, Self

import torch
from torch import Tensor

from agents.circuits.command import MAX_GAMES, LabOptions
from agents.circuits.heads import Anatomy, Gates, intervening
from agents.circuits.parsing import parse_transcript
from agents.circuits.patching import MixedSample, Outputs, PatchedPairs, ProbeSet
from agents.circuits.probes import (
    EXHAUSTED,
    MIN_PROBES,
    SITUATIONS,
    TOO_FEW,
    Probe,
    decisions,
    random_listings,
    with_new_children,
)
from agents.circuits.roles import ROLES
from agents.circuits.schema import FAILURE, Head
from agents.decoding.decoder import decoder_class
from agents.families.config import AgentConfig, warn_of_other_environment
from agents.families.loading import LoadedModel, load_model
from agents.options import AgentOptions, loading_options
from agents.policies import local_agent
from agents.policies.action_trie import ActionTrie
from agents.policies.base import Player
from agents.policies.constrained import ConstrainedPolicy
from agents.rendering.encoding import stop_tokens
from agents.rendering.prompts import ChatPrompt, CompactPrompt
from agents.rendering.text import CompactFormat
from agents.rendering.words import WordFormat
from agents.rollouts import Agent, SearcherAgent, rollout, turns
from tree_tasks import Episode, InputError, Observation, Stream, Task, TaskFamily, View, randomized_dfs
from tree_tasks.errors import require_at_least, require_at_most, require_one_of
from tree_tasks.game.episode import load_environment, variant_name
from tree_tasks.game.memory import LAST, OWN, Memory, memory_use
from tree_tasks.game.moves import OPEN
from tree_tasks.game.searchers import SEARCHERS
from tree_tasks.game.tasks import NAME_POOL
from tree_tasks.interfaces import UPDOWN, VARIED
from tree_tasks.sources.records import require_listed
from tree_tasks.text.prompts import Briefing

BLOCK = 1_000_000
"""Each purpose has so many validation tasks of its own, so that no two purposes share a game."""
MOST_GAMES = 8
"""For each probe that is asked for."""
FACT_FREE_PROBES = 24
DFS = SearcherAgent("dfs", randomized_dfs)


class BaseLab(ABC):
    """A model and the games that it is tested on. Each subclass gives pairs with its own intervention."""

    purposes: tuple[str, ...]
    """What games can be drawn for."""
    policy: Agent

    def __init__(self, model: str | os.PathLike[str] | LoadedModel, **keywords: Any) -> None:
        """Load the model if need be, freeze its weights, and choose the games' variant, interface and trees.

        The interface and k default to the agent's own, and the depth to what is usual for its kind of model.
        The memory is the one that it was trained under. It warns if that was in another variant of the game.
        """
        self.options = options = LabOptions.take(keywords)
        self.loaded = model if isinstance(model, LoadedModel) else load_to_analyze(model, options.k, keywords)
        self.model = self.loaded.model.requires_grad_(False)
        self.anatomy = Anatomy(self.model)
        self.heads, self.seed = self.anatomy.heads, options.seed
        self.environment = load_environment(options.environment)
        played = AgentOptions(interface=options.interface, chat_template_kwargs=options.chat_template_kwargs)
        self.evaluated, used = local_agent(self.model.name_or_path, self.loaded, played)
        """The policy by which `evaluate` plays the model."""
        played.warn_unused({"interface", *used}, self.evaluated.name)
        self.interface, self.format = self.evaluated.interface, self.evaluated.format
        if isinstance(self.format, ChatPrompt):
            self.format = self.format.by_turns(stop_tokens(self.model, self.loaded.tokenizer))
        elif isinstance(self.format, CompactPrompt):
            self.format = CompactFormat(self.loaded.tokenizer, Briefing())
        agent = self.loaded.config or AgentConfig(k=3)
        self.memory = Memory.of(agent.memory)
        if self.memory.kind == LAST:
            raise InputError(f"the agent's memory {self.memory} may hide the very moves that probes change.")
        if self.memory.kind == OWN and type(self.format) is not WordFormat:
            raise InputError("an agent that forgets is analysed only if it reads one token a word.")
        warn_of_other_environment(self.model.name_or_path, agent.environment, variant_name(self.environment))
        depth = options.depth or self.loaded.family.analysis.depth
        k = agent.k if options.k is None else options.k
        try:
            self.family = TaskFamily(depth, k, name_pool=agent.name_pool or NAME_POOL)
            require_listed(self.family)
        except InputError as error:  # The analysis has no such setting.
            raise InputError(str(error).replace(" or raise name_pool", "")) from None

    def replacing(self, **attributes: object) -> Self:
        """Return a shallow copy of the lab with other values for some attributes."""
        other = copy.copy(self)
        vars(other).update(attributes)
        return other

    def games(self, count: int, purpose: str = "plays", first: int = 0) -> list[Episode]:
        """Return `count` of that purpose's games, not yet played, from the index `first` on.

        They are validation tasks that the seed fixes, and no two purposes share one.
        """
        require_one_of(self.purposes, purpose=purpose)
        require_at_most(MAX_GAMES, count=count)
        first += BLOCK * (1 + self.purposes.index(purpose))
        games = []
        for index in range(first, first + count):
            task = self._renamed(self.family.task(self.seed, index, "validation"))
            games.append(self.new_game(task, Stream("analysis", self.seed, index)))
        return games

    def new_game(self, task: Task, stream: Stream | None = None) -> Episode:
        """Return an episode of the task in the lab's variant, memory and interface."""
        return self.environment(task, stream, memory=self.memory).default_to(self.interface)

    @abstractmethod
    def _renamed(self, task: Task) -> Task:
        """Return the task with the node names that this lab's intervention needs."""


class Lab(BaseLab):
    """A model, opened for your own experiments on its heads.

    It takes `depth`, `k`, `seed`, `environment` and `interface`, and the keywords of `load_agent` that load a
    model. Heads are (layer, head) pairs. Probes are cut from games of DFS, unless `transcripts` is set to
    another agent, such as `policy`.
    """

    purposes = ("plays", "selection", "confirmation", "ablation", "timeline", "example")
    policy: ConstrainedPolicy

    def __init__(self, model: str | os.PathLike[str] | LoadedModel, **keywords: Any) -> None:
        """Load and freeze the model, build its policy, and choose one way for all calls to split into tokens.

        It refuses the interface `varied`, and trees that the model's format cannot spell.
        """
        super().__init__(model, **keywords)
        if self.interface is VARIED:
            raise InputError("a lab needs one interface for all its games; give an interface, such as files.")
        self.format.check(self.family.task(self.seed, 0))
        self.policy = ConstrainedPolicy(self.model, self.format, interface=self.interface)
        self.transcripts: Agent = DFS
        view = View.sample(self.family.k)
        listings = list(islice(random_listings(view), 64))
        tries = (ActionTrie(self.format.calls(self.interface, listing)) for listing in listings)
        self.trie = min(tries, key=lambda trie: len(trie.branches))
        """The calls of every decision in the lab's games branch as these do."""
        renamed = View(view.k, OPEN, "there", ("top",), listings[0].children)
        self._calls_hold_names = self.interface.calls(view) != self.interface.calls(renamed)
        self._played: dict[tuple[Agent, str], list[list[Probe]]] = {}

    def _renamed(self, task: Task) -> Task:
        """Return the task with names that make the calls at every node branch as `trie` does.

        Only then can a head's outputs pass from one decision to another: `n42` and `n45` part one token later
        than `n42` and `n7`. Names say nothing about the goal.
        """
        if not self._calls_hold_names:
            return task
        for node in range(len(task.names)):
            if children := task.children(node):
                view = View.at(task, node, Observation(OPEN, task.names[node]))
                if not self._is_spelled_alike(view):
                    names = list(task.names)
                    listing = with_new_children(view, self._is_spelled_alike, names)
                    names[children.start : children.stop] = listing.children
                    task = replace(task, names=tuple(names))
        return task

    def _is_spelled_alike(self, view: View) -> bool:
        """Return whether the view's calls branch as `trie` does, and its children's calls have one length.

        With one length, a counterfactual moves no later token to another position.
        """
        calls = self.format.calls(self.interface, view)
        return ActionTrie(calls).paths == self.trie.paths and len(set(map(len, calls[1:]))) == 1

    def played(self, count: int, purpose: str) -> list[list[Probe]]:
        """Return the decisions in the first `count` games of that purpose, as `transcripts` plays them.

        A game in which a needed turn was erased gives none, since its transcripts no longer show the truth.
        """
        played = self._played.setdefault((self.transcripts, purpose), [])
        for game in rollout(self.transcripts, self.games(count - len(played), purpose, len(played))):
            is_damaged = memory_use(game.memory, game.steps)["needed_erased"]
            played.append([] if is_damaged else decisions(self.format, game))
        return played[:count]

    def probes(
        self, count: int, situations: Sequence[str] = SITUATIONS, purpose: str = "selection"
    ) -> list[Probe]:
        """Return equally many probes of each situation, up to `count` each, no two of a kind from one game.

        It plays more games as needed, and refuses if they hold too few probes. Where exhausted nodes are too
        rare, as at depth 1, it leaves them out unless they are the first situation.
        """
        require_at_least(1, count=count)
        situations = [situations] if isinstance(situations, str) else situations
        for situation in situations:
            require_one_of(SITUATIONS, situation=situation)
        for size in range(count, MOST_GAMES * count + 1, (count + 1) // 2):
            games, stream = self.played(size, purpose), Stream(purpose, self.seed, *situations)
            drawn = {situation: draw_probes(games, situation, stream) for situation in situations}
            if min(map(len, drawn.values())) >= count:
                break
        if EXHAUSTED in situations[1:] and len(drawn[EXHAUSTED][:count]) < MIN_PROBES:
            del drawn[EXHAUSTED]  # Trees of depth 1 have none.
        size = min(count, *map(len, drawn.values()))
        if size < min(MIN_PROBES, count):
            raise InputError(TOO_FEW)
        return [probe for probes in drawn.values() for probe in probes[:size]]

    def probe(self, transcript: Probe | str | Episode) -> Probe:
        """Return the last decision of an episode, or of text such as `open n17 down(2) dead_end n42`.

        A `Probe` is returned as it is. An episode that went on after an illegal move is refused.
        """
        if isinstance(transcript, Probe):
            return transcript
        if isinstance(transcript, str):
            wording = UPDOWN if self._calls_hold_names else self.interface
            calls = list(map(str, wording.calls(View(self.family.k))))
            transcript = parse_transcript(transcript, calls, self.new_game)
        if not isinstance(transcript, Episode):
            raise InputError(f"a probe is made from a transcript or an Episode, not {transcript!r:.60}.")
        self.format.check(transcript.default_to(self.interface).task)
        probes = decisions(self.format, transcript)
        if not probes:
            raise InputError("the episode ended before its first decision.")
        if any(step.error for step in transcript.steps[: len(probes) - 1]):
            raise InputError("the episode went on after an illegal move; only strict games can be probed.")
        return probes[-1]

    def run(self, probes: Sequence[Probe | str | Episode] | Probe | Episode) -> ProbeSet:
        """Run the model on probes, and cache each head's outputs and attention at their decisions."""
        if isinstance(probes, Probe | str | Episode):
            probes = [probes]
        if not probes:
            raise InputError("give at least one probe, transcript or episode.")
        return ProbeSet(self.policy, self.anatomy, list(map(self.probe, probes)))

    def pairs(self, role: str, count: int, purpose: str = "selection") -> PatchedPairs:
        """Return probes of `history` or `failure`, with counterfactuals that differ only in that fact."""
        require_one_of(tuple(ROLES), role=role)
        probes = self.probes(count, ROLES[role].situations, purpose)
        if role == FAILURE:  # Half are real dead ends and half are new nodes, and no two share a game.
            size = len(probes) // 2
            dead_ends = probes[: size // 2]
            used = {probe.episode for probe in dead_ends}
            new_nodes = [probe for probe in probes[size:] if probe.episode not in used]
            probes = dead_ends + [probe.with_status_flipped() for probe in new_nodes[: size - size // 2]]
        stream = Stream(purpose, self.seed)
        pairs = [ROLES[role].make_pair(probe, stream) for probe in probes]
        return PatchedPairs(self.policy, self.anatomy, pairs)

    def sample(self, count: int, purpose: str = "selection") -> MixedSample:
        """Return up to `count` probes of every situation, run and ready for ablation."""
        probes = self.probes(count, SITUATIONS, purpose)
        games = self._played[self.transcripts, purpose]
        frequency = Counter[str](probe.situation for game in games for probe in game)
        return MixedSample(self.policy, self.anatomy, probes, frequency, self.seed)

    def without_fact(self, role: str) -> Outputs:
        """Return the heads' outputs at decisions where the role's fact is absent, as a source for `play`."""
        require_one_of(tuple(ROLES), role=role)
        return self.run(self.probes(FACT_FREE_PROBES, ROLES[role].absent)).outputs

    def play(
        self, count: int, heads: Iterable[Head] = (), source: Outputs | None = None, purpose: str = "plays"
    ) -> list[Episode]:
        """Play games in which, at each decision, these heads give the outputs of a random probe in `source`.

        By default that holds decisions of all kinds, so the heads are ablated.
        """
        require_at_least(1, count=count)
        games, gates = self.games(count, purpose), self.anatomy.mask(heads)
        if not gates.any():
            return list(rollout(self.policy, games))
        source = self.sample(16).donors(256) if source is None else source
        generator = torch.Generator().manual_seed(self.seed)
        donors = torch.randint(source.shape[1], (count, games[0].step_limit), generator=generator)
        for start in range(0, count, self.policy.batch_size):
            batch = slice(start, start + self.policy.batch_size)
            self._play_patched(games[batch], gates, source, donors[batch])
        return games

    def _play_patched(self, games: list[Episode], gates: Gates, source: Outputs, donors: Tensor) -> None:
        """Play a batch of games with patched heads. `donors[game, move]` is the probe of `source` to use."""
        decoder = decoder_class(self.model)(self.model)  # Unlike the shortcuts, it passes every hook.
        player = Player(self.policy, games, decoder)

        def donor_outputs(layer: int) -> Tensor:
            """Return the layer's new outputs for the decisions of the forward pass under way."""
            rows, read = list(player.branches), decoder.read[0].cpu()
            chosen = donors[rows, [games[row].actions for row in rows]]
            return source[layer, chosen[read], torch.tensor(list(player.branches.values()))[read]]

        with intervening(self.anatomy, gates, lambda: decoder.read, donor_outputs):
            list(turns(player, games))


def draw_probes(games: Iterable[Sequence[Probe]], situation: str, stream: Stream) -> list[Probe]:
    """Return one random probe of that situation from each game that has any."""
    fitting = ([probe for probe in game if probe.situation == situation] for game in games)
    return [stream.choice(probes) for probes in fitting if probes]


def load_to_analyze(model: str | os.PathLike[str], k: int | None, keywords: Mapping[str, Any]) -> LoadedModel:
    """Load a model that has attention heads. `keywords` are those of `load_agent` that load a model.

    It refuses a scripted searcher, such as `dfs`, and any unknown keyword.
    """
    name = os.fspath(model)
    if name in SEARCHERS:
        raise InputError(f"{name} has no attention heads; try constructed, which is DFS as a transformer.")
    if unknown := keywords.keys() - {spec.name for spec in fields(AgentOptions)}:
        raise InputError(f"the analysis has no option {min(unknown)}; see tree-tasks analyze --help.")
    options = AgentOptions(**keywords)
    loaded = load_model(name, options, k=3 if k is None else k)
    options.warn_unused(loading_options(loaded.identity), name)
    return loaded
