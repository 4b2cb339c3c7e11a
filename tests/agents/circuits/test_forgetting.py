"""The third role, and probes under a limited memory, on models whose way of forgetting is known."""

import pytest
import torch

from agents.circuits import Lab, analyze
from agents.circuits.forgetting import examine_forgetting, finished_pairs
from agents.circuits.verdict import is_forgetting_as_predicted
from agents.families.config import AgentConfig
from agents.families.constructed import BITS, SHARPNESS, WIDTH, constructed_model
from agents.rollouts import SearcherAgent
from tests.agents.circuits.test_verdict import analysed, saved
from tree_tasks import FORGET, InputError, randomized_dfs

PLUS, UNUSED, IS_NAME, CODE, BOUND, TRIED, OTHER_NAME = 0, 2, 6, 9, 20, 34, 40
"""Features of the constructed model for k = 3, and a free one."""


def read(feature):
    return torch.eye(WIDTH)[feature] - torch.eye(WIDTH)[UNUSED]


@torch.no_grad()
def forgetter(folder, compares, *, forgets=True, memory="own:10"):
    """The constructed model with the word forget(). A `head` or an `mlp` compares the last two names."""
    old, tokenizer = constructed_model()
    tokenizer.add_tokens("forget()")
    old.config.update({"window_size": 4, "num_heads": 4, "intermediate_size": 2 * BITS})
    old.config.update({"vocab_size": len(tokenizer), "max_position_embeddings": 256})
    model, one = type(old)(old.config).eval(), read(PLUS) / 1000
    for name, weight in model.named_parameters():
        weight.zero_()
        if "mlp" not in name and "wpe" not in name:
            weight[: len(old.get_parameter(name))] = old.get_parameter(name)
    mlp, attention = model.transformer.h[0].mlp, model.transformer.h[0].attn.attention
    if compares == "mlp":  # The binding head gives the mean of the two names' bits.
        differences = torch.stack([read(BOUND + bit) - read(CODE + bit) for bit in range(BITS)])
        mlp.c_fc.weight[:] = 10 * torch.cat([differences, -differences])
        mlp.c_proj.weight[OTHER_NAME] = 0.1
    elif compares == "head":  # L0H1 looks at a name only if that differs from the current one.
        code = torch.stack([read(CODE + bit) for bit in range(BITS)])
        attention.q_proj.weight[16 : 17 + BITS] = SHARPNESS * torch.cat([code, one[None]])
        attention.k_proj.weight[16 : 17 + BITS] = torch.cat([-code, (BITS - 1) * read(IS_NAME)[None]])
        attention.v_proj.weight[16] = read(IS_NAME)
        attention.out_proj.weight[OTHER_NAME, 16] = 1
    is_new = one - sum(read(TRIED + child) for child in range(3))
    model.lm_head.weight[-1] = 200 * (forgets * read(OTHER_NAME) - 12 * is_new - 0.7 * one)
    AgentConfig(3, 2048, "small", memory=memory).attach(model)
    return saved(folder, model, tokenizer)


@pytest.fixture(scope="module")
def by_mlp(tmp_path_factory):
    return forgetter(tmp_path_factory.mktemp("mlp"), "mlp", memory="own:7")


def test_an_mlp_that_compares_names_is_told_from_the_head_that_fetches_them(by_mlp, tmp_path, page):
    circuit = analyze(by_mlp, tmp_path, depth=2, probes=24, episodes=40, quiet=True)
    assert (circuit["verdict"], circuit["history_heads"], circuit["failure_heads"]) == (
        "found",
        [[1, 0]],
        [[0, 2]],
    )
    found = circuit["forgetting"]
    assert (found["shortfall"], found["carrier"], found["heads"]) == (None, "the MLP of layer 0", [])
    assert found["sublayers"][0]["share"]["high"] < 0.3 < 0.8 < found["share"]["low"]
    intact, never, always = found["removals"]
    assert intact["play"]["outcomes"] == {"goal": 40}
    assert (never["erases"]["mean"], always["overflows"]["mean"]) == (0, 0)
    # Its fact lies in 22 neurons, so one direction does not remove all of it.
    assert min(never["overflows"]["low"], always["erases"]["low"]) > intact["overflows"]["high"]
    assert {games["errs"]["mean"] for games in found["removals"]} == {0}

    page.goto((tmp_path / "circuit.html").as_uri())
    assert "first held by the MLP of layer 0" in page.inner_text("body")
    lengths = []
    for step in range(6):
        page.fill("#step", str(step))
        lengths.append(len(page.inner_text("#log").split()))
    assert lengths == [3, 6, 9, 12, 9, 12]


@pytest.mark.parametrize(("in_base", "is_supplied"), [("head", True), (None, False)])
def test_a_head_that_compares_names_is_found_and_looked_for_in_the_base(tmp_path, in_base, is_supplied):
    lab = Lab(forgetter(tmp_path / "agent", "head"))
    base = Lab(forgetter(tmp_path / "base", in_base, forgets=False))
    found = examine_forgetting(lab, 24, 40, base)
    assert (found["shortfall"], found["heads"], found["as_predicted"]) == (None, [(0, 1)], True)
    assert (found["readable_before_ppo"]["low"] > 0.8) == is_supplied


def test_an_agent_that_has_the_word_and_the_fact_but_never_forgets_has_no_such_role(tmp_path):
    circuit = analysed(forgetter(tmp_path, "head", forgets=False, memory="own:1000"), episodes=8)
    found = circuit["forgetting"]
    assert (circuit["verdict"], "carrier" in found) == ("found", False)
    assert found["when_finished"]["mean"] < 0.01
    assert circuit["summary"][-1].startswith("Forgetting: not established, since it is not shown to forget")


def test_a_pair_differs_in_one_word_and_both_sides_arise_in_games(by_mlp):
    lab = Lab(by_mlp)
    pairs = finished_pairs(lab, 16, "selection")
    assert len({pair.probe.episode for pair in pairs}) == 16
    arisen = {(*probe.ids,): probe.situation for game in lab.played(32, "selection") for probe in game}
    for finished, needed, *_ in pairs:
        assert finished.ids[:-1] == needed.ids[:-1]
        assert (arisen[*needed.ids,] != "finished", len(finished.tried)) == (True, len(needed.tried))
    assert {arisen.get((*pair.probe.ids,)) for pair in pairs} - {None} == {"finished"}


@pytest.mark.parametrize("memory", ["own:10", "folded"])
def test_a_probe_has_the_tokens_that_the_agent_was_shown(tmp_path, memory):
    lab = Lab(forgetter(tmp_path, "head", memory=memory))
    probes = max(lab.played(4, "plays"), key=len)
    game = lab.new_game(probes[0].episode.task)
    for probe, step in zip(probes, probes[0].episode.steps, strict=True):
        assert probe.rendering.latest() == lab.format.render(game).latest()
        game.step(step.move)
    assert max(len(probe.views) for probe in probes) < len(probes) / 2


def test_no_probe_is_cut_from_a_game_that_erased_a_needed_turn(by_mlp):
    def hasty(game):
        return FORGET if len(game.steps) == 1 and game.stream.below(2) else randomized_dfs(game)

    lab = Lab(by_mlp).replacing(transcripts=SearcherAgent("hasty", hasty))
    games = lab.played(12, "plays")
    assert [] in games
    assert {game[0].episode.steps[1].is_forget for game in games if len(game) > 1} == {False}


def test_an_agent_with_a_folded_memory_has_the_two_roles_and_one_with_a_window_is_refused(tmp_path):
    circuit = analysed(forgetter(tmp_path / "folded", None, memory="folded"), episodes=8)
    assert (circuit["verdict"], circuit["memory"], "forgetting" in circuit) == ("found", "folded", False)
    with pytest.raises(InputError, match="last:8 may hide"):
        Lab(forgetter(tmp_path / "last", None, memory="last:8"))


@pytest.mark.parametrize(
    ("overflows", "erases", "wrong_move", "is_predicted"),
    [(0.6, 0.6, 0.04, True), (0.4, 0.6, 0, False), (0.6, 0.4, 0, False), (0.6, 0.6, 0.06, False)],
)
def test_the_prediction_needs_both_faults_and_a_sound_search(overflows, erases, wrong_move, is_predicted):
    def games(**shares):
        shares = {"overflows": 0, "erases": 0, "wrong_move": 0} | shares
        return {fault: dict.fromkeys(("mean", "low", "high"), share) for fault, share in shares.items()}

    conditions = games(), games(overflows=overflows), games(erases=erases, wrong_move=wrong_move)
    assert is_forgetting_as_predicted(*conditions) == is_predicted
