"""The docs against the product: the tutorial's commands, the reference, and every link."""

import io
import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

from training.options import ModelRecipe
from training.runs.settings import read_recipe
from tree_tasks.cli import COMMANDS

ROOT = Path(__file__).parents[1]
SHORTER = {
    "train": "--base_steps 0 --max_steps 4 --per_device_train_batch_size 8 "
    "--eval_episodes 4 --eval_depths 1 --analyze false",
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
    if not re.search("openenv", code)  # It needs a server, and tests/tree_tasks has one.
]


@pytest.mark.parametrize("code", PROGRAMS)
def test_the_docs_programs_run(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    smaller = re.sub(r"(max_steps|episodes)=\d+", r"\1=4", code)
    smaller = smaller.replace('"runs/constructed"', '"runs/constructed", depth=2, probes=8, episodes=4')
    smaller = smaller.replace("base_model(", "base_model(ModelRecipe(base_steps=0, max_positions=256), ")
    exec(smaller, names := {"ModelRecipe": ModelRecipe})
    assert len(names) > 2


def test_the_readmes_commands_run_and_print_what_it_shows(cli, tiny_lm, tiny_encoder, tmp_path, monkeypatch):
    text = PAGES[0].read_text()
    shutil.copytree(ROOT / "tree_tasks" / "storage", tmp_path / "storage")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("agents.policies.encoder.DEFAULT_ENCODER", tiny_encoder)
    shorter = SHORTER | {"train": SHORTER["train"].replace("--analyze false", "--eval_depths 2")}
    headings = ("Trees Games Agent .*Verdict", "Horizon .*more than 128", "Leaves reached, in order:")
    for block, heading in zip(
        re.findall(r"```console\n\$ tree-tasks (.*?)```", text, re.S), headings, strict=True
    ):
        line, _, shown = block.partition("\n")
        command, *flags = shlex.split(re.sub(r"HuggingFaceTB/\S+", tiny_lm("llama", "smollm2"), line))
        status, out, error = cli(command, *flags, *shorter.get(command, "").split())
        assert status == 0, (line, error)
        assert all(re.search(heading, " ".join(each.split())) for each in (shown, out)), out
    for target in re.findall(r"^make (\w+)", text, re.M):  # Each runs a command that is tested on its own.
        planned = subprocess.check_output(["make", "-n", "-C", ROOT, target], text=True)
        assert {"train": "training/ppo.py", "test": "pytest"}[target] in planned


def test_every_flag_and_recipe_that_the_docs_show_exists(cli, capsys):
    text = "".join(page.read_text() for page in PAGES if page.name != "reference.md").replace("\\\n", " ")
    for command in COMMANDS:
        shown = " ".join(re.findall(rf"tree-tasks {command} ([^\n`#]*)", text))
        with pytest.raises(SystemExit):
            cli(command, "--help_all" if command == "train" else "--help")
        assert set(re.findall(r"--\w+", shown)) <= set(re.findall(r"--\w+", capsys.readouterr().out)), command
    assert all(map(read_recipe, set(re.findall(r"--config ([a-z][\w-]+)[ `\n]", text))))


def test_the_reference_follows_from_the_code():
    lines = runpy.run_path(ROOT / "docs" / "reference.py")["lines"]
    assert (ROOT / "docs" / "reference.md").read_text().split() == " ".join(lines()).split()


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda path: path.name)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.+)$", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
