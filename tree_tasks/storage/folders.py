"""Output folders. This is the only code that replaces or removes a file in one."""

import errno
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TextIO

from filelock import FileLock, Timeout

from tree_tasks.errors import InputError, warn
from tree_tasks.storage import format_1
from tree_tasks.storage.files import read_json, write_json

CARD_FILE = "README.md"
SPARE_CARD_FILE = "README.new.md"
"""Where a card goes when README.md is the user's."""


class OutputFolder:
    """What one command has written to a folder. Every other file there is the user's.

    The list is `.tree-tasks-COMMAND.json`. It has a hash for each card, since an edited card is
    the user's too. Patterns are those of `fnmatch`, on paths relative to the folder.
    """

    def __init__(self, path: str | os.PathLike[str], command: str) -> None:
        self.path, self._command = Path(path).expanduser(), command
        self._prefix = f".tree-tasks-{command}"
        self._list = self.path / f"{self._prefix}.json"
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"output_dir {self.path} is a file; give a folder.")

    def ours(self, *patterns: str) -> list[str]:
        return sorted(
            name
            for name, digest in self._listed().items()
            if any(fnmatchcase(name, pattern) for pattern in patterns or ["*"])
            and not (Path(name).anchor or ".." in Path(name).parts)
            and (self.path / name).is_file()
            and not (self.path / name).is_symlink()
            and (digest is None or digest == _digest((self.path / name).read_bytes()))
        )

    def require_free(self, *names: str) -> None:
        """Refuse if writing these files would replace one of the user's."""
        ours = self.ours()
        for name in names:
            files = [folder for folder in Path(name).parents if (self.path / folder).is_file()]
            if files or (os.path.lexists(self.path / name) and name not in ours):
                raise InputError(
                    f"{self.path / (files[0] if files else name)} was not written by tree-tasks "
                    f"{self._command}, and is in the way; move it, or choose another output_dir."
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
            yield

    @contextmanager
    def writing(self, *replaces: str, over_any: bool = False) -> Iterator[Path]:
        """Yield an empty folder. On success its files move here, and ours that match `replaces` go.

        `over_any` is for a program's own call to save, which replaces files as `save_pretrained` does.
        """
        self.path.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.path, prefix=f"{self._prefix}-partial-") as scratch:
            staging = Path(scratch)
            try:
                yield staging
            except Exception as error:  # torch, safetensors and tokenizers each disguise a full disk.
                if shutil.disk_usage(staging).free < 2**20 or os.strerror(errno.ENOSPC) in str(error):
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self.path)) from error
                raise
            names = [path.relative_to(staging).as_posix() for path in staging.rglob("*") if path.is_file()]
            self.require_free(*() if over_any else names)
            stale = set(self.ours(*replaces) if replaces else ()) - set(names)
            self._record(dict.fromkeys(names))
            _move_into(staging, self.path)
            self._delete(sorted(stale))

    def append(self, name: str) -> TextIO:
        self.require_free(name)
        self._record({name: None})
        return (self.path / name).open("a", encoding="utf-8")

    def remove(self, *patterns: str) -> None:
        """Remove our files, or those of them that match, and the folders that this leaves empty."""
        self._delete(self.ours(*patterns))

    def write_card(self, text: str) -> None:
        for name in (CARD_FILE, SPARE_CARD_FILE):
            if self.ours(name) or not os.path.lexists(self.path / name):
                with self.writing(SPARE_CARD_FILE) as staging:
                    (staging / name).write_text(text, encoding="utf-8")
                return self._record({name: _digest(text.encode())})
            warn(f"{self.path / name} is yours, and is kept; a new card goes to {SPARE_CARD_FILE}.")

    def is_unedited(self, card: str) -> bool:
        """Whether README.md is exactly this card of ours. Format 1 kept no hash to tell by."""
        path = self.path / CARD_FILE
        return path.is_file() and _digest(path.read_bytes()) == _digest(card.encode())

    def adopt_card(self, make_again: Callable[[], str]) -> None:
        """Count README.md as ours if it is what the folder's own files give."""
        with suppress(InputError, LookupError):  # Then they are damaged, and the card is kept.
            if not self.ours(CARD_FILE) and self.is_unedited(card := make_again()):
                self._record({CARD_FILE: _digest(card.encode())})

    def _listed(self) -> dict[str, str | None]:
        if self._list.exists():
            return dict(read_json(self._list)["files"])
        return dict.fromkeys(format_1.written_files(self.path, self._command))

    @contextmanager
    def _editing(self) -> Iterator[dict[str, str | None]]:
        self.path.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{self._list}.lock"):  # The jobs of a study share a folder.
            files = {name: digest for name, digest in self._listed().items() if (self.path / name).exists()}
            yield files
            write_json(self._list, {"files": files})

    def _record(self, entries: dict[str, str | None]) -> None:
        with self._editing() as files:
            files.update(entries)

    def _delete(self, names: list[str]) -> None:
        if not names:
            return
        with self._editing() as files:
            for name in names:
                (self.path / name).unlink()
                del files[name]
                with suppress(OSError):  # It is not empty.
                    for folder in Path(name).parents[:-1]:
                        (self.path / folder).rmdir()


def _move_into(source: Path, target: Path) -> None:
    """A new folder appears whole. Into one that exists, files move one by one."""
    for path in list(source.iterdir()):
        if path.is_dir() and (target / path.name).is_dir():
            _move_into(path, target / path.name)
        else:
            os.replace(path, target / path.name)


def _digest(card: bytes) -> str:
    return hashlib.sha256(card.replace(b"\r\n", b"\n")).hexdigest()
