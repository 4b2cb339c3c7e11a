"""How a setting says which values it takes, and when it has no effect.

One without an effect gets a warning, and stays out of recipes and cards.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, Field, field, fields
from typing import Any, NamedTuple

from tree_tasks.errors import require_at_least, require_at_most, require_fraction

Values = dict[str, Any]
"""Settings by name. Most are TRL's, so their types are known only to the parser."""


class NoEffect(NamedTuple):
    """A condition under which a setting has no effect.

    Beside the settings, it may ask for `tiny`, which says that the model is one of ours, and for `on_hub`.
    """

    when: str
    holds: Callable[[Values], object]


def with_(name: str) -> NoEffect:
    return NoEffect(f"with {name}", lambda values: values[name])


def without(*names: str) -> NoEffect:
    return NoEffect(f"without {' or '.join(names)}", lambda values: not any(values[name] for name in names))


def unless(name: str, *choices: str) -> NoEffect:
    return NoEffect(f"unless {name} is {' or '.join(choices)}", lambda values: values[name] not in choices)


def always(when: str) -> NoEffect:
    return NoEffect(when, lambda _: True)


class Range(NamedTuple):
    """The values that a number, or each of a list of numbers, may have."""

    least: float
    most: float = math.inf


POSITIVE, NOT_NEGATIVE, FRACTION = Range(1), Range(0), Range(0, 1)
_DECLARED: dict[Field[Any], tuple[NoEffect | Range, ...]] = {}
"""Not in the fields' metadata, all of which transformers hands to argparse."""


def option(default: Any, text: str, *rules: NoEffect | Range) -> Any:
    """A dataclass field that is also a flag and a key of recipes."""
    start: Values = {"default_factory": default.copy} if isinstance(default, list) else {"default": default}
    spec = field(**start, metadata={"help": text})
    _DECLARED[spec] = rules
    return spec


def check_ranges(settings: object) -> None:
    """Of a dataclass whose fields were made by `option`."""
    for spec in fields(settings):  # type: ignore[arg-type]
        for least, most in (rule for rule in _DECLARED.get(spec, ()) if isinstance(rule, Range)):
            given = getattr(settings, spec.name)
            for value in given if isinstance(given, list) else [] if given is None else [given]:
                if (least, most) == FRACTION:
                    require_fraction(**{spec.name: value})
                require_at_least(least, **{spec.name: value})
                require_at_most(most, **{spec.name: value})


def defaults_of(*groups: type) -> Values:
    specs = (spec for group in groups for spec in fields(group) if spec.init)
    return {
        spec.name: spec.default if spec.default_factory is MISSING else spec.default_factory()
        for spec in specs
    }


def idle_settings(
    specs: Iterable[Field[Any]], others: Mapping[str, Iterable[NoEffect]], values: Values
) -> dict[str, str]:
    """Why each has no effect. `others` has the conditions of fields that are not ours to declare."""
    found = {}
    for spec in specs:
        declared = (rule for rule in _DECLARED.get(spec, ()) if isinstance(rule, NoEffect))
        for when, holds in (*declared, *others.get(spec.name, ())):
            with suppress(KeyError):  # It depends on a setting that only the command has.
                if holds(values):
                    found[spec.name] = when
    return found
