"""What a run may do with its output folder: start, continue, or refuse."""

import shutil
from pathlib import Path
from typing import Any

from transformers.trainer_utils import get_last_checkpoint

from agents import run_folder
from agents.run_folder import RECIPE_FILE, RUN_FILE
from hub_cards.cards import CARD_FILE
from training.config import PPOConfig
from training.recipe import OPERATIONAL, read_recipe
from training.trainer import STATE_FILE
from tree_tasks.errors import InputError
from tree_tasks.files import read_json, remove

UNFINISHED = ".unfinished"
"""Marks a folder as a run's from its start, so that another's files are never taken for leftovers."""
_AFTER_TRAINING = (RUN_FILE, run_folder.EVALUATION, run_folder.ANALYSIS)
_AGENT = ("config.json", "model.safetensors")
_OURS = (
    *_AFTER_TRAINING,
    *_AGENT,
    CARD_FILE,
    RECIPE_FILE,
    run_folder.BASE,
    run_folder.SNAPSHOTS,
    run_folder.METRICS_FILE,
    run_folder.CURVE_FILE,
)


def plan(given: dict[str, Any]) -> tuple[dict[str, Any], Path | None]:
    """The settings to run with and the checkpoint to continue from, if any. Nothing is written."""
    if given.get("overwrite") and given.get("resume_from_checkpoint"):
        raise InputError("overwrite starts afresh, so it cannot go with resume_from_checkpoint.")
    checkpoint = _named_checkpoint(given)
    folder = Path(
        given.get("output_dir") or (checkpoint.parent if checkpoint else PPOConfig.output_dir)
    ).expanduser()
    given = given | {"output_dir": str(folder)}
    if folder.exists() and not folder.is_dir():
        raise InputError(f"output_dir {folder} is a file; give a folder.")
    if given.get("overwrite"):
        start = given.get("model_name_or_path")
        if start and Path(start).expanduser().resolve().is_relative_to(folder.resolve()):
            raise InputError(
                f"overwriting {folder} would delete the model to start from; choose another output_dir."
            )
        return given, None

    own = checkpoint is not None and checkpoint.resolve().parent == folder.resolve()
    if (folder / RUN_FILE).exists():
        extends = own and given.get("max_steps", 0) > read_json(folder / RUN_FILE)["steps"]
        if not extends:
            raise InputError(
                f"{folder} holds a finished run; choose another output_dir, pass --overwrite, "
                "or extend it with --resume_from_checkpoint and a larger --max_steps."
            )
    elif not own and not _latest(folder):
        protected = _AGENT if (folder / UNFINISHED).exists() else _OURS
        if found := [name for name in protected if (folder / name).exists()]:
            raise InputError(
                f"{folder} already holds {found[0]}; choose another output_dir, or pass --overwrite."
            )
    if not own and (latest := _latest(folder)):
        if checkpoint:
            raise InputError(f"{folder} holds another run's checkpoints; choose another output_dir.")
        if not (latest / STATE_FILE).is_file():
            raise InputError(f"{folder} holds another trainer's checkpoints; choose another output_dir.")
        checkpoint = latest
    if checkpoint and (checkpoint.parent / RECIPE_FILE).exists():
        stored = read_recipe(checkpoint.parent / RECIPE_FILE)
        given = (stored if given.get("resume_from_checkpoint") else {}) | given
    if checkpoint and given.get("max_steps", float("inf")) < int(
        read_json(checkpoint / "trainer_state.json")["global_step"]
    ):
        raise InputError(f"{checkpoint} is already past max_steps {given['max_steps']}; raise it.")
    return given, checkpoint


def check_unchanged(recipe: dict[str, Any], checkpoint: Path, *, may_extend: bool) -> None:
    """A run only continues with the recipe that began it."""
    if not (checkpoint.parent / RECIPE_FILE).exists():
        return
    stored = read_recipe(checkpoint.parent / RECIPE_FILE)
    for key in sorted({*stored, *recipe} - OPERATIONAL - ({"max_steps"} if may_extend else set())):
        if stored.get(key) != recipe.get(key):
            raise InputError(
                f"{checkpoint.parent} holds an unfinished run with {key} {stored.get(key)}, not "
                f"{recipe.get(key)}; "
                f"continue it with just --resume_from_checkpoint {checkpoint.parent}, choose another "
                "output_dir, or pass --overwrite."
            )


def check_same_tasks(fingerprint: str | None, checkpoint: Path) -> None:
    """The recipe names the user's tasks, but their file may have changed since."""
    if read_json(checkpoint / STATE_FILE)["task_fingerprint"] != fingerprint:
        raise InputError(
            f"{checkpoint} was trained on other tasks than those given now; restore them, or choose another "
            "output_dir."
        )


def prepare(folder: Path, checkpoint: Path | None) -> None:
    """Remove what the coming run replaces, and only that. A run continued elsewhere brings its history."""
    (folder / UNFINISHED).touch()
    for pattern in (".partial-*", *(_AFTER_TRAINING if checkpoint else (*_OURS, "checkpoint-[0-9]*"))):
        for path in list(folder.glob(pattern)):
            remove(path)
    if checkpoint is None:
        return
    for name in (run_folder.BASE, run_folder.SNAPSHOTS):
        if (checkpoint.parent / name).exists() and not (folder / name).exists():
            shutil.copytree(checkpoint.parent / name, folder / name)
    played = read_json(checkpoint / STATE_FILE)["curriculum"]["episodes"]
    for episodes, path in run_folder.snapshots(folder):
        if episodes > played:
            path.unlink()


def _named_checkpoint(given: dict[str, Any]) -> Path | None:
    name = given.get("resume_from_checkpoint")
    if not name:
        return None
    path = Path(
        (given.get("output_dir") or PPOConfig.output_dir) if name.lower() == "true" else name
    ).expanduser()
    checkpoint = path if (path / STATE_FILE).is_file() else _latest(path)
    if checkpoint is None:
        raise InputError(
            f"{path} holds no checkpoint; give a run folder, or one of its checkpoint-N folders."
        )
    return checkpoint


def _latest(folder: Path) -> Path | None:
    found = get_last_checkpoint(str(folder)) if folder.is_dir() else None
    return Path(found) if found else None
