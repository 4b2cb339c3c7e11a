import json

import pytest
import torch

from agents import load_agent, rollout
from agents.circuits import analyze
from agents.circuits.anatomy import Anatomy
from agents.circuits.measures import Sample
from agents.circuits.playing import PURPOSES, Games, play_ablated
from agents.formats.compact import CompactFormat
from agents.inference.models import load_model
from agents.policies.constrained import ConstrainedPolicy
from agents.small.constructed import BINDING_HEAD, FAILURE_HEAD, HISTORY_HEAD, SINK_HEAD, constructed_model
from tests.support.models import episodes, random_agent
from tree_tasks import InputError, Stream, TaskFamily

QUICK = {"depth": 2, "probes": 32, "episodes": 30, "quiet": True}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


def saved(folder, model, tokenizer):
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def sample_of(folder):
    loaded = load_model(folder, attn_implementation="eager")
    policy = ConstrainedPolicy(
        loaded.model,
        loaded.trained_format() or CompactFormat(loaded.tokenizer, 3, preamble="Rules."),
        fast=False,
    )
    return Sample(policy, Anatomy(loaded.model), rollout(load_agent("dfs"), episodes(2, 30)), 4, Stream(0))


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
    for head, error in [(HISTORY_HEAD, "repeated_move"), (FAILURE_HEAD, "down_at_leaf")]:
        outcomes = next(
            c for c in circuit["ablations"] if c["kind"] == "ablation" and c["heads"] == [moved(head)]
        )["play"]["outcomes"]
        assert max(outcomes, key=outcomes.get) == error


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
    assert "finished analysis" in cli(*command)[2]


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neo", "llama", "mistral"])
def test_zero_ablation_equals_zeroing_the_projection_and_leaves_no_hook(tiny_lm, kind):
    model = load_model(tiny_lm(kind)).model
    anatomy, ids = Anatomy(model), torch.arange(12).view(2, 6)
    intact = model(ids).logits
    with (
        pytest.raises(ZeroDivisionError),
        anatomy.replacing([(0, 3)], lambda: (ids >= 0).nonzero(as_tuple=True), lambda _: torch.zeros(8)),
    ):
        ablated = model(ids).logits
        raise ZeroDivisionError
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in anatomy.projections)
    assert torch.equal(model(ids).logits, intact)
    assert not torch.allclose(ablated, intact, atol=1e-3)
    weight = anatomy.projections[0].weight
    (weight if kind == "gpt2" else weight.T)[24:32] = 0
    torch.testing.assert_close(model(ids).logits, ablated)


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neo", "llama", "mistral"])
def test_probes_agree_with_a_plain_forward_pass(tiny_lm, kind):
    sample = sample_of(tiny_lm(kind))
    probes, anatomy = sample.probes, sample.anatomy
    row = probes.rows("partly_tried")[0]
    probe, ids = probes.probes[row], probes.sequences[row]
    plain = anatomy.model(torch.tensor([ids]), output_attentions=True)
    ends = torch.tensor([len(word.tokens) for word in probe.words]).cumsum(0).tolist()
    moves = [position for word in probe.earlier_moves() for position in range(ends[word - 1], ends[word])]
    expected = torch.stack([layer[0, :, -1, moves].sum(-1) for layer in plain.attentions])
    torch.testing.assert_close(sample.attention("earlier_moves")[0][:, :, 0], expected, atol=1e-5, rtol=1e-4)
    children = plain.logits[0, -1, probes.policy.trie.branches[-1].options]
    torch.testing.assert_close(probes.logits[row, -1], children, atol=1e-4, rtol=1e-4)
    assert probes.log_probs(probes.logits).exp().sum(-1).tolist() == pytest.approx([1] * len(probes.probes))
    assert torch.allclose(probes.uniform_attention(1).sum(-1), torch.tensor(1.0))

    sample.ablated([(0, 0)], sample.means, control_seed=0)
    torch.testing.assert_close(probes.run(), probes.logits)
    assert not any(module._forward_pre_hooks or module._forward_hooks for module in anatomy.projections)
    assert all(
        game.outcome for game in play_ablated(probes.policy, anatomy, episodes(2, 6), [(0, 1)], sample.means)
    )


def test_direct_effects_equal_ablation_where_nothing_comes_between():
    sample = sample_of("constructed")
    removed = sample.probes.action_logits(sample.probes.logits) - sample.probes.action_logits(
        sample.ablated([HISTORY_HEAD], sample.means)
    )
    torch.testing.assert_close(sample.direct[HISTORY_HEAD], removed, atol=0.05, rtol=0)
    assert removed.abs().max() > 20


def test_heads_are_picked_and_tested_on_different_tasks():
    tasks = [game.task for purpose in PURPOSES for game in Games(TaskFamily(2), 0).fresh(purpose, 50)]
    assert len(set(tasks)) == len(tasks)


def test_a_grouped_query_model_is_screened_and_scored_on_dfs(tiny_lm, tmp_path):
    circuit = analyze(tiny_lm("llama"), tmp_path, probes=4, episodes=8, top_heads=2, quiet=True)
    assert (circuit["verdict"], len(circuit["heads"])) == ("absent", 8)
    assert "cannot play" in circuit["summary"][0]
    assert all(len(role["patches"]) <= 2 for role in circuit["roles"].values())


def test_unsupported_models_are_refused(tiny_lm, tmp_path):
    with pytest.raises(InputError, match="does not support opt"):
        analyze(tiny_lm("opt"), tmp_path / "out")
    with pytest.raises(InputError, match="no attention heads"):
        analyze("dfs", tmp_path / "out")
    assert not (tmp_path / "out").exists()
