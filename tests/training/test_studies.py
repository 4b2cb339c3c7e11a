import shutil
from pathlib import Path

import pytest

from agents import load_agent, rollout
from agents.evaluation.journal import episode_record
from tests.support.models import episodes
from training.studies.behaviour import first_mistake, ranking, unevenness
from tree_tasks import UP

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("actions", "mistake"),
    [
        ([1, 1, UP, 2], None),
        ([1, UP], "up at a new node"),
        ([1, 1, UP, UP], "up with children left"),
        ([1, 1, 1], "down at a leaf"),
        ([1, 1, UP, 1], "repeat with children left"),
        ([1, 1, UP, 2, UP, 3, UP, 2], "repeat at an exhausted node"),
    ],
)
def test_first_mistakes(actions, mistake):
    game = next(game for game in episodes(2, 20) if game.task.goal > 6)
    for action in actions:
        game.step(action)
    assert first_mistake(episode_record("", 0, game)) == mistake


def test_ranking_tells_ranked_from_randomized_dfs():
    def measured(name):
        return ranking(
            episode_record(name, 0, game)
            for game in rollout(load_agent(name), episodes(3, 100, goal_prior=[0.3, 0.1, 0.6]))
        )

    assert measured("ranked-dfs") == {"in_order": 1, "length_ratio": 1}
    assert measured("dfs")["in_order"] < 0.3
    assert measured("dfs")["length_ratio"] > 1.4


def test_unevenness_sees_a_preference():
    policy = load_agent("constructed")
    assert unevenness(policy, episodes(2, 200)) == pytest.approx([0, 0], abs=0.01)
    policy.model.lm_head.weight.data[6, 0] += 0.005  # Five nats for down(1), through the constant feature.
    assert unevenness(policy, episodes(2, 200)) == pytest.approx([0.65, 0.65], abs=0.01)


def test_the_published_report_follows_from_the_committed_results(cli, tmp_path):
    shutil.copytree(DOCS / "results", tmp_path / "results")
    assert cli("study", "--only", "--docs_dir", tmp_path)[0] == 0
    assert (tmp_path / "results.md").read_text() == (DOCS / "results.md").read_text()
