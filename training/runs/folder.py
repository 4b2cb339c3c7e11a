"""What a run does with its folder: whether it starts, continues or is refused there, and what it replaces."""

import shutil
from pathlib import Path

from safetensors.torch import save_file
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from agents import run_folder
from agents.circuits.schema import CIRCUIT_FILES
from agents.evaluation.run import EVALUATION_FILES
from agents.run_folder import RECIPE_FILE, RESUME_FILE, RUN_FILE, SNAPSHOTS
from training.config import DEFAULTS
from training.options import RunOptions, Values
from training.preparing import save_agent, trained_weights
from training.rl.checkpoints import Progress, check_checkpoint, checkpoints_in, is_checkpoint
from training.runs.settings import KEPT_ON_RESUME, OPERATIONAL, RunSettings, read_recipe
from tree_tasks.errors import InputError, warn
from tree_tasks.storage.files import FORMAT_VERSION, read_json
from tree_tasks.storage.folders import CARD_FILE, SPARE_CARD_FILE, OutputFolder

_AGENT_FILES = (
    "config.json generation_config.json model.safetensors chat_template.jinja tokenizer.json "
    "tokenizer_config.json"
).split()
_RECORDS = (RUN_FILE, run_folder.METRICS_FILE, run_folder.CURVE_FILE)


class RunFolder(OutputFolder):
    """The folder of a run. Making one decides where the run starts from, and writes nothing."""

    checkpoint: Path | None = None
    """The checkpoint that the run continues from, which may be in another folder."""
    step = 0
    """That checkpoint's step."""
    stored: Values | None = None
    """The recipe of the unfinished run."""
    base: tuple[PreTrainedModel, PreTrainedTokenizerBase] | None = None
    """The model that PPO starts from, if the run made it, until `begin` saves it."""
    has_begun = False

    def __init__(self, chosen: Values) -> None:
        """Choose the folder, and the checkpoint to continue from if any, by the user's `chosen` settings.

        It refuses `overwrite` together with resuming, or where that would delete the model to start from.
        """
        output_dir = chosen.get("output_dir") or DEFAULTS["output_dir"]
        if resume := chosen.get("resume_from_checkpoint"):
            if chosen.get("overwrite"):
                raise InputError("overwrite starts afresh, so it cannot go with resume_from_checkpoint.")
            self.checkpoint = _last_checkpoint(output_dir if resume.lower() == "true" else resume)
            output_dir = chosen.get("output_dir") or self.checkpoint.parent
        super().__init__(output_dir, "train")
        self.evaluation = OutputFolder(self.path / run_folder.EVALUATION, "evaluate")
        self.analysis = OutputFolder(self.path / run_folder.ANALYSIS, "analyze")
        self.kept: Values = {}
        """The continued run's settings that do not shape the agent."""
        start = chosen.get("model_name_or_path")
        if not chosen.get("overwrite"):
            self._continue_or_refuse(chosen.get("max_steps"))
        elif start and Path(start).expanduser().resolve().is_relative_to(self.path.resolve()):
            raise InputError(
                f"overwriting {self.path} would delete the model to start from; choose another output_dir."
            )

    def _continue_or_refuse(self, max_steps: int | None) -> None:
        """Set the checkpoint, step and stored settings of the run to continue, named or found here.

        It refuses to replace another run or an agent. A finished run goes on only if it is resumed with a
        larger `max_steps`. It also refuses a checkpoint that is damaged or already past `max_steps`.
        """
        path = self.path
        checkpoints = list(checkpoints_in(path).values())
        resumes_here = self.checkpoint and self.checkpoint.resolve().parent == path.resolve()
        if self.finished(RUN_FILE) and not (
            resumes_here and (max_steps or 0) > read_json(path / RUN_FILE)["steps"]
        ):
            raise InputError(
                f"{path} holds a finished run; choose another output_dir, pass --overwrite, "
                "or extend it with --resume_from_checkpoint and a larger --max_steps."
            )
        if not resumes_here:
            if checkpoints and self.checkpoint:
                raise InputError(f"{path} holds another run's checkpoints; choose another output_dir.")
            if checkpoints:
                self.checkpoint = checkpoints[-1]
            elif self.written("config.json") and self.written(RECIPE_FILE):
                self.stored = read_recipe(path / RECIPE_FILE)  # It has no checkpoint, so it starts again.
            elif self.written("config.json"):
                raise InputError(f"{path} holds an agent; choose another output_dir, or pass --overwrite.")
        if not self.checkpoint:
            return

        check_checkpoint(self.checkpoint)
        self.step = read_json(self.checkpoint / "trainer_state.json")["global_step"]
        if max_steps is not None and max_steps < self.step:
            raise InputError(f"{self.checkpoint} is already past max_steps {max_steps}; raise it.")
        run = self.checkpoint.parent
        if (run / RECIPE_FILE).exists():
            self.stored = read_recipe(run / RECIPE_FILE)
        else:
            warn(f"{self.checkpoint} has no {RECIPE_FILE} beside it, so today's defaults fill in for it.")
        if (run / RESUME_FILE).exists():
            self.kept = read_recipe(run / RESUME_FILE, only=KEPT_ON_RESUME)
        elif len(checkpoints) > DEFAULTS["save_total_limit"]:
            self.kept = {"save_total_limit": 0}  # Without a stored limit, none may be deleted.

    def check_unchanged(self, settings: RunSettings, task_fingerprint: str | None) -> None:
        """Refuse to continue a run with another recipe or other tasks than those that began it.

        Settings that do not shape the agent may change, and so may `max_steps` with `resume_from_checkpoint`.
        """
        run = self.checkpoint.parent if self.checkpoint else self.path
        may_change = OPERATIONAL | settings.unused
        if settings.operational.get("resume_from_checkpoint"):
            may_change.add("max_steps")
        old, new = DEFAULTS | (self.stored or settings.recipe), DEFAULTS | settings.recipe
        for key in sorted(old.keys() - may_change):
            if old[key] != new[key]:
                raise InputError(
                    f"{run} holds an unfinished run with {key} {old[key]}, not {new[key]}; repeat its "
                    f"command or give just --resume_from_checkpoint {run}, choose another output_dir, or "
                    "pass --overwrite."
                )
        if self.checkpoint and Progress.read(self.checkpoint).task_fingerprint != task_fingerprint:
            raise InputError(
                f"{self.checkpoint} was trained on other tasks than those given now; restore them, or choose "
                "another output_dir."
            )

    def check_room(self, run: RunOptions) -> None:
        """Refuse now if a file of the user's is in the way of what the run writes at its end."""
        self.require_free(RECIPE_FILE, RESUME_FILE, SPARE_CARD_FILE, *_RECORDS, *_AGENT_FILES)
        for part, names, is_wanted in [
            (self.evaluation, EVALUATION_FILES, run.eval_episodes),
            (self.analysis, CIRCUIT_FILES, run.analyze),
        ]:
            if is_wanted:
                if part.path.is_symlink() or (part.written() and not _is_made_by_run(part)):
                    raise InputError(f"{part.path} is not this run's, and is in the way; move it.")
                part.require_free(*names)

    def begin(self, settings: RunSettings) -> None:
        """Write this run's recipe and base, and delete the files of the run that it replaces.

        A continued run deletes only what came after its checkpoint, and brings its earlier snapshots along.
        Only the first call in the main process does anything.
        """
        is_due, base = settings.args.should_save and not self.has_begun, self.base
        self.has_begun, self.base = True, None
        if not is_due:
            return
        outdated, snapshots = ["*"], []
        also_outdated: dict[str, str | None] = {}
        for part in filter(_is_made_by_run, (self.evaluation, self.analysis)):
            also_outdated |= part.contents()
        hashes = self._hashes()
        for step, later in checkpoints_in(self.path).items():
            if step > self.step:  # It goes even if it is damaged, or it would stop the run at that step.
                also_outdated |= {name: hashes[name] for name in self.written(f"{later.name}/*")}
        if self.checkpoint:
            outdated = [*_RECORDS, CARD_FILE, SPARE_CARD_FILE, f"{SNAPSHOTS}/*"]
            played = Progress.read(self.checkpoint).curriculum["episodes"]
            snapshots = [
                path for episodes, path in run_folder.snapshots(self.checkpoint.parent) if episodes <= played
            ]
        kept = {key: value for key, value in settings.operational.items() if key in KEPT_ON_RESUME}
        recipes = {RECIPE_FILE: settings.recipe, RESUME_FILE: kept}
        with self.writing(*outdated, also=also_outdated) as staging:
            for name, values in recipes.items():
                text = run_folder.recipe_yaml({"format_version": FORMAT_VERSION} | values)
                (staging / name).write_text(text, encoding="utf-8")
            if base:
                save_agent(*base, staging / run_folder.BASE)
            for path in snapshots:
                (staging / SNAPSHOTS).mkdir(exist_ok=True)
                shutil.copy(path, staging / SNAPSHOTS)

    def save_snapshot(self, model: PreTrainedModel, episodes: int) -> None:
        """Save the trained weights, without the critic's, as they are after so many episodes."""
        weights = {name: value for name, value in trained_weights(model).items() if "value_head" not in name}
        with self.writing() as staging:
            (staging / SNAPSHOTS).mkdir()
            path = staging / SNAPSHOTS / f"episodes-{episodes}.safetensors"
            save_file(weights, path, {"format_version": str(FORMAT_VERSION)})


def _last_checkpoint(name: str) -> Path:
    """Return the checkpoint at this path, or the last one of the run there. Refuse a path with neither."""
    path = Path(name).expanduser()
    if is_checkpoint(path):
        return path
    if checkpoints := checkpoints_in(path):
        return checkpoints[max(checkpoints)]
    raise InputError(f"{path} holds no checkpoint; give a run folder, or one of its checkpoint-N folders.")


def _is_made_by_run(part: OutputFolder) -> bool:
    """Return whether an evaluation or analysis is the run's own, as it is unless its manifest denies it."""
    return not part.path.is_symlink() and part.is_part_of_run is not False
