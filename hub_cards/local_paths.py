"""Keeping the paths of the user's machine out of what is published."""

import re
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from agents.endpoints.secrets import without_secrets
from agents.evaluation.schema import Results
from agents.rollouts import Description

_PATH = re.compile(r"[/\\]|~|\.\.?(?:[/\\]|$)|[A-Za-z]:[/\\]")


def _last_part(path: str) -> str:
    return PureWindowsPath(path).name or "local"  # It splits at both kinds of slash.


def public_name(name: str, identity: Mapping[str, Any]) -> str:
    """A model's name, cut to its last part if it is a folder."""
    return _last_part(name) if identity.get("source") == "folder" or _PATH.match(name) else name


def public_names(models: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """`public_name` for several models, numbered where two would be the same."""
    names: dict[str, str] = {}
    for name, identity in models.items():
        short = public_name(name, identity)
        taken = short in names.values() or (short != name and short in models)
        names[name] = f"{short} ({len(names) + 1})" if taken else short
    return names


def public_recipe(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """A run pins a Hub model to a revision, so a model without one is a folder."""
    public: dict[str, Any] = without_paths(dict(recipe))
    if "model_name_or_path" in recipe and "model_revision" not in recipe:
        public["model_name_or_path"] = _last_part(recipe["model_name_or_path"])
    for key in recipe.keys() & {"environment", "interface"}:
        named = recipe[key]
        public[key] = _last_part(named) if isinstance(named, str) else list(map(_last_part, named))
    if "tasks" in recipe and (
        Path(recipe["tasks"]).exists() or Path(recipe["tasks"]).suffix or recipe["tasks"].count("/") != 1
    ):
        public["tasks"] = _last_part(recipe["tasks"])
    if "queries" in recipe:
        public["queries"] = _last_part(recipe["queries"])
    return public


def public_results(results: Results) -> Results:
    names = public_names(results["models"])
    return {
        **results,
        "rows": [row | {"model": names[row["model"]]} for row in results["rows"]],
        "models": {names[name]: _public_description(each) for name, each in results["models"].items()},
    }


def _public_description(description: Description) -> Description:
    public: Description = without_paths(without_secrets(description))
    return public | ({"model": public_name(description["model"], description)} if "model" in public else {})


def without_paths(value: Any) -> Any:
    """JSON metadata with every string that is a path of several parts cut to its last."""
    if isinstance(value, dict):
        return {key: without_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_paths(item) for item in value]
    return (
        _last_part(value)
        if isinstance(value, str) and _PATH.match(value) and re.search(r"\w[/\\]\w", value)
        else value
    )
