"""The experiments of an analysis, in order. Heads are picked on one set of games, and reported on another."""

from collections.abc import Callable

from torch import Tensor

from agents.circuits import findings, helpers, sets
from agents.circuits.ablations import bounded, fact_removal, play_summary, resampling
from agents.circuits.anatomy import Head
from agents.circuits.completeness import whole_circuit
from agents.circuits.direct import action_logits, mlp_effects
from agents.circuits.exhaustion import exhaustion
from agents.circuits.lab import Lab
from agents.circuits.measures import TARGETS, Sample
from agents.circuits.probes import MIN_PROBES, SITUATIONS
from agents.circuits.roles import HISTORY, ROLES, Pairs, move_pairs
from agents.circuits.schema import Evidence, Helper
from agents.circuits.verdict import THRESHOLDS, explain, listed, shortfall, verdict
from agents.reporting.intervals import Estimate, mean, percent, ratio
from tree_tasks.game.streams import Stream
from tree_tasks.game.variants import variant_name
from tree_tasks.storage.files import JsonObject

STAGES = 12
DONORS = 256
PROBE_SEEDS = 3


class Study:
    def __init__(self, lab: Lab, probes: int, episodes: int, top: int, stage: Callable[[str], None]) -> None:
        self.lab, self.probes, self.episodes, self.top, self.stage = lab, probes, episodes, top, stage
        self.half = max(probes // 2, 4)
        self.picks: dict[str, sets.Pick] = {}
        self.helpers: list[Helper] = []

    def run(self) -> JsonObject:
        """The verdict with its evidence, and then the experiments that are no part of its rule."""
        found = self.find_roles()
        lab = self.lab
        picks = self.picks
        play = found["play"]
        named = [role for role in ROLES if found[f"{role}_heads"]]
        self.stage("Removing each fact")
        found["removals"] = {role: fact_removal(lab, picks, role, play) for role in named if found["plays"]}
        found["exhausted"] = exhaustion(lab, self.sample.probes, picks[HISTORY].heads)
        self.stage("Playing with the circuit alone")
        found["whole_circuit"] = None
        core = [head for pick in picks.values() for head in pick.heads]
        if found["verdict"] == "found":
            picking = lab.sample(self.half)
            found["whole_circuit"] = whole_circuit(lab, core, picking, self.sample, self.donors, play)
        found["summary"] += [
            *findings.of_removals(found["removals"]),
            *findings.of_whole_circuit(found["whole_circuit"], len(lab.heads) - len(set(core))),
            *findings.of_exhaustion(found["exhausted"]),
        ]
        self.stage("Picking again with other probes")
        for role, evidence in found["roles"].items():
            stable = evidence["stable_heads"] = self._stable_heads(role) if role in named else []
            found["summary"] += findings.of_stability(role, found[f"{role}_heads"], stable, PROBE_SEEDS)
        return found

    def _stable_heads(self, role: str) -> list[Head]:
        """Those that are picked with every probe seed."""
        stable = self.picks[role].heads
        for offset in range(1, PROBE_SEEDS):
            pairs = self.lab.with_seed(self.lab.seed + offset).pairs(role, self.probes)
            picked, _ = sets.smallest_set(pairs, sets.attending_heads(pairs, role))
            stable = [head for head in stable if head in picked]
        return stable

    def find_roles(self) -> JsonObject:
        lab, half = self.lab, self.half
        self.stage("Playing")
        play = play_summary(lab.play(self.episodes))
        if plays := play["success"]["mean"] >= THRESHOLDS.plays:
            lab.transcripts = lab.policy
        self.stage("Sampling decisions")
        self.donors = lab.sample(half).donors(max(DONORS, self.probes), lab.seed)
        roles = {role: self._role(role) for role in ROLES}
        self.stage("Ablating")
        marking = self._exhaustion_heads(half)
        sample = self.sample = lab.sample(half, "confirmation")
        self._report(*(helpers.exhaustion_loss(sample, head, lab.seed) for head in marking))
        ablations, errors = resampling(lab, self.picks, sample, self.donors, play if plays else None)
        for role, evidence in roles.items():
            writers = {"the heads": sample.direct.sum((0, 1))}
            writers |= {
                f"the MLP of layer {n}": effect for n, effect in enumerate(mlp_effects(sample.probes))
            }
            evidence["direct_writers"] = {
                name: mean(sample.role_effect(w, role)) for name, w in writers.items()
            }
            evidence["error_beyond_control"] = errors.get(role)
        variant = variant_name(lab.environment)
        ability = (
            f"It wins {percent(play['success']['mean'])} of {self.episodes} games at depth {lab.family.depth}"
        )
        ability += f" of the variant {variant}" if variant else ""
        self.stage("Measuring each head")
        return {
            "verdict": verdict([found["established"] for found in roles.values()], plays),
            **{
                f"{role}_heads": sorted(found["heads"]) if found["established"] else []
                for role, found in roles.items()
            },
            "helper_heads": self.helpers,
            "summary": [
                f"{ability}, so it is scored on its own episodes."
                if plays
                else f"{ability}: it cannot play, so it is scored on DFS transcripts.",
                *(explain(role, evidence) for role, evidence in roles.items()),
                *(
                    f"Helper: {listed(each['heads'])} {each['job']} "
                    f"({percent(each['share']['mean'])} of the effect)."
                    for each in self.helpers
                ),
            ],
            "plays": plays,
            "scored_on": "own episodes" if plays else "DFS transcripts",
            "play": play,
            "probes_per_situation": len(sample.probes.rows(SITUATIONS[0])),
            "roles": roles,
            "ablations": ablations,
            "heads": self._head_table(sample),
        }

    def _role(self, role: str) -> Evidence:
        lab = self.lab
        self.stage(f"Picking the {role} heads")
        pairs = lab.pairs(role, self.probes)
        found = self.picks[role] = sets.pick(pairs, role, self.donors, self.top)
        binds = (
            role == HISTORY
            and max(found.heads, default=(0,))[0]
            and helpers.binding_suspects(pairs.probes, max(found.heads)[0], self.top)
        )
        del pairs  # Its cache is most of the memory.
        self.stage(f"Testing the {role} heads")
        pairs = lab.pairs(role, self.probes, "confirmation")
        evidence = sets.confirm(pairs, found, self.donors, Stream("random sets", lab.seed))
        evidence["pairs"] = len(pairs.gap)
        evidence["elsewhere"] = self._elsewhere(pairs) if role == HISTORY else None
        evidence["shortfall"] = shortfall(role, evidence, len(lab.heads))
        if binds and binds[0] and evidence["group_patch"]:
            self._report(helpers.binding_loss(pairs, *binds))
        if (relay := evidence.pop("relay_patch")) and relay["share"]:
            self._report(
                {"heads": relay["heads"], "job": f"relays {ROLES[role].fact}", "share": relay["share"]}
            )
        evidence["established"] = not evidence["shortfall"]
        return evidence

    def _elsewhere(self, pairs: Pairs) -> Estimate | None:
        """How far a move made at another node moves the decision, as a share of the gap."""
        if self.lab.family.depth == 1 or mean(pairs.gap)["low"] < THRESHOLDS.gap:
            return None
        probes = pairs.probes
        stream = Stream("elsewhere", self.lab.seed)
        rows = [row for row, probe in enumerate(probes.probes) if probe.moves(here=False)]
        if len(rows) < MIN_PROBES:
            return None
        if len(rows) < len(probes.probes):  # After down and at once up, no move was made at another node.
            probes = self.lab.run([probes.probes[row] for row in rows])
        return ratio(move_pairs(probes, stream, here=False).gap, pairs.gap[rows])

    def _exhaustion_heads(self, count: int) -> list[Head]:
        history = self.picks[HISTORY]
        if not (
            others := [head for head in history.candidates if history.heads and head not in history.heads]
        ):
            return []
        sample = self.lab.sample(count)
        return [head for head in others if _matters(helpers.exhaustion_loss(sample, head, self.lab.seed))]

    def _report(self, *found: Helper | None) -> None:
        self.helpers += [helper for helper in found if helper and _matters(helper)]

    def _head_table(self, sample: Sample) -> list[JsonObject]:
        """Attention and direct effects for every head; total effects, by ablation, for the candidates."""
        probes = sample.probes
        attention = {label: sample.attention(label) for label in TARGETS}
        screened = {head for found in self.picks.values() for head in found.candidates}

        def effects(values: Tensor) -> JsonObject:
            table = {
                situation: {kind: mean(found) for kind, found in sample.by_kind(values, situation).items()}
                for situation in SITUATIONS
                if probes.rows(situation)
            }
            return table | {role: mean(sample.role_effect(values, role)) for role in ROLES}

        def total(head: Head) -> JsonObject:
            return effects(action_logits(probes.trie, probes.logits - sample.ablated([head], self.lab.seed)))

        return [
            {
                "head": head,
                "attention": {
                    label: bounded(mass[head]) | {"uniform": float(chance[head[0]].mean())}
                    for label, (mass, chance) in attention.items()
                },
                "direct_effect": effects(sample.direct[head]),
                "total_effect": total(head) if head in screened or len(self.lab.heads) <= 16 else None,
            }
            for head in self.lab.heads
        ]


def _matters(helper: Helper | None) -> bool:
    return bool(helper and helper["share"]["low"] >= THRESHOLDS.helper_share)
