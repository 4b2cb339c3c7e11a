"""Tests of the paper's claims. Each study is one file here, with its runs, measures, claims and text."""

from importlib import import_module
from typing import Any

NAMES = (
    "depth",
    "paper",
    "circuits",
    "model",
    "curriculum",
    "randomized",
    "ranked",
    "pretrained",
    "chat",
    "chat_circuit",
    "find",
)


def load_studies() -> dict[str, Any]:
    return {name: import_module(f"training.studies.{name}").STUDY for name in NAMES}
