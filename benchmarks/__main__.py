"""`python -m benchmarks [PART ...]` prints one line of JSON for each measurement."""

import argparse
import json
import os
from collections.abc import Callable
from typing import Any

os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1")

import torch

from benchmarks import analysis, chat, fine_tuning, scaling, throughput, width


def main() -> None:
    parts: dict[str, Callable[[], Any]] = {
        "training": throughput.training,
        "fine_tuning": fine_tuning.fine_tuning,
        "chat": chat.chat,
        "chat_recipe": chat.chat_recipe,
        "evaluation": lambda: {
            "bundled": throughput.evaluation("bundled", 4, 32),
            "distilgpt2": throughput.evaluation(
                "distilbert/distilgpt2", 2, 32, ("likelihood", "constrained")
            ),
        },
        "tenfold": scaling.tenfold,
        "processes": scaling.processes,
        "width": width.width,
        "analysis": lambda: {name: analysis.against_sweep(name) for name in ("bundled", "bundled-gpt2")},
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--threads", type=int, default=1, help="for both sides of a comparison (default 1)")
    parser.add_argument("--repeats", type=int, default=1, help="of each part (default 1)")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(parts):
        parser.error(f"no part is called {unknown.pop()}")
    torch.set_num_threads(args.threads)
    processor = torch.cpu.get_capabilities().get("cpu_name")
    for name in args.parts or parts:
        for _ in range(args.repeats):
            print(json.dumps({name: parts[name](), "processor": processor}), flush=True)


if __name__ == "__main__":
    main()
