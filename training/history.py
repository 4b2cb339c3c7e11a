"""The stages of training that a model's weights have been through. An agent's config lists them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel

from agents import run_folder
from agents.families.config import AgentConfig, Training
from tree_tasks.storage.files import read_json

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
    stage: Training = {"trainer": trainer, "depths": sorted(set(depths)), "interface": agent.interface}
    stage |= {"environment": agent.environment, "reward_funcs": agent.reward_funcs, "base_model": base_model}
    agent.history = [*(agent.history or ()), stage]
    return stage


def facts_of(recipe: Mapping[str, Any]) -> Training:
    """What only a run knows. A model with a revision came from the Hub, so its name is no local path."""
    return {
        "base_model": recipe["model_name_or_path"] if "model_revision" in recipe else None,
        "preparation": {key: recipe[key] for key in _PREPARATION if key in recipe},
    }


def history_of(model: PreTrainedModel) -> list[Training]:
    """An agent from a release that kept none has its last stage in the run.json beside it."""
    agent, folder = AgentConfig.of(model), Path(model.name_or_path)
    if agent is None or agent.history is not None:
        return (agent and agent.history) or []
    if not model.name_or_path or agent.base or folder.name == run_folder.BASE:
        return []
    recipe = (
        read_json(folder / run_folder.RUN_FILE)["recipe"] if (folder / run_folder.RUN_FILE).is_file() else {}
    )
    trainer = "imitation" if agent.imitation else "PPO" if recipe else "unrecorded"
    return [add_stage(agent, trainer, recipe.get("depths", [])) | facts_of(recipe)]
