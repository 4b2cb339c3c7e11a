"""Train a chat model with stock TRL, and then evaluate it, analyse it and preview its upload.

python examples/train_with_trl.py HuggingFaceTB/SmolLM2-135M-Instruct runs/trl

The model first imitates depth-first search, so its results say nothing about learning from reward alone.
The sizes suit a CPU with fast bfloat16. On any other CPU, add `"bf16": False` to `SHARED`.
"""

import sys

import torch
from datasets import Dataset, load_dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

from agents import evaluate
from agents.circuits import analyze
from hub_cards import build_dataset, push
from training import extend_template
from tree_tasks import TreeToolEnvironment, read_tasks, rule_penalty

SHARED = {"use_cpu": not torch.accelerator.is_available(), "activation_checkpointing": False}


def main(name: str, folder: str, games: int = 160, grpo_steps: int = 6, episodes: int = 64) -> None:
    data, agent = f"{folder}/data", f"{folder}/agent"
    build_dataset(data, model="dfs", depths=[1, 2], shape="perfect", train=games, validation=0, test=episodes)
    model = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    tokenizer = AutoTokenizer.from_pretrained(name)
    extend_template(tokenizer, model.config)  # Some templates, such as SmolLM2's, would drop every call.
    layers = model.get_decoder().layers
    model.requires_grad_(False)
    layers[len(layers) // 3 :].requires_grad_(True)  # Training only the later layers saves time.

    imitation = SFTConfig(
        f"{folder}/sft",
        assistant_only_loss=True,
        max_length=None,
        num_train_epochs=1,
        per_device_train_batch_size=1,
        learning_rate=2e-4,
        warmup_steps=10,
        save_strategy="no",
        **SHARED,
    )
    trajectories = load_dataset(data, split="train")
    SFTTrainer(model, imitation, train_dataset=trajectories, processing_class=tokenizer).train()

    reinforcement = GRPOConfig(
        agent,
        max_steps=grpo_steps,
        per_device_train_batch_size=4,
        num_generations=4,
        max_tool_calling_iterations=5,  # No search at depth 1 takes more moves.
        max_completion_length=256,  # This counts all calls and results of a game.
        save_strategy="no",
        **SHARED,
    )
    rows = [TreeToolEnvironment.row(task) for task in read_tasks(data, split="train") if task.depth == 1]
    trainer = GRPOTrainer(
        model,
        rule_penalty,  # The environment itself pays for the goal.
        reinforcement,
        Dataset.from_list(rows),
        processing_class=tokenizer,
        environment_factory=TreeToolEnvironment,
    )
    trainer.train()
    trainer.save_model()

    # The card takes its results from these two subfolders.
    evaluate(agent, f"{agent}/evaluation", tasks=data)
    analyze(agent, f"{agent}/analysis", depth=1, probes=episodes // 4, episodes=episodes // 2)
    print(push(agent, "USER/NAME", dry_run=True).card)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2])
