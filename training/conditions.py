"""How a setting says when it has no effect. It then gets a warning, and stays out of recipes and cards."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, Field, field, fields
from typing import Any, NamedTuple

Values = Mapping[str, Any]
"""Settings by name. `tiny` says whether the model is one of our own, and `on_hub` where it comes from."""


class Idle(NamedTuple):
    """A condition under which a setting has no effect."""

    when: str
    holds: Callable[[Values], object]


def with_(name: str) -> Idle:
    return Idle(f"with {name}", lambda values: values[name])


def without(*names: str) -> Idle:
    return Idle(f"without {' or '.join(names)}", lambda values: not any(values[name] for name in names))


def unless(name: str, *choices: str) -> Idle:
    return Idle(f"unless {name} is {' or '.join(choices)}", lambda values: values[name] not in choices)


def always(when: str) -> Idle:
    return Idle(when, lambda _: True)


_DECLARED: dict[Field[Any], tuple[Idle, ...]] = {}
"""Not in the fields' metadata, all of which transformers hands to argparse."""


def option(default: Any, text: str, *idle: Idle) -> Any:
    """A dataclass field that is also a flag and a key of recipes."""
    start: dict[str, Any] = (
        {"default_factory": default.copy} if isinstance(default, list) else {"default": default}
    )
    spec = field(**start, metadata={"help": text})
    _DECLARED[spec] = idle
    return spec


def defaults_of(*groups: type) -> dict[str, Any]:
    specs = (spec for group in groups for spec in fields(group) if spec.init)
    return {
        spec.name: spec.default if spec.default_factory is MISSING else spec.default_factory()
        for spec in specs
    }


def idle_settings(
    specs: Iterable[Field[Any]], others: Mapping[str, Iterable[Idle]], values: Values
) -> dict[str, str]:
    """Why each has no effect. `others` has the conditions of fields that are not ours to declare."""
    found = {}
    for spec in specs:
        for when, holds in (*_DECLARED.get(spec, ()), *others.get(spec.name, ())):
            with suppress(KeyError):  # It depends on a setting that only the command has.
                if holds(values):
                    found[spec.name] = when
    return found
