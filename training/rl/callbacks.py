"""When to checkpoint and when to stop."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainerState

from training.config import PPOConfig
from tree_tasks.errors import InputError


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
        if control.should_save or control.should_training_stop:
            trained = [weight for weight in model.parameters() if weight.requires_grad]
            require_finite("a weight", state.global_step, *trained)


def require_finite(what: str, step: int, *values: torch.Tensor) -> None:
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
        """Turn Ctrl-C and SIGTERM into a checkpoint and a stop."""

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
            self.stopped_by = (
                self.stopped_by or self._signal
            )  # It came while the last checkpoint was written.

    def on_step_end(self, args: PPOConfig, state: TrainerState, control: TrainerControl, **_: object) -> None:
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
