"""A format-1 run of a pretrained-style model. Its recipe names the model by a relative path."""

import json
import shutil
from pathlib import Path

import pytest

from hub_cards import push
from hub_cards.cards import model_card
from tests.support.models import transcripts
from tests.test_users_files import quick_runs  # noqa: F401

pytestmark = pytest.mark.usefixtures("quick_runs")
QUICK = ["--eval_episodes", 0, "--analyze", "false"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "stored"))
    return Path("pretrained-run")


def test_it_plays_the_games_that_it_played(run, cli):
    assert cli("evaluate", "--model", run, "--depths", 1, "--episodes", 2, "--output_dir", "again")[0] == 0
    assert transcripts("again") == transcripts(run / "evaluation", "dfs", "random")


def test_it_trains_on_with_its_own_settings(run, cli):
    before = json.loads((run / "run.json").read_text())["recipe"]
    assert cli("train", "--resume_from_checkpoint", run, "--max_steps", 6, *QUICK)[0] == 0
    after = json.loads((run / "run.json").read_text())
    assert after["recipe"].items() >= (before | {"max_steps": 6}).items()
    assert after["episodes"] == 96
    assert "for 96 episodes" in (run / "README.new.md").read_text()


def test_a_stored_analysis_goes_on_the_card(run, cli):
    shutil.move("analysis", run / "analysis")
    (run / "README.md").unlink()
    status, out, _ = cli("push", run, "--repo_id", "user/old", "--dry_run")
    assert (status, "analysis/circuit.json" in out) == (0, True)
    assert "## Search circuit: " in model_card(run)


def test_its_card_may_have_been_edited_so_it_goes_up_as_it_is(run, hub):
    (run / "README.md").write_text(edited := (run / "README.md").read_text() + "A remark.")
    push(run, "tester/old")
    assert hub.repos["model", "tester/old"].files["README.md"].decode().endswith(edited[-100:])
