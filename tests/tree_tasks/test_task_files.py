import json

import pytest
from datasets import Dataset, DatasetDict

from tree_tasks import InputError, TaskFamily, read_tasks, task_from_record, task_record, write_tasks
from tree_tasks.storage.files import atomic


def node(name, *children):
    return {"name": name, "children": [node(c) if isinstance(c, str) else c for c in children]}


RECORDS = [
    {"tree": node("hall", "attic", "café \U0001f469\u200d\U0001f4bb {"), "goal": "attic"},
    {"tree": node("a", node("b", "d", "e"), "c"), "goal": "e"},
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]
EXPECTED = [task_from_record(record) for record in RECORDS]


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(LINES),
        "\ufeff" + "\r\n".join(LINES) + "\r\n",
        "\n \n" + "\n\n".join(LINES) + "\n\n",
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=2),
        "\n".join(json.dumps(record, indent=1) for record in RECORDS),
        "\n".join(
            json.dumps(record | {"note": 1, "shape": "bushy", "depth": 9, "format_version": 1})
            for record in RECORDS
        ),
    ],
    ids=["plain", "bom-crlf", "blank", "array", "indented-array", "indented", "extra-keys"],
)
def test_ways_of_saving_give_the_same_tasks(tmp_path, text):
    (tmp_path / "trees.jsonl").write_bytes(text.encode())
    assert list(read_tasks(tmp_path / "trees.jsonl")) == EXPECTED
    assert [(task.depth, task.shape, task.k) for task in EXPECTED] == [(1, "perfect", 2), (2, "full", 2)]


def chain(depth):
    return (
        '{"tree": '
        + "".join(f'{{"name": "a{i}", "children": [{{"name": "b{i}"}}, ' for i in range(depth))
        + '{"name": "z"}'
        + "]}" * depth
        + ', "goal": "z"}'
    )


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"tree": node("a", "b", "b"), "goal": "b"}, "used twice"),
        ({"tree": node("a", node("b", "c"), "c"), "goal": "c"}, "the goal's path, as in a/c"),
        ({"tree": node("a", "b", "c"), "goal": "x"}, "not in the tree"),
        ({"tree": node("a", "b", "c"), "goal": "a"}, "must be a leaf"),
        ({"tree": node("a"), "goal": "a"}, "at least one"),
        ({"tree": node("a", "b\x1b[0m", "c"), "goal": "c"}, "printable"),
        ({"tree": node("a", "b", "c"), "goal": "b", "goal_prior": [1]}, "1 entries"),
        ({"tree": node("a", "b", "c"), "goal": "b", "format_version": 4}, "upgrade"),
        ({"names": ["a", "b", "c"], "parents": [-1, 2, 0], "goal": "b"}, "an earlier node"),
        ({"goal": "b"}, '"tree" is missing'),
        ('{"tree": {', "not valid JSON"),
        ("7", "must be an object"),
        pytest.param(chain(101), "limit", id="deep"),
        pytest.param(chain(5000), "limit", id="deeper-than-json"),
    ],
)
def test_errors_name_the_line(tmp_path, record, cause):
    (tmp_path / "trees.jsonl").write_text(
        f"{LINES[0]}\n\n{record if isinstance(record, str) else json.dumps(record)}\n", "utf-8"
    )
    with pytest.raises(InputError, match=f"trees.jsonl line 3: .*{cause}"):
        list(read_tasks(tmp_path / "trees.jsonl"))


def test_errors_in_an_array_name_the_line_where_the_task_starts(tmp_path):
    (tmp_path / "trees.json").write_text(f'[\n{LINES[1]},\n\n{{"goal": 1}}\n]')
    with pytest.raises(InputError, match="line 4"):
        list(read_tasks(tmp_path / "trees.json"))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "no tasks"),
        ('{"goal": "é"}'.encode("cp1252"), "UTF-8"),
        (f"[{LINES[1]},".encode(), "never closed"),
    ],
)
def test_unusable_files(tmp_path, data, cause):
    (tmp_path / "trees.jsonl").write_bytes(data)
    with pytest.raises(InputError, match=cause):
        list(read_tasks(tmp_path / "trees.jsonl"))


def test_written_tasks_and_datasets_read_back(tmp_path):
    tasks = [TaskFamily(2, shape="full", goal_prior=[0.2, 0.3, 0.5]).task(0, index) for index in range(9)]
    write_tasks(tmp_path / "out.jsonl", tasks)
    assert list(read_tasks(tmp_path / "out.jsonl")) == tasks
    dataset = Dataset.from_list(RECORDS)
    DatasetDict(test=dataset).save_to_disk(tmp_path / "saved")
    assert list(read_tasks(dataset)) == list(read_tasks(tmp_path / "saved")) == EXPECTED


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(tmp_path / "file") as partial:
        partial.write_text("new")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


def test_rows_that_repeat_a_tree_share_it():
    first, other = (TaskFamily(2).task(0, index) for index in range(2))
    tasks = [first.with_goal(1, "a", "group"), first.with_goal(5), other]
    read = list(read_tasks(map(task_record, tasks)))
    assert (read, read[0].names is read[1].names) == (tasks, True)
