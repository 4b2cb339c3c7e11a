"""The names in a training run's folder, which training writes and the analysis and cards read."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import yaml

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


class StageRecord(TypedDict):
    depth: int
    threshold: float | None
    passed_at: int | None
    mixture: NotRequired[str]
    recent_success: NotRequired[float]
    """Of a stage in which the run ended, if that is at or above its threshold."""


class RunRecord(TypedDict, total=False):
    """run.json. Earlier releases wrote fewer of these."""

    curriculum_complete: bool
    stages: list[StageRecord]
    steps: int
    episodes: int
    first_moves: list[float] | None
    scored_on: str
    """The trees of the final evaluation, in words."""
    task_fingerprint: str | None
    environment: str | None
    interface: str
    recipe: dict[str, Any]
    processes: int
    threads: int
    device: str
    processor: str | None
    training_seconds: int
    resumed: bool
    versions: dict[str, str]


def snapshot_path(run: Path, episodes: int) -> Path:
    return run / SNAPSHOTS / f"episodes-{episodes}.safetensors"


def snapshots(run: Path) -> list[tuple[int, Path]]:
    """The trained weights at points through the run, by the episodes played until then."""
    found = (re.fullmatch(r"episodes-(\d+)\.safetensors", path.name) for path in (run / SNAPSHOTS).glob("*"))
    return sorted((int(match[1]), run / SNAPSHOTS / match[0]) for match in found if match)


def recipe_yaml(recipe: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(recipe), sort_keys=False, default_flow_style=None)
