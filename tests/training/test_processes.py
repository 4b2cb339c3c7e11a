"""Kills, signals and ranks, with real processes."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.gradients import first_gradient

ROOT = Path(__file__).parents[2]
LAUNCH = [sys.executable, "-m", "accelerate.commands.launch"]
# The thresholds put a change of stage after the first checkpoints.
FLAGS = (
    "--base_steps 0 --max_positions 256 --name_pool 64 --eval_episodes 0 --analyze false --max_steps 200 "
    "--per_device_train_batch_size 8 --thresholds 0.3 0.9 --save_steps 6 --save_total_limit 2"
).split()
pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def state_of(run):
    checkpoint = run / "checkpoint-200"
    random_state = torch.load(checkpoint / "rng_state.pth", weights_only=False)
    return {
        "tensors": [
            load_file(run / "model.safetensors"),
            load_file(checkpoint / "trained.safetensors"),
            torch.load(checkpoint / "optimizer.pt")["state"],
            random_state["cpu"],
        ],
        "others": [
            json.loads((checkpoint / "ppo_state.json").read_text()) | {"seconds": None},
            random_state["python"],
            random_state["numpy"][1].tolist(),
            torch.load(checkpoint / "scheduler.pt"),
        ],
    }


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    from tree_tasks.cli import main

    run = tmp_path_factory.mktemp("unbroken")
    assert main(["train", *FLAGS, "--output_dir", str(run)]) == 0
    state = state_of(run)
    assert state["others"][0]["curriculum"]["passed_at"]
    assert state["tensors"][1]["value_head.weight"].any()
    return state


@pytest.mark.parametrize(
    ("launcher", "number", "whole_group"),
    [
        ([sys.executable], signal.SIGKILL, True),
        (LAUNCH, signal.SIGINT, True),
        (LAUNCH, signal.SIGTERM, False),
    ],
    ids=["kill", "ctrl-c-under-launcher", "sigterm-to-launcher"],
)
def test_an_interrupted_run_resumes_exactly(unbroken, cli, tmp_path, launcher, number, whole_group):
    killed = number == signal.SIGKILL
    command = [
        *launcher,
        ROOT / "training" / "ppo.py",
        *FLAGS,
        "--output_dir",
        tmp_path,
        *([] if killed else ["--save_steps", "1000"]),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as process:
        while not any((tmp_path / "snapshots").glob("episodes-512*" if killed else "episodes-64*")):
            assert process.poll() is None
            time.sleep(0.01)
        (os.killpg if whole_group else os.kill)(process.pid, number)
        out = process.communicate()[0]
    assert process.returncode != 0
    assert killed or "--resume_from_checkpoint" in out
    assert not (tmp_path / "run.json").exists()

    again = (
        [*FLAGS, "--output_dir", tmp_path]
        if killed
        else ["--resume_from_checkpoint", tmp_path, "--eval_episodes", 0, "--analyze", "false"]
    )
    status, out, _ = cli("train", *again)
    assert (status, "Continuing from" in out) == (0, True)
    resumed = state_of(tmp_path)
    torch.testing.assert_close(resumed["tensors"], unbroken["tensors"], atol=0, rtol=0)
    assert resumed["others"] == unbroken["others"]


RANKS = """
import sys, torch
from training.rl import trainer
from training.runs import run

collect, fit, seen = trainer.PPOTrainer.collect_rollout, run._fit, []
def watch(self):
    seen.append(collect(self))
    return seen[-1]
def fit_and_record(self, checkpoint):
    fit(self, checkpoint)
    torch.save(
        {"world": torch.distributed.get_world_size(), "weights": self.model.state_dict(),
         "curriculum": vars(self.curriculum), "roots": [batch.input_ids[:, 2].tolist() for batch in seen],
         "steps": [int(batch.step_mask.sum()) for batch in seen]},
        f"{self.args.output_dir}/rank{self.args.process_index}.pt",
    )
trainer.PPOTrainer.collect_rollout, run._fit = watch, fit_and_record
sys.exit(run.train(sys.argv[1:]))
"""
# Before the run, one step's gradient over both processes, each with two micro-batches.
SPLIT = """
import sys, torch
from tests.support.gradients import first_gradient

gradient = first_gradient(sys.argv[-1] + "-split", 4, 2)
if torch.distributed.get_rank() == 0:
    torch.save(gradient, sys.argv[-1] + ".pt")
"""


def launch_two(*script):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["--config_file", ROOT / "training" / "launch" / "cpu.yaml", "--main_process_port", str(port)]
    subprocess.run(
        [*LAUNCH, *launcher, *script], check=True, timeout=300, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )


def test_two_ranks_draw_different_tasks_agree_and_push_once(tmp_path, hub):
    (tmp_path / "ranks.py").write_text(SPLIT + RANKS)
    flags = [
        *FLAGS,
        "--max_steps",
        "40",
        "--thresholds",
        "0.1",
        "--push_to_hub",
        "--hub_model_id",
        "tester/ranks",
    ]
    launch_two(tmp_path / "ranks.py", *flags, "--output_dir", tmp_path / "run")
    first, second = (torch.load(tmp_path / "run" / f"rank{rank}.pt") for rank in (0, 1))
    assert first["world"] == second["world"] == 2
    torch.testing.assert_close(
        torch.load(tmp_path / "run.pt"), first_gradient(tmp_path, 16, 1), atol=1e-5, rtol=1e-3
    )
    assert all(mine != theirs for mine, theirs in zip(first["roots"], second["roots"], strict=True))
    assert first["steps"] != second["steps"]
    torch.testing.assert_close(first["weights"], second["weights"], atol=0, rtol=0)
    assert first["curriculum"] == second["curriculum"]
    assert (first["curriculum"]["episodes"], len(first["curriculum"]["passed_at"]) > 0) == (10 * 64, True)
    assert sum("/commit/" in path for _, path in hub.requests) == 1


def test_two_ranks_train_a_chat_agent(tmp_path, caller):
    (tmp_path / "ranks.py").write_text(RANKS)
    flags = (
        f"--model_name_or_path {caller} --output_dir {tmp_path / 'run'} --use_cpu --use_peft --beta 0.1 "
        "--per_device_train_batch_size 4 --gradient_accumulation_steps 2 --call_steps 1 --eval_episodes 0 "
        "--max_steps 4 --analyze false --max_new_tokens 20"
    )
    launch_two(tmp_path / "ranks.py", *flags.split())
    first, second = (torch.load(tmp_path / "run" / f"rank{rank}.pt") for rank in (0, 1))
    torch.testing.assert_close(first["weights"], second["weights"], atol=0, rtol=0)
    assert any(weight.any() for name, weight in first["weights"].items() if "lora_B" in name)
    assert first["steps"] != second["steps"]
