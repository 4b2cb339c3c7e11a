"""The files of format 3: queries, stored trees, and a run in two interfaces. Samples are never edited."""

import json
import shutil
from pathlib import Path

import pytest

from agents import evaluate
from agents.evaluation.transcripts import read_episodes
from hub_cards import push
from tests.support.models import transcripts
from tests.test_users_files import quick_runs  # noqa: F401
from tree_tasks import read_tasks

pytestmark = pytest.mark.usefixtures("quick_runs")
SOUGHT = {"the reference of the functions": "api.md", "what the project is for": "README.md"}


@pytest.fixture(autouse=True)
def samples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("samples-3"), tmp_path / "samples"))


def goals(tasks):
    return {task.query: task.names[task.goal] for task in tasks}


def test_a_dataset_and_a_table_keep_their_queries():
    assert (
        goals(read_tasks("dataset", split="train"))
        == goals(read_tasks("paths.txt", queries="queries.csv"))
        == SOUGHT
    )


def test_an_evaluation_keeps_its_queries_and_replays_nothing():
    before = list(read_episodes("evaluation"))
    own = {"tasks": "paths.txt", "queries": "queries.csv", "interface": "files"}
    evaluate(["dfs", "random"], "evaluation", **own, quiet=True)
    assert list(read_episodes("evaluation")) == before
    assert goals(played.task for played in before) == SOUGHT


def test_a_chat_agent_plays_the_games_that_it_played_and_can_be_published():
    evaluate("chat-run", "again", depths=[1], episodes=2, name_pool=16, quiet=True)
    assert transcripts("again") == transcripts("chat-run/evaluation", "dfs", "random")[:2]
    assert "evaluation/results.json" in push("chat-run", "user/old", dry_run=True).files


def test_a_run_trains_on_in_both_its_interfaces(cli):
    flags = ["--max_steps", 4, "--eval_episodes", 0, "--analyze", "false"]
    assert cli("train", "--resume_from_checkpoint", "chat-run", *flags)[0] == 0
    run = json.loads(Path("chat-run", "run.json").read_text())
    assert (run["steps"], run["recipe"]["interface"]) == (4, ["updown", "files"])


def test_a_run_that_stored_a_flag_which_is_gone_still_resumes(cli):
    with Path("chat-run", "resume.yaml").open("a") as stored:
        stored.write("dataloader_pin_memory: false\n")
    flags = ["--max_steps", 3, "--eval_episodes", 0, "--analyze", "false"]
    assert cli("train", "--resume_from_checkpoint", "chat-run", *flags)[0] == 0
