"""Folders that are built once and kept. Each is checked on use, and built again if it is damaged."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from tree_tasks.errors import InputError, warn
from tree_tasks.storage.files import atomic, file_hash, read_json, write_json

HASHES_FILE = ".sha256.json"


def cached(folder: Path, build: Callable[[Path], None]) -> Path:
    """Return `folder`, after `build` has filled it if it was missing or damaged.

    A second process waits for the first, and then uses its work.
    """
    if _is_intact(folder):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not _is_intact(folder):
            if (folder / HASHES_FILE).exists():
                warn(f"the cache {folder} is damaged, so it is built again.")
            scratch = f".partial-{folder.name}-"
            for leftover in [folder, *folder.parent.glob(f"{scratch}*")]:
                shutil.rmtree(leftover, ignore_errors=True)
            with atomic(folder, scratch) as partial:
                partial.mkdir()
                build(partial)
                write_json(partial / HASHES_FILE, {"files": file_hashes(partial)})
    return folder


def _is_intact(folder: Path) -> bool:
    """Return whether a cache's files are exactly those whose hashes it stored when it was built."""
    with suppress(InputError, OSError):
        return read_json(folder / HASHES_FILE).get("files") == file_hashes(folder)
    return False


def file_hashes(folder: Path) -> dict[str, str]:
    """Return the SHA-256 of each file in a folder, hidden ones aside, by its relative path."""
    files = [path for path in sorted(folder.rglob("*")) if path.is_file() and not path.name.startswith(".")]
    return {path.relative_to(folder).as_posix(): file_hash(path) for path in files}
