"""Atomic writes, and the version check that every stored format goes through."""

import errno
import json
import os
import shutil
import tempfile
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from tree_tasks.errors import InputError

FORMAT_VERSION = 3
"""Every file is written in this format. `migrations` brings older ones up to it as they are opened."""
JsonObject = dict[str, Any]
"""What a stored file holds, before it is given a type of its own."""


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


def read_text(path: Path, limit: int) -> str:
    """A user's text file of up to `limit` bytes, without the differences that an editor hides."""
    with path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise InputError(f"{path} passes the limit of {limit:,} bytes.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8.") from None
    return unicodedata.normalize("NFC", text).replace("\xa0", " ")


def well_formed(text: str) -> str:
    """Without lone surrogates, which JSON can carry but UTF-8 and Arrow cannot."""
    return text.encode(errors="replace").decode()


def write_json(path: Path, data: Mapping[str, object], scratch: str = ".partial-") -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **data}, indent=1, allow_nan=False)
    with atomic(path, scratch) as partial:
        partial.write_text(text + "\n", encoding="utf-8")


def read_json(path: Path) -> JsonObject:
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
