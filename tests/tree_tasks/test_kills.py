"""Output folders and caches under links, copies, rival processes, and a kill at each write."""

import os
import random
import shutil
import threading
from itertools import count
from pathlib import Path

import pytest

from tests.tree_tasks.test_folders import visible, write
from tree_tasks import InputError
from tree_tasks.errors import InputWarning
from tree_tasks.storage.folders import OutputFolder, cached


def states_during(action, folder, scratch):
    """A copy of the folder as a kill would leave it, before each change that the action makes."""
    copies, busy = [], []

    def copying_first(function):
        def call(*args, **kwargs):
            if not busy:
                busy.append(True)
                copies.append(shutil.copytree(folder, scratch / str(len(copies)), symlinks=True))
                busy.clear()
            return function(*args, **kwargs)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "unlink", "rmdir"):
            patch.setattr(os, name, copying_first(getattr(os, name)))
        action()
    return copies


@pytest.mark.parametrize("seed", range(6))
def test_a_kill_at_any_write_leaves_the_old_files_or_the_new(tmp_path, seed):
    draw, path = random.Random(seed), tmp_path / "out"
    names = ["a", "b", "c/d", "c/e", "f/g/h", "moved/x"]
    folder, inner = OutputFolder(path, "train"), OutputFolder(path / "c" / "inner", "evaluate")
    write(folder, *draw.sample(names[:-1], 3), "moved/x")
    write(inner, "results")
    (path / "moved").rename(tmp_path / "archive")
    (path / "moved").symlink_to(tmp_path / "archive")
    shutil.copytree(path / "c", path / "c-copy")
    old, mine = visible(path), {name: "ours" for name in visible(path) if name not in folder.ours()}
    new = dict.fromkeys(draw.sample(names[:-1], 3), "new")

    def overwrite():
        with folder.writing("*") as staging:
            for name in new:
                (staging / name).parent.mkdir(parents=True, exist_ok=True)
                (staging / name).write_text("new")

    found = []
    for copy in states_during(overwrite, path, tmp_path / "kills"):
        assert len({text for name, text in visible(copy).items() if name not in mine}) < 2
        with OutputFolder(copy, "train").claim():
            assert not [each for each in copy.glob(".*") if each.is_dir()]
        assert visible(copy) in (old, mine | new)
        assert OutputFolder(copy, "train").ours() == sorted(visible(copy).keys() - mine.keys())
        found.append(visible(copy) == old)
    assert (found[0], found[-1], (tmp_path / "archive" / "x").read_text()) == (True, False, "ours")
    with pytest.raises(InputError, match="moved was not written by"):
        write(folder, "moved/x")


@pytest.mark.parametrize("text", ["{}", '{"files": []}'])
def test_a_damaged_list_is_named(tmp_path, text):
    (tmp_path / ".tree-tasks-train.json").write_text(text)
    with pytest.raises(InputError, match=r"train\.json is damaged"):
        OutputFolder(tmp_path, "train").ours()


def test_a_write_does_not_look_at_every_file_in_the_folder(tmp_path, monkeypatch):
    folder, looked = OutputFolder(tmp_path, "train"), count()
    write(folder, *(f"checkpoint-{number}/weights" for number in range(200)))
    monkeypatch.setattr(Path, "stat", lambda path, **options: (next(looked), os.stat(path, **options))[1])
    write(folder, "checkpoint-200/weights")
    folder.remove("checkpoint-0/*")
    assert next(looked) < 100


def build(folder):
    (folder / "weights").write_bytes(b"0123")


@pytest.mark.parametrize("damage", [b"0000", b"01", None])
def test_a_damaged_cache_is_built_again(tmp_path, damage):
    weights = cached(tmp_path / "key", build) / "weights"
    assert cached(tmp_path / "key", None) == tmp_path / "key"
    weights.unlink()
    if damage:
        weights.write_bytes(damage)
    with pytest.warns(InputWarning, match="key is damaged"):
        assert (cached(tmp_path / "key", build) / "weights").read_bytes() == b"0123"


def test_two_first_uses_build_once_and_a_kill_leaves_nothing_for_good(tmp_path):
    root, built, together = tmp_path / "cache", [], threading.Barrier(2)

    def use():
        together.wait()
        built.append(cached(root / "key", lambda folder: built.append(build(folder))))

    threads = [threading.Thread(target=use) for _ in range(2)]
    for method in ("start", "join"):
        for thread in threads:
            getattr(thread, method)()
    assert built == [None, root / "key", root / "key"]
    for copy in states_during(lambda: cached(root / "other", build), root, tmp_path / "kills"):
        assert (cached(copy / "other", build) / "weights").read_bytes() == b"0123"
        assert not any(any(each.iterdir()) for each in copy.glob(".partial-other-*"))
    assert not list(root.glob(".partial-*"))
