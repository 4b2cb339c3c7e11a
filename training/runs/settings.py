"""From flags and a recipe to the checked settings of a run."""

import json
import os
import warnings
from argparse import Namespace
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

import torch
import yaml
from trl import ModelConfig, TrlParser

from agents.families.config import AgentConfig, family_of_agent
from agents.families.family import SMALL, Family, family_of
from agents.families.loading import locate
from agents.run_folder import recipe_yaml
from training.conditions import Values, defaults_of
from training.config import PPOConfig, idle_in
from training.options import ModelRecipe, PPOOptions, RunOptions, check_limits
from training.runs.recipes import load_recipe, over, recipe_flags
from tree_tasks.cli.flags import Parser
from tree_tasks.errors import InputError, InputWarning, did_you_mean, warn
from tree_tasks.game.tasks import RAGGED
from tree_tasks.interfaces import FILES, UPDOWN
from tree_tasks.sources.cuts import Cut
from tree_tasks.sources.task_files import TaskReader
from tree_tasks.storage.files import FORMAT_VERSION, read_json

# Settings that do not shape the agent. Recipes written by a run leave them out.
OPERATIONAL = frozenset(
    "config output_dir overwrite resume_from_checkpoint push_to_hub hub_model_id hub_token hub_private_repo "
    "hub_revision report_to run_name project disable_tqdm logging_steps save_steps save_strategy "
    "save_total_limit "
    "use_cpu threads trust_remote_code analyze eval_depths eval_episodes log_level "
    "ddp_find_unused_parameters "
    "ddp_broadcast_buffers dataloader_pin_memory disable_dropout num_generations".split()
)
PUBLISHING = ("push_to_hub", "hub_model_id", "hub_private_repo", "hub_revision")
# No stored file may make a run upload, or trust code. The command that we print for resuming has those flags.
KEPT_ON_RESUME = OPERATIONAL.difference(
    PUBLISHING, "config output_dir overwrite resume_from_checkpoint hub_token trust_remote_code".split()
)


@dataclass
class Settings:
    args: PPOConfig
    small: ModelRecipe
    model: ModelConfig
    run: RunOptions
    recipe: Values
    """All that shapes the agent, defaults included, as a recipe that repeats the run."""
    family: Family
    unused: set[str]
    operational: Values
    """What the user chose among the settings that do not shape the agent."""

    @property
    def has_base(self) -> bool:
        """Whether the run makes the model that PPO starts from, and so keeps it."""
        return not self.model.model_name_or_path or bool(self.run.call_steps or self.run.recall_steps)


_GROUPS = (PPOConfig, ModelRecipe, ModelConfig, RunOptions)


DEFAULTS = defaults_of(*_GROUPS)


class _Parser(TrlParser, Parser):
    """TRL's flags from dataclasses, with our errors."""


@cache
def _parser() -> Any:
    options: Values = {"dataclass_types": _GROUPS, "prog": "tree-tasks train", "allow_abbrev": False}
    parser = _Parser(**options)
    parser.add_argument(
        "--config", help="A YAML recipe, or the name of one in training/recipes. Flags override it."
    )
    parser.add_argument("--help_all", action="help", help="Show this list.")
    return parser


def given_values(argv: list[str]) -> Values:
    """What the user set, in the recipe or by flag."""
    values = _parse(argv)
    recipe = read_recipe(values["config"]) if values.get("config") else {}
    _refuse_unasked_code(recipe, values, values.get("config", ""))
    return over(recipe, values)


def code_flags(settings: Values) -> dict[str, list[str]]:
    """The settings that name a file to run. No stored file may set those."""
    named = {"environment": [settings.get("environment") or ""], "interface": settings.get("interface") or []}
    return {key: names for key, names in named.items() if any(":" in name for name in names)}


def _refuse_unasked_code(recipe: Values, given: Values, source: str) -> None:
    for key, names in code_flags(recipe).items():
        if key not in given:
            raise InputError(
                f"{source} names the {key} {' '.join(names)}. That runs code, so give it yourself, as "
                f"--{key} FILE.py:CLASS."
            )


def read_recipe(name: str | Path) -> Values:
    path, recipe = load_recipe(name)
    for key, value in recipe.items():
        if key not in DEFAULTS:
            raise InputError(f"{path}: unknown key {key!r}; {did_you_mean(key, DEFAULTS) or 'see --help.'}")
        if value is None and DEFAULTS[key] not in (None, []):
            raise InputError(f"{path}: {key} has no value; give one, or remove the line.")
        if isinstance(DEFAULTS[key], bool) and isinstance(value, str):  # Flags do not take on and off.
            recipe[key] = str(yaml.SafeLoader.bool_values.get(value.lower(), value))
    try:
        return _parse(recipe_flags(recipe))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _parse(flags: list[str]) -> Values:
    """Only what the flags set: argparse fills in no default where the namespace has a value."""
    unset = object()
    parsed = _parser().parse_args(flags, Namespace(**dict.fromkeys(["config", *DEFAULTS], unset)))
    return with_dictionaries({name: value for name, value in vars(parsed).items() if value is not unset})


def with_dictionaries(values: Values) -> Values:
    """Flags give some settings as JSON."""
    values = dict(values)
    for name in values.keys() & PPOConfig._VALID_DICT_FIELDS:
        if isinstance(values[name], str) and values[name].lstrip().startswith("{"):
            try:
                values[name] = json.loads(values[name])
            except ValueError as error:
                raise InputError(f"{name} is not valid JSON: {error}") from None
    return values


def own_reader(run: Values, split: str) -> TaskReader:
    return TaskReader(run["tasks"], split, *map(run.get, ("dataset_config", "dataset_revision", "queries")))


def quiet_reader(run: Values, split: str) -> TaskReader:
    """For tasks that are read a second time, and have had their warnings."""
    with warnings.catch_warnings(action="ignore", category=InputWarning):
        return own_reader(run, split)


def suited_to_tasks(given: Values) -> Values:
    """The k of the user's own tasks and, unless the usual stages fit them, a stage for each depth."""
    if not given.get("tasks"):
        return {}
    trees = list(quiet_reader(given, "train").trees())
    shown: Values = {"interface": [FILES.name]} if trees[0].query else {}
    if given.get("cut"):
        levels, siblings = Cut.of(given["cut"])
        return shown | {"k": siblings, "depths": list(range(1, levels + 1))}
    depths = sorted({tree.depth for tree in trees})
    usual = {1, 2} <= set(depths) and all(tree.shape != RAGGED for tree in trees)
    return shown | {"k": max(tree.k for tree in trees)} | ({} if usual else {"depths": depths})


def build_settings(given: Values, stored: Values | None = None) -> Settings:
    """Fill in the defaults, and validate. The `stored` recipe of a resumed run takes the defaults' place."""
    _refuse_unasked_code(stored or {}, given, "the run's recipe")
    given = over(stored or {}, given)
    check_limits(given)
    if given.pop("gradient_checkpointing", None):  # Its older name.
        given["activation_checkpointing"] = True
    name = given.get("model_name_or_path")
    defaults: Values = {}
    family = family_of("paper" if given.get("architecture") == "paper" else "small")
    commit = None
    if name:
        if small_only := [spec.name for spec in fields(ModelRecipe) if spec.name in given]:
            raise InputError(
                f"{small_only[0]} describes a new small model, so it cannot go with model_name_or_path."
            )
        folder, commit = locate(name, given.get("model_revision"))
        config = read_json(folder / "config.json")
        start = AgentConfig.read(config.get("tree_tasks"))
        family = family_of_agent(start)
        defaults = {} if family.tiny else _pretrained_defaults(config, start, given)
        if "depths" in given or "stages" in given:  # The thresholds belong to the recipe's own stages.
            defaults.pop("thresholds", None)
        defaults |= {key: value for key in ("k", "name_pool") if (value := getattr(start, key, None))}
        given = given | ({"model_revision": commit} if commit else {})
        if given.get("use_peft"):
            defaults["learning_rate"] = 10 * defaults.get("learning_rate", PPOConfig.learning_rate / 10)
    if family.tiny:
        defaults["use_cpu"] = True
    if not family.tiny and not given.get("use_cpu") and not given.get("fp16") and torch.cuda.is_available():
        defaults["bf16"] = torch.cuda.is_bf16_supported(including_emulation=False)
    if stored is not None:
        defaults = {key: value for key, value in defaults.items() if key in OPERATIONAL}
    facts = {"tiny": family.tiny, "on_hub": bool(commit), "reward_funcs": None}
    unused = idle_in(_GROUPS, DEFAULTS | over(defaults, given) | facts)
    ignored = [key for key in given if key in unused and given[key] != DEFAULTS[key]]
    for key in ignored:
        warn(f"{key} has no effect {unused[key]}.")
    values = {key: value for key, value in over(defaults, given).items() if key not in unused}
    if (
        values.get("load_in_4bit")
        or values.get("load_in_8bit")
        or values.get("dtype", "float32") != "float32"
    ):
        raise InputError(
            "weights are trained in float32; use --bf16 for mixed precision instead of dtype or quantization."
        )
    if values.get("use_peft") and family.tiny:
        raise InputError("use_peft needs a pretrained model; give model_name_or_path.")
    if values.get("format") == "chat" and family.tiny:
        raise InputError("format chat needs a chat model; give model_name_or_path.")
    if values.get("interface", [UPDOWN.name]) != [UPDOWN.name] and (
        family.tiny or values.get("single_tokens")
    ):
        raise InputError(
            f"a model with one token a word reads only the interface {UPDOWN.name}, and no query; "
            "give a chat model, and --format chat."
        )
    if values.get("imitation") and (
        name or values.get("environment") or family is not SMALL or int(os.environ.get("WORLD_SIZE", 1)) > 1
    ):
        raise InputError(
            "imitation trains the small model from its base, in one process and with no variant."
        )

    def build(group: Any, **fixed: Any) -> Any:
        return group(
            **{spec.name: values[spec.name] for spec in fields(group) if spec.name in values} | fixed
        )

    # The trainer must neither upload nor hold the token: publishing is a separate, last step.
    small = build(ModelRecipe)
    run = build(RunOptions)
    args = build(
        PPOConfig, push_to_hub=False, hub_token=None, **{"shape": RAGGED} if values.get("tasks") else {}
    )
    args.chosen -= {"shape", "resume_from_checkpoint", "trust_remote_code"}  # The command acts on these.
    if args.stages and values.get("depths", args.depths) != args.depths:
        raise InputError("depths and stages disagree; give only one of them.")
    recipe = (
        {key: getattr(args, key) for key in PPOOptions.__annotations__}
        | {"shape": PPOOptions.shape}
        | ({} if name else vars(small))
        | values
    )
    recipe["lr_scheduler_type"] = args.lr_scheduler_type.value
    left_out = OPERATIONAL | (unused.keys() - (stored or {}).keys()) | set(ignored)
    recipe = {key: value for key, value in recipe.items() if key not in left_out and value is not None}
    operational = {key: given[key] for key in values if key in given and key in OPERATIONAL - {"hub_token"}}
    return Settings(args, small, build(ModelConfig), run, recipe, family, set(unused), operational)


def _pretrained_defaults(config: Values, start: AgentConfig | None, given: Values) -> Values:
    """The short recipe borrows ordinary words, so it needs a plain text model with a real vocabulary."""
    if given.get("format", start and start.format) == "chat":
        if given.get("single_tokens"):
            raise InputError("format chat keeps the model's own tokens, so it cannot go with single_tokens.")
        return read_recipe("chat") | (_quickest_precision(given) if given.get("decisions_only") else {})
    has_words = config.get("vocab_size", 0) >= max(10_000, 2 * given.get("name_pool", 0))
    if not given.get("single_tokens", start.name_pool if start else has_words and not given.get("use_peft")):
        return read_recipe("own-tokens")
    return read_recipe("pretrained") | ({"keep_layers": "all"} if start else {}) | _quickest_precision(given)


def _quickest_precision(given: Values) -> dict[str, bool]:
    has_bf16 = any(torch.cpu.get_capabilities().get(f"{unit}_bf16") for unit in ("avx512", "amx"))
    return {"bf16": True} if has_bf16 and not given.get("fp16") else {}


def recipe_text(recipe: Values) -> str:
    return recipe_yaml({"format_version": FORMAT_VERSION, **recipe})
