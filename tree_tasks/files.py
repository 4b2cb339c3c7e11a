"""Atomic writes, and the version check that every stored format goes through."""

import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from tree_tasks.errors import InputError

FORMAT_VERSION = 1


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a hidden sibling to write a file or folder to; it becomes `path` only on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    try:
        yield partial
        replace(partial, path)
    finally:
        remove(partial)


def replace(source: Path, target: Path) -> None:
    """Rename over a file or a folder. An old folder is deleted only once the new one stands."""
    old = target.with_name(f".old-{os.getpid()}-{target.name}")
    if source.is_dir() and target.is_dir():
        target.rename(old)
    os.replace(source, target)
    remove(old)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def claim(folder: Path) -> Iterator[None]:
    """Create an output folder, and keep other processes from writing to it meanwhile."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout:
        raise InputError(f"another process is writing to {folder}; wait, or choose another.") from None
    except OSError as error:
        raise InputError(f"cannot write to the folder {folder}: {error.strerror}.") from None
    with lock:
        yield


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, data: Mapping[str, Any]) -> None:
    versioned = {"format_version": FORMAT_VERSION, **data}
    write_text(path, json.dumps(versioned, indent=1, allow_nan=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if not isinstance(data, dict):
        raise InputError(f"{path} was not written by tree-tasks; it should hold a JSON object.")
    check_version(data, str(path))
    return data


def check_version(data: Mapping[str, Any], source: str) -> None:
    stored = data.get("format_version")
    if stored is not None and not isinstance(stored, int | float):
        raise InputError(f"{source} has format_version {stored!r}; it must be a number.")
    if stored is not None and stored not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{source} has format_version {stored!r}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade tree-tasks."
        )


def library_versions() -> dict[str, str]:
    """The versions that stored results record."""
    found = {}
    for name in ("tree-tasks", "torch", "transformers", "trl", "accelerate", "datasets"):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found
