"""The set of heads that carries a role: picked on one sample, and measured on another."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from torch import Tensor

from agents.circuits.anatomy import Head
from agents.circuits.probe_set import Outputs
from agents.circuits.roles import ROLES, Pairs
from agents.circuits.schema import CurvePoint, Evidence, Patch
from agents.circuits.verdict import THRESHOLDS
from agents.reporting.intervals import Estimate, mean, ratio
from tree_tasks.game.streams import Stream

RANDOM_SETS = 3
TIE = 0.95
"""A head whose attribution is this part of a member's joins the set: to choose between them is arbitrary."""
MOST_PRUNED = 32


@dataclass
class Pick:
    ranking: list[Head]
    """Every head: the set, then the others that look at the fact, then the rest."""
    candidates: list[Head]
    heads: list[Head] = field(default_factory=list)
    relays: list[Head] = field(default_factory=list)
    """Heads that carry what the set does not, without looking at the fact."""
    backups: list[Head] = field(default_factory=list)


def above_chance(attention: Tensor, chance: Tensor) -> Tensor:
    """Of attention's means over probes."""
    return (attention * (1 - chance) >= THRESHOLDS.attention_odds * chance * (1 - attention)) & (chance > 0)


def attending_heads(pairs: Pairs, role: str) -> list[Head]:
    """The heads that look at the fact on either side of the pairs, by their attention on it."""
    best: dict[Head, float] = {}
    for probes in (pairs.probes, pairs.counterfactuals):
        for label in ROLES[role].targets:
            attention, chance = (
                each(label, ROLES[role].branch).mean(-1) for each in (probes.attention_on, probes.chance)
            )
            for layer, head in above_chance(attention, chance).nonzero().tolist():
                best[layer, head] = max(best.get((layer, head), 0), float((attention - chance)[layer, head]))
    return sorted(best, key=lambda head: -best[head])


def smallest_set(pairs: Pairs, among: Sequence[Head]) -> tuple[list[Head], list[Head]]:
    """The set, and all those heads by attribution. Attribution only orders them: real patching decides."""
    scores = pairs.attributions(among)
    ranking = sorted(among, key=lambda head: -scores[head])
    helpful = [head for head in ranking if scores[head] > 0]
    target = THRESHOLDS.completeness * min(pairs.faithfulness(helpful), 1)
    if target <= 0:
        return [], ranking
    size = 1 + bisect_left(
        range(1, len(helpful)), True, key=lambda n: pairs.faithfulness(helpful[:n]) >= target
    )
    chosen = helpful[:size]
    for head in reversed(helpful[: size if 1 < size <= MOST_PRUNED else 0]):
        fewer = [other for other in chosen if other != head]
        chosen = fewer if pairs.faithfulness(fewer) >= target else chosen
    return chosen + [head for head in helpful[size:] if scores[head] >= TIE * scores[chosen[-1]]], ranking


def pick(pairs: Pairs, role: str, donors: Outputs, top: int) -> Pick:
    everyone = pairs.probes.anatomy.heads
    looking = attending_heads(pairs, role)
    if mean(pairs.gap)["low"] < THRESHOLDS.gap:
        return Pick([], looking[:top])
    heads, ranking = smallest_set(pairs, looking)
    found = Pick([], ranking[:top], heads)
    if pairs.faithfulness(heads) < 1 - THRESHOLDS.helper_share:
        carriers, others = smallest_set(pairs, everyone)
        found.relays = [head for head in carriers if head not in looking]
        ranking = [*ranking[: len(heads)], *others]
    found.ranking = list(dict.fromkeys([*heads, *ranking, *everyone]))
    rest = pairs.without(heads, donors[:, : len(pairs.gap)])
    if heads and rest.gap.mean() >= THRESHOLDS.helper_share * pairs.gap.mean():
        found.backups, _ = smallest_set(
            rest, [head for head in attending_heads(rest, role) if head not in heads]
        )
    return found


def patch(pairs: Pairs, heads: Sequence[Head], gap: Tensor | None) -> Patch:
    noising, denoising = moved = pairs.moved(heads)
    weaker = moved[moved.mean(1).argmin()]

    def share(values: Tensor) -> Estimate | None:
        return None if gap is None else ratio(values, gap)

    return Patch(
        heads=list(heads),
        nats=mean(weaker),
        share=share(weaker),
        noising=share(noising),
        denoising=share(denoising),
    )


def confirm(pairs: Pairs, found: Pick, donors: Outputs, stream: Stream) -> Evidence:
    """The evidence for a pick, from games that had no part in it."""
    gap = pairs.gap if mean(pairs.gap)["low"] >= THRESHOLDS.gap else None
    backup = None
    if gap is not None and found.backups:
        backup = patch(pairs.without(found.heads, donors[:, : len(gap)]), found.backups, gap)
    takes_over = backup and backup["share"] and backup["share"]["mean"] >= THRESHOLDS.helper_share
    return Evidence(
        heads=found.heads,
        candidates=found.candidates,
        relays=found.relays,
        gap=mean(pairs.gap),
        patches=[patch(pairs, [head], gap) for head in found.candidates],
        group_patch=patch(pairs, found.heads, gap) if gap is not None and found.heads else None,
        relay_patch=patch(pairs, found.relays, gap) if gap is not None and found.relays else None,
        backup=backup if takes_over else None,
        faithfulness=_curve(pairs, found, stream) if gap is not None and found.ranking else None,
    )


def _curve(pairs: Pairs, found: Pick, stream: Stream) -> list[CurvePoint]:
    """The share that the top n heads carry, beside the mean and range of random sets of n."""
    everyone = found.ranking
    sizes = {2**power for power in range(len(everyone).bit_length())} | {len(found.heads) or 1, len(everyone)}

    def random_set(size: int) -> list[Head]:
        return [everyone[index] for index in stream.distinct(size, len(everyone))]

    def point(size: int) -> CurvePoint:
        shares = [pairs.faithfulness(random_set(size)) for _ in range(RANDOM_SETS)]
        top = patch(pairs, everyone[:size], pairs.gap)["share"]
        return {
            "size": size,
            "share": top,
            "random": fmean(shares),
            "random_range": [min(shares), max(shares)],
        }

    return list(map(point, sorted(sizes)))
