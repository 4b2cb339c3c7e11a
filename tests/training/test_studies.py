import json
import shutil
from pathlib import Path

import pytest

from agents import load_agent, rollout
from agents.evaluation.journal import episode_record
from tests.support.models import episodes
from training.runs import recipes as recipe
from training.runs.settings import OPERATIONAL, read_recipe
from training.studies.curriculum import appears_at
from training.studies.job import run_job
from training.studies.measures import first_mistake
from training.studies.randomized import unevenness
from training.studies.ranked import ranking
from training.studies.report import write_report
from training.studies.study import Run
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


def test_a_pretrained_study_is_trained_measured_and_reported(tiny_lm, tmp_path, monkeypatch):
    recipes, results = tmp_path / "recipes", tmp_path / "docs" / "results"
    shutil.copytree(recipe.RECIPES, recipes)
    monkeypatch.setattr(recipe, "RECIPES", recipes)
    settings = {
        "model_name_or_path": tiny_lm("gpt2"),
        "single_tokens": True,
        "keep_layers": 2,
        "max_steps": 8,
    }
    (recipes / "gpt2-short.yaml").write_text(json.dumps(settings | {"eval_episodes": 20, "analyze": False}))
    run = Run("gpt2-short", 0)
    assert run_job(run, tmp_path / "runs", results) == 0
    result = json.loads(run.result_path(results).read_text())
    assert result["history"]["episodes"][1:] == [result["episodes"]]

    run.result_path(results).unlink()  # As if killed while measuring: the agent is not trained again.
    monkeypatch.setattr("training.studies.job.train", None)
    assert run_job(run, tmp_path / "runs", results) == 0
    assert json.loads(run.result_path(results).read_text()) == result

    for path in (DOCS / "results").glob("distilgpt2-seed*.json"):
        shutil.copy(path, results)
    write_report(results.parent)
    rows = (results.parent / "results.md").read_text().splitlines()
    assert next(row for row in rows if "it needs long contexts" in row).endswith("not run | - |")
    assert any(row.startswith(f"| gpt2-short | 0 | 2 | {result['episodes']:,} |") for row in rows)


def test_the_control_that_spells_out_the_short_recipe_keeps_up_with_it():
    ours, short = read_recipe("distilgpt2-no-single-tokens"), read_recipe("pretrained")
    changed = {key for key in short.keys() - OPERATIONAL if ours.get(key) != short[key]}
    assert changed == {"single_tokens", "keep_layers"}  # It has to be told what `auto` finds.


def test_a_skill_appears_only_once_it_stays():
    result = {"circuit": {"timeline": {"episodes": [0, 10, 20, 30], "skill": [0.95, 0.2, 0.9, 1.0]}}}
    assert appears_at(result, "skill") == 20
    result["circuit"]["timeline"]["skill"][-1] = 0.5
    assert appears_at(result, "skill") is None
