"""Picking heads on one sample, testing them on another, and the verdict. docs/circuits.md states the rule."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from agents.circuits.anatomy import Head, head_name
from agents.circuits.measures import HISTORY, ROLE_ERROR, ROLE_TARGET, Sample
from agents.circuits.probes import EXHAUSTED
from agents.reporting.intervals import mean, ratio
from tree_tasks.rules import UP


@dataclass(frozen=True)
class Thresholds:
    plays: float = 0.5
    """Success at which a model counts as able to play."""
    screen: float = 0.02
    """Attention on a role's target below which a head is not even a candidate."""
    attention: float = 0.2
    """Attention on the target that a named head needs."""
    gap: float = 1.0
    """Nats by which the decision must follow the changed fact."""
    head_share: float = 0.1
    """The part of that gap which one named head must carry."""
    group_share: float = 0.5
    """The part which the named heads must carry together."""
    error: float = 0.05
    """How much more ablation must raise the predicted error than its control does."""
    helper_share: float = 0.25


THRESHOLDS = Thresholds()


@dataclass
class Pick:
    candidates: list[Head]
    named: list[Head]
    relays: list[Head]
    """Heads that carry the fact without looking at it."""

    @property
    def tested(self) -> list[Head]:
        return self.named or self.candidates[:1]


def pick_heads(sample: Sample, role: str, top: int) -> Pick:
    """Screen all heads by attention and by direct effect, then patch the best `top` one at a time."""
    mass, uniform = sample.attention(ROLE_TARGET[role])
    looks = mass.mean(-1)
    excess, writes = looks - uniform.mean(-1)[:, None], sample.role_effect(sample.direct, role).mean(-1)
    heads = [head for head in sample.anatomy.heads if looks[head] >= THRESHOLDS.screen]
    rankings = (sorted(heads, key=lambda head: -writes[head]), sorted(heads, key=lambda head: -excess[head]))
    candidates = list(dict.fromkeys(head for pair in zip(*rankings, strict=True) for head in pair))[:top]
    gap = mean(sample.gap(role))
    if gap["low"] < THRESHOLDS.gap:
        return Pick(candidates, [], [])
    writers = sorted(sample.anatomy.heads, key=lambda head: -writes[head])[:top]
    carriers = [
        head
        for head in sorted({*candidates, *writers})
        if sample.patched([head], role).mean() >= THRESHOLDS.head_share * gap["mean"]
    ]
    intact = sample.errors(sample.probes.logits)[ROLE_ERROR[role]].mean()

    def needed(head: Head) -> bool:
        """Counterfactuals cannot be made at exhausted nodes, so patching misses a head that works there."""
        ablated = sample.errors(sample.ablated([head], sample.means))[ROLE_ERROR[role]].mean()
        return bool(ablated - intact >= THRESHOLDS.error)

    lookers = [head for head in sorted({*candidates, *carriers}) if looks[head] >= THRESHOLDS.attention]
    named = [head for head in lookers if head in carriers or needed(head)]
    return Pick(candidates, named, [head for head in carriers if head not in named])


def confirm(sample: Sample, role: str, pick: Pick, means: Tensor, seed: int) -> dict[str, Any]:
    """The causal evidence for a role, from episodes that had no part in the pick."""
    gaps = sample.gap(role)
    gap = mean(gaps)
    follows = gap["low"] >= THRESHOLDS.gap

    def patch(heads: Sequence[Head]) -> dict[str, Any]:
        moved = sample.patched(heads, role)
        return {"heads": list(heads), "nats": mean(moved), "share": ratio(moved, gaps) if follows else None}

    singles = [patch([head]) for head in dict.fromkeys([*pick.named, *pick.relays, *pick.candidates])]
    group, extra_error = None, None
    if pick.named:
        group = patch(pick.named)
        ablated, control = (
            sample.errors(sample.ablated(pick.named, means, control_seed=s))[ROLE_ERROR[role]]
            for s in (None, seed)
        )
        extra_error = mean(ablated - control)
    established = bool(
        follows
        and group
        and extra_error
        and group["share"]["low"] >= THRESHOLDS.group_share
        and extra_error["low"] >= THRESHOLDS.error
    )
    writers = {"the heads": mean(sample.role_effect(sample.direct, role).sum((0, 1)))}
    writers |= {
        f"the MLP of layer {layer}": mean(effect)
        for layer, effect in enumerate(sample.role_effect(sample.probes.mlp_effects(), role))
    }
    return {
        "established": established,
        "heads": pick.named,
        "candidates": pick.candidates,
        "relays": pick.relays,
        "gap": gap,
        "patches": singles,
        "group_patch": group,
        "error_beyond_control": extra_error,
        "direct_writers": writers,
    }


def exhaustion_heads(sample: Sample, history: dict[str, Any], means: Tensor) -> list[dict[str, Any]]:
    """History heads that say little about which child was tried, but are needed at exhausted nodes."""
    probes, found = sample.probes, []
    rows = probes.rows(EXHAUSTED)
    for patch in history["patches"] if rows else ():
        if (
            patch["heads"][0] in history["heads"]
            and patch["share"]
            and patch["share"]["high"] < THRESHOLDS.group_share
        ):
            intact, ablated = (
                probes.log_probs(logits)[rows, UP].exp()
                for logits in (probes.logits, sample.ablated(patch["heads"], means))
            )
            share = ratio(intact - ablated, intact)
            if share["low"] >= THRESHOLDS.helper_share:
                found.append(
                    {
                        "heads": patch["heads"],
                        "job": "mainly marks exhausted nodes, for which the paper has no head",
                        "share": share,
                    }
                )
    return found


def verdict(roles: dict[str, dict[str, Any]], plays: bool) -> str:
    established = [role["established"] for role in roles.values()]
    return "found" if plays and all(established) else "partial" if any(established) else "absent"


def explain(role: str, evidence: dict[str, Any]) -> str:
    """One role's result in plain words."""
    fact = "which children were tried" if role == HISTORY else "the current status"
    title, gap = role.capitalize(), evidence["gap"]
    names = " and ".join(map(head_name, evidence["heads"]))
    if gap["low"] < THRESHOLDS.gap:
        return (
            f"{title}: not present. Changing {fact} moves the decision by {gap['mean']:z.2f} nats in DFS's "
            f"direction, short of the {THRESHOLDS.gap:g} needed with confidence."
        )
    writer, effect = max(evidence["direct_writers"].items(), key=lambda item: item[1]["mean"])
    indirect = (
        ""
        if writer == "the heads"
        else (
            f" The logits themselves are written mainly by {writer} ({effect['mean']:.1f} nats), not by a "
            "head."
        )
    )
    if not names:
        return (
            f"{title}: the decision follows {fact} ({gap['mean']:.1f} nats), but no single head both looks "
            f"at that fact and carries it.{indirect}"
        )
    error = ROLE_ERROR[role].replace("_", " ")
    return (
        f"{title}: {names}{'' if evidence['established'] else ', short of the thresholds'}. Patched from a "
        f"transcript that differs in {fact}, "
        f"{'they carry' if ' ' in names else 'it carries'} {evidence['group_patch']['share']['mean']:.0%} "
        "of the change in the decision. "
        f"Ablation makes '{error}' {evidence['error_beyond_control']['mean']:z.2f} more likely than a "
        f"random disturbance of the same size does.{indirect}"
    )
