"""Which decoder gives a model's own logits, and a slower one for models that cannot share a padded cache.

Those are hybrid and state-space models, Llama 4 and models with LongRoPE. They run one episode at a time.
"""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from agents.decoding.decoder import Decoder, Sequences, trunk_of
from tree_tasks.errors import InputError, first_line

_CHECKED: WeakKeyDictionary[PreTrainedModel, type[Decoder]] = WeakKeyDictionary()


class RowDecoder(Decoder):
    """Runs each row alone, with the model's own cache, as `generate` does.

    A recurrent state cannot be wound back, so the cache only serves a sequence that grew by one token.
    """

    def _reset(self) -> None:
        self._rows: dict[int, tuple[list[int], object]] = {}
        self._switch = _rotary_switch(self._model.config.get_text_config())

    def hidden(
        self, sequences: Sequences, counts: Sequence[int] | None = None
    ) -> Float[Tensor, "position width"]:
        self.logits(sequences, counts or [1] * len(sequences))
        return self.states

    def logits(
        self, sequences: Sequences, counts: Sequence[int], earlier: Sequence[Tensor] = ()
    ) -> Float[Tensor, "position vocabulary"]:
        self._rows = {row: kept for row, kept in self._rows.items() if row in sequences}
        logits, states = [], []
        for (row, tokens), count in zip(sequences.items(), counts, strict=True):
            if count:
                seen, cache = self._rows.get(row, ([], None))
                if count > 1 or list(tokens[:-1]) != seen or len(seen) == self._switch:
                    seen = []
                    cache = None
                ids = torch.tensor([tokens[len(seen) :]], device=self._device)
                self.read = (
                    ids.new_zeros(count),
                    torch.arange(-count, 0, device=self._device) + ids.shape[1],
                )
                output = self._through_head({"input_ids": ids, "cache": cache, "use_cache": True}, earlier)
                self._rows[row] = (list(tokens), output.cache)
                earlier = ()
                logits.append(output.logits[0].float())
                states.append(self.states)
        self.states = torch.cat(states)
        return torch.cat(logits)


def _rotary_switch(config: PreTrainedConfig) -> int | None:
    """LongRoPE gives every position other frequencies once a text passes this length."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


def decoder_class(model: PreTrainedModel) -> type[Decoder]:
    """The config decides where a short check would pass, and a long transcript go wrong."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    alone = kinds or _rotary_switch(config) or getattr(config, "attn_temperature_tuning", False)
    return _CHECKED.get(trunk_of(model), RowDecoder if alone else Decoder)


@torch.no_grad()
def check_cache(model: PreTrainedModel) -> None:
    """Settle on a decoder that gives the logits of a plain forward pass, or refuse the model."""
    ids = torch.tensor([[1, 5, 4, 3, 2]], device=model.device)
    plain = model(ids, attention_mask=torch.ones_like(ids)).logits[0, -1].float().softmax(-1)
    cause = "give other logits with a cache"
    for kind in dict.fromkeys([decoder_class(model), RowDecoder]):
        try:
            decoder = kind(model)
            decoder.logits({0: [1, 2, 3, 4, 5], 1: [1, 5]}, [1, 1])
            decoder.logits({0: [1, 2, 3, 4, 5, 6], 1: [1, 5, 4, 3]}, [1, 1])
            cached = decoder.logits({1: [1, 5, 4, 3, 2]}, [1])[0].softmax(-1)
        except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
            cause = f"need another kind of cache ({first_line(error)})"
            continue
        if (cached - plain).abs().sum() <= (1e-3 if model.dtype == torch.float32 else 0.5):
            _CHECKED[trunk_of(model)] = kind
            return
    raise InputError(
        f"{model.config.model_type} models {cause}; use `transformers serve` and base_url instead."
    )
