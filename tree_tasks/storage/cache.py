"""Folders that are built once and kept. Each is checked on use, and built again if it is damaged."""

import hashlib
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

from filelock import FileLock

from tree_tasks.errors import InputError, warn
from tree_tasks.storage.files import atomic, read_json, write_json

HASHES_FILE = ".sha256.json"


def cached(folder: Path, build: Callable[[Path], None]) -> Path:
    """`build` fills an empty folder. A second process waits for the first, and then uses its work."""
    if _is_intact(folder):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not _is_intact(folder):
            if (folder / HASHES_FILE).exists():
                warn(f"the cache {folder} is damaged, so it is built again.")
            scratch = f".partial-{folder.name}-"
            killed = {*folder.parent.glob(f"{scratch}*")}
            killed |= {each.parent for each in folder.parent.glob(f".partial-*/{folder.name}")}
            for leftover in filter(Path.exists, [*killed, folder]):
                shutil.rmtree(leftover)
            with atomic(folder, scratch) as partial:
                partial.mkdir()
                build(partial)
                write_json(partial / HASHES_FILE, {"files": file_hashes(partial)})
    return folder


def _is_intact(folder: Path) -> bool:
    with suppress(InputError, OSError):
        return read_json(folder / HASHES_FILE).get("files") == file_hashes(folder)
    return False


def file_hashes(folder: Path) -> dict[str, str]:
    files = [path for path in sorted(folder.rglob("*")) if path.is_file() and not path.name.startswith(".")]
    return {path.relative_to(folder).as_posix(): file_hash(path) for path in files}


def file_hash(path: Path) -> str:
    """It reads a file again only if that has changed."""
    status = path.stat()
    return _hash(path, status.st_ino, status.st_size, status.st_ctime_ns)


@cache
def _hash(path: Path, *_: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
