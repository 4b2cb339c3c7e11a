"""The transcripts file, which is also the record of what a run has finished."""

import json
from collections.abc import Iterator
from pathlib import Path

from agents.evaluation.schema import Record
from tree_tasks.errors import InputError
from tree_tasks.interfaces import UPDOWN, Interface
from tree_tasks.rules import DEAD_END, UP, Episode, Outcome
from tree_tasks.searchers import dfs_actions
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


def keep_finished(folder: OutputFolder) -> Iterator[Record]:
    """Yield the episodes that stand, and rewrite the file without those to be played again."""
    if not (folder.path / FILE).exists():
        return
    seen: set[tuple[str, int]] = set()
    with folder.writing() as staging, (staging / FILE).open("w", encoding="utf-8") as file:
        for record in read_records(folder.path / FILE):
            key = (record["model"], record["index"])
            if record["outcome"] != Outcome.ENDPOINT_ERROR and key not in seen:
                seen.add(key)
                file.write(line_of(record))
                yield record


def line_of(record: Record) -> str:
    return json.dumps(record, separators=(",", ":")) + "\n"
