"""Train an agent that searches: `accelerate launch training/ppo.py`, or `tree-tasks train`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).resolve().parents[1])  # Use this checkout, installed or not.
    from training.runs.command import main
    from tree_tasks.cli.terminal import exit_status

    sys.exit(exit_status(lambda: main(sys.argv[1:])))
