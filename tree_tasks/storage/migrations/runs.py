"""Agents, checkpoints and run records."""

import json
from pathlib import Path

from tree_tasks.storage.files import FORMAT_VERSION, JsonObject, check_version, read_json

_PREPARATION = (
    "architecture base_steps keep_layers train_layers single_tokens call_steps recall_steps".split()
)


def agent_config(stored: JsonObject, folder: Path | None) -> JsonObject:
    """An agent without a `history` has its one stage in the run.json beside it."""
    check_version(stored, "the agent's config.json")
    config = {"kind": "small" if stored.get("name_pool") else "pretrained", **stored}
    if config.get("history") is not None or config.get("format_version") == FORMAT_VERSION:
        return config
    if folder is None or config.get("base") or folder.name == "base":
        return config | {"history": []}
    recipe = read_json(folder / "run.json")["recipe"] if (folder / "run.json").is_file() else {}
    stage = {
        "trainer": "imitation" if config.get("imitation") else "PPO" if recipe else "unrecorded",
        "depths": sorted(set(recipe.get("depths", []))),
        "interface": config.get("interface", "updown"),
        "environment": config.get("environment"),
        "reward_funcs": config.get("reward_funcs", []),
        "base_model": recipe["model_name_or_path"] if "model_revision" in recipe else None,
        "preparation": {key: recipe[key] for key in _PREPARATION if key in recipe},
    }
    return config | {"history": [stage]}


def checkpoint_state(stored: JsonObject) -> JsonObject:
    """ppo_state.json."""
    added: JsonObject = {"seconds": 0.0, "code": None, "unlogged": {}, "sha256": {}}
    return added | stored | {"curriculum": {"weight": 1.0, **stored["curriculum"]}}


def run_record(stored: JsonObject) -> JsonObject:
    """run.json. Its recipe held mappings as JSON text, and one interface in place of a list."""
    recipe = {
        key: json.loads(value) if key.endswith("_kwargs") and isinstance(value, str) else value
        for key, value in stored["recipe"].items()
    }
    if isinstance(recipe.get("interface"), str):
        recipe["interface"] = [recipe["interface"]]
    return stored | {"recipe": recipe}
