"""Whether a stored run is still the one that its recipe describes. No model is downloaded to tell."""

from dataclasses import fields
from pathlib import Path

from training.conditions import Values
from training.config import PPOConfig
from training.options import PPOOptions
from training.runs.recipes import over
from training.runs.settings import DEFAULTS, OPERATIONAL, given_values, read_recipe
from training.studies import load_studies
from training.studies.study import Result, Run
from tree_tasks.storage import migrations
from tree_tasks.storage.files import read_json

_OF_THE_MACHINE = {"bf16", "model_revision"}


def changed_settings(run: Run, stored: Values) -> list[str]:
    """Those in which a stored recipe differs from what the run would have today."""
    planned = given_values(run.flags)
    if planned.get("model_name_or_path"):
        single = planned.get("single_tokens", not planned.get("use_peft"))
        inherited = "chat" if planned.get("format") == "chat" else "pretrained" if single else "own-tokens"
        defaults = read_recipe(inherited)
        if planned.keys() & {"depths", "stages"}:  # The thresholds belong to the recipe's own stages.
            defaults.pop("thresholds", None)
        planned = over(defaults, planned)
    now, then = _filled(planned), _filled(stored)
    ignored = OPERATIONAL | _OF_THE_MACHINE | ({"keep_layers"} if now["keep_layers"] == "auto" else set())
    return [key for key in DEFAULTS if key not in ignored and now[key] != then[key]]


def current_result(run: Run, results: Path) -> Result | None:
    if not run.result_path(results).exists():
        return None
    stored = read_json(run.result_path(results))
    if run.evaluation:
        return stored if stored["evaluation"] == run.evaluation else None
    result = migrations.run_record(stored)
    needed = {key for study in load_studies().values() if run in study.runs for key in study.adds}
    complete = result.keys() >= needed
    return result if complete and (run.is_shipped or not changed_settings(run, result["recipe"])) else None


def _filled(values: Values) -> Values:
    ours = {spec.name for spec in fields(PPOConfig)} - OPERATIONAL - _OF_THE_MACHINE
    args = PPOConfig(**{key: value for key, value in values.items() if key in ours}, use_cpu=True)
    return DEFAULTS | values | {key: getattr(args, key) for key in PPOOptions.__annotations__}
