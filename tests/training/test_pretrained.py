"""Fine-tuning models that were not made for the game."""

import json

import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from agents import load_agent, rollout
from agents.bundled import BUNDLED_GPT2, OVERLAYS, REVISIONS, overlay
from agents.families.loading import load_model
from agents.trajectory import Batch
from tests.support.models import episodes, make_trainer, save_tiny_lm
from training import PPOConfig
from training.pretrain import adapt
from training.runs.settings import build_settings
from tree_tasks import InputError

IDS = torch.tensor([[0, 50, 7, 300, 9, 9]])


def assert_saved_as_trained(trainer, folder):
    trainer.train()
    trainer.save_model()
    with torch.no_grad():
        trained, saved = trainer.model.eval(), AutoModelForCausalLM.from_pretrained(folder)
        torch.testing.assert_close(saved(IDS).logits, trained(input_ids=IDS).logits, atol=1e-3, rtol=0)
    return saved


@pytest.mark.parametrize("bonus", ["entropies", "mean_log_probs"])
def test_the_bonuses_are_largest_when_all_actions_are_equally_likely(tiny_lm, tmp_path, bonus):
    trainer = make_trainer(tmp_path, *load_model(tiny_lm("gpt2"))[:2])
    policy, batch = trainer.policy, Batch.of(trainer.policy.sample(episodes(1, 8)), "cpu")
    branches = batch.branches[batch.choice_mask]
    assert policy.table.leaves[0, :2].tolist() == [1, 3]  # Up, or one of three downs.
    even = policy.table.leaves.log().clamp(min=-1e9).requires_grad_()
    scores = trainer.actor_critic.scores(batch, even[branches], torch.zeros(len(branches), 32))
    torch.testing.assert_close(scores.log_probs[batch.step_mask].exp().unique(), torch.tensor([0.25]))
    (slope,) = torch.autograd.grad(getattr(scores, bonus).sum(), even)
    assert slope.abs().max() < 1e-5


@pytest.mark.parametrize("kind", ["qwen3_moe", "gemma3", "llama4_text"])
def test_newer_families_train(tiny_lm, tmp_path, kind):
    trainer = make_trainer(tmp_path, *load_model(tiny_lm(kind))[:2], depths=[1], save_strategy="no")
    saved = assert_saved_as_trained(trainer, tmp_path)
    assert not torch.allclose(saved(IDS).logits, load_model(tiny_lm(kind)).model(IDS).logits, atol=1e-3)
    assert load_agent(tmp_path).describe()["mode"] == "constrained"


def test_a_pad_token_that_the_embeddings_lack_is_not_saved(tiny_lm, tmp_path):
    model, tokenizer, _ = load_model(tiny_lm("llama"))
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    saved = assert_saved_as_trained(make_trainer(tmp_path, model, tokenizer, save_strategy="no"), tmp_path)
    assert saved.config.pad_token_id == tokenizer.eos_token_id


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("lora", "train_embeddings", "embeddings_move"),
    [
        ({"target_modules": ["v_proj"]}, False, False),
        ({"target_modules": ["v_proj"]}, True, True),
        ({"target_modules": ["v_proj"], "modules_to_save": ["lm_head"]}, False, False),
        ({"target_modules": ["v_proj", "embed_tokens"]}, False, True),
    ],
)
def test_lora_on_tied_embeddings_is_saved_as_trained(tmp_path, lora, train_embeddings, embeddings_move):
    model, tokenizer, _ = load_model(save_tiny_lm(tmp_path / "start", "llama", tie_word_embeddings=True))
    before, peft_config = (
        model.get_input_embeddings().weight.clone(),
        LoraConfig(task_type="CAUSAL_LM", **lora),
    )
    options = {"learning_rate": 1e-2, "train_embeddings": train_embeddings, "save_strategy": "no"}
    trainer = make_trainer(tmp_path / "run", model, tokenizer, peft_config=peft_config, **options)
    saved = assert_saved_as_trained(trainer, tmp_path / "run")
    assert torch.equal(saved.get_input_embeddings().weight, before) != embeddings_move


def test_a_half_precision_checkpoint_is_trained_in_full_precision(tiny_lm, tmp_path):
    model, tokenizer, _ = load_model(tiny_lm("llama"))
    before = model.bfloat16().model.layers[0].mlp.up_proj.weight.float()
    make_trainer(tmp_path, model, tokenizer, learning_rate=3e-5, save_strategy="no").train()
    assert (model.model.layers[0].mlp.up_proj.weight != before).float().mean() > 0.99


def test_deepspeed_is_refused_however_it_was_chosen(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(InputError, match="DEEPSPEED"):
        PPOConfig()


def adapted(tmp_path, kind):
    model, tokenizer, _ = load_model(save_tiny_lm(tmp_path / "start", kind, num_hidden_layers=3))
    return adapt.with_single_tokens(model, tokenizer, k=3, name_pool=128)


def test_each_word_borrows_its_own_embedding_and_the_policy_starts_uniform(tmp_path):
    model, tokenizer = adapted(tmp_path, "gpt2")
    ordinary = load_model(str(tmp_path / "start")).model.transformer.wte.weight
    borrowed = (model.transformer.wte.weight[2:, None] == ordinary).all(-1).nonzero()[:, 1]
    assert len(borrowed.unique()) == len(tokenizer) - 2 == 3 + 4 + 128
    assert not model.lm_head.weight.any()


def test_the_layers_that_are_kept_compute_what_they_did(tiny_lm):
    model = load_model(tiny_lm("gpt2")).model
    expected = model.transformer.ln_f(model(IDS, output_hidden_states=True).hidden_states[1])
    torch.testing.assert_close(adapt.with_layers(model, 1).transformer(IDS)[0], expected)
    with pytest.raises(InputError, match="has only 2"):
        adapt.with_layers(model, 3)


def test_induction_heads_are_found_where_they_are():
    scores = adapt.induction_scores(load_model("bundled").model)
    assert scores[0] < 0.1 < 0.6 < scores[1]


def test_a_real_vocabulary_gets_the_short_recipe_and_released_flags_still_work(tmp_path):
    start = {"model_name_or_path": save_tiny_lm(tmp_path, "gpt2", vocab_size=12_000)}
    assert build_settings(start).run.single_tokens
    assert build_settings(start | {"depths": [1, 2, 3]}).args.thresholds == [0.85] * 3
    for flags in ({"use_peft": True}, {"name_pool": 100_000}, {"single_tokens": False}):
        assert not build_settings(start | flags).run.single_tokens


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    from tree_tasks.cli import main

    folder = tmp_path_factory.mktemp("adapted")
    start = save_tiny_lm(folder / "start", "gpt2", num_hidden_layers=4)
    flags = "--single_tokens --keep_layers 3 --max_steps 16 --save_steps 8 --save_total_limit 2 --bf16 false"
    flags += " --learning_rate 0.01 --eval_episodes 4 --analyze false --threads 1 --thresholds 0"
    assert (
        main(["train", "--model_name_or_path", start, "--output_dir", str(folder / "run"), *flags.split()])
        == 0
    )
    return folder / "run"


def test_the_agent_is_a_stock_model_whose_generate_is_the_policy(run):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(run), AutoTokenizer.from_pretrained(run)
    assert (type(model).__name__, model.config.n_layer) == ("GPT2LMHeadModel", 3)
    game = episodes(2, 1, name_pool=128)[0]
    inputs = tokenizer(str(game.observation), return_tensors="pt")
    chances = model.generate(**inputs, output_scores=True, return_dict_in_generate=True).scores[0].softmax(-1)
    policy = load_agent(run).sample([game])[0].logits[0].softmax(-1)
    torch.testing.assert_close(chances[0, 5:9], policy)
    assert policy.std() > 0.01
    card = (run / "README.md").read_text()
    assert "Only its lowest 3 layers" in card
    assert "Training contexts were long, though no tree was deeper than 2" in card


def test_it_resumes_exactly(cli, run, tmp_path):
    flags = ["--output_dir", tmp_path, "--eval_episodes", 0, "--analyze", "false", "--threads", 1]
    assert (
        cli(
            "train",
            "--resume_from_checkpoint",
            min(run.glob("checkpoint-*"), key=lambda p: int(p.name[11:])),
            *flags,
        )[0]
        == 0
    )
    assert (tmp_path / "model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()


def test_an_overlay_holds_what_was_trained_and_gives_the_agent_back(run, tmp_path, monkeypatch):
    overlay.write_overlay(run, tmp_path / "overlay")
    stored = load_file(tmp_path / "overlay" / overlay.OVERLAY_FILE)
    assert {name.split(".")[2] for name in stored if ".h." in name} == {"1", "2"}
    monkeypatch.setitem(OVERLAYS, "bundled-gpt2", tmp_path / "overlay")
    whole = load_model("bundled-gpt2").model.state_dict()
    for name, weight in load_file(run / "model.safetensors").items():
        assert torch.equal(whole[name], weight.half().float() if name in stored else weight)
    assert all(game.outcome for game in rollout(load_agent("bundled-gpt2"), episodes(2, 4)))


def test_the_bundled_gpt2_is_small_was_measured_as_it_is_and_says_when_it_cannot_be_assembled(
    cli, hub, tmp_path
):
    results = json.loads((BUNDLED_GPT2 / "evaluation" / "results.json").read_text())
    assert results["models"]["bundled-gpt2"]["revision"] == REVISIONS["bundled-gpt2"]
    assert sum(path.stat().st_size for path in BUNDLED_GPT2.rglob("*")) < 30e6
    status, _, error = cli("evaluate", "--model", "bundled-gpt2", "--output_dir", tmp_path)
    assert (status, error.count("\n"), "distilgpt2, which must be downloaded once" in error) == (2, 1, True)
