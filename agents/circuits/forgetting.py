"""The third role, in an agent that can forget: whether the last remembered turn is finished.

The pairs differ in one name, which some head must fetch wherever the names are then compared. So only the
*fact's direction* is patched, which is the mean difference between the outputs on the two sides. Names
average out of that. A part of the model that only passes them on carries nothing along it.
"""

import copy
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch.nn.functional import normalize

from agents.circuits.experiments import mean_probability, play_summary
from agents.circuits.lab import DFS, Lab
from agents.circuits.patching import Outputs, PatchedPairs
from agents.circuits.probes import FINISHED, TOO_FEW, half_of
from agents.circuits.roles import Pair
from agents.circuits.schema import PATCHING, Head, head_names
from agents.circuits.verdict import forgetting_shortfall, is_forgetting_as_predicted
from agents.reporting.intervals import Estimate, proportion
from tree_tasks import InputError, Outcome, Stream
from tree_tasks.game.memory import memory_use
from tree_tasks.game.mistakes import IGNORED, cause_of_loss, mistakes
from tree_tasks.storage.files import JsonObject

GAMES_A_PAIR = 2
SEARCH_PROBES = 32
"""Of each situation, to measure the search."""


def finished_pairs(lab: Lab, count: int, purpose: str) -> list[Pair]:
    """Return up to `count` pairs that differ only in the current name, no two from one game:

        open a down(2) open b down(3) open a    b is finished, so its turn must go
        open a down(2) open b down(3) open b    the turn is still needed

    The second is cut from a game. The first is what the player sees later, while it forgets its way back from
    b. Both nodes have as many children tried, so that only the last turn's name tells the two apart.
    """
    pairs: list[Pair] = []
    for game in lab.played(GAMES_A_PAIR * count, purpose):
        fitting = []
        for probe in game:
            *earlier, node = probe.nodes
            parent = probe.episode.task.parents[node]
            if earlier[-1:] == [node] and earlier.count(parent) == earlier.count(node):
                views = (*probe.views[:-1], probe.views[earlier.index(parent)])
                finished = replace(probe, views=views, nodes=(*earlier, parent), situation=FINISHED)
                fitting.append(Pair(finished, probe, right=lab.family.k + 1))
        if fitting:
            pairs.append(Stream(purpose, lab.seed, len(pairs)).choice(fitting))
    return pairs[:count]


class Sublayer(NamedTuple):
    """A layer's heads or its MLP, with pairs that patch them along the fact's direction."""

    layer: int
    kind: str
    picking: PatchedPairs
    """These pairs gave the direction."""
    testing: PatchedPairs

    @property
    def name(self) -> str:
        return f"the {self.kind} of layer {self.layer}"

    @property
    def units(self) -> list[Head]:
        """Its heads, or the one head that stands for its MLP."""
        return [unit for unit in self.picking.anatomy.heads if unit[0] == self.layer]

    def readable(self, units: Sequence[Head]) -> Estimate:
        """Return the share of the test's transcripts that these units' direction puts on their own side.

        The two sides meet halfway between their means in the picking.
        """
        finished, unfinished = self.picking.outputs.mean(2, keepdim=True)
        scores = (self.testing.outputs - (finished + unfinished) / 2) * (finished - unfinished)
        score = torch.einsum("slpbhw,lh->sp", scores, self.picking.anatomy.mask(units))
        return mean_probability(torch.stack([score[0] > 0, score[1] < 0]).double().mean(0))


def sublayers(lab: Lab, pairs: Sequence[list[Pair]]) -> list[Sublayer]:
    """Return the model's sublayers in the order in which they run. `pairs` has those to pick and to test."""
    found = []
    for kind, anatomy in {"heads": copy.copy(lab.anatomy), "MLP": lab.anatomy.of_mlps()}.items():
        picking, testing = (PatchedPairs(lab.policy, anatomy, some) for some in pairs)
        finished, unfinished = picking.outputs
        anatomy.directions = normalize((finished - unfinished).mean((1, 2)), dim=-1)
        found += [Sublayer(layer, kind, picking, testing) for layer in range(anatomy.layers)]
    return sorted(found, key=lambda sublayer: sublayer.layer)


def examine_forgetting(lab: Lab, probes: int, episodes: int, base: Lab | None) -> JsonObject:
    """Find the first sublayer that carries the fact, test it, and return the role's part of circuit.json.

    `base` has the model before PPO, if that was kept.
    """
    for player in (lab.transcripts, DFS):  # The games of an agent that never forgets hold no such pair.
        source = lab.replacing(transcripts=player)
        pairs = [finished_pairs(source, probes, purpose) for purpose in ("selection", "confirmation")]
        if min(map(len, pairs)) >= half_of(probes):
            break
    else:
        raise InputError(TOO_FEW)
    parts = sublayers(lab, pairs)
    testing = parts[0].testing
    evidence: JsonObject = {
        "gap": testing.mean_gap(),
        "when_finished": mean_probability(testing.probes.log_probs[:, -1].exp()),
        "when_unfinished": mean_probability(testing.counterfactuals.log_probs[:, -1].exp()),
    }
    if evidence["gap"]["low"] >= PATCHING.gap:
        evidence["sublayers"] = [
            {"name": part.name, "share": part.testing.share(part.units)} for part in parts
        ]
        for place, part in enumerate(parts):
            if part.picking.share(part.units)["low"] >= PATCHING.group_share:
                before_ppo = sublayers(base, pairs)[place] if base else None
                evidence |= _test_carrier(lab, part, episodes, before_ppo)
                break
    return evidence | {"shortfall": forgetting_shortfall(evidence)}


def _test_carrier(lab: Lab, part: Sublayer, episodes: int, before_ppo: Sublayer | None) -> JsonObject:
    """Return the fewest units of a sublayer that carry the fact, the evidence for them, and games without it.

    In those, they say along the direction that no turn is ever finished, or else that every turn is.
    """
    units, _ = part.picking.smallest_set(part.units)
    heads = units if part.kind == "heads" else []
    finished, unfinished = part.picking.outputs.mean(2, keepdim=True)
    lab = lab.replacing(anatomy=part.picking.anatomy)
    removals = [
        {"fact": "intact", **_faults(lab, episodes, [], finished)},
        {"fact": "never finished", **_faults(lab, episodes, units, unfinished)},
        {"fact": "always finished", **_faults(lab, episodes, units, finished)},
    ]
    return {
        "carrier": head_names(heads) or part.name,
        "heads": heads,
        "share": part.testing.share(units),
        "readable": part.readable(units),
        "readable_before_ppo": before_ppo and before_ppo.readable(units),
        "removals": removals,
        "as_predicted": is_forgetting_as_predicted(*removals),
    }


def _faults(lab: Lab, episodes: int, units: list[Head], source: Outputs) -> JsonObject:
    """Return how often the agent overflows, erases a needed turn, and errs, with these units patched.

    A game `errs` if its first mistake of search was made although the turns that it needed were shown.
    `wrong_move` is the probability of one in the intact agent's contexts, given that it does not forget.
    """
    games, counts = lab.play(episodes, units, source), Counter[str]()
    for game in games:
        first_mistake, _ = next(mistakes(game.task, game.steps), (None, ""))
        counts["overflows"] += game.outcome is Outcome.MEMORY_FULL
        counts["erases"] += bool(memory_use(game.memory, game.steps)["needed_erased"])
        counts["errs"] += cause_of_loss(game.steps, first_mistake, game.memory) == IGNORED
    shares = {fault: proportion(count, episodes) for fault, count in counts.items()}
    sample = lab.sample(SEARCH_PROBES, "confirmation")
    log_probs = sample.patched(units, source)
    log_probs[:, -1] = -torch.inf
    wrong_move = mean_probability(1 - sample.right_move(log_probs.log_softmax(-1)).exp())
    return {"play": play_summary(games), **shares, "wrong_move": wrong_move}
