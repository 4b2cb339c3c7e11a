"""What commands print: one-line errors, plain text and progress bars."""

import errno
import io
import os
import shlex
import shutil
import sys
import warnings
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Any

from rich.console import Console, RenderableType
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from tree_tasks.errors import InputError, InputWarning, first_line
from tree_tasks.user_code import place_of


def exit_status(command: Callable[[], int | None]) -> int:
    """Run a command and return its exit status. It prints an error or an `InputWarning` as one line.

    Bad input or an `OSError` gives 2, Ctrl-C 130, and any other error 1. TREE_TASKS_DEBUG lets errors rise.
    It also sets defaults for the Hub's progress bars and kernels in the environment.
    """
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "0" if sys.stderr.isatty() else "1")
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # Or transformers fetches code from the Hub on a GPU.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    library_warning = warnings.showwarning

    @cache  # Each line is said once.
    def tell(line: str) -> None:
        """Print a line to standard error: in the main process, or in any if it reports a crash."""
        if os.environ.get("LOCAL_RANK", "0") in ("0", "-1") or line.endswith("traceback)"):
            print(_printable(line), file=sys.stderr)

    def show_warning(message: Any, category: type[Warning], *where: Any) -> None:
        """Print our own warnings as one line, and others as Python does."""
        if category is InputWarning:
            tell(f"warning: {message}")
        else:
            library_warning(message, category, *where)

    try:
        with warnings.catch_warnings(action="always", category=InputWarning):
            warnings.showwarning = show_warning  # type: ignore[assignment]
            return command() or 0
    except KeyboardInterrupt:
        tell("Interrupted.")
        return 130
    except Exception as error:
        if os.environ.get("TREE_TASKS_DEBUG"):
            raise
        tell(f"error: {_error_line(error)}")
        return 2 if isinstance(error, InputError | OSError) else 1


def _error_line(error: Exception) -> str:
    """Describe an exception in one line for the user.

    An unexpected one gets its type, any place in the user's code, and how to see the traceback.
    """
    if isinstance(error, InputError):
        return str(error)
    if isinstance(error, OSError) and error.errno:
        where = f"{error.filename}: " if error.filename else ""
        full = error.errno in (errno.ENOSPC, errno.EDQUOT)
        return (
            where + os.strerror(error.errno) + ("; free some disk space and run this again." if full else ".")
        )
    return (
        f"{place_of(error)}{type(error).__name__}: {first_line(error)} "
        "(set TREE_TASKS_DEBUG=1 for a traceback)"
    )


def program() -> str:
    """Return how to type `tree-tasks` in a shell: its name, or its script's path if it is not on the PATH."""
    script = Path(sys.executable).with_name("tree-tasks")
    if shutil.which("tree-tasks") or not script.exists():
        return "tree-tasks"
    return shlex.quote(str(script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script))


def usable_cores() -> int:
    """Return how many CPU cores this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


LOG_SECONDS = 30


def console(*, quiet: bool = False) -> Console:
    """Return a console that prints text as it is, so that names and replies are never read as markup."""
    width = None if sys.stdout.isatty() else 160
    return Console(markup=False, highlight=False, emoji=False, quiet=quiet, width=width)


def say(text: str, *, quiet: bool = False) -> None:
    """Print text unless `quiet`, with control characters escaped, and unwrapped so that it can be copied."""
    console(quiet=quiet).print("\n".join(map(_printable, text.split("\n"))), soft_wrap=True)


def _printable(line: str) -> str:
    """Replace control characters by their escapes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in line)


class _LoggingProgress(Progress):
    """A progress bar that writes a line now and then to a log file, which shows no bar."""

    _logged_at = 0.0

    def get_renderable(self) -> RenderableType:
        """Return the bar to draw. Outside a terminal, also print a line of progress every `LOG_SECONDS`."""
        for task in self.tasks:
            seconds = task.elapsed or 0
            if seconds >= self._logged_at + LOG_SECONDS and not self.console.is_terminal:
                self._logged_at = seconds
                count = f"{task.completed:,.0f}" + (f"/{task.total:,.0f}" if task.total else "")
                say(f"{task.description}: {count} after {timedelta(seconds=round(seconds))}")
        return super().get_renderable()


def progress_bar(*, quiet: bool = False) -> Progress:
    """Return a progress display, to use in a `with` statement.

    Outside a terminal, it prints a line every `LOG_SECONDS`. If `quiet`, it shows nothing.
    """
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    return _LoggingProgress(*columns, console=console(), disable=quiet, refresh_per_second=2)
