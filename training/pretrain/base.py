"""The small model after recall training, kept in a cache for reuse."""

import hashlib
import inspect
from pathlib import Path

import torch
from huggingface_hub import cached_assets_path
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from agents.families.config import AgentConfig
from agents.families.loading import load_model
from agents.families.paper import PaperConfig, PaperModel
from agents.options import AgentOptions
from agents.rendering.vocabulary import build_tokenizer
from training.options import ModelRecipe, check_limits
from training.preparing import record_as_base
from training.pretrain import recall, small_model
from tree_tasks.cli.terminal import progress_bar
from tree_tasks.errors import require_at_most
from tree_tasks.game.tasks import NAME_POOL
from tree_tasks.storage.cache import cached

MAX_PAPER_NAMES = 10_000
"""B has a row and a column for each."""


def base_model(
    recipe: ModelRecipe | None = None,
    *,
    k: int = 3,
    name_pool: int = NAME_POOL,
    seed: int = 0,
    quiet: bool = False,
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """The model that the default run starts PPO from, and its tokenizer.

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
    code = inspect.getsource(recall) + inspect.getsource(small_model)
    key = hashlib.sha256(repr((recipe, k, name_pool, seed, torch.__version__, code)).encode()).hexdigest()[
        :16
    ]

    def build(folder: Path) -> None:
        tokenizer = build_tokenizer(k, name_pool, recipe.max_positions)
        with torch.random.fork_rng(devices=[]), progress_bar(quiet=quiet or not recipe.base_steps) as bar:
            torch.manual_seed(seed)
            model = small_model.build_model(recipe, tokenizer, k=k, name_pool=name_pool)
            line = bar.add_task("Recall base", total=recipe.base_steps)
            recall.train_recall(model, recipe, seed=seed, on_step=lambda: bar.advance(line))
        record_as_base(model, k, name_pool)
        model.save_pretrained(folder)
        tokenizer.save_pretrained(folder)

    folder = cached(cached_assets_path("tree-tasks", "bases") / key, build)
    model, tokenizer, _ = load_model(str(folder), AgentOptions(device="cpu"))
    return model, tokenizer
