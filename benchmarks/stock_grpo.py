"""The peer: stock `GRPOTrainer` playing our tasks through each of its two public hooks.

Both get the same model, batch sizes and float32 as ours, no activation checkpointing, no KL and
one token an action. In their favour, they take one optimizer step a rollout, which spares TRL a
forward pass and lets it sort episodes by length. `rollout_func` also drops finished episodes.
"""

from typing import Any

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from agents.families.loading import load_model
from agents.rendering.words import WordFormat
from tree_tasks import Episode, Move, TaskFamily, TreeToolEnvironment, task_record

FAMILY = TaskFamily(2)

# TRL wants a template that can show any tool.
TOOL_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %} {% if not m.tool_calls %}{{ m.content }}{% else %}"
    "{% set f = m.tool_calls[0].function %}{% if f.name == 'up' %}up()"
    "{% elif f.name == 'down' %}down({{ f.arguments.child or 1 }})"
    "{% else %}{{ f.name }} {{ f.arguments }}{% endif %}{% endif %}{% endfor %}"
)
RESPONSE_TEMPLATE = {
    "defaults": {"role": "assistant"},
    "start_anchor_pattern": r"n\d+|goal",
    "fields": {
        "tool_calls": {
            "open_pattern": r"(?P<name>up|down)\(",
            "close_pattern": r"\)",
            "repeats": True,
            "content": "text",
            "transform": {
                "type": "function",
                "function": {"name": "{name}", "arguments": {"child": "{content}"}},
            },
        },
        "content": {"content": "text"},
    },
}


def _config(folder: str, rollouts: int, **options: Any) -> GRPOConfig:
    return GRPOConfig(
        folder,
        max_steps=rollouts,
        per_device_train_batch_size=64,
        gradient_accumulation_steps=4,
        num_generations=8,
        learning_rate=0.0,
        bf16=False,
        activation_checkpointing=False,
        use_cpu=True,
        save_strategy="no",
        logging_steps=20,
        disable_tqdm=True,
        max_completion_length=80,
        dataloader_pin_memory=False,
        **options,
    )


def with_rollout_func(folder: str, rollouts: int, played: list[Episode]) -> GRPOTrainer:
    model, tokenizer, _ = load_model("bundled")
    compact = WordFormat(tokenizer, FAMILY.k, FAMILY.name_pool)
    generation = model.generation_config
    first_action = compact.actions[0][0]
    generation.use_cache = False  # One token is generated, so a cache is wasted work.

    @torch.no_grad()
    def rollout(prompts: list[str], _: GRPOTrainer) -> dict[str, Any]:
        episodes = [Episode(FAMILY.task(0, int(prompt[1:]))) for prompt in prompts]
        renderings = list(map(compact.render, episodes))
        while live := [row for row, episode in enumerate(episodes) if episode.outcome is None]:
            ids = torch.tensor([renderings[row].ids for row in live])
            tokens = model.generate(ids, attention_mask=torch.ones_like(ids), generation_config=generation)[
                :, -1
            ]
            for row, token in zip(live, tokens.tolist(), strict=True):
                episodes[row].step(token - first_action)
        played.extend(episodes)
        completions = [rendering.ids[3:-2] for rendering in renderings]
        return {
            "prompt_ids": [rendering.ids[:3] for rendering in renderings],
            "completion_ids": completions,
            "logprobs": None,
            "env_mask": [[int(index % 3 == 0) for index in range(len(ids))] for ids in completions],
            "won": [episode.reward for episode in episodes],
        }

    def success(won: list[float], **_: object) -> list[float]:
        return won

    prompts = Dataset.from_dict({"prompt": [f"n{index}" for index in range(FAMILY.name_pool)]})
    return GRPOTrainer(
        model, success, _config(folder, rollouts), prompts, processing_class=tokenizer, rollout_func=rollout
    )


def with_environment_factory(folder: str, rollouts: int, played: list[Episode]) -> GRPOTrainer:
    model, tokenizer, _ = load_model("bundled")
    tokenizer.chat_template, tokenizer.response_template = TOOL_TEMPLATE, RESPONSE_TEMPLATE
    model.generation_config.eos_token_id = tokenizer.eos_token_id
    stop, others = tokenizer.eos_token_id, model.generation_config.suppress_tokens
    over = tokenizer.convert_tokens_to_ids("goal")
    # One token a turn. The model cannot say that it is done, so a last word "goal" forces the stop.
    generation = {
        "max_new_tokens": 1,
        "suppress_tokens": [token for token in others if token != stop],
        "sequence_bias": [[[stop], -1e4], [[over, stop], 2e4]],
    }

    class Environment(TreeToolEnvironment):
        def __init__(self) -> None:
            super().__init__(show_rules=False)

        def up(self, child: str = "") -> str:
            """Move to the parent.

            Args:
                child: Empty. The response template gives every call this argument.
            """
            return super().up()

        def _play(self, move: Move) -> str:
            result = super()._play(move)
            if self._episode.outcome is None:
                return result
            played.append(self._episode)
            return "goal"

    rows = [
        {**task_record(FAMILY.task(0, index)), "prompt": [{"role": "user", "content": ""}]}
        for index in range(512)
    ]
    config = _config(folder, rollouts, generation_kwargs=generation)
    return GRPOTrainer(
        model,
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=tokenizer,
        environment_factory=Environment,
    )
