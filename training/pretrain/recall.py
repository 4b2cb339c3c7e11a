"""The base model: in-context recall, trained on text with no tree, no rule and no search.

The text is triples of a random status, name and action. At each name the model predicts the
actions that followed that name before. That copying habit is what pretrained models bring, and
the opposite of search.

Its sequences grow as long as a deep search. PPO's short games would blur the attention that it learns
there, so its scores are then sharpened, and PPO changes the weights behind them slowly.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor
from transformers import PreTrainedModel

from agents.families import fast_path
from agents.rendering.vocabulary import BOS, keywords
from training.options import ModelRecipe
from tree_tasks.game.moves import DEAD_END, OPEN

TARGETS_PER_STEP = 384
"""Short sequences are batched up to this many triples. Of a long one, only the last so many are scored."""


class RecallBatch(NamedTuple):
    ids: Int[Tensor, "row token"]
    recalled: Float[Tensor, "row triple action"]
    """The share of each action among those that followed the name earlier; uniform for a new name."""


def recall_batch(
    generator: torch.Generator, *, rows: int, triples: int, k: int, name_pool: int
) -> RecallBatch:
    """Each row is BOS and `triples` independent triples, over half as many names."""

    def draw(bound: int, columns: int = triples) -> Tensor:
        return torch.randint(bound, (rows, columns), generator=generator)

    words = keywords(k)
    cast = max(triples // 2, 1)
    names = draw(name_pool, cast).gather(1, draw(cast))
    actions = draw(k + 1)
    statuses = torch.tensor([words.index(OPEN), words.index(DEAD_END)])[draw(2)]
    body = torch.stack([statuses, names + len(words), actions + len(words) - k - 1], dim=-1)
    counts = (names[:, :, None] == names[:, None, :]).tril(-1).float() @ F.one_hot(actions, k + 1).float()
    return RecallBatch(
        F.pad(body.flatten(1), (1, 0), value=words.index(BOS)), F.normalize(counts + 1e-9, p=1, dim=-1)
    )


def train_recall(
    model: PreTrainedModel,
    recipe: ModelRecipe,
    *,
    seed: int,
    draw: Callable[..., RecallBatch] = recall_batch,
    on_step: Callable[[], None] | None = None,
) -> None:
    """Cross-entropy at the names, on sequences that lengthen in equal phases.

    The model also echoes the word before each name. Recall alone drives the first layer to ignore
    that word so completely that PPO has no gradient left to find it with.
    """
    if not recipe.base_steps:
        return
    k, name_pool = model.config.tree_tasks["k"], model.config.tree_tasks["name_pool"]
    first_action = len(keywords(k)) - k - 1
    generator = torch.Generator().manual_seed(seed)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {
            "params": [weight for weight in parameters if weight.dim() > 1],
            "weight_decay": recipe.base_weight_decay,
        },
        {"params": [weight for weight in parameters if weight.dim() == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, recipe.base_learning_rate, betas=(0.9, 0.98), fused=True)
    steps = recipe.base_steps
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 2 * (1 - step / steps)))
    fast = fast_path.applies_to(model)
    for step in range(steps):
        triples = recipe.base_lengths[step * len(recipe.base_lengths) // steps]
        rows = max(TARGETS_PER_STEP // triples, 1)
        ids, recalled = draw(generator, rows=rows, triples=triples, k=k, name_pool=name_pool)
        names = torch.arange(2, ids.shape[1], 3)[-TARGETS_PER_STEP:]
        if fast:
            hidden = fast_path.hidden_states(model, ids, names.expand(rows, -1), names.expand(rows, -1) > 0)
        else:
            hidden = model.base_model(ids, use_cache=False)[0][:, names].flatten(0, 1)
        logits = F.linear(hidden, model.lm_head.weight[: first_action + k + 1])
        echo = F.cross_entropy(logits[:, :first_action], ids[:, names - 1].flatten())
        recall = F.cross_entropy(logits[:, first_action:], recalled[:, -len(names) :].flatten(0, 1))
        (recall + recipe.base_echo * echo).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if on_step:
            on_step()
    _sharpen(model, recipe.base_sharpening)


@torch.no_grad()
def _sharpen(model: PreTrainedModel, factor: float) -> None:
    """Scale the attention scores after the first layer, so that a match outweighs a longer context."""
    for block in model.transformer.h[1:]:
        if model.config.model_type == "gpt2":
            for tensor in (block.attn.c_attn.weight, block.attn.c_attn.bias):
                tensor[..., : model.config.hidden_size] *= factor
        else:
            block.attn.attention.q_proj.weight *= factor
