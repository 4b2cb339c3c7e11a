"""A plain Llama on a CPU, with no padding, and with one copy of the keys and values that all rows share.

A chat is mostly its rules and tools, so that copy saves most of the memory and of the attention.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from os.path import commonprefix

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformers import PreTrainedModel

from agents.decoding.decoder import Decoder, Sequences, common_length, is_hooked

Weights = dict[str, Tensor]
Queries = Float[Tensor, "1 key_head token*group size"]
"""The heads that share a key head are stacked as further tokens."""
Entries = Float[Tensor, "2 key_head token size"]
"""Keys, then values."""

# Unlike the public function, it also returns the log of the softmax's denominator.
_attention_with_total = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def applies_to(model: PreTrainedModel) -> bool:
    """A model with a hook, an adapter or anything else of its own takes the stock path."""
    config = model.config
    return (
        type(model).__name__ == "LlamaForCausalLM"
        and (model.device.type, config.hidden_act) == ("cpu", "silu")
        and config.rope_parameters["rope_type"] in ("default", "llama3")
        and not (config.attention_bias or config.mlp_bias or is_hooked(*model.modules()))
        and all(type(each) is nn.Linear for name, each in model.named_modules() if name.endswith("_proj"))
    )


def weights_of(block: nn.Module) -> Weights:
    """By the name of their module, and in the precision of the moment."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
    return {name.split(".")[-2]: weight.to(dtype=dtype) for name, weight in block.named_parameters()}


def run_block(
    states: Float[Tensor, "token width"],
    weights: Weights,
    rotation: tuple[Tensor, Tensor],
    attend: Callable[[Queries, Entries], Queries],
    epsilon: float,
) -> Float[Tensor, "token width"]:
    def normed(states: Tensor, scale: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
        return (states * torch.rsqrt(length.square() / len(scale) + epsilon)).to(scale.dtype) * scale

    count = len(states)
    size = rotation[0].shape[-1]
    read = normed(states, weights["input_layernorm"])
    queries, keys, values = (F.linear(read, weights[f"{each}_proj"]).view(count, -1, size) for each in "qkv")
    cos, sin = (each.to(read.dtype) for each in rotation)
    queries, keys = (torch.addcmul(each * cos, each.roll(size // 2, -1), sin) for each in (queries, keys))
    heads = keys.shape[1]
    stacked = queries.view(count, heads, -1, size).transpose(0, 1).reshape(1, heads, -1, size)
    mixed = attend(stacked, torch.stack([keys.transpose(0, 1), values.transpose(0, 1)]))
    mixed = mixed.reshape(heads, count, -1).transpose(0, 1).reshape(count, -1)
    states = states + F.linear(mixed, weights["o_proj"])
    read = normed(states, weights["post_attention_layernorm"])
    gated = F.silu(F.linear(read, weights["gate_proj"])) * F.linear(read, weights["up_proj"])
    return states + F.linear(gated, weights["down_proj"])


def rotation_at(model: PreTrainedModel, positions: Int[Tensor, " token"]) -> tuple[Tensor, Tensor]:
    """The cosines, and the sines with the sign that a rolled vector needs."""
    cos, sin = (each[0, :, None] for each in model.model.rotary_emb(torch.empty(0), positions[None]))
    first, second = sin.chunk(2, -1)
    return cos, torch.cat([-first, second], -1)


def causal_mask(model: PreTrainedModel, positions: Tensor, length: int, dtype: torch.dtype) -> Tensor:
    """To add to the scores of stacked queries at these positions."""
    group = model.config.num_attention_heads // model.config.num_key_value_heads
    later = torch.arange(length) > positions.repeat_interleave(group)[:, None]
    return torch.zeros(later.shape, dtype=dtype).masked_fill(later, -torch.inf)


@dataclass
class Row:
    """What a sequence has left in the model, after the tokens that all rows share."""

    tokens: list[int] = field(default_factory=list)
    entries: Float[Tensor, "block 2 key_head capacity size"] = field(default_factory=partial(torch.empty, 0))
    inputs: Float[Tensor, "token width"] = field(default_factory=partial(torch.empty, 0))
    """What went into the decoder's `recorded_block`."""


class LlamaDecoder(Decoder):
    recorded_block = 0
    """The block whose inputs `block_inputs` returns. At 0, nothing is recorded."""

    def _reset(self) -> None:
        self._blocks = list(map(weights_of, self._model.model.layers))
        self._head = self._model.lm_head.weight.to(self._blocks[0]["q_proj"].dtype)
        self.shared = Row()
        self.rows = dict[int, Row]()

    def block_inputs(self, row: int) -> Float[Tensor, "token width"]:
        """Return what went into `recorded_block` at each token of a row, which may have finished."""
        return torch.cat([self.shared.inputs, self.rows[row].inputs])

    def logits(
        self, sequences: Sequences, counts: Sequence[int], earlier: Sequence[Tensor] = ()
    ) -> Float[Tensor, "position vocabulary"]:
        self.states = torch.cat([*earlier, self.hidden(sequences, counts)])
        return F.linear(self.states.to(self._head.dtype), self._head).float()

    def hidden(
        self, sequences: Sequences, counts: Sequence[int] | None = None
    ) -> Float[Tensor, "position width"]:
        counts = counts or [1] * len(sequences)
        if not self.rows:
            heads = [list(ids[:-count]) for ids, count in zip(sequences.values(), counts, strict=True)]
            if prefix := list(commonprefix(heads)):  # noqa: RUF071 - these are no paths
                self._run([(self.shared, prefix, 0)], start=0)
        for finished in self.rows.keys() - sequences.keys():
            self.rows[finished] = Row(inputs=self.rows[finished].inputs)
        start = len(self.shared.tokens)
        work = [
            (self.rows.setdefault(row, Row()), list(ids[start:]), count)
            for (row, ids), count in zip(sequences.items(), counts, strict=True)
            if count
        ]
        return self._run(work, start)

    def _run(self, work: list[tuple[Row, list[int], int]], start: int) -> Float[Tensor, "position width"]:
        """Each row gets those tokens, of which the last so many are read. They follow `start` others."""
        model, dtype = self._model, self._head.dtype
        ids = list[int]()
        positions = list[int]()
        read = list[int]()
        lengths = []
        spans = []
        for row, tokens, count in work:
            kept = min(common_length(row.tokens, tokens), len(tokens) - count)
            end = len(tokens)
            self._make_room(row, end)
            row.tokens = tokens
            spans.append((row.entries[..., :end, :], causal_mask(model, torch.arange(kept, end), end, dtype)))
            ids += tokens[kept:]
            positions += range(start + kept, start + end)
            read += range(len(ids) - count, len(ids))
            lengths.append(end - kept)
        sizes = [len(mask) for _, mask in spans]

        def attend(block: int, queries: Queries, fresh: Entries) -> Queries:
            parts = []
            news = fresh.split(lengths, 2)
            for (stored, mask), own, new in zip(spans, queries.split(sizes, 2), news, strict=True):
                entries = stored[block]
                entries[:, :, -new.shape[2] :] = new
                parts.append(_attention_with_total(own, *entries.split(1), attn_mask=mask))
            mixed, total = (torch.cat(each, 2) for each in zip(*parts, strict=True))
            if not start:
                return mixed
            shared = self.shared.entries[block, :, :, :start]
            other, other_total = _attention_with_total(queries, *shared.split(1))
            return torch.lerp(other, mixed, torch.sigmoid(total - other_total)[..., None].to(dtype))

        states = model.model.embed_tokens(torch.tensor(ids)).float()
        rotation = rotation_at(model, torch.tensor(positions))
        with torch.autocast("cpu", enabled=False):
            for block, weights in enumerate(self._blocks):
                if block > 0 and block == self.recorded_block:
                    for (row, tokens, _), new in zip(work, states.split(lengths), strict=True):
                        row.inputs = torch.cat([row.inputs[: len(tokens) - len(new)], new])
                states = run_block(
                    states, weights, rotation, partial(attend, block), model.config.rms_norm_eps
                )
        final: Tensor = model.model.norm(states[read])
        return final

    def _make_room(self, row: Row, length: int) -> None:
        config, old = self._model.config, row.entries
        if not row.tokens or length > old.shape[3]:
            shape = (len(self._blocks), 2, config.num_key_value_heads, 3 * length // 2 + 128, config.head_dim)
            row.entries = self._head.new_empty(shape)
            if row.tokens:
                row.entries[..., : old.shape[3], :] = old
