"""Stored data keeps opening. Each format-N folder was written by a release, and is never edited."""

import json
import shutil
from pathlib import Path

import pytest

from agents import evaluate
from agents.evaluation.results import read_results
from hub_cards import push
from tests.support.models import transcripts
from tests.test_users_files import quick_runs  # noqa: F401
from tree_tasks import TaskFamily, read_tasks

pytestmark = pytest.mark.usefixtures("quick_runs")


@pytest.fixture(params=sorted(Path(__file__).parent.glob("format-*")), ids=lambda folder: folder.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path / "stored")


def test_task_files_and_datasets_hold_the_same_tasks(stored):
    skewed, irregular = TaskFamily(2, shape="full", goal_prior=[0.3, 0.1, 0.6]), TaskFamily(2, shape="full")
    assert list(read_tasks(stored / "tasks.jsonl")) == [skewed.task(0, index) for index in range(3)]
    assert list(read_tasks(stored / "dataset")) == [irregular.task(0, index, "test") for index in range(3)]


def test_an_evaluation_continues_with_its_own_episodes(stored):
    folder = stored / "evaluation"
    (before,), played = read_results(folder)["rows"], transcripts(folder)
    (row,) = evaluate("dfs", folder, depths=[2], episodes=3, quiet=True)["rows"]
    assert row.items() >= (before | {"trees_fingerprint": row["trees_fingerprint"]}).items()
    assert transcripts(folder) == played


def test_a_killed_evaluation_plays_only_what_it_lacks_and_can_grow(stored):
    file = stored / "evaluation" / "transcripts.jsonl"
    file.write_text("".join(file.read_text().splitlines(True)[:2]))  # The first task ended last.
    (file.parent / "results.json").unlink()
    kept = transcripts(file.parent)
    (row,) = evaluate("dfs", file.parent, depths=[2], episodes=5, quiet=True)["rows"]
    assert (row["episodes"], transcripts(file.parent)[1:3]) == (5, kept)


def test_a_run_plays_and_trains_on(stored, cli, tmp_path):
    run = stored / "run"
    assert evaluate(run, tmp_path / "played", depths=[1], episodes=8, quiet=True)["rows"][0]["episodes"] == 8
    flags = ["--max_steps", 8, "--eval_episodes", 0, "--analyze", "false"]
    status, out, _ = cli("train", "--resume_from_checkpoint", run, *flags)
    assert (status, "checkpoint-4" in out) == (0, True)
    assert json.loads((run / "run.json").read_text())["episodes"] == 512


@pytest.mark.parametrize("name", ["run", "dataset", "evaluation"])
def test_folders_can_be_published(stored, name):
    assert "README.md" in push(stored / name, "user/old", dry_run=True).files
