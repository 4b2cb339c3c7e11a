"""What releases store beyond the first folder of format 1. Samples are added, and never edited."""

import json
import shutil
from pathlib import Path

import pytest

from agents import evaluate
from agents.evaluation.transcripts import read_episodes
from hub_cards import push
from hub_cards.cards import model_card
from tests.support.models import transcripts
from tests.test_users_files import quick_runs  # noqa: F401
from tree_tasks import task_from_record

pytestmark = pytest.mark.usefixtures("quick_runs")
RUNS = ("paper-run", "chat-run", "single-token-run", "imitation-run")


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    """Recipes name their starting models by relative paths."""
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("samples"), tmp_path / "samples"))


def games(folder):
    return transcripts(folder, "dfs", "random")


@pytest.mark.parametrize("run", RUNS)
def test_an_agent_plays_the_games_that_it_played_and_can_be_published(run):
    pool = json.loads(Path(run, "run.json").read_text())["recipe"]["name_pool"]
    evaluate(run, "again", depths=[1], episodes=2, name_pool=pool, quiet=True)
    assert games("again") == games(f"{run}/evaluation")
    assert "evaluation/results.json" in push(run, "user/old", dry_run=True).files


@pytest.mark.parametrize("run", RUNS[:3])
def test_a_run_trains_on_and_renews_its_card(cli, run):
    card = Path(run, "README.md").read_text()
    flags = "--max_steps 4 --eval_episodes 0 --analyze false".split()
    assert cli("train", "--resume_from_checkpoint", run, *flags)[0] == 0
    assert json.loads(Path(run, "run.json").read_text())["steps"] == 4
    assert Path(run, "README.md").read_text() != card


@pytest.mark.parametrize(
    "path",
    sorted(Path(__file__).parent.rglob("transcripts.jsonl")),
    ids=lambda path: "/".join(path.parts[-3:-1]),
)
def test_every_stored_episode_reads_as_it_was_written(path):
    lines = map(json.loads, path.read_text().splitlines())
    for line, played in zip(lines, read_episodes(path.parent), strict=True):
        assert played.record["actions"] == line["actions"]
        if "task" in line:
            assert played.task == task_from_record(line["task"])
            assert played.transcript == line["transcript"]


def test_an_analysis_of_sets_goes_on_the_card():
    assert "## Search circuit: " in model_card(Path("paper-run"))


def test_a_playground_can_be_published():
    assert "index.html" in push("playground", "user/old", dry_run=True).files
