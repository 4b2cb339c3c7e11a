"""Tasks as people really save them: encodings, compression, other tools' exports and dataset folders."""

import bz2
import gzip
import json
import lzma

import pytest
from datasets import Dataset, DatasetDict
from hypothesis import given
from hypothesis import strategies as st

from tree_tasks import InputError, read_tasks, task_from_record
from tree_tasks.errors import InputWarning


def tree(depth, name="é", key="name"):
    children = [tree(depth - 1, name + side, key) for side in "ab"] if depth else []
    return {key: name} | ({"children": children} if depth else {})


def record(depth, key="name"):
    return {"tree": tree(depth, key=key), "goal": "é" + "b" * depth}


def lines(*depths):
    return "".join(json.dumps(record(depth), ensure_ascii=False) + "\n" for depth in depths)


def tasks(*depths):
    return [task_from_record(record(depth)) for depth in depths]


PACKERS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lzma.compress}


@given(
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]),
    newline=st.sampled_from(["\n", "\r\n", "\r", "\n\n"]),
    packing=st.sampled_from(list(PACKERS)),
    case=st.sampled_from([str.lower, str.upper]),
    stem=st.sampled_from(["trees", "a [1]", "a*b", "x::y", "v1.2"]),
)
def test_any_way_of_saving_gives_the_same_tasks(tmp_path_factory, encoding, newline, packing, case, stem):
    path = tmp_path_factory.mktemp("saved") / case(f"{stem}.jsonl{packing}")
    path.write_bytes(PACKERS[packing](lines(1, 2).replace("\n", newline).encode(encoding)))
    assert list(read_tasks(path)) == tasks(1, 2)


def test_networkx_names_its_nodes_by_id():
    exported = record(2, key="id")
    assert task_from_record(exported) == tasks(2)[0]
    assert task_from_record(exported["tree"] | {"goal": exported["goal"]}) == tasks(2)[0]


@pytest.mark.parametrize(
    ("old", "new", "named"),
    [
        ('"éa", "children"', '"éa", "Children"', "Children"),
        ('"éa", "children"', '"éa", "childs"', "childs"),
        ('"éa", "children"', '"éa", "children": [], "children "', "children "),
        ('"éa", "children"', '"éa", "children": [], "children"', 'children" is given twice'),
        ('"goal"', '"goal-prior": [0.9, 0.1], "goal"', "goal-prior"),
        ('"goal"', '"goalPrior": [0.9, 0.1], "goal"', "goalPrior"),
        ('"goal"', '"prior": [0.9, 0.1], "goal"', "prior"),
        ('"goal"', '"goal": "éaa", "goal"', 'goal" is given twice'),
        ('"goal"', '"Goal"', "Goal"),
    ],
)
def test_a_key_that_would_be_misread_is_named(tmp_path, old, new, named):
    (tmp_path / "t.json").write_text(lines(2).replace(old, new), "utf-8")
    with pytest.raises(InputError, match=f'line 1: the key "{named}'):
        list(read_tasks(tmp_path / "t.json"))


def test_unrelated_keys_stay_allowed_even_if_they_look_alike():
    extra = record(1) | {"goal_path": [2], "goals": 1, "id": 7, "trees": 3, "scores": [0.5]}
    extra["tree"]["children"][0] |= {"n_children": 0, "child": 1, "id": 9}
    assert task_from_record(extra) == tasks(1)[0]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("trees.xlsx", b"PK\x03\x04\xff\xfe\x80", "read from JSON or JSON Lines"),
        ("cut.jsonl.gz", gzip.compress(lines(3).encode())[:-20], "cannot read"),
        ("cut.parquet", b"PAR1", "cannot open"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_formats_and_damage_are_named(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InputError, match=cause):
        list(read_tasks(tmp_path / name))


@pytest.mark.parametrize("name", ["data [v1]", "what?*", "a::b"])
def test_a_folder_gives_what_its_files_give_one_by_one(tmp_path, name):
    (folder := tmp_path / name).mkdir()
    (folder / "test-0.jsonl").write_text(lines(1), "utf-8")
    (folder / "test-1.JSONL").write_text(lines(3), "utf-16")
    (folder / "train.jsonl").write_text(lines(2), "utf-8")
    assert list(read_tasks(folder)) == tasks(1, 3)
    assert list(read_tasks(folder, split="train")) == tasks(2)


def test_parquet_and_saved_datasets_under_odd_names(tmp_path):
    dataset, folder = Dataset.from_list([record(1), record(3)]), tmp_path / "data [v1]"
    dataset.to_parquet(tmp_path / "made.parquet")
    DatasetDict(test=dataset).save_to_disk(tmp_path / "saved")
    folder.mkdir()
    (tmp_path / "made.parquet").rename(folder / "TEST.PARQUET")
    assert list(read_tasks(folder / "TEST.PARQUET")) == tasks(1, 3)
    assert list(read_tasks((tmp_path / "saved").rename(tmp_path / "saved [2]"))) == tasks(1, 3)


def test_a_missing_split_is_named_and_held_out_tasks_are_never_trained_on():
    with pytest.warns(InputWarning, match="no test split, so its only one, train"):
        assert list(read_tasks({"train": [record(1)]})) == tasks(1)
    with pytest.raises(InputError, match="no train split, only test"):
        list(read_tasks({"test": [record(1)]}, split="train"))
