"""The episodes that a command asks for, playing them in batches or threads, and what that would cost."""

import json
import threading
from collections import Counter
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import replace
from itertools import groupby, islice
from typing import TypeVar

from agents.rollouts import Agent, turns
from tree_tasks import FORGET, Episode, InputError, Interface, Stream, Task, randomized_dfs
from tree_tasks.game.episode import load_environment
from tree_tasks.game.memory import ALL
from tree_tasks.game.searchers import should_forget
from tree_tasks.interfaces.base import UPDOWN
from tree_tasks.sources.benchmark import Cell
from tree_tasks.sources.options import TaskOptions
from tree_tasks.sources.task_files import Check
from tree_tasks.text.prompts import Briefing, conversation, move_text, result_text

BATCH_NODES = 60_000
"""A batch of large trees is cut at this many nodes, which bounds the memory of its cache."""
PROGRESS_TURNS = 250
CHARACTERS_PER_TOKEN = 3.5
CALL_MARKUP, RESULT_MARKUP = 22, 14
"""The tokens that a template puts around a call in JSON, and around its result."""
Key = TypeVar("Key")


class RequestedEpisodes:
    """The episodes that one command asks each model to play. Tasks are made anew on each pass."""

    def __init__(self, options: TaskOptions, *, has_interface: bool, held_out: bool) -> None:
        """Open the tasks and the environment, count the tasks by kind of tree, and list their own interfaces.

        A mix of tasks with and without queries is refused.
        """
        self.options = options
        self.source = options.source(has_interface=has_interface, held_out=held_out)
        self.environment = load_environment(options.environment)
        self.is_horizon = options.is_horizon
        self.counts: dict[Cell, int] = {}
        """The number of episodes for each kind of tree."""
        self.interfaces: list[Interface] = []
        """Those that the tasks themselves choose."""
        with_query = set()
        for (cell, number), task in self.tasks():
            self.counts[cell] = number + 1
            with_query.add(bool(task.query))
            if (interface := self.source.interface_of(task)) and interface not in self.interfaces:
                self.interfaces.append(interface)
        if len(with_query) > 1:
            raise InputError("only some of the tasks have a query; evaluate those and the others apart.")
        self.has_queries = True in with_query
        options.check_found(self.counts)

    def tasks(self, check: Check | None = None) -> Iterator[tuple[tuple[Cell, int], Task]]:
        """Yield `(place, task)` for each task under each requested memory.

        A place is the task's kind of tree, and its number among those of that kind.
        """
        taken = Counter[Cell]()
        for memory in self.options.memories:
            for task in self.source.fixed(self.options.episodes, self.options.seed, check):
                cell = Cell.of(task, memory)
                yield (cell, taken[cell]), task
                taken[cell] += 1

    def new_episode(self, task: Task, memory: str = ALL, stream: Stream | None = None) -> Episode:
        """Return a new episode of the task under the command's rules, with the given memory.

        In the horizon benchmark, it ends at the first mistake.
        """
        options = self.options
        episode = self.environment(
            task, stream, lenient=bool(options.lenient), step_limit=options.step_limit, memory=memory
        )
        episode.ends_at_mistake |= self.is_horizon
        return episode

    def episodes(self, finished: Container[tuple[Cell, int]]) -> Iterator[tuple[tuple[int, int], Episode]]:
        """Yield `((index, number), episode)` with a new episode for each place that is not `finished`.

        `index` counts all tasks, and `number` those of one kind of tree. The random stream follows from the
        seed, and from a drawn task's number or a user's task's content and repeats.
        """
        options = self.options
        repeats = Counter[tuple[bytes, str]]()
        for index, ((cell, number), task) in enumerate(self.tasks()):
            if self.source.origin["drawn"]:
                stream = Stream("play", options.seed, number)
            else:
                stream = Stream(
                    "play", options.seed, task.digest[:12].hex(), repeats[task.digest, cell.memory]
                )
                repeats[task.digest, cell.memory] += 1
            if (cell, number) not in finished:
                episode = self.new_episode(task, cell.memory, stream)
                yield (index, number), episode.default_to(self.source.interface_of(task))


def play_episodes(
    agent: Agent, episodes: Iterable[tuple[Key, Episode]], on_progress: Callable[[int], None] = lambda _: None
) -> Iterator[tuple[Key, Episode]]:
    """Play the episodes in batches, and yield each with its key as it ends, so not in the order given.

    With a `concurrency` above 1, batches run in threads, and each is yielded when all of it has ended.
    `on_progress` is given a batch's number of turns every `PROGRESS_TURNS`.
    """
    stop = threading.Event()

    def play(keys: dict[Episode, Key]) -> Iterator[tuple[Key, Episode]]:
        batch = list(keys)
        for turn, ended in enumerate(turns(agent.begin(batch), batch), 1):
            if turn % PROGRESS_TURNS == 0:
                on_progress(turn)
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
        episode.default_to(agent.interface_for(queries=bool(episode.task.query)))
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
