"""Pay the agent for short searches, with reward functions as TRL's trainers take them.

python examples/custom_reward.py runs/short
"""

import sys
from typing import Any

from training import ModelRecipe, PPOConfig, PPOTrainer, base_model


def found_goal(outcome: list[str], **_: object) -> list[float]:
    """Pay 1 for each episode that ended at the goal."""
    return [float(ending == "goal") for ending in outcome]


def brevity(completions: list[list[dict[str, Any]]], **_: object) -> list[float]:
    """A completion is the chat after the first observation: a call and its result for ending move."""
    return [-len(chat) / 2 for chat in completions]


def main(output_dir: str, recipe: ModelRecipe | None = None, **settings: Any) -> PPOTrainer:
    model, tokenizer = base_model(recipe)
    config = PPOConfig(output_dir, reward_weights=[1.0, 0.01], **settings)
    trainer = PPOTrainer(model, config, tokenizer, reward_funcs=[found_goal, brevity])
    trainer.train()
    trainer.save_model()
    return trainer


if __name__ == "__main__":
    main(sys.argv[1])
