"""`python -m benchmarks [PART ...]` times jobs on one thread, and prints a line of JSON for each part.

It runs from a checkout, and is not part of the package. A part has two sides, which are timed in
one run: ours beside a stock tool's, a large job beside a small one, or ours with and without one shortcut.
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
    django_tasks,
    evaluation_speed,
    flat_folder,
    playing_speed,
    ppo_speed,
    speeds_along_a_game,
    training_speed,
)
from benchmarks.peers import StockGenerate, stock_grpo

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


def tenfold() -> Speeds:
    """Time an evaluation of bundled at depth 4 with 5,000 episodes, beside one with 500."""
    job = partial(evaluation_speed, "bundled", depths=[4])
    job(episodes=1)  # Libraries load here.
    return job(episodes=5000), job(episodes=500)


def width() -> Speeds:
    """Time an evaluation of dfs in files on a folder of 2,000 entries, beside one of 200."""
    job = partial(evaluation_speed, "dfs", episodes=100, interface="files")
    job(tasks=flat_folder(20))  # Libraries load here.
    return job(tasks=flat_folder(2000)), job(tasks=flat_folder(200))


def uncut_dataset() -> Speeds:
    """Time an evaluation of dfs on an uncut dataset of Django, beside the same games on its source."""
    source, dataset = django_tasks()
    job = partial(evaluation_speed, "dfs", episodes=200, split="test")
    evaluation_speed("dfs", episodes=1)  # Libraries load here.
    return job(tasks=dataset), job(tasks=source)


def long_game() -> Speeds:
    """Time the last tenth of a folded game of 10,000 moves by bundled, beside its first tenth."""
    return speeds_along_a_game(cpu_agent("bundled"), 10_000, "folded")


def long_gpt2_game() -> Speeds:
    """Time the same for bundled-gpt2, which runs on the decoder that all other models use."""
    return speeds_along_a_game(cpu_agent("bundled-gpt2"), 10_000, "folded")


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


PEERS = (training, evaluation, playing)
SIZES = (tenfold, width, uncut_dataset, long_game, long_gpt2_game)
SHORTCUTS = (fast_path, frozen_blocks, length_groups, shared_prefix, guessing)
PARTS = {part.__name__: part for part in (*PEERS, *SIZES, *SHORTCUTS)}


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
