"""Reference searchers, and the cost of depth-first search."""

from collections.abc import Callable

from tree_tasks.game.episode import Episode
from tree_tasks.game.memory import OWN
from tree_tasks.game.moves import UP, Outcome
from tree_tasks.game.tasks import GOAL_LEFT_OUT, Task

Searcher = Callable[[Episode], int]


def randomized_dfs(episode: Episode) -> int:
    """Try a random untried child, and go up when there is none."""
    moves = episode.right_moves()
    return UP if moves[0] == UP else episode.stream.choice(moves)


def ranked_dfs(episode: Episode) -> int:
    """Try children in the order of the goal prior, the lower number first among equals."""
    moves, prior = episode.right_moves(), episode.task.goal_prior
    return max(moves, key=lambda child: prior[child - 1]) if prior else moves[0]


def random_walk(episode: Episode) -> int:
    """Pick any of the k + 1 actions, legal or not. At a leaf, k is the number of its parent's children."""
    task, node = episode.task, episode.node
    return episode.stream.below((task.count(node) or task.count(task.parents[node])) + 1)


def shown_dfs(episode: Episode) -> int:
    """Return the next action of a depth-first search that tries children in order and sees only shown turns.

    Back at a node of which no turn is shown, it finds the child that it has just left in the listing. If the
    interface lists no names, it guesses that this was the first.
    """
    shown, view = episode.shown, episode.view()
    steps, (*earlier, here) = shown.steps, shown.observations
    tried = [step.move.action for step, seen in zip(steps, earlier, strict=True) if seen.name == here.name]
    last = max(filter(None, tried), default=0)
    if not last and steps and steps[-1].went_up:
        show = episode.interface.show
        lists_names = show(view) != show(view._replace(children=view.children[::-1]))
        last = view.children.index(shown.view(-2).name) + 1 if lists_names else 1
    return last + 1 if last < len(view.children) else UP


def should_forget(episode: Episode) -> bool:
    """Whether the latest remembered turn was made at a node that is finished, as the shown turns tell.

    It is always False unless the memory is `own:N`.
    """
    if episode.memory.kind != OWN:
        return False
    *earlier, here = (seen.name for seen in episode.shown.observations)
    return here in earlier and earlier[-1] != here


SEARCHERS: dict[str, Searcher] = {
    "dfs": randomized_dfs,
    "shown-dfs": shown_dfs,
    "ranked-dfs": ranked_dfs,
    "random": random_walk,
}


def dfs_actions(task: Task, *, ranked: bool = False) -> float:
    """Return the exact expected number of actions that randomized, or ranked, DFS takes on this task.

    Without a goal, that is the cost of searching the whole tree and returning to the root.
    """
    if task.goal == GOAL_LEFT_OUT:
        return 2.0 * (len(task.names) - 1)
    sizes, total = task.subtree_sizes, 0.0
    for node in task.path_to(task.goal)[1:]:
        parent = task.parents[node]
        if ranked:
            siblings = list(task.children(parent))
            if prior := task.goal_prior:
                siblings.sort(key=lambda child: -prior[child - task.first_child[parent]])
            total += 1 + 2 * sum(sizes[sibling] for sibling in siblings[: siblings.index(node)])
        else:  # Each node under a sibling costs two moves, and is searched first half of the time.
            total += sizes[parent] - sizes[node]
    return total


def path_efficiency(task: Task, actions: int, outcome: str) -> float:
    """Return the shortest path over the path taken, or 0 if the goal was missed. SPL is its mean."""
    return (len(task.path_to(task.goal)) - 1) / actions if outcome == Outcome.GOAL else 0.0
