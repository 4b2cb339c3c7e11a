"""Batched decoding of growing transcripts with a stock model and a reused key-value cache.

Transcripts grow by different amounts, which leaves masked holes in the cache. Full attention does
not mind them. Windowed attention counts cache slots, so there the holes are squeezed out each turn.
"""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer

from tree_tasks.errors import InputError, first_line

Sequences = Mapping[int, Sequence[int]]
"""Whole token sequences by row. A row that is left out has finished for good."""

PREFILL_TOKENS = 2048
"""The most tokens in one forward pass, which bounds activation memory."""


def context_length(model: PreTrainedModel) -> int:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 20


def trunk_of(model: PreTrainedModel) -> PreTrainedModel:
    """The transformer below the output layer, looking through a PEFT wrapper."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    return model.model if model.base_model is model else model.base_model  # Llama 4 misnames its base.


def is_hooked(*modules: torch.nn.Module) -> bool:
    """Whether calling one of these modules would do more than run its class's `forward`."""
    every = torch.nn.modules.module
    return bool(every._global_forward_hooks or every._global_forward_pre_hooks) or any(
        each._forward_hooks or each._forward_pre_hooks or each._backward_hooks or "forward" in vars(each)
        for each in modules
    )


@contextmanager
def quickest_attention(device: torch.device) -> Iterator[None]:
    """Given a mask, transformers copies the cache for each head that shares it. A CPU needs no copy.

    On a GPU, cuDNN would build a plan for each new length, and nearly every pass has another.
    """
    name = "TRANSFORMERS_SDPA_FORCE_GQA"
    with ExitStack() as restore:
        if device.type == "cuda":
            restore.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
            torch.backends.cuda.enable_cudnn_sdp(False)
        if device.type == "cpu" and name not in os.environ:
            os.environ[name] = "1"
            restore.callback(os.environ.pop, name, None)
        yield


def plain_states(model: PreTrainedModel, ids: Tensor) -> Float[Tensor, "row token width"]:
    """Final hidden states, with no cache. Any padding must be on the right, where attention never looks."""
    with quickest_attention(ids.device):
        output = trunk_of(model)(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    states: Tensor = output[0]
    return states


class _PreallocatedLayer(DynamicLayer):
    """Appends in place. `DynamicLayer` copies everything each time; `StaticCache` misplaces windows."""

    _stores: list[Tensor]
    is_initialized: bool

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        start = self.get_seq_length()
        end = start + key_states.shape[-2]
        fresh = (key_states, value_states)
        if not self.is_initialized or end > self._stores[0].shape[-2]:
            self._stores = [
                new.new_empty(*new.shape[:2], end + end // 4 + 64, new.shape[-1]) for new in fresh
            ]
            if start:
                self._stores[0][:, :, :start], self._stores[1][:, :, :start] = self.keys, self.values
            self.is_initialized, self.device = True, key_states.device
        if self._stores[0].requires_grad or self._stores[1].requires_grad:  # The analysis takes gradients.
            self._stores = [store.detach() for store in self._stores]
        for store, new in zip(self._stores, fresh, strict=True):
            store[:, :, start:end] = new
        self.truncate(end)
        return self._stores[0][:, :, :end], self._stores[1][:, :, :end]

    def truncate(self, length: int) -> None:
        self.keys, self.values = (store[:, :, :length] for store in self._stores)

    def select_rows(self, rows: Tensor) -> None:
        length = self.get_seq_length()
        self._stores = [store.index_select(0, rows) for store in self._stores]
        self.truncate(length)

    def select_slots(self, slots: Tensor) -> None:
        for store in self._stores:
            index = slots[:, None, :, None].expand(-1, store.shape[1], -1, store.shape[3])
            store[:, :, : slots.shape[1]] = store.gather(2, index)
        self.truncate(slots.shape[1])


class Decoder:
    """Takes whole sequences each turn, and runs the model on what it has not seen of them.

    A sequence may also differ from its last version, as when a template rewrites earlier turns.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        self._model, self._device = model, model.device
        config = model.config.get_text_config()
        kinds = {*(getattr(config, "layer_types", None) or ()), *getattr(config, "attention_layers", ())}
        self._needs_contiguous = bool(
            kinds - {"full_attention", "global"} or getattr(config, "sliding_window", None)
        ) or config.model_type in ("mpt",)  # MPT's position bias also counts slots.
        self._context = context_length(model)
        self._reset()
        self.read: tuple[Tensor, Tensor] = (torch.empty(0), torch.empty(0))
        """The rows and columns, in the forward pass under way, whose outputs will be used."""
        self.written: tuple[list[int], Tensor, Tensor] = ([], *self.read)
        """Its rows (none for a prefix that all share), its tokens' positions, and which are no padding."""
        self.states = torch.empty(0)
        """The hidden states behind the last `logits`."""

    def _reset(self) -> None:
        self._cache = Cache(layer_class_to_replicate=_PreallocatedLayer)
        self._seen: dict[int, list[int]] = {}
        self._mask = torch.zeros(0, 0, dtype=torch.bool, device=self._device)

    def fork(self, rows: list[int] | None = None) -> "Decoder":
        """Another decoder that has seen the same of these rows, or of all, for sequences that begin alike."""
        other = copy.copy(self)
        rows = rows or list(self._seen)
        other._cache = copy.copy(self._cache)
        other._cache.layers = list(map(copy.copy, self._cache.layers))
        other._select([list(self._seen).index(row) for row in rows])
        other._seen = {row: self._seen[row] for row in rows}
        return other

    def having_read(self, sequences: Sequences) -> "Decoder":
        """A fork that has read these, one at a time. Long rows of different lengths then need no padding."""
        joined, alone = Decoder(self._model), Decoder(self._model)
        joined._seen = {row: list(tokens) for row, tokens in sequences.items()}
        width = max(map(len, sequences.values()))
        joined._mask = self._mask.new_zeros(len(sequences), width)
        # In this order, a row shares as much as it can with the one before.
        for slot, (row, tokens) in sorted(enumerate(joined._seen.items()), key=lambda each: each[1][1]):
            alone = self.fork([row]) if self._seen else alone
            alone.hidden({row if self._seen else 0: tokens})
            joined._mask[slot, -len(tokens) :] = True
            for number, layer in enumerate(alone._cache.layers):
                states = [each[0][:, alone.mask[0]] for each in (layer.keys, layer.values)]
                if number == len(joined._cache.layers):
                    blanks = (
                        each.new_zeros(len(sequences), len(each), width, each.shape[-1]) for each in states
                    )
                    joined._cache.update(*blanks, number)
                filled = joined._cache.layers[number]
                filled.keys[slot, :, -len(tokens) :], filled.values[slot, :, -len(tokens) :] = states
        return joined

    @property
    def mask(self) -> Bool[Tensor, "row slot"]:
        """Which cache slots hold each row's tokens, in order."""
        return self._mask

    def hidden(
        self, sequences: Sequences, counts: Sequence[int] | None = None
    ) -> Float[Tensor, "position width"]:
        """Final hidden states at the last `counts[i]` tokens of each sequence, which are always run anew."""
        counts = counts or [1] * len(sequences)
        return self._hidden(self._unseen(sequences, counts), counts)

    def logits(
        self, sequences: Sequences, counts: Sequence[int], earlier: Sequence[Tensor] = ()
    ) -> Float[Tensor, "position vocabulary"]:
        """Logits at the last `counts[i]` tokens of each sequence, one row after another.

        Those of `earlier` hidden states come first: the output layer is read from memory only once.
        """
        inputs = self._inputs(self._unseen(sequences, counts), counts)
        logits: Tensor = self._through_head(inputs, earlier).logits[0]
        return logits.float()

    def _through_head(self, inputs: dict[str, Any], earlier: Sequence[Tensor]) -> Any:
        def only_read(_: object, hidden: tuple[Tensor]) -> tuple[Tensor]:
            self.states = torch.cat([*earlier, hidden[0][self.read]])
            return (self.states[None],)

        # A hook, not a call of the layer, so that the model's own scaling of logits still applies.
        head = self._model.get_output_embeddings()
        with head.register_forward_pre_hook(only_read, prepend=True), quickest_attention(self._device):
            return self._model(**inputs)

    def _hidden(self, chunks: list[Sequence[int]], counts: Sequence[int]) -> Tensor:
        with quickest_attention(self._device):
            hidden: Tensor = trunk_of(self._model)(**self._inputs(chunks, counts))[0]
        return hidden[self.read]

    def _unseen(self, sequences: Sequences, counts: Sequence[int]) -> list[Sequence[int]]:
        """Bring the cache in line with the sequences, and return what is left to run."""
        if self._seen:
            self._keep(list(sequences))
        else:
            self._share_prefix(sequences, counts)
        kept = [
            min(common_length(self._seen[row], tokens), len(tokens) - count)
            for (row, tokens), count in zip(sequences.items(), counts, strict=True)
        ]
        self._mask &= self._mask.cumsum(1) <= torch.tensor(kept, device=self._device)[:, None]
        chunks = [tokens[length:] for tokens, length in zip(sequences.values(), kept, strict=True)]
        if max(kept) + max(map(len, chunks)) > self._context:
            self._reset()
            self._mask = self._mask.new_zeros(len(sequences), 0)
            chunks = list(sequences.values())
        self._seen = {row: list(tokens) for row, tokens in sequences.items()}
        width = max(PREFILL_TOKENS // len(chunks), 2 * max(counts), 8)
        while (
            self._mask.shape[1] + max(map(len, chunks)) <= self._context and max(map(len, chunks)) > 2 * width
        ):
            cuts = [min(width, len(chunk) - count) for chunk, count in zip(chunks, counts, strict=True)]
            self._hidden([chunk[:cut] for chunk, cut in zip(chunks, cuts, strict=True)], [0] * len(chunks))
            chunks = [chunk[cut:] for chunk, cut in zip(chunks, cuts, strict=True)]
        return chunks

    def _share_prefix(self, sequences: Sequences, counts: Sequence[int]) -> None:
        """Run what all rows begin with, usually the rules, once."""
        heads = [
            list(tokens[: len(tokens) - count])
            for tokens, count in zip(sequences.values(), counts, strict=True)
        ]
        prefix = min(heads)[: common_length(min(heads), max(heads))]
        self._mask = self._mask.new_zeros(1, 0)
        if prefix:
            self._hidden([prefix], [0])
        self._select([0] * len(sequences))
        self._seen = dict.fromkeys(sequences, prefix)

    def _keep(self, rows: list[int]) -> None:
        if rows != list(self._seen):
            slot_of = {row: slot for slot, row in enumerate(self._seen)}
            self._select([slot_of[row] for row in rows])

    def _select(self, slots: list[int]) -> None:
        index = torch.tensor(slots, device=self._device)
        self._mask = self._mask[index]
        for layer in self._cache.layers:
            layer.select_rows(index)

    def _squeeze(self, incoming: int) -> None:
        """Drop trailing holes, and all other holes where they would be wrong or wasteful."""
        if not self._mask.numel():
            return
        used = self._mask.any(0).nonzero()
        width = int(used[-1]) + 1 if len(used) else 0
        self._mask = mask = self._mask[:, :width]
        for layer in self._cache.layers:
            layer.truncate(width)
        longest = int(mask.sum(1).max())
        has_holes = bool((mask[:, :-1] & ~mask[:, 1:]).any())
        if (has_holes and self._needs_contiguous) or width > min(2 * longest, self._context - incoming):
            slots = mask.int().argsort(dim=1, stable=True)[:, width - longest :]
            self._mask = mask.gather(1, slots)
            for layer in self._cache.layers:
                layer.select_slots(slots)

    def _inputs(self, chunks: list[Sequence[int]], counts: Sequence[int]) -> dict[str, Any]:
        width = max(map(len, chunks))
        self._squeeze(width)
        ids = torch.tensor([[*chunk, *[0] * (width - len(chunk))] for chunk in chunks], device=self._device)
        lengths = torch.tensor([len(chunk) for chunk in chunks], device=self._device)[:, None]
        columns = torch.arange(width, device=self._device)
        real = columns < lengths
        positions = (self._mask.sum(1, keepdim=True) + columns) * real
        self._mask = torch.cat([self._mask, real], dim=1)
        wanted = real & (columns >= lengths - torch.tensor(counts, device=self._device)[:, None])
        rows, read = wanted.nonzero(as_tuple=True)
        self.read = (rows, read)
        self.written = (list(self._seen), positions, real)
        return {
            "input_ids": ids,
            "attention_mask": self._mask.long(),
            "position_ids": positions,
            "cache": self._cache,
            "use_cache": True,
        }


def common_length(old: Sequence[int], new: Sequence[int]) -> int:
    if new[: len(old)] == old:
        return len(old)
    return next(
        (index for index, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), min(len(old), len(new))
    )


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
