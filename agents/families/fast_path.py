"""A faster forward pass for the small agent, equal to the stock one up to rounding.

It applies to a GPT-Neo with a local layer and then a global layer. The first layer's output is a function
of the few tokens in its *window*, so it runs once for each distinct window; the second needs keys and values
everywhere, but all else only where the agent decides. It calls no block, so a model with a hook or a
replaced part takes the stock path.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count, islice
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor
from transformers import PreTrainedModel

from agents.decoding.decoder import Sequences, is_hooked

if TYPE_CHECKING:  # Only `constructed.py` may import GPT-Neo's module, and says why.
    from transformers.models.gpt_neo.modeling_gpt_neo import GPTNeoBlock

_PARTS = {"LayerNorm", "GPTNeoAttention", "GPTNeoMLP"}
MOST_WINDOWS = 1 << 17
"""How many windows a `WindowDecoder` remembers before it starts afresh. Each takes about a kilobyte."""


def applies_to(model: PreTrainedModel) -> bool:
    """Whether this is the small model in its usual layout and in float32, with no hook or replaced part."""
    config = model.config
    if type(model).__name__ != "GPTNeoForCausalLM":
        return False
    words = config.vocab_size * (config.max_position_embeddings if has_positions(model.transformer) else 1)
    return (
        list(config.attention_layers) == ["local", "global"]
        and words**config.window_size < 2**63  # A window is numbered by its tokens, as digits.
        and model.dtype == torch.float32
        and {type(part).__name__ for block in model.transformer.h for part in block.children()} == _PARTS
        and not is_hooked(*model.modules())
    )


def has_positions(trunk: PreTrainedModel) -> bool:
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
    """Run layer 0 once for each distinct window of tokens, from the position `start` on.

    Return the number of each token's window, and then the `_window_outputs`. The first columns of `ids` fill
    the first window: they are the tokens before `start`, with the start token repeated if those are too few.
    `tables` are any ready `_word_tables`.
    """
    size = vocabulary = trunk.config.vocab_size
    width = trunk.config.window_size
    if not tables and has_positions(trunk):  # A word at another position is then another word.
        end = start + ids.shape[1] - width + 1
        positions = torch.arange(start - width + 1, end, device=ids.device).clamp(min=0)
        ids, size = ids + size * positions, size * end
    places = size ** torch.arange(width - 1, -1, -1, device=ids.device)
    numbers, where = (ids.unfold(1, width, 1) * places).sum(-1).unique(return_inverse=True)
    windows = numbers // places[:, None] % size
    is_start = windows == trunk.config.bos_token_id
    if not tables:
        words, windows = windows.unique(return_inverse=True)
        tables = _word_tables(trunk, trunk.wte(words % vocabulary) + trunk.wpe(words // vocabulary))
    return where, *_window_outputs(trunk, windows, is_start, tables)


def _window_outputs(
    trunk: PreTrainedModel,
    windows: Int[Tensor, "token window"],
    is_start: Bool[Tensor, "token window"],
    tables: tuple[Tensor, ...],
) -> tuple[Tensor, ...]:
    """Return layer 0's output for each window, its normalised form, and layer 1's keys and values.

    `windows` has rows of the `_word_tables`. What stands before a start token only fills the window.
    """
    embedded, query, key, value = tables
    now = windows[-1]
    if len(windows) == 2:  # A softmax over two tokens is the sigmoid of the difference of their scores.
        before = windows[0]
        products = query.index_select(0, now) * (key.index_select(0, before) - key.index_select(0, now))
        lead = products.sum(-1, keepdim=True)
        own = value.index_select(0, now)
        attended = own + lead.sigmoid() * (value.index_select(0, before) - own)
    else:
        keys, values = (
            t.index_select(0, windows.flatten()).unflatten(0, windows.shape) for t in (key, value)
        )
        scores = (query.index_select(0, now) * keys).sum(-1)
        is_filler = F.pad(is_start[1:], (0, 0, 0, 1))[..., None]
        attended = (scores.masked_fill(is_filler, -torch.inf).softmax(0)[..., None] * values).sum(0)
    stream = _after_attention(trunk.h[0], embedded.index_select(0, now), attended.flatten(1))
    normed = trunk.h[1].ln_1(stream)
    second = trunk.h[1].attn.attention
    return stream, normed, second.k_proj(normed), second.v_proj(normed)


def _filled(ids: Sequence[int], width: int) -> list[int]:
    """Return the tokens after as many copies of the first as fill its window."""
    return [ids[0]] * (width - 1) + list(ids)


def hidden_states(
    model: PreTrainedModel,
    ids: Int[Tensor, "row token"],
    positions: Int[Tensor, "row choice"],
    active: Bool[Tensor, "row choice"],
) -> Float[Tensor, "active_choice width"]:
    """Return the final hidden states at the active positions of right-padded rows, with gradients."""
    trunk = model.transformer
    attention = trunk.h[1].attn.attention
    filler = ids[:, :1].expand(-1, model.config.window_size - 1)
    where, stream, normed, key, value = _first_layer(trunk, torch.cat([filler, ids], dim=1))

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
                () if has_positions(self._trunk) else _word_tables(self._trunk, self._trunk.wte.weight)
            )
        self._slots = list(range(rows))
        self._length = 0

    def hidden(self, sequences: Sequences) -> Float[Tensor, "row width"]:
        """Cache the new tokens of each sequence, and return the final hidden state at its last.

        All sequences must have one length. A row that is left out is dropped for good.
        """
        self._drop_finished(sequences)
        trunk = self._trunk
        start = self._length
        rows = len(self._slots)
        width = trunk.config.window_size
        if start >= width:
            tails = [sequences[row][start - width + 1 :] for row in self._slots]
        else:
            tails = [_filled(sequences[row], width)[start:] for row in self._slots]
        ids = torch.from_numpy(np.array(tails)).to(self._device)
        fresh = ids.shape[1] - width + 1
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


class WindowDecoder:
    """The small model's decoder under a limited memory, where a transcript may change in any way.

    It remembers what layer 0 gave for each window that it has met, wherever that stood. So it needs a model
    without positions, and in a long game it soon runs little but layer 1.
    """

    @torch.inference_mode()
    def __init__(self, model: PreTrainedModel) -> None:
        """Project each word once, and start with no window."""
        self._trunk, self._config, self._device = model.transformer, model.config, model.device
        self._width, self._heads = model.config.window_size, model.config.num_heads
        self._block, self._final_norm = self._trunk.h[1], self._trunk.ln_f
        self._tables = _word_tables(self._trunk, self._trunk.wte.weight)
        self._numbers: dict[tuple[int, ...], int] = defaultdict(count().__next__)
        self._outputs = torch.empty(0, 4, model.config.hidden_size, device=self._device)
        """For each window: layer 0's output, and layer 1's query, key and value."""

    @torch.inference_mode()
    def hidden(self, sequences: Sequences) -> Float[Tensor, "row width"]:
        """Return the final hidden state at the last token of each sequence."""
        if len(self._numbers) > MOST_WINDOWS:
            self._numbers = defaultdict(count().__next__)
        known = len(self._numbers)
        rows = list(map(self._window_numbers, sequences.values()))
        if len(self._numbers) > known:
            self._run_new_windows(known)
        length = max(map(len, rows))
        numbers = torch.from_numpy(np.array([[-1] * (length - len(row)) + row for row in rows]))
        numbers, visible = numbers.to(self._device), None
        if len(rows) > 1:
            numbers, visible = numbers.clamp(min=0), (numbers >= 0)[:, None, None]
        outputs = self._outputs.index_select(0, numbers.flatten())
        stream, query, key, value = outputs.view(len(rows), length, 4, self._heads, -1).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query[:, :, -1:], key, value, visible, scale=1.0)
        hidden: Tensor = self._final_norm(
            _after_attention(self._block, stream[:, :, -1].flatten(1), attended.flatten(1))
        )
        return hidden

    def _window_numbers(self, ids: Sequence[int]) -> list[int]:
        """Return the number of the window that ends at each token. A new window gets the next number."""
        filled = _filled(ids, self._width)
        windows = zip(*(filled[start:] for start in range(self._width)), strict=False)
        return list(map(self._numbers.__getitem__, windows))

    def _run_new_windows(self, known: int) -> None:
        """Run layer 0 on the windows from the number `known` on, and store what it gives."""
        end = len(self._numbers)
        newest = list(islice(reversed(self._numbers), end - known))
        windows = torch.from_numpy(np.array(newest[::-1]).T).to(self._device)
        is_start = windows == self._config.bos_token_id
        stream, normed, key, value = _window_outputs(self._trunk, windows, is_start, self._tables)
        if end > len(self._outputs):
            self._outputs.resize_(2 * end, *self._outputs.shape[1:])
        self._outputs[known:end] = torch.stack(
            [stream, self._block.attn.attention.q_proj(normed), key, value], 1
        )
