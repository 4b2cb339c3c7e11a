"""The docs against the product: the tutorial's commands, the reference, and every link."""

import io
import re
import shlex
from pathlib import Path
from pkgutil import resolve_name

import pytest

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


def test_the_reference_has_every_public_name_and_no_other():
    sections = re.split(r"^## `([\w.]+)`$", (ROOT / "docs" / "reference.md").read_text(), flags=re.M)[1:]
    assert sections[::2] == ["tree_tasks", "agents", "agents.circuits", "training", "hub_cards"]
    for package, text in zip(sections[::2], sections[1::2], strict=True):
        assert sorted(re.findall(r"^\| `(\w+)`", text, re.M)) == sorted(resolve_name(package).__all__)


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name
)
def test_every_link_leads_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.+)$", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
