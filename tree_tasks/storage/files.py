"""Atomic writes, and the version check that every stored format goes through."""

import errno
import json
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from tree_tasks.errors import InputError

FORMAT_VERSION = 1
NEWEST_FORMAT = 2
"""Only what a reader of format 1 would get wrong is written in it: ragged trees, and growing evaluations."""


@contextmanager
def naming_full_disk(folder: Path) -> Iterator[None]:
    """torch, safetensors and tokenizers each disguise a full disk as an error of their own."""
    try:
        yield
    except Exception as error:
        is_full = folder.exists() and shutil.disk_usage(folder).free < 2**20
        if is_full or os.strerror(errno.ENOSPC) in str(error):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder)) from error
        raise


@contextmanager
def atomic(path: Path, scratch: str = ".partial-") -> Iterator[Path]:
    """Yield a path to write a file, or a new folder, to. It becomes `path` only on success."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=scratch) as folder:
        with naming_full_disk(path.parent):
            yield Path(folder, path.name)
        os.replace(Path(folder, path.name), path)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def write_json(path: Path, data: Mapping[str, object], scratch: str = ".partial-") -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **data}, indent=1, allow_nan=False)
    with atomic(path, scratch) as partial:
        partial.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path) -> dict[str, Any]:
    try:
        data = json.loads(path.read_bytes())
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
    if stored is not None and stored not in range(1, NEWEST_FORMAT + 1):
        raise InputError(
            f"{source} has format_version {stored!r}, and this release reads up to "
            f"{NEWEST_FORMAT}; upgrade tree-tasks."
        )


def library_versions() -> dict[str, str]:
    """The versions that stored results record."""
    found = {}
    for name in ("tree-tasks", "torch", "transformers", "trl", "accelerate", "datasets"):
        with suppress(PackageNotFoundError):
            found[name] = version(name)
    return found
