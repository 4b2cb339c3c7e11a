"""Stock tools doing our jobs: `generate` for playing, and `GRPOTrainer` for training the small model."""

from collections.abc import Sequence

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from agents import Agent
from agents.families.loading import format_of, load_model
from agents.options import AgentOptions
from agents.rendering.words import WordFormat
from agents.rollouts import Act
from benchmarks.jobs import TRAINING_SETTINGS, CountedEpisode
from training.rl.grpo_rollouts import success
from tree_tasks import Episode, TaskFamily, randomized_dfs


class StockGenerate(Agent):
    """A trained agent that runs by `generate` on each whole transcript every turn, as its card's code does.

    In its favour, its replies are not parsed: the games follow DFS, as the agent's own nearly always do.
    """

    def __init__(self, name: str) -> None:
        self._model, self._tokenizer, _ = loaded = load_model(
            name, AgentOptions(device="cpu", dtype="float32")
        )
        assert loaded.config, "only a trained agent has a format of its own"
        self._format = format_of(self._model, self._tokenizer, loaded.config)

    def begin(self, episodes: Sequence[Episode]) -> Act:
        renderings = list(map(self._format.render, episodes))

        def act(live: list[int]) -> list[int]:
            self._run([renderings[row].ids for row in live])
            return [randomized_dfs(episodes[row]) for row in live]

        return act

    def _run(self, prompts: list[list[int]]) -> None:
        """Generate a reply to each prompt."""
        padded = self._tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        self._model.generate(**padded)


class StockForward(StockGenerate):
    """The same for one game, by a single forward pass a step. In its favour, nothing is sampled."""

    @torch.inference_mode()
    def _run(self, prompts: list[list[int]]) -> None:
        """Compute the logits after the one prompt."""
        self._model(torch.tensor(prompts), use_cache=False, logits_to_keep=1)


def stock_grpo(rollouts: int) -> GRPOTrainer:
    """Return a stock trainer that plays the small model at depth 2 through TRL's `rollout_func`.

    It has our batch sizes and float32, one token an action, no activation checkpointing and no KL. In its
    favour, it drops finished episodes, and takes one optimizer step a rollout, which spares it a forward
    pass and lets it sort episodes by length.
    """
    model, tokenizer, _ = load_model("bundled")
    family = TaskFamily(2)
    words = WordFormat(tokenizer, family.k, family.name_pool)
    model.generation_config.use_cache = False  # One token is generated, so a cache is wasted work.

    @torch.no_grad()
    def play(prompts: list[str], _: GRPOTrainer) -> dict[str, object]:
        episodes = [CountedEpisode(family.task(0, int(prompt[1:]))) for prompt in prompts]
        renderings = list(map(words.render, episodes))
        while live := [row for row, episode in enumerate(episodes) if episode.outcome is None]:
            ids = torch.tensor([renderings[row].ids for row in live])
            written = model.generate(
                ids, attention_mask=torch.ones_like(ids), generation_config=model.generation_config
            )
            for row, token in zip(live, written[:, -1].tolist(), strict=True):
                episodes[row].step(token - words.actions[0][0])
        completions = [rendering.ids[3:-2] for rendering in renderings]
        return {
            "prompt_ids": [rendering.ids[:3] for rendering in renderings],
            "completion_ids": completions,
            "logprobs": None,
            "env_mask": [[int(index % 3 == 0) for index in range(len(ids))] for ids in completions],
            "won": [episode.reward for episode in episodes],
        }

    config = GRPOConfig(
        max_steps=rollouts,
        per_device_train_batch_size=64,
        gradient_accumulation_steps=4,
        num_generations=8,
        max_completion_length=80,
        bf16=False,
        activation_checkpointing=False,
        dataloader_pin_memory=False,
        logging_steps=20,
        **TRAINING_SETTINGS,
    )
    prompts = Dataset.from_dict({"prompt": [f"n{index}" for index in range(family.name_pool)]})
    return GRPOTrainer(model, success, config, prompts, processing_class=tokenizer, rollout_func=play)
