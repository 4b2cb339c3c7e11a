"""The `tree-tasks` command, which imports a subcommand only when it is run."""

import argparse
import sys
from pkgutil import resolve_name

from tree_tasks.cli.commands import COMMANDS
from tree_tasks.cli.terminal import exit_status
from tree_tasks.storage.files import library_versions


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
