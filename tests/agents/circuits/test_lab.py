"""The hooks and the public tools, against plain forward passes."""

import pytest
import torch

from agents.circuits import Lab, analyze
from agents.circuits.heads import LAYOUTS, intervening
from agents.circuits.patching import above_chance
from agents.families.constructed import FAILURE_HEAD, HISTORY_HEAD
from agents.policies import base
from tree_tasks import UP, InputError

FAMILIES = [family for family in LAYOUTS if family != "tree_tasks_paper"]  # test_paper.py has that one.


def has_hooks(lab):
    return any(module._forward_pre_hooks or module._forward_hooks for module in lab.anatomy.projections)


@pytest.mark.parametrize("family", FAMILIES)
def test_zero_ablation_equals_zeroing_the_projection_and_leaves_no_hook(tiny_lm, family):
    lab, ids = Lab(tiny_lm(family)), torch.arange(12).view(2, 6)
    intact, everywhere = lab.model(ids).logits, (ids >= 0).nonzero(as_tuple=True)
    with (
        pytest.raises(ZeroDivisionError),
        intervening(lab.anatomy, lab.anatomy.mask([(0, 3)]), lambda: everywhere, lambda _: torch.zeros(8)),
    ):
        ablated = lab.model(ids).logits
        raise ZeroDivisionError
    assert not has_hooks(lab)
    assert not torch.allclose(ablated, intact, atol=1e-3)
    weight = lab.anatomy.projections[0].weight
    (weight if family == "gpt2" else weight.T)[24:32] = 0
    torch.testing.assert_close(lab.model(ids).logits, ablated)


@pytest.mark.parametrize("family", [*FAMILIES, "chat"])
def test_probes_agree_with_a_plain_forward_pass(tiny_lm, caller, family):
    lab = Lab(caller if family == "chat" else tiny_lm(family))
    pairs = lab.pairs("history", 4)
    for run in (pairs.probes, pairs.counterfactuals):
        probe, ids = run.probes[1], run.sequences[1]
        with lab.anatomy.using_attention("eager"):
            plain = lab.model(torch.tensor([ids]), output_attentions=True)
        ends = torch.tensor([len(span.tokens) for span in probe.spans]).cumsum(0).tolist()
        moves = [at for span in probe.labelled("earlier_moves") for at in range(ends[span - 1], ends[span])]
        expected = torch.stack([layer[0, :, -1, moves].sum(-1) for layer in plain.attentions])
        torch.testing.assert_close(run.attention_on("earlier_moves")[:, :, 1], expected, atol=1e-4, rtol=1e-4)
        children = plain.logits[0, -1, lab.trie.branches[-1].options]
        ours = run.log_probs[1, 1:].float().log_softmax(-1)
        torch.testing.assert_close(ours, children[-3:].log_softmax(-1), atol=1e-3, rtol=1e-4)
        if not lab.anatomy.window(1):
            assert float(run.chance("earlier_moves")[1, 0, 1]) == pytest.approx(len(moves) / len(ids))
    # Every path from a changed word to the decision passes through a head.
    torch.testing.assert_close(pairs.moved(lab.heads), pairs.gap.expand(2, -1), atol=1e-3, rtol=1e-3)
    assert pairs.attributions().isfinite().all() or not pairs.gap.mean()  # A short window hides the move.
    torch.testing.assert_close(
        pairs.probes.patched([], pairs.probes.outputs), pairs.probes.log_probs, atol=1e-3, rtol=1e-4
    )
    assert all(game.outcome for game in lab.play(6, [(0, 1)], pairs.probes.outputs))
    assert not has_hooks(lab)


@pytest.mark.parametrize("family", [*FAMILIES, "chat"])
def test_a_patch_changes_a_game_as_it_changes_a_probe(tiny_lm, caller, family, monkeypatch):
    lab, seen = Lab(caller if family == "chat" else tiny_lm(family), depth=1), []
    first = lab.run(lab.games(2))
    source, heads = 10 + first.outputs[:, :1], [(0, 1), (1, 0)]
    patched = first.patched(heads, source)[:, UP]
    assert not torch.allclose(patched, first.log_probs[:, UP], atol=1e-2)

    monkeypatch.setattr(base, "sample", lambda logits, *rest: seen.append(logits) or logits.argmax(1))
    lab.play(2, heads, source)
    torch.testing.assert_close(seen[0].double().log_softmax(-1)[:, UP], patched, atol=1e-3, rtol=1e-4)


def test_an_intervention_that_never_acted_is_an_error():
    lab = Lab("constructed")
    with (
        pytest.raises(RuntimeError, match="never run"),
        intervening(lab.anatomy, lab.anatomy.mask([HISTORY_HEAD]), None, None),
    ):
        pass


def test_chat_spans_are_the_transcript_with_its_words_labelled(caller):
    lab = Lab(caller)
    for probe in lab.probes(4):
        assert lab.format.render(probe.episode).ids[: len(probe.ids)] == probe.ids
        for kind, _, text, tokens in probe.spans:
            assert kind not in ("status", "name") or lab.format.tokenizer.decode(tokens).strip() == text


def test_attributions_sum_to_the_effect():
    lab = Lab("constructed", depth=2)
    shares = lab.pairs("history", 8).attributions()
    assert (float(shares.sum()), float(shares[HISTORY_HEAD])) == pytest.approx((1, 1), abs=0.02)


def test_patching_a_dead_end_into_play_makes_the_agent_go_up_at_the_root():
    lab = Lab("constructed", depth=2)
    dead_ends = lab.run(lab.probes(4, "dead_end")).outputs
    assert {game.outcome for game in lab.play(8, [FAILURE_HEAD], dead_ends)} == {"up_at_root"}
    assert sum(game.reward for game in lab.play(40, [HISTORY_HEAD])) < 25
    with pytest.raises(InputError, match="no head"):
        lab.play(1, [(2, 0)])


def test_looking_is_relative_to_chance():
    attention, chance = torch.tensor([0.3, 0.6, 0.7, 0.05, 0.0]), torch.tensor([0.5, 0.5, 0.5, 0.01, 0.0])
    assert above_chance(attention, chance).tolist() == [False, False, True, True, False]


def test_heads_are_picked_and_tested_on_different_tasks_with_one_pair_a_game():
    lab = Lab("constructed", depth=2)
    tasks = [game.task for purpose in lab.purposes for game in lab.games(50, purpose)]
    assert len(set(tasks)) == len(tasks)
    for role in ("history", "failure"):
        assert len({probe.episode for probe in lab.pairs(role, 20).probes.probes}) == 20


def test_a_model_that_cannot_play_is_scored_on_dfs(tiny_lm, tmp_path):
    circuit = analyze(tiny_lm("llama"), tmp_path, probes=4, episodes=8, top_heads=2, quiet=True)
    assert (circuit["verdict"], len(circuit["heads"])) == ("absent", 8)
    assert "cannot play" in circuit["summary"][0]
    assert all(len(role["patches"]) <= 2 for role in circuit["roles"].values())
