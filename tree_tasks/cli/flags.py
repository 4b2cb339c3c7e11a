"""The parser that all commands use, and the flags that describe trees."""

import argparse
import re
from collections import Counter
from typing import Any, NoReturn

from tree_tasks.errors import InputError, warn
from tree_tasks.game.tasks import NAME_POOL, SHAPES

NUMBER_FORMS = (
    "write numbers like 2000 or 0.333, and several like `--depths 1 2`, or `depths: [1, 2]` in a recipe."
)


class _Help(argparse.HelpFormatter):
    """The same width in any terminal, so that a flag takes one line."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=36, width=120)

    def _get_default_metavar_for_optional(self, action: argparse.Action) -> str:
        return "N" if action.type in (int, float) else "TEXT"


class Parser(argparse.ArgumentParser):
    def __init__(self, prog: str = "", *, example: str = "", **options: Any) -> None:
        options |= {"formatter_class": _Help, "usage": options.get("usage", "%(prog)s [flags]")}
        super().__init__(prog, epilog=example and f"Example: {prog} {example}", **options)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        flags = Counter(word.partition("=")[0] for word in args if word.startswith("--"))
        for flag in (flag for flag, count in flags.items() if count > 1):
            warn(f"{flag} is given more than once; only the last one counts.")
        return super().parse_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        if re.search("invalid (int|float) value", message):
            raise InputError(f"{message}; {NUMBER_FORMS}")
        raise InputError(f"{message}; see {self.prog} --help.")


def add_tree_flags(
    command: Parser, *, several_shapes: bool = True, seed: bool = True
) -> argparse._ArgumentGroup:
    """Returns their group, for a command's own flags about trees."""
    parser = command.add_argument_group("trees")
    parser.add_argument("--k", type=int, help="children of every inner node (default 3)")
    parser.add_argument(
        "--shape",
        choices=SHAPES,
        nargs="+" if several_shapes else None,
        help="perfect trees, irregular full ones, or ragged ones with up to k children",
    )
    parser.add_argument(
        "--goal_prior", type=float, nargs="+", help="the chance of each child holding the goal"
    )
    parser.add_argument("--name_pool", type=int, default=NAME_POOL, help="how many node names there are")
    if seed:
        parser.add_argument("--seed", type=int, default=0, help="fixes tasks and samples (default 0)")
    return parser


def add_own_task_flags(group: argparse._ArgumentGroup) -> None:
    group.add_argument(
        "--tasks", help="your own trees: a file, Python source, or a dataset's folder or Hub id"
    )
    group.add_argument("--queries", help="a table with the columns query and goal, about the tree in --tasks")
    group.add_argument(
        "--cut",
        type=int,
        nargs=2,
        metavar=("LEVELS", "SIBLINGS"),
        help="cut each of --tasks down around its goal",
    )
