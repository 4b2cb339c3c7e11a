"""Training and evaluation beside their peers, on the same model, tasks and threads."""

import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import Any

import torch
from transformers import PreTrainedModel, PrinterCallback, TrainerCallback

from agents import load_agent, rollout
from agents.decoding.decoder import plain_states
from agents.families.formats import format_of
from agents.families.loading import load_model
from agents.rendering.compact import CompactFormat
from agents.rollouts import turns
from benchmarks import stock_grpo
from training import PPOConfig, PPOTrainer
from tree_tasks import Episode, Stream, TaskFamily
from tree_tasks.interfaces.base import View
from tree_tasks.interfaces.updown import UPDOWN
from tree_tasks.text.prompts import Briefing

STEPS_PER_ROLLOUT = 4


class _Clock(TrainerCallback):
    """The time and the count of actions at the end of each rollout's last update."""

    def __init__(self, actions: Callable[[], int]) -> None:
        self._actions = actions
        self.marks: list[tuple[float, int]] = []

    def on_step_end(self, args: Any, state: Any, *_: object, **__: object) -> None:
        if state.global_step * args.gradient_accumulation_steps % args.steps_per_generation == 0:
            self.marks.append((time.perf_counter(), self._actions()))


def _measure(trainer: Any, actions: Callable[[], int]) -> dict[str, float]:
    """Medians over rollouts, the first left out as a warm-up."""
    clock = _Clock(actions)
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(clock)
    trainer.train()
    spans = [
        (end[0] - start[0], end[1] - start[1])
        for start, end in zip(clock.marks, clock.marks[1:], strict=False)
    ]
    return {
        "actions_per_second": median(count / seconds for seconds, count in spans),
        "seconds_per_rollout": median(seconds for seconds, _ in spans),
        "actions_per_rollout": clock.marks[-1][1] / len(clock.marks),
    }


def _actions(episodes: Sequence[Episode]) -> int:
    return sum(len(episode.steps) for episode in episodes)


def training(rollouts: int = 4) -> dict[str, Any]:
    """The bundled agent at depth 2 with a learning rate of 0, so that all episodes are alike."""
    results: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, build in {
            "rollout_func": stock_grpo.with_rollout_func,
            "environment_factory": stock_grpo.with_environment_factory,
        }.items():
            played: list[Episode] = []
            results[name] = _measure(
                build(folder, rollouts, played),
                partial(_actions, played),
            )
        model, tokenizer, _ = load_model("bundled")
        config = PPOConfig(
            folder,
            depths=[2],
            learning_rate=0.0,
            max_steps=4 * rollouts * STEPS_PER_ROLLOUT,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        results["ours"], batches = measure_ppo(PPOTrainer(model, config, tokenizer))
    bare = median(bare_seconds(model, batch) for batch in batches[: 2 * rollouts])
    peer = max(results[name]["actions_per_second"] for name in ("rollout_func", "environment_factory"))
    return results | {
        "bare_seconds_per_rollout": bare,
        "times_faster_than_trl": results["ours"]["actions_per_second"] / peer,
        "times_the_bare_model": results["ours"]["seconds_per_rollout"] / bare,
    }


def measure_ppo(trainer: Any) -> tuple[dict[str, float], list[Any]]:
    """Its speed, and the rollouts that it played."""
    collect = trainer.collect_rollout
    batches = []

    def collect_and_keep() -> Any:
        batches.append(collect())
        return batches[-1]

    trainer.collect_rollout = collect_and_keep
    return _measure(trainer, lambda: sum(int(batch.step_mask.sum()) for batch in batches)), batches


def bare_seconds(model: PreTrainedModel, batch: Any, rows_at_once: int = 256) -> float:
    """The stock trunk alone: no output layer, no optimizer, and rows of equal length batched together."""
    rows = defaultdict(list)
    for ids, mask in zip(batch.input_ids, batch.token_mask, strict=True):
        rows[int(mask.sum())].append(ids[mask])
    groups = [part for group in rows.values() for part in torch.stack(group).split(rows_at_once)]
    start = time.perf_counter()
    for ids in groups:
        with torch.no_grad():
            plain_states(model, ids)
        plain_states(model, ids).sum().backward()
    return time.perf_counter() - start


def evaluation(name: str, depth: int, count: int, modes: Sequence[str] = ("likelihood",)) -> dict[str, Any]:
    """Both sides compute a move each turn, and then follow the same DFS episodes, so lengths are equal."""
    family = TaskFamily(depth)

    def fresh() -> list[Episode]:
        return [Episode(family.task(0, index), Stream(index)) for index in range(count)]

    script = rollout(load_agent("dfs"), fresh())

    def timed(begin: Callable[[Sequence[Episode]], Callable[[list[int]], Any]]) -> float:
        episodes = fresh()
        start = time.perf_counter()
        think = begin(episodes)

        def act(live: list[int]) -> list[Any]:
            think(live)
            return [script[row].steps[len(episodes[row].steps)].move for row in live]

        for _ in turns(act, episodes):
            pass
        return time.perf_counter() - start

    loaded = load_model(name)
    compact = (
        format_of(loaded.model, loaded.tokenizer, loaded.config)
        if loaded.config
        else CompactFormat(loaded.tokenizer, Briefing())
    )
    length = max(map(len, compact.calls(UPDOWN, View(3))))

    def with_generate(episodes: Sequence[Episode]) -> Callable[[list[int]], Any]:
        renderings = list(map(compact.render, episodes))
        loaded.tokenizer.pad_token = loaded.tokenizer.eos_token

        def think(live: list[int]) -> Any:
            inputs = loaded.tokenizer.pad(
                {"input_ids": [renderings[row].ids for row in live]},
                padding_side="left",
                return_tensors="pt",
            )
            return loaded.model.generate(
                **inputs.to(loaded.model.device),
                max_new_tokens=length,
                do_sample=True,
                pad_token_id=loaded.tokenizer.eos_token_id,
            )

        return think

    agents = {mode: load_agent(name, mode="auto" if loaded.config else mode) for mode in modes}
    ours = {mode: median(timed(agent.begin) for _ in range(3)) for mode, agent in agents.items()}
    peer = timed(with_generate)
    faster = {mode: peer / seconds for mode, seconds in ours.items()}
    return {
        "actions": _actions(script),
        "our_seconds": ours,
        "generate_seconds": peer,
        "times_faster": faster,
    }
