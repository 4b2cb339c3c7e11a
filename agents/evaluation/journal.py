"""The transcripts file, which is also the record of what a run has finished."""

import json
from collections.abc import Callable, Iterator
from pathlib import Path

from agents.evaluation.schema import Record
from tree_tasks.errors import InputError
from tree_tasks.game.episode import DEAD_END, UP, Episode
from tree_tasks.game.horizon import Lifetime, lifetime
from tree_tasks.game.searchers import dfs_actions
from tree_tasks.game.tasks import Task
from tree_tasks.interfaces import UPDOWN, Interface
from tree_tasks.sources.records import task_record
from tree_tasks.storage.files import FORMAT_VERSION, check_version
from tree_tasks.storage.folders import OutputFolder
from tree_tasks.text.messages import call_at, compact_transcript, observation_text

FILE = "transcripts.jsonl"


def episode_record(model: str, index: int, episode: Episode, interface: Interface = UPDOWN) -> Record:
    """All that results are computed from."""
    steps = episode.steps
    starts = [0, *(step.node for step in steps)]
    at_dead_ends = [
        step for node, step in zip(starts, steps, strict=False) if episode.status(node) == DEAD_END
    ]
    replies = [step.move.reply for step in steps]
    record: Record = {
        "format_version": FORMAT_VERSION,
        "model": model,
        "index": index,
        "outcome": str(episode.outcome),
        "detail": episode.detail,
        "transcript": compact_transcript(episode, interface=interface),
        "actions": [step.move.action for step in steps],
        "nodes": starts[1:],
        "errors": [step.error for step in steps] if any(step.error for step in steps) else None,
        "replies": replies if any(reply is not None for reply in replies) else None,
        "left_early": episode.left_early,
        "dead_ends": len(at_dead_ends),
        "ups_at_dead_ends": sum(step.move.action == UP for step in at_dead_ends),
        "dfs_actions": dfs_actions(episode.task),
        "prompt_tokens": episode.prompt_tokens,
        "reply_tokens": episode.reply_tokens,
        "task": task_record(episode.task),
    }
    if episode.served_by:
        record["served_by"] = list(episode.served_by)
        record["cached_tokens"], record["reasoning_tokens"] = episode.cached_tokens, episode.reasoning_tokens
    if type(episode) is not Episode or interface is not UPDOWN:
        turns = range(len(steps) + 1)
        record["observations"] = [observation_text(episode, turn, interface) for turn in turns]
        record["calls"] = [
            str(call) if (call := call_at(episode, turn, interface)) else None for turn in turns[:-1]
        ]
    if episode.canonical_replies is not None:
        record["canonical_replies"] = episode.canonical_replies
    return record


def read_records(path: Path) -> Iterator[Record]:
    """Every whole line. A torn last line, left by a kill, is skipped; damage elsewhere is an error."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
                record["model"], record["index"], record["outcome"]
            except (ValueError, TypeError, KeyError):
                if not file.read(1):
                    return
                raise InputError(
                    f"{path} line {number} is damaged; delete it to have that episode played again."
                ) from None
            check_version(record, f"{path} line {number}")
            yield record


def keep_only(folder: OutputFolder, stands: Callable[[Record], bool]) -> None:
    """Rewrite the file without a torn line, and without the episodes that are to be played again."""
    if (folder.path / FILE).exists():
        with folder.writing() as staging, (staging / FILE).open("w", encoding="utf-8") as file:
            file.writelines(map(line_of, filter(stands, read_records(folder.path / FILE))))


def lifetime_of(record: Record) -> Lifetime:
    return lifetime(
        record["task"]["parents"], record["actions"], record["nodes"], record["errors"], record["outcome"]
    )


def digest_of(record: Record) -> bytes:
    """That of its task, without the cost of validating the tree again."""
    task, first_child = record["task"], [0] * len(record["task"]["names"])
    for node in reversed(range(1, len(first_child))):
        first_child[task["parents"][node]] = node
    tree = Task(tuple(task["names"]), tuple(first_child), 0, task["k"], task["shape"])
    return tree.with_goal(tree.labels.index(task["goal"])).digest


def line_of(record: Record) -> str:
    return json.dumps(record, separators=(",", ":")) + "\n"
