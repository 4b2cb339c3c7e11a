"""Training in the chat format."""

import json

import pytest
import torch
from peft import LoraConfig
from transformers import AutoTokenizer

from agents import evaluate, load_agent
from agents.families.loading import load_model
from agents.policies.writing import ReplyReader
from agents.rendering.encoding import ChatTemplate
from agents.rendering.text import ChatFormat
from agents.trajectory import Batch
from hub_cards.cards import model_card
from tests.agents.test_chat_templates import SHIPPED, tokenizer_with
from tests.support.models import TEMPLATES, at_root, episodes, make_trainer
from training import extend_template
from training.runs.settings import build_settings, given_values
from tree_tasks import InputError, Outcome, View, tool_schemas
from tree_tasks.interfaces.base import UPDOWN
from tree_tasks.text.prompts import conversation, sample_episode


def chat_trainer(folder, start, **options):
    options = {"format": "chat", "max_new_tokens": 20, "depths": [1]} | options
    return make_trainer(folder, *load_model(str(start))[:2], **options)


def test_shipped_templates_are_kept_or_extended_so_that_calls_are_read_back():
    kept, extended, exact = 0, 0, 0
    for name, template in list(SHIPPED.items())[::3]:
        tokenizer = tokenizer_with(template)
        try:
            extend_template(tokenizer)
            chat = ChatFormat(tokenizer, {tokenizer.eos_token_id})
        except InputError:  # Mostly because its turns end in a token that this tokenizer lacks.
            continue
        kept, extended = (
            kept + (tokenizer.chat_template == template),
            extended + ("new.chat" in tokenizer.chat_template),
        )
        exact += chat.matches_server
        prompt, reader = (
            tokenizer.decode(chat.render(sample_episode(0)).ids),
            ReplyReader(tokenizer, None, tools=True, strict=True),
        )
        for action, tokens in enumerate(chat.calls(UPDOWN, View(3))):
            assert (
                reader.read(prompt, tokenizer.decode(tokens[:-1]), "<|im_end|>", at_root()).action == action
            ), name
    assert min(kept, extended) >= 2
    assert exact >= 8


DOWN = "<call> down <child> 2 </></call>"


@pytest.mark.parametrize("name", ["drops_calls", "rejects_system"])
def test_an_extended_template_shows_the_game_and_leaves_other_chats_alone(name):
    tokenizer, talk = tokenizer_with(TEMPLATES[name]), [{"role": "user", "content": "Hi"}]
    before = tokenizer.apply_chat_template(talk, tokenize=False)
    extend_template(tokenizer)
    once = tokenizer.chat_template
    extend_template(tokenizer)
    assert (tokenizer.chat_template, tokenizer.apply_chat_template(talk, tokenize=False)) == (once, before)
    text = ChatTemplate(tokenizer, plain=False).text(sample_episode())
    assert all(part in text for part in ("Find the goal", "Move to a child", DOWN))
    call = tokenizer.parse_response("\n<call> up </call><|im_end|>", prefix=text)["tool_calls"]
    assert call == [{"type": "function", "function": {"name": "up", "arguments": {}}}]


@pytest.mark.parametrize(
    ("reply", "read"),
    [
        (DOWN, 2),
        (f"<think>Hm.</think>\n{DOWN}", 2),
        (f"So: {DOWN}", Outcome.UNREADABLE_REPLY),
        (DOWN[:-11], Outcome.UNREADABLE_REPLY),
        ("[down(child=2)]", Outcome.UNREADABLE_REPLY),
        ('{"name": "up", "parameters": {}}', Outcome.UNREADABLE_REPLY),
        (DOWN.replace("2", "7"), Outcome.NO_SUCH_ACTION),
    ],
)
def test_only_a_call_that_a_server_reads_is_a_move(caller, reply, read):
    policy = load_agent(caller)
    tokens = policy.format.tokenizer.encode(f"\n{reply}<|im_end|>", add_special_tokens=False)
    move = policy.read_move(policy.format.render(at_root()).ids, tokens, at_root())
    assert (move.error or move.action) == read


def test_what_is_trained_on_is_what_was_sampled(caller, tmp_path):
    trainer = chat_trainer(tmp_path, caller, temperature=1.6)
    policy, games = trainer.policy, episodes(2, 24, lenient=False)
    trajectories, tokenizer = policy.sample(games), trainer.processing_class
    batch = Batch.of(trajectories, "cpu")
    scores = trainer.actor_critic(batch)
    for row, (game, trajectory) in enumerate(zip(games, trajectories, strict=True)):
        steps, positions, _, tokens, _ = torch.tensor(trajectory.choices).T
        assert [trajectory.ids[at + 1] for at in positions[:-1]] == tokens[:-1].tolist()
        plain = (trainer.model(torch.tensor([trajectory.ids])).logits[0, positions] / 1.6).log_softmax(-1)
        for number, step in enumerate(game.steps):
            own = steps == number
            assert tokenizer.decode(tokens[own]).removesuffix("<|im_end|>") == step.move.reply
            expected = plain[own].gather(1, tokens[own, None]).sum()
            torch.testing.assert_close(scores.log_probs[row, number], expected, atol=1e-3, rtol=1e-4)
    lost = [game for game in games if game.outcome in (Outcome.UNREADABLE_REPLY, Outcome.REPLY_CUT_OFF)]
    assert lost
    assert not any(game.reward for game in lost)
    assert max(len(game.steps) for game in games) > 2


def test_a_server_renders_our_prompt_after_canonical_replies(caller):
    policy, games = load_agent(caller), episodes(2, 16)
    tokenizer, compared = AutoTokenizer.from_pretrained(caller), 0
    for game, trajectory in zip(games, policy.sample(games), strict=True):
        if game.canonical_replies == len(game.steps) > 1:
            messages = conversation(game, plain=False)[:-2]
            served = tokenizer.apply_chat_template(
                messages, tools=tool_schemas(3), add_generation_prompt=True
            )
            assert trajectory.ids[: len(served["input_ids"])] == served["input_ids"]
            compared += 1
    assert compared >= 3


def test_guessing_ahead_saves_passes_and_changes_no_token(caller, monkeypatch):
    played, counts = [], []
    for guesses in (True, False):
        policy, calls = load_agent(caller, temperature=1.3), []
        if not guesses:
            monkeypatch.setattr("agents.policies.writing.likely_tokens", lambda *_: ())
        with policy.model.register_forward_hook(lambda *_, calls=calls: calls.append(1)):
            played.append([trajectory.ids for trajectory in policy.sample(episodes(2, 12, lenient=False))])
        counts.append(len(calls))
    assert played[0] == played[1]
    assert counts[0] < counts[1]


def test_a_call_that_is_paid_becomes_likelier(caller, tmp_path):
    def second_first(environments, **_):
        return [float(game.steps[0].move.action == 2) for game in environments]

    options = {
        "max_steps": 20,
        "per_device_train_batch_size": 16,
        "learning_rate": 2e-3,
        "logging_steps": 4,
        "lam": 1.0,
        "exploration_coef": 0.0,
    }
    trainer = chat_trainer(tmp_path, caller, reward_funcs=[second_first], **options)
    trainer.train()
    first, *_, last = [entry for entry in trainer.state.log_history if "success" in entry]
    assert last["reward"] > first["reward"] + 0.2
    assert last["unreadable_share"] <= last["not_canonical_share"] < 0.3


@pytest.mark.parametrize(
    "options",
    [
        {"peft_config": LoraConfig(target_modules="all-linear"), "beta": 0.1, "bf16": True},
        {"beta": 0.1, "gradient_accumulation_steps": 2, "activation_checkpointing": True},
    ],
)
def test_trl_options(caller, tmp_path, options):
    trainer = chat_trainer(tmp_path, caller, logging_steps=1, per_device_train_batch_size=4, **options)
    trainer.train()
    divergences = [entry["kl"] for entry in trainer.state.log_history if "kl" in entry]
    assert divergences[0] < 1e-3 < max(divergences) or divergences[0] < max(divergences) / 10
    trainer.save_model()
    row = evaluate(tmp_path, tmp_path / "played", depths=[1], episodes=8, quiet=True)["rows"][0]
    assert row["replies"] >= 8


def test_a_run_with_a_warm_up_resumes_exactly_and_keeps_its_base(cli, tiny_lm, tmp_path):
    flags = (
        f"--model_name_or_path {tiny_lm('llama', 'drops_calls')} --format chat --call_steps 3 --max_steps 8 "
        "--use_peft --beta 0.1 --save_steps 4 --save_total_limit 2 --per_device_train_batch_size 2 "
        "--max_new_tokens 20 --eval_episodes 0 --analyze false"
    ).split()
    assert cli("train", *flags, "--output_dir", tmp_path)[0] == 0
    whole = (tmp_path / "model.safetensors").read_bytes()
    (tmp_path / "run.json").unlink()
    status, out, _ = cli("train", "--resume_from_checkpoint", tmp_path / "checkpoint-4", *flags[-4:])
    assert (status, "Warm-up" in out) == (0, False)
    assert (tmp_path / "model.safetensors").read_bytes() == whole
    assert load_agent(tmp_path / "base").describe()["prompt"] == "chat"
    assert json.loads((tmp_path / "config.json").read_text())["tree_tasks"]["format"] == "chat"


@pytest.mark.parametrize(
    ("model", "flags", "cause"),
    [
        (None, [], "needs a chat model"),
        ("bundled", [], "needs a chat model"),
        (("llama",), [], "with a chat template"),
        (("llama", "other_ending"), [], "does not stop"),
        (("llama", "last_turn_only"), [], "even when extended"),
        (("llama", "drops_calls"), ["--single_tokens"], "own tokens"),
        (("llama", "drops_calls"), ["--context_actions", 8], "compact format"),
    ],
)
def test_refusals(cli, tiny_lm, tmp_path, model, flags, cause):
    start = ["--model_name_or_path", tiny_lm(*model) if isinstance(model, tuple) else model] if model else []
    status, _, error = cli("train", "--format", "chat", *start, *flags, "--output_dir", tmp_path / "run")
    assert (status, cause in error, (tmp_path / "run").exists()) == (2, True, False)


def test_ones_own_depths_replace_the_recipes_stages_and_thresholds(caller):
    flags = ["--model_name_or_path", caller, "--depths", "1"]
    assert build_settings(given_values(flags)).args.thresholds == [0.85]


def test_an_agent_of_ragged_trees_stores_their_rules(caller, tmp_path):
    chat_trainer(tmp_path, caller, shape="ragged").save_model()
    assert "up to 3 children" in model_card(tmp_path)


def test_the_syntax_loss_counts_every_call_of_the_turn_as_good(caller, tmp_path):
    trainer = chat_trainer(tmp_path, caller)
    policy, games = trainer.policy, episodes(2, 8)
    trajectories = policy.sample(games)
    scores = trainer.actor_critic(Batch.of(trajectories, "cpu"))
    for row, (game, trajectory) in enumerate(zip(games, trajectories, strict=True)):
        plain = trainer.model(torch.tensor([trajectory.ids])).logits[0].softmax(-1)
        for number, turn in enumerate(policy.format.render(game).turns[: len(game.steps)]):
            begun, expected = (), 0.0
            for _, position, _, token, _ in (choice for choice in trajectory.choices if choice[0] == number):
                if following := {call[len(begun)] for call in turn.calls if call[: len(begun)] == begun}:
                    expected += plain[position, list(following)].sum().log()
                begun += (token,)
            torch.testing.assert_close(scores.well_formed[row, number], expected, atol=1e-3, rtol=1e-4)
