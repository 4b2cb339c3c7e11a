"""The commands `dataset`, `demo`, `export` and `push`, and their settings.

Each reads its flags before it imports any large library, so that help and bad input are answered quickly.
"""

import os
import shlex
from collections.abc import Sequence
from dataclasses import MISSING, dataclass, field

from rich.filesize import decimal

import hub_cards
from agents import Agent, AgentOptions
from agents.options import MODEL_HELP
from tree_tasks.cli.flags import Parser, flag
from tree_tasks.cli.terminal import program, say
from tree_tasks.sources.benchmark import MAX_TASKS, SPLIT_SIZES
from tree_tasks.sources.options import TreeOptions
from tree_tasks.sources.task_files import FilePath

_SIZE_HELP = "tasks for each depth and shape"


@dataclass(frozen=True, kw_only=True)
class DatasetOptions(TreeOptions):
    """The flags of `dataset`, which are the keywords of `build_dataset`."""

    output_dir: FilePath = flag(MISSING, "a new folder, or a dataset to add a configuration to")
    depths: Sequence[int] | None = flag(None, "default: 1 2 3 4, or 1 2 with --model")
    train: int = flag(SPLIT_SIZES["train"], _SIZE_HELP, 0, MAX_TASKS)
    validation: int = flag(SPLIT_SIZES["validation"], _SIZE_HELP, 0, MAX_TASKS)
    test: int = flag(SPLIT_SIZES["test"], _SIZE_HELP, 0, MAX_TASKS)
    model: FilePath | Agent | None = flag(None, f"record trajectories of {MODEL_HELP}")
    only_solved: bool = flag(False, "keep only trajectories that reach the goal")
    config_name: str | None = flag(None, "default: tasks, or trajectories-MODEL")
    overwrite: bool = flag(False, "replace a configuration of that name")
    quiet: bool = False


def dataset_command(argv: list[str]) -> None:
    """Run `tree-tasks dataset`: build a dataset, and print its splits and how to open or publish it."""
    parser = Parser("tree-tasks dataset", example="--model dfs --output_dir runs/data")
    settings = parser.add_flags(DatasetOptions).add_flags(AgentOptions, "model").keywords(argv)
    manifest = hub_cards.build_dataset(**settings)
    for split, summary in manifest["splits"].items():
        line = f"{split}: {summary['rows']:,} rows, fingerprint {summary['fingerprint']}"
        lost = summary.get("outcomes", {}).get("endpoint_error")
        say(f"{line}; {lost} lost to endpoint errors" if lost else line)
    if manifest["benchmark"]:
        say(f"This is benchmark {manifest['benchmark']}.")
    folder = os.path.expanduser(settings["output_dir"])
    say(f"Open it with datasets.load_dataset({folder!r}, {manifest['config_name']!r}), or publish it:")
    say(f"  {program()} push {shlex.quote(folder)} --repo_id USER/NAME --dry_run")


@dataclass
class DemoOptions:
    """The flags of `demo`."""

    output_dir: str = flag(MISSING, "where index.html goes")
    model: str = flag("bundled", "a run folder, a Hub id, constructed or bundled")
    revision: str | None = flag(None, "of a Hub model")
    overwrite: bool = flag(False, "replace the playground in --output_dir")


def demo_command(argv: list[str]) -> None:
    """Run `tree-tasks demo`: write the playground, and print how to open or publish it."""
    parser = Parser("tree-tasks demo", example="--model bundled --output_dir runs/demo")
    options = DemoOptions(**parser.add_flags(DemoOptions).keywords(argv))
    from hub_cards.demo.page import build_demo

    page = build_demo(options)
    say(f"Open {page} in a browser. To publish it as a Space:")
    say(f"  {program()} push {shlex.quote(str(page.parent))} --repo_id USER/NAME")


def export_command(argv: list[str]) -> None:
    """Run `tree-tasks export`: write an agent and its card to a folder, and print where they are."""
    parser = Parser(
        "tree-tasks export", usage="%(prog)s MODEL FOLDER [flags]", example="bundled-chat runs/chat-agent"
    )
    parser.add_argument("model", metavar="MODEL", help="a run, a saved model or adapter, or a bundled agent")
    parser.add_argument("folder", metavar="FOLDER", help="where it goes")
    parser.add_argument("--overwrite", action="store_true", help="replace the export of another agent")
    settings = parser.keywords(argv)
    from hub_cards.export import export

    say(f"Wrote {export(**settings)}. Its README.md shows how to use it.")


@dataclass
class PushOptions:
    """The flags of `push`, which are the keywords of the function of that name."""

    repo_id: str = flag(MISSING, "USER/NAME")
    private: bool = flag(False, "create a private repository")
    revision: str | None = flag(None, "the branch to commit to (default main)")
    dataset_id: str | None = flag(None, "a dataset on the Hub: the agent plays it, and its scores go up too")
    dry_run: bool = flag(False, "only show the card, and list what would go")
    token: str | None = field(default=None, repr=False)


def push_command(argv: list[str]) -> None:
    """Run `tree-tasks push`: publish a folder on the Hub, and print its files and the commit's URL.

    A dry run uploads nothing, and prints the card too.
    """
    parser = Parser(
        "tree-tasks push", usage="%(prog)s DIR [flags]", example="runs/default --repo_id USER/NAME --dry_run"
    )
    parser.add_argument(
        "folder", metavar="DIR", help="a saved model or adapter, a bundled agent, or a command's output_dir"
    )
    settings = parser.add_flags(PushOptions).keywords(argv)
    pushed = hub_cards.push(**settings)
    say(pushed.card, quiet=not settings["dry_run"])
    for name, size in pushed.files.items():
        say(f"{decimal(size):>10}  {name}")
    say(f"Published at {pushed.url}" if pushed.url else "Dry run: nothing was uploaded.")
