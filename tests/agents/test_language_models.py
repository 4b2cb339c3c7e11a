import json
import shutil

import pytest
import torch

from agents import evaluate, load_agent, rollout
from agents.decoding.decoder import Decoder
from agents.families.loading import load_model
from tests.support.models import episodes
from tests.support.scripted import FORMATS, bare, perfect_call
from tree_tasks import Episode, InputError, Outcome, TaskFamily


def script(monkeypatch, agent, answer):
    """Make the model say `answer(prompt text)`, token by token, through the real generation loop."""
    tokenizer, choose, prompts = agent.format.tokenizer, agent.choose, {}

    def remember(player):
        for row, ids in player.prompts.items():
            prompts[row] = len(ids), [*tokenizer.encode(answer(tokenizer.decode(ids))), 0]
        return choose(player)

    def logits(_, sequences, counts):
        tokens = [
            prompts[row][1][len(ids) - prompts[row][0]]
            for (row, ids), count in zip(sequences.items(), counts, strict=True)
            if count
        ]
        return 100.0 * torch.nn.functional.one_hot(torch.tensor(tokens), len(tokenizer))

    monkeypatch.setattr(agent, "choose", remember)
    monkeypatch.setattr(Decoder, "logits", logits)


@pytest.mark.parametrize("template", ["qwen", "drops_calls"])
@pytest.mark.parametrize("style", FORMATS)
def test_a_scripted_perfect_model_always_wins(tiny_lm, monkeypatch, template, style):
    agent = load_agent(tiny_lm("llama", template))
    script(monkeypatch, agent, lambda prompt: FORMATS[style](*perfect_call(prompt)))
    (game,) = rollout(agent, [Episode(TaskFamily(1).task(0, 0).with_goal(2))])
    assert ([step.move.action for step in game.steps], game.outcome) == ([1, 0, 2], Outcome.GOAL)


def test_a_base_model_is_stopped_before_it_invents_results(tiny_lm, monkeypatch):
    agent = load_agent(tiny_lm("gpt2"), mode="generate")
    script(monkeypatch, agent, lambda prompt: f" {bare(*perfect_call(prompt))} open n1 up()")
    assert {game.outcome for game in rollout(agent, episodes(2, 3))} == {Outcome.GOAL}


def test_the_response_template_parses_first_and_keeps_the_prose(tiny_lm, monkeypatch):
    agent = load_agent(tiny_lm("llama", "qwen"))
    script(monkeypatch, agent, lambda prompt: "My note." + FORMATS["hermes"](*perfect_call(prompt)))
    assert rollout(agent, episodes(1, 1))[0].steps[0].move.content == "My note."


@pytest.mark.parametrize(
    ("template", "prompt", "note"),
    [
        ("qwen", "tools", ""),
        ("drops_calls", "plain", "drops the calls"),
        ("rejects_system", "plain", "no system"),
        ("drops_results", "plain", "drops the results"),
    ],
)
def test_a_lossy_template_falls_back_to_plain_turns_and_says_so(tiny_lm, template, prompt, note):
    described = load_agent(tiny_lm("llama", template)).describe()
    assert (described["mode"], described["prompt"], bool(described["notes"])) == (
        "generate",
        prompt,
        bool(note),
    )
    assert note in "".join(described["notes"])


def test_a_template_that_loses_history_is_refused(tiny_lm):
    with pytest.raises(InputError, match="even in plain turns"):
        load_agent(tiny_lm("llama", "last_turn_only"))


def test_cut_off_unreadable_and_context_full_are_told_apart(tiny_lm, monkeypatch):
    def ending(reply, context=4096, **options):
        with monkeypatch.context() as patch:
            agent = load_agent(tiny_lm("llama", "drops_calls"), **options)
            agent.context = context
            script(patch, agent, lambda _: reply)
            return rollout(agent, episodes(1, 1))[0]

    short = ending("Hm.")
    assert short.outcome == Outcome.UNREADABLE_REPLY
    assert ending("Hm. " * 20, max_new_tokens=5).outcome == Outcome.REPLY_CUT_OFF
    assert ending("Hm. " * 20, short.prompt_tokens + 5).outcome == Outcome.CONTEXT_FULL
    assert ending("down(1)", 50).outcome == Outcome.CONTEXT_FULL


@pytest.mark.parametrize(
    ("template", "mode"),
    [(None, "likelihood"), (None, "constrained"), ("qwen", "likelihood"), ("qwen", "generate")],
)
def test_batch_size_changes_nothing(tiny_lm, tmp_path, template, mode):
    def transcripts(size):
        options = {
            "mode": mode,
            "max_new_tokens": 4,
            "lenient": True,
            "step_limit": 3,
            "examples": 1,
            "temperature": 2.0,
        }
        evaluate(
            tiny_lm("llama", template),
            tmp_path / str(size),
            depths=[2],
            episodes=4,
            batch_size=size,
            quiet=True,
            **options,
        )
        return sorted((tmp_path / str(size) / "transcripts.jsonl").read_text().splitlines())

    assert transcripts(1) == transcripts(3)


def test_pickles_and_remote_code_are_not_loaded(tiny_lm, tmp_path):
    folder = shutil.copytree(tiny_lm("gpt2"), tmp_path / "pickled")
    torch.save(load_model(str(folder)).model.state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match="safetensors"):
        load_agent(folder)
    folder = shutil.copytree(tiny_lm("gpt2"), tmp_path / "custom")
    (folder / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(
        json.dumps(
            {"model_type": "custom", "auto_map": {"AutoConfig": "code.C", "AutoModelForCausalLM": "code.M"}}
        )
    )
    with pytest.raises(InputError, match="custom code"):
        load_agent(folder)
    assert not (tmp_path / "ran").exists()
