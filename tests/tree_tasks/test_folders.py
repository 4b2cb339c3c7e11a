import json
import shutil
from collections import namedtuple

import pytest

from tree_tasks import InputError
from tree_tasks.errors import InputWarning
from tree_tasks.storage.folders import OutputFolder


def write(folder, *names, replaces=()):
    with folder.writing(*replaces) as staging:
        for name in names:
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).write_text("ours")


def write_card(folder, text):
    with folder.writing() as staging:
        (staging / "README.md").write_text(text)


def visible(path):
    files = (file for file in path.rglob("*") if file.is_file() and "/.tree-tasks-" not in file.as_posix())
    return {file.relative_to(path).as_posix(): file.read_text() for file in files}


def test_only_listed_files_are_replaced_or_removed(tmp_path):
    folder = OutputFolder(tmp_path, "train")
    write(folder, "a/x", "b/x", "old")
    (tmp_path / "a" / "notes").write_text("mine")
    with pytest.raises(InputError, match="notes was not written by"):
        write(folder, "new", "a/notes", replaces=["*"])
    assert set(visible(tmp_path)) == {"a/x", "a/notes", "b/x", "old"}
    write(folder, "new", replaces=["*"])
    assert visible(tmp_path) == {"a/notes": "mine", "new": "ours"}
    assert not (tmp_path / "b").exists()


def test_a_name_is_the_users_again_once_we_removed_our_file(tmp_path):
    folder = OutputFolder(tmp_path, "analyze")
    write(folder, "figure")
    folder.remove()
    (tmp_path / "figure").write_text("mine")
    folder.remove()
    assert visible(tmp_path) == {"figure": "mine"}


@pytest.mark.parametrize("size", [4, 10**7 + 1])
def test_a_file_that_has_changed_is_the_users(tmp_path, size):
    folder = OutputFolder(tmp_path, "train")
    with folder.writing() as staging:
        (staging / "weights").write_bytes(bytes(size))
    assert folder.ours() == ["weights"]
    (tmp_path / "weights").write_bytes(b"1" * size)
    folder.remove()
    assert (folder.ours(), folder.written()) == ([], ["weights"])
    with pytest.raises(InputError, match="weights was edited"):
        write(folder, "weights")


def test_a_log_stays_ours_as_it_grows_and_only_while_it_lasts(tmp_path):
    folder = OutputFolder(tmp_path, "evaluate")
    for _ in range(2):
        with folder.append("a.jsonl") as file:
            file.write("line\n")
    assert (folder.ours(), visible(tmp_path)) == (["a.jsonl"], {"a.jsonl": "line\nline\n"})
    (tmp_path / "a.jsonl").unlink()
    write(folder, "other")
    (tmp_path / "a.jsonl").write_text("mine")
    with pytest.raises(InputError, match="was not written by"):
        folder.append("a.jsonl")


def test_a_list_cannot_reach_outside_its_folder(tmp_path):
    folder = OutputFolder(tmp_path / "run", "train")
    write(folder, "x")
    (tmp_path / "secret").write_text("mine")
    listed = {"files": {"../secret": None, str(tmp_path / "secret"): None}}
    (folder.path / ".tree-tasks-train.json").write_text(json.dumps(listed))
    folder.remove()
    assert (tmp_path / "secret").exists()


def test_an_edited_card_is_kept_and_the_new_one_goes_beside_it(tmp_path):
    folder = OutputFolder(tmp_path, "train")
    write_card(folder, "first\n")
    (tmp_path / "README.md").write_bytes(b"first\r\n")  # As git may check it out.
    write_card(folder, "second")
    assert visible(tmp_path) == {"README.md": "second"}
    (tmp_path / "README.md").write_text("second, edited")
    folder.remove()
    with pytest.warns(InputWarning, match="README.md is yours"):
        write_card(folder, "third")
    assert visible(tmp_path) == {"README.md": "second, edited", "README.new.md": "third"}


def test_a_folder_has_one_writer_who_clears_what_a_kill_left(tmp_path):
    folder = OutputFolder(tmp_path, "dataset")
    leftovers = [tmp_path / ".tree-tasks-dataset-partial-x"]
    for leftover in [*leftovers, tmp_path / ".partial-mine"]:
        leftover.mkdir(parents=True)
        (leftover / "train.parquet").write_text("PAR1")
    with folder.claim(), pytest.raises(InputError, match="another process"), folder.claim():
        pass
    assert not any(leftover.exists() for leftover in leftovers)
    assert visible(tmp_path) == {".partial-mine/train.parquet": "PAR1"}


def test_a_full_disk_is_named_whatever_the_library_calls_it(tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(0))
    with pytest.raises(OSError, match="No space left"), OutputFolder(tmp_path, "train").writing():
        raise RuntimeError("unexpected pos 64 vs 0")
