import json
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from agents import load_agent, rollout
from agents.evaluation.played import Played
from tests.support.models import episodes
from training.runs import recipes as recipe
from training.runs.settings import OPERATIONAL, read_recipe
from training.studies.curriculum import appears_at
from training.studies.freshness import changed_settings, current_result
from training.studies.job import run_job
from training.studies.measures import judged_moves
from training.studies.randomized import unevenness
from training.studies.ranked import ranking
from training.studies.report import write_report
from training.studies.study import STUDY_RECIPES, Run
from tree_tasks import UP, Move

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize(
    ("actions", "mistake"),
    [
        ([1, 1, UP, 2], None),
        ([1, Move(None, "unreadable_reply")], "unreadable_reply"),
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
    assert Played.of(game, "", 0, 0).lifetime.mistake == mistake


def test_moves_are_judged_by_situation_up_to_the_first_mistake():
    game = next(game for game in episodes(2, 20) if game.task.goal > 9)
    for action in (1, 1, UP, 2, UP, 3, UP, UP, 2, 1, UP, UP, 3):
        game.step(action)
    assert Counter(judged_moves(Played.of(game, "", 0, 0))) == {
        "right at new": 3,
        "right at dead_end": 4,
        "right at partly_tried": 3,
        "right at exhausted": 1,
        "wrong at partly_tried": 1,
    }


def test_ranking_tells_ranked_from_randomized_dfs():
    def measured(name):
        return ranking(
            Played.of(game, name, 0, 0)
            for game in rollout(load_agent(name), episodes(3, 100, goal_prior=[0.3, 0.1, 0.6]))
        )

    assert measured("ranked-dfs") == {"in_order": 1, "length_ratio": 1}
    assert measured("dfs")["in_order"] < 0.3
    assert measured("dfs")["length_ratio"] > 1.4


def test_unevenness_sees_a_preference():
    policy = load_agent("constructed")
    assert max(unevenness(policy, episodes(2, 50))) < 0.01
    policy.model.lm_head.weight.data[6, 0] += 0.005  # Five nats for down(1), through the constant feature.
    assert max(unevenness(policy, episodes(2, 50))) == pytest.approx(0.65, abs=0.01)


def test_an_order_that_is_fixed_for_each_name_is_not_random():
    """Averaged over names, such a policy is uniform."""

    class ByName:
        def sample(self, games):
            for game in games:
                logits = []
                while game.outcome is None:
                    order = (torch.arange(4) + int(game.observation.name[1:])) % 3 * 20.0
                    game.step(max(game.untried(), key=order.__getitem__, default=UP))
                    logits.append(order)
                yield SimpleNamespace(episode=game, logits=logits)

    assert min(unevenness(ByName(), episodes(2, 50))) == pytest.approx(0.5, abs=0.01)


def test_the_published_report_follows_from_the_committed_results(cli, tmp_path):
    shutil.copytree(DOCS, tmp_path, dirs_exist_ok=True)
    (tmp_path / "results.md").unlink()
    assert cli("study", "--only", "--docs_dir", tmp_path)[0] == 0
    assert (tmp_path / "results.md").read_text() == (DOCS / "results.md").read_text()
    assert "| not run |" not in (DOCS / "results.md").read_text()


@pytest.mark.parametrize(
    ("name", "edit", "changed"),
    [
        ("ranked", lambda text: text + "logging_steps: 7\n", []),
        ("ranked", lambda text: text.replace("gamma: 0.9", ""), ["gamma"]),
        ("ranked", lambda text: text + "hidden_size: 128\n", ["hidden_size"]),
        ("pretrained", lambda text: text.replace("lam: 0.5", "lam: 0.6"), ["lam"]),
    ],
)
def test_a_result_is_out_of_date_once_its_recipe_changes(tmp_path, monkeypatch, name, edit, changed):
    run, path = Run("gpt2-short" if name == "pretrained" else name, 0), tmp_path / "recipes"
    stored = current_result(run, DOCS / "results")["recipe"]
    monkeypatch.setattr(recipe, "RECIPES", shutil.copytree(recipe.RECIPES, path))
    (path,) = path.rglob(f"{name}.yaml")
    path.write_text(edit(path.read_text()))
    assert changed_settings(run, stored) == changed
    assert (current_result(run, DOCS / "results") is None) == bool(changed)


def test_a_pretrained_study_is_trained_measured_and_reported(tiny_lm, tmp_path, monkeypatch):
    recipes, results = tmp_path / "recipes", tmp_path / "docs" / "results"
    recipes.mkdir()
    monkeypatch.setattr("training.studies.study.STUDY_RECIPES", recipes)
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
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("training.studies.job.train", None)
        assert run_job(run, tmp_path / "runs", results) == 0
    assert json.loads(run.result_path(results).read_text()) == result

    path = recipes / "gpt2-short.yaml"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"max_steps": 4}))
    assert run_job(run, tmp_path / "runs", results) == 0
    assert (result := current_result(run, results))["steps"] == 4

    for path in (DOCS / "results").glob("distilgpt2-seed*.json"):
        shutil.copy(path, results)
    write_report(results.parent)
    rows = (results.parent / "results.md").read_text().splitlines()
    assert next(row for row in rows if "it needs long contexts" in row).endswith("not run | - |")
    assert any(row.startswith(f"| gpt2-short | 0 | 2 | {result['episodes']:,} |") for row in rows)


def test_the_control_that_spells_out_the_short_recipe_keeps_up_with_it():
    ours, short = read_recipe(STUDY_RECIPES / "distilgpt2-no-single-tokens.yaml"), read_recipe("pretrained")
    changed = {key for key in short.keys() - OPERATIONAL if ours.get(key) != short[key]}
    assert changed == {"single_tokens", "keep_layers"}  # It has to be told what `auto` finds.


def test_a_skill_appears_only_once_it_stays():
    result = {"circuit": {"timeline": {"episodes": [0, 10, 20, 30], "skill": [0.95, 0.2, 0.9, 1.0]}}}
    assert appears_at(result, "skill") == 20
    result["circuit"]["timeline"]["skill"][-1] = 0.5
    assert appears_at(result, "skill") is None
