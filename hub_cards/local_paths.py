"""Keeping the paths of the user's machine out of what is published."""

import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from agents.evaluation.results import Results
from agents.options import without_secrets
from tree_tasks.storage.files import JsonObject

_PATH = re.compile(r"[/\\]|~|\.\.?(?:[/\\]|$)|[A-Za-z]:[/\\]")


def public_name(name: str, description: Mapping[str, object]) -> str:
    """Return a model's name, cut to its last part if it is a folder."""
    return _last_part(name) if description.get("source") == "folder" or _PATH.match(name) else name


def public_names(models: Mapping[str, JsonObject]) -> dict[str, str]:
    """Map each model's name to its public name, numbered where two would be the same."""
    names: dict[str, str] = {}
    for name, description in models.items():
        short = public_name(name, description)
        is_taken = short in names.values() or (short != name and short in models)
        names[name] = f"{short} ({len(names) + 1})" if is_taken else short
    return names


def public_recipe(recipe: JsonObject) -> JsonObject:
    """Return a recipe with each setting that names a local file cut to its last part."""
    local = {"environment", "interface", "queries"}
    if "model_revision" not in recipe:  # A run pins a Hub model to a revision.
        local.add("model_name_or_path")
    tasks = recipe.get("tasks", "")
    if Path(tasks).exists() or Path(tasks).suffix or tasks.count("/") != 1:  # It is no Hub id.
        local.add("tasks")
    public: JsonObject = without_paths(recipe)
    for key in local & recipe.keys():
        value = recipe[key]
        public[key] = _last_part(value) if isinstance(value, str) else list(map(_last_part, value))
    return public


def public_results(results: Results) -> Results:
    """Return an evaluation's results with no local path or secret in its models' names and settings."""
    names = public_names(results["models"])
    models = {}
    for name, description in results["models"].items():
        public = models[names[name]] = without_paths(without_secrets(description))
        if "model" in public:
            public["model"] = public_name(description["model"], description)
    rows = [row | {"model": names[row["model"]]} for row in results["rows"]]
    return results | {"rows": rows, "models": models}


def without_paths(value: Any) -> Any:
    """Return JSON data in which each string that is a path of several parts is cut to its last part.

    A path must begin as `/`, `~`, `./`, `../` or `C:/` does, so a Hub id stays whole. Keys are unchanged.
    """
    if isinstance(value, dict):
        return {key: without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(without_paths, value))
    if isinstance(value, str) and _PATH.match(value) and re.search(r"\w[/\\]\w", value):
        return _last_part(value)
    return value


def _last_part(path: str) -> str:
    """Return the last part of a path with either kind of slash, or "local" if it has none."""
    return PureWindowsPath(path).name or "local"
