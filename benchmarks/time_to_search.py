"""Episodes and time, base included, until success at depth 4 passes 0.95: our recipe and the plain one."""

import tempfile
import time
from typing import Any

import torch
import torch.nn.functional as F
from transformers import PrinterCallback, TrainerCallback

from agents import rollout
from agents.formats.vocabulary import build_tokenizer, keywords
from training import PPOTrainer
from training.pretrain.recall import RecallBatch, recall_batch, train_recall
from training.pretrain.small_model import build_model
from training.runs.settings import build_settings, read_recipe
from tree_tasks import Episode, Stream, TaskFamily

CHECK_EVERY_STEPS, CHECK_EPISODES, TARGET = 100, 200, 0.95


def sampled_recall(generator: torch.Generator, **shape: int) -> RecallBatch:
    """The plain recipe's text: a name repeats an earlier action 85% of the time. That word is the target."""
    ids = recall_batch(generator, **shape).ids
    names, actions = ids[:, 2::3], ids[:, 3::3]
    earlier = (names[:, :, None] == names[:, None, :]).tril(-1)
    copies = earlier.any(-1) & (torch.rand(names.shape, generator=generator) < 0.85)
    source = torch.where(
        copies,
        (earlier * torch.rand(earlier.shape, generator=generator)).argmax(-1),
        torch.arange(names.shape[1]),
    )
    for _ in range(names.shape[1].bit_length()):  # Follow each chain of copies back to its original.
        source = source.gather(1, source)
    actions.copy_(actions.gather(1, source))
    k = shape["k"]
    return RecallBatch(ids, F.one_hot(actions - (len(keywords(k)) - k - 1), k + 1).float())


class _Watch(TrainerCallback):
    """Only stops the clock: no weights are chosen by it, and its own time is not counted."""

    def __init__(self, trainer: PPOTrainer) -> None:
        self.trainer, self.seconds, self.success = trainer, 0.0, 0.0

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step % CHECK_EVERY_STEPS == 0 and self.trainer.curriculum.stage:
            start, family = time.perf_counter(), TaskFamily(4)
            games = [
                Episode(family.task(args.seed, index, "validation"), Stream(index))
                for index in range(CHECK_EPISODES)
            ]
            self.success = sum(game.reward for game in rollout(self.trainer.policy, games)) / CHECK_EPISODES
            control.should_training_stop |= self.success > TARGET
            self.seconds += time.perf_counter() - start


def time_to_search(recipe: str, seed: int) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        settings = build_settings(
            read_recipe(recipe)
            | {"seed": seed, "output_dir": folder, "save_strategy": "no", "disable_tqdm": True}
        )
        args, small, start = settings.args, settings.small, time.perf_counter()
        torch.manual_seed(seed)
        tokenizer = build_tokenizer(args.k, args.name_pool, small.max_positions)
        model = build_model(small, tokenizer, k=args.k, name_pool=args.name_pool)
        train_recall(model, small, seed=seed, draw=recall_batch if recipe == "default" else sampled_recall)
        base_seconds = time.perf_counter() - start
        trainer = PPOTrainer(model, args, tokenizer)
        watch = _Watch(trainer)
        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(watch)
        trainer.train()
    return {
        "passed": watch.success > TARGET,
        "last_success": watch.success,
        "episodes": trainer.curriculum.episodes,
        "base_seconds": base_seconds,
        "seconds": time.perf_counter() - start - watch.seconds,
    }
