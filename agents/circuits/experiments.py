"""The experiments that follow the verdict of an analysis by patching, and have no part in its rule."""

import copy
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import multimode

import torch
from safetensors.torch import load_file
from torch import Tensor

from agents.circuits.heads import integrated_gradients
from agents.circuits.lab import Lab
from agents.circuits.patching import MixedSample, Outputs
from agents.circuits.probes import DEAD_END, EXHAUSTED, NEW, PARTLY_TRIED, SITUATIONS
from agents.circuits.roles import ROLES
from agents.circuits.schema import HISTORY, Evidence, Head, Play, head_names
from agents.reporting.intervals import Estimate, mean, mean_of_shares, proportion
from agents.run_folder import BASE, METRICS_FILE, snapshots
from tree_tasks import UP, Episode, Stream
from tree_tasks.game.moves import UNSCORED
from tree_tasks.storage.files import JsonObject, read_json

RANDOM_SETS = 3
"""How many random sets of heads are the control for one that was picked."""
OTHER_MISTAKE = 0.1
"""Removing a fact may add this many games lost by another role's mistake, for each lost by its own."""
PICKED_AT, COMPLETE = 0.95, 0.9
"""Shares of the intact success. Heads are added until the first, and then on other games until the second."""
LEAST_RISE = 0.01
"""An added head has a job where wrong moves are this much likelier without it."""
TIMELINE_PROBES, TIMELINE_EPISODES = 32, 100

REPORTED_LABELS = {
    "earlier_moves": ((PARTLY_TRIED, EXHAUSTED), -1),
    "current_status": ((DEAD_END, NEW), 0),
    "same_status": ((DEAD_END, NEW), 0),
    "first_token": (SITUATIONS, 0),
}
"""The situations and the branch in which attention on each label is reported."""


def play_summary(episodes: Sequence[Episode]) -> Play:
    """Return the number of finished games, their success with its interval, and each outcome's count.

    As in `evaluate`, games that met our own limit on a reply do not count, unless all did.
    """
    scored = [episode for episode in episodes if episode.outcome not in UNSCORED] or episodes
    outcomes = Counter(str(episode.outcome) for episode in scored)
    return Play(episodes=len(scored), success=proportion(outcomes["goal"], len(scored)), outcomes=outcomes)


def mean_probability(probabilities: Tensor) -> Estimate:
    """Return the mean of probabilities, with an interval that lies between 0 and 1 and is never a point."""
    return mean_of_shares(probabilities.clamp(0, 1).tolist())


@dataclass
class Experiments:
    """Experiments on the heads that were picked for each role. Each returns its part of circuit.json."""

    lab: Lab
    roles: Mapping[str, Evidence]
    sample: MixedSample
    """Decisions that had no part in picking the heads."""
    donors: Outputs
    """What ablated heads give in games."""
    intact: Play

    def attention_table(self) -> list[JsonObject]:
        """Return each head's attention on each reported label, beside a uniform head's."""
        table: list[JsonObject] = [{"head": head, "attention": {}} for head in self.lab.heads]
        for label, (situations, branch) in REPORTED_LABELS.items():
            rows = self.sample.rows(*situations)
            attention = self.sample.attention_on(label, branch)[..., rows]
            chance = self.sample.chance(label, branch)[..., rows]
            for entry in table:
                uniform = float(chance[entry["head"][0]].mean())
                entry["attention"][label] = {**mean_probability(attention[entry["head"]]), "uniform": uniform}
        return table

    def ablations(self) -> list[JsonObject]:
        """Return how games end for the intact model, without each role's heads, and without random others."""
        conditions: dict[tuple[Head, ...], str] = {(): "intact"}
        for role, evidence in self.roles.items():
            if heads := evidence["heads"]:
                conditions[tuple(heads)] = f"without {head_names(heads, 3)} ({role})"
                for control in self._control_sets(role):
                    conditions[control] = f"control: without {head_names(control, 3)}"
        return [
            {"label": label, "heads": heads, "play": self._play(heads, self.donors)}
            for heads, label in conditions.items()
        ]

    def fact_removal(self, role: str) -> JsonObject:
        """Return how games are lost when a role's heads give what they gave where its fact is absent.

        It also says whether that is as the paper predicts, and gives the success with random heads instead.
        """
        heads, source = self.roles[role]["heads"], self.lab.without_fact(role)
        play = self._play(heads, source)
        controls = [self._play(control, source)["success"]["mean"] for control in self._control_sets(role)]
        return {"heads": heads, "play": play, **judge_removal(role, play, self.intact), "controls": controls}

    def exhausted_nodes(self) -> JsonObject | None:
        """Test the paper's account that `up` wins at an exhausted node only because every child is lowered.

        One earlier move is changed to repeat another, which frees its child. If the account holds, that child
        wins, whereas a model that counts its visits still goes up. None if no probe is at such a node.
        """
        sample, rows = self.sample, self.sample.rows(EXHAUSTED)
        if not rows:
            return None
        stream, changed, children = Stream("freed", self.lab.seed), [], []
        for row in rows:
            probe = sample.probes[row]
            freed, repeated = stream.distinct(2, len(probe.tried))
            changed.append(probe.with_action(probe.move_turns(here=True)[freed], probe.tried[repeated]))
            children.append(probe.tried[freed])
        chances = self.lab.run(changed).log_probs.exp()
        new_nodes = self.lab.without_fact(HISTORY)
        source = new_nodes[:, torch.arange(len(sample.probes)) % new_nodes.shape[1]]
        without_history = sample.patched(self.roles[HISTORY]["heads"], source)
        up = mean_probability(sample.log_probs[rows, UP].exp())
        freed_child = mean_probability(chances[range(len(rows)), children])
        return {
            "up": up,
            "up_without_history": mean_probability(without_history[rows, UP].exp()),
            "freed_child": freed_child,
            "follows_the_children": min(up["low"], freed_child["low"]) > 0.5,
        }

    def whole_circuit(self, picking: MixedSample) -> JsonObject:
        """Return the success of the roles' heads alone, and the other heads that must be added to them.

        Those are ranked by integrated gradients on `picking`, and real games decide how many are needed.
        """
        others, target = self._heads_outside(), self.intact["success"]["mean"]
        source = picking.donors(len(picking.probes))
        harm = integrated_gradients(
            lambda gates: picking.right_move(picking.gated(gates, source)), self.lab.anatomy.mask(others)
        )
        others.sort(key=lambda head: harm[head])

        @cache
        def play(added: int, purpose: str = "plays") -> Play:
            """Return how games end with so many of the other heads added, and the rest ablated."""
            return play_summary(self.lab.play(self.intact["episodes"], others[added:], self.donors, purpose))

        def is_enough(added: int) -> bool:
            """Return whether so many added heads bring back nearly all success, in games kept for picking."""
            return added >= len(others) or play(added, "ablation")["success"]["mean"] >= PICKED_AT * target

        fewest = most = 0
        while not is_enough(most):
            fewest, most = most + 1, min(2 * most + 1, len(others))
        size = bisect_left(range(most), True, fewest, key=is_enough)
        while size < len(others) and play(size)["success"]["mean"] < COMPLETE * target:
            size += 1 + size // 4
        added = self._jobs(others[:size], others[size:])
        return {
            "play": play(0),
            "roles_alone": play(0)["success"],
            "added": added,
            "success": play(size)["success"],
        }

    def _jobs(self, added: list[Head], ablated: list[Head]) -> list[JsonObject]:
        """Return each added head's job: the situation in which wrong moves rise most without it.

        A head has none if that rise is not clear.
        """
        sample, jobs = self.sample, []
        with_all = sample.right_move(sample.ablated(ablated)).exp()
        for head in added:
            rise = with_all - sample.right_move(sample.ablated([*ablated, head])).exp()
            rises = {
                situation: mean(rise[rows]) for situation in SITUATIONS if (rows := sample.rows(situation))
            }
            worst = max(rises, key=lambda situation: rises[situation]["mean"])
            is_clear = rises[worst]["low"] > 0 and rises[worst]["mean"] >= LEAST_RISE
            jobs.append({"head": head, "situation": worst if is_clear else None})
        return jobs

    def _play(self, heads: Sequence[Head], source: Outputs) -> Play:
        """Return how the games end when these heads take their outputs from `source`.

        With no heads, it plays nothing and returns the intact model's result.
        """
        return play_summary(self.lab.play(self.intact["episodes"], heads, source)) if heads else self.intact

    def _heads_outside(self) -> list[Head]:
        """Return the heads that were picked for no role."""
        picked = {head for evidence in self.roles.values() for head in evidence["heads"]}
        return [head for head in self.lab.heads if head not in picked]

    def _control_sets(self, role: str) -> list[tuple[Head, ...]]:
        """Return up to `RANDOM_SETS` different sets of random heads, as large as the role's if possible.

        They are drawn from the heads that have no role and are no candidates for history.
        """
        # History's candidates are left out too, since patching misses what they do at exhausted nodes.
        others = [head for head in self._heads_outside() if head not in self.roles[HISTORY]["candidates"]]
        size = min(len(self.roles[role]["heads"]), len(others))
        stream = Stream("controls", self.lab.seed, role)
        return sorted({tuple(sorted(stream.sample(others, size))) for _ in range(RANDOM_SETS)} - {()})


def judge_removal(role: str, removed: Play, intact: Play) -> JsonObject:
    """Return the shares of games lost by a role's mistake and by the other's, and whether that is predicted.

    The paper's prediction holds if the role's mistake is the one commonest ending, is clearly commoner than
    in the intact model, and brings little of the other role's mistake.
    """
    mistake = ROLES[role].outcome
    (other_mistake,) = (ROLES[other].outcome for other in ROLES if other != role)
    own, other = _lost_by(removed, mistake), _lost_by(removed, other_mistake)
    as_predicted = (
        multimode(Counter(removed["outcomes"]).elements()) == [mistake]
        and own["low"] > _lost_by(intact, mistake)["high"]
        and other["mean"] - _lost_by(intact, other_mistake)["mean"] <= OTHER_MISTAKE * own["mean"]
    )
    return {"predicted_mistake": own, "other_mistake": other, "as_predicted": as_predicted}


def _lost_by(play: Play, outcome: str) -> Estimate:
    """Return the share of the games that had this outcome."""
    return proportion(play["outcomes"].get(outcome, 0), play["episodes"])


def earlier_labs(run: Path, final: Lab) -> Iterator[tuple[int, Lab]]:
    """Yield the episodes played before a run's base and each snapshot, with a lab that has those weights.

    It is always the same lab, on a copy of the model. The base's action rows are as recall left them, since
    it would fail trivially if they were zeroed. Only the words that it lacks get logits of zero.
    """
    lab = Lab(final.loaded._replace(model=copy.deepcopy(final.model)), **vars(final.options))
    for episodes, path in [(0, run / BASE / "model.safetensors"), *snapshots(run)]:
        if path.is_file():
            weights = load_file(path)
            for name, weight in lab.model.named_parameters():
                if name in weights:
                    rows = len(weights[name])
                    weight[:rows] = weights[name]
                    if name == "lm_head.weight":
                        weight[rows:] = 0
            yield episodes, lab


def timeline(run: Path, final: Lab, roles: Mapping[str, Evidence]) -> JsonObject:
    """Measure the final model's heads in a run's base and in each snapshot, on the same DFS transcripts.

    A role with no heads is followed by its best candidate.
    """
    heads = {role: evidence["heads"] or evidence["candidates"][:1] for role, evidence in roles.items()}
    points = [
        {"episodes": played, **_measure_snapshot(lab, heads)} for played, lab in earlier_labs(run, final)
    ]
    return {"heads": heads, "stages": read_json(run / METRICS_FILE)["stages"], "points": points}


def _measure_snapshot(lab: Lab, heads: Mapping[str, list[Head]]) -> dict[str, float]:
    """Return a model's success, its three skills, and each role's attention and patching effect.

    The skills are going up at dead ends, avoiding repeats, and leaving exhausted nodes.
    """
    sample = lab.sample(TIMELINE_PROBES, "timeline")
    chances = sample.log_probs.exp()
    measures = {
        "backtracks": chances[sample.rows(DEAD_END), UP],
        "avoids_repeats": (chances * ~sample.tried)[sample.rows(PARTLY_TRIED), 1 : lab.family.k + 1].sum(-1),
        "leaves_exhausted": chances[sample.rows(EXHAUSTED), UP],
    }
    for role, group in heads.items():
        if group:
            label = ROLES[role].labels[0]
            situations, branch = REPORTED_LABELS[label]
            attention = sample.attention_on(label, branch)[..., sample.rows(*situations)]
            measures[f"{role}_attention"] = attention[lab.anatomy.mask(group).bool()]
            measures[f"{role}_patch"] = lab.pairs(role, TIMELINE_PROBES, "timeline").moved(group)
    means = {name: float(values.mean()) for name, values in measures.items() if len(values)}
    return {"success": play_summary(lab.play(TIMELINE_EPISODES))["success"]["mean"], **means}
