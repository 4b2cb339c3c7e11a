"""Playing episodes in batches or threads, and what that would cost."""

import json
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from itertools import groupby, islice
from typing import TypeVar

from agents.rollouts import Agent, turns
from tree_tasks import FORGET, Episode, randomized_dfs
from tree_tasks.game.memory import ALL
from tree_tasks.game.searchers import should_forget
from tree_tasks.interfaces.base import UPDOWN
from tree_tasks.text.prompts import Briefing, conversation, move_text, result_text

BATCH_NODES = 60_000
"""A batch of large trees is cut at this many nodes, which bounds the memory of its cache."""
PROGRESS_TURNS = 250
CHARACTERS_PER_TOKEN = 3.5
CALL_MARKUP, RESULT_MARKUP = 22, 14
"""The tokens that a template puts around a call in JSON, and around its result."""
Key = TypeVar("Key")


def play_episodes(
    agent: Agent, episodes: Iterable[tuple[Key, Episode]], on_progress: Callable[[int], None] = lambda _: None
) -> Iterator[tuple[Key, Episode]]:
    """Play the episodes in batches, and yield each with its key as it ends, so not in the order given.

    With a `concurrency` above 1, batches run in threads, and each is yielded when all of it has ended.
    `on_progress` is given the actions of a batch's longest game every `PROGRESS_TURNS` turns.
    """
    stop = threading.Event()

    def play(keys: dict[Episode, Key]) -> Iterator[tuple[Key, Episode]]:
        batch = list(keys)
        for turn, ended in enumerate(turns(agent.begin(batch), batch), 1):
            if turn % PROGRESS_TURNS == 0:
                on_progress(max(episode.actions for episode in batch))
            yield from ((keys[episode], episode) for episode in ended)
            if stop.is_set():
                return

    batches = map(play, _batches(agent, episodes))
    if agent.concurrency == 1:
        for batch in batches:
            yield from batch
        return
    pool = ThreadPoolExecutor(agent.concurrency)
    running: set[Future[list[tuple[Key, Episode]]]] = set()
    try:
        while True:
            running |= {
                pool.submit(list, batch) for batch in islice(batches, agent.concurrency - len(running))
            }
            if not running:
                return
            done, running = wait(running, return_when=FIRST_COMPLETED)
            for future in done:
                yield from future.result()
    finally:
        stop.set()
        pool.shutdown(wait=False, cancel_futures=True)


def _batches(agent: Agent, episodes: Iterable[tuple[Key, Episode]]) -> Iterator[dict[Episode, Key]]:
    """Yield batches of episodes with the same rules, each as a dictionary from episode to key.

    A batch is cut at the agent's `batch_size` or at `BATCH_NODES`. An episode without an interface is given
    the agent's.
    """
    waiting: dict[Hashable, dict[Episode, Key]] = {}
    for key, episode in episodes:
        episode.default_to(agent.interface_for(episode.task))
        kind = (replace(episode.rules, interface=UPDOWN), episode.interface.name)  # A family's members mix.
        batch = waiting.setdefault(kind, {})
        batch[episode] = key
        nodes_shown = len(episode.task.names) if episode.memory.kind == ALL else 1
        if len(batch) >= min(agent.batch_size, BATCH_NODES // nodes_shown):
            yield waiting.pop(kind)
    yield from waiting.values()


def perfect_cost(episodes: Iterable[Episode], briefing: Briefing) -> dict[str, int]:
    """Play the episodes in place by DFS, and return a model's games, requests and estimated tokens for that.

    `dearest_game` is the most tokens of one game. Nothing is loaded or sent. Every request holds all shown
    turns, so under the memory `all` the cost grows with the square of a game's length.
    """
    cost = dict.fromkeys(["games", "requests", "prompt_tokens", "reply_tokens", "dearest_game"], 0)
    for _, on_one_tree in groupby(episodes, key=lambda episode: episode.task.tree_id):
        # The tokens of each move's call and result are kept, since a wide node is slow to word.
        tokens: dict[tuple[int, int], tuple[int, int]] = {}
        for episode in on_one_tree:
            opening = [
                message["content"] for message in conversation(episode, plain=False, briefing=briefing)
            ]
            chat = _estimate_tokens(json.dumps([opening, episode.interface.tools(episode.task.k)]))
            read = written = held = 0
            sizes: list[int] = []
            while episode.outcome is None:
                start = episode.node
                episode.step(FORGET if should_forget(episode) else randomized_dfs(episode))
                edge = start, episode.node
                if edge not in tokens:
                    tokens[edge] = (
                        _estimate_tokens(move_text(episode, -1)),
                        _estimate_tokens(result_text(episode, -1)),
                    )
                call, result = tokens[edge]
                read += chat + held
                written += CALL_MARKUP + call
                sizes.append(CALL_MARKUP + call + RESULT_MARKUP + result)
                is_whole = episode.memory.kind == ALL
                held = held + sizes[-1] if is_whole else sum(sizes[turn] for turn in episode.shown_turns)
            cost["games"] += 1
            cost["requests"] += len(episode.steps)
            cost["prompt_tokens"] += read
            cost["reply_tokens"] += written
            cost["dearest_game"] = max(cost["dearest_game"], read + written)
    return cost


def _estimate_tokens(text: str) -> int:
    """Estimate a text's number of tokens from its length, at `CHARACTERS_PER_TOKEN`."""
    return round(len(text) / CHARACTERS_PER_TOKEN)
