"""Whole commands in their own processes: ten times the work, and two CPU processes beside one."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
CLI = [sys.executable, "-c", "import sys; from tree_tasks.cli import main; sys.exit(main())"]
TRAIN = "--model_name_or_path bundled --depths 2 --eval_episodes 0 --analyze false --use_cpu --max_steps"
# A child starts with its parent's peak memory, so a small process stands in between.
PEAK = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)
WORK = {
    "evaluate": ("evaluate --model bundled --depths 4 --episodes", 500),
    "train": (f"train {TRAIN}", 100),
    "dataset": ("dataset --depths 3 --shape perfect --validation 0 --test 0 --train", 10_000),
}


def measure(command: list[str]) -> dict[str, float]:
    """Wall time and peak memory, start-up included."""
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        peak = subprocess.check_output(
            [sys.executable, "-c", PEAK, *command, "--output_dir", folder], cwd=ROOT
        )
        result = {
            "seconds": time.perf_counter() - start,
            "peak_mb": int(peak) / (1e6 if sys.platform == "darwin" else 1e3),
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
    launch = [sys.executable, "-m", "accelerate.commands.launch"]
    script = ["training/ppo.py", *TRAIN.split(), "400"]
    one = measure([*launch, "--num_processes", "1", *script])["training_seconds"]
    two = measure([*launch, "--config_file", "training/launch/cpu.yaml", *script])["training_seconds"]
    return {"one_process_seconds": one, "two_process_seconds": two, "speed_up": one / two}
