"""The KL reference is the starting policy, and what is saved is what was trained."""

import json
import math

import pytest
import torch
from peft import LoraConfig, PeftModel, PromptTuningConfig, get_peft_model
from tokenizers import AddedToken
from transformers import AutoModelForCausalLM, AutoTokenizer

from agents import evaluate, load_agent
from agents.bundled import BUNDLED_GPT2
from agents.families.config import AgentConfig
from agents.families.loading import load_model
from agents.policies.writing import ReplyReader
from hub_cards import push
from hub_cards.cards import model_card
from tests.agents.test_chat_templates import SHIPPED, tokenizer_with
from tests.support.models import TEMPLATES, make_trainer, random_agent, save_tiny_lm
from tests.training.test_pretrained import IDS, assert_saved_as_trained
from training import extend_template
from training.rl.checkpoints import checkpoints_in
from tree_tasks import InputError, tool_schemas
from tree_tasks.text.prompts import conversation, sample_episode

QUICK = "--eval_episodes 0 --analyze false --per_device_train_batch_size 2 --max_steps 4".split()


def lora(**options):
    return LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM", **options)


@pytest.mark.parametrize(
    "options",
    [
        {"peft_config": lora(init_lora_weights="pissa")},
        {"peft_config": lora(init_lora_weights="olora")},
        {"peft_config": lora(use_dora=True), "train_embeddings": True},
        {"peft_config": lora(), "bf16": True},
        {"train_layers": 1, "bf16": True, "gradient_accumulation_steps": 2},
    ],
    ids=["pissa", "olora", "dora", "lora-bf16", "layers-bf16"],
)
def test_before_any_update_the_kl_is_zero_and_the_ratio_one(caller, tmp_path, options):
    shared = {
        "beta": 0.1,
        "logging_steps": 1,
        "max_steps": 2,
        "depths": [1],
        "max_new_tokens": 20,
        "save_strategy": "no",
    }
    trainer = make_trainer(
        tmp_path,
        *load_model(caller)[:2],
        per_device_train_batch_size=2,
        learning_rate=1e-2,
        **shared,
        **options,
    )
    trainer.train() if options.get("bf16") else assert_saved_as_trained(trainer, tmp_path)
    first, second, _ = trainer.state.log_history
    assert max(first["kl"], abs(first["approx_kl"])) < 1e-9 < 1e-6 < min(second["kl"], second["approx_kl"])


def test_a_model_that_has_an_adapter_trains_on_and_so_does_its_folder(cli, tiny_lm, tmp_path):
    start, tokenizer, _ = load_model(tiny_lm("llama"))
    get_peft_model(start, lora(init_lora_weights=False)).save_pretrained(tmp_path / "adapter")

    def adapted(**options):
        return PeftModel.from_pretrained(load_model(tiny_lm("llama")).model, tmp_path / "adapter", **options)

    model = adapted(is_trainable=True)
    before = model.eval()(input_ids=IDS).logits.detach()
    trainer = make_trainer(tmp_path / "run", model, tokenizer, beta=0.1, logging_steps=1, learning_rate=1e-2)
    saved = assert_saved_as_trained(trainer, tmp_path / "run")
    assert trainer.state.log_history[0]["kl"] == 0
    assert not torch.allclose(saved(IDS).logits, before, atol=1e-3)
    assert load_agent(tmp_path / "run").describe()["mode"] == "constrained"
    torch.testing.assert_close(
        load_model(str(tmp_path / "adapter")).model(IDS).logits, before, atol=1e-4, rtol=0
    )
    assert (
        cli("train", "--model_name_or_path", tmp_path / "adapter", *QUICK, "--output_dir", tmp_path / "next")[
            0
        ]
        == 0
    )

    prompted = get_peft_model(
        load_model(tiny_lm("llama")).model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    for unusable, cause in ((adapted(), "is_trainable=True"), (prompted, "use LoRA")):
        with pytest.raises(InputError, match=cause):
            make_trainer(tmp_path, unusable, tokenizer)


@pytest.mark.filterwarnings("ignore::tree_tasks.errors.InputWarning")
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(
            (name, None)
            for name in (
                "qwen3_thinking_2507",
                "deepseek_r1_distill",
                "nemotron_3_nano",
                "olmo3_think",
                "llama3_2",
                "deepseekv3",
            )
        ),
        ("qwen3", {"enable_thinking": False}),
        ("nemotron_3_nano", {"enable_thinking": False}),
    ],
)
def test_stock_rendering_gives_the_prompts_of_training(tiny_lm, tmp_path, name, arguments):
    model, tokenizer = load_model(tiny_lm("llama")).model, tokenizer_with(SHIPPED[name])
    if ends := {"deep": "<｜end▁of▁sentence｜>", "llam": "<|eot_id|>"}.get(name[:4]):
        tokenizer.add_special_tokens({"eos_token": AddedToken(ends, special=True)})
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    options = {"format": "chat", "depths": [1], "max_new_tokens": 2, "chat_template_kwargs": arguments}
    trainer = make_trainer(tmp_path, model, tokenizer, **options)
    trainer.save_model()
    chat, game, stock = trainer.policy.format, sample_episode(), AutoTokenizer.from_pretrained(tmp_path)
    text = stock.apply_chat_template(
        conversation(game, plain=False), tools=tool_schemas(3), add_generation_prompt=True, tokenize=False
    )
    assert (
        text
        == tokenizer.decode(chat.render(game).ids)
        == tokenizer.decode(load_agent(tmp_path).format.render(game).ids)
    )
    assert text.rstrip().endswith("</think>") == bool(arguments)
    reader = ReplyReader(stock, model.config, tools=True, strict=True)
    *reply, end = chat.render(game).calls[2]
    assert reader.read(text, stock.decode(reply), stock.decode(end), game).action == 2


def test_content_may_come_as_a_list_of_texts():
    tokenizer, chat = tokenizer_with(TEMPLATES["drops_calls"]), conversation(sample_episode(), plain=False)
    extend_template(tokenizer)
    listed = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in chat]
    first, second = (
        tokenizer.apply_chat_template(each, tools=tool_schemas(3), tokenize=False) for each in (chat, listed)
    )
    assert first == second


def test_the_command_keeps_template_arguments_a_processor_and_the_end_token(cli, tmp_path):
    start = save_tiny_lm(tmp_path / "start", "gemma3", "qwen", eos_token_id=1)
    (tmp_path / "start" / "processor_config.json").write_text('{"processor_class": "Gemma3Processor"}')
    flags = [
        "--format",
        "chat",
        "--call_steps",
        1,
        "--max_new_tokens",
        2,
        "--depths",
        1,
        "--chat_template_kwargs",
        '{"enable_thinking": false}',
    ]
    run = tmp_path / "run"
    assert cli("train", "--model_name_or_path", start, *QUICK, *flags, "--output_dir", run)[0] == 0
    assert cli("train", "--resume_from_checkpoint", run, *QUICK, "--max_steps", 8)[0] == 0
    for folder in (run, run / "base", run / "checkpoint-8"):
        assert (folder / "processor_config.json").is_file()
        assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [0, 1]
        assert load_agent(folder).first_prompt(sample_episode(0)).endswith("</think>\n\n")
    assert "processor_config.json" in push(run, "user/agent", dry_run=True).files


VARIANT = """
from tree_tasks import Episode

class Spoiled(Episode):
    played = 0

    @property
    def reward(self):
        Spoiled.played += 1
        return float("nan") if Spoiled.played > 8 else super().reward
"""


def test_a_reward_that_is_not_finite_stops_the_run_and_keeps_the_checkpoint(cli, tmp_path):
    (tmp_path / "variant.py").write_text(VARIANT)
    flags = "--base_steps 0 --max_positions 128 --name_pool 16 --max_steps 8 --save_steps 4".split()
    run = tmp_path / "run"
    status, _, error = cli(
        "train", *QUICK[:-2], *flags, "--environment", f"{tmp_path}/variant.py:Spoiled", "--output_dir", run
    )
    assert (status, "reward is not finite at step 5" in error) == (2, True)
    assert (list(checkpoints_in(run)), (run / "model.safetensors").exists()) == ([4], False)
    assert all(weight.isfinite().all() for weight in load_model(str(run / "checkpoint-4")).model.parameters())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"reward_funcs": [lambda prompts, **_: [math.nan] * len(prompts)]}, "reward function's value"),
        ({"reward_funcs": [lambda prompts, **_: [1e30] * len(prompts)]}, "the loss"),
        (
            {
                "learning_rate": 1e38,
                "optim": "sgd",
                "max_grad_norm": 0,
                "head_lr_scale": 3,
                "vf_coef": 1e9,
                "max_steps": 1,
            },
            "a weight",
        ),
    ],
)
def test_nothing_that_is_not_finite_is_saved(tmp_path, options, cause):
    with pytest.raises(InputError, match=f"{cause} is not finite"):
        make_trainer(tmp_path, *random_agent(), depths=[1], **options).train()
    assert not checkpoints_in(tmp_path)


def test_a_card_describes_every_stage(cli, tmp_path):
    small = "--base_steps 0 --max_positions 128 --name_pool 16".split()
    assert cli("train", "--imitation", *small, *QUICK, "--output_dir", tmp_path / "first")[0] == 0
    assert ", and no reward" in (tmp_path / "first" / "README.md").read_text()

    def brevity(prompts, **_):
        return [0.0] * len(prompts)

    make_trainer(
        tmp_path / "second", *load_model(str(tmp_path / "first"))[:2], name_pool=16, reward_funcs=brevity
    ).save_model()
    assert (
        cli("train", "--model_name_or_path", tmp_path / "second", *QUICK, "--output_dir", tmp_path / "third")[
            0
        ]
        == 0
    )
    card = (tmp_path / "third" / "README.md").read_text()
    assert "it was shown games of depth-first search on trees of depth up to 2.\n" in card
    assert "on trees of depth 2.\n**It was paid by custom reward functions**" in card
    assert (card.count("PPO then trained"), "no reward" in card, "reward alone" in card) == (2, False, False)
    (described,) = evaluate(
        tmp_path / "third", tmp_path / "e", depths=[1], episodes=1, name_pool=16, quiet=True
    )["models"].values()
    assert (described["imitation"], described["earlier_training"][0]["reward_funcs"]) == (True, ["brevity"])


def test_a_run_from_a_released_agent_says_what_that_was(cli, tiny_lm, tmp_path):
    status, out, _ = cli("train", "--model_name_or_path", "bundled", *QUICK, "--output_dir", tmp_path)
    card = (tmp_path / "README.md").read_text()
    assert (status, "won 1.000 of its recent games" in out, "Depth 1: won 1.00" in card) == (0, True, True)
    assert ("*recall base*" in card, card.count("PPO then trained")) == (True, 2)

    model = AutoModelForCausalLM.from_pretrained(
        tiny_lm("gpt2")
    )  # In place of the weights, which need the Hub.
    model.config.tree_tasks = json.loads((BUNDLED_GPT2 / "config.json").read_text())["tree_tasks"]
    model.name_or_path = str(BUNDLED_GPT2)
    model.config.tree_tasks["history"] = AgentConfig.of(model).history
    model.save_pretrained(tmp_path / "tuned")
    card = model_card(tmp_path / "tuned")
    assert ("base_model: distilbert/distilgpt2" in card, "lowest 4 layers were kept" in card) == (True, True)
    assert "license_link: https://huggingface.co/distilbert/distilgpt2" in card
