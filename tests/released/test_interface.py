"""Programs keep working. interface.yaml only ever grows."""

import importlib
import inspect
import re
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

from training import PPOConfig

RELEASED = yaml.safe_load(Path(__file__).with_name("interface.yaml").read_text())


def arguments(thing):
    """Those that can be given by position, in order, and all that can be given by name."""
    if thing is PPOConfig:  # TRL decides the order.
        return [], [spec.name for spec in fields(thing)]
    if not callable(thing) or (isinstance(thing, type) and issubclass(thing, Exception | str)):
        return [], []
    found = inspect.signature(thing).parameters.values()
    positional = [each.name for each in found if each.kind is each.POSITIONAL_OR_KEYWORD]
    return positional, positional + [each.name for each in found if each.kind is each.KEYWORD_ONLY]


@pytest.mark.parametrize("package", RELEASED["python"])
def test_released_names_take_their_arguments(package):
    module = importlib.import_module(package)
    for name, released in RELEASED["python"][package].items():
        assert name in module.__all__
        positional, named = arguments(getattr(module, name))
        before, _, after = (part.split() for part in released.partition("*"))
        assert positional[: len(before)] == before, name
        assert set(after) <= set(named), name


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_released_flags_exist(cli, capsys, command):
    with pytest.raises(SystemExit):
        cli(command, "--help")
    assert set(RELEASED["commands"][command].split()) <= set(re.findall(r"--(\w+)", capsys.readouterr().out))
