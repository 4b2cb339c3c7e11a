"""The gradient of `decisions_only`, the warm-up on recall, and rounded overlays."""

import json

import pytest
import torch
from safetensors.torch import load_file

from agents import load_agent
from agents.bundled import OVERLAYS, REVISIONS, overlay
from agents.families.loading import load_model
from agents.run_folder import folder_digest
from agents.trajectory import Batch
from tests.support.models import episodes
from tests.training.test_chat import chat_trainer
from tests.training.test_studies import DOCS

RECALL = (
    "--format chat --recall_steps 2 --recall_layers 2 --train_layers 1 --decisions_only --detach_critic "
    "--max_steps 2 --steps_per_generation 1 --call_steps 1 --warmup_steps 0 "
    "--per_device_train_batch_size 2 --max_new_tokens 20 --eval_episodes 0"
).split()


@pytest.mark.parametrize("train_layers", [1, None])
def test_the_gradient_of_decisions_only_is_that_of_a_plain_forward_pass(caller, tmp_path, train_layers):
    trainer = chat_trainer(tmp_path, caller, decisions_only=True, train_layers=train_layers, depths=[2])
    model, batch = trainer.model, trainer.collect_rollout()
    assert (batch.frozen_states is None) == (train_layers is None)
    rows, positions = batch.choice_mask.nonzero()[:, 0], batch.positions[batch.choice_mask]
    logits = model(batch.input_ids).logits[rows, positions]
    plain = logits.log_softmax(-1).gather(1, batch.options[batch.choice_mask][:, None]).sum()
    ours = trainer.actor_critic(batch).log_probs.sum()
    weights = [weight for weight in model.model.parameters() if weight.requires_grad]
    torch.testing.assert_close(ours, plain, atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(
        torch.autograd.grad(ours, weights), torch.autograd.grad(plain, weights), atol=2e-3, rtol=1e-3
    )


@pytest.mark.parametrize("detached", [True, False])
def test_a_detached_critic_sends_no_gradient_into_the_model(caller, tmp_path, detached):
    trainer = chat_trainer(tmp_path, caller, detach_critic=detached)
    torch.nn.init.ones_(trainer.model.value_head.weight)
    with torch.no_grad():
        batch = Batch.of(trainer.policy.sample(episodes(1, 2)), "cpu")
    trainer.actor_critic(batch).values.sum().backward()
    assert bool(trainer.model.model.norm.weight.grad.any()) != detached


def test_a_run_with_recall_trains_its_layers_says_so_and_fits_a_rounded_overlay(cli, caller, tmp_path):
    start, run = caller, tmp_path / "run"
    assert cli("train", "--model_name_or_path", start, *RECALL, "--output_dir", run)[0] == 0
    before, base, after = (load_model(str(each)).model.state_dict() for each in (start, run / "base", run))

    def changed_layers(old, new):
        return {name.split(".")[2] for name in old if "layers" in name and not old[name].equal(new[name])}

    assert [len(changed_layers(*each)) for each in ((before, base), (base, after))] == [2, 1]
    other = ["--seed", 1, "--warm_up_seed", 0, "--output_dir", tmp_path / "other"]
    assert cli("train", "--model_name_or_path", start, *RECALL, *other)[0] == 0
    assert not changed_layers(base, load_file(tmp_path / "other" / "base" / "model.safetensors"))
    assert "Twelve switches were then prepared" in (run / "README.md").read_text()

    errors = []
    for step in (1.5, 0.1):
        overlay.write_overlay(run, tmp_path / str(step), step)
        folder = overlay.assembled(tmp_path / str(step))
        whole = load_file(folder / "model.safetensors")
        errors.append(max((whole[name] - after[name]).abs().max() for name in whole if "attn" in name))
        switches = f"model.layers.{len(load_model(str(run)).model.model.layers) - 1}.mlp.up_proj.weight"
        assert whole[switches].equal(after[switches].half().float())
        assert load_agent(folder).first_prompt(*episodes(1, 1)) == load_agent(run).first_prompt(
            *episodes(1, 1)
        )
    assert errors[1] < errors[0] / 5
    assert json.loads((folder / "run.json").read_text())["recipe"]["recall_steps"] == 2
    assert cli("export", folder, tmp_path / "out")[0] == 0
    assert "rounded to save space" in (tmp_path / "out" / "README.md").read_text()


def test_no_matrix_is_rounded_beside_one_with_a_huge_change():
    torch.manual_seed(0)
    changes = {f"{name}.weight": torch.randn(8, 8) for name in ("0.mlp.up", "0.mlp.down", "1.mlp.up")}
    changes["0.mlp.down.weight"][0, 0] = 1e4
    assert overlay._rounded(changes, 1.5).keys() == {"1.mlp.up.weight.unit", "1.mlp.up.weight.units"}


def test_the_kl_reference_is_the_starting_model_also_with_decisions_only(caller, tmp_path):
    options = {
        "decisions_only": True,
        "train_layers": 2,
        "beta": 0.1,
        "learning_rate": 3e-3,
        "logging_steps": 1,
    }
    trainer, start = chat_trainer(tmp_path, caller, **options), chat_trainer(tmp_path, caller)
    trainer.train()
    assert trainer.state.log_history[0]["kl"] < 1e-6
    batch = trainer.collect_rollout()
    start.policy.table = trainer.policy.table
    torch.testing.assert_close(
        trainer._reference_log_probs(batch), start.actor_critic(batch).log_probs, atol=1e-3, rtol=0
    )


def test_the_bundled_chat_agent_is_small_and_was_measured_as_it_is(cli, hub, tmp_path):
    name = "bundled-chat"
    assert sum(path.stat().st_size for path in OVERLAYS[name].rglob("*")) < 25e6
    results = json.loads((OVERLAYS[name] / "evaluation" / "results.json").read_text())
    assert results["models"][name]["revision"] == REVISIONS[name] == folder_digest(OVERLAYS[name])
    status, _, error = cli("evaluate", "--model", name, "--output_dir", tmp_path)
    assert (status, error.count("\n"), "must be downloaded once" in error) == (2, 1, True)


def test_the_card_and_the_results_page_have_the_same_transfer_scores():
    shipped = json.loads((OVERLAYS["bundled-chat"] / "evaluation" / "results.json").read_text())["rows"]
    reported = json.loads((DOCS / "results" / "bundled-chat-seed0.json").read_text())["tests"]["transfer"]
    assert [row["success_rate"] for row in shipped] == [row["success_rate"] for row in reported]
    assert {row["benchmark"] for row in reported} == {"transfer-v1"}
