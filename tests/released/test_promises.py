"""Each YAML file in promises/ lists what one release added. Files are added there, and never edited."""

import inspect
import json
import re
from dataclasses import fields
from pathlib import Path
from pkgutil import resolve_name

import pytest
import yaml

import tree_tasks
from agents import load_agent
from agents.circuits import Lab
from training import ModelRecipe, PPOConfig, PPOTrainer, base_model
from training.runs.settings import read_recipe
from tree_tasks import Episode, Move, Outcome, TaskFamily

PROMISES = Path(__file__).with_name("promises")


@pytest.fixture(params=sorted(PROMISES.glob("*.yaml")), ids=lambda path: path.stem)
def promised(request):
    return yaml.safe_load(request.param.read_text())


def takes(function, released):
    """Whether a call that was right for the released arguments still binds."""
    before, _, after = (part.split() for part in released.partition("*"))
    if function is PPOConfig:  # TRL decides the order.
        return set(after) <= {spec.name for spec in fields(function)}
    found = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    positional = [each.name for each in found if each.kind is each.POSITIONAL_OR_KEYWORD]
    named = [each for each in found if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)]
    return positional[: len(before)] == before and set(after) <= {each.name for each in named}


def test_functions_and_classes_take_their_arguments(promised):
    for package, names in promised["python"].items():
        assert set(names) <= set(resolve_name(package).__all__)
        for name, released in names.items():
            assert takes(resolve_name(f"{package}.{name}"), released), name


def test_methods_take_their_arguments(promised):
    for owner, methods in promised["methods"].items():
        for name, released in methods.items():
            assert takes(getattr(resolve_name(owner), name), released), f"{owner}.{name}"


def test_objects_have_their_attributes(promised, tmp_path):
    task, config = TaskFamily(1).task(0, 0), PPOConfig(str(tmp_path), use_cpu=True)
    model, tokenizer = base_model(ModelRecipe(base_steps=0, max_positions=128))
    objects = [Episode(task), task, TaskFamily(1), tree_tasks.TreeSearchEnv(), Lab("constructed"), config]
    by_class = {type(each): each for each in [*objects, PPOTrainer(model, config, tokenizer)]}
    for owner, names in promised["attributes"].items():
        thing = by_class.get(resolve_name(owner), resolve_name(owner))
        assert [name for name in names.split() if not hasattr(thing, name)] == [], owner


def test_flags_and_recipes_exist(promised, cli, capsys):
    for command, flags in promised["commands"].items():
        with pytest.raises(SystemExit):
            cli(command, "--help")
        assert set(flags.split()) <= set(re.findall(r"--(\w+)", capsys.readouterr().out)), command
    assert all(map(read_recipe, promised["recipes"].split()))


def test_a_game_is_shown_as_it_always_was():
    game = Episode(TaskFamily(2).task(0, 0), lenient=True)
    for move in (0, 2, 1, 1, 0, Move(None, Outcome.UNREADABLE_REPLY, "Hm.")):
        game.step(move)
    models = {"chat-run": {}, "chat-start": {"examples": 2}, "single-token-start": {"examples": 1}}
    shown = {
        "rules": [tree_tasks.rules_text(3), tree_tasks.rules_text(5, lenient=True)],
        "tools": tree_tasks.tool_schemas(3),
        "chat": tree_tasks.chat_messages(game),
        "plain": tree_tasks.chat_messages(game, plain=True),
        "compact": tree_tasks.compact_transcript(game),
        "first_prompts": {
            name: load_agent(PROMISES.parent / "samples" / name, **options).first_prompt(Episode(game.task))
            for name, options in models.items()
        },
    }
    assert shown == json.loads((PROMISES / "updown.json").read_text())
