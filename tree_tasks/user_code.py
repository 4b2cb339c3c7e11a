"""Code that users bring: loading a class from a file, and noticing when such code has changed."""

import hashlib
import inspect
import runpy
import sys
import sysconfig
import traceback
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import TypeVar

from tree_tasks.errors import InputError, first_line, warn

T = TypeVar("T")
_OUR_PACKAGES = ("tree_tasks", "agents", "training", "hub_cards")
_SCHEME = "source:"
"""What a digest begins with. Those of earlier releases were of bytecode, and begin otherwise."""


def load_class(spec: type[T] | str, base: type[T], what: str) -> type[T]:
    """Return the subclass of `base` that `spec` is, or names as `FILE.py:CLASS`. `what` names it in errors.

    This runs the file, so only ever give it what the user typed.
    """
    loaded: object = spec
    if isinstance(spec, str):
        file, _, name = spec.rpartition(":")
        if not (file and name.isidentifier()):
            raise InputError(f"the {what} {spec} names no class; give FILE.py:CLASS.")
        try:
            loaded = _run_file(Path(file).expanduser())[name]
        except Exception as error:
            raise InputError(
                f"{place_of(error)}cannot load the {what} {spec} "
                f"({type(error).__name__}: {first_line(error)}); give FILE.py:CLASS."
            ) from error
    if not (isinstance(loaded, type) and issubclass(loaded, base)):
        raise InputError(f"the {what} {spec} must be a subclass of tree_tasks.{base.__name__}.")
    return loaded


def _run_file(path: Path) -> dict[str, object]:
    """Run a Python file, and return its globals. Its folder is added to `sys.path`, and stays there.

    Its module is named by its path, since a class keeps no other trace of its file.
    """
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    try:
        return runpy.run_path(str(path), run_name=str(path.resolve()))
    finally:
        sys.path.remove(folder)
        if folder not in sys.path:  # A method may import them later.
            sys.path.append(folder)


def is_users_file(file: str) -> bool:
    """Return whether a Python file is neither ours, nor Python's, nor an installed library's."""
    path = Path(file).resolve()
    libraries = [Path(__file__).parents[1] / package for package in _OUR_PACKAGES]
    libraries += [Path(sysconfig.get_path(name)) for name in ("stdlib", "scripts")]
    if {"site-packages", "dist-packages"} & set(path.parts):
        return False
    return path.suffix == ".py" and not any(path.is_relative_to(folder.resolve()) for folder in libraries)


def place_of(error: BaseException) -> str:
    """Return `FILE line N: ` for the last line of the user's that an error passed through, or else "".

    A `SyntaxError` gives its own file and line.
    """
    if isinstance(error, SyntaxError):
        return f"{error.filename} line {error.lineno}: "
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if is_users_file(frame.filename)]
    return f"{frames[-1].filename} line {frames[-1].lineno}: " if frames else ""


def code_digest(*things: object) -> str | None:
    """Return a hash of the user's source files behind these classes, objects or functions, or None if none.

    It also covers the strings and numbers that they hold, since one file can make several variants.
    """
    parts = list(_describe(things))
    return _SCHEME + hashlib.sha256(repr(parts).encode()).hexdigest()[:16] if parts else None


def require_same_code(
    old: Mapping[str, str | None] | None, new: Mapping[str, str | None], where: Path
) -> None:
    """Refuse to continue the work in `where` if any digest of the user's code in `new` differs from `old`.

    It only warns where an earlier release recorded no digests (`old` is None), or digests of another kind.
    """
    for what, digest in new.items():
        before = (old or {}).get(what)
        if digest and (old is None or (before and not before.startswith(_SCHEME))):
            warn(f"{where} is from another release, so a change to the {what} would go unnoticed.")
        elif digest != before:
            raise InputError(
                f"{where} was made with other code for the {what}; restore that code, choose another "
                "output_dir, or pass --overwrite."
            )


def _describe(thing: object) -> Iterator[object]:
    """Yield the source of each class or function of the user's in `thing`, and the plain values it holds."""
    if isinstance(thing, list | tuple):
        for item in thing:
            yield from _describe(item)
        return
    values = []
    if isinstance(thing, partial):
        values = [*thing.args, *thing.keywords.values()]
        thing = thing.func
    function = inspect.unwrap(getattr(thing, "__func__", thing))  # type: ignore[arg-type]
    if isinstance(function, FunctionType):
        captured = inspect.getclosurevars(function)
        values += [*captured.nonlocals.values(), *captured.globals.values()]
        sources = [_users_source(function)]
    else:
        kind = thing if isinstance(thing, type) else type(thing)
        attributes = {**vars(kind), **getattr(thing, "__dict__", {})}
        values += [value for name, value in attributes.items() if not name.startswith("__")]
        sources = list(map(_users_source, kind.__mro__))
    if any(sources):
        yield from filter(None, sources)
        yield [value for value in values if isinstance(value, str | int | float)]


def _users_source(definition: type | FunctionType) -> tuple[str, str] | None:
    """Return the name of a class or function and the text of its file, or None if it is a library's.

    In the running script or notebook, only its own lines count, since one edits the rest to resume a run.
    Code with no source, such as that of `exec`, goes by its name alone.
    """
    module = str(definition.__module__)
    file = getattr(sys.modules.get(module), "__file__", None) or module
    if module != "__main__" and module in sys.modules and not is_users_file(file):
        return None
    text = ""
    if module == "__main__":  # A notebook keeps the source of methods, but not that of classes.
        for part in (definition, *vars(definition).values()):
            with suppress(OSError, TypeError):
                text += inspect.getsource(getattr(part, "fget", part))
    elif Path(file).is_file():
        text = Path(file).read_text("latin-1")
    return definition.__qualname__, text
