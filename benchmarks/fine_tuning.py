"""The distilgpt2 recipe, beside its bare model and beside full fine-tuning in GPT-2's own tokens."""

import tempfile
from typing import Any

from agents.families.loading import load_model
from benchmarks.throughput import bare_seconds, measure_ppo
from training import PPOConfig, PPOTrainer
from training.runs.settings import read_recipe
from tree_tasks import Episode, Move, randomized_dfs


class Guided(Episode):
    """It follows DFS whatever the model chose, so that games have the length of a trained agent's."""

    def step(self, move: Move | int) -> None:
        super().step(randomized_dfs(self))


def _run(name: str, recipe: dict[str, Any], rollouts: int, **options: Any) -> dict[str, float]:
    sizes = {key: recipe[key] for key in ("per_device_train_batch_size", "steps_per_generation")}
    steps = rollouts * sizes["steps_per_generation"]
    (model, tokenizer, _) = load_model(name)
    with tempfile.TemporaryDirectory() as folder:
        fixed: dict[str, Any] = {
            "learning_rate": 0.0,
            "save_strategy": "no",
            "disable_tqdm": True,
            "use_cpu": True,
        }
        config = PPOConfig(folder, depths=[2], max_steps=steps, **fixed | sizes | options)
        speed, batches = measure_ppo(PPOTrainer(model, config, tokenizer, environment=Guided))
    bare = bare_seconds(model, batches[-1], sizes["per_device_train_batch_size"])
    ours = int(batches[-1].step_mask.sum()) / speed["actions_per_second"]
    return {"actions_per_second": speed["actions_per_second"], "times_the_bare_model": ours / bare}


def fine_tuning() -> dict[str, Any]:
    recipe = read_recipe("pretrained") | read_recipe("distilgpt2")
    own = _run(recipe["model_name_or_path"], read_recipe("own-tokens"), 3)
    results = {"own_tokens": own}
    for length in dict.fromkeys(recipe["context_actions"]):
        ours = _run("bundled-gpt2", recipe, 2, train_layers=recipe["train_layers"], context_actions=[length])
        results[f"contexts_of_{length}"] = ours | {
            "times_faster": ours["actions_per_second"] / own["actions_per_second"]
        }
    return results
