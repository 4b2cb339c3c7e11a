"""A folder of Python source gives what its author would call their source, and says what it drops."""

import subprocess

import pytest

from tests.tree_tasks.test_queries import goals
from tree_tasks import TaskFamily, read_tasks, task_from_record, task_record, write_tasks
from tree_tasks.errors import InputWarning

pytestmark = pytest.mark.filterwarnings("error::tree_tasks.errors.InputWarning")
CART = 'def add():\n    """Put an item in the cart."""\n'
CLEAN = {"Put an item in the cart.": "carts/cart.py/add"}


def write(folder, files):
    for name, text in ({"carts/cart.py": CART} | files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, "utf-8")
    return folder


def git(folder, command):
    subprocess.run(["git", *command.split()], cwd=folder, check=True, capture_output=True)


@pytest.mark.parametrize(
    "files",
    [
        {"build/lib/carts/cart.py": CART},
        {"libs/carts/dist/carts-1.0/cart.py": CART},
        {".gitignore": "/out/\n", "out/cart.py": CART},
        {"carts/.gitignore": "*.py\n!cart.py\n", "carts/café_pb2.py": CART},
        {"train_config.json": '{"learning_rate": 0.001}', "data/dataset_info.json": "{}"},
        {"data/train.jsonl": '{"text": "a"}\n', "test.json": "// no JSON", "dev.json": "[1]"},
        {"README.md": "", "tests/fixture.parquet": ""},
    ],
)
def test_what_lies_beside_the_source_changes_nothing(tmp_path, files):
    assert goals(read_tasks(write(tmp_path, files))) == CLEAN


def test_a_package_called_build_is_source(tmp_path):
    write(tmp_path, {"build/__init__.py": '"Make wheels."'})
    assert goals(read_tasks(tmp_path)) == CLEAN | {"Make wheels.": "build"}


def test_a_repository_decides_only_where_it_tracks_files(tmp_path):
    write(tmp_path / "src", {"old/cart.py": CART, "lib/tax.py": '"Add the tax."'})
    write(tmp_path / "installed", {"lib/tax.py": '"Add the tax."'})
    (tmp_path / ".gitignore").write_text("old/\nlib/\ninstalled/\n")
    git(tmp_path, "init")
    git(tmp_path, "add --force src/carts src/lib")
    for folder in ("src", "installed"):
        assert goals(read_tasks(tmp_path / folder)) == CLEAN | {"Add the tax.": "lib/tax.py"}


def test_a_linked_module_is_read_once(tmp_path):
    write(tmp_path, {".store/tax.py": '"Add the tax."'})
    for link, target in {"a.py": "carts/cart.py", "z.py": "carts/cart.py", "tax.py": ".store/tax.py"}.items():
        (tmp_path / link).symlink_to(target)
    assert goals(read_tasks(tmp_path)) == CLEAN | {"Add the tax.": "tax.py"}


def test_a_folder_whose_splits_hold_tasks_is_a_dataset(tmp_path):
    task = TaskFamily(1).task(0, 0)
    write_tasks(write(tmp_path, {}) / "data" / "test.jsonl", [task])
    assert list(read_tasks(tmp_path)) == [task]


def test_dropped_queries_are_counted(tmp_path):
    write(tmp_path, {"a.py": '"The same."', "b.py": '"The same. Or not."'})
    with pytest.warns(InputWarning, match="2 of the 3 queries .* dropped, since .* the same sentence"):
        assert goals(read_tasks(tmp_path)) == CLEAN


ODD = {
    "odd branches.py": "if a: pass\n" + "elif a: pass\n" * 12_000,
    "odd name.py": f"def {'f' * 300}(): 'Be long.'",
    "odd width.py": "".join(f"def f{number}(): 0\n" for number in range(10_001)),
    "odd table.py": "x = [" + "1," * 600_000 + "]",
    "odd\x1b.py": "",
}


@pytest.mark.parametrize("name", ODD)
def test_an_odd_file_is_named_and_the_others_are_read(tmp_path, name):
    with pytest.warns(InputWarning, match=f"{name} cannot be parsed"):
        assert goals(read_tasks(write(tmp_path, {name: ODD[name]}))) == CLEAN


@pytest.mark.parametrize(
    "code",
    [
        "match x:\n case 1:\n  class C:\n   def f(): 'Do it.'",
        "try:\n class C:\n  def f(): 'Do it.'\nexcept* OSError:\n class C: pass",
        "if x:\n class C: 'A stand-in.'\nelse:\n class C:\n  def f(): 'Do it.'",
    ],
)
def test_the_real_definition_is_found(tmp_path, code):
    assert goals(read_tasks(write(tmp_path, {"m.py": code}))) == CLEAN | {"Do it.": "m.py/C/f"}


@pytest.mark.parametrize(
    ("docstring", "query"),
    [
        ("\nshop.prices\n~~~~~~~~~~~\n\nWork out the tax. Or not.", "Work out the tax."),
        ("\n=====\nCarts\n=====\n\nHold the choice.\n", "Hold the choice."),
        ("Carts\n=====\n\n:copyright: us", "Carts"),
        ("===== Carts =====", "Carts"),
        ("# Carts\n\nHold the choice.", "Hold the choice."),
        ("Compare HTTP vs. HTTPS. Then stop.", "Compare HTTP vs. HTTPS."),
        ("Greet \U0001f469\u200d\U0001f4bb and a\u200cb.", "Greet \U0001f469\u200d\U0001f4bb and a\u200cb."),
        ("Ring\a twice.", "Ring twice."),
        pytest.param("x" * 3000, "x" * 2000, id="long"),
    ],
)
def test_a_query_is_the_first_sentence(tmp_path, docstring, query):
    tasks = list(read_tasks(write(tmp_path, {"m.py": repr(docstring)})))
    assert goals(tasks) == CLEAN | {query: "m.py"}
    assert [task_from_record(task_record(task)) for task in tasks] == tasks
