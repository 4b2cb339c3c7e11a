"""Code that users bring: loading a class from a file, and noticing when such code has changed."""

import hashlib
import inspect
import re
import runpy
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping, Set
from functools import partial
from pathlib import Path, PurePath
from types import CodeType, FunctionType, ModuleType
from typing import TypeVar

from tree_tasks.errors import InputError, first_line, warn

T = TypeVar("T")
_OURS = ("tree_tasks", "agents", "training", "hub_cards")
_NOT_USERS = {*_OURS, *sys.stdlib_module_names}
_WRAPPED = ("fget", "func", "__func__", "__wrapped__")
"""Where properties, methods and decorators keep their function."""


def load_class(given: type[T] | str, base: type[T], what: str) -> type[T]:
    """The class itself, or `FILE.py:CLASS`. Only ever give it what the user typed, since it runs the file."""
    found: object = given
    if isinstance(given, str):
        file, _, name = given.rpartition(":")
        if not (file and name.isidentifier()):
            raise InputError(f"the {what} {given} names no class; give FILE.py:CLASS.")
        try:
            found = _run_file(Path(file).expanduser())[name]
        except Exception as error:
            raise InputError(
                f"{place_of(error)}cannot load the {what} {given} "
                f"({type(error).__name__}: {first_line(error)}); give FILE.py:CLASS."
            ) from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"the {what} {given} must be a subclass of tree_tasks.{base.__name__}.")
    return found


def _run_file(path: Path) -> dict[str, object]:
    """As for a script, the files beside it can be imported."""
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    try:
        return runpy.run_path(str(path))
    finally:
        sys.path.remove(folder)
        if folder not in sys.path:  # A method may import them later.
            sys.path.append(folder)


def is_users_file(file: str) -> bool:
    path = Path(file).resolve()
    libraries = [Path(__file__).parents[1] / package for package in _OURS]
    libraries += [Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib", "scripts")]
    return path.suffix == ".py" and not any(path.is_relative_to(folder.resolve()) for folder in libraries)


def place_of(error: BaseException) -> str:
    """`FILE line N: ` for the last line of the user's that an error passed through, or else nothing."""
    if isinstance(error, SyntaxError):
        return f"{error.filename} line {error.lineno}: "
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
    return f"{frames[-1].filename} line {frames[-1].lineno}: " if frames else ""


def code_digest(*things: object) -> str | None:
    """A hash of what these classes, objects or functions do, or None if they hold no code of the user's.

    It covers their compiled code, and the helpers and constants which that refers to. It leaves out
    comments, installed libraries, data files, and lists and dictionaries unless their names are in capitals.
    """
    seen: set[int] = set()
    parts = [part for thing in things for part in _parts(thing, seen)]
    if not seen:
        return None
    return f"{sys.implementation.cache_tag}:{hashlib.sha256(repr(parts).encode()).hexdigest()[:16]}"


def require_same_code(
    old: Mapping[str, str | None] | None, new: Mapping[str, str | None], where: Path
) -> None:
    """Refuse to continue what other code began. `old` is None where a release recorded no digests."""
    for what, digest in new.items():
        before = (old or {}).get(what)
        if digest and (old is None or (before and before.partition(":")[0] != digest.partition(":")[0])):
            warn(f"{where} is from another release or Python, so a change to the {what} would go unnoticed.")
        elif digest != before:
            raise InputError(
                f"{where} was made with other code for the {what}; restore that code, choose another "
                "output_dir, or pass --overwrite."
            )


def _parts(thing: object, seen: set[int]) -> Iterator[str]:
    if isinstance(thing, str | bytes | int | float | re.Pattern | PurePath | None):
        yield repr(thing)
    elif isinstance(thing, tuple | list | dict | set | frozenset):
        items = thing.items() if isinstance(thing, dict) else thing
        parts = [repr(list(_parts(item, seen))) for item in items]
        yield from sorted(parts) if isinstance(thing, Set) else parts
    elif isinstance(thing, CodeType):
        yield from _parts((thing.co_code, thing.co_names, thing.co_consts), seen)
    elif isinstance(thing, partial):
        yield from _parts((thing.func, thing.args, thing.keywords), seen)
    elif inner := [
        getattr(thing, name) for name in _WRAPPED if isinstance(getattr(thing, name, None), FunctionType)
    ]:
        yield from _parts((*inner, getattr(thing, "__self__", None)), seen)
    elif id(thing) not in seen and _is_users(thing):
        seen.add(id(thing))
        members = dict(getattr(thing, "__dict__", {}))
        if isinstance(thing, FunctionType):
            names = sorted(_names_in(thing.__code__) & thing.__globals__.keys())
            members = {name: thing.__globals__[name] for name in names}
            members.update(inspect.getclosurevars(thing).nonlocals)
            yield from _parts((thing.__code__, thing.__defaults__, thing.__kwdefaults__), seen)
        elif not isinstance(thing, ModuleType):
            yield from _parts(thing.__bases__ if isinstance(thing, type) else type(thing), seen)
        for name, value in members.items():
            is_state = isinstance(value, list | dict | set) and not name.isupper() and name != "refusals"
            if not is_state and (callable(value) or not name.startswith("__")):
                yield from _parts((name, value), seen)


def _names_in(code: CodeType) -> set[str]:
    return {*code.co_names}.union(*(_names_in(each) for each in code.co_consts if isinstance(each, CodeType)))


def _is_users(thing: object) -> bool:
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", "builtins")
    file = getattr(sys.modules.get(str(name)), "__file__", None) or ""
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    return name == "__main__" or not (is_installed or str(name).partition(".")[0] in _NOT_USERS)
