"""The paper's two-head mechanism, with weights set by formula in a stock GPT-Neo.

The paper puts a whole transition at each position. Text spreads it over three tokens, so a third
head first binds each action to the name before it. A fourth is an attention sink on the first
token, as real models have; it is there as a control.

Two large constant features make layer norm a fixed scaling, and each feature is read against an
unused one, which cancels the mean that layer norm subtracts.
"""

from itertools import count
from unittest.mock import patch

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from agents.families.config import AgentConfig
from agents.rendering.stock import equip_compact
from agents.rendering.words import BOS, build_tokenizer, keywords
from tree_tasks import UP, InputError, View
from tree_tasks.game.moves import DEAD_END, STATUSES
from tree_tasks.game.tasks import NAME_POOL
from tree_tasks.interfaces import UPDOWN

# On import, GPT-Neo's module asks whether flash attention is available. Where `kernels` is installed, as it
# is with `transformers[serving]`, finding out tries to download and run code from the Hub, and ignores
# `USE_HUB_KERNELS`. The answer only decides whether a local function is imported, so we say yes.
# The small model is a GPT-Neo too, and so takes its classes from here.
with patch("transformers.modeling_flash_attention_utils.is_flash_attn_available", return_value=True):
    from transformers import GPTNeoConfig as GPTNeoConfig
    from transformers import GPTNeoForCausalLM

BINDING_HEAD = (0, 0)
FAILURE_HEAD = (0, 1)
HISTORY_HEAD = (1, 0)
SINK_HEAD = (1, 1)
MAX_K = 16
WIDTH, HEAD_SIZE, POSITIONS = 64, 32, 8192
BITS = (NAME_POOL - 1).bit_length()
CONSTANT = 1000.0
SHARPNESS = 30.0
"""The attention score of one matching bit."""
MARGIN = 20.0
"""The logit by which a right action beats a wrong one."""


@torch.no_grad()
def constructed_model(k: int = 3) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Return a two-layer GPT-Neo whose weights are set by formula to play randomized DFS, and its tokenizer.

    Raise `InputError` unless k is from 2 to `MAX_K`.
    """
    if not 2 <= k <= MAX_K:
        raise InputError(f"k is {k}; the constructed model has room for k from 2 to {MAX_K}.")
    tokenizer = build_tokenizer(k, NAME_POOL, POSITIONS)
    config = GPTNeoConfig(
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        num_layers=2,
        num_heads=WIDTH // HEAD_SIZE,
        intermediate_size=1,
        attention_types=[[["local", "global"], 1]],
        window_size=2,
        max_position_embeddings=POSITIONS,
        tie_word_embeddings=False,
        bos_token_id=None,  # `equip_compact` sets these two.
        eos_token_id=None,
    )
    model = GPTNeoForCausalLM(config).eval()
    for name, weight in model.named_parameters():
        weight.fill_(CONSTANT * (2 / WIDTH) ** 0.5 if "ln_" in name and name.endswith("weight") else 0)

    free = count()
    plus, minus, unused, is_bos, is_status, is_dead, is_name, at_dead_end, sunk = (
        next(free) for _ in range(9)
    )
    code, bound, child, tried = ([next(free) for _ in range(size)] for size in (BITS, BITS, k, k))

    def read(feature: int) -> torch.Tensor:
        """Return the vector whose product with a normalised state is that feature."""
        return torch.eye(WIDTH)[feature] - torch.eye(WIDTH)[unused]

    one = read(plus) / CONSTANT
    word = keywords(k).index
    first_action = word(str(UPDOWN.call(UP, View(k))))
    first_name = len(keywords(k))
    embeddings = model.transformer.wte.weight
    embeddings[:, plus] = CONSTANT
    embeddings[:, minus] = -CONSTANT
    embeddings[word(BOS), is_bos] = embeddings[word(DEAD_END), is_dead] = embeddings[first_name:, is_name] = 1
    embeddings[[word(status) for status in STATUSES], is_status] = 1
    embeddings[first_name:, code] = (torch.arange(NAME_POOL)[:, None] >> torch.arange(BITS) & 1) * 2.0 - 1
    for index, feature in enumerate(child, 1):
        embeddings[first_action + index, feature] = 1

    def plant(
        head: tuple[int, int], matches: list[tuple[torch.Tensor, torch.Tensor]], copies: list[tuple[int, int]]
    ) -> None:
        """Make a head score by its (query, key) `matches`, and copy (source, target) features."""
        attention = model.transformer.h[head[0]].attn.attention
        start = head[1] * HEAD_SIZE
        for row, (query, key) in enumerate(matches, start):
            attention.q_proj.weight[row] = SHARPNESS * query
            attention.k_proj.weight[row] = key
        for row, (source, target) in enumerate(copies, start):
            attention.v_proj.weight[row] = read(source)
            attention.out_proj.weight[target, row] = 1

    is_down = sum((read(feature) for feature in child), torch.zeros(WIDTH))
    plant(BINDING_HEAD, [(one, read(is_name))], list(zip(code, bound, strict=True)))
    plant(FAILURE_HEAD, [(one, read(is_status))], [(is_dead, at_dead_end)])
    # A move out of this node scores BITS + 2, the first token BITS + 1, and all else at most BITS.
    same_node = [(read(mine), read(theirs)) for mine, theirs in zip(code, bound, strict=True)]
    plant(
        HISTORY_HEAD,
        [*same_node, (one, 2 * is_down + (BITS + 1) * read(is_bos))],
        list(zip(child, tried, strict=True)),
    )
    plant(SINK_HEAD, [(one, read(is_bos))], [(is_bos, sunk)])

    # Attention is split among up to k tried children, and each share must still sink one below up.
    # The status flips the choice at two thirds, so its mean over a search reads as an open node.
    output = model.lm_head.weight
    output[first_action + UP] = MARGIN * (3 * read(at_dead_end) - 2 * one)
    for index, feature in enumerate(tried, 1):
        output[first_action + index] = -3 * MARGIN * k * read(feature)
    AgentConfig(k, NAME_POOL, "small").attach(model)
    equip_compact(model, tokenizer, [(first_action + action,) for action in range(k + 1)])
    return model, tokenizer
