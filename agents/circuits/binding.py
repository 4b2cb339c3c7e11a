"""Helper heads that tie each move to its node, so that a history head can find it later.

They act at the moves' own positions, so these interventions rerun whole transcripts.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from agents.circuits.anatomy import Head, recording
from agents.circuits.measures import HISTORY, Sample
from agents.circuits.probes import PARTLY_TRIED
from agents.inference.decoder import plain_states
from agents.reporting.intervals import ratio

ROWS_PER_PASS = 8


def binding_helpers(
    sample: Sample, *, below: int, top: int, min_attention: float, min_share: float
) -> list[dict[str, Any]]:
    """Heads under layer `below` that look from a move to the name before it, and whose loss matters.

    They are tried alone, and then together in case each covers for the others.
    """
    anatomy = sample.anatomy
    looks: list[Tensor] = []
    outputs: list[Tensor] = []

    def observe(where: tuple[Tensor, Tensor], names: Tensor, forward: Callable[[], Tensor]) -> Tensor:
        with (
            recording(
                anatomy.attentions,
                lambda _, out: (out[1][where[0], :, where[1]].float() * names[:, None]).sum(-1),
            ) as mass,
            recording(
                anatomy.projections, lambda inputs, _: anatomy.by_head(inputs[0])[where].float()
            ) as written,
        ):
            hidden = forward()
        looks.append(torch.stack(mass))
        outputs.append(torch.stack(written))
        return hidden

    intact = _history_effect(sample, observe)
    attention, means = torch.cat(looks, 1).mean(1), torch.cat(outputs, 1).mean(1)

    def lost(heads: Sequence[Head]) -> dict[str, Any]:
        def ablate(where: tuple[Tensor, Tensor], _: Tensor, forward: Callable[[], Tensor]) -> Tensor:
            with anatomy.replacing(heads, lambda: where, means.__getitem__):
                return forward()

        share = ratio(intact - _history_effect(sample, ablate), intact)
        return {"heads": list(heads), "job": "binds moves to their node", "share": share}

    suspects = [head for head in anatomy.heads if head[0] < below and attention[head] >= min_attention]
    suspects = sorted(suspects, key=lambda head: -attention[head])[:top]
    found = [result for head in suspects if (result := lost([head]))["share"]["low"] >= min_share]
    if not found and len(suspects) > 1:
        found = [result for result in [lost(sorted(suspects))] if result["share"]["low"] >= min_share]
    return found


def _history_effect(sample: Sample, around: Callable[..., Tensor]) -> Tensor:
    """Untried over tried logits. `around` wraps each pass, given the earlier moves and their names."""
    probes = sample.probes
    rows, logits = probes.rows(PARTLY_TRIED), probes.logits.clone()
    for start in range(0, len(rows), ROWS_PER_PASS):
        part = rows[start : start + ROWS_PER_PASS]
        ids = torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(probes.sequences[row]) for row in part], batch_first=True
        )
        cells, names = [], []
        for index, row in enumerate(part):
            words = probes.probes[row].words
            ends = torch.tensor([len(word.tokens) for word in words]).cumsum(0).tolist()
            for move in probes.probes[row].earlier_moves():
                cells.append((index, ends[move] - 1))
                names.append(
                    (torch.arange(ids.shape[1]) >= ends[move - 2])
                    & (torch.arange(ids.shape[1]) < ends[move - 1])
                )
        where = tuple(torch.tensor(cells, device=probes.device).unbind(1))
        hidden = around(
            where,
            torch.stack(names).to(probes.device),
            lambda ids=ids: plain_states(probes.policy.model, ids.to(probes.device)),
        )
        reads = (
            torch.tensor([len(probes.probes[row].ids) - 1 for row in part], device=probes.device)[:, None]
            + probes.offsets
        )
        logits[part] = probes.branch_logits(hidden[torch.arange(len(part))[:, None], reads])
    return sample.role_effect(probes.action_logits(logits), HISTORY)
