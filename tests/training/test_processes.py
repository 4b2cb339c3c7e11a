"""Kills, signals and ranks, with real processes."""

import json
import multiprocessing
import os
import signal
import socket
import sys
import time
from pathlib import Path

import pytest
import torch
from accelerate.commands import launch
from safetensors.torch import load_file

from tests.support.gradients import first_gradient
from tree_tasks import cli as command_line

ROOT = Path(__file__).parents[2]
STEPS = 120
# The thresholds put a change of stage after the first checkpoints.
FLAGS = (
    "--base_steps 0 --max_positions 256 --name_pool 64 --eval_episodes 0 --analyze false "
    f"--max_steps {STEPS} --per_device_train_batch_size 8 --thresholds 0.2 0.9 --save_steps 14 "
    "--save_total_limit 2"
).split()
pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def start(main, arguments, log):
    """Run a command's `main` in a process group of its own. A fork need not import torch again."""

    def run():
        os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with log.open("w") as file:
            os.dup2(file.fileno(), 1)
        os.environ["PYTHONPATH"] = str(ROOT)
        sys.argv = ["command", *map(str, arguments)]
        sys.exit(main())

    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    return process


def state_of(run):
    checkpoint = run / f"checkpoint-{STEPS}"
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
    run = tmp_path_factory.mktemp("unbroken")
    assert command_line.main(["train", *FLAGS, "--output_dir", str(run)]) == 0
    state = state_of(run)
    assert state["others"][0]["curriculum"]["passed_at"][0] > 128
    assert state["tensors"][1]["value_head.weight"].any()
    return state


@pytest.mark.parametrize(
    ("number", "whole_group"),
    [(signal.SIGKILL, True), (signal.SIGINT, True), (signal.SIGTERM, False)],
    ids=["kill", "ctrl-c-under-launcher", "sigterm-to-launcher"],
)
def test_an_interrupted_run_resumes_exactly(unbroken, cli, tmp_path, number, whole_group):
    run, log, killed = tmp_path / "run", tmp_path / "log", number == signal.SIGKILL
    flags = [*FLAGS, "--output_dir", run]
    if killed:
        process, snapshot = start(command_line.main, ["train", *flags], log), "episodes-320"
    else:
        script = [ROOT / "training" / "ppo.py", *flags, "--save_steps", 1000]
        process, snapshot = start(launch.main, script, log), "episodes-64"
    while not (run / "snapshots" / f"{snapshot}.safetensors").exists():
        assert process.is_alive()
        time.sleep(0.01)
    (os.killpg if whole_group else os.kill)(process.pid, number)
    process.join()
    deadline = time.monotonic() + 60  # The launcher may end before its child does.
    while not killed and "--resume_from_checkpoint" not in log.read_text():
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert process.exitcode != 0
    assert not (run / "run.json").exists()

    resume = ["--resume_from_checkpoint", run, "--eval_episodes", 0, "--analyze", "false"]
    status, out, _ = cli("train", *(flags if killed else resume))
    assert (status, "Continuing from" in out) == (0, True)
    resumed = state_of(run)
    torch.testing.assert_close(resumed["tensors"], unbroken["tensors"], atol=0, rtol=0)
    assert resumed["others"] == unbroken["others"]


# Each rank takes one step's gradient in two micro-batches, and then does the runs in runs.json.
RANKS = """
import json, sys, torch
from pathlib import Path
from unittest.mock import patch
from tests.support.gradients import first_gradient
from training import PPOTrainer
from training.runs.run import train

folder = Path(sys.argv[1])
gradient = first_gradient(folder / "split", 4, 2)
if torch.distributed.get_rank() == 0:
    torch.save(gradient, folder / "gradient.pt")

collect, fit, seen = PPOTrainer.collect_rollout, PPOTrainer.train, []
def watch(self):
    seen.append(collect(self))
    return seen[-1]
def fit_and_record(self, **options):
    seen.clear()
    fit(self, **options)
    torch.save(
        {"world": torch.distributed.get_world_size(), "weights": self.model.state_dict(),
         "curriculum": vars(self.curriculum), "roots": [batch.input_ids[:, 2].tolist() for batch in seen],
         "steps": [int(batch.step_mask.sum()) for batch in seen]},
        f"{self.args.output_dir}-rank{self.args.process_index}.pt",
    )
PPOTrainer.collect_rollout, PPOTrainer.train = watch, fit_and_record
first, second = json.loads((folder / "runs.json").read_text())
with patch("accelerate.PartialState.destroy_process_group"):  # The next run needs the group.
    assert train(first) == 0
sys.exit(train(second))
"""


def test_two_ranks_draw_different_tasks_agree_and_push_once(tmp_path, hub, caller):
    small = (
        f"--max_steps 24 --thresholds 0.1 --push_to_hub --hub_model_id tester/a --output_dir {tmp_path}/small"
    )
    chat = (
        f"--model_name_or_path {caller} --output_dir {tmp_path}/chat --use_cpu --use_peft --beta 0.1 "
        "--per_device_train_batch_size 4 --gradient_accumulation_steps 2 --call_steps 1 --eval_episodes 0 "
        "--max_steps 4 --analyze false --max_new_tokens 20"
    )
    (tmp_path / "ranks.py").write_text(RANKS)
    (tmp_path / "runs.json").write_text(json.dumps([FLAGS + small.split(), chat.split()]))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["--config_file", ROOT / "training" / "launch" / "cpu.yaml", "--main_process_port", port]
    process = start(launch.main, [*launcher, tmp_path / "ranks.py", tmp_path], tmp_path / "log")
    process.join(300)
    process.terminate()
    assert process.exitcode == 0

    whole = first_gradient(tmp_path, 16, 1)
    torch.testing.assert_close(torch.load(tmp_path / "gradient.pt"), whole, atol=1e-5, rtol=1e-3)
    small, chat = (
        [torch.load(tmp_path / f"{run}-rank{rank}.pt") for rank in (0, 1)] for run in ("small", "chat")
    )
    for first, second in (small, chat):
        assert first["world"] == second["world"] == 2
        assert first["steps"] != second["steps"]
        assert first["curriculum"] == second["curriculum"]
        torch.testing.assert_close(first["weights"], second["weights"], atol=0, rtol=0)
    assert all(mine != theirs for mine, theirs in zip(small[0]["roots"], small[1]["roots"], strict=True))
    assert small[0]["curriculum"]["episodes"] == 6 * 64
    assert small[0]["curriculum"]["passed_at"]
    assert sum("/commit/" in path for _, path in hub.requests) == 1
    assert any(weight.any() for name, weight in chat[0]["weights"].items() if "lora_B" in name)
