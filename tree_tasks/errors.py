"""The error that bad input raises, the warning for input that has no effect, and shared checks."""

import difflib
import math
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager


class InputError(ValueError):
    """Input that cannot be used. The message names the thing, the cause and the way out."""


class InputWarning(UserWarning):
    """Something that was asked for is not used as given, and the work goes on."""


def warn(message: str) -> None:
    """Issue an `InputWarning`, which tells the user that some input is not used as given."""
    warnings.warn(message, InputWarning, stacklevel=2)


@contextmanager
def errors_at(place: object) -> Iterator[None]:
    """Put a place, such as a file and line, in front of any error about bad input that the block raises."""
    try:
        yield
    except (InputError, UnicodeError) as error:
        raise InputError(f"{place}: {error}" if place else error) from None


@contextmanager
def library_errors(failure: str) -> Iterator[None]:
    """Raise any error of the block as an `InputError`, after the words that say what failed.

    The errors of the Hub's client, datasets, safetensors and transformers share no base class.
    """
    try:
        yield
    except Exception as error:
        raise InputError(f"{failure}: {first_line(error)}") from error


def require_at_least(minimum: float, **values: float | None) -> None:
    """Refuse any of the named values that is below `minimum` or not finite. None is allowed."""
    for name, value in values.items():
        if value is not None and not minimum <= value < math.inf:
            raise InputError(f"{name} is {value}; it must be at least {minimum}.")


def require_at_most(limit: float, **values: float | None) -> None:
    """Refuse any of the named values that is above `limit`. None is allowed."""
    for name, value in values.items():
        if value is not None and value > limit:
            raise InputError(f"{name} is {value:,}; the limit is {limit:,}.")


def require_fraction(**values: float) -> None:
    """Refuse any of the named values that is not between 0 and 1."""
    for name, value in values.items():
        if not 0 <= value <= 1:
            raise InputError(f"{name} is {value}; it must be between 0 and 1.")


def require_one_of(choices: Collection[str], **values: str) -> None:
    """Refuse any of the named values that is not among the choices."""
    for name, value in values.items():
        if value not in choices:
            raise InputError(f"{name} is {value!r}; choose from {', '.join(choices)}.")


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a question about the nearest known word, or an empty string if none is near."""
    guess = difflib.get_close_matches(word.lower(), list(known), 1)
    return f"did you mean {guess[0]}?" if guess else ""


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, cut to 300 characters, or its type's name if it has none.

    If that line ends in a colon, the next one is added.
    """
    lines = str(error).strip().splitlines()
    if not lines:
        return type(error).__name__
    return " ".join(map(str.strip, lines[: 2 if lines[0].endswith(":") else 1]))[:300]
