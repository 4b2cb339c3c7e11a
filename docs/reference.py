"""`python docs/reference.py` writes reference.md from the commands' help and the public names' docstrings."""

import contextlib
import importlib
import inspect
import io
from collections.abc import Iterator
from pathlib import Path

from tree_tasks.cli import COMMANDS, main

PACKAGES = ("tree_tasks", "agents", "agents.circuits", "training", "hub_cards")
OF_CONSTANTS = {
    "UP": "The action that goes to the parent, which is 0. Action i goes to the i-th child.",
    "FORGET": "The action that erases the latest remembered turn, under the memory `own:N`. It is -1.",
}


def lines() -> Iterator[str]:
    yield "# Reference\n"
    yield "This page is generated from the code. In Python, keywords have the names of the flags."
    for command in COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([command, "--help"])
        yield f"\n## tree-tasks {command}\n\n```text\n{text.getvalue().strip()}\n```"
    for name in PACKAGES:
        package = importlib.import_module(name)
        yield f"\n## `{name}`\n\n| Name | What it is |\n| --- | --- |"
        for public in package.__all__:
            doc = OF_CONSTANTS.get(public) or inspect.cleandoc(getattr(package, public).__doc__)
            summary = " ".join(doc.partition("\n\n")[0].split())
            yield f"| `{public}` | {summary} |"


if __name__ == "__main__":
    Path(__file__).with_suffix(".md").write_text("\n".join(lines()) + "\n", encoding="utf-8")
