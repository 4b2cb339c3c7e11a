"""The `tree-tasks` command: a table of subcommands, each imported on demand."""

import argparse
import sys
from pkgutil import resolve_name

from tree_tasks.cli.terminal import exit_status
from tree_tasks.storage.files import library_versions

COMMANDS = {
    "train": ("training.ppo:main", "Train an agent with PPO."),
    "evaluate": ("agents.evaluation.run:main", "Measure agents, language models and endpoints."),
    "compare": ("training.compare:main", "Put evaluations and training runs side by side."),
    "analyze": ("agents.circuits.command:main", "Look for the search circuit in a model's attention heads."),
    "play": ("agents.play:main", "Play in the terminal, or watch a model."),
    "dataset": ("hub_cards.commands:dataset_command", "Build a dataset of tasks or trajectories."),
    "demo": ("hub_cards.commands:demo_command", "Write a page in which a small agent runs."),
    "export": ("hub_cards.commands:export_command", "Write an agent as a stock model, with its card."),
    "push": (
        "hub_cards.commands:push_command",
        "Publish an agent, a dataset, results or a playground on the Hub.",
    ),
    "serve": ("tree_tasks.cli.serve:main", "Serve the game as an OpenEnv environment."),
    "study": ("training.studies.command:main", "Run the studies that test the paper's claims."),
}


def main(argv: list[str] | None = None) -> int:
    """Run the subcommand that `argv` names, and return its exit status."""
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
    function, _ = COMMANDS[parser.parse_args(argv[:1]).command]
    return exit_status(lambda: resolve_name(function)(argv[1:]))
