"""Reading YAML recipes, and turning them into flags so that both go through one parser. Imports no torch.

Values stay the text that was typed. YAML's own rules would make `010` eight and `no` false.
"""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from training.options import Values
from tree_tasks import InputError
from tree_tasks.storage.files import check_version, read_text

RECIPES = Path(__file__).parents[1] / "recipes"
MAX_BYTES = 100_000
MAX_EXTENDS = 10


def load_recipe(name: str | Path, beside: Path = Path(), extended: int = 0) -> tuple[Path, Values]:
    """Return a recipe's path, and its values as text, over those of the recipe that it `extends`.

    `name` is a file, relative to the folder `beside`, or else a shipped recipe; any other is refused.
    `extended` counts the recipes that led to this one, of which there may be `MAX_EXTENDS`.
    """
    path = beside / Path(name).expanduser()
    if not path.is_file():
        path = {recipe.stem: recipe for recipe in RECIPES.rglob("*.yaml")}.get(str(name), path)
    if not path.is_file():
        shipped = ", ".join(sorted(recipe.stem for recipe in RECIPES.glob("*.yaml")))
        raise InputError(f"the recipe {name} does not exist; give a YAML file, or one of {shipped}.")
    if extended > MAX_EXTENDS:
        raise InputError(f"{path} extends recipes in a circle, or past the limit of {MAX_EXTENDS}.")
    recipe = _read_yaml(path)
    check_version({"format_version": _guess_types(recipe.pop("format_version", None))}, str(path))
    if (base := recipe.pop("extends", None)) is None:
        return path, recipe
    if not isinstance(base, str):
        raise InputError(f"{path}: extends must name one recipe.")
    return path, override(load_recipe(base, path.parent, extended + 1)[1], recipe)


def override(lower: Values, upper: Values) -> Values:
    """Return both sets of values in one, where `upper` wins.

    `depths` and `stages` say the same thing, so either replaces both. If `upper` changes the interface, the
    `interface_shares` of `lower` are dropped.
    """
    replaced = ["depths", "stages"] if "depths" in upper or "stages" in upper else []
    if "interface" in lower and upper.get("interface", lower["interface"]) != lower["interface"]:
        replaced.append("interface_shares")
    return {key: value for key, value in lower.items() if key not in replaced} | upper


def recipe_flags(recipe: Values) -> list[str]:
    """Return the command-line flags that say what a recipe does. A value of None gives no flag."""

    def as_text(value: object) -> str:
        """Return text as it is, and any other value as JSON."""
        return value if isinstance(value, str) else json.dumps(_guess_types(value))

    flags = []
    for key, value in recipe.items():
        if isinstance(value, list):
            flags += [f"--{key}", *map(as_text, value)]
        elif value is not None:
            flags.append(f"--{key}={as_text(value)}")
    return flags


def _read_yaml(path: Path) -> Values:
    """Return the mapping in a YAML file, with every value but null as the text that was typed.

    It refuses a file that is too large, is no valid mapping, uses an alias, or sets a key twice.
    """
    text = read_text(path, MAX_BYTES)
    try:
        root = yaml.compose(text)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())[:200]}") from None
    except RecursionError:
        raise InputError(f"{path} passes the limit of nesting.") from None
    if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):
        raise InputError(f"{path} uses a YAML alias; write the value out.")
    if not isinstance(root, yaml.MappingNode):
        raise InputError(f"{path} must hold lines of the form 'key: value'.")
    return dict(_as_typed(root, path))


def _as_typed(node: yaml.Node, path: Path) -> Any:
    """Return a YAML node as lists and mappings of the text that was typed. Refuse a key that is set twice."""
    if isinstance(node, yaml.SequenceNode):
        return [_as_typed(item, path) for item in node.value]
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag.endswith(":null") else node.value
    mapping = {}
    for key_node, value in node.value:
        key = str(_as_typed(key_node, path))
        if key in mapping:
            raise InputError(f"{path} sets {key} twice; keep one.")
        mapping[key] = _as_typed(value, path)
    return mapping


def _guess_types(value: Any) -> Any:
    """Turn all text that reads as a number or a truth value into one.

    This is for the inside of a mapping, where no setting gives the type.
    """
    if isinstance(value, dict):
        return {key: _guess_types(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_guess_types, value))
    for kind in (int, float):
        with suppress(ValueError, TypeError):
            return kind(value)
    return yaml.SafeLoader.bool_values.get(str(value).lower(), value)
