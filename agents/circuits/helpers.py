"""Heads with jobs that the paper's model does not need. They are picked and tested apart."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from agents.circuits.anatomy import Head, recording
from agents.circuits.engine import intervening
from agents.circuits.measures import Sample
from agents.circuits.probe_set import ProbeSet
from agents.circuits.probes import EXHAUSTED
from agents.circuits.roles import Pairs
from agents.circuits.schema import Helper
from agents.circuits.sets import above_chance
from agents.decoding.decoder import plain_states
from agents.reporting.intervals import ratio
from tree_tasks.game.moves import UP

MOST_TOKENS = 6000
"""Binding is tested on whole transcripts, so on only as many probes as make this many tokens."""


def exhaustion_loss(sample: Sample, head: Head, seed: int) -> Helper | None:
    """The part of `up` at exhausted nodes that ablating the head costs. Patching cannot see that."""
    probes = sample.probes
    if not (rows := probes.rows(EXHAUSTED)):
        return None
    intact, ablated = (
        each[rows, UP].exp() for each in (probes.log_probs, probes.to_log_probs(sample.ablated([head], seed)))
    )
    job = "marks exhausted nodes, for which the paper has no head"
    return {"heads": [head], "job": job, "share": ratio(intact - ablated, intact)}


def binding_suspects(probes: ProbeSet, below: int, top: int) -> tuple[list[Head], Tensor]:
    """Heads under that layer which look from a move to the name before it, and all heads' outputs there."""
    anatomy = probes.anatomy
    looks = []
    chances = []
    outputs = []
    for _, ids, moves, names in _transcripts(probes):
        with (
            anatomy.showing_attention(),
            recording(anatomy.attentions, partial(_weights_at, moves)) as weights,
            recording(anatomy.projections, lambda given, _: anatomy.by_head(given[0])[0]) as written,
        ):
            plain_states(anatomy.model, ids)
        behind = moves[:, None] - torch.arange(ids.shape[1], device=ids.device)
        windows = torch.tensor([anatomy.window(layer) or 1 << 30 for layer in range(anatomy.layers)]).to(
            behind
        )
        visible = (behind >= 0) & (behind < windows[:, None, None])
        looks.append((torch.stack(weights) * names).sum(-1))
        chances.append(((visible * names).sum(-1) / visible.sum(-1))[:, None])
        outputs.append(torch.stack(written)[:, moves])
    attention, chance = (torch.cat(each, -1).mean(-1) for each in (looks, chances))
    suspects = [head for head in anatomy.heads if head[0] < below and above_chance(attention, chance)[head]]
    return sorted(sorted(suspects, key=lambda head: -attention[head])[:top]), torch.cat(outputs, 1)


def binding_loss(pairs: Pairs, heads: Sequence[Head], donors: Tensor) -> Helper:
    """The part of the history gap that is lost when, at this node's moves, they speak of other nodes."""
    anatomy = pairs.probes.anatomy
    metrics = []
    count = min(len(list(_transcripts(each))) for each in (pairs.probes, pairs.counterfactuals))
    for probes in (pairs.probes, pairs.counterfactuals):
        logits = probes.logits.clone()
        for row, ids, moves, _ in list(_transcripts(probes))[:count]:
            source = donors[:, (2 * row + torch.arange(len(moves))) % donors.shape[1]]
            where: Any = partial(tuple, (torch.zeros_like(moves), moves))
            with intervening(anatomy, anatomy.mask(heads), where, source.__getitem__):
                hidden = plain_states(anatomy.model, ids)
            logits[row] = probes.branch_logits(hidden[:, probes.offsets[row]], slice(row, row + 1))[0]
        metrics.append(pairs.metric(probes.to_log_probs(logits))[:count])
    lost = pairs.gap[:count] - (metrics[0] - metrics[1])
    return {"heads": list(heads), "job": "binds moves to their node", "share": ratio(lost, pairs.gap[:count])}


def _weights_at(moves: Tensor, _: object, output: Any) -> Any:
    return output[1][0, :, moves].float()


def _transcripts(probes: ProbeSet) -> Iterator[tuple[int, Tensor, Tensor, Tensor]]:
    """A probe's row and ids, where its earlier moves say which child, and which tokens name their node."""
    tokens = 0
    for row, probe in enumerate(probes.probes):
        ids = torch.tensor([probes.sequences[row]], device=probes.device)
        if (tokens := tokens + ids.shape[1]) > MOST_TOKENS and row >= 4:
            return
        lengths = torch.tensor([len(span.tokens) for span in probe.spans])
        starts = lengths.cumsum(0) - lengths
        moves = probe.labelled("earlier_moves")
        named = {span.turn: index for index, span in enumerate(probe.spans) if span.kind == "name"}
        names = torch.zeros(len(moves), ids.shape[1], device=probes.device)
        for number, move in enumerate(moves):
            if (name := named.get(probe.spans[move].turn)) is not None:  # An interface need not show it.
                names[number, starts[name] : starts[name] + lengths[name]] = 1
        turns = [probe.rendering.turns[probe.spans[move].turn] for move in moves]
        stems = torch.tensor([len(probes.policy.table.trie_of(turn.calls)[0].stem) for turn in turns])
        yield row, ids, (starts[moves] + stems).to(probes.device), names
