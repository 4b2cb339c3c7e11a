"""The docs against the product: the tutorial's commands, the reference, and every link."""

import io
import re
import shlex
from pathlib import Path
from pkgutil import resolve_name

import pytest

from training.options import ModelRecipe
from training.runs.settings import read_recipe
from tree_tasks.cli import COMMANDS

ROOT = Path(__file__).parents[1]
SHORTER = {
    "train": "--base_steps 0 --max_steps 4 --eval_episodes 4 --eval_depths 1 --analyze false",
    "evaluate": "--episodes 4",
    "analyze": "--probes 8 --episodes 8",
}


def test_the_tutorials_commands_run_in_order(cli, tmp_path, monkeypatch):
    text = (ROOT / "docs" / "tutorial.md").read_text()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdin", io.StringIO("1\nup\n1\n"))
    for line in re.findall(r"^tree-tasks (.+)$", text, re.M):
        command, *flags = shlex.split(line)
        status, _, error = cli(command, *flags, *SHORTER.get(command, "").split())
        assert status == 0, (line, error)
    named = re.findall(r"`(runs/[\w/.-]+)`", text)
    assert [path for path in named if not Path(path).exists()] == [] != named


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PROGRAMS = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
    if not re.search("nnsight|openenv", code)  # One is not installed, and the other needs a server.
]


@pytest.mark.parametrize("code", PROGRAMS)
def test_the_docs_programs_run(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    smaller = re.sub(r"(max_steps|episodes)=\d+", r"\1=4", code)
    smaller = smaller.replace("base_model(", "base_model(ModelRecipe(base_steps=0, max_positions=256), ")
    exec(smaller, names := {"ModelRecipe": ModelRecipe})
    assert len(names) > 2


def test_the_readmes_commands_run_in_order(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tree.txt").write_text("README.md\ndocs/a.md\ndocs/b.md\n")
    shorter = SHORTER | {"dataset": "--train 2 --validation 2 --test 2"}
    for line in re.findall(r"^tree-tasks ((?!demo).+)$", PAGES[0].read_text(), re.M):
        command, *flags = shlex.split(re.sub(r"HuggingFaceTB/\S+", "random", line), comments=True)
        status, _, error = cli(command, *flags, *shorter.get(command, "").split())
        assert status == 0, (line, error)


def test_every_flag_and_recipe_that_the_docs_show_exists(cli, capsys):
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", " ")
    for command in COMMANDS:
        shown = " ".join(re.findall(rf"tree-tasks {command} ([^\n`#]*)", text))
        with pytest.raises(SystemExit):
            cli(command, "--help_all" if command == "train" else "--help")
        assert set(re.findall(r"--\w+", shown)) <= set(re.findall(r"--\w+", capsys.readouterr().out)), command
    assert all(map(read_recipe, set(re.findall(r"--config ([a-z][\w-]+)[ `\n]", text))))


def test_the_reference_has_every_public_name_and_no_other():
    sections = re.split(r"^## `([\w.]+)`$", (ROOT / "docs" / "reference.md").read_text(), flags=re.M)[1:]
    assert sections[::2] == ["tree_tasks", "agents", "agents.circuits", "training", "hub_cards"]
    for package, text in zip(sections[::2], sections[1::2], strict=True):
        assert sorted(re.findall(r"^\| `(\w+)`", text, re.M)) == sorted(resolve_name(package).__all__)


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda path: path.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.+)$", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
