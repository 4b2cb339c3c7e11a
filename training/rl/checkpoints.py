"""Our part of a checkpoint: writing it, finding it, and reading it only if it is whole."""

import re
import shlex
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel

from agents.policies.trained import TrainedPolicy
from training.saving import save_agent, trained_weights
from tree_tasks.errors import InputError
from tree_tasks.storage import migrations
from tree_tasks.storage.cache import file_hash
from tree_tasks.storage.files import read_json, write_json
from tree_tasks.storage.integrity import damage

WEIGHTS_FILE = "trained.safetensors"
STATE_FILE = "ppo_state.json"
FILES = (STATE_FILE, WEIGHTS_FILE, "trainer_state.json", "optimizer.pt", "scheduler.pt")
NAME = re.compile(r"checkpoint-(\d+)")


@dataclass
class Progress:
    """ppo_state.json."""

    curriculum: dict[str, Any]
    processes: int
    task_fingerprint: str | None

    seconds: float
    """Spent on the run up to this checkpoint, over all its restarts."""
    code: dict[str, str | None] | None
    """Digests of the user's environment, interface and reward functions."""
    unlogged: dict[str, list[float]]
    """Metrics since the last logged point, which the next one averages too."""
    sha256: dict[str, str] = field(default_factory=dict)
    """Of the weight files, since safetensors has no checksum of its own."""

    @classmethod
    def read(cls, checkpoint: Path) -> "Progress":
        stored = migrations.checkpoint_state(read_json(checkpoint / STATE_FILE))
        return cls(**{spec.name: stored[spec.name] for spec in fields(cls)})


def save(folder: Path, policy: TrainedPolicy, progress: Progress) -> None:
    save_file(trained_weights(policy.model), folder / WEIGHTS_FILE)
    if not hasattr(policy.model, "peft_config"):  # An adapter's checkpoint would double in size.
        save_agent(policy.model, policy.format.tokenizer, folder)
    write_json(folder / STATE_FILE, asdict(progress) | {"sha256": _hashes(folder)})


def load(folder: Path, model: PreTrainedModel, processes: int) -> Progress:
    check_checkpoint(folder)
    progress = Progress.read(folder)
    weights = load_file(folder / WEIGHTS_FILE)
    if progress.processes != processes:
        raise InputError(f"{folder} was written by {progress.processes} processes; resume with as many.")
    stored, ours = ({name: w.shape for name, w in each.items()} for each in (weights, trained_weights(model)))
    if stored != ours:
        raise InputError(f"{folder} belongs to another model; resume with the settings that made it.")
    if (folder / "model.safetensors").is_file():  # It has the frozen weights too.
        weights = load_file(folder / "model.safetensors") | weights
    model.load_state_dict(weights, strict=False)
    return progress


def is_checkpoint(path: Path) -> bool:
    return (path / STATE_FILE).is_file() or (path / WEIGHTS_FILE).is_file()


def checkpoints_in(run: Path) -> dict[int, Path]:
    """By step, from the earliest."""
    named = ((NAME.fullmatch(path.name), path) for path in run.glob("checkpoint-*"))
    return dict(sorted((int(match[1]), path) for match, path in named if match and is_checkpoint(path)))


def _hashes(checkpoint: Path) -> dict[str, str]:
    paths = (checkpoint / WEIGHTS_FILE, *checkpoint.glob("model.safetensors"))
    return {path.name: file_hash(path) for path in paths}


def check_checkpoint(checkpoint: Path) -> None:
    """`Trainer` would go on without an optimizer or a random state, into a different run."""
    if problem := _problem(checkpoint):
        intact = next(
            (path for path in reversed(checkpoints_in(checkpoint.parent).values()) if not _problem(path)),
            None,
        )
        raise InputError(
            f"{problem}; continue from the last intact checkpoint with --resume_from_checkpoint "
            f"{shlex.quote(str(intact))}"
            if intact
            else f"{problem}, and no checkpoint there is intact; restore it, or start again with --overwrite."
        )


def _problem(checkpoint: Path) -> str | None:
    if damage(checkpoint / STATE_FILE) or "curriculum" not in read_json(checkpoint / STATE_FILE):
        return f"{checkpoint / STATE_FILE} is {damage(checkpoint / STATE_FILE) or 'damaged'}"
    progress = Progress.read(checkpoint)
    hashes = progress.sha256
    ranks = [f"_{rank}" * (progress.processes > 1) for rank in range(progress.processes)]
    weights = [*hashes, *(path.name for path in checkpoint.glob("model.safetensors"))]
    for name in (*FILES, *weights, *(f"rng_state{rank}.pth" for rank in ranks)):
        if found := damage(checkpoint / name):
            return f"{checkpoint / name} is {found}"
    changed = [name for name, digest in _hashes(checkpoint).items() if hashes.get(name, digest) != digest]
    return f"{checkpoint / changed[0]} is damaged" if changed else None
