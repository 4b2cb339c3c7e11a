"""Whole commands in their own processes: ten times the work, and two CPU processes beside one."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
CLI = [sys.executable, "-c", "import sys; from tree_tasks.cli import main; sys.exit(main())"]
TRAIN = "--model_name_or_path bundled --depths 2 --eval_episodes 0 --analyze false --use_cpu --max_steps"
WORK = {
    "evaluate": ("evaluate --model bundled --depths 4 --episodes", 500),
    "train": (f"train {TRAIN}", 100),
    "dataset": ("dataset --depths 3 --shape perfect --validation 0 --test 0 --train", 10_000),
}


def measure(command: list[str]) -> dict[str, float]:
    """Wall time and peak memory, start-up included."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        process = subprocess.Popen([*command, "--output_dir", folder], cwd=ROOT, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        result = {
            "seconds": time.perf_counter() - start,
            "peak_mb": usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3),
        }
        if (run := Path(folder, "run.json")).exists():
            result["training_seconds"] = json.loads(run.read_text())["training_seconds"]
        return result


def tenfold() -> dict[str, Any]:
    return {
        name: {size: measure([*CLI, *flags.split(), str(size)]) for size in (usual, 10 * usual)}
        for name, (flags, usual) in WORK.items()
    }


def processes() -> dict[str, Any]:
    """The same 256-episode rollouts and 64-episode minibatches, in one process or split over two."""
    launch, script = (
        [sys.executable, "-m", "accelerate.commands.launch"],
        ["training/ppo.py", *TRAIN.split(), "400"],
    )
    one = measure([*launch, "--num_processes", "1", *script])["training_seconds"]
    two = measure([*launch, "--config_file", "training/launch/cpu.yaml", *script])["training_seconds"]
    return {"one_process_seconds": one, "two_process_seconds": two, "speed_up": one / two}
