"""Files of earlier releases, as they would be written today. No other code knows an older format.

Each function takes what was read from a file, and leaves the file as it is. tests/released holds a sample
of everything that a release has stored.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from tree_tasks.storage.files import FORMAT_VERSION, JsonObject, check_version, read_json

# Evaluations.

_OTHER_PROMPTS = "An earlier release began this run, perhaps with other prompts or sampling."
_DERIVED = ("task", "transcript", "left_early", "dead_ends", "ups_at_dead_ends", "dfs_actions")


def _models(stored: JsonObject) -> dict[str, JsonObject]:
    """Return the models in an evaluation's settings or results, with `updown` as the default interface."""
    return {name: {"interface": "updown", **model} for name, model in stored.get("models", {}).items()}


def _with_rules_version(stored: JsonObject) -> JsonObject:
    """Return an evaluation's settings or results, with `rules_version` 1 if it is lenient and states none."""
    return {"rules_version": 1, **stored} if stored.get("lenient") else stored


def settings(stored: JsonObject, folder: Path) -> JsonObject:
    """Return an evaluation's stored settings in today's format, with defaults for the fields that they lack.

    Where an older one's tasks came from is read from the results.json in `folder`.
    """
    stored = _with_rules_version(stored)
    if stored.get("format_version") == FORMAT_VERSION:
        return stored
    models = _models(stored)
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
    """Return an evaluation's stored results in today's format, with defaults for missing fields."""
    stored = _with_rules_version(stored) | {"rows": [{"memory": "all", **row} for row in stored["rows"]]}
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
    added: JsonObject = {"environment": None, "benchmark": None, "unfinished": {}}
    return added | stored | {"format_version": FORMAT_VERSION, "rows": rows, "models": _models(stored)}


def interfaces(folder: Path) -> dict[str, str]:
    """Return the interface of each model in an evaluation, which transcripts before format 3 did not name.

    They are read from the folder's settings.json, or else its results.json. With neither, there are none.
    """
    for path in (folder / "settings.json", folder / "results.json"):
        if path.is_file():
            return {name: model["interface"] for name, model in _models(read_json(path)).items()}
    return {}


def episode(stored: JsonObject, interfaces: Mapping[str, str]) -> tuple[JsonObject, JsonObject | None]:
    """Return a line of transcripts.jsonl in today's format, and the task that it held before format 3.

    A line that holds no task comes back unchanged, with None.
    """
    if "task" not in stored:
        return stored, None
    record = {key: value for key, value in stored.items() if key not in _DERIVED}
    if "observations" in record:
        texts = [text for text in dict.fromkeys(record["observations"] + record["calls"]) if text is not None]
        places = {text: place for place, text in enumerate(texts)}
        record |= {key: [places.get(text) for text in record[key]] for key in ("observations", "calls")}
        record["texts"] = texts
    record |= {"format_version": FORMAT_VERSION, "interface": interfaces.get(stored["model"], "updown")}
    return record, stored["task"]


def episode_numbers(lines: Iterable[JsonObject], planned: Mapping[int, tuple[object, int]]) -> dict[int, int]:
    """Map each episode's `index` among all tasks to its number within its row, which format 1 left out.

    `planned` has the names and the number of each task of the command that continues the folder. Those
    numbers are used if every line matches its task, and otherwise each episode's rank within its row.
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


# Agents and runs.

PREPARATION = (
    "architecture copy_init window base_steps base_echo base_same_name keep_layers train_layers "
    "single_tokens call_steps recall_steps switches syntax_coef stages context_actions name_pool draw_memory"
).split()
"""The settings that say what help a model had in a run. Its config keeps them for later cards."""


def agent_config(stored: JsonObject, folder: Path | None) -> JsonObject:
    """Return the `tree_tasks` part of a config.json with its `kind` and `history`, and refuse a newer format.

    An older one's missing `history` is made from the run.json in `folder`, or is empty for a base model.
    """
    check_version(stored, "the agent's config.json")
    config = {"kind": "small" if stored.get("name_pool") else "pretrained", **stored}
    if config.get("history") is not None or config.get("format_version") == FORMAT_VERSION:
        return config
    if folder is None or config.get("base") or folder.name == "base":
        return config | {"history": []}
    recipe = read_json(folder / "run.json")["recipe"] if (folder / "run.json").is_file() else {}
    trainer = "PPO" if recipe else "unrecorded"
    stage = {
        "trainer": "imitation" if config.get("imitation") else trainer,
        "depths": sorted(set(recipe.get("depths", []))),
        "interface": config.get("interface", "updown"),
        "environment": config.get("environment"),
        "reward_funcs": config.get("reward_funcs", []),
        "base_model": recipe["model_name_or_path"] if "model_revision" in recipe else None,
        "preparation": {key: recipe[key] for key in PREPARATION if key in recipe},
    }
    return config | {"history": [stage]}


def checkpoint_state(stored: JsonObject) -> JsonObject:
    """Return a checkpoint's stored ppo_state.json with defaults for any fields that it lacks."""
    added: JsonObject = {"seconds": 0.0, "code": None, "unlogged": {}, "sha256": {}}
    return added | stored | {"curriculum": {"weight": 1.0, **stored["curriculum"]}}


def run_record(stored: JsonObject) -> JsonObject:
    """Return a stored run.json with its recipe's `_kwargs` parsed as JSON, and its interface as a list."""
    recipe = {
        key: json.loads(value) if key.endswith("_kwargs") and isinstance(value, str) else value
        for key, value in stored["recipe"].items()
    }
    if isinstance(recipe.get("interface"), str):
        recipe["interface"] = [recipe["interface"]]
    return stored | {"recipe": recipe}


# Folders with no manifest: those of format 1, and copies that were made without hidden files.

_AGENT = (
    r"(generation_|tokenizer_|\w*processor_)?config\.json|tokenizer\.json|chat_template\.jinja"
    r"|model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
)
_CHECKPOINT = (
    r"(ppo|trainer)_state\.json|trained\.safetensors|(optimizer|scheduler|scaler)\.pt|rng_state(_\d+)?\.pth"
)
_STARTED = r"(recipe|resume)\.yaml|README\.new\.md|snapshots/episodes-\d+\.safetensors"

# A name alone proves nothing, so a file counts as ours only beside one that has our content. For each
# command: where to look for such a witness, the text that proves it ours, and the names that it vouches for.
_EVIDENCE = {
    "train": [
        ("run.json", '"curriculum_complete"', f"{_STARTED}|{_AGENT}"),
        (".unfinished", "", _STARTED),
        ("resume.yaml", "format_version: ", _STARTED),
        ("metrics.json", '"passed_at"', rf"learning_curve\.png|{_AGENT}"),
        ("base/config.json", '"tree_tasks"', _AGENT),
        ("checkpoint-*[0-9]/ppo_state.json", '"curriculum"', f"{_CHECKPOINT}|{_AGENT}"),
    ],
    "evaluate": [
        ("settings.json", '"step_limit"', r"(transcripts|trees)\.jsonl|(success|mistakes)\.svg"),
        ("results.json", '"task_fingerprint"', ""),
        ("report.html", "<title>tree-tasks evaluation", ""),
    ],
    "analyze": [
        ("circuit.json", '"history_heads"', r"(heads|ablations|faithfulness)\.png"),
        ("circuit.json", '"timeline": {', r"over_training\.png"),
        ("circuit.html", "<title>Search circuit of", ""),
    ],
    "dataset": [
        ("*/manifest.json", '"played_by"', r"(train|validation|test)\.parquet"),
        ("*_NOTICES.txt", "notices of tree-tasks", ""),
    ],
    "compare": [("compare.html", "<title>tree-tasks comparison", r"compare\.(csv|md|tex)")],
    "demo": [("index.html", 'content="tree-tasks demo"', r"search\.svg")],
}


def written_files(folder: Path, command: str) -> Iterator[str]:
    """Yield the files that a command wrote to a folder with no manifest, as far as their content proves."""
    for pattern, proof, names in _EVIDENCE.get(command, ()):
        for witness in filter(Path.is_file, folder.glob(pattern)):
            place = witness.parent
            if proof.encode() not in witness.read_bytes():
                continue
            for path in (*place.glob("*"), *place.glob("*/*")):
                if path == witness or re.fullmatch(names, path.relative_to(place).as_posix()):
                    yield path.relative_to(folder).as_posix()
