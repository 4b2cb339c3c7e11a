"""Training, evaluation and analysis on a device that computes on the CPU, and refuses what a GPU refuses."""

import json
import os
import subprocess
import sys
from pathlib import Path


def test_tiny_runs_on_a_simulated_gpu(caller, tmp_path, hub):
    command = [sys.executable, "-m", "tests.support.on_device", tmp_path, caller]
    environment = {name: value for name, value in os.environ.items() if name != "USE_HUB_KERNELS"}
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, "error" in done.stderr) == (0, False), done.stderr
    seen = json.loads(done.stdout.splitlines()[-1])
    assert [seen[name] for name in ("small", "evaluation", "analysis", "chat", "float32")] == [[0, True]] * 5
    assert seen["on-cpu"] == [0, False]
    assert (seen["kernelized"], hub.requests) == (0, [])
    assert 0 < max(seen["held"]["saving"], seen["held"]["evaluating"]) <= seen["held"]["training"]
    assert (seen["same_tokens"], seen["bytes_to_sample"] < 100) == (True, True)
