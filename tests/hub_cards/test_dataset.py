import json
import re

import pytest
from datasets import List, Value, load_dataset
from trl import SFTConfig, SFTTrainer

from agents import evaluate
from agents.families.loading import load_model
from hub_cards import build_dataset
from tests.training.test_command import TINY
from training import extend_template
from tree_tasks import InputError, read_tasks

SMALL = {"depths": [1, 2], "train": 6, "validation": 2, "test": 3, "quiet": True}


def test_the_default_is_the_benchmark_and_its_fingerprint_reaches_results(cli, tmp_path):
    assert "benchmark v1" in cli("dataset", "--output_dir", tmp_path / "data")[1]
    dataset = load_dataset(str(tmp_path / "data"))
    assert dataset.num_rows == {"train": 8000, "validation": 800, "test": 1600}
    assert (dataset["test"].features["names"], dataset["test"].features["depth"]) == (
        List(Value("string")),
        Value("int32"),
    )
    named = [{task.digest for task in read_tasks(split)} for split in dataset.values()]
    assert len(set.union(*named)) == sum(map(len, named))

    results = evaluate("dfs", tmp_path / "out", tasks=tmp_path / "data", quiet=True)
    card = (tmp_path / "data" / "README.md").read_text()
    assert f"| test | 1600 | {results['task_fingerprint']} |" in card
    assert "differ only in names and goal" in card
    assert [row["benchmark"] for row in results["rows"]] == ["v1"] * 8


def test_training_reads_a_dataset(cli, tmp_path):
    manifest = build_dataset(tmp_path / "data", name_pool=64, goal_prior=[0.2, 0.2, 0.6], **SMALL)
    command = ["train", *TINY.split(), "--max_steps", 4, "--tasks", tmp_path / "data"]
    assert "no tree of depth 3" in cli(*command, "--depths", 3, "--output_dir", tmp_path / "run")[2]
    assert cli(*command, "--output_dir", tmp_path / "run")[0] == 0
    assert (
        json.loads((tmp_path / "run" / "run.json").read_text())["task_fingerprint"]
        == manifest["splits"]["train"]["fingerprint"]
    )


@pytest.mark.parametrize("student", ["bundled", "qwen", "smollm2"])
def test_sft_trains_on_the_moves_of_trajectories_and_nothing_else(tmp_path, tiny_lm, student):
    build_dataset(tmp_path / "data", model="dfs", depths=[1], train=2, validation=0, test=0, quiet=True)
    rows = load_dataset(str(tmp_path / "data"), split="train")
    assert rows[0]["messages"][2]["tool_calls"][0]["function"]["arguments"]["child"] in (1, 2, 3)
    assert [tool["function"]["name"] for tool in rows[0]["tools"]] == ["down", "up"]
    model, tokenizer, _ = load_model(student if student == "bundled" else tiny_lm("llama", student))
    before = model.lm_head.weight.clone()
    config = SFTConfig(
        tmp_path / "sft",
        max_steps=1,
        use_cpu=True,
        bf16=False,
        save_strategy="no",
        max_length=None,
        assistant_only_loss=True,
        per_device_train_batch_size=2,
    )
    if student != "bundled":
        extend_template(tokenizer)
    trainer = SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
    batch = trainer.data_collator([trainer.train_dataset[0]])
    taught = tokenizer.decode(batch["labels"][batch["labels"] >= 0])
    calls = [each["tool_calls"][0]["function"] for each in rows[0]["messages"] if each.get("tool_calls")]
    moves = [word for call in calls for word in (call["name"], *map(str, call["arguments"].values()))]
    assert re.findall(r"\b(?:up|down|\d)\b", taught) == moves
    assert not re.search("open|dead_end|goal", taught)
    assert trainer.train().training_loss > 0
    assert (model.lm_head.weight != before).any()


def test_configurations_are_added_and_never_overwritten_unasked(tmp_path):
    build_dataset(tmp_path, **SMALL)
    manifest = build_dataset(tmp_path, model="random", only_solved=True, config_name="a-lucky", **SMALL)
    assert set(load_dataset(str(tmp_path), "a-lucky", split="train")["reward"]) == {1}
    assert (
        sum(manifest["splits"]["train"]["outcomes"].values())
        == len(load_dataset(str(tmp_path), split="train"))
        == 24
    )
    with pytest.raises(InputError, match="exists"):
        build_dataset(tmp_path, **SMALL)
    with pytest.raises(InputError, match="config_name"):
        build_dataset(tmp_path, config_name="../out", **SMALL)
    assert build_dataset(tmp_path, seed=1, overwrite=True, **SMALL)["seed"] == 1


def test_a_dataset_that_was_built_again_is_not_read_from_the_old_cache(tmp_path):
    for train in (3, 5):
        build_dataset(tmp_path, **SMALL | {"train": train, "overwrite": True})
        assert load_dataset(str(tmp_path)).num_rows["train"] == 4 * train
