"""From flags and a YAML recipe to the settings of a run.

A recipe is turned into flags, so both go through one parser and are checked the same way.
"""

import difflib
import json
import os
from argparse import Namespace
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

import torch
import yaml
from trl import ModelConfig, TrlParser

from agents.models import locate
from agents.run_folder import recipe_yaml
from training.config import ModelRecipe, PPOConfig, option
from tree_tasks.errors import InputError, require_at_least
from tree_tasks.files import FORMAT_VERSION, check_version, read_json

RECIPES = Path(__file__).parent / "recipes"
MAX_RECIPE_BYTES = 100_000

# Settings that do not shape the agent. Recipes written by a run leave them out.
OPERATIONAL = frozenset(
    "config output_dir overwrite resume_from_checkpoint push_to_hub hub_model_id hub_token hub_private_repo "
    "hub_revision report_to run_name project disable_tqdm logging_steps save_steps save_strategy "
    "save_total_limit "
    "use_cpu threads trust_remote_code analyze eval_depths eval_episodes log_level "
    "ddp_find_unused_parameters "
    "ddp_broadcast_buffers dataloader_pin_memory disable_dropout num_generations".split()
)


@dataclass
class RunOptions:
    """What the command does around the trainer."""

    overwrite: bool = option(False, "Replace the run in output_dir.")
    tasks: str | None = option(
        None, "Train on these tasks: a file, a dataset folder or a Hub dataset (its train split)."
    )
    dataset_config: str | None = option(None, "The configuration of that dataset.")
    dataset_revision: str | None = option(None, "The revision of that dataset.")
    eval_depths: list[int] | None = option(
        None, "Depths of the final evaluation. Default: those up to 5 that fit."
    )
    eval_episodes: int = option(500, "Episodes a depth in the final evaluation; 0 skips it.")
    analyze: bool = option(True, "End by looking for the search circuit.")
    threads: int | None = option(
        None, "CPU threads a process. Default: 1 for the small model, otherwise all."
    )

    def __post_init__(self) -> None:
        require_at_least(0, eval_episodes=self.eval_episodes)
        require_at_least(1, threads=self.threads)


@dataclass
class Settings:
    args: PPOConfig
    small: ModelRecipe
    model: ModelConfig
    run: RunOptions
    recipe: dict[str, Any]
    """All that shapes the agent, defaults included, as a recipe that repeats the run."""
    pretrained: bool


_GROUPS = (PPOConfig, ModelRecipe, ModelConfig, RunOptions)


class _Parser(TrlParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see --help.")


@cache
def _parser() -> _Parser:
    parser = _Parser(
        _GROUPS, prog="tree-tasks train", description="Train an agent to search, by PPO.", allow_abbrev=False
    )
    parser.add_argument(
        "--config", help="A YAML recipe, or the name of one in training/recipes. Flags override it."
    )
    return parser


def given_values(argv: list[str]) -> dict[str, Any]:
    """What the user set, in the recipe or by flag."""
    values = _parse(argv)
    return (read_recipe(values["config"]) if values.get("config") else {}) | values


def read_recipe(name: str | Path) -> dict[str, Any]:
    path = Path(name).expanduser()
    if not path.is_file():
        path = RECIPES / f"{name}.yaml"
    if not path.is_file():
        shipped = ", ".join(sorted(recipe.stem for recipe in RECIPES.glob("*.yaml")))
        raise InputError(f"the recipe {name} does not exist; give a YAML file, or one of {shipped}.")
    recipe = _load_yaml(path)
    check_version(recipe, str(path))
    known = {spec.name: spec.default for group in _GROUPS for spec in fields(group) if spec.init}
    flags = []
    for key, value in recipe.items():
        if key not in known and key != "format_version":
            guess = difflib.get_close_matches(str(key), known, 1)
            raise InputError(
                f"{path}: unknown key {key!r}; " + (f"did you mean {guess[0]}?" if guess else "see --help.")
            )
        if value is None and known.get(key) is not None:
            raise InputError(f"{path}: {key} has no value; give one, or remove the line.")
        if key != "format_version" and value is not None:
            items = value if isinstance(value, list) else [value]
            texts = [json.dumps(item) if isinstance(item, dict) else str(item) for item in items]
            flags += [f"--{key}", *texts] if isinstance(value, list) else [f"--{key}={texts[0]}"]
    try:
        return _parse(flags)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _load_yaml(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_RECIPE_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_RECIPE_BYTES:,} bytes for a recipe.")
    try:
        data = path.read_bytes()  # PyYAML reads the byte order mark itself.
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(data)):
            raise InputError(f"{path} uses a YAML alias; write the value out.")
        recipe, tree = yaml.safe_load(data), yaml.compose(data)
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {' '.join(str(error).split())[:200]}") from None
    if not isinstance(recipe, dict):
        raise InputError(f"{path} must hold lines of the form 'key: value'.")
    keys = [key.value for key, _ in tree.value] if tree else []
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise InputError(f"{path} sets {twice[0]} twice; keep one.")
    return recipe


def _parse(flags: list[str]) -> dict[str, Any]:
    """Only what the flags set: argparse fills in no default where the namespace has a value."""
    unset = object()
    names = ["config", *(spec.name for group in _GROUPS for spec in fields(group))]
    parsed = _parser().parse_args(flags, Namespace(**dict.fromkeys(names, unset)))
    return {name: value for name, value in vars(parsed).items() if value is not unset}


def build_settings(given: dict[str, Any]) -> Settings:
    """Fill in the defaults that depend on the model and the machine, and validate."""
    name = given.get("model_name_or_path")
    defaults: dict[str, Any] = {}
    pretrained = False
    if name:
        if unused := [spec.name for spec in fields(ModelRecipe) if spec.name in given]:
            raise InputError(
                f"{unused[0]} describes a new small model, so it cannot go with model_name_or_path."
            )
        folder, commit = locate(name, given.get("model_revision"))
        mark = read_json(folder / "config.json").get("tree_tasks") or {}
        pretrained = mark.get("name_pool") is None
        defaults = read_recipe("pretrained") if pretrained else {"name_pool": mark["name_pool"]}
        defaults |= {"k": mark["k"]} if mark else {}
        given = given | ({"model_revision": commit} if commit else {})
        if given.get("use_peft"):
            defaults["learning_rate"] = 10 * defaults.get("learning_rate", PPOConfig.learning_rate / 10)
    if not pretrained and int(os.environ.get("WORLD_SIZE", 1)) == 1:
        defaults["use_cpu"] = True  # A GPU spends longer launching this model's kernels than running them.
    if pretrained and not given.get("use_cpu") and not given.get("fp16") and torch.cuda.is_available():
        defaults["bf16"] = torch.cuda.is_bf16_supported(including_emulation=False)
    values = defaults | given
    if (
        values.get("load_in_4bit")
        or values.get("load_in_8bit")
        or values.get("dtype", "float32") != "float32"
    ):
        raise InputError(
            "weights are trained in float32; use --bf16 for mixed precision instead of dtype or quantization."
        )
    if values.get("use_peft") and not pretrained:
        raise InputError("use_peft needs a pretrained model; give model_name_or_path.")

    def build(group: Any, **fixed: Any) -> Any:
        return group(
            **{spec.name: values[spec.name] for spec in fields(group) if spec.name in values} | fixed
        )

    # The trainer must neither upload nor hold the token: publishing is a separate, last step.
    small, run, args = (
        build(ModelRecipe),
        build(RunOptions),
        build(PPOConfig, push_to_hub=False, hub_token=None),
    )
    recipe = (
        {key: getattr(args, key) for key in PPOConfig.__annotations__}
        | ({} if name else vars(small))
        | values
    )
    recipe["lr_scheduler_type"] = args.lr_scheduler_type.value
    recipe = {key: value for key, value in recipe.items() if key not in OPERATIONAL and value is not None}
    return Settings(args, small, build(ModelConfig), run, recipe, pretrained)


def recipe_text(recipe: dict[str, Any]) -> str:
    return recipe_yaml({"format_version": FORMAT_VERSION, **recipe})
