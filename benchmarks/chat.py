"""SmolLM2 in the chat format: our PPO beside stock `GRPOTrainer`, which generates each turn from scratch.

Both train the same layers in float32, on the same number of games, which follow DFS whatever the model
wrote. Both take one optimizer step a rollout. The recipe's warm-up has made the replies calls.
"""

import copy
import tempfile
import time
from functools import partial
from typing import Any

import torch
from trl import GRPOConfig, GRPOTrainer

from agents.decoding.decoder import plain_states
from agents.families.loading import load_model
from benchmarks.fine_tuning import Guided
from training import PPOConfig, PPOTrainer
from training.preparing import choose_trained_weights
from training.pretrain.calls import warm_up
from training.rl.advantages import Rollout
from training.rl.grpo_rollouts import chat_rollouts, success, task_prompts
from training.runs.settings import read_recipe
from tree_tasks import Move, TaskFamily

EPISODES, MINIBATCH = 16, 8


def chat(start: str | None = None) -> dict[str, Any]:
    """`start` is a model that already writes calls."""
    recipe = read_recipe("smollm2-chat")
    actions = []

    class Counted(Guided):
        def step(self, move: Move | int) -> None:
            actions.append(move)
            super().step(move)

    def speed(trainer: Any) -> float:
        actions.clear()
        began = time.perf_counter()
        trainer.train()
        return len(actions) / (time.perf_counter() - began)

    with tempfile.TemporaryDirectory() as folder:
        shared: dict[str, Any] = {
            "output_dir": folder,
            "max_steps": 1,
            "per_device_train_batch_size": MINIBATCH,
            "gradient_accumulation_steps": EPISODES // MINIBATCH,
            "generation_batch_size": EPISODES,
            "learning_rate": 0.0,
            "bf16": False,
            "activation_checkpointing": False,
            "use_cpu": True,
            "save_strategy": "no",
            "disable_tqdm": True,
            "dataloader_pin_memory": False,
        }
        ours = {key: recipe[key] for key in ("format", "train_layers", "max_new_tokens")}
        args = PPOConfig(depths=[1], **shared, **ours)
        model, tokenizer, _ = load_model(start or recipe["model_name_or_path"])
        model = warm_up(model, tokenizer, args, 0 if start else recipe["call_steps"], None)
        ppo = speed(PPOTrainer(copy.deepcopy(model), args, tokenizer, environment=Counted))
        choose_trained_weights(model, args, None)
        config = GRPOConfig(num_generations=2, max_completion_length=args.max_new_tokens, **shared)
        tasks = task_prompts(TaskFamily(1).task(0, index) for index in range(EPISODES))
        rollouts = partial(chat_rollouts, environment=Counted)
        grpo = speed(
            GRPOTrainer(model, success, config, tasks, processing_class=tokenizer, rollout_func=rollouts)
        )
    return {"actions_per_second": ppo, "stock_grpo": grpo, "times_faster": ppo / grpo}


class _OneRollout(PPOTrainer):
    def collect_rollout(self) -> Rollout:
        self.played = super().collect_rollout()
        return self.played


def chat_recipe(start: str = "bundled-chat") -> dict[str, float]:
    """`smollm2-search` at depth 2, beside the stock passes that sampling and an exact gradient would need.

    Those are one pass forward, and one forward and backward for each epoch. The rules are counted once.
    """
    recipe = read_recipe("smollm2-search")
    (model, tokenizer, _) = load_model(start)
    shared = "format max_new_tokens train_layers decisions_only detach_critic num_iterations".split()
    sizes = ["per_device_train_batch_size", "steps_per_generation"]
    with tempfile.TemporaryDirectory() as folder:
        options = {key: recipe[key] for key in (*shared, *sizes)}
        options |= {"learning_rate": 0.0, "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        options["max_steps"] = recipe["steps_per_generation"] * recipe["num_iterations"]
        trainer = _OneRollout(model, PPOConfig(folder, depths=[2], bf16=False, **options), tokenizer)
        began = time.perf_counter()
        trainer.train()
        ours = time.perf_counter() - began
    batch = trainer.played
    rules = int((batch.input_ids == batch.input_ids[:1]).all(0).cumprod(0).sum())
    rows = [
        ids[mask][rules if row else 0 :]
        for row, (ids, mask) in enumerate(zip(batch.input_ids, batch.token_mask, strict=True))
    ]
    began = time.perf_counter()
    for ids in rows:
        with torch.no_grad():
            plain_states(model, ids[None])
    forward = time.perf_counter() - began
    began = time.perf_counter()
    for ids in rows:
        plain_states(model, ids[None]).sum().backward()
    bare = forward + recipe["num_iterations"] * (time.perf_counter() - began)
    return {
        "actions_per_second": int(batch.step_mask.sum()) / ours,
        "times_the_bare_model": ours / bare,
        "times_one_forward_pass": ours / forward,
    }
