"""`tree-tasks demo`."""

import shlex

from tree_tasks.cli.flags import Parser
from tree_tasks.cli.terminal import program, say


def main(argv: list[str]) -> None:
    parser = Parser(
        "tree-tasks demo",
        description="Write a page in which a small agent runs, and an animation of one game.",
        example="--model bundled --output_dir runs/demo",
    )
    parser.add_argument(
        "--model", default="bundled", help="a run folder, a Hub id, constructed or bundled (default)"
    )
    parser.add_argument("--output_dir", required=True, help="where index.html goes")
    parser.add_argument("--revision", help="of a Hub model")
    parser.add_argument("--overwrite", action="store_true", help="replace the playground in --output_dir")
    args = parser.parse_args(argv)
    from hub_cards.demo.page import build_demo  # Only now, since torch takes seconds to import.

    page = build_demo(**vars(args))
    say(f"Open {page} in a browser. To publish it as a Space:")
    say(f"  {program()} push {shlex.quote(str(page.parent))} --repo_id USER/NAME")
