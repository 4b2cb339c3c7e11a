"""`tree-tasks dataset`."""

import os
import shlex

import hub_cards
from agents.options import MODEL_HELP, add_agent_flags
from tree_tasks.cli.flags import Parser, add_own_task_flags, add_tree_flags
from tree_tasks.cli.terminal import program, say
from tree_tasks.errors import require_at_most
from tree_tasks.sources.benchmark import MAX_TASKS, SPLIT_SIZES


def main(argv: list[str]) -> None:
    parser = Parser(
        "tree-tasks dataset",
        description="Build tasks or trajectories. The default is the fixed benchmark.",
        example="--model dfs --output_dir runs/data",
    )
    parser.add_argument(
        "--output_dir", required=True, help="a new folder, or a dataset to add a configuration to"
    )
    parser.add_argument("--depths", type=int, nargs="+", help="default: 1 2 3 4, or 1 2 with --model")
    add_own_task_flags(add_tree_flags(parser))
    for split, size in SPLIT_SIZES.items():
        parser.add_argument(
            f"--{split}",
            type=int,
            default=size,
            metavar="N",
            help=f"tasks for each depth and shape (default {size})",
        )
    parser.add_argument("--model", help=f"record trajectories of {MODEL_HELP}")
    parser.add_argument(
        "--only_solved", action="store_true", help="keep only trajectories that reach the goal"
    )
    parser.add_argument("--config_name", help="default: tasks, or trajectories-MODEL")
    parser.add_argument("--overwrite", action="store_true", help="replace a configuration of that name")
    add_agent_flags(parser)
    args = parser.parse_args(argv)

    require_at_most(
        MAX_TASKS, **{split: getattr(args, split) for split in SPLIT_SIZES}
    )  # Before slow imports.
    args.output_dir = os.path.expanduser(args.output_dir)
    manifest = hub_cards.build_dataset(**vars(args))
    for split, summary in manifest["splits"].items():
        lost = summary.get("outcomes", {}).get("endpoint_error")
        say(
            f"{split}: {summary['rows']:,} rows, fingerprint {summary['fingerprint']}"
            + (f"; {lost} lost to endpoint errors" if lost else "")
        )
    if manifest["benchmark"]:
        say(f"This is benchmark {manifest['benchmark']}.")
    say(
        f"Open it with datasets.load_dataset({args.output_dir!r}, {manifest['config_name']!r}), or publish "
        "it:\n"
        f"  {program()} push {shlex.quote(args.output_dir)} --repo_id USER/NAME --dry_run"
    )
