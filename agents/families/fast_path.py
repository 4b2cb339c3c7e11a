"""A faster forward pass for the small agent, equal to the stock one up to rounding.

It applies to a GPT-Neo with a window-2 layer and then a global layer. The first layer
is a function of two neighbouring tokens, so it runs once for each distinct pair; the second
needs keys and values everywhere, but all else only where the agent decides. It calls no block,
so a model with a hook or a replaced part takes the stock path.
"""

from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import PreTrainedModel

from agents.decoding.decoder import Sequences, is_hooked
from agents.rendering.base import common_length

if TYPE_CHECKING:  # Only `constructed.py` may import GPT-Neo's module, and says why.
    from transformers.models.gpt_neo.modeling_gpt_neo import GPTNeoBlock

_PARTS = {"LayerNorm", "GPTNeoAttention", "GPTNeoMLP"}


def applies_to(model: PreTrainedModel) -> bool:
    """Whether this is the small model in its usual layout and in float32, with no hook or replaced part."""
    config = model.config
    return (
        type(model).__name__ == "GPTNeoForCausalLM"
        and list(config.attention_layers) == ["local", "global"]
        and config.window_size == 2
        and model.dtype == torch.float32
        and {type(part).__name__ for block in model.transformer.h for part in block.children()} == _PARTS
        and not is_hooked(*model.modules())
    )


def _has_positions(trunk: PreTrainedModel) -> bool:
    """Whether position embeddings are in use: they are nonzero, or will be trained from zero."""
    learned = getattr(trunk.config, "learned_positions", False)
    return learned or bool(trunk.wpe.weight.count_nonzero())


def _after_attention(block: "GPTNeoBlock", stream: Tensor, attended: Tensor) -> Tensor:
    """Add the attention's projected output and then the MLP's to the residual stream, and return it."""
    stream = stream + block.attn.attention.out_proj(attended)
    inner = block.mlp.c_fc(block.ln_2(stream))
    # Transposed, it bypasses oneDNN, which would compile a new kernel for every number of rows.
    return stream + block.mlp.c_proj(block.mlp.act(inner.T).T)


def _word_tables(trunk: PreTrainedModel, embedded: Float[Tensor, "word width"]) -> tuple[Tensor, ...]:
    """Return the embeddings, and layer 0's queries, keys and values for them."""
    attention = trunk.h[0].attn.attention
    normed = trunk.h[0].ln_1(embedded)
    projections = (attention.q_proj, attention.k_proj, attention.v_proj)
    return embedded, *(linear(normed).view(len(embedded), attention.num_heads, -1) for linear in projections)


def _first_layer(
    trunk: PreTrainedModel, ids: Int[Tensor, "row token"], start: int = 0, tables: tuple[Tensor, ...] = ()
) -> tuple[Tensor, ...]:
    """Run layer 0 once for each distinct pair of neighbouring tokens, from the position `start` on.

    Return each token's pair and, for each pair, the layer's output, its normalised form, and layer 1's keys
    and values. The first column of `ids` is the token before `start`. At the very start it is the first token
    again, which is the same as attending to that alone. `tables` are any ready `_word_tables`.
    """
    size = vocabulary = trunk.config.vocab_size
    if not tables and _has_positions(trunk):  # A word at another position is then another word.
        end = start + ids.shape[1] - 1
        ids, size = ids + size * torch.arange(start - 1, end, device=ids.device).clamp(min=0), size * end
    pairs, where = (ids[:, :-1] * size + ids[:, 1:]).unique(return_inverse=True)
    halves = torch.stack([pairs // size, pairs % size])
    if not tables:
        words, halves = halves.unique(return_inverse=True)
        tables = _word_tables(trunk, trunk.wte(words % vocabulary) + trunk.wpe(words // vocabulary))
    before, now = halves
    embedded, query, key, value = tables
    # A softmax over two tokens is the sigmoid of the difference of their scores.
    products = query.index_select(0, now) * (key.index_select(0, before) - key.index_select(0, now))
    lead = products.sum(-1, keepdim=True)
    own = value.index_select(0, now)
    attended = own + lead.sigmoid() * (value.index_select(0, before) - own)
    stream = _after_attention(trunk.h[0], embedded.index_select(0, now), attended.flatten(1))
    normed = trunk.h[1].ln_1(stream)
    second = trunk.h[1].attn.attention
    return where, stream, normed, second.k_proj(normed), second.v_proj(normed)


def hidden_states(
    model: PreTrainedModel,
    ids: Int[Tensor, "row token"],
    positions: Int[Tensor, "row choice"],
    active: Bool[Tensor, "row choice"],
) -> Float[Tensor, "active_choice width"]:
    """Return the final hidden states at the active positions of right-padded rows, with gradients."""
    trunk = model.transformer
    attention = trunk.h[1].attn.attention
    where, stream, normed, key, value = _first_layer(trunk, torch.cat([ids[:, :1], ids], dim=1))

    def by_head(table: Tensor, index: Tensor) -> Tensor:
        rows = table.index_select(0, index.flatten())
        return rows.view(*index.shape, attention.num_heads, -1).transpose(1, 2)

    deciding = where.gather(1, positions)
    visible = torch.arange(ids.shape[1], device=ids.device) <= positions[:, None, :, None]
    attended = F.scaled_dot_product_attention(
        by_head(attention.q_proj(normed), deciding),
        by_head(key, where),
        by_head(value, where),
        visible,
        scale=1.0,
    )
    attended = attended.transpose(1, 2).flatten(2).flatten(0, 1)
    attended = attended.index_select(0, active.flatten().nonzero()[:, 0])
    return trunk.ln_f(_after_attention(trunk.h[1], stream.index_select(0, deciding[active]), attended))


class FastDecoder:
    """The small model's cached decoder, for transcripts that all grow by the same number of tokens."""

    def __init__(self, model: PreTrainedModel, rows: int) -> None:
        """Allocate a cache for `rows` sequences and, if positions are unused, project each word once."""
        self._trunk, self._device = model.transformer, model.device
        heads = model.config.num_heads
        self._cache = torch.empty(2, rows, heads, 96, model.config.hidden_size // heads, device=self._device)
        with torch.no_grad():
            self._tables = (
                () if _has_positions(self._trunk) else _word_tables(self._trunk, self._trunk.wte.weight)
            )
        self._slots = list(range(rows))
        self._length = 0
        self._seen: dict[int, list[int]] = {}

    def rewind(self, sequences: Sequences) -> None:
        """Crop the cache to what these sequences still begin with. Sequences that only grow need no call."""
        shared = (common_length(self._seen.get(row, []), ids[:-1]) for row, ids in sequences.items())
        self._length = min(shared)
        self._seen = {row: list(ids) for row, ids in sequences.items()}

    def hidden(self, sequences: Sequences) -> Float[Tensor, "row width"]:
        """Cache the new tokens of each sequence, and return the final hidden state at its last.

        All sequences must have one length. A row that is left out is dropped for good.
        """
        self._drop_finished(sequences)
        trunk = self._trunk
        start = self._length
        rows = len(self._slots)
        tails = [
            sequences[row][start - 1 :] if start else [sequences[row][0], *sequences[row]]
            for row in self._slots
        ]
        ids = torch.from_numpy(np.array(tails)).to(self._device)
        fresh = ids.shape[1] - 1
        end = self._length = start + fresh
        if end > self._cache.shape[3]:
            grown = self._cache.new_empty(2, rows, self._cache.shape[2], 2 * end, self._cache.shape[4])
            grown[:, :, :, :start] = self._cache[:, :rows, :, :start]
            self._cache = grown
        where, stream, normed, key, value = _first_layer(trunk, ids, start, self._tables)
        keys, values = self._cache[:, :rows, :, :end]
        heads, last = keys.shape[1], where[:, -1]
        for store, table in ((keys, key), (values, value)):
            store[:, :, start:] = (
                table.index_select(0, where.flatten()).view(rows, fresh, heads, -1).transpose(1, 2)
            )
        query = trunk.h[1].attn.attention.q_proj(normed.index_select(0, last)).view(rows, heads, 1, -1)
        attended = F.scaled_dot_product_attention(query, keys, values, scale=1.0)
        hidden = trunk.ln_f(
            _after_attention(trunk.h[1], stream.index_select(0, last), attended.reshape(rows, -1))
        )
        slot_of = {row: slot for slot, row in enumerate(self._slots)}
        order = np.array([slot_of[row] for row in sequences])
        return hidden.index_select(0, torch.from_numpy(order).to(self._device))

    def _drop_finished(self, live: Sequences) -> None:
        """Drop the rows that are not in `live`. The last rows fill the gaps, so that few have to move."""
        if len(live) == len(self._slots):
            return
        gaps = [slot for slot in range(len(live)) if self._slots[slot] not in live]
        movers = [slot for slot in range(len(live), len(self._slots)) if self._slots[slot] in live]
        self._cache[:, gaps, :, : self._length] = self._cache[:, movers, :, : self._length]
        for gap, mover in zip(gaps, movers, strict=True):
            self._slots[gap] = self._slots[mover]
        del self._slots[len(live) :]
