"""Train an agent that searches: `accelerate launch training/ppo.py`, or `tree-tasks train`.

This file gives the help without torch, which takes seconds to import. `training/runs/run.py` does the rest.
"""

import sys
from dataclasses import fields
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])  # Use this checkout, installed or not.

from training.options import ModelRecipe, PPOOptions, RunOptions, defaults_of
from tree_tasks.cli.flags import as_list
from tree_tasks.cli.terminal import exit_status

HELP = """usage: tree-tasks train [flags]

Train an agent to search, by PPO. Defaults are in brackets.

the run:
  --config                      A YAML recipe, or the name of one in training/recipes. Flags override it.
{}

tasks, curriculum and PPO:
{}

the small model:
{}

the most used of TRL's other flags (--help_all explains them all):
  --resume_from_checkpoint      Continue this run folder or checkpoint, with its own recipe.
  --epsilon                     How far the probability ratio may move before it is clipped. (0.2)
  --beta                        The weight of the KL penalty against the starting model. (0)
  --model_name_or_path          A folder or Hub id to fine-tune. It has other defaults: see docs/training.md.
  --model_revision              Its branch, tag or commit.
  --use_peft                    Train a LoRA adapter, which is merged when the agent is saved.
  --lora_target_modules         Where LoRA goes, such as all-linear.
  --chat_template_kwargs        For its chat template, as JSON, such as {{"enable_thinking": false}}.
  --report_to                   A logger, such as wandb or tensorboard.
  --push_to_hub                 Publish the agent when the run ends.
  --hub_model_id                USER/NAME. By default, the folder's name.

Example: tree-tasks train --config ranked --seed 1 --output_dir runs/ranked"""


def main(argv: list[str]) -> int:
    """Run `tree-tasks train` with these flags, and return its exit status.

    With `--help` or `-h`, it prints the help and exits, without importing torch.
    """
    if "--help" in argv or "-h" in argv:
        print(HELP.format(*map(_flag_help, (RunOptions, PPOOptions, ModelRecipe))))
        raise SystemExit(0)
    from training.runs.run import train

    return train(argv)


def _flag_help(group: type) -> str:
    """Return a line of help for each setting of a dataclass."""
    lines = []
    for spec, default in zip(fields(group), defaults_of(group).values(), strict=True):
        brackets = f" ({' '.join(map(str, as_list(default)))})" if default else ""
        lines.append(f"  --{spec.name:<28}{spec.metadata['help']}{brackets}")
    return "\n".join(lines)


if __name__ == "__main__":
    sys.exit(exit_status(lambda: main(sys.argv[1:])))
