"""Output folders and caches. This is the only code that replaces or removes a file in one."""

import hashlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TextIO

from filelock import FileLock, Timeout

from tree_tasks.errors import InputError, warn
from tree_tasks.storage import migrations
from tree_tasks.storage.files import atomic, file_hash, naming_full_disk, read_json, write_json

CARD_FILE = "README.md"
SPARE_CARD_FILE = "README.new.md"
"""Where a card goes when README.md is the user's."""
_LOGS = (".jsonl", ".log")
"""Files that grow line by line. They have no hash, since a kill could come between a line and its hash."""
_NEW, _STALE = "new", ".stale.json"
"""A change has two parts: a folder of the files that arrive, and a list of those that go."""
_CACHE_HASHES = ".sha256.json"
_claimed: set[Path] = set()
"""The folders that this process is writing to."""


class OutputFolder:
    """The files that one command has written to a folder.

    Its manifest, `.tree-tasks-COMMAND.json`, has a hash of each. Any other file is the user's, and so is one
    that has changed since. A log goes by its name. So does a file with no hash, as in an earlier release's
    folder or a copy that lacks the manifest, but a copy of such a file is kept if it is ever replaced.

    Patterns are those of `fnmatch`, on paths relative to the folder. Links inside the folder are never
    followed. Opening a folder completes a change that a kill cut short.
    """

    def __init__(self, path: str | os.PathLike[str], command: str) -> None:
        """Open the folder without creating it, and finish any write that a kill cut short.

        A path that is a file is refused.
        """
        self.path = Path(path).expanduser()
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"output_dir {self.path} is a file; give a folder.")
        self._command = command
        self._prefix = f".tree-tasks-{command}"
        self._manifest = self.path / f"{self._prefix}.json"
        self._change = self.path / f"{self._prefix}-ready"
        self._copies = time.strftime("replaced-%Y%m%d-%H%M%S")
        self._cut_short: list[str] = []
        if self._change.exists():
            with FileLock(f"{self._manifest}.lock"):
                self._complete_change()
            self._cut_short = read_json(self._manifest).get("latest", [])

    @property
    def is_part_of_run(self) -> bool | None:
        """Whether it was last written by the command that owns the folder above. None if that is unknown."""
        return read_json(self._manifest).get("part_of_run") if self._manifest.exists() else None

    def written(self, pattern: str = "*") -> list[str]:
        """Return the matching files that we once wrote, even if they have changed since. It reads none."""
        names = (name for name in self._hashes() if fnmatchcase(name, pattern))
        return sorted(filter(self._holds, names))

    def finished(self, pattern: str) -> set[str]:
        """Return the matching files that we wrote, except those of a command that was killed as it wrote."""
        return set(self.written(pattern)).difference(self._cut_short)

    def ours(self, *patterns: str) -> list[str]:
        """Return the files that we wrote and that are unchanged: all, or those that match a pattern."""
        hashes = self._hashes()
        names = {name for pattern in patterns or ["*"] for name in self.written(pattern)}
        return sorted(name for name in names if hashes[name] in (None, _manifest_hash(self.path / name)))

    def present_hashes(self, *patterns: str) -> dict[str, str | None]:
        """Return the hashes that our matching files have now. Given to `writing`, they go without a copy."""
        return {name: _manifest_hash(self.path / name) for name in self.ours(*patterns)}

    def contents(self) -> dict[str, str | None]:
        """Return the hashes of our unchanged files and their manifest, by their paths from the folder above.

        Each hash is "" unless the manifest says that the run above wrote the files.
        """
        names = filter(self._holds, (*self.ours(), self._manifest.name))
        return {
            f"{self.path.name}/{name}": _manifest_hash(self.path / name) if self.is_part_of_run else ""
            for name in names
        }

    def require_free(self, *names: str) -> None:
        """Refuse if writing these files would replace one of the user's, or go through a link."""
        hashes = self._hashes()
        for name in names:
            path, cause = self.path / name, f"was not written by tree-tasks {self._command}"
            parents = (self.path / parent for parent in Path(name).parents[:-1])
            if blocked := [parent for parent in parents if parent.is_file() or parent.is_symlink()]:
                path = blocked[0]
            elif name in hashes and self._holds(name):
                if hashes[name] in (None, _manifest_hash(path)):
                    continue
                cause = "was edited"
            if os.path.lexists(path):
                raise InputError(f"{path} {cause}, and is in the way; move it, or choose another output_dir.")

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Create the folder, lock it for this command during the block, and delete what a killed write left.

        If another process holds the lock, it raises `InputError` and does not wait.
        """
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / f"{self._prefix}.lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"another process is writing to {self.path}; wait, or choose another.") from None
        except OSError as error:
            raise InputError(f"cannot write to the folder {self.path}: {error.strerror}.") from None
        with lock:
            for leftover in self.path.glob(f"{self._prefix}-partial-*"):
                shutil.rmtree(leftover)
            _claimed.add(self.path.resolve())
            try:
                yield
            finally:
                _claimed.discard(self.path.resolve())

    @contextmanager
    def writing(
        self, *replaces: str, over_any: bool = False, also: Mapping[str, str | None] | None = None
    ) -> Iterator[Path]:
        """Yield an empty folder. On success, ours that match `replaces` go, and its files move here.

        One rename decides whether all of that happens, the new manifest included. `also` has further files
        that go, with their hashes. `over_any` replaces the user's files too, as a program expects of its own
        call to save. Whatever goes and does not match its hash is first copied to `replaced-DATE-TIME`.
        A new README.md becomes README.new.md if the former is the user's.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.path, prefix=f"{self._prefix}-partial-") as change:
            staging = Path(change, _NEW)
            staging.mkdir()
            with naming_full_disk(self.path):
                yield staging
            if (staging / CARD_FILE).exists():
                replaces += (SPARE_CARD_FILE,)
                if os.path.lexists(card := self.path / CARD_FILE) and not self.ours(CARD_FILE):
                    warn(f"{card} is yours, and is kept; a new card goes to {SPARE_CARD_FILE}.")
                    (staging / CARD_FILE).rename(staging / SPARE_CARD_FILE)
            paths = filter(Path.is_file, staging.rglob("*"))
            new = {path.relative_to(staging).as_posix(): _manifest_hash(path) for path in paths}
            with FileLock(f"{self._manifest}.lock"):  # Several processes may share a folder.
                self._complete_change()
                if not over_any:
                    self.require_free(*new)
                hashes = self._hashes()
                stale = {name: hashes[name] for name in self.ours(*replaces)} if replaces else {}
                stale |= also or {}
                for name in filter(self._holds, stale | new):
                    digest = _manifest_hash(self.path / name)
                    if digest != (hashes | stale).get(name, "") and digest != new.get(name, ""):
                        self._keep_copy(name, staging)
                # An entry with no hash must not outlive its file, or it would claim the next of that name.
                kept = {
                    name: digest
                    for name, digest in hashes.items()
                    if name not in stale and (digest or self._holds(name))
                }
                is_part_of_run = self.path.resolve().parent in _claimed
                manifest = {"files": kept | new, "latest": list(new), "part_of_run": is_part_of_run}
                write_json(staging / self._manifest.name, manifest)
                write_json(Path(change, _STALE), {"files": list(stale)})
                os.replace(change, self._change)
                self._complete_change()

    def _keep_copy(self, name: str, staging: Path) -> None:
        """Copy a file that the user may have edited to `replaced-DATE-TIME` in `staging`, and warn."""
        copy = staging / self._copies / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(self.path / name, copy)
        warn(f"you may have changed the files that are replaced, so {self.path / self._copies} has copies.")

    def append(self, name: str) -> TextIO:
        """Open a log of ours for appending, and create it if need be. A user's file there is refused."""
        assert name.endswith(_LOGS)
        if not self.ours(name):
            with self.writing() as staging:
                (staging / name).touch()
        return (self.path / name).open("a", encoding="utf-8")

    def remove(self, pattern: str = "*") -> None:
        """Remove our unchanged files that match, and the folders that this leaves empty."""
        with self.writing(pattern):
            pass

    def _hashes(self) -> dict[str, str | None]:
        """Return the manifest's hash of each file, by its relative path. None matches any content.

        Without a manifest, our files are told by their content, and each has None. A damaged one is refused.
        """
        if not self._manifest.exists():
            return dict.fromkeys(migrations.written_files(self.path, self._command))
        files = read_json(self._manifest).get("files")
        if not isinstance(files, dict):
            raise InputError(
                f"{self._manifest} is damaged; delete it, and our files are told by their content."
            )
        return files

    def _is_inside(self, name: str) -> bool:
        """Return whether a relative path stays in the folder, and passes through no link."""
        path = self.path / name
        return path.resolve() == self.path.resolve() / name and path.is_relative_to(self.path)

    def _holds(self, name: str) -> bool:
        """Return whether the folder itself has a file of this name, and not just a link to one."""
        return self._is_inside(name) and (self.path / name).is_file()

    def _complete_change(self) -> None:
        """Carry out the change that `writing` has decided on, if any. The old files go before the new arrive.

        Each step can be taken again after a kill.
        """
        if self._change.is_symlink() or not self._change.exists():
            return
        stale, new = self._change / _STALE, self._change / _NEW
        if stale.exists():
            for name in filter(self._is_inside, read_json(stale)["files"]):
                if self._holds(name):  # A kill may have left only its folder.
                    (self.path / name).unlink()
                with suppress(OSError):  # The folder is not empty.
                    for parent in Path(name).parents[:-1]:
                        (self.path / parent).rmdir()
            stale.unlink()
        if new.exists():
            _move_into(new, self.path)
        shutil.rmtree(self._change)


def _move_into(source: Path, target: Path) -> None:
    """Move all that `source` holds into `target`, replacing files and merging subfolders of the same name.

    A new subfolder appears whole.
    """
    for path in list(source.iterdir()):
        place = target / path.name
        if path.is_dir() and place.is_dir() and not place.is_symlink():
            _move_into(path, place)
        else:
            os.replace(path, place)


def _manifest_hash(path: Path) -> str | None:
    """Return the hash that a manifest keeps of a file, or None for a log.

    The line ends of a file under 10 MB do not count, since git may change them. A larger one's hash is
    cached, so that weights are read only once.
    """
    if path.name.endswith(_LOGS):
        return None
    if path.stat().st_size > 10**7:
        return file_hash(path)
    return hashlib.sha256(path.read_bytes().replace(b"\r\n", b"\n")).hexdigest()


def cached(folder: Path, build: Callable[[Path], None]) -> Path:
    """Return `folder`, after `build` has filled it if it was missing or damaged.

    A second process waits for the first, and then uses its work.
    """
    if _is_intact(folder):
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not _is_intact(folder):
            if (folder / _CACHE_HASHES).exists():
                warn(f"the cache {folder} is damaged, so it is built again.")
            scratch = f".partial-{folder.name}-"
            for leftover in [folder, *folder.parent.glob(f"{scratch}*")]:
                shutil.rmtree(leftover, ignore_errors=True)
            with atomic(folder, scratch) as partial:
                partial.mkdir()
                build(partial)
                write_json(partial / _CACHE_HASHES, {"files": file_hashes(partial)})
    return folder


def _is_intact(folder: Path) -> bool:
    """Return whether a cache's files are exactly those whose hashes it stored when it was built."""
    with suppress(InputError, OSError):
        return read_json(folder / _CACHE_HASHES).get("files") == file_hashes(folder)
    return False


def file_hashes(folder: Path) -> dict[str, str]:
    """Return the SHA-256 of each file in a folder, hidden ones aside, by its relative path."""
    files = [path for path in sorted(folder.rglob("*")) if path.is_file() and not path.name.startswith(".")]
    return {path.relative_to(folder).as_posix(): file_hash(path) for path in files}
