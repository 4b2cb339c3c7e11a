"""`tree-tasks serve`."""

from importlib.util import find_spec

from tree_tasks.cli.flags import Parser, add_own_task_flags, add_tree_flags
from tree_tasks.cli.terminal import say
from tree_tasks.errors import InputError, require_at_least, require_at_most, warn
from tree_tasks.game.episode import ENVIRONMENT_HELP, load_environment
from tree_tasks.interfaces.loading import INTERFACE_HELP, load_interface
from tree_tasks.sources.benchmark import families_of
from tree_tasks.sources.picking import training_source


def main(argv: list[str]) -> int:
    parser = Parser(
        "tree-tasks serve",
        description="Serve the game as an OpenEnv environment, for other trainers.",
        example="--depth 2 --port 8000",
    )
    trees = add_tree_flags(parser, several_shapes=False, seed=False)
    trees.add_argument("--depth", type=int, default=2, help="of the trees (default 2)")
    add_own_task_flags(trees)
    parser.add_argument("--interface", help=INTERFACE_HELP)
    parser.add_argument("--environment", help=ENVIRONMENT_HELP)
    parser.add_argument("--lenient", action="store_true", help="an illegal move only costs a step")
    parser.add_argument("--host", default="127.0.0.1", help="to listen on (default: this machine alone)")
    parser.add_argument("--port", type=int, default=8000, help="default 8000")
    parser.add_argument("--sessions", type=int, default=256, help="the most games at once (default 256)")
    args = parser.parse_args(argv)
    require_at_least(1, sessions=args.sessions, port=args.port)
    require_at_most(65_535, sessions=args.sessions, port=args.port)
    if not find_spec("openenv"):
        raise InputError("this needs the extra openenv; install it with pip install 'tree-tasks[openenv]'.")
    for name in ("depth", "k", "shape", "goal_prior", "name_pool") if args.tasks else ():
        if getattr(args, name) != parser.get_default(name):
            warn(f"{name} has no effect with tasks.")
    (family,) = families_of([args.depth], args.shape or "perfect", args.k, args.goal_prior, args.name_pool)
    tasks = training_source(None if args.tasks else family, args.tasks, args.queries, args.cut)
    interface = load_interface(args.interface) if args.interface else None
    variant = load_environment(args.environment)

    import uvicorn

    from tree_tasks.integrations.openenv_server import build_app

    app = build_app(tasks, interface, variant, lenient=args.lenient, sessions=args.sessions)
    say(f"Serving on http://{args.host}:{args.port}. Ctrl-C stops it.")
    # A trainer that is busy answers no ping, and must not lose its games for that.
    uvicorn.run(app, host=args.host, port=args.port, log_level="warning", ws_ping_interval=None)
    return 0
