"""The jobs that are timed. Each returns its speed, in actions a second of this process's CPU time.

Training has a learning rate of 0, so that both sides of a comparison play alike.
"""

import tempfile
import time
from itertools import pairwise
from statistics import median
from typing import Any

from transformers import PrinterCallback, Trainer, TrainerCallback, TrainerState

from agents import Agent, load_agent, rollout
from agents.families.loading import load_model
from agents.rollouts import turns
from training import PPOConfig, PPOTrainer
from tree_tasks import FORGET, Episode, Move, Stream, TaskFamily, randomized_dfs
from tree_tasks.game.searchers import should_forget
from tree_tasks.sources.picking import with_words, without_goal

SCRATCH = tempfile.TemporaryDirectory()
TRAINING_SETTINGS: dict[str, Any] = {
    "output_dir": SCRATCH.name,
    "learning_rate": 0.0,
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": True,
}
"""What every trainer gets, ours or stock."""


class CountedEpisode(Episode):
    """An episode that adds its actions to a count that all share."""

    total_actions = 0

    def step(self, move: Move | int) -> None:
        CountedEpisode.total_actions += 1
        super().step(move)


class GuidedEpisode(CountedEpisode):
    """An episode that follows DFS whatever the model chose, and so is as long as a trained agent's."""

    def step(self, move: Move | int) -> None:
        super().step(FORGET if should_forget(self) else randomized_dfs(self))


class RolloutClock(TrainerCallback):
    """Notes the time and the count of actions when it is made, and after each rollout's last update."""

    def __init__(self) -> None:
        self.marks = [(time.process_time(), CountedEpisode.total_actions)]

    def on_step_end(self, args: PPOConfig, state: TrainerState, *_: object, **__: object) -> None:
        micro_batches = state.global_step * args.gradient_accumulation_steps
        if micro_batches % (args.steps_per_generation * args.num_iterations) == 0:
            self.marks.append((time.process_time(), CountedEpisode.total_actions))


def training_speed(trainer: Trainer) -> float:
    """Run a trainer that plays `CountedEpisode`s, and return the median speed of its rollouts."""
    clock = RolloutClock()
    trainer.remove_callback(PrinterCallback)
    trainer.add_callback(clock)
    trainer.train()
    return median((after - before) / (end - start) for (start, before), (end, after) in pairwise(clock.marks))


def ppo_speed(
    name: str, stage: str = "2", environment: type[Episode] = CountedEpisode, **settings: Any
) -> float:
    """Return the speed of PPO on that model and that stage of trees, in the interface `updown`."""
    model, tokenizer, _ = load_model(name)
    config = PPOConfig(stages=[stage], **TRAINING_SETTINGS, **settings)
    return training_speed(PPOTrainer(model, config, tokenizer, environment=environment, interface="updown"))


def cpu_agent(name: str) -> Agent:
    """Load an agent in float32 on the CPU."""
    return load_agent(name, device="cpu", dtype="float32")


def playing_speed(agent: Agent, depth: int, count: int, interface: str = "updown") -> float:
    """Return the agent's speed in that many test games. In any interface but `updown`, names are words."""
    tasks = [TaskFamily(depth).task(0, index, "test") for index in range(count)]
    if interface != "updown":
        tasks = list(map(with_words, tasks))
    games = [Episode(task, Stream(index), interface=interface) for index, task in enumerate(tasks)]
    start = time.process_time()
    rollout(agent, games)
    return sum(len(game.steps) for game in games) / (time.process_time() - start)


def times_along_a_game(agent: Agent, moves: int, memory: str) -> list[float]:
    """Return the time at the start of one long game without a goal, and after each of its steps."""
    game = GuidedEpisode(without_goal(TaskFamily(12).task(0, 0, "test")), memory=memory, step_limit=moves)
    agent.begin([Episode(game.task, memory=memory)])([0])  # Libraries load here.
    return [time.process_time(), *(time.process_time() for _ in turns(agent.begin([game]), [game]))]
