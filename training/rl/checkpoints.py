"""Checkpoints: when one is written, what we add to it, and whether it is whole enough to resume from."""

import re
import shlex
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainerState

from agents.policies import TrainablePolicy
from training.config import PPOConfig
from training.preparing import save_agent, trained_weights
from tree_tasks import InputError
from tree_tasks.storage import migrations
from tree_tasks.storage.files import damage, file_hash, read_json, write_json

WEIGHTS_FILE = "trained.safetensors"
STATE_FILE = "ppo_state.json"
FILES = (STATE_FILE, WEIGHTS_FILE, "trainer_state.json", "optimizer.pt", "scheduler.pt")
NAME = re.compile(r"checkpoint-(\d+)")


@dataclass
class Progress:
    """What a checkpoint's ppo_state.json holds: all the state of a run that TRL does not know of."""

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
        """Read it from a checkpoint's folder, in any stored format."""
        stored = migrations.checkpoint_state(read_json(checkpoint / STATE_FILE))
        return cls(**{spec.name: stored[spec.name] for spec in fields(cls)})


def save(folder: Path, policy: TrainablePolicy, progress: Progress) -> None:
    """Write the trained weights, the whole agent and the progress into a checkpoint's folder.

    With an adapter, the whole agent is left out. The progress gains a hash of each weight file.
    """
    save_file(trained_weights(policy.model), folder / WEIGHTS_FILE)
    if not hasattr(policy.model, "peft_config"):  # An adapter's checkpoint would double in size.
        save_agent(policy.model, policy.format.tokenizer, folder)
    write_json(folder / STATE_FILE, asdict(progress) | {"sha256": _weight_hashes(folder)})


def load(folder: Path, model: PreTrainedModel, processes: int) -> Progress:
    """Put a checkpoint's weights into the model and return its progress, or refuse one that does not fit.

    It also refuses one that is damaged, or that another number of processes wrote.
    """
    check_checkpoint(folder)
    progress = Progress.read(folder)
    weights = load_file(folder / WEIGHTS_FILE)
    if progress.processes != processes:
        raise InputError(f"{folder} was written by {progress.processes} processes; resume with as many.")
    shapes = {name: weight.shape for name, weight in trained_weights(model).items()}
    if shapes != {name: weight.shape for name, weight in weights.items()}:
        raise InputError(f"{folder} belongs to another model; resume with the settings that made it.")
    if (folder / "model.safetensors").is_file():  # It has the frozen weights too.
        weights = load_file(folder / "model.safetensors") | weights
    model.load_state_dict(weights, strict=False)
    return progress


def is_checkpoint(path: Path) -> bool:
    """Whether PPO wrote this folder as a checkpoint, even if it is damaged."""
    return (path / STATE_FILE).is_file() or (path / WEIGHTS_FILE).is_file()


def checkpoints_in(run: Path) -> dict[int, Path]:
    """Return a run's checkpoint folders by their step, from the earliest."""
    named = ((NAME.fullmatch(path.name), path) for path in run.glob("checkpoint-*"))
    return dict(sorted((int(match[1]), path) for match, path in named if match and is_checkpoint(path)))


def _weight_hashes(checkpoint: Path) -> dict[str, str]:
    """Return the SHA-256 of each weight file in a checkpoint, by its name."""
    paths = (checkpoint / WEIGHTS_FILE, *checkpoint.glob("model.safetensors"))
    return {path.name: file_hash(path) for path in paths}


def check_checkpoint(checkpoint: Path) -> None:
    """Refuse a damaged checkpoint, and name the last intact one beside it.

    `Trainer` would go on without an optimizer or a random state, into a different run.
    """
    problem = _damaged_file(checkpoint)
    if not problem:
        return
    for other in reversed(checkpoints_in(checkpoint.parent).values()):
        if not _damaged_file(other):
            raise InputError(
                f"{problem}; delete {checkpoint}, and continue from the last intact checkpoint with "
                f"--resume_from_checkpoint {shlex.quote(str(other))}"
            )
    raise InputError(
        f"{problem}, and no checkpoint there is intact; restore it, or delete it and start again with "
        "--overwrite."
    )


def _damaged_file(checkpoint: Path) -> str | None:
    """Say which file of the checkpoint is missing or damaged, or return None if all are whole."""
    state = checkpoint / STATE_FILE
    if damage(state) or "curriculum" not in read_json(state):
        return f"{state} is {damage(state) or 'damaged'}"
    progress = Progress.read(checkpoint)
    random_states = ["rng_state.pth"]
    if progress.processes > 1:
        random_states = [f"rng_state_{rank}.pth" for rank in range(progress.processes)]
    weights = [*progress.sha256, *(path.name for path in checkpoint.glob("model.safetensors"))]
    for name in (*FILES, *weights, *random_states):
        if fault := damage(checkpoint / name):
            return f"{checkpoint / name} is {fault}"
    for name, digest in _weight_hashes(checkpoint).items():
        if progress.sha256.get(name, digest) != digest:
            return f"{checkpoint / name} is damaged"
    return None


class Interrupted(KeyboardInterrupt):
    """Training stopped at a signal, after writing a checkpoint."""

    def __init__(self, signal_number: int) -> None:
        super().__init__(signal_number)
        self.signal_number = signal_number


class StopIfNotFinite(TrainerCallback):
    """Ends the run before weights that are not finite can take the place of a good checkpoint."""

    def on_step_end(
        self, args: object, state: TrainerState, control: TrainerControl, model: PreTrainedModel, **_: object
    ) -> None:
        """Raise `InputError` if a trained weight is not finite when a checkpoint or the end is due."""
        if control.should_save or control.should_training_stop:
            trained = [weight for weight in model.parameters() if weight.requires_grad]
            require_finite("a weight", state.global_step, *trained)


def require_finite(what: str, step: int, *values: torch.Tensor) -> None:
    """Stop training with an `InputError` that names `what`, if any value is NaN or infinite."""
    if not all(value.isfinite().all() for value in values):
        raise InputError(
            f"{what} is not finite at step {step}, so training stops, and any checkpoint is kept; check the "
            "rewards, or lower learning_rate."
        )


class RolloutBoundaries(TrainerCallback):
    """Moves checkpoints and stops to the ends of rollouts, the only places where resuming is exact."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._save_due = False
        self._signal = 0
        self.stopped_by = 0
        """The signal that stopped training, if one did."""

    @contextmanager
    def catching_signals(self) -> Iterator[None]:
        """Catch Ctrl-C and SIGTERM meanwhile, so that training saves and stops when the rollout ends.

        Outside the main thread, it catches nothing.
        """

        def note(number: int, _: object) -> None:
            self._signal = self._signal or number

        self._signal = self.stopped_by = 0
        in_main_thread = threading.current_thread() is threading.main_thread()
        numbers = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
        previous = {number: signal.signal(number, note) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
            # A signal may have come while the last checkpoint was written.
            self.stopped_by = self.stopped_by or self._signal

    def on_step_end(self, args: PPOConfig, state: TrainerState, control: TrainerControl, **_: object) -> None:
        """Put off a checkpoint or a stop that is due, until the step that ends the rollout.

        There, a signal to any process stops all with a checkpoint. The last whole rollout gets one too.
        """
        self._save_due |= control.should_save
        control.should_save = False
        mid_rollout = state.global_step % args.steps_per_rollout
        if mid_rollout and state.global_step < state.max_steps:
            return
        accelerator = self._trainer.accelerator
        received = int(accelerator.gather(torch.tensor([self._signal], device=accelerator.device)).max())
        if received:
            self.stopped_by, control.should_training_stop = received, True
        is_last = state.global_step + args.steps_per_rollout > state.max_steps and args.save_strategy != "no"
        control.should_save = bool(received or (not mid_rollout and (self._save_due or is_last)))
        self._save_due = False
