"""`export` and `push` take a model that was trained elsewhere, and claim nothing about its training."""

import shutil

import pytest
import torch
from datasets import Dataset
from huggingface_hub import ModelCard
from peft import LoraConfig
from transformers import AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

from agents import evaluate
from agents.evaluation.report import success_label
from agents.families.loading import load_model
from hub_cards import push
from tests.training.test_pretrained import IDS
from tree_tasks import InputError


def fine_tune(start, folder, peft_config=None):
    """Save a model after one step of the stock trainer, which writes a card and a pickle beside it."""
    args = SFTConfig(str(folder), max_steps=1, learning_rate=0.1, use_cpu=True, bf16=False, disable_tqdm=True)
    texts = Dataset.from_dict({"text": ["open n1 down(1)"]})
    model, tokenizer, _ = load_model(str(start))
    trainer = SFTTrainer(
        model, args, train_dataset=texts, processing_class=tokenizer, peft_config=peft_config
    )
    trainer.train()
    trainer.save_model()


def play(folder):
    settings = {"depths": [1], "episodes": 3, "mode": "likelihood", "temperature": 0.5, "quiet": True}
    return evaluate(folder, folder / "evaluation", **settings)["rows"][0]


@pytest.mark.parametrize(
    "adapter", [None, LoraConfig(r=2, target_modules="all-linear", task_type="CAUSAL_LM")]
)
def test_a_stock_trainers_folder_goes_up_whole_with_its_results(hub, cli, tiny_lm, tmp_path, adapter):
    folder = tmp_path / "tuned"
    fine_tune(tiny_lm("llama", "qwen"), folder, adapter)
    (folder / "run.json").write_text("My notes.")
    trainers_card, row = (folder / "README.md").read_text(), play(folder)

    pushed = push(folder, "tester/tuned")
    card, files = ModelCard(pushed.card), hub.repos["model", "tester/tuned"].files
    assert "did not see how it was trained" in card.text.split("\n\n")[1]
    assert success_label(row) in card.text.replace("\\", "")
    assert "in the mode likelihood, at temperature 0.5" in card.text
    assert not {"trl", "sft", "ppo", "grpo", "reinforcement-learning"} & set(card.data.tags)
    assert (card.data.license, card.data.base_model) == ("other", None)
    assert {"model.safetensors", "chat_template.jinja", "evaluation/results.json"} <= set(files)
    assert not {"run.json", "training_args.bin", "adapter_config.json"} & set(files)
    assert not [name for name, data in files.items() if str(tmp_path.parent).encode() in data]
    assert (folder / "README.md").read_text() == trainers_card

    assert [cli("export", folder, tmp_path / "out")[0] for _ in range(2)] == [0, 0]
    assert (tmp_path / "out" / "README.md").read_text() == pushed.card
    stock = AutoModelForCausalLM.from_pretrained(tmp_path / "out")(IDS).logits
    torch.testing.assert_close(stock, load_model(str(folder)).model(IDS).logits)
    assert not torch.allclose(stock, load_model(tiny_lm("llama", "qwen")).model(IDS).logits, atol=1e-3)


def test_results_of_earlier_weights_stay_behind_and_ones_own_card_goes_up(tiny_lm, tmp_path):
    folder = shutil.copytree(tiny_lm("llama", "qwen"), tmp_path / "model")
    play(folder)
    fine_tune(tiny_lm("llama", "qwen"), folder)
    pushed = push(folder, "tester/tuned", dry_run=True)
    assert ("It has no results" in pushed.card, "evaluation/results.json" in pushed.files) == (True, False)

    (folder / "README.md").write_text("My card.")
    assert push(folder, "tester/tuned", dry_run=True).card == "My card."
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(InputError, match="save the model there as safetensors"):
        push(folder, "tester/tuned", dry_run=True)
