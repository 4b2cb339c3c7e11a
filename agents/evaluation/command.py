"""`tree-tasks evaluate`."""

from collections import Counter
from pathlib import Path
from statistics import median

from agents.evaluation import journal
from agents.evaluation.report import REPORT_FILE, results_table
from agents.evaluation.run import evaluate
from agents.options import MODEL_HELP, add_agent_flags
from tree_tasks.cli.flags import Parser, add_own_task_flags, add_tree_flags
from tree_tasks.cli.terminal import say
from tree_tasks.game.moves import Outcome
from tree_tasks.game.variants import ENVIRONMENT_HELP
from tree_tasks.sources.benchmark import TRANSFER
from tree_tasks.sources.find import TIERS
from tree_tasks.sources.named import BENCHMARKS
from tree_tasks.sources.public import PUBLIC


def main(argv: list[str]) -> int:
    parser = Parser(
        "tree-tasks evaluate",
        description="Put models through the same tasks. Run it again to continue, or to add more.",
        example="--model bundled dfs --depths 2 3 --output_dir runs/compare",
    )
    parser.add_argument("--model", dest="models", nargs="+", required=True, metavar="M", help=MODEL_HELP)
    parser.add_argument("--name", dest="names", nargs="+", help="what the results call each model")
    parser.add_argument(
        "--benchmark",
        choices=BENCHMARKS,
        help="lasting without a mistake, finding by a query, or playing with new tools",
    )
    parser.add_argument("--dry_run", action="store_true", help="say what it would cost, and send nothing")
    parser.add_argument("--token_budget", type=int, help="begin no game after this many tokens")
    parser.add_argument("--output_dir", required=True, help="where the results go")
    trees = add_tree_flags(parser)
    trees.add_argument("--depths", type=int, nargs="+", help="default: 1 2 3, or all that --tasks holds")
    trees.add_argument(
        "--episodes", type=int, help="for each depth and shape (default: 200, or all of --tasks)"
    )
    add_own_task_flags(trees)
    trees.add_argument(
        "--shuffle_queries", action="store_true", help="the control: each task gets another's query"
    )
    trees.add_argument(
        "--hierarchies", nargs="+", choices=PUBLIC, metavar="H", help=f"of find: {', '.join(PUBLIC)}"
    )
    trees.add_argument("--tiers", nargs="+", choices=TIERS, metavar="T", help=f"of find: {', '.join(TIERS)}")
    trees.add_argument("--split", help="the split to draw or read (default test)")
    trees.add_argument("--dataset_config", help="the configuration of a --tasks dataset")
    trees.add_argument("--dataset_revision", help="the revision of a --tasks dataset on the Hub")
    parser.add_argument(
        "--lenient", action="store_true", help="a bad move gets an error message and costs a step"
    )
    parser.add_argument(
        "--step_limit", type=int, help="default: four for each node; 100 with a query; 128 for the horizon"
    )
    parser.add_argument("--environment", help=ENVIRONMENT_HELP)
    parser.add_argument("--overwrite", action="store_true", help="discard the results in --output_dir")
    add_agent_flags(parser)
    args = parser.parse_args(argv)

    args.output_dir = Path(args.output_dir).expanduser()
    results = evaluate(**vars(args))
    if args.dry_run:
        return 0
    results_table(results).print()
    say(
        f"Task fingerprint {results['task_fingerprint']}. Open {args.output_dir / REPORT_FILE} to "
        "replay episodes."
    )
    for name in results["models"] if args.benchmark == TRANSFER else ():
        own = [row for row in results["rows"] if row["model"] == name and "task_group" in row]
        if rates := [row["success_rate"] for row in own if row["success_rate"] is not None]:
            say(f"{name} in {len(rates)} interfaces: median {median(rates):.2f}, worst {min(rates):.2f}.")
    for name, count in results["unfinished"].items():
        say(f"{name} has {count:,} episodes left to play. Run its command again to continue.")
    rows = [row for row in results["rows"] if row["model"] in (args.names or args.models)]
    if errors := sum(row["outcomes"][Outcome.ENDPOINT_ERROR] for row in rows):
        say(f"{errors} episodes ended in an endpoint error. Run the same command again to retry them.")
    episodes = journal.read_episodes(args.output_dir) if errors else ()
    outages = (played for played in episodes if played.outcome is Outcome.ENDPOINT_ERROR)
    reasons = Counter(f"{played.model}: {played.record['detail']}" for played in outages)
    for reason, count in reasons.most_common(5):
        say(f"  {count} of {reason}")
    for model in dict.fromkeys(
        row["model"] for row in rows if 2 * row["outcomes"]["reply_cut_off"] > row["episodes"]
    ):
        say(f"{model} mostly ran out of tokens before it made a call; --max_new_tokens gives it more.")
    if cut := sum(row["outcomes"][Outcome.CUT_SHORT] for row in rows):
        say(
            f"{cut} episodes met a default limit on replies, and count towards no rate. "
            "--max_new_tokens sets a limit of your own."
        )
    scored = {row["model"] for row in rows if row["scored_episodes"]}
    return 0 if scored == {row["model"] for row in rows} else 1
