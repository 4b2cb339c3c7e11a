"""What a model's frozen lower layers gave while it sampled, so that the loss need not run them again."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel

from agents.decoding.decoder import Decoder
from agents.decoding.passes import blocks_of, last_mlp_only_at
from agents.trajectory import Batch, Trajectory


class FrozenStates:
    """They are looked up by a row's token ids, so they cannot be out of date."""

    def __init__(self) -> None:
        self._by_ids: dict[tuple[int, ...], Float[Tensor, "token width"]] = {}

    @contextmanager
    def keeping(
        self, model: PreTrainedModel, block: int, decoder: Decoder, trajectories: Sequence[Trajectory]
    ) -> Iterator[None]:
        """Keep the input of that block for the `trajectories` that are there when the context ends."""
        passes: list[tuple[list[int], Tensor, Tensor, Tensor]] = []
        frozen = [weight for weight in model.parameters() if not weight.requires_grad]

        def keep(_: nn.Module, inputs: tuple[Tensor]) -> None:
            passes.append((*decoder.written, inputs[0]))

        self._by_ids = {}
        with (
            blocks_of(model)[block].register_forward_pre_hook(keep),
            last_mlp_only_at(model, lambda: decoder.read),
        ):
            try:
                for weight in frozen:  # Autocast keeps only a trainable weight's cast from pass to pass.
                    weight.requires_grad_(True)
                yield
            finally:
                for weight in frozen:
                    weight.requires_grad_(False)
        length = 1 + max(int(positions.max()) for _, positions, _, _ in passes)
        kept = passes[0][-1].new_zeros(len(trajectories), length, passes[0][-1].shape[-1])
        for rows, positions, real, states in passes:
            slots, columns = real.nonzero(as_tuple=True)
            owners = torch.tensor(rows, device=kept.device)[slots] if rows else slice(None)
            kept[owners, positions[slots, columns]] = states[slots, columns]
        self.keep(trajectories, kept)

    def keep(self, trajectories: Sequence[Trajectory], rows: Iterable[Tensor]) -> None:
        self._by_ids = {
            tuple(each.ids): row[: len(each.ids)] for each, row in zip(trajectories, rows, strict=True)
        }

    def of(self, batch: Batch) -> Float[Tensor, "row token width"] | None:
        if not self._by_ids:
            return None
        keys = batch.id_rows()
        if not all(key in self._by_ids for key in keys):
            return None
        return pad_sequence([self._by_ids[key] for key in keys], batch_first=True)
