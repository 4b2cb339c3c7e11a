"""The small agent before any training: a stock model, laid out so that length cannot matter.

Layer 0 sees only a window of tokens, by default two, and layer 1 sees all. Positions are zero, and
they and the token embeddings are frozen. Statuses and moves lie in a quarter of the width. The names are
spread over `name_size` other dimensions, which is few enough for one head to compare two names whole.

With `copy_init`, layer 0 starts by copying what it attends to, so a name is carried to the move that follows
it. That also gives a head in layer 1 a safe place to look when no earlier move matches: the current name.
Without it, some seeds spread that attention over all other names, which drown the matches in a long game.
"""

from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    GPT2Config,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.pytorch_utils import Conv1D

from agents.families.backbones import SmallBackbone
from agents.families.config import AgentConfig
from agents.families.constructed import GPTNeoConfig
from agents.rendering.words import keywords
from training.options import ModelRecipe


def build_model(
    recipe: ModelRecipe, tokenizer: PreTrainedTokenizerBase, *, k: int, name_pool: int
) -> PreTrainedModel:
    """Build the untrained small model, marked as an agent and with its token embeddings frozen.

    It is a GPT-Neo or a GPT-2, as the recipe says. Its weights are drawn from torch's global generator.
    """
    shared: dict[str, Any] = {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": tokenizer.pad_token_id,
        "tie_word_embeddings": False,
        "hidden_size": recipe.hidden_size,
        "num_hidden_layers": recipe.num_layers,
        "num_attention_heads": recipe.num_heads,
        "max_position_embeddings": recipe.max_positions,
        "activation_function": "gelu",
    }
    config: PreTrainedConfig
    if recipe.architecture == "gpt2":
        config = GPT2Config(
            n_inner=recipe.mlp_size, resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, **shared
        )
    else:
        layers = ["local", *["global"] * (recipe.num_layers - 1)]
        shared["num_layers"] = shared.pop("num_hidden_layers")
        shared["num_heads"] = shared.pop("num_attention_heads")
        if recipe.learned_positions:
            shared["learned_positions"] = True
        config = GPTNeoConfig(
            attention_types=[[layers, 1]],
            window_size=recipe.window,
            intermediate_size=recipe.mlp_size,
            **shared,
        )
    model = AutoModelForCausalLM.from_config(config)
    _initialise(model, recipe, len(keywords(k)), name_pool)
    AgentConfig(k, name_pool, "small").attach(model)
    SmallBackbone(model).freeze()
    return model


@torch.no_grad()
def _initialise(model: PreTrainedModel, recipe: ModelRecipe, keyword_count: int, name_pool: int) -> None:
    """Set the small model's starting weights in place, with keywords and names in separate dimensions.

    Names get embeddings that lie far apart, and output rows of zero. In GPT-Neo, positions are zero, and with
    `copy_init` the first attention layer copies what it attends to.
    """
    width = recipe.hidden_size
    for name, module in model.transformer.named_modules():
        if isinstance(module, nn.Linear):
            module.reset_parameters()
            if name.endswith(("q_proj", "k_proj")):  # GPT-Neo does not scale its attention scores.
                module.weight *= (width / recipe.num_heads) ** -0.25
        elif isinstance(module, Conv1D):
            module.weight.uniform_(-1, 1).mul_(len(module.weight) ** -0.5)
    model.lm_head.weight.zero_()
    model.lm_head.weight[:keyword_count].uniform_(-1, 1).mul_(width**-0.5)
    if recipe.architecture == "gpt2":
        model.transformer.wpe.weight.normal_(std=0.5)
    else:
        model.transformer.wpe.weight.zero_()
    if recipe.copy_init and recipe.architecture == "gpt_neo":
        nn.init.eye_(model.transformer.h[0].attn.attention.v_proj.weight)
        nn.init.eye_(model.transformer.h[0].attn.attention.out_proj.weight)

    # Keywords take the first quarter of the width. Names share one more vector there, and differ
    # in the last `name_size` dimensions.
    split = width // 4
    kinds = spread_directions(keyword_count + 1, split)
    embeddings = model.transformer.wte.weight.zero_()
    embeddings[:keyword_count, :split] = kinds[:-1] * width**0.5
    embeddings[keyword_count:, :split] = kinds[-1] * split**0.5
    embeddings[keyword_count:, -recipe.name_size :] = (
        spread_directions(name_pool, recipe.name_size) * (width - split) ** 0.5
    )


def spread_directions(count: int, size: int, steps: int = 60) -> Float[Tensor, "count size"]:
    """Draw unit vectors that lie far apart. They have zero mean, so layer norm leaves them alone."""

    def normalised(points: Tensor) -> Tensor:
        """Return the points with zero mean and unit length."""
        return F.normalize(points - points.mean(1, keepdim=True), dim=1)

    points = normalised(torch.randn(count, size))
    for step in range(steps):
        done = step / steps
        pushes = []
        for start in range(0, count, 256):
            overlap = points[start : start + 256] @ points.T
            overlap.diagonal(start).fill_(-1)
            pushes.append((overlap * (20 + 40 * done)).softmax(1) @ points)
        points = normalised(points - (0.6 - 0.55 * done) * torch.cat(pushes))
    return points
