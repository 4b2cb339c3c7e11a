"""Reference searchers: functions from an episode so far to the next action."""

from collections.abc import Callable

from tree_tasks.game.episode import UP, Episode
from tree_tasks.game.tasks import Task

Searcher = Callable[[Episode], int]


def randomized_dfs(episode: Episode) -> int:
    """Try a random untried child, and go up when there is none."""
    untried = episode.untried()
    return untried[episode.stream.below(len(untried))] if untried else UP


def ranked_dfs(episode: Episode) -> int:
    """Try children in the order of the goal prior, the lower number first among equals."""
    return min(episode.untried(), key=lambda child: _rank(episode.task, child), default=UP)


def random_walk(episode: Episode) -> int:
    """Pick any of the k + 1 actions, legal or not. At a leaf, k is the number of its parent's children."""
    task, node = episode.task, episode.node
    return episode.stream.below((task.count(node) or task.count(task.parents[node])) + 1)


SEARCHERS: dict[str, Searcher] = {"dfs": randomized_dfs, "ranked-dfs": ranked_dfs, "random": random_walk}


def dfs_actions(task: Task, *, ranked: bool = False) -> float:
    """The exact expected number of actions that randomized, or ranked, DFS takes on this task."""
    sizes = [1] * len(task.names)
    for node in range(len(sizes) - 1, 0, -1):
        sizes[task.parents[node]] += sizes[node]
    total = 0.0
    for node in task.path_to(task.goal)[1:]:
        siblings = task.children(task.parents[node])
        own_rank = _rank(task, siblings.index(node) + 1)
        total += 1
        for child, sibling in enumerate(siblings, 1):
            if sibling != node:
                chance_first = _rank(task, child) < own_rank if ranked else 0.5
                total += chance_first * 2 * sizes[sibling]
    return total


def _rank(task: Task, child: int) -> tuple[float, int]:
    return (-task.goal_prior[child - 1] if task.goal_prior else 0.0, child)
