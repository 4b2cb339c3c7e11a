"""The names in a training run's folder, which training writes and the analysis and cards read."""

import hashlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict, cast

import yaml

from tree_tasks.storage import migrations
from tree_tasks.storage.files import file_hash, read_json
from tree_tasks.storage.folders import OutputFolder

RUN_FILE = "run.json"
"""Written last: its presence marks a finished run."""
RECIPE_FILE = "recipe.yaml"
RESUME_FILE = "resume.yaml"
"""The settings that do not shape the agent, which a resumed run keeps too."""
METRICS_FILE = "metrics.json"
CURVE_FILE = "learning_curve.png"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
BASE = "base"
SNAPSHOTS = "snapshots"
EVALUATION = "evaluation"
ANALYSIS = "analysis"
AGENT = "agent"
"""The trained model's name in its run's results."""
CIRCUIT_FILE = "circuit.json"
CIRCUIT_FIGURES = ("heads.png", "faithfulness.png", "ablations.png", "over_training.png")
TRAINING_TREES = "the trees that it was trained on"


class StageRecord(TypedDict):
    """How one stage of the curriculum went. `passed_at` counts episodes."""

    depth: int
    threshold: float | None
    passed_at: int | None
    mixture: NotRequired[str]
    recent_success: NotRequired[float]
    """Of a stage in which the run ended, if that is at or above its threshold."""


class RunRecord(TypedDict, total=False):
    """What run.json holds."""

    curriculum_complete: bool
    stages: list[StageRecord]
    steps: int
    episodes: int
    scored_on: str
    """The trees of the final evaluation, in words."""
    rounded: bool
    """Whether its trained weights were rounded afterwards."""
    notes: dict[str, str]
    """What the run could not record, for the card's `summary`, `circuit`, `training` and `limits`."""
    task_fingerprint: str | None
    environment: str | None
    interface: str
    recipe: dict[str, Any]
    processes: int
    threads: int
    device: str
    processor: str | None
    training_seconds: int
    versions: dict[str, str]


def read_run(folder: Path) -> RunRecord:
    """Return a run's run.json, in today's format."""
    return cast(RunRecord, migrations.run_record(read_json(folder / RUN_FILE)))


def folder_digest(folder: Path) -> str:
    """Return a hash of a model's weights, config and tokenizer. Results record it as its revision."""
    digest = hashlib.sha256()
    for pattern in ("*.safetensors", "config.json", "tokenizer*", "*.jinja", "adapter_config.json"):
        for path in sorted(folder.glob(pattern)):
            digest.update(bytes.fromhex(file_hash(path)))
    return f"sha256:{digest.hexdigest()[:16]}"


def is_current(run: Path, part: str) -> bool:
    """Return whether a run has an `EVALUATION` or `ANALYSIS` that is about its present weights.

    Only one that a separate command wrote is compared with the weights' hash. Any other that exists counts.
    """
    command, name = ("evaluate", "results.json") if part == EVALUATION else ("analyze", CIRCUIT_FILE)
    if not (run / part / name).is_file():
        return False
    if OutputFolder(run / part, command).is_part_of_run is not False:
        return True
    stored = read_json(run / part / name)
    models = stored["models"].values() if part == EVALUATION else [stored]
    digest = folder_digest(run)  # An adapter's revision goes on to name its base.
    return any(str(model.get("revision")).startswith(digest) for model in models)


def snapshots(run: Path) -> list[tuple[int, Path]]:
    """Return a run's snapshots in order, each as the episodes played until then and its file."""
    matches = (
        re.fullmatch(r"episodes-(\d+)\.safetensors", path.name) for path in (run / SNAPSHOTS).glob("*")
    )
    return sorted((int(match[1]), run / SNAPSHOTS / match[0]) for match in matches if match)


def recipe_yaml(recipe: Mapping[str, Any]) -> str:
    """Return a recipe as the text of recipe.yaml."""
    return yaml.safe_dump(dict(recipe), sort_keys=False, default_flow_style=None)
