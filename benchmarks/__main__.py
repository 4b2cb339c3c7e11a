"""`python -m benchmarks [PART ...]` times jobs on one thread, and prints a line of JSON for each part.

It runs from a checkout, and is not part of the package. A part has two sides, which are timed in
one run: ours beside a stock tool's, the end of a game beside its start, or with and without one shortcut.
A shortcut is kept only if it changes nothing but rounding, and makes a documented job 1.5 times as fast.
"""

import argparse
import json
import os
from collections.abc import Callable
from functools import partial
from unittest.mock import patch

import torch

from benchmarks.jobs import (
    GuidedEpisode,
    cpu_agent,
    playing_speed,
    ppo_speed,
    times_along_a_game,
    training_speed,
)
from benchmarks.peers import StockForward, StockGenerate, stock_grpo

Speeds = tuple[float, float]
"""Actions a second: ours, and those of the side that we are compared with."""


def training() -> Speeds:
    """Time the small model's PPO, beside stock GRPOTrainer."""
    stock = training_speed(stock_grpo(rollouts=5))
    return ppo_speed("bundled", max_steps=64), stock


def evaluation() -> Speeds:
    """Time bundled at depth 4, beside generate."""
    return _beside_generate("bundled", depth=4, count=32)


def playing() -> Speeds:
    """Time bundled-chat at depth 2 in files, beside generate."""
    return _beside_generate("bundled-chat", depth=2, count=16, interface="files")


def forgetting() -> Speeds:
    """Time one long game of bundled-forget, beside a stock forward pass on its remembered turns each step."""
    agents = (cpu_agent("bundled-forget"), StockForward("bundled-forget"))
    ours, stock = (times_along_a_game(agent, 20_000, "own:48") for agent in agents)
    return len(ours) / (ours[-1] - ours[0]), len(stock) / (stock[-1] - stock[0])


def long_game() -> Speeds:
    """Time the last tenth of a folded game of 10,000 moves by bundled, beside its first tenth."""
    times = times_along_a_game(cpu_agent("bundled"), 10_000, "folded")
    return 1000 / (times[-1] - times[-1001]), 1000 / (times[1000] - times[0])


def fast_path() -> Speeds:
    """Time the small model's PPO, with and without its own forward pass."""
    job = partial(ppo_speed, "bundled", max_steps=32)
    return _with_and_without(job, "agents.families.fast_path.applies_to", lambda _: False)


def frozen_blocks() -> Speeds:
    """Time a rollout of smollm2-search-depth2, with and without skipping the frozen blocks in the loss."""
    job = partial(
        ppo_speed,
        "bundled-chat",
        format="chat",
        train_layers=4,
        decisions_only=True,
        bf16=True,
        per_device_train_batch_size=16,
        steps_per_generation=2,
        num_iterations=2,
        max_steps=4,
    )
    return _with_and_without(job, "agents.decoding.passes.frozen_blocks", lambda _: 0)


def length_groups() -> Speeds:
    """Time distilgpt2's PPO in its own tokens, with and without grouping rows by length in the loss."""
    sizes = {"per_device_train_batch_size": 16, "steps_per_generation": 2, "max_steps": 6}
    job = partial(ppo_speed, "distilbert/distilgpt2", "1:0.2+2:0.8", GuidedEpisode, **sizes)
    return _with_and_without(job, "agents.decoding.passes.PASS_TOKENS", 10**6)


def shared_prefix() -> Speeds:
    """Time distilgpt2 playing from a prompt, with and without reading the rules only once."""
    job = partial(playing_speed, cpu_agent("distilbert/distilgpt2"), depth=2, count=32)
    return _with_and_without(job, "agents.decoding.decoder.shared_prefix", lambda *_: [])


def guessing() -> Speeds:
    """Time bundled-chat at depth 2 in files, with and without reading the likely rest of a call ahead."""
    job = partial(playing_speed, cpu_agent("bundled-chat"), depth=2, count=16, interface="files")
    return _with_and_without(job, "agents.policies.writing.likely_tokens", lambda *_: ())


def _beside_generate(name: str, depth: int, count: int, interface: str = "updown") -> Speeds:
    """Return the speeds of a trained agent in the same games, by our decoding and by `generate`."""
    speed = partial(playing_speed, depth=depth, count=count, interface=interface)
    return speed(cpu_agent(name)), speed(StockGenerate(name))


def _with_and_without(job: Callable[[], float], shortcut: str, replacement: object) -> Speeds:
    """Return the job's speed as it is, and with the object at the dotted path `shortcut` replaced."""
    ours = job()
    with patch(shortcut, replacement):
        return ours, job()


PEERS = (training, evaluation, playing, forgetting)
SHORTCUTS = (fast_path, frozen_blocks, length_groups, shared_prefix, guessing)
PARTS = {part.__name__: part for part in (*PEERS, long_game, *SHORTCUTS)}


def main() -> None:
    """Run the parts that the command line names, or all of them."""
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(f"{name:15} {part.__doc__}" for name, part in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("parts", nargs="*", metavar="PART", help="any of those below (default: all)")
    names = parser.parse_args().parts or list(PARTS)
    if unknown := set(names) - set(PARTS):
        parser.error(f"no part is called {unknown.pop()}")
    os.environ["TRL_EXPERIMENTAL_SILENCE"] = "1"
    torch.set_num_threads(1)
    processor = torch.cpu.get_capabilities().get("cpu_name")
    for name in names:
        ours, other = PARTS[name]()
        result = {"actions_per_second": ours, "other_side": other, "times_as_fast": ours / other}
        print(json.dumps({name: result, "processor": processor}), flush=True)


if __name__ == "__main__":
    main()
