"""The rule that turns evidence into a verdict, and the same in words. docs/circuits.md states it."""

from collections.abc import Sequence
from dataclasses import dataclass

from agents.circuits.anatomy import Head, head_name
from agents.circuits.roles import HISTORY, ROLES
from agents.circuits.schema import Evidence
from agents.reporting.intervals import percent


@dataclass(frozen=True)
class Thresholds:
    plays: float = 0.5
    """Success at which a model counts as able to play."""
    attention_odds: float = 2.0
    """A head looks at a fact if its odds of attending to it are this many times those of a uniform head."""
    gap: float = 1.0
    """Nats by which the decision must follow the changed fact."""
    elsewhere: float = 0.5
    """The most that a move made at another node may move the decision, as a share of that gap."""
    completeness: float = 0.9
    """A set is grown until it carries this part of what all its candidates carry."""
    group_share: float = 0.5
    """The part of the gap that the set must carry, in both directions."""
    most_heads: float = 0.5
    """The largest part of a model's heads that is still a circuit."""
    helper_share: float = 0.25
    """The effect that a backup or a helper needs to be reported."""


THRESHOLDS = Thresholds()


def shortfall(role: str, evidence: Evidence, head_count: int) -> str | None:
    """Why a role is not established, if it is not. Each test is at the unfavourable end of its interval."""
    elsewhere, patch = evidence["elsewhere"], evidence["group_patch"]
    if evidence["gap"]["low"] < THRESHOLDS.gap:
        return f"the gap's interval reaches below {THRESHOLDS.gap:g} nat"
    if role == HISTORY and elsewhere is None:
        return "games that stay at depth 1 cannot show whether it ties moves to their node"
    if role == HISTORY and elsewhere and elsewhere["high"] > THRESHOLDS.elsewhere:
        return f"a move made at another node may count too ({percent(elsewhere['mean'])} as much)"
    if not (patch and patch["share"]) or patch["share"]["low"] < THRESHOLDS.group_share:
        return f"heads that look at the fact are not shown to carry {percent(THRESHOLDS.group_share)} of that"
    if len(evidence["heads"]) > THRESHOLDS.most_heads * head_count:
        return "it takes most of the model's heads"
    return None


def verdict(established: Sequence[bool], plays: bool) -> str:
    """From whether each role of the search is established."""
    return "found" if plays and all(established) else "partial" if any(established) else "absent"


def listed(heads: Sequence[Head], most: int = 6) -> str:
    more = f" and {len(heads) - most} more" if len(heads) > most else ""
    return ", ".join(map(head_name, heads[:most])) + more


def explain(role: str, evidence: Evidence) -> str:
    """One role's result in plain words."""
    gap, problem = evidence["gap"], evidence["shortfall"]
    parts = [
        f"{role.capitalize()}: {'not ' * bool(problem)}established. Changing {ROLES[role].fact} moves the "
        f"decision by {gap['mean']:z.1f} nats in DFS's direction{f', but {problem}' if problem else ''}."
    ]
    if (patch := evidence["group_patch"]) and patch["share"]:
        parts.append(f"Patching {listed(evidence['heads'])} carries {percent(patch['share']['mean'])} of it.")
    if (backup := evidence["backup"]) and backup["share"]:
        parts.append(
            f"When that is ablated, {listed(backup['heads'])} takes over {percent(backup['share']['mean'])}."
        )
    writer, effect = max(evidence["direct_writers"].items(), key=lambda item: item[1]["mean"])
    if patch and writer != "the heads":
        parts.append(f"The logits are written mainly by {writer} ({effect['mean']:.1f} nats), not by heads.")
    return " ".join(parts)
