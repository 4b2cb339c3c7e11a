"""The docs against the product: their commands and programs, the reference, and every link."""

import io
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from training.options import ModelRecipe
from training.runs.settings import read_recipe
from tree_tasks.cli import COMMANDS

ROOT = Path(__file__).parents[1]
SMALL = {
    "train": "--base_steps 0 --max_steps 4 --per_device_train_batch_size 8 --eval_episodes 4 --eval_depths 2",
    "evaluate": "--episodes 4",
    "analyze": "--probes 8 --episodes 8",
}


@pytest.fixture
def run_small(cli, tmp_path, monkeypatch):
    """Run a line that begins with `tree-tasks` at a small size, in an empty folder, and return its output."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "250")

    def run(line, *, analyzes=False):
        _, command, *flags = shlex.split(re.sub(r"--step_limit \d+", "--step_limit 200", line))
        if "--stored" not in flags:
            flags += SMALL.get(command, "").split()
        if command == "train":
            flags += ["--analyze", analyzes]
        status, out, error = cli(command, *flags)
        assert status == 0, (line, error)
        return out

    return run


def test_the_tutorials_commands_run_in_order(run_small, monkeypatch):
    text = (ROOT / "docs" / "tutorial.md").read_text()
    monkeypatch.setattr("sys.stdin", io.StringIO("1\nup\n1\n"))
    for block in re.findall(r"```bash\n(.*?)```", text, re.S):
        for line in block.splitlines():
            assert line.startswith("tree-tasks ")
            run_small(line)
    named = re.findall(r"`(runs/[\w/.-]+)`", text)
    assert [path for path in named if not Path(path).exists()] == [] != named


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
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


README = PAGES[0].read_text()


def test_the_readmes_commands_run_and_print_the_columns_that_it_shows(run_small):
    blocks = re.findall(r"```console\n(.*?)```", README, re.S)
    commands = [command for block in blocks for command in block.split("$ ")[1:]]
    assert len(commands) == 4
    for command in commands:
        line, _, shown = command.partition("\n")
        has_verdict = "Verdict:" in shown
        out = run_small(line, analyzes=has_verdict)
        titles = re.split(r" {2,}", shown.partition("\n")[0].strip())
        assert [title for title in titles if title not in out] == [], out
        assert ("Verdict:" in out) == has_verdict


@pytest.mark.parametrize("target", re.findall(r"^make (\w+)", README, re.M))
def test_the_readmes_make_targets_run(target, tmp_path):
    """They use the environment of this test, which `make install` has made."""
    arguments, expected = {
        "train": (f"{SMALL['train']} --analyze false --output_dir {tmp_path}", "The agent is in"),
        "test": ("-n 0 --noconftest tests/test_layout.py -k no_two_classes", "1 passed"),
    }[target]
    variables = [f"BIN={Path(sys.executable).parent}", f"ARGS={arguments}"]
    command = ["make", "-C", ROOT, "--old-file=.venv/installed", target, *variables]
    assert expected in subprocess.check_output(command, text=True)


def test_the_changelog_begins_with_the_packages_version():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert re.findall(r"^## (.+)", (ROOT / "CHANGELOG.md").read_text(), re.M)[0] == version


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


@pytest.mark.parametrize(
    "page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda path: str(path.relative_to(ROOT))
)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.+)$", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
