"""The paper's model: its formula, its training, and the other commands on it."""

import json

import torch
from huggingface_hub import ModelCard
from safetensors.torch import load_file

from agents import load_agent, rollout
from agents.circuits import analyze
from agents.families.backbones import Backbone
from hub_cards import push
from tests.support.cards import play_card
from tests.support.models import episodes
from training import PPOTrainer, base_model
from training.options import ModelRecipe
from training.runs.settings import build_settings, given_values
from training.studies.job import theorem_shares
from tree_tasks.game.moves import STATUSES

NAMES = 20


def formula(matrices, game):
    """The logits at each decision, written as the paper writes them."""
    b, c, p, q = (matrices[name] for name in "BCPQ")
    nodes = [int(seen.name[1:]) for seen in game.observations]
    labels = [STATUSES.index(seen.status) for seen in game.observations]
    before, actions = [-1, *nodes], [-1, *(step.move.action for step in game.steps)]
    for h in range(len(game.steps)):
        history = torch.stack([b[before[j], nodes[h]] for j in range(h + 1)]).softmax(0)
        failure = torch.stack([c[labels[j], labels[h]] for j in range(h + 1)]).softmax(0)
        yield sum(history[j] * p[:, actions[j]] + failure[j] * q[:, labels[j]] for j in range(h + 1))


def test_the_model_is_the_papers_formula(paper_run):
    policy = load_agent(paper_run)
    for backbone in (policy.backbone, Backbone(policy.model)):  # With the paper's own decoder, and without.
        policy.backbone = backbone
        for trajectory in policy.sample(episodes(2, 6, name_pool=40)):
            expected = torch.stack(list(formula(policy.model.matrices(), trajectory.episode)))
            torch.testing.assert_close(trajectory.logits, expected, atol=1e-4, rtol=0)


def test_the_exact_recipe_takes_the_steps_of_reinforce(tmp_path):
    """Three batches at depth 1 train all four matrices. The fourth, at depth 2, trains B and P alone."""
    flags = "--config paper-exact --max_steps 4 --stage_episodes 192 64 --per_device_train_batch_size 64"
    args = build_settings(
        given_values([*flags.split(), f"--name_pool={NAMES}", f"--output_dir={tmp_path}"])
    ).args
    model, tokenizer = base_model(ModelRecipe(architecture="paper"), name_pool=NAMES)
    assert not any(weight.any() for weight in model.parameters())
    ours = {name: torch.zeros_like(weight, requires_grad=True) for name, weight in model.matrices().items()}
    batches = []

    class Watched(PPOTrainer):
        def assign_credit(self, trajectories, *rest):
            batches.append([trajectory.episode for trajectory in trajectories])
            return super().assign_credit(trajectories, *rest)

    Watched(model, args, tokenizer).train()
    assert [games[0].task.depth for games in batches] == [1, 1, 1, 2]
    for games, trained in zip(batches, ["BCPQ", "BCPQ", "BCPQ", "BP"], strict=True):
        objective = sum(
            game.reward * logits.log_softmax(0)[step.move.action] / len(games)
            for game in games
            for logits, step in zip(formula(ours, game), game.steps, strict=True)
        )
        steps = dict(
            zip(trained, torch.autograd.grad(objective, [ours[name] for name in trained]), strict=True)
        )
        steps["P"][0] = 0
        for name, step in steps.items():
            ours[name].data += 10 * step
    for name, weight in model.matrices().items():
        assert weight.any()
        torch.testing.assert_close(weight, ours[name], atol=1e-4, rtol=1e-3)


def test_reward_alone_builds_the_circuit_and_the_analysis_names_it(paper_run):
    rows = json.loads((paper_run / "evaluation" / "results.json").read_text())["rows"]
    assert {row["depth"]: row["success_rate"] > 0.75 for row in rows if row["model"] == "agent"} == {
        1: True,
        2: True,
        3: True,
    }
    circuit = json.loads((paper_run / "analysis" / "circuit.json").read_text())
    assert (circuit["verdict"], circuit["history_heads"], circuit["failure_heads"]) == (
        "found",
        [[0, 0]],
        [[0, 1]],
    )
    assert circuit["timeline"]["points"][0]["success"] < 0.1


def test_zero_weights_hold_no_circuit(paper_run, tmp_path):
    assert analyze(paper_run / "base", tmp_path, probes=8, episodes=8, quiet=True)["verdict"] == "absent"


def test_each_statement_of_the_theorem_can_hold_and_fail():
    b = 2 * torch.eye(5)
    b[-1] = 1
    right = {
        "B": b,
        "C": torch.eye(3),
        "P": -torch.eye(4, 5),
        "Q": torch.tensor([[-1, 1, 0], *[[1, -1, 0]] * 3]),
    }
    assert set(theorem_shares(right).values()) == {1}
    assert set(theorem_shares({name: -matrix for name, matrix in right.items()}).values()) == {0}
    assert set(theorem_shares({name: 0 * matrix for name, matrix in right.items()}).values()) == {0}
    b[2, 0] = 1.5
    assert theorem_shares(right)["filler"] == 0.75


def test_it_plays_goes_to_the_hub_and_its_card_runs(hub, paper_run, cli, tmp_path):
    assert "Found the goal" in cli("play", "--model", paper_run, "--depth", 1)[1]
    push(paper_run, "tester/paper")
    local, remote = (
        [game.steps for game in rollout(load_agent(name), episodes(2, 8))]
        for name in (paper_run, "tester/paper")
    )
    assert local == remote
    card = hub.repos["model", "tester/paper"].files["README.md"].decode()
    assert ModelCard(card).data.library_name is None
    assert play_card(card, tmp_path).outcome == "goal"
    status, _, error = cli("play", "--model", paper_run, "--depth", 4)
    assert (status, "knows only 40 names" in error) == (2, True)


def test_a_resumed_run_is_the_same_run(cli, tmp_path):
    flags = "--config paper-exact --stage_episodes 64 640 --per_device_train_batch_size 32 --eval_episodes 0"
    flags += " --analyze false --save_steps 4 --max_steps 8 --name_pool 40"
    assert cli("train", *flags.split(), "--output_dir", tmp_path / "a")[0] == 0
    assert (
        cli(
            "train",
            "--resume_from_checkpoint",
            tmp_path / "a" / "checkpoint-4",
            "--eval_episodes",
            0,
            "--analyze",
            "false",
            "--output_dir",
            tmp_path / "b",
        )[0]
        == 0
    )
    first, second = (load_file(tmp_path / name / "model.safetensors") for name in "ab")
    torch.testing.assert_close(first, second, atol=0, rtol=0)
