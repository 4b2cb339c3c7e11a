"""Playing a stream of tasks in batches or in threads."""

import threading
from collections.abc import Hashable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace

from agents.rollouts import Agent, turns
from tree_tasks.game.episode import Episode
from tree_tasks.interfaces.updown import UPDOWN

Numbered = tuple[int, Episode]
BATCH_NODES = 60_000
"""A batch of large trees is cut at this many nodes, which bounds the memory of its cache."""


def play_episodes(agent: Agent, episodes: Iterable[Numbered]) -> Iterator[Numbered]:
    """Yield each episode with its number as soon as it ends."""
    shown = (
        (index, episode.default_to(agent.interface_for(queries=bool(episode.task.query))))
        for index, episode in episodes
    )
    batches = _batches(shown, agent.batch_size)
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
    """Episodes with the same rules go together, since a decoder runs their common start once."""
    waiting: dict[Hashable, list[Numbered]] = {}
    for index, episode in episodes:
        kind = (replace(episode.rules, interface=UPDOWN), episode.interface.name)  # A family's members mix.
        batch = waiting.setdefault(kind, [])
        batch.append((index, episode))
        if len(batch) >= min(size, BATCH_NODES // len(episode.task.names)):
            yield waiting.pop(kind)
    yield from waiting.values()


def _play(agent: Agent, batch: list[Numbered], stop: threading.Event) -> Iterator[Numbered]:
    numbers = {episode: index for index, episode in batch}
    episodes = list(numbers)
    for ended in turns(agent.begin(episodes), episodes):
        yield from ((numbers[episode], episode) for episode in ended)
        if stop.is_set():
            return
