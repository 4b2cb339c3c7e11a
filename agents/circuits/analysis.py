"""The analysis, in order: play, find each role's heads, give a verdict, and test it by further experiments.

Heads are picked on one set of games, and every figure comes from another.
"""

import json
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import ClassVar

from agents.circuits.bare_calls import require_bare_calls
from agents.circuits.example import longest_win, replay_record
from agents.circuits.experiments import RANDOM_SETS, Experiments, earlier_labs, play_summary, timeline
from agents.circuits.forgetting import examine_forgetting
from agents.circuits.lab import BaseLab, Lab
from agents.circuits.patching import PatchedPairs
from agents.circuits.probes import MIN_PROBES, decisions, half_of
from agents.circuits.roles import ROLES, Pairs, move_pair, widened
from agents.circuits.schema import HISTORY, PATCHING, Evidence, Head, Thresholds, head_name
from agents.circuits.verdict import shortfall, summary, verdict
from agents.reporting.intervals import Estimate, ratio
from agents.rollouts import rollout
from agents.run_folder import BASE, METRICS_FILE, snapshots
from tree_tasks import Stream
from tree_tasks.cli.terminal import say
from tree_tasks.game.episode import variant_name
from tree_tasks.game.memory import OWN
from tree_tasks.storage.files import JsonObject, library_versions

DONORS = 256
"""How many decisions an ablated head draws its outputs from."""


@dataclass
class Analysis(ABC):
    """The steps that every model goes through. A subclass says how heads are picked and tested."""

    thresholds: ClassVar[Thresholds]

    lab: BaseLab
    probes: int
    """Pairs for each role."""
    episodes: int
    """Games in each condition."""
    top: int = 6
    """Heads of each role that are also patched alone."""
    quiet: bool = True
    plays = False
    """Whether the model wins enough of its games to count as able to play. `find_roles` sets it."""

    def __post_init__(self) -> None:
        """Refuse a chat model whose games the probes would not match."""
        require_bare_calls(self.lab.evaluated, self.lab.format)

    def run(self, model: str) -> JsonObject:
        """Run the whole analysis, and return the contents of circuit.json, without writing the file.

        That is the verdict, each role's heads and evidence, the further experiments, a summary and an example
        game. `model` is the name or the folder that the user gave.
        """
        lab = self.lab
        circuit = {
            "model": model,
            **lab.loaded.identity,
            "seed": lab.seed,
            "depth": lab.family.depth,
            "k": lab.family.k,
            "environment": variant_name(lab.environment),
            "interface": lab.interface.name,
            "memory": str(lab.memory),
            "prompt": lab.evaluated.format.name,
            "chat_template_kwargs": lab.evaluated.details.get("chat_template_kwargs"),
            **self.find_roles(),
        }
        self._add_experiments(circuit)
        self.stage("Playing an example")
        return circuit | {
            "summary": summary(circuit, len(lab.heads)),
            "thresholds": self.thresholds._asdict(),
            "versions": library_versions(),
            "example": json.dumps(self.example(circuit)),  # As text, or each weight would take a line.
        }

    def find_roles(self) -> JsonObject:
        """Play games and examine each role. Return the verdict, the established heads and the evidence.

        It also sets `plays`, which says whether the model wins enough of its games.
        """
        self.stage("Playing")
        play = play_summary(rollout(self.lab.policy, self.lab.games(self.episodes)))
        self.plays = play["success"]["mean"] >= self.thresholds.plays
        roles = self._examine_roles()
        heads = {}
        for role, evidence in roles.items():
            evidence["shortfall"] = shortfall(evidence, self.thresholds, len(self.lab.heads))
            heads[role] = [] if evidence["shortfall"] else evidence["heads"]
        return {
            "verdict": verdict([bool(heads[role]) for role in ROLES], self.plays),
            **{f"{role}_heads": sorted(heads[role]) for role in roles},
            "play": play,
            "plays": self.plays,
            "roles": roles,
        }

    def stage(self, words: str) -> None:
        """Print that a stage begins."""
        say(f"{words}...", quiet=self.quiet)

    def _has_gap(self, pairs: Pairs) -> bool:
        """Return whether the decision clearly follows the fact in which these pairs differ."""
        return pairs.mean_gap()["low"] >= self.thresholds.gap

    @abstractmethod
    def _examine_roles(self) -> dict[str, Evidence]:
        """Pick each role's heads, and return the evidence for them."""

    @abstractmethod
    def _add_experiments(self, circuit: JsonObject) -> None:
        """Add to the circuit the results of the experiments that have no part in its verdict."""

    @abstractmethod
    def example(self, circuit: JsonObject) -> JsonObject:
        """Return a game to step through on the page, with the heads' attention at each decision."""


class PatchingAnalysis(Analysis):
    """The analysis by patching heads' outputs, which is for all models but chat agents built like Llama."""

    thresholds = PATCHING
    lab: Lab

    def _examine_roles(self) -> dict[str, Evidence]:
        """Return each role's evidence: from the model's own games if it can play, and else from DFS's.

        It also sets the lab's `transcripts` accordingly, and draws the outputs that ablated heads give.
        """
        if self.plays:
            self.lab.transcripts = self.lab.policy
        self._donors = self.lab.sample(half_of(self.probes)).donors(max(DONORS, self.probes))
        return {role: self._examine(role) for role in ROLES}

    def _examine(self, role: str) -> Evidence:
        """Return a role's evidence: pick heads that attend to its fact, and patch them on other games.

        If the decision does not clearly follow the fact, the evidence has only the gap and candidates.
        """
        self.stage(f"Picking the {role} heads")
        pairs = self.lab.pairs(role, self.probes)
        heads, ranking = list[Head](), pairs.attending_heads(ROLES[role])
        if self._has_gap(pairs):
            heads, ranking = pairs.smallest_set(ranking)
        del pairs  # Its cache is most of the memory.

        self.stage(f"Testing the {role} heads")
        pairs = self.lab.pairs(role, self.probes, "confirmation")
        evidence = Evidence(heads=heads, candidates=ranking[: self.top], gap=pairs.mean_gap(), patches=[])
        if self._has_gap(pairs):
            evidence["patches"] = [_patch(pairs, [head]) for head in evidence["candidates"]]
            evidence["group_patch"] = _patch(pairs, heads) if heads else None
            evidence["faithfulness"] = self._curve(pairs, heads, ranking)
            if role == HISTORY:
                evidence["elsewhere"] = self._elsewhere(pairs)
        return evidence

    def _curve(self, pairs: Pairs, heads: list[Head], ranking: list[Head]) -> list[JsonObject]:
        """Return the share that growing sets of the best heads carry, beside random sets of each size."""
        order = list(dict.fromkeys(heads + ranking + self.lab.heads))
        stream, count = Stream("random sets", self.lab.seed), len(order)
        points = []
        for size in sorted({*(2**power for power in range(count.bit_length())), len(heads) or 1, count}):
            by_chance = fmean(pairs.faithfulness(stream.sample(order, size)) for _ in range(RANDOM_SETS))
            points.append({"size": size, "share": pairs.share(order[:size]), "random": by_chance})
        return points

    def _elsewhere(self, pairs: PatchedPairs) -> Estimate | None:
        """Return how far changing a move at another node moves the decision, as a share of the history gap.

        It is None if too few probes have such a move, as in trees of depth 1.
        """
        probes, stream = pairs.probes.probes, Stream("elsewhere", self.lab.seed)
        rows = [row for row, probe in enumerate(probes) if probe.move_turns(here=False)]
        if len(rows) < MIN_PROBES:
            return None
        others = [move_pair(probes[row], stream, here=False) for row in rows]
        changed = PatchedPairs(self.lab.policy, self.lab.anatomy, others)
        return widened(ratio(changed.gap, pairs.gap[rows]))

    def _add_experiments(self, circuit: JsonObject) -> None:
        """Add to `circuit` the attention table, ablations, fact removals and the test of exhausted nodes.

        Ablations and removals need a model that can play. It also adds the whole circuit if the verdict is
        `found`, and a timeline if the model is a training run with snapshots. An agent that can forget gets
        its third role in place of the whole circuit.
        """
        lab, roles, size = self.lab, circuit["roles"], half_of(self.probes)
        self.stage("Ablating, and removing each fact")
        experiments = Experiments(lab, roles, lab.sample(size, "confirmation"), self._donors, circuit["play"])
        circuit["heads"] = experiments.attention_table()
        circuit["ablations"] = experiments.ablations() if self.plays else []
        removable = [role for role in roles if self.plays and circuit[f"{role}_heads"]]
        circuit["removals"] = {role: experiments.fact_removal(role) for role in removable}
        circuit["exhausted"] = experiments.exhausted_nodes()
        may_forget = lab.memory.kind == OWN
        is_found = circuit["verdict"] == "found" and not may_forget
        circuit["whole_circuit"] = experiments.whole_circuit(lab.sample(size)) if is_found else None
        run = Path(circuit["model"]).expanduser()
        is_followed = circuit["source"] == "folder" and (run / METRICS_FILE).is_file() and snapshots(run)
        circuit["timeline"] = timeline(run, lab, roles) if is_followed else None
        if may_forget:
            self.stage("Finding what makes it forget")
            _, base = next(earlier_labs(run, lab)) if is_followed and (run / BASE).is_dir() else (0, None)
            circuit["forgetting"] = examine_forgetting(lab, self.probes, self.episodes, base)

    def example(self, circuit: JsonObject) -> JsonObject:
        """Return a game no deeper than 2, with each head's attention and the model's probabilities.

        It is the longest win of eight games, which DFS plays if the model cannot.
        """
        lab = self.lab.replacing(family=replace(self.lab.family, depth=min(circuit["depth"], 2)))
        run = lab.run(decisions(lab.format, longest_win(lab.transcripts, lab.games(8, "example"))))
        groups = {}
        for head in lab.heads:
            roles = [role for role in ROLES if head in circuit[f"{role}_heads"]]
            groups[" · ".join([head_name(head), *roles])] = [head]
        chances = run.log_probs.exp().round(decimals=3).tolist()
        return replay_record(run.probes, run.attention.mean(2).unbind(1), groups) | {"chances": chances}


def _patch(pairs: Pairs, heads: list[Head]) -> JsonObject:
    """Return the heads with the share of the gap that they carry."""
    return {"heads": heads, "share": pairs.share(heads)}
