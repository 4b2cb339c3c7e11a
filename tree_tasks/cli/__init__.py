"""The `tree-tasks` command: a table of subcommands, each imported on demand."""

import argparse
import importlib
import sys

from tree_tasks.cli.terminal import exit_status
from tree_tasks.storage.files import library_versions

COMMANDS = {
    "train": ("training.runs.command", "Train an agent with PPO."),
    "evaluate": ("agents.evaluation.command", "Measure agents, language models and endpoints."),
    "compare": ("training.comparison.command", "Put evaluations and training runs side by side."),
    "analyze": ("agents.circuits.command", "Look for the search circuit in a model's attention heads."),
    "play": ("agents.play", "Play in the terminal, or watch a model."),
    "dataset": ("hub_cards.dataset_command", "Build a dataset of tasks or trajectories."),
    "demo": ("hub_cards.demo.command", "Write a page in which a small agent runs."),
    "export": ("hub_cards.export", "Write an agent as a stock model, with its card."),
    "push": ("hub_cards.push_command", "Publish an agent, a dataset, results or a playground on the Hub."),
    "serve": ("tree_tasks.cli.serve", "Serve the game as an OpenEnv environment."),
    "study": ("training.studies.command", "Run the studies that test the paper's claims."),
}


def main(argv: list[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="tree-tasks",
        description="Train, test and take apart language-model agents that search.",
        epilog="Example: tree-tasks play --model bundled",
    )
    parser.add_argument(
        "--version", action="version", version=library_versions().get("tree-tasks", "not installed")
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in COMMANDS.items():
        commands.add_parser(name, help=summary)
    module, _ = COMMANDS[parser.parse_args(argv[:1]).command]
    return exit_status(lambda: importlib.import_module(module).main(argv[1:]))
