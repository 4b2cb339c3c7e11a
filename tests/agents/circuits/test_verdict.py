"""The verdict rule, on models whose circuit is known."""

import json

import pytest
import torch

from agents import load_agent, rollout
from agents.circuits import Lab, analyze
from agents.circuits.analysis import PatchingAnalysis
from agents.families.constructed import FAILURE_HEAD, HISTORY_HEAD, SINK_HEAD, constructed_model
from tests.support import planted
from tests.support.models import episodes, random_agent
from tree_tasks import InputError


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def saved(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def analysed(model, probes=16, episodes=30, depth=2, seed=0, *, only_roles=False):
    """What `analyze` returns, without the time that its figures and page take."""
    analysis = PatchingAnalysis(Lab(model, depth=depth, seed=seed), probes, episodes)
    circuit = analysis.find_roles() if only_roles else analysis.run(str(model))
    return json.loads(json.dumps(circuit, allow_nan=False))


@pytest.mark.parametrize(("k", "depth", "count"), [(3, 5, 8), (2, 6, 8), (16, 1, 30)])
def test_the_constructed_model_searches_untrained(k, depth, count):
    games = rollout(load_agent("constructed", k=k), episodes(depth, count, k=k))
    assert sum(game.reward for game in games) / count >= 0.99


@pytest.mark.parametrize("swapped", [(), (0,), (0, 1)])
def test_the_planted_heads_are_named_wherever_they_are(tmp_path, swapped):
    model, tokenizer = constructed_model()
    for layer in swapped:
        attention = model.transformer.h[layer].attn.attention
        for name, axis in [("q_proj", 0), ("k_proj", 0), ("v_proj", 0), ("out_proj", 1)]:
            getattr(attention, name).weight.copy_(getattr(attention, name).weight.roll(32, axis))

    def moved(head):
        return [head[0], head[1] ^ (head[0] in swapped)]

    circuit = analysed(saved(tmp_path, model, tokenizer), probes=16, episodes=8)
    assert (circuit["verdict"], circuit["history_heads"], circuit["failure_heads"]) == (
        "found",
        [moved(HISTORY_HEAD)],
        [moved(FAILURE_HEAD)],
    )

    heads = {tuple(entry["head"]): entry for entry in circuit["heads"]}
    assert heads[tuple(moved(SINK_HEAD))]["attention"]["first_token"]["mean"] == pytest.approx(1)
    assert all(moved(SINK_HEAD) not in role["candidates"] for role in circuit["roles"].values())
    assert heads[tuple(moved(FAILURE_HEAD))]["attention"]["current_status"]["uniform"] == 0.5
    wins = {tuple(map(tuple, row["heads"])): row["play"]["success"]["mean"] for row in circuit["ablations"]}
    assert wins[()] == wins[(tuple(moved(SINK_HEAD)),)] == 1
    for role in circuit["roles"].values():
        assert wins[tuple(map(tuple, role["heads"]))] < 0.8
        assert role["faithfulness"][0]["share"]["mean"] == pytest.approx(1, abs=0.01)
    assert all(
        0 <= share["low"] <= share["high"] <= 1
        for head in heads.values()
        for share in head["attention"].values()
    )


def test_roles_spread_over_twenty_heads_are_found(tmp_path):
    model, history, failure = planted.spread()
    circuit = analysed(saved(tmp_path, *model), probes=8, episodes=8, only_roles=True)
    named = [list(map(tuple, circuit[f"{role}_heads"])) for role in ("history", "failure")]
    assert (circuit["verdict"], named) == ("found", [history, failure])
    eight = next(point for point in circuit["roles"]["history"]["faithfulness"] if point["size"] == 8)
    assert eight["random"] < eight["share"]["mean"] == pytest.approx(0.4, abs=0.01)


@pytest.mark.parametrize(("depth", "cause"), [(1, "depth 1 cannot show"), (2, "another node")])
def test_a_shortcut_that_wins_shallow_games_is_not_found(tmp_path, depth, cause):
    circuit = analysed(saved(tmp_path, *planted.shortcut()), depth=depth, only_roles=True)
    assert (circuit["play"]["success"]["mean"] == 1) == (depth == 1)
    assert (circuit["verdict"], circuit["history_heads"]) == ("partial", [])
    assert cause in circuit["roles"]["history"]["shortfall"]


def test_a_model_with_one_role_is_partial(tmp_path):
    model, tokenizer = constructed_model()
    model.transformer.h[1].attn.attention.out_proj.weight.zero_()
    circuit = analysed(saved(tmp_path, model, tokenizer), only_roles=True)
    assert (circuit["verdict"], circuit["history_heads"], circuit["failure_heads"]) == (
        "partial",
        [],
        [list(FAILURE_HEAD)],
    )


def test_random_weights_are_absent(tmp_path):
    circuit = analysed(saved(tmp_path, *random_agent()))
    assert (circuit["verdict"], circuit["plays"], circuit["ablations"]) == ("absent", False, [])


def test_the_recall_base_has_the_patterns_but_not_the_circuit(short_run):
    circuit = analysed(short_run / "base", probes=32)
    for target in ("earlier_moves", "current_status"):
        assert max(entry["attention"][target]["mean"] for entry in circuit["heads"]) > 0.3
    assert circuit["verdict"] != "found"
    assert circuit["roles"]["history"]["gap"]["high"] < 0


def test_a_run_is_followed_from_its_base(short_run):
    timeline = json.loads((short_run / "analysis" / "circuit.json").read_text())["timeline"]
    first, last = timeline["points"][0], timeline["points"][-1]
    assert (first["episodes"], last["episodes"]) == (0, 240 * 64)
    assert first["avoids_repeats"] < 0.3 < last["avoids_repeats"]
    assert (short_run / "analysis" / "over_training.png").is_file()


def test_the_bundled_agent_has_the_circuit(cli, tmp_path):
    command = ["analyze", "--model", "bundled", "--output_dir", tmp_path, "--episodes", 8, "--probes", 16]
    status, out, _ = cli(*command)
    assert (status, "Verdict: found" in out) == (0, True)
    assert "Picking the history heads" in out
    assert "finished analysis" in cli(*command)[2]


def test_unsupported_models_are_refused(tiny_lm, tmp_path):
    with pytest.raises(InputError, match="does not support opt"):
        analyze(tiny_lm("opt"), tmp_path / "out")
    with pytest.raises(InputError, match="no attention heads"):
        analyze("dfs", tmp_path / "out")
    assert not (tmp_path / "out").exists()
