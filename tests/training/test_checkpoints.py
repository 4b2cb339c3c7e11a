import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import make_trainer
from training import ModelRecipe, PPOConfig, base_model
from training.rl.checkpoints import FILES
from training.runs import recipes
from training.tasks import StageTasks
from tree_tasks import InputError, TaskFamily, task_from_record
from tree_tasks.cli import main
from tree_tasks.errors import InputWarning

QUICK = "--eval_episodes 0 --analyze false".split()
TINY = "--base_steps 0 --max_positions 64 --name_pool 16 --depths 1 --per_device_train_batch_size 4".split()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    assert main(["train", *TINY, *QUICK, "--max_steps=8", "--save_steps=4", f"--output_dir={folder}"]) == 0
    return folder


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def cut(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 : len(data) // 2 + 200] = b"\x55" * 200
    path.write_bytes(data)


NAMES = [*FILES, "rng_state.pth", "model.safetensors"]


@pytest.mark.parametrize(
    ("name", "harm"),
    [(name, harm) for name in NAMES for harm in (cut, lambda path: path.unlink())]
    + [("optimizer.pt", flip), ("trained.safetensors", flip)],
)
def test_a_damaged_checkpoint_is_named_and_the_intact_one_offered(cli, run, name, harm):
    harm(run / "checkpoint-8" / name)
    status, _, error = cli("train", "--resume_from_checkpoint", run, "--max_steps", 12, *QUICK)
    assert (status, error.count("\n"), f"checkpoint-8/{name} is" in error) == (2, 1, True)
    assert error.endswith(f"--resume_from_checkpoint {run / 'checkpoint-4'}\n")
    assert (run / "run.json").exists()


def test_the_offered_checkpoint_gives_the_same_agent(cli, run, finished):
    (run / "run.json").unlink()  # As if killed.
    shutil.rmtree(run / "checkpoint-8")  # As the error about a damaged checkpoint advises.
    assert cli("train", "--resume_from_checkpoint", run / "checkpoint-4", *QUICK)[0] == 0
    assert (run / "model.safetensors").read_bytes() == (finished / "model.safetensors").read_bytes()


def spoil(path):
    weights = load_file(path)
    weights["lm_head.weight"][0, 0] = torch.nan
    save_file(weights, path)


def thin(path):
    save_file({name: weight for name, weight in load_file(path).items() if "mlp" not in name}, path)


@pytest.mark.parametrize(
    ("harm", "cause"), [(cut, "is damaged"), (spoil, "not finite"), (thin, "lacks weights")]
)
def test_push_checks_the_weights(cli, run, harm, cause):
    harm(run / "model.safetensors")
    status, _, error = cli("push", run, "--repo_id", "user/agent", "--dry_run")
    assert (status, cause in error) == (2, True)


def test_a_resumed_run_takes_no_newer_default_and_counts_its_earlier_time(
    cli, tiny_lm, tmp_path, monkeypatch
):
    run = tmp_path / "run"
    flags = ["--model_name_or_path", tiny_lm("gpt2"), "--per_device_train_batch_size", 2, "--depths", 1]
    assert cli("train", *flags, "--max_steps", 4, *QUICK, "--output_dir", run)[0] == 0
    before = json.loads((run / "run.json").read_text())["recipe"]
    state = run / "checkpoint-4" / "ppo_state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"seconds": 86_400}))
    monkeypatch.setattr(recipes, "RECIPES", shutil.copytree(recipes.RECIPES, tmp_path / "recipes"))
    with (recipes.RECIPES / "defaults" / "own-tokens.yaml").open("a") as file:
        file.write("epsilon: 0.01\n")
    assert cli("train", "--resume_from_checkpoint", run, "--max_steps", 8, *QUICK)[0] == 0
    record = json.loads((run / "run.json").read_text())
    assert record["recipe"] == before | {"max_steps": 8}
    assert record["training_seconds"] >= 86_400
    assert json.loads((run / "checkpoint-8" / "ppo_state.json").read_text())["seconds"] >= 86_400


@pytest.mark.parametrize("hashed", [True, False], ids=["today", "format-1"])
def test_only_an_untouched_base_loses_its_output_layer(tmp_path, hashed):
    def base():
        model, tokenizer = base_model(
            ModelRecipe(base_steps=2, base_lengths=[4], max_positions=128), name_pool=128
        )
        if not hashed:
            del model.config.tree_tasks["base_sha256"]
        return model, tokenizer

    assert not make_trainer(tmp_path, *base()).policy.model.lm_head.weight.any()
    model, tokenizer = base()
    ids = torch.tensor([[1, 2, 20, 6]])
    model(ids, labels=ids).loss.backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    tuned = model.lm_head.weight.clone()
    with pytest.warns(InputWarning, match="trained since"):
        make_trainer(tmp_path, model, tokenizer)
    assert torch.equal(model.lm_head.weight, tuned)


def test_few_names_cannot_leak_a_test_task_into_training():
    drawn = list(map(partial(StageTasks.of(PPOConfig(depths=[1], name_pool=4)).draw, 0), range(500)))
    held_out = {TaskFamily(1, name_pool=4).task(0, index, "test") for index in range(200)}
    assert len(set(drawn)) > 10
    assert not held_out & set(drawn)


def test_long_names_count_towards_the_context(tiny_lm, tmp_path):
    from agents.families.loading import load_model

    children = [{"name": f"{index} {'ŋ' * 190}"} for index in range(3)]
    task = task_from_record({"tree": {"name": "r", "children": children}, "goal": children[0]["name"]})
    model, tokenizer, _ = load_model(tiny_lm("llama"))
    model.config.max_position_embeddings = 512
    with pytest.raises(InputError, match="context is 512"):
        make_trainer(tmp_path, model, tokenizer, tasks=[task], depths=[1])


@pytest.mark.parametrize("step", [4, 8])
def test_a_resumed_run_logs_what_an_unbroken_one_does(cli, run, step):
    def history():
        points = json.loads((run / "metrics.json").read_text())["history"]
        return [(point["success"], point["loss"], point["episodes"]) for point in points]

    unbroken = history()
    (run / "run.json").unlink()
    status, _, error = cli("train", "--resume_from_checkpoint", run / f"checkpoint-{step}")
    assert (status, error, history()) == (0, "", unbroken)
