"""A chat model that was not trained here is analysed as `evaluate` plays it, or refused."""

import pytest
import torch

from agents import evaluate, load_agent, rollout
from agents.circuits import Lab, analyze
from agents.circuits.chat_agents import ChatLab
from agents.circuits.probes import decisions
from agents.evaluation.transcripts import read_episodes
from agents.families.loading import load_model
from agents.policies.writing import WritingPolicy
from tests.support.models import TURNS, save_tiny_lm
from tree_tasks import UP, InputError, Move, Outcome, randomized_dfs


@pytest.fixture(autouse=True)
def _no_queries(monkeypatch):
    monkeypatch.setattr("agents.circuits.chat_agents._benchmark_queries", list)


@pytest.mark.parametrize("interface", ["updown", "files"])
@pytest.mark.parametrize(
    ("template", "arguments"),
    [("qwen", None), ("qwen", {"enable_thinking": False}), ("smollm2", None), ("rejects_system", None)],
)
def test_a_probe_has_the_tokens_of_the_prompt_in_evaluate(tiny_lm, template, arguments, interface):
    model, options = tiny_lm("llama", template), {"interface": interface, "chat_template_kwargs": arguments}
    lab, agent = Lab(model, **options), load_agent(model, **options)
    (game,) = lab.games(1)
    while not game.outcome:
        probe, prompt = decisions(lab.format, game)[-1], agent.format.render(game).ids
        assert all([*probe.ids, *call][: len(prompt)] == prompt for call in probe.rendering.calls)
        game.step(randomized_dfs(game))
    assert UP in probe.actions
    assert lab.run(probe).attention_on("current_name").min() > 0


@pytest.fixture(scope="module")
def tuned(tiny_lm, tmp_path_factory):
    """A tiny chat model that was shown the first three moves of DFS, of which the last goes up."""
    lab = Lab(tiny_lm("llama", "smollm2"))
    model, tokenizer = lab.model.requires_grad_(True), lab.loaded.tokenizer
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for game in lab.games(200):
        while len(game.steps) < 3 and not game.outcome:
            game.step(randomized_dfs(game))
        spans = lab.format.render(game).spans
        ids = torch.tensor([[token for span in spans for token in span.tokens]])
        is_move = torch.tensor([[span.kind == "move" for span in spans for _ in span.tokens]])
        model(ids, labels=ids.where(is_move, -100)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    folder = tmp_path_factory.mktemp("tuned")
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def test_the_analysis_and_evaluate_agree_on_what_the_model_does(tuned, tmp_path):
    circuit = analyze(tuned, tmp_path / "heads", probes=4, episodes=16, quiet=True)
    assert [interface["trained"] for interface in circuit["interfaces"]] == [None] * 4
    assert (circuit["prompt"], "trained" in " ".join(circuit["summary"])) == ("plain", False)

    lab = ChatLab(load_model(tuned), None)
    games = rollout(load_agent(tuned), lab.games(16))
    assert circuit["play"]["success"]["mean"] == sum(game.reward for game in games) / 16 > 0

    evaluate(tuned, tmp_path / "games", depths=[2], episodes=40, quiet=True)
    third_moves = [game.steps[2] for game in read_episodes(tmp_path / "games") if len(game.steps) > 2]
    goes_up = sum(step.went_up for step in third_moves) / len(third_moves)
    at_dead_ends = [probe for game in games for probe in decisions(lab.format, game)[2:3]]
    assert Lab(tuned).run(at_dead_ends).log_probs[:, UP].exp().mean() == pytest.approx(goes_up, abs=0.1)
    assert goes_up > 0.8


@pytest.mark.parametrize(
    "move", [Move(1, reply="Let me see. down(1)"), Move(None, Outcome.CUT_SHORT, "Let me see.")]
)
def test_a_model_that_reasons_before_its_call_is_refused(tiny_lm, tmp_path, monkeypatch, move):
    monkeypatch.setattr(WritingPolicy, "read_move", lambda *_: move)
    with pytest.raises(InputError, match="mostly writes others, such as 'Let me see"):
        analyze(tiny_lm("llama", "smollm2"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_template_that_numbers_its_turns_is_refused(tmp_path):
    folder = save_tiny_lm(tmp_path / "model", "gpt2", "drops_calls")
    numbered = TURNS.replace("{{ m.content }}", "{{ m.content }} {{ loop.index }}")
    (tmp_path / "model" / "chat_template.jinja").write_text(numbered)
    with pytest.raises(InputError, match="by its place in the chat"):
        analyze(folder, tmp_path / "out")
