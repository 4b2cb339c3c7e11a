"""Output folders. This is the only code that replaces or removes a file in one."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TextIO

from filelock import FileLock, Timeout

from tree_tasks.errors import InputError, warn
from tree_tasks.storage.files import naming_full_disk, read_json, write_json
from tree_tasks.storage.migrations import ownership

CARD_FILE = "README.md"
SPARE_CARD_FILE = "README.new.md"
"""Where a card goes when README.md is the user's."""


_STALE_FILE = ".stale.json"
_EDITABLE = (".md", ".tex", ".csv", ".html", ".svg")
_claimed: set[Path] = set()
"""The folders that this process is writing to."""


class OutputFolder:
    """What one command has written to a folder. Every other file there is the user's.

    The list is `.tree-tasks-COMMAND.json`. It has a hash for each card, page and table, since an edited
    one is the user's too. Patterns are those of `fnmatch`, on paths relative to the folder. Links inside
    the folder are never followed. Opening a folder completes a change that a kill cut short.
    """

    def __init__(self, path: str | os.PathLike[str], command: str) -> None:
        self.path = Path(path).expanduser()
        self._command = command
        self._prefix = f".tree-tasks-{command}"
        self._list, self._ready = self.path / f"{self._prefix}.json", self.path / f"{self._prefix}-ready"
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"output_dir {self.path} is a file; give a folder.")
        if self._ready.exists():
            with self._editing():
                pass

    @property
    def is_part_of_run(self) -> bool | None:
        """Whether it was last written by the command that owns the folder above. None if that is unknown."""
        return read_json(self._list).get("part_of_run") if self._list.exists() else None

    def ours(self, *patterns: str) -> list[str]:
        return sorted(
            name
            for name, digest in self._listed().items()
            if any(fnmatchcase(name, pattern) for pattern in patterns or ["*"])
            and self._is_ours(name, digest)
        )

    def _is_ours(self, name: str, digest: str | None = None) -> bool:
        path = self.path / name
        return (
            self._is_inside(name) and path.is_file() and (not digest or digest == _digest(path.read_bytes()))
        )

    def _is_inside(self, name: str) -> bool:
        path = self.path / name
        return path.resolve() == self.path.resolve() / name and path.is_relative_to(self.path)

    def require_free(self, *names: str) -> None:
        """Refuse if writing these files would replace one of the user's, or go through a link."""
        listed = self._listed()
        for name in names:
            folders = [self.path / each for each in Path(name).parents[:-1]]
            in_the_way = [each for each in folders if each.is_file() or each.is_symlink()]
            if os.path.lexists(self.path / name) and not (
                name in listed and self._is_ours(name, listed[name])
            ):
                in_the_way.append(self.path / name)
            if in_the_way:
                is_edited = bool(listed.get(name)) and in_the_way[0] == self.path / name
                cause = "was edited" if is_edited else f"was not written by tree-tasks {self._command}"
                raise InputError(
                    f"{in_the_way[0]} {cause}, and is in the way; move it, or choose another output_dir."
                )

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Create the folder, keep other processes out meanwhile, and clear what a kill left."""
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
            self.remove(".partial-*")
            if gone := [name for name in self._listed() if not (self.path / name).exists()]:
                self._delete(gone)  # A file that comes to have such a name is the user's.
            _claimed.add(self.path.resolve())
            try:
                yield
            finally:
                _claimed.discard(self.path.resolve())

    @contextmanager
    def writing(self, *replaces: str, over_any: bool = False, also: Sequence[str] = ()) -> Iterator[Path]:
        """Yield an empty folder. On success, ours that match `replaces` go, and its files move here.

        One rename decides whether all of that happens, and no new file arrives before the old ones are gone.
        `also` names further files that go. `over_any` is for a program's own call to save, which
        replaces files as `save_pretrained` does.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.path, prefix=f"{self._prefix}-partial-") as scratch:
            (staging := Path(scratch, "new")).mkdir()
            with naming_full_disk(self.path):
                yield staging
            names = [path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file()]
            self.require_free(*() if over_any else names)
            digests = {
                name: _digest((staging / name).read_bytes()) if name.endswith(_EDITABLE) else None
                for name in names
            }
            write_json(
                Path(scratch, _STALE_FILE), {"files": [*(self.ours(*replaces) if replaces else ()), *also]}
            )
            with self._editing(writes=True) as files:
                files.update(digests)
                self._save_list(files, writes=True)
                os.replace(scratch, self._ready)

    def append(self, name: str) -> TextIO:
        self.require_free(name)
        self._record({name: None})
        return (self.path / name).open("a", encoding="utf-8")

    def contents(self) -> list[str]:
        """Our files and their list, as the folder above names them."""
        return [f"{self.path.name}/{name}" for name in (*self.ours(), self._list.name)]

    def remove(self, *patterns: str) -> None:
        """Remove our files, or those of them that match, and the folders that this leaves empty."""
        self._delete(self.ours(*patterns))

    def write_card(self, text: str) -> None:
        for name in (CARD_FILE, SPARE_CARD_FILE):
            if self.ours(name) or not os.path.lexists(self.path / name):
                with self.writing(SPARE_CARD_FILE) as staging:
                    (staging / name).write_text(text, encoding="utf-8")
                return
            warn(f"{self.path / name} is yours, and is kept; a new card goes to {SPARE_CARD_FILE}.")

    def _listed(self) -> dict[str, str | None]:
        if not self._list.exists():
            return dict.fromkeys(ownership.written_files(self.path, self._command))
        if not isinstance(files := read_json(self._list).get("files"), dict):
            raise InputError(f"{self._list} is damaged; delete it, and our files are told by their content.")
        return files

    def _save_list(self, files: dict[str, str | None], *, writes: bool) -> None:
        part_of_run = self.path.resolve().parent in _claimed if writes else self.is_part_of_run
        write_json(
            self._list, {"files": files, "part_of_run": part_of_run}, scratch=f"{self._prefix}-partial-"
        )

    @contextmanager
    def _editing(self, *, writes: bool = False) -> Iterator[dict[str, str | None]]:
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{self._list}.lock"):  # The jobs of a study share a folder.
            files = self._listed()
            self._complete(files)
            yield files
            self._complete(files)
            self._save_list(files, writes=writes)

    def _complete(self, files: dict[str, str | None]) -> None:
        """Carry out the change that `writing` has decided on. Each step can be taken again after a kill."""
        if self._ready.is_symlink() or not self._ready.exists():
            return
        stale, new = self._ready / _STALE_FILE, self._ready / "new"
        if stale.exists():
            names = read_json(stale)["files"]
            self._unlink(names)
            for name in names:
                if not (new / name).exists():
                    files.pop(name, None)
            stale.unlink()
        if new.exists():
            _move_into(new, self.path)
        shutil.rmtree(self._ready)

    def _record(self, entries: dict[str, str | None]) -> None:
        with self._editing(writes=True) as files:
            files.update(entries)

    def _delete(self, names: list[str]) -> None:
        if names:
            with self._editing() as files:
                self._unlink(names)
                for name in names:
                    files.pop(name, None)

    def _unlink(self, names: list[str]) -> None:
        for name in filter(self._is_inside, names):
            if (self.path / name).is_file():  # A kill may have left only its folder.
                (self.path / name).unlink()
            with suppress(OSError):  # It is not empty.
                for folder in Path(name).parents[:-1]:
                    (self.path / folder).rmdir()


def _move_into(source: Path, target: Path) -> None:
    """A new folder appears whole. Into one that exists, files move one by one."""
    for path in list(source.iterdir()):
        if path.is_dir() and (target / path.name).is_dir() and not (target / path.name).is_symlink():
            _move_into(path, target / path.name)
        else:
            os.replace(path, target / path.name)


def _digest(card: bytes) -> str:
    return hashlib.sha256(card.replace(b"\r\n", b"\n")).hexdigest()
