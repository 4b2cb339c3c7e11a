"""The recall base, which PPO starts from: the small model, trained on text with no tree and no search.

The text is triples of a random status, name and action. At each name the model predicts the
actions that followed that name before. That copying habit is what pretrained models bring, and
the opposite of search. If its first layer reaches the name before, it also echoes the last action, and
it may be asked to compare names: whether this one equals the one before, and whether it equals any before.

Its sequences grow as long as a deep search. PPO's short games would blur the attention that it learns
there, so its scores are then sharpened, and PPO changes the weights behind them slowly.
"""

import hashlib
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from huggingface_hub import cached_assets_path
from jaxtyping import Float, Int
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from agents.families import fast_path
from agents.families.config import AgentConfig
from agents.families.loading import load_model
from agents.families.paper import PaperConfig, PaperModel
from agents.options import AgentOptions
from agents.rendering.words import BOS, build_tokenizer, keywords
from training.options import NAME_WINDOW, ModelRecipe, check_limits
from training.preparing import record_as_base
from training.pretrain import small_model
from tree_tasks.cli.terminal import progress_bar
from tree_tasks.errors import require_at_most
from tree_tasks.game.moves import DEAD_END, OPEN
from tree_tasks.game.tasks import NAME_POOL
from tree_tasks.storage.folders import cached

TARGETS_PER_STEP = 384
"""Short sequences are batched up to this many triples. Of a long one, only the last so many are scored."""
REPEAT_CHANCE = 0.2
"""How often a name is the same as the one before, in the text of a model whose window holds both."""

MAX_PAPER_NAMES = 10_000
"""The paper's matrix B has a row and a column for each name."""


def base_model(
    recipe: ModelRecipe | None = None,
    *,
    k: int = 3,
    name_pool: int = NAME_POOL,
    seed: int = 0,
    quiet: bool = False,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """Return the model that the default run starts PPO from, and its tokenizer.

    It is trained on the CPU once for each set of arguments, and kept under `HF_HOME/assets`.
    The paper's model has no base: its weights are zero.
    """
    recipe = recipe or ModelRecipe()
    check_limits({"name_pool": name_pool})
    if recipe.architecture == "paper":
        require_at_most(MAX_PAPER_NAMES, name_pool=name_pool)
        model: PreTrainedModel = PaperModel(
            PaperConfig(k=k, name_pool=name_pool, train_up_row=recipe.train_up_row)
        )
        AgentConfig(k, name_pool, "paper", "transition").attach(model)
        return model, build_tokenizer(k, name_pool, recipe.max_positions)
    code = Path(__file__).read_bytes() + Path(small_model.__file__).read_bytes()
    key = hashlib.sha256(repr((recipe, k, name_pool, seed, torch.__version__, code)).encode()).hexdigest()

    def build(folder: Path) -> None:
        """Build the small model, train it on recall if the recipe says so, and save it in `folder`."""
        tokenizer = build_tokenizer(k, name_pool, recipe.max_positions)
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(seed)
            model = small_model.build_model(recipe, tokenizer, k=k, name_pool=name_pool)
        if recipe.base_steps:
            train_recall(model, recipe, k=k, name_pool=name_pool, seed=seed, quiet=quiet)
        record_as_base(model, k, name_pool)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    folder = cached(cached_assets_path("tree-tasks", "bases") / key[:16], build)
    model, tokenizer, _ = load_model(str(folder), AgentOptions(device="cpu"))
    return model, tokenizer


class RecallBatch(NamedTuple):
    """Random text, and what the model should predict at each of its names."""

    ids: Int[Tensor, "row token"]
    recalled: Float[Tensor, "row triple action"]
    """The share of each action among those that followed the name earlier; uniform for a new name."""


def recall_batch(
    generator: torch.Generator, *, rows: int, triples: int, k: int, name_pool: int, repeats: float = 0.0
) -> RecallBatch:
    """Draw rows of random text, with the share of each action among those that followed each name before.

    A row is BOS and `triples` independent triples of a status, name and action, over half as many names.
    With the chance `repeats`, a name is replaced by the one before it.
    """

    def draw(bound: int, columns: int = triples) -> Tensor:
        """Return `rows` by `columns` random integers below `bound`."""
        return torch.randint(bound, (rows, columns), generator=generator)

    words = keywords(k)
    distinct_names = max(triples // 2, 1)
    names = draw(name_pool, distinct_names).gather(1, draw(distinct_names))
    if repeats:
        is_kept = torch.rand(rows, triples, generator=generator) >= repeats
        names = names.gather(1, (torch.arange(triples) * is_kept).cummax(1).values)
    actions = draw(k + 1)
    statuses = torch.tensor([words.index(OPEN), words.index(DEAD_END)])[draw(2)]
    body = torch.stack([statuses, names + len(words), actions + len(words) - k - 1], dim=-1)
    counts = (names[:, :, None] == names[:, None, :]).tril(-1).float() @ F.one_hot(actions, k + 1).float()
    return RecallBatch(
        F.pad(body.flatten(1), (1, 0), value=words.index(BOS)), F.normalize(counts + 1e-9, p=1, dim=-1)
    )


def train_recall(
    model: PreTrainedModel, recipe: ModelRecipe, *, k: int, name_pool: int, seed: int, quiet: bool
) -> None:
    """Train the model in place to predict the actions that followed each name, and sharpen its attention.

    The sequences lengthen in equal phases. The model also echoes the word before each name: recall alone
    drives the first layer to ignore that word, so that PPO has no gradient left to find it with.
    """
    first_action = len(keywords(k)) - k - 1
    generator = torch.Generator().manual_seed(seed)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    sees_last_name = recipe.architecture == "gpt_neo" and recipe.window >= NAME_WINDOW
    probe = torch.zeros(k + 3, recipe.hidden_size, requires_grad=True)  # It is not kept.
    parameters.append(probe)
    matrices = [weight for weight in parameters if weight.dim() > 1]
    vectors = [weight for weight in parameters if weight.dim() == 1]
    groups = [
        {"params": matrices, "weight_decay": recipe.base_weight_decay},
        {"params": vectors, "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, recipe.base_learning_rate, betas=(0.9, 0.98), fused=True)
    steps = recipe.base_steps
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, 2 * (1 - step / steps)))
    name_vectors = model.transformer.wte.weight[first_action + k + 1 :, -recipe.name_size :]
    clean_vectors = name_vectors.clone()
    fast = fast_path.applies_to(model)
    with progress_bar(quiet=quiet) as bar:
        line = bar.add_task("Recall base", total=steps)
        for step in range(steps):
            triples = recipe.base_lengths[step * len(recipe.base_lengths) // steps]
            rows = max(TARGETS_PER_STEP // triples, 1)
            if recipe.base_name_noise:
                name_vectors.copy_(_with_noise(clean_vectors, recipe.base_name_noise, generator))
            repeats = REPEAT_CHANCE if sees_last_name else 0.0
            ids, recalled = recall_batch(
                generator, rows=rows, triples=triples, k=k, name_pool=name_pool, repeats=repeats
            )
            names = torch.arange(2, ids.shape[1], 3)[-TARGETS_PER_STEP:]
            if fast:
                hidden = fast_path.hidden_states(
                    model, ids, names.expand(rows, -1), names.expand(rows, -1) > 0
                )
            else:
                hidden = model.base_model(ids, use_cache=False)[0][:, names].flatten(0, 1)
            logits = F.linear(hidden, model.lm_head.weight[: first_action + k + 1])
            echo = F.cross_entropy(logits[:, :first_action], ids[:, names - 1].flatten())
            recall = F.cross_entropy(logits[:, first_action:], recalled[:, -len(names) :].flatten(0, 1))
            loss = recall + recipe.base_echo * echo
            if sees_last_name:
                answers = F.linear(hidden, probe).unflatten(0, (rows, -1))
                last_action, same_name = _probe_losses(answers, ids, names, first_action)
                loss = loss + recipe.base_echo * last_action + recipe.base_same_name * same_name
            loss.backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            bar.advance(line)
    name_vectors.copy_(clean_vectors)
    _sharpen(model, recipe.base_sharpening)


def _with_noise(vectors: Float[Tensor, "name size"], noise: float, generator: torch.Generator) -> Tensor:
    """Return the vectors with noise of that relative size added. They keep their length and zero mean.

    Some names then look far more alike than any two do in a game, which leaves the model a margin.
    """
    noisy = vectors + noise * vectors.std() * torch.randn(vectors.shape, generator=generator)
    return F.normalize(noisy - noisy.mean(1, keepdim=True), dim=1) * vectors.norm(dim=1, keepdim=True)


def _probe_losses(
    answers: Float[Tensor, "row name answer"], ids: Int[Tensor, "row token"], names: Tensor, first_action: int
) -> tuple[Tensor, Tensor]:
    """Return a linear probe's losses at the positions `names`: on the last action, and on comparing names.

    Its first two answers are whether the name equals the one before, and whether it equals any before.
    """
    answers, names = answers[:, 1:], names[1:]  # Nothing comes before the first.
    last_action = F.cross_entropy(answers[..., 2:].mT, ids[:, names - 2] - first_action)
    is_earlier = torch.arange(ids.shape[1]) < names[:, None]
    is_last = ids[:, names] == ids[:, names - 3]
    is_known = ((ids[:, names, None] == ids[:, None]) & is_earlier).any(-1)
    truth = torch.stack([is_last, is_known], -1).float()
    return last_action, F.binary_cross_entropy_with_logits(answers[..., :2], truth)


@torch.no_grad()
def _sharpen(model: PreTrainedModel, factor: float) -> None:
    """Scale the attention scores after the first layer, so that a match outweighs a longer context."""
    for block in model.transformer.h[1:]:
        if model.config.model_type == "gpt2":
            for tensor in (block.attn.c_attn.weight, block.attn.c_attn.bias):
                tensor[..., : model.config.hidden_size] *= factor
        else:
            block.attn.attention.q_proj.weight *= factor
