"""What a run shows and keeps while it trains: a progress bar, and snapshots for the analysis."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from safetensors.torch import save_file
from transformers import PreTrainedModel, Trainer, TrainerCallback, TrainerControl, TrainerState

from agents.run_folder import snapshot_path
from training.config import PPOConfig
from training.saving import trained_weights
from tree_tasks.cli.terminal import progress_bar
from tree_tasks.errors import InputError, first_line
from tree_tasks.storage.files import FORMAT_VERSION
from tree_tasks.storage.folders import OutputFolder

SNAPSHOT_PERCENTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 80, 100)
SNAPSHOT_PARAMETERS = 5_000_000
"""More than this would fill the disk."""


class ProgressBar(TrainerCallback):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self.bar = progress_bar(quiet=not trainer.is_world_process_zero())
        self._line = self.bar.add_task("Training", total=trainer.args.max_steps)

    def on_step_end(self, args: PPOConfig, state: TrainerState, control: TrainerControl, **_: object) -> None:
        text = f"Imitation, {self._trainer.episodes:,} games"
        if progress := getattr(self._trainer, "curriculum", None):
            text = (
                f"PPO stage {progress.stage + 1}/{len(progress.depths)} (depth {progress.depth}), "
                f"{progress.episodes:,} episodes, running success {progress.running_success:.3f}"
            )
        self.bar.update(self._line, completed=state.global_step, description=text)


class FirstStep(TrainerCallback):
    """Calls `action` once a whole step has worked, which is the only full test of the settings."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action: Callable[[], None] | None = action

    def on_step_end(self, args: PPOConfig, *_: object, **__: object) -> None:
        action, self._action = self._action, None
        if action and args.should_save:
            action()

    on_train_end = on_step_end  # A run that was stopped after its last step takes none.

    @contextmanager
    def guarding(self, folder: Path) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, ImportError) as error:  # How torch, TRL and peft refuse a setting.
            if self._action is None or isinstance(error, InputError):
                raise
            raise InputError(f"training cannot start: {first_line(error)} ({folder} is unchanged)") from error


class Snapshots(TrainerCallback):
    """Saves the trained weights, most often early on, when they change fastest."""

    def __init__(self, args: PPOConfig, episodes: Callable[[], int]) -> None:
        self._args, self._episodes = args, episodes

    def on_step_end(
        self,
        args: PPOConfig,
        state: TrainerState,
        control: TrainerControl,
        model: PreTrainedModel = None,
        **_: object,
    ) -> None:
        rollouts, mid_rollout = divmod(state.global_step, self._args.steps_per_rollout)
        total = state.max_steps // self._args.steps_per_rollout
        due = not mid_rollout and any(
            rollouts == math.ceil(total * percent / 100) for percent in SNAPSHOT_PERCENTS
        )
        if (
            due
            and args.should_save
            and model.num_parameters() < SNAPSHOT_PARAMETERS
            and not hasattr(model, "peft_config")
        ):
            weights = {
                name: weight for name, weight in trained_weights(model).items() if "value_head" not in name
            }
            with OutputFolder(self._args.output_dir, "train").writing() as staging:
                path = snapshot_path(staging, self._episodes())
                path.parent.mkdir()
                save_file(weights, path, {"format_version": str(FORMAT_VERSION)})
