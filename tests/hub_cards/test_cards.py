"""A card's first paragraph says how its agent was made, and names all the help that it had."""

import json
import shutil

import pytest

from agents.bundled import BUNDLED, OVERLAYS
from hub_cards.cards import model_card
from tests.hub_cards.test_other_models import fine_tune
from tests.training.test_saved_agents import QUICK
from training.chat_warmup.losses import SUPERVISED_HEADS
from training.chat_warmup.switches import MODEL_TYPES, SWITCH_COUNT

CHAT = OVERLAYS["bundled-chat"]
NO_BASE = "--base_steps 0 --max_positions 128 --name_pool 16".split()


def opening(folder):
    return model_card(folder).partition("# A tree-search agent\n\n")[2].partition("\n\n")[0]


def edit_json(path, change):
    stored = json.loads(path.read_text())
    change(stored)
    path.write_text(json.dumps(stored))


@pytest.mark.parametrize(
    ("folder", "helps"),
    [
        (BUNDLED, ["supervised training on random text", "to echo the status.", "set up to copy"]),
        (OVERLAYS["bundled-gpt2"], ["distilgpt2", "lowest 4", "vocabulary was replaced", "240 actions"]),
        (CHAT, ["supervised warm-up", "where to look", "Steering", "Twelve switches", "GPU", "WordNet"]),
    ],
    ids=["small", "gpt2", "chat"],
)
def test_a_bundled_card_opens_with_all_the_help_that_its_agent_had(folder, helps):
    assert [words for words in helps if words not in opening(folder)] == []
    assert "reward alone" not in model_card(folder)


def test_reward_alone_is_claimed_only_of_one_run_from_nothing(cli, tiny_lm, tmp_path):
    def train(name, *flags):
        assert cli("train", *QUICK, *flags, "--output_dir", tmp_path / name)[0] == 0
        return opening(tmp_path / name)

    assert "from success reward alone" in train("first", *NO_BASE)
    fine_tune(tmp_path / "first", tmp_path / "tuned")  # It keeps the config, which tells only of PPO.
    tuned = opening(tmp_path / "tuned")
    ours = train("ours", "--model_name_or_path", tmp_path / "tuned")
    other = train("other", "--model_name_or_path", tiny_lm("llama"))
    assert "it may have had other training too" in tuned
    assert "whatever other tools did to that copy is not recorded" in ours
    assert "a model whose earlier training is not recorded" in other
    assert "reward alone" not in tuned + ours + other


@pytest.mark.parametrize("model_type", [*MODEL_TYPES, "gemma3"])
@pytest.mark.parametrize("switches", [True, False])
def test_a_warm_up_is_described_as_it_is_done_for_that_model(tmp_path, model_type, switches):
    for name in ("config.json", "run.json"):
        shutil.copy(CHAT / name, tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(model_type=model_type))
    edit_json(tmp_path / "run.json", lambda run: run["recipe"].update(switches=switches))
    text, heads = opening(tmp_path), sum(count for count, _ in SUPERVISED_HEADS.values())
    assert (f"{heads} attention heads where to look" in text) == (model_type == "llama")
    assert ("Steering vectors" in text) == switches
    assert ("Twelve switches" in text, SWITCH_COUNT) == (switches and model_type in MODEL_TYPES, 12)
