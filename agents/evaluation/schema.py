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
    task_fingerprint: str
    models: dict[str, Description]
    tasks: dict[str, Any]
    versions: dict[str, str]
