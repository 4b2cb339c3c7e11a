"""What all commands share: one-line errors, the console, progress bars and task flags."""

import argparse
import os
import shlex
import shutil
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tree_tasks.errors import InputError
from tree_tasks.tasks import SHAPES


def exit_status(command: Callable[[], int | None]) -> int:
    """Run a command. Bad input becomes one line on standard error and status 2."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    try:
        return command() or 0
    except InputError as error:
        if os.environ.get("LOCAL_RANK", "0") in ("0", "-1"):
            print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        return 130


def program() -> str:
    """How to type `tree-tasks`. After `make train`, its environment is not on the PATH."""
    script = Path(sys.executable).with_name("tree-tasks")
    if shutil.which("tree-tasks") or not script.exists():
        return "tree-tasks"
    return shlex.quote(str(script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see {self.prog} --help.")


def add_tree_flags(parser: argparse.ArgumentParser, *, several_shapes: bool = True) -> None:
    parser.add_argument("--k", type=int, help="children of every inner node (default 3)")
    parser.add_argument(
        "--shape",
        choices=SHAPES,
        nargs="+" if several_shapes else None,
        help="perfect trees, or irregular full ones",
    )
    parser.add_argument(
        "--goal_prior", type=float, nargs="+", help="the chance of each child holding the goal"
    )
    parser.add_argument("--seed", type=int, default=0, help="fixes tasks and samples (default 0)")


def console(*, quiet: bool = False) -> Console:
    """Prints text as it is: names and replies are never read as markup."""
    width = None if sys.stdout.isatty() else 160
    return Console(markup=False, highlight=False, emoji=False, quiet=quiet, width=width)


def say(text: str, *, quiet: bool = False) -> None:
    """Print unwrapped, so that commands can be copied, and without a terminal's control codes."""
    safe = "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)
    console(quiet=quiet).print(safe, soft_wrap=True)


def progress_bar(*, quiet: bool = False) -> Progress:
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    return Progress(*columns, console=console(), disable=quiet, refresh_per_second=2)
