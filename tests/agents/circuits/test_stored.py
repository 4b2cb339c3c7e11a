"""The page of a stored analysis is drawn from circuit.json alone."""

import subprocess
import sys
from pathlib import Path

import pytest

from agents.bundled import BUNDLED
from agents.circuits import analyze
from tree_tasks import InputError
from tree_tasks.storage.files import read_json

ROOT = Path(__file__).parents[3]
SHIPPED = sorted(BUNDLED.parent.glob("*/analysis/circuit.json"))


@pytest.fixture
def _no_figures(monkeypatch):
    """The figures are still built, but turning them into pixels is slow."""
    monkeypatch.setattr("agents.circuits.report.save", lambda _, path: path.write_bytes(b""))


def test_a_bundled_agents_page_opens_without_torch(tmp_path):
    command = ["analyze", "--model", "bundled-chat", "--stored", "--output_dir", str(tmp_path)]
    program = f"import sys, tree_tasks.cli as cli; sys.exit(cli.main({command}) or 'torch' in sys.modules)"
    printed = subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, capture_output=True)
    assert b"Verdict: found" in printed.stdout
    assert read_json(tmp_path / "circuit.json") == read_json(BUNDLED.parent / "chat/analysis/circuit.json")


@pytest.mark.usefixtures("_no_figures")
@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.parts[-3])
def test_a_shipped_analysis_has_a_game_to_step_through(path, tmp_path, page):
    analyze(path, tmp_path)
    page.goto((tmp_path / "circuit.html").as_uri())
    for step in range(int(page.get_attribute("#step", "max")) + 1):
        page.fill("#step", str(step))
    assert page.text_content("#chances") == "Ended: goal."


@pytest.mark.usefixtures("_no_figures")
@pytest.mark.parametrize("folder", ["format-1", "samples/paper-run"])
def test_an_older_analysis_opens_without_the_parts_that_it_lacks(folder, tmp_path, page):
    circuit = analyze(ROOT / "tests/released" / folder / "analysis/circuit.json", tmp_path)
    page.goto((tmp_path / "circuit.html").as_uri())
    text = page.inner_text("body")
    assert circuit["summary"][0] in text
    assert ("Where do heads look?" in text, "One game" in text) == (True, False)


@pytest.mark.usefixtures("_no_figures")
def test_a_new_analysis_gives_the_same_page_again_from_its_file(tmp_path):
    first, again = tmp_path / "first", tmp_path / "again"
    analyze("constructed", first, depth=2, probes=8, episodes=4, quiet=True)
    analyze(first / "circuit.json", again)
    assert (first / "circuit.html").read_text() == (again / "circuit.html").read_text()


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("constructed", {"stored": True}, "holds no stored analysis"),
        (BUNDLED / "config.json", {}, "holds no stored analysis"),
        ("bundled", {"stored": True, "depth": 2}, "shown as it is"),
    ],
)
def test_what_is_not_stored_is_refused(model, options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        analyze(model, tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()
