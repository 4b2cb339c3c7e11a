"""Batched decoding of growing transcripts with a stock model and a reused key-value cache.

Transcripts grow by different amounts, which leaves masked holes in the cache. Full attention does
not mind them. Windowed attention counts cache slots, so there the holes are squeezed out each turn.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Bool, Float
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.cache_utils import Cache, DynamicLayer
from transformers.utils import ModelOutput

from agents.rendering.base import common_length
from tree_tasks.errors import InputError, first_line

Sequences = Mapping[int, Sequence[int]]
"""Whole token sequences by row. A row that is left out loses its cache."""

PREFILL_TOKENS = 2048
"""The most tokens in one forward pass, which bounds activation memory."""


def context_length(model: PreTrainedModel) -> int:
    """Return how many tokens the model can read, or about a million if its config sets no limit."""
    return getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 20


def trunk_of(model: PreTrainedModel) -> PreTrainedModel:
    """Return the transformer below the output layer, looking through a PEFT wrapper."""
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    return model.model if model.base_model is model else model.base_model  # Llama 4 misnames its base.


def is_hooked(*modules: torch.nn.Module) -> bool:
    """Whether calling one of these modules would do more than run its class's `forward`."""
    shared = torch.nn.modules.module
    if shared._global_forward_hooks or shared._global_forward_pre_hooks:
        return True
    return any(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or "forward" in vars(module)
        for module in modules
    )


def shared_prefix(sequences: Sequences, counts: Sequence[int]) -> list[int]:
    """Return the tokens that all sequences begin with, short of the last `counts[i]` of each."""
    heads = [list(ids[: len(ids) - count]) for ids, count in zip(sequences.values(), counts, strict=True)]
    return min(heads)[: common_length(min(heads), max(heads))]


@contextmanager
def quickest_attention(device: torch.device) -> Iterator[None]:
    """Turn off two slow paths of attention for a while, neither of which changes a result.

    Given a mask, transformers copies the cache for each head that shares it, which a CPU does not need.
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
    """Return the final hidden states of a forward pass with no cache. Any padding must be on the right."""
    with quickest_attention(ids.device):
        output = trunk_of(model)(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    states: Tensor = output[0]
    return states


class _PreallocatedLayer(DynamicLayer):
    """One layer's key-value cache, which appends in place.

    `DynamicLayer` copies everything each time, and `StaticCache` misplaces windows.
    """

    _stores: list[Tensor]
    is_initialized: bool

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: object, **__: object
    ) -> tuple[Tensor, Tensor]:
        """Append new keys and values, growing the storage if it is full, and return all so far."""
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
        """Keep only the first `length` slots of each row."""
        self.keys, self.values = (store[:, :, :length] for store in self._stores)

    def select_rows(self, rows: Tensor) -> None:
        """Keep these rows, in this order. One that is named twice is copied."""
        length = self.get_seq_length()
        self._stores = [store.index_select(0, rows) for store in self._stores]
        self.truncate(length)

    def select_slots(self, slots: Tensor) -> None:
        """Keep in each row only the slots that its row of `slots` names, moved to the front."""
        for store in self._stores:
            index = slots[:, None, :, None].expand(-1, store.shape[1], -1, store.shape[3])
            store[:, :, : slots.shape[1]] = store.gather(2, index)
        self.truncate(slots.shape[1])


class Decoder:
    """A model with a key-value cache. It takes whole sequences each turn, and runs only what is new.

    A sequence may also differ from its last version, as when a template rewrites earlier turns.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        """Start an empty cache, and note the model's context length and if its cache may have holes."""
        self._model, self._device = model, model.device
        config = model.config.get_text_config()
        kinds = {*(getattr(config, "layer_types", None) or ()), *getattr(config, "attention_layers", ())}
        has_windows = kinds - {"full_attention", "global"} or getattr(config, "sliding_window", None)
        self._needs_contiguous = bool(has_windows) or config.model_type == "mpt"  # Its bias counts slots.
        self._context = context_length(model)
        self._reset()
        self.read: tuple[Tensor, Tensor] = (torch.empty(0), torch.empty(0))
        """The rows and columns, in the forward pass under way, whose outputs will be used."""
        self.written: tuple[list[int], Tensor] = ([], torch.empty(0))
        """The rows that this pass is for, and its tokens' positions in them, with -1 for padding."""
        self.states = torch.empty(0)
        """The hidden states behind the last `logits`."""

    def _reset(self) -> None:
        """Empty the cache."""
        self._cache = Cache(layer_class_to_replicate=_PreallocatedLayer)
        self._seen: dict[int, list[int]] = {}
        self.mask: Bool[Tensor, "row slot"] = torch.zeros(0, 0, dtype=torch.bool, device=self._device)
        """Which cache slots hold each row's tokens, in order."""

    def hidden(
        self, sequences: Sequences, counts: Sequence[int] | None = None
    ) -> Float[Tensor, "position width"]:
        """Return the final hidden states at the last `counts[i]` tokens of each sequence, always run anew."""
        counts = counts or [1] * len(sequences)
        return self._run_trunk(self._unseen_tokens(sequences, counts), counts)

    def logits(self, sequences: Sequences, counts: Sequence[int]) -> Float[Tensor, "position vocabulary"]:
        """Return the logits at the last `counts[i]` tokens of each sequence, one row after another."""
        inputs = self._model_inputs(self._unseen_tokens(sequences, counts), counts)
        logits: Tensor = self._run_with_head(inputs).logits[0]
        return logits.float()

    def _run_with_head(self, inputs: dict[str, object]) -> ModelOutput:
        """Run the whole model and return its output, with logits only for the positions in `read`.

        The hidden states at those positions are kept in `states`.
        """

        def only_read(_: object, hidden: tuple[Tensor]) -> tuple[Tensor]:
            self.states = hidden[0][self.read]
            return (self.states[None],)

        # A hook, not a call of the layer, so that the model's own scaling of logits still applies.
        head = self._model.get_output_embeddings()
        with head.register_forward_pre_hook(only_read, prepend=True), quickest_attention(self._device):
            return self._model(**inputs)

    def _run_trunk(self, chunks: list[Sequence[int]], counts: Sequence[int]) -> Tensor:
        """Append each row's chunk to the cache, and return the states at its last `counts[i]` tokens."""
        with quickest_attention(self._device):
            hidden: Tensor = trunk_of(self._model)(**self._model_inputs(chunks, counts))[0]
        return hidden[self.read]

    def _unseen_tokens(self, sequences: Sequences, counts: Sequence[int]) -> list[Sequence[int]]:
        """Cut the cache to what the sequences still begin with, and return each row's tokens left to run.

        Those include its last `counts[i]`. Absent rows are dropped, a new row restarts the whole cache, and
        the start of a long remainder is run here already.
        """
        if sequences.keys() - self._seen.keys():
            self._start_anew(sequences, counts)
        elif list(sequences) != list(self._seen):
            self._select_rows([list(self._seen).index(row) for row in sequences])
        kept = [
            min(common_length(self._seen[row], tokens), len(tokens) - count)
            for (row, tokens), count in zip(sequences.items(), counts, strict=True)
        ]
        self.mask &= self.mask.cumsum(1) <= torch.tensor(kept, device=self._device)[:, None]
        chunks = [tokens[length:] for tokens, length in zip(sequences.values(), kept, strict=True)]
        if max(kept) + max(map(len, chunks)) > self._context:
            self._reset()
            self.mask = self.mask.new_zeros(len(sequences), 0)
            chunks = list(sequences.values())
        self._seen = {row: list(tokens) for row, tokens in sequences.items()}
        return self._prefill(chunks, counts)

    def _prefill(self, chunks: list[Sequence[int]], counts: Sequence[int]) -> list[Sequence[int]]:
        """Run the beginnings of long chunks in passes of `PREFILL_TOKENS`, and return the rest."""
        width = max(PREFILL_TOKENS // len(chunks), 2 * max(counts), 8)
        while 2 * width < max(map(len, chunks)) <= self._context - self.mask.shape[1]:
            cuts = [min(width, len(chunk) - count) for chunk, count in zip(chunks, counts, strict=True)]
            self._run_trunk([chunk[:cut] for chunk, cut in zip(chunks, cuts, strict=True)], [0] * len(chunks))
            chunks = [chunk[cut:] for chunk, cut in zip(chunks, cuts, strict=True)]
        return chunks

    def _start_anew(self, sequences: Sequences, counts: Sequence[int]) -> None:
        """Empty the cache, and run what all rows begin with, usually the rules, once for all of them."""
        self._reset()
        prefix = shared_prefix(sequences, counts)
        self._seen = dict.fromkeys(sequences, prefix)
        self.mask = self.mask.new_zeros(1, 0)
        if prefix:
            self._run_trunk([prefix], [0])
        self._select_rows([0] * len(sequences))

    def _select_rows(self, slots: list[int]) -> None:
        """Keep these rows of the cache, in this order."""
        index = torch.tensor(slots, device=self._device)
        self.mask = self.mask[index]
        for layer in self._cache.layers:
            layer.select_rows(index)

    def _squeeze(self, incoming: int) -> None:
        """Drop the cache's trailing masked slots, and close its other holes if they are wrong or costly.

        That is under windowed attention, if most slots are holes, or if `incoming` more tokens would not fit.
        """
        if not self.mask.numel():
            return
        used = self.mask.any(0).nonzero()
        width = int(used[-1]) + 1 if len(used) else 0
        self.mask = mask = self.mask[:, :width]
        for layer in self._cache.layers:
            layer.truncate(width)
        longest = int(mask.sum(1).max())
        has_holes = bool((mask[:, :-1] & ~mask[:, 1:]).any())
        if (has_holes and self._needs_contiguous) or width > min(2 * longest, self._context - incoming):
            slots = mask.int().argsort(dim=1, stable=True)[:, width - longest :]
            self.mask = mask.gather(1, slots)
            for layer in self._cache.layers:
                layer.select_slots(slots)

    def _model_inputs(self, chunks: list[Sequence[int]], counts: Sequence[int]) -> dict[str, object]:
        """Return the model's padded arguments for appending these chunks to the cache.

        It squeezes the cache first, and updates `mask`, `read` and `written` to match.
        """
        width = max(map(len, chunks))
        self._squeeze(width)
        ids = torch.tensor([[*chunk, *[0] * (width - len(chunk))] for chunk in chunks], device=self._device)
        lengths = torch.tensor([len(chunk) for chunk in chunks], device=self._device)[:, None]
        columns = torch.arange(width, device=self._device)
        real = columns < lengths
        positions = (self.mask.sum(1, keepdim=True) + columns) * real
        self.mask = torch.cat([self.mask, real], dim=1)
        wanted = real & (columns >= lengths - torch.tensor(counts, device=self._device)[:, None])
        rows, read = wanted.nonzero(as_tuple=True)
        self.read = (rows, read)
        self.written = (list(self._seen), positions.masked_fill(~real, -1))
        return {
            "input_ids": ids,
            "attention_mask": self.mask.long(),
            "position_ids": positions,
            "cache": self._cache,
            "use_cache": True,
        }


class RowDecoder(Decoder):
    """A slower decoder that runs each row alone with the model's own cache, as `generate` does.

    It serves models that cannot share a padded cache: hybrid and state-space models, Llama 4 and those with
    LongRoPE. A recurrent state cannot be wound back, so the cache serves only a growth of one token.
    """

    def _reset(self) -> None:
        """Forget each row's tokens and cache."""
        self._rows: dict[int, tuple[list[int], object]] = {}
        self._threshold = _longrope_threshold(self._model.config.get_text_config())

    def hidden(
        self, sequences: Sequences, counts: Sequence[int] | None = None
    ) -> Float[Tensor, "position width"]:
        """Return the states that `Decoder.hidden` does, by way of the whole model."""
        self.logits(sequences, counts or [1] * len(sequences))
        return self.states

    def logits(self, sequences: Sequences, counts: Sequence[int]) -> Float[Tensor, "position vocabulary"]:
        """Return the logits that `Decoder.logits` does, from one forward pass for each row."""
        self._rows = {row: kept for row, kept in self._rows.items() if row in sequences}
        logits, states = [], []
        for (row, tokens), count in zip(sequences.items(), counts, strict=True):
            if not count:
                continue
            seen, cache = self._rows.get(row, ([], None))
            if count > 1 or list(tokens[:-1]) != seen or len(seen) == self._threshold:
                seen, cache = [], None
            ids = torch.tensor([tokens[len(seen) :]], device=self._device)
            self.read = (ids.new_zeros(count), torch.arange(-count, 0, device=self._device) + ids.shape[1])
            output = self._run_with_head({"input_ids": ids, "cache": cache, "use_cache": True})
            self._rows[row] = (list(tokens), output.cache)
            logits.append(output.logits[0].float())
            states.append(self.states)
        self.states = torch.cat(states)
        return torch.cat(logits)


def _longrope_threshold(config: PreTrainedConfig) -> int | None:
    """Return the length past which LongRoPE changes every position's frequencies, if the model has it."""
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("original_max_position_embeddings") if rope.get("rope_type") == "longrope" else None


_CHECKED: WeakKeyDictionary[PreTrainedModel, type[Decoder]] = WeakKeyDictionary()
"""The decoder that `check_cache` settled on, for each trunk."""


def decoder_class(model: PreTrainedModel) -> type[Decoder]:
    """Return the decoder class that `check_cache` settled on, or else the one that the config suggests.

    That is `RowDecoder` for unusual layers, LongRoPE or tuned attention temperatures, and otherwise
    `Decoder`. Such models would pass the short test of `check_cache`, and go wrong on a long text.
    """
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    alone = kinds or _longrope_threshold(config) or getattr(config, "attn_temperature_tuning", False)
    return _CHECKED.get(trunk_of(model), RowDecoder if alone else Decoder)


@torch.no_grad()
def check_cache(model: PreTrainedModel) -> None:
    """Find a decoder that gives the logits of a plain forward pass, and remember it for `decoder_class`.

    It tries the usual one and then `RowDecoder` on a few tokens, and raises `InputError` if both fail.
    """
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
