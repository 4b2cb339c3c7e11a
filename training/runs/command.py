"""`tree-tasks train`, up to the point where it needs torch, which takes seconds to import."""

from contextlib import suppress

from training.options import LIMITS, check_limits
from training.runs.help import short_help
from training.runs.recipes import load_recipe, recipe_flags
from tree_tasks.cli.flags import Parser
from tree_tasks.errors import InputError


def main(argv: list[str]) -> int:
    if "--help" in argv or "-h" in argv:
        print(short_help())
        raise SystemExit(0)
    _refuse_early(argv)
    from training.runs.run import train

    return train(argv)


def _refuse_early(argv: list[str]) -> None:
    """Refuse an unreadable recipe, or a size past its limit."""
    parser = Parser(add_help=False, allow_abbrev=False)
    for name in (*LIMITS, "config", "model_name_or_path"):
        parser.add_argument(f"--{name}", type=int if name in LIMITS else str)
    parser.add_argument("--single_tokens", nargs="?", const=True, type=lambda text: text.lower() == "true")
    values = {}
    with suppress(InputError):  # The full parser says it better.
        values = vars(parser.parse_known_args(argv)[0])
    flags = recipe_flags(load_recipe(values["config"])[1]) if values.get("config") else []
    with suppress(InputError):
        values = vars(parser.parse_known_args([*flags, *argv])[0])
    check_limits(values)
