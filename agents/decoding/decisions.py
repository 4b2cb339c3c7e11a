"""A cheap gradient for a Llama in a chat, which runs the model again only where it made a choice.

The keys and values of all other tokens are taken as constants from sampling. So the states are exact
until the weights change, and the gradient leaves out what would flow through those tokens.
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor
from transformers import PreTrainedModel

from agents.decoding.llama import (
    Entries,
    LlamaDecoder,
    Queries,
    causal_mask,
    rotation_at,
    run_block,
    weights_of,
)
from agents.policies.trajectory import Batch, Trajectory


class DecisionCache:
    """What a decoder kept of the trajectories that it sampled. They are looked up by their token ids."""

    def __init__(self, decoder: LlamaDecoder, trajectories: Sequence[Trajectory]) -> None:
        decoder.finish(set(decoder.rows))
        self._first = decoder.keep_from or 0
        self._start = len(decoder.shared.tokens)
        self._shared = decoder.shared.entries[self._first :, :, :, : self._start]
        self._rows = {tuple(each.ids): decoder.finished[row] for row, each in enumerate(trajectories)}

    def states(self, model: PreTrainedModel, batch: Batch) -> Float[Tensor, "choice width"] | None:
        """None for a batch that was not sampled here."""
        if not all(ids in self._rows for ids in batch.id_rows()):
            return None
        rows = [self._rows[ids] for ids in batch.id_rows()]
        counts = batch.choice_mask.sum(1).tolist()
        positions = batch.positions[batch.choice_mask]
        by_row = positions.split(counts)
        masks = [causal_mask(model, each, int(each[-1]) + 1, torch.float32) for each in by_row]

        def attend(block: int, queries: Queries, fresh: Entries) -> Queries:
            parts = []
            owns = queries.float().split([len(mask) for mask in masks], 2)
            for row, at, mask, own, new in zip(
                rows, by_row, masks, owns, fresh.split(counts, 2), strict=True
            ):
                stored = row.entries[block, :, :, : mask.shape[1] - self._start]
                entries = torch.cat([self._shared[block], stored], 2).float().index_copy_(2, at, new.float())
                parts.append(F.scaled_dot_product_attention(own, entries[:1], entries[1:], mask))
            return torch.cat(parts, 2).to(queries.dtype)

        blocks = map(weights_of, model.model.layers[self._first :])
        rotation = rotation_at(model, positions)
        states = torch.stack(
            [row.inputs[at] for row, each in zip(rows, by_row, strict=True) for at in each.tolist()]
        )
        for block, weights in enumerate(blocks):
            with torch.autocast(
                "cpu", enabled=False
            ):  # On a CPU, attention's gradient is quickest in float32.
                states = run_block(
                    states, weights, rotation, partial(attend, block), model.config.rms_norm_eps
                )
        final: Tensor = model.model.norm(states)
        return final
