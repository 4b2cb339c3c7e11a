"""The verdict rule, on models whose circuit is known."""

import json

import pytest
import torch

from agents import load_agent, rollout
from agents.circuits import analyze
from agents.families.constructed import BINDING_HEAD, FAILURE_HEAD, HISTORY_HEAD, SINK_HEAD, constructed_model
from tests.support import planted
from tests.support.models import episodes, random_agent
from tree_tasks import InputError

QUICK = {"depth": 2, "probes": 32, "episodes": 30, "quiet": True}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def saved(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(("k", "depth", "count"), [(3, 5, 100), (2, 6, 20), (16, 1, 50)])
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

    circuit = analyze(saved(tmp_path / "model", model, tokenizer), tmp_path / "out", **QUICK)
    assert (circuit["verdict"], circuit["history_heads"], circuit["failure_heads"]) == (
        "found",
        [moved(HISTORY_HEAD)],
        [moved(FAILURE_HEAD)],
    )
    assert [helper["heads"] for helper in circuit["helper_heads"]] == [[moved(BINDING_HEAD)]]

    heads = {tuple(entry["head"]): entry for entry in circuit["heads"]}
    assert heads[tuple(moved(SINK_HEAD))]["attention"]["first_token"]["mean"] == pytest.approx(1)
    assert all(moved(SINK_HEAD) not in role["candidates"] for role in circuit["roles"].values())
    assert heads[tuple(moved(FAILURE_HEAD))]["attention"]["current_status"]["uniform"] == 0.5
    for role in circuit["roles"].values():
        assert role["error_beyond_control"]["low"] > 0.1
        assert (role["backup"], role["faithfulness"][0]["share"]["mean"]) == (
            None,
            pytest.approx(1, abs=0.01),
        )
    assert all(
        0 <= each["low"] <= each["high"] <= 1
        for head in heads.values()
        for each in head["attention"].values()
    )


def test_roles_spread_over_twenty_heads_are_found(tmp_path):
    model, history, failure = planted.spread()
    circuit = analyze(saved(tmp_path / "model", *model), tmp_path / "out", **QUICK | {"probes": 16})
    named = [list(map(tuple, circuit[f"{role}_heads"])) for role in ("history", "failure")]
    assert (circuit["verdict"], named) == ("found", [history, failure])
    eight = next(point for point in circuit["roles"]["history"]["faithfulness"] if point["size"] == 8)
    assert eight["random"] < eight["share"]["mean"] == pytest.approx(0.4, abs=0.01)


def test_a_backup_head_is_found_behind_the_first(tmp_path):
    circuit = analyze(saved(tmp_path / "model", *planted.backed_up()), tmp_path / "out", **QUICK)
    assert (circuit["verdict"], circuit["history_heads"], circuit["failure_heads"]) == (
        "found",
        [[1, 4]],
        [[0, 7]],
    )
    assert [role["backup"] and role["backup"]["heads"] for role in circuit["roles"].values()] == [
        [[2, 9]],
        None,
    ]


@pytest.mark.parametrize(("depth", "cause"), [(1, "depth 1 cannot show"), (2, "another node")])
def test_a_shortcut_that_wins_shallow_games_is_not_found(tmp_path, depth, cause):
    circuit = analyze(
        saved(tmp_path / "model", *planted.shortcut()), tmp_path / "out", **QUICK | {"depth": depth}
    )
    assert (circuit["play"]["success"]["mean"] == 1) == (depth == 1)
    assert (circuit["verdict"], circuit["history_heads"]) == ("partial", [])
    assert cause in circuit["roles"]["history"]["shortfall"]


def test_a_model_with_one_role_is_partial(tmp_path):
    model, tokenizer = constructed_model()
    model.transformer.h[1].attn.attention.out_proj.weight.zero_()
    circuit = analyze(saved(tmp_path / "model", model, tokenizer), tmp_path / "out", **QUICK)
    assert (circuit["verdict"], circuit["history_heads"], circuit["failure_heads"]) == (
        "partial",
        [],
        [list(FAILURE_HEAD)],
    )


def test_a_role_that_an_mlp_writes_is_said_to_be(tmp_path):
    model, tokenizer = constructed_model()
    block, spare, unused, status = model.transformer.h[1], 63, 2, 7
    block.mlp.c_fc.weight[0, status], block.mlp.c_fc.weight[0, unused], block.mlp.c_proj.weight[spare, 0] = (
        10,
        -10,
        0.1,
    )
    model.lm_head.weight[:, [spare, status]] = model.lm_head.weight[:, [status, spare]]
    circuit = analyze(saved(tmp_path / "model", model, tokenizer), tmp_path / "out", **QUICK)
    assert ["by the MLP of layer 1" in sentence for sentence in circuit["summary"][1:3]] == [False, True]


def test_random_weights_are_absent(tmp_path):
    circuit = analyze(saved(tmp_path / "model", *random_agent()), tmp_path / "out", **QUICK)
    assert (circuit["verdict"], circuit["scored_on"]) == ("absent", "DFS transcripts")


def test_the_recall_base_has_the_patterns_but_not_the_circuit(short_run, tmp_path):
    circuit = analyze(short_run / "base", tmp_path, **QUICK)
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
    command = ["analyze", "--model", "bundled", "--output_dir", tmp_path, "--episodes", 20]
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
