"""Train a tool-calling model on tree search with TRL's own `GRPOTrainer`.

python examples/grpo_with_tools.py Qwen/Qwen3-0.6B --output_dir runs/grpo --max_steps 100
"""

import sys

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer, TrlParser

from tree_tasks import TaskFamily, TreeToolEnvironment, rule_penalty, task_record


def main(model: str, *flags: str) -> GRPOTrainer:
    (config,) = TrlParser(GRPOConfig).parse_args_and_config(flags)
    family = TaskFamily(depth=1)
    # `reset` gets each row, and adds the rules and the first observation to its prompt.
    prompt = [{"role": "user", "content": ""}]
    tasks = Dataset.from_list(
        [{**task_record(family.task(0, index, "train")), "prompt": prompt} for index in range(1000)]
    )
    trainer = GRPOTrainer(
        model, rule_penalty, args=config, train_dataset=tasks, environment_factory=TreeToolEnvironment
    )
    trainer.train()
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main(*sys.argv[1:])
