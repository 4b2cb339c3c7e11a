"""The files of format 2 and the newer kinds beside them. Samples are added, and never edited."""

import shutil
from pathlib import Path

import pytest

from agents import evaluate
from agents.evaluation.transcripts import read_episodes
from hub_cards import push
from tree_tasks import TaskFamily, read_tasks


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("samples-2"), tmp_path / "samples"))


def test_ragged_tasks_and_hierarchies_open():
    drawn, repeated = read_tasks("tasks.jsonl")
    assert drawn == TaskFamily(2, shape="ragged").task(0, 0)
    assert repeated.names == (".", "README.md", "docs", "README.md", "api.md")
    for name in ("paths.txt", "table.csv"):
        assert next(read_tasks(name)) == repeated
    assert len(list(read_tasks("dataset"))) == 2


def test_an_evaluation_grows_and_replays_nothing():
    before = list(read_episodes("evaluation"))
    results = evaluate(["dfs", "random"], "evaluation", depths=[1, 2], episodes=3, quiet=True)
    after = list(read_episodes("evaluation"))
    assert (after[: len(before)] == before, len(after), len(results["rows"])) == (True, 12, 4)


def test_a_horizon_continues_compares_and_can_be_published(cli):
    before = list(read_episodes("horizon"))
    (row,) = evaluate("random", "horizon", benchmark="horizon", episodes=1, lenient=False, quiet=True)["rows"]
    assert (list(read_episodes("horizon")), row["horizon"]["more_than"]) == (before, False)
    assert cli("compare", "horizon", "evaluation", "--output_dir", "both")[0] == 0
    assert "results.json" in push("horizon", "user/old", dry_run=True).files
