"""`tree-tasks serve`."""

from dataclasses import dataclass
from importlib.util import find_spec

from tree_tasks.cli.flags import Parser, flag
from tree_tasks.cli.terminal import say
from tree_tasks.errors import InputError
from tree_tasks.integrations.gymnasium_env import TreeSearchEnv
from tree_tasks.interfaces.loading import INTERFACE_HELP
from tree_tasks.sources.options import GameOptions


@dataclass(frozen=True)
class ServeOptions(GameOptions):
    """The flags of `serve`."""

    interface: str | None = flag(None, INTERFACE_HELP)
    host: str = flag("127.0.0.1", "to listen on (default: this machine alone)")
    port: int = flag(8000, "to listen on", 1, 65_535)
    sessions: int = flag(256, "the most games at once", 1, 65_535)


def main(argv: list[str]) -> None:
    """Run `tree-tasks serve`: serve the game as an OpenEnv environment until the user stops it."""
    parser = Parser("tree-tasks serve", example="--depth 2 --port 8000")
    options = ServeOptions(**parser.add_flags(ServeOptions, skip=["seed"]).keywords(argv))
    if not find_spec("openenv"):
        raise InputError("this needs the extra openenv; install it with pip install 'tree-tasks[openenv]'.")
    if options.tasks:
        options.warn_unused("your own tasks", "depth", "k", "shape", "goal_prior", "name_pool")
    games = TreeSearchEnv(
        None if options.tasks else options.family(),
        tasks=options.tasks,
        queries=options.queries,
        cut=options.cut,
        lenient=options.lenient,
        memory=options.memory,
        interface=options.interface,
        environment=options.environment,
    )

    import uvicorn

    from tree_tasks.integrations.openenv_server import build_app

    app = build_app(games.new_episode, options.sessions)
    say(f"Serving on http://{options.host}:{options.port}. Ctrl-C stops it.")
    # A trainer that is busy answers no ping, and must not lose its games for that.
    uvicorn.run(app, host=options.host, port=options.port, log_level="warning", ws_ping_interval=None)
