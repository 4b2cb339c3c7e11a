"""The error that bad input raises, and the checks that several modules share."""

import math


class InputError(ValueError):
    """Input that cannot be used. The message names the thing, the cause and the way out."""


def require_at_least(minimum: float, **values: float | None) -> None:
    """Raise unless each value is None, or finite and at least `minimum`."""
    for name, value in values.items():
        if value is not None and not (math.isfinite(value) and value >= minimum):
            raise InputError(f"{name} is {value}; it must be at least {minimum}.")


def require_fraction(**values: float) -> None:
    for name, value in values.items():
        if not 0 <= value <= 1:
            raise InputError(f"{name} is {value}; it must be between 0 and 1.")


def require_one_of(choices: tuple[str, ...], **values: str) -> None:
    for name, value in values.items():
        if value not in choices:
            raise InputError(f"{name} is {value!r}; choose from {', '.join(choices)}.")


def first_line(error: BaseException) -> str:
    """A library's error, cut down to fit into one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__
