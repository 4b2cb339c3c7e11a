"""From flags and recipes to the checked settings of a run.

A flag wins over a recipe, a recipe over the defaults of the kind of model, and those over `options.py`.
"""

import json
from argparse import Namespace
from collections.abc import Container
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import torch
import yaml
from trl import ModelConfig, TrlParser

from agents.families.config import PAPER, SMALL, AgentConfig, Family, family_of_agent
from agents.families.loading import locate
from training.config import DEFAULTS, GROUPS, PPOConfig, process_count, unused_settings
from training.options import ModelRecipe, PPOOptions, RunOptions, Values, check_limits, defaults_of
from training.runs.recipes import load_recipe, override, recipe_flags
from tree_tasks.cli.flags import Parser, as_list
from tree_tasks.errors import InputError, did_you_mean, errors_at, warn
from tree_tasks.game.episode import Environment, load_environment
from tree_tasks.game.tasks import RAGGED
from tree_tasks.interfaces import FILES, UPDOWN
from tree_tasks.sources.benchmark import FIND
from tree_tasks.sources.picking import Cut
from tree_tasks.sources.task_files import TaskReader
from tree_tasks.storage.files import read_json

# A resumed run keeps these settings, which do not shape the agent.
KEPT_ON_RESUME = (
    "report_to run_name project disable_tqdm logging_steps save_steps save_strategy save_total_limit use_cpu "
    "threads analyze eval_depths eval_episodes log_level ddp_find_unused_parameters ddp_broadcast_buffers"
).split()
# No stored file may make a run upload or trust code, so these must be given again.
GIVEN_AGAIN = "push_to_hub hub_model_id hub_private_repo hub_revision trust_remote_code".split()
# All the settings that do not shape the agent. The recipe that a run writes leaves them out.
OPERATIONAL = {
    *KEPT_ON_RESUME,
    *GIVEN_AGAIN,
    *"config output_dir overwrite resume_from_checkpoint hub_token".split(),
}


@dataclass
class RunSettings:
    """All the settings of a run, checked and with their defaults filled in."""

    args: PPOConfig
    small: ModelRecipe
    model: ModelConfig
    run: RunOptions
    family: Family
    """The kind of the model that the run starts from."""
    recipe: Values
    """All that shapes the agent, defaults included, as a recipe that repeats the run."""
    operational: Values
    """What the user chose among the settings that do not shape the agent."""
    unused: set[str]
    """The settings that have no effect in this run."""
    environment: Environment
    """The class of the episodes: `Episode`, or the user's variant."""


def given_values(argv: list[str]) -> Values:
    """Return the settings that the user chose, by flag or in the recipe that `--config` names.

    Flags win over the recipe. A recipe that names a file to run is refused, unless a flag gives that setting.
    """
    flags = _parse(argv)
    if not flags.get("config"):
        return flags
    return _over_recipe(read_recipe(flags["config"]), flags, flags["config"])


def read_recipe(name: str | Path, only: Container[str] | None = None) -> Values:
    """Return the parsed settings in a recipe, which is a file or the name of a shipped one, or `only` some.

    It refuses an unknown key, and an empty value where the setting needs one.
    """
    path, recipe = load_recipe(name)
    if only is not None:
        recipe = {key: value for key, value in recipe.items() if key in only}
    with errors_at(path):
        for key, value in recipe.items():
            if key not in DEFAULTS:
                raise InputError(f"unknown key {key!r}; {did_you_mean(key, DEFAULTS) or 'see --help.'}")
            if value is None and DEFAULTS[key] not in (None, []):
                raise InputError(f"{key} has no value; give one, or remove the line.")
            if isinstance(DEFAULTS[key], bool) and isinstance(value, str):  # Flags do not take on and off.
                recipe[key] = str(yaml.SafeLoader.bool_values.get(value.lower(), value))
        return _parse(recipe_flags(recipe))


class _TrainParser(TrlParser, Parser):
    """TRL's parser of dataclasses, with our errors."""


@cache
def _parser() -> Any:
    """Return the parser of all of the command's flags."""
    parser: Any = _TrainParser(GROUPS, prog="tree-tasks train", allow_abbrev=False)  # type: ignore[arg-type, misc]
    parser.add_argument("--config", help="A YAML recipe, or the name of one in training/recipes.")
    parser.add_argument("--help_all", action="help", help="Show this list.")
    return parser


def _parse(flags: list[str]) -> Values:
    """Parse command-line flags, and return only the settings that they give, by name and without defaults.

    A setting that takes a mapping, such as `chat_template_kwargs`, is decoded from JSON if it begins with a
    brace. Invalid JSON raises `InputError`, and unknown flags are refused too.
    """
    unset = object()  # argparse fills in no default where the namespace has a value.
    parsed = _parser().parse_args(flags, Namespace(**dict.fromkeys(["config", *DEFAULTS], unset)))
    values = {name: value for name, value in vars(parsed).items() if value is not unset}
    for name in PPOConfig._VALID_DICT_FIELDS:
        if isinstance(text := values.get(name), str) and text.lstrip().startswith("{"):
            try:
                values[name] = json.loads(text)
            except ValueError as error:
                raise InputError(f"{name} is not valid JSON: {error}") from None
    return values


def code_settings(values: Values) -> dict[str, list[str]]:
    """Return those of `environment` and `interface` that name a file to run, each with its list of values."""
    named = {key: as_list(values.get(key)) for key in ("environment", "interface")}
    return {key: names for key, names in named.items() if ":" in "".join(names)}


def _over_recipe(recipe: Values, chosen: Values, source: str) -> Values:
    """Return the chosen values over a recipe's. Refuse a recipe that would run a file unasked."""
    for key, names in code_settings(recipe).items():
        if key not in chosen:
            raise InputError(
                f"{source} names the {key} {' '.join(names)}. That runs code, so give it yourself, as "
                f"--{key} FILE.py:CLASS."
            )
    return override(recipe, chosen)


def task_reader(values: Values, split: str = "train") -> TaskReader:
    """Return a reader of one split of the user's own tasks."""
    config, revision = values.get("dataset_config"), values.get("dataset_revision")
    return TaskReader(values["tasks"], split, config, revision, values.get("queries"))


def with_task_defaults(chosen: Values) -> Values:
    """Add to the chosen values the `k`, `depths` and `interface` that suit the user's own tasks, if any.

    It reads the tasks to find them. What the user chose wins. A stage with queries is played in `files` too.
    """
    if FIND in str(chosen.get("stages")):
        chosen = override({"interface": [FILES.name]}, chosen)
    if not chosen.get("tasks"):
        return chosen
    trees = list(task_reader(chosen).trees())
    defaults: Values = {"interface": [FILES.name]} if trees[0].query else {}
    if chosen.get("cut"):
        levels, defaults["k"] = Cut.of(chosen["cut"])
        defaults["depths"] = list(range(1, levels + 1))
    else:
        defaults["k"] = max(tree.k for tree in trees)
        depths = {tree.depth for tree in trees}
        if not depths >= {1, 2} or any(tree.shape == RAGGED for tree in trees):  # The usual stages won't do.
            defaults["depths"] = sorted(depths)
    return override(defaults, chosen)


def build_settings(chosen: Values, stored: Values | None = None) -> RunSettings:
    """Fill in the defaults around the chosen values, check them all, and return the run's settings.

    A setting that has no effect is dropped, with a warning if it was chosen. A resumed run gives its `stored`
    recipe, which takes the place of the defaults that shape the agent.
    """
    chosen = _over_recipe(stored or {}, chosen, "the run's recipe")
    check_limits(chosen)
    family, commit, defaults = _look_up_model(chosen)
    if commit:
        chosen["model_revision"] = commit
    if stored is not None:
        defaults = {key: value for key, value in defaults.items() if key in OPERATIONAL}
    values = override(defaults, chosen)

    unused = unused_settings(
        values | {"from_scratch": family.from_scratch, "on_hub": commit, "in_command": True}
    )
    ignored = [key for key in chosen if key in unused and chosen[key] != DEFAULTS[key]]
    for key in ignored:
        warn(f"{key} has no effect {unused[key]}.")
    values = {key: value for key, value in values.items() if key not in unused}
    _check_combinations(Namespace(**DEFAULTS | values), family)

    def build(group: type, **fixed: object) -> Any:
        """Return one of the dataclasses of settings, made from its share of the values."""
        return group(**{name: values[name] for name in defaults_of(group) if name in values} | fixed)

    small, run = build(ModelRecipe), build(RunOptions)
    # The trainer must neither upload nor hold the token: publishing is a separate, last step.
    args = build(PPOConfig, push_to_hub=False, hub_token=None)
    args.chosen.clear()  # The warnings are given, so the trainer need not repeat them.
    if args.stages and values.get("depths", args.depths) != args.depths:
        raise InputError("depths and stages disagree; give only one of them.")

    recipe = {key: getattr(args, key) for key in defaults_of(PPOOptions)}
    if not values.get("model_name_or_path"):
        recipe |= vars(small)
    recipe |= values | {"lr_scheduler_type": args.lr_scheduler_type.value}
    left_out = {*OPERATIONAL, *ignored, *(unused.keys() - (stored or {}))}
    recipe = {key: value for key, value in recipe.items() if key not in left_out and value is not None}
    operational = {key: value for key, value in values.items() if key in chosen and key in OPERATIONAL}
    environment = load_environment(run.environment)
    return RunSettings(
        args, small, build(ModelConfig), run, family, recipe, operational, set(unused), environment
    )


def _look_up_model(chosen: Values) -> tuple[Family, str | None, Values]:
    """Return the starting model's family, its commit if it is on the Hub, and the defaults that suit it.

    Without `model_name_or_path`, it is the small or the paper's model, on the CPU. With it, its config.json
    is read, an agent's `k` and `name_pool` become defaults, and any `ModelRecipe` setting is refused.
    """
    if not chosen.get("model_name_or_path"):
        family = PAPER if chosen.get("architecture") == "paper" else SMALL
        return family, None, {"use_cpu": True}
    for name in defaults_of(ModelRecipe):
        if name in chosen:
            raise InputError(f"{name} describes a new small model, so it cannot go with model_name_or_path.")
    folder, commit = locate(chosen["model_name_or_path"], chosen.get("model_revision"))
    config = read_json(folder / "config.json")
    agent = AgentConfig.read(config.get("tree_tasks"))
    family = family_of_agent(agent)
    defaults = {"use_cpu": True} if family.from_scratch else _pretrained_defaults(config, agent, chosen)
    defaults |= {key: value for key in ("k", "name_pool") if (value := getattr(agent, key, None))}
    return family, commit, defaults


def _pretrained_defaults(config: Values, agent: AgentConfig | None, chosen: Values) -> Values:
    """Return a pretrained model's defaults, from the recipe `chat`, `pretrained` or `own-tokens` as suits it.

    An adapter gets ten times the learning rate, and bf16 is on where it pays. Chosen stages drop the
    thresholds, and an agent keeps all its layers. It refuses `single_tokens` in the chat format.
    """
    # A vocabulary of single tokens borrows ordinary words, so it needs a real vocabulary to start from.
    has_words = config.get("vocab_size", 0) >= max(10_000, 2 * chosen.get("name_pool", 0))
    single_tokens = agent.name_pool if agent else has_words and not chosen.get("use_peft")
    if chosen.get("format", getattr(agent, "format", None)) == "chat":
        if chosen.get("single_tokens"):
            raise InputError("format chat keeps the model's own tokens, so it cannot go with single_tokens.")
        defaults, bf16_pays_on_cpu = read_recipe("chat"), chosen.get("decisions_only")
    elif chosen.get("single_tokens", single_tokens):
        defaults, bf16_pays_on_cpu = read_recipe("pretrained"), True
        if agent:
            defaults["keep_layers"] = "all"
    else:
        defaults, bf16_pays_on_cpu = read_recipe("own-tokens"), False

    if "depths" in chosen or "stages" in chosen:  # The thresholds belong to the recipe's own stages.
        defaults.pop("thresholds", None)
    if chosen.get("use_peft"):
        defaults["learning_rate"] *= 10
    if not chosen.get("fp16"):
        cpu = torch.cpu.get_capabilities()
        if torch.cuda.is_available() and not chosen.get("use_cpu"):
            defaults["bf16"] = torch.cuda.is_bf16_supported(including_emulation=False)
        elif bf16_pays_on_cpu and (cpu.get("avx512_bf16") or cpu.get("amx_bf16")):
            defaults["bf16"] = True
    return defaults


def _check_combinations(run: Namespace, family: Family) -> None:
    """Refuse settings that cannot go with each other, or with a model of this family."""
    if run.load_in_4bit or run.load_in_8bit or run.dtype != "float32":
        raise InputError(
            "weights are trained in float32; use --bf16 for mixed precision instead of dtype or quantization."
        )
    if run.use_peft and family.from_scratch:
        raise InputError("use_peft needs a pretrained model; give model_name_or_path.")
    if run.interface not in (None, [UPDOWN.name]) and (family.from_scratch or run.single_tokens):
        raise InputError(
            f"a model with one token a word reads only the interface {UPDOWN.name}, and no query; "
            "give a chat model, and --format chat."
        )
    if run.imitation and (
        run.model_name_or_path or run.environment or family is PAPER or process_count() > 1
    ):
        raise InputError(
            "imitation trains the small model from its base, in one process and with no variant."
        )
