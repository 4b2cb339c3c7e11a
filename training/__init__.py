"""PPO on TRL, with a depth curriculum. `training/ppo.py` is the command."""

from training.base import base_model
from training.config import ModelRecipe, PPOConfig
from training.trainer import PPOTrainer

__all__ = ["ModelRecipe", "PPOConfig", "PPOTrainer", "base_model"]
