"""Writing files atomically, reading them with a check of their format, and hashing them."""

import errno
import hashlib
import json
import os
import shutil
import tempfile
import unicodedata
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from safetensors import safe_open

from tree_tasks.errors import InputError, library_errors

FORMAT_VERSION = 3
"""Every file is written in this format. `migrations` brings older ones up to it as they are opened."""
JsonObject = dict[str, Any]
"""What a stored file holds, before it is given a type of its own."""
_hashes: dict[tuple[object, ...], str] = {}


@contextmanager
def naming_full_disk(folder: Path) -> Iterator[None]:
    """Raise any error of the block as an `OSError` for a full disk, if that seems to be its cause.

    It does if the message says so, or `folder` has under 1 MB free. torch, safetensors and tokenizers each
    disguise that error as another.
    """
    try:
        yield
    except Exception as error:
        is_full = folder.exists() and shutil.disk_usage(folder).free < 2**20
        if is_full or os.strerror(errno.ENOSPC) in str(error):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder)) from error
        raise


@contextmanager
def atomic(path: Path, scratch: str = ".partial-") -> Iterator[Path]:
    """Yield a path to write a file, or a new folder, to. It becomes `path` only on success.

    Missing parent folders are created. `scratch` is the prefix of the temporary folder beside `path`.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=scratch) as folder:
        with naming_full_disk(path.parent):
            yield Path(folder, path.name)
        os.replace(Path(folder, path.name), path)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically, and create its folder if need be. Lone surrogates become escapes."""
    with atomic(path) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def read_text(path: Path, limit: int) -> str:
    """Return a user's UTF-8 or UTF-16 file as text, and refuse another encoding or more than `limit` bytes.

    The text is normalized to NFC, and no-break spaces become plain ones.
    """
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
    """Return the text with `?` for each lone surrogate, which JSON can carry but UTF-8 and Arrow cannot."""
    return text.encode(errors="replace").decode()


def write_json(path: Path, data: Mapping[str, object]) -> None:
    """Write a JSON object atomically, with today's `format_version`."""
    text = json.dumps({"format_version": FORMAT_VERSION, **data}, indent=1, allow_nan=False)
    write_text(path, text + "\n")


def read_json(path: Path) -> JsonObject:
    """Read a JSON object, and refuse one that is unreadable or of a newer format."""
    with library_errors(f"cannot read {path}"):
        data = json.loads(path.read_bytes())
    if not isinstance(data, dict):
        raise InputError(f"{path} was not written by tree-tasks; it should hold a JSON object.")
    check_version(data, str(path))
    return data


def check_version(data: Mapping[str, object], source: str) -> None:
    """Refuse data whose `format_version` this release cannot read. `source` names it in the error.

    Data without a version passes.
    """
    stored = data.get("format_version")
    if stored is not None and stored not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{source} has format_version {stored!r}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade tree-tasks."
        )


@cache
def library_versions() -> dict[str, str]:
    """Return the installed versions of the libraries that stored results record."""
    versions = {}
    for name in ("tree-tasks", "torch", "transformers", "trl", "accelerate", "datasets"):
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def file_hash(path: Path) -> str:
    """Return a file's SHA-256. It is read again only if it has changed, and not if its folder has moved."""
    status = path.stat()
    key = (path.name, status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    if key not in _hashes:
        with path.open("rb") as file:
            _hashes[key] = hashlib.file_digest(file, "sha256").hexdigest()
    return _hashes[key]


def damage(path: Path) -> str | None:
    """Return "missing", "damaged", or None if the file is whole as far as its own format can tell."""
    if not path.is_file():
        return "missing"
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "numpy")
        elif path.suffix in (".pt", ".pth"):  # These are pickles, so only their zip archive is checked.
            with zipfile.ZipFile(path) as archive:
                return "damaged" if archive.testzip() else None
        elif path.suffix == ".parquet":
            import pyarrow.parquet

            pyarrow.parquet.read_metadata(path)
    except Exception:  # Each reader has errors of its own.
        return "damaged"
    return None
