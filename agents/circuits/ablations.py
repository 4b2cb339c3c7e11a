"""What games and decisions look like without a role's heads, beside random sets of other heads."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import TypedDict

import numpy as np
from torch import Tensor

from agents.circuits.anatomy import Head
from agents.circuits.lab import Lab
from agents.circuits.measures import Sample
from agents.circuits.probe_set import Outputs
from agents.circuits.roles import FAILURE, HISTORY, ROLES
from agents.circuits.schema import Ablation, Play
from agents.circuits.sets import RANDOM_SETS, Pick
from agents.circuits.verdict import listed
from agents.reporting.intervals import Estimate, mean, proportion
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import Outcome
from tree_tasks.game.streams import Stream

OTHER_MISTAKE = 0.1
"""Removing a fact may add this many games lost by the other role's mistake, for each lost by its own."""


class Removal(TypedDict):
    heads: list[Head]
    play: Play
    predicted_mistake: Estimate
    other_mistake: Estimate
    """Both are shares of the games."""
    as_predicted: bool
    controls: list[float]
    """Success when other heads take their outputs from the same decisions."""


def play_summary(episodes: Sequence[Episode]) -> Play:
    outcomes = {
        outcome.value: count for outcome in Outcome if (count := sum(e.outcome is outcome for e in episodes))
    }
    return {
        "episodes": len(episodes),
        "success": proportion(outcomes.get("goal", 0), len(episodes)),
        "outcomes": outcomes,
    }


def bounded(probabilities: Tensor) -> Estimate:
    found = mean(probabilities)
    centre, low, high = np.clip([found["mean"], found["low"], found["high"]], 0, 1).tolist()
    return {"mean": centre, "low": low, "high": high}


def control_sets(lab: Lab, picks: Mapping[str, Pick], role: str) -> list[tuple[Head, ...]]:
    """Different random sets of the size of the role's, from the heads that have no part in either role."""
    involved = {head for found in picks.values() for head in [*found.heads, *found.backups]}
    involved |= set(picks[HISTORY].candidates)  # Patching misses what they do at exhausted nodes.
    others = [head for head in lab.heads if head not in involved]
    size = min(len(picks[role].heads) or 1, len(others))
    stream = Stream("controls", lab.seed, role)
    drawn = (sorted(stream.distinct(size, len(others))) for _ in range(RANDOM_SETS if others else 0))
    return list(dict.fromkeys(tuple(others[index] for index in indices) for indices in drawn))


def resampling(
    lab: Lab, picks: Mapping[str, Pick], sample: Sample, donors: Outputs, intact: Play | None
) -> tuple[list[Ablation], dict[str, Estimate]]:
    """Ablated heads give what they gave at a random decision. `intact` is None for a model that cannot play.

    Also returns how much more each role's loss raises its predicted mistake than the controls do on average.
    """
    conditions: list[Ablation] = []
    beyond_control = {}

    @cache
    def measure(kind: str, label: str, heads: tuple[Head, ...]) -> dict[str, Tensor]:
        errors = sample.errors(sample.ablated(heads, lab.seed))
        games = play_summary(lab.play(intact["episodes"], heads, donors)) if intact and heads else intact
        chances = {name: bounded(values) for name, values in errors.items()}
        conditions.append({"kind": kind, "label": label, "heads": heads, "play": games, "errors": chances})
        return errors

    measure("intact", "intact", ())
    for role, found in picks.items():
        if not (heads := found.heads or found.candidates[:1]):
            continue
        title = role if found.heads else f"{role} candidate"
        mistake = ROLES[role].error
        ablated = measure("ablation", f"without {listed(heads, 3)} ({title})", tuple(heads))[mistake]
        if found.backups:
            label = f"without those and {listed(found.backups, 3)} (backup)"
            measure("ablation", label, (*heads, *found.backups))
        controls = [
            measure("control head", f"control: without {listed(control, 3)}", control)[mistake]
            for control in control_sets(lab, picks, role)
        ]
        if controls:
            beyond_control[role] = mean(ablated - sum(controls) / len(controls))
    return conditions, beyond_control


def fact_removal(lab: Lab, picks: Mapping[str, Pick], role: str, intact: Play) -> Removal:
    """The role's heads give what they gave where their fact is absent. Which mistakes does that cause?"""
    count = intact["episodes"]
    source = lab.without_fact(role)
    heads = picks[role].heads
    play = play_summary(lab.play(count, heads, source))

    def lost_by(games: Play, of_role: str) -> Estimate:
        return proportion(games["outcomes"].get(ROLES[of_role].error, 0), count)

    other_role = FAILURE if role == HISTORY else HISTORY
    own, other = lost_by(play, role), lost_by(play, other_role)
    causes_its_own = own["low"] > lost_by(intact, role)["high"]
    spares_the_other = other["mean"] - lost_by(intact, other_role)["mean"] <= OTHER_MISTAKE * own["mean"]
    controls = [play_summary(lab.play(count, control, source)) for control in control_sets(lab, picks, role)]
    return {
        "heads": heads,
        "play": play,
        "predicted_mistake": own,
        "other_mistake": other,
        "as_predicted": causes_its_own and spares_the_other,
        "controls": [each["success"]["mean"] for each in controls],
    }
