"""How long an episode can get, so that training refuses trees that a model's context cannot hold."""

from collections.abc import Callable, Sequence, Sized

from tree_tasks.game.episode import Episode
from tree_tasks.game.tasks import NAME_POOL, Task
from tree_tasks.interfaces.base import View


def tour_length(task: Task, lengths: Sequence[int]) -> int:
    """The longest legal episode, from the length of the turn that arrives at each node.

    Each edge is walked twice, but for those down to the goal. The turn at the goal is counted too.
    """
    edges = sum(lengths[node] + lengths[parent] for node, parent in enumerate(task.parents) if node)
    return edges - sum(lengths[node] for node in task.path_to(task.goal)[:-1])


def widest_views(episode: Episode, pool: int | None, tokens_of: Callable[[str], Sized]) -> list[View]:
    """A view of each node. Where names are drawn from a `pool`, every name is the one with most tokens."""
    task = episode.task
    views = [View.at(task, node, episode.observe(node)) for node in range(len(task.names))]
    if not pool:
        return views
    name = max((f"n{number}" for number in range(pool)[-NAME_POOL:]), key=lambda name: len(tokens_of(name)))
    return [
        view._replace(
            name=name,
            ancestors=(name,) * len(view.ancestors),
            children=(name,) * len(view.children),
            siblings=(name,) * len(view.siblings),
        )
        for view in views
    ]
