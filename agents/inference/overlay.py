"""An agent stored as its trained weights alone, in half precision, and laid over its base on first use.

`python -m agents.inference.overlay RUN FOLDER` writes one.
"""

import shutil
import sys
from pathlib import Path

import torch
from huggingface_hub import cached_assets_path
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from agents.run_folder import RUN_FILE
from tree_tasks.errors import InputError, first_line
from tree_tasks.storage.cache import cached
from tree_tasks.storage.files import atomic, read_json

OVERLAY_FILE = "overlay.safetensors"
_COPIED = (
    "config.json generation_config.json tokenizer.json tokenizer_config.json chat_template.jinja "
    f"{RUN_FILE} recipe.yaml"
).split()


def _base_weights(name: str, revision: str | None) -> dict[str, torch.Tensor]:
    try:
        model = AutoModelForCausalLM.from_pretrained(
            name, revision=revision, use_safetensors=True, use_kernels=False
        )
    except Exception as error:  # The Hub client, safetensors and transformers share no base class.
        raise InputError(
            f"this agent is laid over {name}, which must be downloaded once, and cannot be now: "
            f"{first_line(error)}"
        ) from error
    return dict(model.float().state_dict())


def write_overlay(run: Path, folder: Path) -> None:
    recipe = read_json(run / RUN_FILE)["recipe"]
    origin = {"base": recipe["model_name_or_path"], "revision": recipe.get("model_revision", "")}
    base = _base_weights(origin["base"], origin["revision"] or None)
    changed = {
        name: weight.half()
        for name, weight in load_file(run / "model.safetensors").items()
        if not torch.equal(weight, base[name])
    }
    with atomic(folder) as partial:
        partial.mkdir()
        save_file(changed, partial / OVERLAY_FILE, origin)
        for name in _COPIED:
            shutil.copy(run / name, partial)


def assembled(overlay: Path, key: str) -> Path:
    """The folder of the whole, stock model, which is kept under `HF_HOME/assets` by this key."""

    def build(folder: Path) -> None:
        with safe_open(overlay / OVERLAY_FILE, "pt") as file:
            origin = file.metadata()
        weights = _base_weights(origin["base"], origin["revision"] or None) | load_file(
            overlay / OVERLAY_FILE
        )
        with torch.random.fork_rng(devices=[]):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(overlay))
        model.load_state_dict({name: weights[name] for name in model.state_dict()})
        model.save_pretrained(folder)
        shutil.copytree(overlay, folder, ignore=shutil.ignore_patterns(OVERLAY_FILE), dirs_exist_ok=True)

    return cached(cached_assets_path("tree-tasks", "agents") / key, build)


if __name__ == "__main__":
    write_overlay(*map(Path, sys.argv[1:]))
