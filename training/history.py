"""The stages of training that a model's weights have been through. An agent's config lists them."""

from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedModel

from agents.families.config import AgentConfig, Training

_PREPARATION = (
    "architecture",
    "base_steps",
    "keep_layers",
    "train_layers",
    "single_tokens",
    "call_steps",
    "recall_steps",
)


def add_stage(
    agent: AgentConfig, trainer: str, depths: Sequence[int], base_model: str | None = None
) -> Training:
    """Note the training that is about to begin, with the agent's present variant and rewards."""
    stage: Training = {
        "trainer": trainer,
        "depths": sorted(set(depths)),
        "interface": " and ".join(agent.interface_names),
    }
    stage |= {"environment": agent.environment, "reward_funcs": agent.reward_funcs, "base_model": base_model}
    agent.history = [*agent.history, stage]
    return stage


def facts_of(recipe: Mapping[str, Any]) -> Training:
    """What only a run knows. A model with a revision came from the Hub, so its name is no local path."""
    return {
        "base_model": recipe["model_name_or_path"] if "model_revision" in recipe else None,
        "preparation": {key: recipe[key] for key in _PREPARATION if key in recipe},
    }


def history_of(model: PreTrainedModel) -> list[Training]:
    agent = AgentConfig.of(model)
    return agent.history if agent else []
