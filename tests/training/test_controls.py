"""The controls: each changes what it says, and the baseline is labelled."""

import json

import pytest
import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file

from agents import load_agent
from agents.families import fast_path
from tests.support.models import episodes
from training.runs.settings import OPERATIONAL, read_recipe
from training.studies import STUDY_RECIPES

BASE = "--base_steps 400 --base_lengths 8 16 --max_positions 512 --name_pool 256 --analyze false"
"""That of `short_run`, so it is trained only once."""
TINY = "--base_steps 2 --base_lengths 4 --max_positions 256 --name_pool 64 --eval_episodes 0 --analyze false"
RATES = {"learning_rate", "attention_lr_scale"}


@pytest.mark.parametrize(
    ("recipe", "change"),
    [("no-base", "base_steps"), ("learned-positions", "learned_positions"), ("imitation", "imitation")],
)
def test_a_control_changes_one_thing_and_its_rates(recipe, change):
    path = recipe if recipe == "imitation" else STUDY_RECIPES / f"{recipe}.yaml"
    assert read_recipe(path).keys() - OPERATIONAL - RATES == {change}


@pytest.mark.parametrize(("recipe", "change"), [("paper-depth1-only", [1]), ("paper-depth2-only", [2])])
def test_the_papers_curricula_keep_up_with_its_recipe(recipe, change):
    assert read_recipe(STUDY_RECIPES / f"{recipe}.yaml") == read_recipe("paper") | {"depths": change}


def test_imitation_learns_dfs_and_says_what_it_is_everywhere(cli, tmp_path):
    flags = f"--config imitation {BASE} --depths 1 --max_steps 120 --eval_depths 1 --eval_episodes 100"
    assert cli("train", *flags.split(), "--output_dir", tmp_path)[0] == 0
    results = json.loads((tmp_path / "evaluation" / "results.json").read_text())
    assert results["rows"][0]["success_rate"] > 0.8
    assert results["models"]["agent"]["imitation"]
    assert "imitation baseline" in (tmp_path / "evaluation" / "report.html").read_text()
    card = ModelCard.load(tmp_path / "README.md")
    assert ("imitation baseline" in card.text, "PPO" in card.text) == (True, False)
    assert {"sft", "ppo", "reinforcement-learning"} & set(card.data.tags) == {"sft"}


def test_learned_positions_train_and_the_fast_path_reads_them(cli, tmp_path):
    assert (
        cli(
            "train",
            "--config",
            STUDY_RECIPES / "learned-positions.yaml",
            *TINY.split(),
            "--max_steps",
            8,
            "--eval_depths",
            1,
            "--output_dir",
            tmp_path,
        )[0]
        == 0
    )
    base, trained = (
        load_file(folder / "model.safetensors")["transformer.wpe.weight"]
        for folder in (tmp_path / "base", tmp_path)
    )
    assert base.any() and not torch.equal(base, trained)
    policy = load_agent(tmp_path)
    policy.model.transformer.wpe.weight.data.normal_(generator=torch.Generator().manual_seed(0))
    fast = policy.sample(episodes(2, 16, name_pool=64))
    policy.fast = False
    for ours, stock in zip(fast, policy.sample(episodes(2, 16, name_pool=64)), strict=True):
        torch.testing.assert_close(ours.states, stock.states, atol=1e-4, rtol=0)
        ids = torch.tensor([ours.ids])
        at = torch.arange(2, ids.shape[1], 3)[None]
        torch.testing.assert_close(
            fast_path.hidden_states(policy.model, ids, at, at > 0), stock.states, atol=1e-4, rtol=0
        )


def test_gpt2s_queries_and_keys_learn_at_attentions_rate(cli, tmp_path):
    flags = f"--architecture gpt2 {TINY} --max_steps 8 --eval_depths 1 --attention_lr_scale 0.01"
    assert cli("train", *flags.split(), "--output_dir", tmp_path)[0] == 0
    base, trained = (
        load_file(folder / "model.safetensors")["transformer.h.1.attn.c_attn.weight"]
        for folder in (tmp_path / "base", tmp_path)
    )
    queries, keys, values = (part.abs().max() for part in (trained - base).chunk(3, 1))
    assert 0 < max(queries, keys) < 0.02 * values
