"""Playing a stream of tasks in batches or in threads, each episode on its own random stream."""

import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

from agents.rollouts import Agent, turns
from tree_tasks.rules import Episode
from tree_tasks.streams import Stream
from tree_tasks.tasks import Task

Numbered = tuple[int, Episode]
BATCH_NODES = 60_000
"""A batch of large trees is cut at this many nodes, which bounds the memory of its cache."""


def play_tasks(
    agent: Agent,
    tasks: Iterable[tuple[int, Task]],
    *,
    seed: int,
    lenient: bool = False,
    step_limit: int | None = None,
    environment: type[Episode] = Episode,
) -> Iterator[Numbered]:
    """Yield each episode with its task's number as soon as it ends."""
    episodes = (
        (index, environment(task, Stream("play", seed, index), lenient=lenient, step_limit=step_limit))
        for index, task in tasks
    )
    batches = _batches(episodes, agent.batch_size)
    stop = threading.Event()
    if agent.concurrency == 1:
        for batch in batches:
            yield from _play(agent, batch, stop)
        return
    pool = ThreadPoolExecutor(agent.concurrency)
    running: set[Future[list[Numbered]]] = set()
    try:
        for batch in batches:
            running.add(pool.submit(list, _play(agent, batch, stop)))
            if len(running) >= agent.concurrency:
                done, running = wait(running, return_when=FIRST_COMPLETED)
                for future in done:
                    yield from future.result()
        while running:
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for future in done:
                yield from future.result()
    finally:
        stop.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _batches(episodes: Iterable[Numbered], size: int) -> Iterator[list[Numbered]]:
    """Batches with one k each."""
    waiting: dict[int, list[Numbered]] = {}
    for index, episode in episodes:
        batch = waiting.setdefault(episode.task.k, [])
        batch.append((index, episode))
        if len(batch) >= min(size, BATCH_NODES // len(episode.task.names)):
            yield waiting.pop(episode.task.k)
    yield from waiting.values()


def _play(agent: Agent, batch: list[Numbered], stop: threading.Event) -> Iterator[Numbered]:
    numbers = {episode: index for index, episode in batch}
    episodes = list(numbers)
    for ended in turns(agent.begin(episodes), episodes):
        yield from ((numbers[episode], episode) for episode in ended)
        if stop.is_set():
            return
