"""What an evaluation stores. docs/evaluation.md explains each field."""

from typing import Any, NotRequired, TypedDict

from tree_tasks.sources.records import TaskRecord

Description = dict[str, Any]
"""What `Agent.describe` gives. Each agent chooses its own keys."""


class Record(TypedDict):
    """A line of transcripts.jsonl. The lists have an entry a step."""

    format_version: int
    model: str
    index: int
    """The task's place in the command that played it."""
    number: NotRequired[int]
    """Its place among the tasks of its row. A folder that an earlier release began has none."""
    outcome: str
    detail: str | None
    transcript: str
    actions: list[int | None]
    nodes: list[int]
    errors: list[str | None] | None
    replies: list[str | None] | None
    observations: NotRequired[list[str]]
    calls: NotRequired[list[str | None]]
    """These two are left out where they are those of the default interface and environment."""
    left_early: bool
    dead_ends: int
    ups_at_dead_ends: int
    dfs_actions: float
    prompt_tokens: int
    reply_tokens: int
    cached_tokens: NotRequired[int]
    reasoning_tokens: NotRequired[int]
    served_by: NotRequired[list[str]]
    canonical_replies: NotRequired[int]
    task: TaskRecord


Row = dict[str, Any]
"""A row of the table, by column: one model on one kind of tree."""


class Results(TypedDict):
    """results.json."""

    rows: list[Row]
    seed: int
    lenient: bool
    step_limit: int | None
    environment: NotRequired[str | None]
    benchmark: NotRequired[str | None]
    """`horizon`, if games ended at their first mistake."""
    unfinished: NotRequired[dict[str, int]]
    """For each model that has any, how many of its episodes are still to be played."""
    task_fingerprint: str
    models: dict[str, Description]
    tasks: dict[str, Any]
    versions: dict[str, str]
