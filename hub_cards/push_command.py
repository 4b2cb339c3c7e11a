"""`tree-tasks push`."""

from rich.filesize import decimal

import hub_cards
from tree_tasks.cli.flags import Parser
from tree_tasks.cli.terminal import say


def main(argv: list[str]) -> None:
    parser = Parser(
        "tree-tasks push",
        description="Publish an agent, a dataset, evaluation results or a playground on the Hub.",
        usage="%(prog)s DIR [flags]",
        example="runs/default --repo_id USER/NAME --dry_run",
    )
    parser.add_argument(
        "folder", metavar="DIR", help="the output_dir of train, dataset, evaluate or demo; or bundled"
    )
    parser.add_argument("--repo_id", required=True, help="USER/NAME")
    parser.add_argument("--private", action="store_true", help="create a private repository")
    parser.add_argument("--revision", help="the branch to commit to (default main)")
    parser.add_argument(
        "--dataset_id", help="a dataset on the Hub: the agent plays it, and its scores go up too"
    )
    parser.add_argument("--dry_run", action="store_true", help="only show the card, and list what would go")
    args = parser.parse_args(argv)
    pushed = hub_cards.push(**vars(args))
    say(pushed.card, quiet=not args.dry_run)
    for name, size in pushed.files.items():
        say(f"{decimal(size):>10}  {name}")
    say(f"Published at {pushed.url}" if pushed.url else "Dry run: nothing was uploaded.")
