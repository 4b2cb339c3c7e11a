"""Our own models need no Hub. The test has a new process, since a library can call out on import."""

import subprocess
import sys
from pathlib import Path

PROGRAM = """
import sys
from tree_tasks.cli import main

for line in sys.argv[2:]:
    command, *flags = line.split()
    assert main([command, *flags, "--output_dir", f"{sys.argv[1]}/{command}"]) == 0
"""
COMMANDS = [
    "evaluate --model bundled --episodes 1",
    "train --base_steps 2 --base_lengths 4 --max_positions 256 --name_pool 64 --max_steps 4 "
    "--eval_episodes 0 --analyze false",
]


def test_the_small_model_asks_the_hub_for_nothing(hub, tmp_path):
    subprocess.run(
        [sys.executable, "-c", PROGRAM, tmp_path, *COMMANDS], cwd=Path(__file__).parents[1], check=True
    )
    assert hub.requests == []
