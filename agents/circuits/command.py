"""`tree-tasks analyze`."""

from pathlib import Path

from agents.circuits.limits import check_sizes
from agents.options import LOADING, add_agent_flags
from tree_tasks.cli.flags import Parser
from tree_tasks.game.variants import ENVIRONMENT_HELP


def main(argv: list[str]) -> None:
    parser = Parser(
        "tree-tasks analyze",
        description="Does this model search with a history head and a failure head?",
        example="--model bundled --output_dir runs/circuit",
    )
    parser.add_argument(
        "--model", required=True, help="a run or model folder, a Hub id, bundled or constructed"
    )
    parser.add_argument("--output_dir", required=True, help="where the results go")
    parser.add_argument("--depth", type=int, help="default: 3 for small agents, otherwise 2")
    parser.add_argument("--k", type=int, help="default: the agent's, or 3")
    parser.add_argument(
        "--probes", type=int, help="pairs for each role (default: 64 for small agents, otherwise 32)"
    )
    parser.add_argument(
        "--episodes", type=int, help="games in each condition (default: 200 for small agents, otherwise 48)"
    )
    parser.add_argument(
        "--top_heads", type=int, default=6, help="heads of each role that are also tested alone (default 6)"
    )
    parser.add_argument("--seed", type=int, default=0, help="fixes the games and probes (default 0)")
    parser.add_argument("--environment", help=ENVIRONMENT_HELP)
    parser.add_argument(
        "--tasks", help="for a chat agent: a hierarchy with queries (default: the benchmark's)"
    )
    parser.add_argument("--queries", help="a table of queries and goals in that hierarchy")
    parser.add_argument("--overwrite", action="store_true", help="replace the analysis in --output_dir")
    add_agent_flags(parser, only=(*LOADING, "interface"))
    args = parser.parse_args(argv)
    check_sizes(args.depth, args.probes, args.episodes, args.top_heads)
    from agents.circuits.analysis import analyze  # Only now, since torch takes seconds to import.
    from agents.circuits.report import print_summary

    print_summary(analyze(**vars(args)), Path(args.output_dir).expanduser())
