"""Removing one fact, the circuit alone, and probes of a user's own, on models whose circuit is known."""

import json
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from agents.bundled import BUNDLED, BUNDLED_GPT2
from agents.circuits import Lab, analyze
from agents.circuits.experiments import judge_removal, play_summary
from agents.circuits.report import removal_rows
from agents.circuits.verdict import summary
from tests.agents.circuits.test_verdict import analysed, saved
from tests.support import planted
from tree_tasks import UP, Episode, InputError, TaskFamily


@pytest.fixture(scope="module")
def constructed():
    return analysed("constructed")


def estimates(value):
    """Yield every estimate in a part of circuit.json."""
    if isinstance(value, dict):
        if "low" in value:
            yield value
        value = list(value.values())
    if isinstance(value, list):
        for part in value:
            yield from estimates(part)


def test_no_interval_is_a_point_or_leaves_its_range_when_all_decisions_agree(constructed):
    shipped = [json.loads(path.read_text()) for path in BUNDLED.parent.glob("*/analysis/circuit.json")]
    for circuit in (constructed, *shipped):
        assert all(estimate["high"] - estimate["low"] > 0.01 for estimate in estimates(circuit))
        bounded = [circuit.get(key) for key in ("heads", "exhausted", "removals", "ablations", "blindings")]
        assert all(0 <= share["low"] <= share["mean"] <= share["high"] <= 1 for share in estimates(bounded))
    assert constructed["exhausted"]["up"] == pytest.approx({"mean": 1, "low": 0.674, "high": 1}, abs=0.002)


def test_each_planted_head_causes_its_own_mistake_and_the_two_search_alone(constructed):
    circuit = constructed
    for removal in circuit["removals"].values():
        assert (removal["as_predicted"], removal["other_mistake"]["mean"]) == (True, 0)
        assert removal["predicted_mistake"]["mean"] > 0.5
        assert set(removal["controls"]) == {1}
    whole = circuit["whole_circuit"]
    assert (whole["added"], whole["success"]["mean"]) == ([], 1)
    assert circuit["exhausted"]["follows_the_children"]
    assert circuit["exhausted"]["up_without_history"]["mean"] < 0.01
    labels = [condition["label"] for condition in circuit["ablations"]]
    assert len(set(labels)) == len(labels)


def test_a_head_that_carries_both_facts_fails_the_prediction(tmp_path):
    circuit = analysed(saved(tmp_path, *planted.one_head_for_both()))
    assert circuit["play"]["success"]["mean"] == 1
    history, failure = circuit["removals"].values()
    assert (history["as_predicted"], failure["as_predicted"]) == (False, True)
    assert history["other_mistake"]["mean"] > 0.5
    assert "That is not what the paper predicts." in " ".join(circuit["summary"])


def played(**outcomes):
    return play_summary([SimpleNamespace(outcome=name) for name in Counter(outcomes).elements()])


@pytest.mark.parametrize(
    ("role", "outcomes", "is_predicted", "first"),
    [
        ("history", {"goal": 40, "repeated_move": 68, "up_at_root": 92}, False, "going up at the root (46%)"),
        ("history", {"goal": 28, "repeated_move": 160, "up_at_root": 12}, True, "repeating a move (80%)"),
        ("history", {"repeated_move": 80, "goal": 120}, False, "reaching the goal (60%)"),
        ("history", {"repeated_move": 100, "up_at_root": 100}, False, "repeating a move (50%)"),
        ("history", {"repeated_move": 120, "down_at_leaf": 80}, False, "repeating a move (60%)"),
        ("failure", {"down_at_leaf": 90, "step_limit": 110}, False, "step_limit (55%)"),
        ("failure", {"goal": 6, "down_at_leaf": 194}, True, "going down at a dead end (97%)"),
    ],
)
def test_a_removal_is_predicted_only_if_its_mistake_is_the_commonest_ending(
    role, outcomes, is_predicted, first
):
    play = played(**outcomes)
    removal = {"heads": [], "play": play, "controls": [], **judge_removal(role, play, played(goal=200))}
    circuit = json.loads((BUNDLED / "analysis" / "circuit.json").read_text()) | {"removals": {role: removal}}
    (sentence,) = (line for line in summary(circuit, 4) if "fact removed" in line)
    assert (f"end by {first} or " in sentence, sentence.count("%")) == (True, len(outcomes))
    assert ("That is what the paper predicts" in sentence) == is_predicted
    (row,) = removal_rows(circuit)
    assert (row["Games end by"].startswith(first), row["As predicted"]) == (True, is_predicted)


def test_the_bundled_agent_needs_a_third_head_for_exhausted_nodes(tmp_path):
    circuit = analyze("bundled", tmp_path, depth=3, probes=16, episodes=32, quiet=True)
    whole = circuit["whole_circuit"]
    assert whole["roles_alone"]["high"] < 0.5 < whole["success"]["low"]
    assert (whole["added"][0]["head"], whole["added"][0]["situation"]) == ([1, 1], "exhausted")
    assert all(removal["as_predicted"] for removal in circuit["removals"].values())
    assert "L1H1 sends it up at exhausted nodes." in (tmp_path / "circuit.html").read_text()


@pytest.mark.parametrize("folder", [BUNDLED, BUNDLED_GPT2])
def test_a_shipped_agent_has_its_analysis_beside_it(folder):
    circuit = json.loads((folder / "analysis" / "circuit.json").read_text())
    assert (circuit["verdict"], list(circuit["removals"])) == ("found", ["history", "failure"])


@pytest.mark.parametrize("seed", (0, 1, 2, 5))
def test_no_noisy_agent_crashes_the_analysis(tmp_path, seed):
    loaded = Lab("bundled").loaded
    torch.manual_seed(seed)
    with torch.no_grad():
        loaded.model.lm_head.weight *= 0.1 + 0.05 * seed
        for weight in loaded.model.transformer.h.parameters():
            weight += 0.01 * (seed % 3) * torch.randn_like(weight)
    circuit = analysed(
        saved(tmp_path, loaded.model, loaded.tokenizer), 4 + 4 * (seed % 2), 4 + 4 * seed, seed=seed
    )
    assert circuit["verdict"] in ("found", "partial", "absent")


@pytest.fixture(scope="module")
def lab():
    return Lab("constructed")


def test_own_transcripts_and_episodes_are_probed(lab):
    game = Episode(TaskFamily(2).task(0, 0))
    game.step(2)
    text = "open n17 down(2) dead_end n42"
    run = lab.run([text, f"{text}\nup() open n17 down(1) dead_end n0 up() open n17", game])
    assert [probe.situation for probe in run.probes] == ["dead_end", "partly_tried", "new"]
    assert run.log_probs[:2].argmax(-1).tolist() == [UP, 3]
    assert repr(run.probes[0]) == f"Probe({text})"


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda lab: lab.run([]), "at least one"),
        (lambda lab: lab.run([7]), "a transcript or an Episode"),
        (lambda lab: lab.run("open n1 down(2)"), "ends before a decision"),
        (lambda lab: lab.run("open n1 down(9) open n2"), "where an observation should"),
        (lambda lab: lab.run("open n1 up() open n1"), "up_at_root"),
        (lambda lab: lab.run("open n1 down(1) open n2 up() open n3"), "where it had open n1"),
        (lambda lab: lab.run("dead_end n1"), "no place for the goal"),
        (lambda lab: lab.run(Episode(TaskFamily(1, k=2).task(0, 0))), "k = 3"),
        (lambda lab: lab.play(0, heads=[(1, 0)]), "count"),
        (lambda lab: Lab("constructed", shape="full"), "no option shape"),
    ],
)
def test_the_lab_names_what_is_wrong(lab, call, cause):
    with pytest.raises(InputError, match=cause):
        call(lab)
