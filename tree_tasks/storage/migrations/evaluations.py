"""An evaluation's settings, transcripts and results."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path

from tree_tasks.storage.files import FORMAT_VERSION, JsonObject, read_json

_OTHER_PROMPTS = "An earlier release began this run, perhaps with other prompts or sampling."
_DERIVED = ("task", "transcript", "left_early", "dead_ends", "ups_at_dead_ends", "dfs_actions")


def settings(stored: JsonObject, folder: Path) -> JsonObject:
    """settings.json. Where each row's tasks came from was kept only in results.json, and once for all."""
    if stored.get("format_version") == FORMAT_VERSION:
        return stored
    models = {name: {"interface": "updown", **model} for name, model in stored.get("models", {}).items()}
    for model in models.values():
        if model.get("prompt") and "first_prompt" not in model:
            model["notes"] = [*(model.get("notes") or ()), _OTHER_PROMPTS]
    rows = results(read_json(folder / "results.json"))["rows"] if (folder / "results.json").is_file() else []
    origins: JsonObject = defaultdict(dict)
    for row in rows:
        cell = json.dumps([row[key] for key in ("depth", "shape", "k", "goal_prior")])
        origins[row["model"]][cell] = {key: row[key] for key in ("tasks", "step_limit", "versions")}
    added: JsonObject = {
        "environment": None,
        "benchmark": None,
        "code": None,
        "asked": {},
        "first_task": None,
    }
    return added | stored | {"models": models, "origins": dict(origins)}


def results(stored: JsonObject) -> JsonObject:
    """results.json."""
    if stored.get("format_version") == FORMAT_VERSION:
        return stored
    shared = {"interface": "updown", **{key: stored[key] for key in ("tasks", "step_limit", "versions")}}
    rows = [
        {
            **shared,
            "trees_fingerprint": row["task_fingerprint"],
            **row,
            "outcomes": {"cut_short": 0, "gave_up": 0, **row["outcomes"]},
        }
        for row in stored["rows"]
    ]
    models = {name: {"interface": "updown", **model} for name, model in stored["models"].items()}
    added: JsonObject = {"environment": None, "benchmark": None, "unfinished": {}}
    return added | stored | {"format_version": FORMAT_VERSION, "rows": rows, "models": models}


def interfaces(folder: Path) -> dict[str, str]:
    """Each model's, which lines before format 3 did not name."""
    path = next(filter(Path.is_file, (folder / "settings.json", folder / "results.json")), None)
    models = read_json(path).get("models", {}) if path else {}
    return {name: model.get("interface", "updown") for name, model in models.items()}


def episode(stored: JsonObject, interfaces: Mapping[str, str]) -> tuple[JsonObject, JsonObject | None]:
    """A line of transcripts.jsonl, and the task if the line holds it, as each did before format 3."""
    if "task" not in stored:
        return stored, None
    record = {key: value for key, value in stored.items() if key not in _DERIVED}
    if "observations" in record:
        texts = [text for text in dict.fromkeys(record["observations"] + record["calls"]) if text is not None]
        places = {text: place for place, text in enumerate(texts)}
        record |= {key: [places.get(text) for text in record[key]] for key in ("observations", "calls")}
        record["texts"] = texts
    return record | {
        "format_version": FORMAT_VERSION,
        "interface": interfaces.get(stored["model"], "updown"),
    }, stored["task"]


def episode_numbers(lines: Iterable[JsonObject], planned: Mapping[int, tuple[object, int]]) -> dict[int, int]:
    """Format 1 gave an episode's `index` among all tasks, but not its number within its row.

    `planned` has the names and the number of each task of the command that continues the folder. Without
    it, the episodes that a killed run never played could not be counted.
    """
    indices = defaultdict(set)
    known = {}
    for line in lines:
        task, index = line["task"], line["index"]
        indices[str([task[key] for key in ("depth", "shape", "k", "goal_prior")])].add(index)
        names, number = planned.get(index, (None, 0))
        if names == tuple(task["names"]):
            known[index] = number
    ranks = {index: rank for row in indices.values() for rank, index in enumerate(sorted(row))}
    return known if known.keys() == ranks.keys() else ranks
