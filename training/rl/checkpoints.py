"""Finding a run's checkpoints, and telling a whole one from a damaged one."""

import hashlib
import re
import shlex
from pathlib import Path

from tree_tasks.errors import InputError
from tree_tasks.files import read_json
from tree_tasks.integrity import damage

WEIGHTS_FILE = "trained.safetensors"
STATE_FILE = "ppo_state.json"
FILES = (STATE_FILE, WEIGHTS_FILE, "trainer_state.json", "optimizer.pt", "scheduler.pt")
NAME = re.compile(r"checkpoint-(\d+)")


def is_checkpoint(path: Path) -> bool:
    return (path / STATE_FILE).is_file() or (path / WEIGHTS_FILE).is_file()


def checkpoints_in(run: Path) -> dict[int, Path]:
    """By step, from the earliest."""
    named = ((NAME.fullmatch(path.name), path) for path in run.glob("checkpoint-*"))
    return dict(sorted((int(match[1]), path) for match, path in named if match and is_checkpoint(path)))


def weight_hashes(checkpoint: Path) -> dict[str, str]:
    """safetensors has no checksum of its own."""
    hashes = {}
    for path in (checkpoint / WEIGHTS_FILE, *checkpoint.glob("model.safetensors")):
        with path.open("rb") as file:
            hashes[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashes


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
    state = {} if damage(checkpoint / STATE_FILE) else read_json(checkpoint / STATE_FILE)
    if "curriculum" not in state:
        return f"{checkpoint / STATE_FILE} is {damage(checkpoint / STATE_FILE) or 'damaged'}"
    ranks = [""] if state["processes"] == 1 else [f"_{rank}" for rank in range(state["processes"])]
    hashes = state.get("sha256", {})  # Format 1 may have none.
    weights = [*hashes, *(path.name for path in checkpoint.glob("model.safetensors"))]
    for name in (*FILES, *weights, *(f"rng_state{rank}.pth" for rank in ranks)):
        if found := damage(checkpoint / name):
            return f"{checkpoint / name} is {found}"
    changed = [
        name for name, digest in weight_hashes(checkpoint).items() if hashes.get(name, digest) != digest
    ]
    return f"{checkpoint / changed[0]} is damaged" if changed else None
