"""What an evaluation stores. docs/evaluation.md explains each field."""

from collections.abc import Sequence
from pathlib import Path
from typing import NotRequired, TypedDict, cast

from agents.reporting.intervals import Estimate
from agents.rollouts import Description
from tree_tasks.game.horizon import Horizon
from tree_tasks.sources.benchmark import Cell
from tree_tasks.sources.picking import Origin
from tree_tasks.storage import migrations
from tree_tasks.storage.files import read_json


class Record(TypedDict):
    """A line of transcripts.jsonl. The lists have an entry a step."""

    format_version: int
    model: str
    interface: str
    index: int
    """The task's place in the command that played it."""
    number: int
    """Its place among the tasks of its row."""
    tree: str
    """The `id` of a line of trees.jsonl."""
    goal: int
    query: NotRequired[str]
    task_group: NotRequired[str]
    outcome: str
    detail: str | None
    actions: list[int | None]
    nodes: list[int]
    errors: list[str | None] | None
    replies: list[str | None] | None
    texts: NotRequired[list[str]]
    observations: NotRequired[list[int]]
    calls: NotRequired[list[int | None]]
    """These two are places in `texts`. All three are kept only where the user's code made the texts."""
    prompt_tokens: int
    reply_tokens: int
    cached_tokens: NotRequired[int]
    reasoning_tokens: NotRequired[int]
    served_by: NotRequired[list[str]]
    canonical_replies: NotRequired[int]


class Provenance(TypedDict):
    """What a row's own commands say about it. Other rows of the folder may differ."""

    tasks: Origin | None
    step_limit: int | None
    versions: dict[str, str]


class Finding(TypedDict):
    """How well tasks with queries were solved."""

    spl: Estimate
    success_within: dict[str, Estimate]
    """By the budget of actions. The last is the step limit."""
    first_choice: Estimate | None
    recovery: Estimate | None
    found_after: list[tuple[int, float]]
    """Each number of actions at which the share of goals found rises, and that share."""


class Measures(TypedDict):
    """What a row's episodes give. In the horizon benchmark, there is no success rate."""

    episodes: int
    scored_episodes: int
    success_rate: float | None
    success_interval: list[float] | None
    success_bounds: list[float] | None
    mean_actions: float | None
    mean_dfs_actions: float | None
    dead_ends: int
    up_after_dead_end: float | None
    outcomes: dict[str, int]
    up_at_root_after_leaving_early: int
    prompt_tokens: int
    reply_tokens: int
    first_mistakes: dict[str, int]
    without_mistake: list[tuple[int, float]] | None
    horizon: NotRequired[Horizon | None]
    finding: NotRequired[Finding | None]
    served_by: NotRequired[list[str]]
    cached_tokens: NotRequired[int]
    reasoning_tokens: NotRequired[int]
    replies: NotRequired[int]
    unreadable_share: NotRequired[float]
    not_canonical_share: NotRequired[float]


class Row(Measures, Provenance):
    """One model on one kind of tree."""

    model: str
    interface: str
    depth: int
    shape: str
    k: int
    goal_prior: Sequence[float] | None
    task_group: NotRequired[str]
    """If it is given, `depth` and `k` are the greatest among its trees."""
    task_fingerprint: str
    trees_fingerprint: str
    benchmark: str | None


class Results(TypedDict):
    """results.json."""

    rows: list[Row]
    seed: int
    lenient: bool
    environment: str | None
    benchmark: str | None
    """`horizon`, if episodes ended at their first mistake."""
    queries: NotRequired[bool | None]
    unfinished: dict[str, int]
    """For each model that has any, how many of its episodes are still to be played."""
    task_fingerprint: str
    models: dict[str, Description]
    tasks: Origin | None
    step_limit: int | None
    """These two are None where the rows differ in them."""
    versions: dict[str, str]


RESULTS_FILE = "results.json"


def read_results(folder: Path) -> Results:
    return cast(Results, migrations.results(read_json(folder / RESULTS_FILE)))


def cell_of(row: Row) -> Cell:
    if "task_group" in row:
        return Cell.of_group(row["task_group"])
    return Cell(row["depth"], row["shape"], row["k"], tuple(row["goal_prior"] or ()) or None)
