"""Settings that are declared once, as fields of a dataclass, and serve as flags, keywords and help."""

import argparse
import math
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any, NoReturn, Self, get_args, get_origin

from tree_tasks.cli.commands import COMMANDS
from tree_tasks.errors import (
    InputError,
    require_at_least,
    require_at_most,
    require_fraction,
    require_one_of,
    warn,
)

NUMBER_FORMS = (
    "write numbers like 2000 or 0.333, and several like `--depths 1 2`, or `depths: [1, 2]` in a recipe."
)
_RANGES: dict[Field[Any], tuple[float | None, float]] = {}
"""Kept out of the fields' metadata, all of which transformers' parser hands to argparse."""


def flag(default: Any, text: str, least: float | None = None, most: float = math.inf, **extras: Any) -> Any:
    """Return a dataclass field that is also a flag, with `text` as its help.

    A default of `MISSING` makes it required. `least` and `most` bound a number, or each of a list.
    `extras` go to argparse's `add_argument`, but for `name`, which replaces the flag's `--field_name`.
    """
    start: Any = {"default_factory": default.copy} if isinstance(default, list) else {"default": default}
    spec = field(**start, metadata={"help": text, **extras})
    _RANGES[spec] = (least, most)
    return spec


def check_values(options: Any) -> None:
    """Refuse any field of a dataclass that is outside the range or the choices given to `flag`."""
    for spec in filter(_RANGES.get, fields(options)):
        least, most = _RANGES[spec]
        for value in as_list(getattr(options, spec.name)):
            if least is not None:
                if (least, most) == (0, 1):
                    require_fraction(**{spec.name: value})
                require_at_least(least, **{spec.name: value})
                require_at_most(most, **{spec.name: value})
            if "choices" in spec.metadata:
                require_one_of(spec.metadata["choices"], **{spec.name: value})


def as_list(value: Any) -> list[Any]:
    """Return a list or tuple as a list, None as an empty list, and any other value as a list of one."""
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


@dataclass(frozen=True)
class Options:
    """The base of a dataclass of settings. It checks its values when it is made."""

    def __post_init__(self) -> None:
        check_values(self)

    @classmethod
    def take(cls, keywords: dict[str, Any]) -> Self:
        """Make the options from those `keywords` that are their fields, and remove these from the dict."""
        return cls(**{spec.name: keywords.pop(spec.name) for spec in fields(cls) if spec.name in keywords})


class _HelpFormatter(argparse.HelpFormatter):
    """Help of the same width in any terminal, so that a flag takes one line."""

    def __init__(self, prog: str) -> None:
        super().__init__(prog, max_help_position=36, width=120)

    def _get_default_metavar_for_optional(self, action: argparse.Action) -> str:
        """Return what stands for a flag's value in the help: N for a number, or else TEXT."""
        return "N" if action.type in (int, float) else "TEXT"


class Parser(argparse.ArgumentParser):
    """The parser of every command. It raises `InputError`, and ends its help with an `example`."""

    def __init__(self, prog: str, *, example: str = "", **options: Any) -> None:
        """Make the parser of `tree-tasks COMMAND`. Our help format replaces any `formatter_class`."""
        options = {"usage": "%(prog)s [flags]", **options, "formatter_class": _HelpFormatter}
        _, summary = COMMANDS[prog.removeprefix("tree-tasks ")]
        epilog = f"Example: {prog} {example}" if example else None
        super().__init__(prog, description=summary, epilog=epilog, **options)

    def add_flags(
        self, options: type, title: str = "", *, only: Collection[str] = (), skip: Collection[str] = ()
    ) -> Self:
        """Add a flag for each field of a dataclass that has help, in a group of that `title` if given.

        `only` and `skip` choose fields by name. It returns the parser.
        """
        group = self.add_argument_group(title) if title else self
        for spec in fields(options):
            if spec.metadata and spec.name not in skip and (not only or spec.name in only):
                arguments = _argparse_arguments(spec)
                name = arguments.pop("name", f"--{spec.name}")
                if name.startswith("--"):
                    arguments |= {"dest": spec.name, "required": "default" not in arguments}
                group.add_argument(name, **arguments)
        return self

    def keywords(self, argv: Sequence[str]) -> dict[str, Any]:
        """Parse a command line, and return the value of every flag by its field's name."""
        return vars(self.parse_args(argv))

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Parse a command line, and warn of flags that it repeats."""
        for name, count in Counter(word.partition("=")[0] for word in args).items():
            if count > 1 and name.startswith("--"):
                warn(f"{name} is given more than once; only the last one counts.")
        return super().parse_args(args, namespace)

    def error(self, message: str) -> NoReturn:
        """Raise argparse's complaint as an `InputError` that says what to do."""
        if re.search("invalid (int|float) value", message):
            raise InputError(f"{message}; {NUMBER_FORMS}")
        raise InputError(f"{message}; see {self.prog} --help.")


def _argparse_arguments(spec: Field[Any]) -> dict[str, Any]:
    """Return the keywords of `add_argument` for a field, as its annotation, default and extras imply."""
    if spec.type is bool:
        return {"action": "store_true", "default": False, **spec.metadata}
    arguments = dict(spec.metadata)
    default = spec.default if spec.default_factory is MISSING else spec.default_factory()
    if default is not MISSING:
        arguments["default"] = default
    if default not in (MISSING, None) and "default" not in arguments["help"]:
        arguments["help"] += f" (default {' '.join(map(str, as_list(default)))})"
    parts = [spec.type]
    for part in parts:  # The list grows until it has every type that the annotation names.
        if get_origin(part) in (list, Sequence):
            arguments.setdefault("nargs", "+")
        if part in (int, float):
            arguments.setdefault("type", part)
        parts += get_args(part)
    return arguments
