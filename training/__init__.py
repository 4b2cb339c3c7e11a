"""PPO on TRL, with a depth curriculum. `training/ppo.py` is the command."""

from typing import TYPE_CHECKING

from tree_tasks.lazy import on_first_use

if TYPE_CHECKING:
    from agents.rendering.stock import extend_template
    from training.config import PPOConfig
    from training.options import ModelRecipe
    from training.pretrain.recall import base_model
    from training.rl.trainer import PPOTrainer

__all__ = ["ModelRecipe", "PPOConfig", "PPOTrainer", "base_model", "extend_template"]
__getattr__ = on_first_use(
    base_model="training.pretrain.recall",
    extend_template="agents.rendering.stock",
    PPOConfig="training.config",
    ModelRecipe="training.options",
    PPOTrainer="training.rl.trainer",
)
