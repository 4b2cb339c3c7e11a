"""What a dataset stores about each of its configurations."""

from collections.abc import Sequence
from pathlib import Path
from typing import NotRequired, TypedDict, cast

from agents.rollouts import Description
from tree_tasks.storage.files import read_json

MANIFEST_FILE = "manifest.json"


class SplitSummary(TypedDict):
    rows: int
    fingerprint: str
    outcomes: NotRequired[dict[str, int]]


class Manifest(TypedDict):
    config_name: str
    benchmark: str | None
    depths: list[int]
    shapes: list[str]
    k: int
    goal_prior: Sequence[float] | None
    name_pool: int
    queries: NotRequired[bool]
    """Whether the tasks are a user's own, with queries. The fields about drawn trees then say nothing."""
    cut: NotRequired[list[int] | None]
    seed: int
    played_by: Description | None
    splits: dict[str, SplitSummary]
    versions: dict[str, str]


def read_manifest(path: Path) -> Manifest:
    return cast(Manifest, read_json(path))
