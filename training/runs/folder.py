"""What a run does with its folder: start, continue or refuse, and what it replaces there."""

import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from transformers import PreTrainedTokenizerBase

from agents import run_folder
from agents.circuits.report import CIRCUIT_FILES
from agents.evaluation.run import EVALUATION_FILES
from agents.run_folder import ANALYSIS, BASE, EVALUATION, RECIPE_FILE, RESUME_FILE, RUN_FILE, SNAPSHOTS
from training.conditions import Values
from training.options import PPOOptions
from training.rl import checkpoints
from training.runs.settings import DEFAULTS, KEPT_ON_RESUME, OPERATIONAL, Settings, read_recipe, recipe_text
from training.saving import save_agent
from tree_tasks.errors import InputError, warn
from tree_tasks.storage.files import read_json, write_text
from tree_tasks.storage.folders import CARD_FILE, SPARE_CARD_FILE, OutputFolder
from tree_tasks.storage.migrations.ownership import looks_like_part_of_run

_MODEL = ("config.json", "generation_config.json", "model.safetensors", "chat_template.jinja")
_RECORDS = (RUN_FILE, run_folder.METRICS_FILE, run_folder.CURVE_FILE)


class RunFolder(OutputFolder):
    """Making one decides where the run starts from, and writes nothing."""

    def __init__(self, given: Values) -> None:
        resume = given.get("resume_from_checkpoint")
        if resume and given.get("overwrite"):
            raise InputError("overwrite starts afresh, so it cannot go with resume_from_checkpoint.")
        self.checkpoint = _named_checkpoint(resume, given.get("output_dir")) if resume else None
        super().__init__(
            given.get("output_dir") or (self.checkpoint.parent if self.checkpoint else PPOOptions.output_dir),
            "train",
        )
        self.evaluation = OutputFolder(self.path / EVALUATION, "evaluate")
        self.analysis = OutputFolder(self.path / ANALYSIS, "analyze")
        self.stored: Values | None = None
        """The recipe of the run that is continued."""
        self.kept: Values = {}
        """Its other settings."""
        self._step = 0
        start = given.get("model_name_or_path")
        if not given.get("overwrite"):
            self._continue_or_refuse(given.get("max_steps"))
        elif start and Path(start).expanduser().resolve().is_relative_to(self.path.resolve()):
            raise InputError(
                f"overwriting {self.path} would delete the model to start from; choose another output_dir."
            )

    def _continue_or_refuse(self, max_steps: int | None) -> None:
        path = self.path
        found = list(checkpoints.checkpoints_in(self.path).values())
        own = self.checkpoint is not None and self.checkpoint.resolve().parent == path.resolve()
        if self.ours(RUN_FILE) and not (own and (max_steps or 0) > read_json(path / RUN_FILE)["steps"]):
            raise InputError(
                f"{path} holds a finished run; choose another output_dir, pass --overwrite, "
                "or extend it with --resume_from_checkpoint and a larger --max_steps."
            )
        if found and not own:
            if self.checkpoint:
                raise InputError(f"{path} holds another run's checkpoints; choose another output_dir.")
            self.checkpoint = found[-1]
        elif not own and self.ours(*_MODEL):
            raise InputError(f"{path} holds an agent; choose another output_dir, or pass --overwrite.")
        elif not own and not self.ours():
            for entry in path.glob("*"):
                if entry.name in (
                    CARD_FILE,
                    BASE,
                    SNAPSHOTS,
                    EVALUATION,
                    ANALYSIS,
                ) or checkpoints.NAME.fullmatch(entry.name):
                    raise InputError(f"{entry} is not part of a run; choose another output_dir.")
        if self.checkpoint:
            checkpoints.check_checkpoint(self.checkpoint)
            self._step = read_json(self.checkpoint / "trainer_state.json")["global_step"]
            if max_steps is not None and max_steps < self._step:
                raise InputError(f"{self.checkpoint} is already past max_steps {max_steps}; raise it.")
            if (self.checkpoint.parent / RECIPE_FILE).exists():
                self.stored = read_recipe(self.checkpoint.parent / RECIPE_FILE)
            else:
                warn(f"{self.checkpoint} has no {RECIPE_FILE} beside it, so today's defaults fill in for it.")
            if (self.checkpoint.parent / RESUME_FILE).exists():
                kept = read_recipe(self.checkpoint.parent / RESUME_FILE)
                self.kept = {key: value for key, value in kept.items() if key in KEPT_ON_RESUME}
            elif len(found) > PPOOptions.save_total_limit:  # type: ignore[operator]
                self.kept = {"save_total_limit": 0}  # Without a stored limit, none may be deleted.

    def _own_parts(self) -> list[OutputFolder]:
        """The evaluation and the analysis, where the run made them and no other command has since."""

        def is_own(part: OutputFolder) -> bool:
            return looks_like_part_of_run(part.path) if part.is_part_of_run is None else part.is_part_of_run

        return [
            part for part in (self.evaluation, self.analysis) if not part.path.is_symlink() and is_own(part)
        ]

    def check_unchanged(self, settings: Settings, fingerprint: str | None, *, may_extend: bool) -> None:
        """A run only continues with the recipe and the tasks that began it."""
        if self.checkpoint is None:
            return
        old = DEFAULTS | (self.stored or {})
        new = DEFAULTS | settings.recipe
        run = self.checkpoint.parent
        free = OPERATIONAL | settings.unused | ({"max_steps"} if may_extend else set())
        for key in sorted(old.keys() - free) if self.stored else ():
            if old[key] != new[key]:
                raise InputError(
                    f"{run} holds an unfinished run with {key} {old[key]}, not {new[key]}; continue it with "
                    f"just --resume_from_checkpoint {run}, choose another output_dir, or pass --overwrite."
                )
        if checkpoints.Progress.read(self.checkpoint).task_fingerprint != fingerprint:
            raise InputError(
                f"{self.checkpoint} was trained on other tasks than those given now; restore them, or choose "
                "another output_dir."
            )

    def check_room(self, settings: Settings, tokenizer: PreTrainedTokenizerBase) -> None:
        """Refuse now if the run would meet a file of the user's later."""
        with tempfile.TemporaryDirectory() as scratch:
            agent = [
                *_MODEL,
                *run_folder.PROCESSOR_FILES,
                *(os.path.relpath(name, scratch) for name in tokenizer.save_pretrained(scratch)),
            ]
        named = (checkpoints.NAME.fullmatch(path.name) for path in self.path.glob("*"))
        saved = [match[0] for match in named if match and int(match[1]) > self._step]
        self.require_free(
            RECIPE_FILE,
            RESUME_FILE,
            *_RECORDS,
            *agent,
            *(f"{BASE}/{name}" for name in agent if settings.has_base),
            *(f"{SNAPSHOTS}/{path.name}" for _, path in [(0, Path("any")), *run_folder.snapshots(self.path)]),
            *(
                f"{folder}/{name}"
                for folder in saved
                for name in (*agent, *checkpoints.FILES, "rng_state.pth")
            ),
        )
        for part, names, wanted in (
            (self.evaluation, EVALUATION_FILES, settings.run.eval_episodes),
            (self.analysis, CIRCUIT_FILES, settings.run.analyze),
        ):
            if wanted and part not in self._own_parts() and (part.ours() or part.path.is_symlink()):
                raise InputError(f"{part.path} is not this run's, and is in the way; move it.")
            part.require_free(*names if wanted else ())

    def begin(self, settings: Settings, base: tuple[Any, ...]) -> None:
        """Put this run in the place of what it replaces. A run continued elsewhere brings its history."""
        history, outdated = [], ["*"]
        if self.checkpoint:
            played = checkpoints.Progress.read(self.checkpoint).curriculum["episodes"]
            history = [
                path for count, path in run_folder.snapshots(self.checkpoint.parent) if count <= played
            ]
            later = [
                path for step, path in checkpoints.checkpoints_in(self.path).items() if step > self._step
            ]
            outdated = [*_RECORDS, CARD_FILE, SPARE_CARD_FILE, ".unfinished", f"{SNAPSHOTS}/*"]
            outdated += [f"{path.name}/*" for path in later]
        parts = [name for part in self._own_parts() for name in part.contents()]
        kept = {key: value for key, value in settings.operational.items() if key in KEPT_ON_RESUME}
        with self.writing(*outdated, also=parts) as staging:
            write_text(staging / RESUME_FILE, recipe_text(kept))
            write_text(staging / RECIPE_FILE, recipe_text(settings.recipe))
            if base:
                save_agent(base[0], base[1], staging / BASE)
            for path in history:
                (staging / SNAPSHOTS).mkdir(exist_ok=True)
                shutil.copy(path, staging / SNAPSHOTS)


def _named_checkpoint(name: str, output_dir: str | None) -> Path:
    path = Path((output_dir or PPOOptions.output_dir) if name.lower() == "true" else name).expanduser()
    found = [path] if checkpoints.is_checkpoint(path) else list(checkpoints.checkpoints_in(path).values())
    if not found:
        raise InputError(
            f"{path} holds no checkpoint; give a run folder, or one of its checkpoint-N folders."
        )
    return found[-1]
