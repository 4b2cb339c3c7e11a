"""A card's first paragraph says how its agent was made, and names all the help that it had."""

import json
import re
import shutil
from contextlib import chdir

import pytest

from agents import load_agent
from agents.bundled import BUNDLED, OVERLAYS
from hub_cards.cards import model_card
from tests.hub_cards.test_other_models import fine_tune
from tests.support.models import make_trainer, random_agent
from tests.training.test_saved_agents import QUICK
from training.chat_warmup.losses import SUPERVISED_HEADS
from training.chat_warmup.switches import MODEL_TYPES, SWITCH_COUNT
from tree_tasks import Episode, TaskFamily
from tree_tasks.game.moves import FORGET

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


@pytest.mark.parametrize(
    ("memory", "told"),
    [("own:6", "had the tool `forget()`"), ("last:5", "its last 5 turns"), ("folded", "folded for it")],
)
def test_a_cards_code_shows_the_turns_that_the_agents_memory_does(tmp_path, memory, told):
    make_trainer(tmp_path, *random_agent(), memory=memory).save_model()
    card, format = model_card(tmp_path), load_agent(tmp_path).format
    assert (told in opening(tmp_path), f"--memory {memory}" in card) == (True, True)
    task = TaskFamily(2).task(0, 0)
    game = Episode(task.with_goal(task.leaves[-1]), memory=memory)
    search = [1, 0, 2, 0, 3, 0, 0]
    if memory == "own:6":  # 4 is forget().
        search = [1, 0, 4, 2, 0, 4, 3, 0, 4, 0, 4, 4, 4, 4]
    moves = iter([1, *search, 2, *search, 3, 1, 0, 2, 0, 3])

    def without_names(ids):
        return re.sub(r"n\d+", "n", format.tokenizer.decode(ids))

    def choose():
        assert 0 <= models_choice() <= 4
        shown = variables["tokenizer"].apply_chat_template(variables["messages"])["input_ids"]
        assert without_names(shown) == without_names(format.render(game).ids)
        move = next(moves)
        game.step(FORGET if move == 4 else move)
        return move

    setup, start, loop = re.search(r"```python\n(.*?)```", card, re.S)[1].partition("while node")
    with chdir(tmp_path):
        exec(setup, variables := {})
    models_choice = variables["choose"]
    variables.update(choose=choose, depth=2, goal=(3, 3))
    exec(start + loop, variables)
    assert variables["node"] == ((3, 3) if game.outcome == "goal" else (3,))
    assert game.outcome == ("memory_full" if memory == "own:6" else "goal")
