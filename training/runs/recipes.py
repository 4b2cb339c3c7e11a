"""YAML recipes as flags, so that both go through one parser. Imports no torch.

Values stay the text that was typed. YAML's own rules would make `010` eight and `no` false.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from training.conditions import Values
from tree_tasks.errors import InputError
from tree_tasks.storage.files import check_version

RECIPES = Path(__file__).parents[1] / "recipes"
MAX_BYTES, MAX_NESTING = 100_000, 10


def load_recipe(name: str | Path, extended_by: tuple[Path, ...] = ()) -> tuple[Path, Values]:
    """A file or a shipped recipe, over the one that it `extends`. Values stay text, in lists or mappings."""
    path = Path(name).expanduser()
    if extended_by:
        path = extended_by[-1].parent / path
    if not path.is_file():
        path = {recipe.stem: recipe for recipe in RECIPES.rglob("*.yaml")}.get(str(name), path)
    if path.resolve() in map(Path.resolve, extended_by) or len(extended_by) > MAX_NESTING:
        raise InputError(f"{extended_by[0]} extends recipes in a circle, or past the limit of {MAX_NESTING}.")
    if not path.is_file():
        shipped = ", ".join(sorted(recipe.stem for recipe in RECIPES.glob("*.yaml")))
        raise InputError(f"the recipe {name} does not exist; give a YAML file, or one of {shipped}.")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES:,} bytes for a recipe.")
    data, nesting = path.read_bytes(), 0  # PyYAML reads the byte order mark itself.
    try:
        for event in yaml.parse(data):
            nesting += isinstance(event, yaml.CollectionStartEvent) - isinstance(
                event, yaml.CollectionEndEvent
            )
            if nesting > MAX_NESTING:
                raise InputError(f"{path} passes the limit of {MAX_NESTING} levels of nesting.")
            if isinstance(event, yaml.AliasEvent):
                raise InputError(f"{path} uses a YAML alias; write the value out.")
        root = yaml.compose(data)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())[:200]}") from None
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} must hold lines of the form 'key: value'.")
    recipe = _as_typed(root, path)
    check_version({"format_version": _as_json(recipe.pop("format_version", None))}, str(path))
    if (base := recipe.pop("extends", None)) is None:
        return path, recipe
    if not isinstance(base, str):
        raise InputError(f"{path}: extends must name one recipe.")
    return path, over(load_recipe(base, (*extended_by, path))[1], recipe)


def over(lower: Values, upper: Values) -> Values:
    """`depths` and `stages` say the same thing, so either replaces both. Shares go with their interfaces."""
    replaced = ["depths", "stages"] if "depths" in upper or "stages" in upper else []
    if "interface" in lower and upper.get("interface", lower["interface"]) != lower["interface"]:
        replaced.append("interface_shares")
    return {key: value for key, value in lower.items() if key not in replaced} | upper


def recipe_flags(recipe: Mapping[str, Any]) -> list[str]:
    flags = []
    for key, value in recipe.items():
        items = value if isinstance(value, list) else [value]
        texts = [item if isinstance(item, str) else json.dumps(_as_json(item)) for item in items]
        if value is not None:
            flags += [f"--{key}", *texts] if isinstance(value, list) else [f"--{key}={texts[0]}"]
    return flags


def _as_typed(node: yaml.Node, path: Path) -> Any:
    if isinstance(node, yaml.SequenceNode):
        return [_as_typed(item, path) for item in node.value]
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    mapping = {}
    for key, value in ((str(_as_typed(key, path)), value) for key, value in node.value):
        if key in mapping:
            raise InputError(f"{path} sets {key} twice; keep one.")
        mapping[key] = _as_typed(value, path)
    return mapping


def _as_json(value: Any) -> Any:
    """Inside a mapping no setting gives the type, so whatever reads as a number or a truth value is one."""
    if isinstance(value, dict):
        return {key: _as_json(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    for kind in (int, float):
        with suppress(ValueError, TypeError):
            return kind(value)
    return yaml.SafeLoader.bool_values.get(str(value).lower(), value)
