"""Tasks that say what is sought in one hierarchy: from a table, or from the descriptions of its nodes."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import TypedDict

from tree_tasks.errors import InputError
from tree_tasks.game.tasks import SPLITS, Stream, Task
from tree_tasks.sources.records import at_line, checked_query, goal_named, tree_from_record
from tree_tasks.sources.text_files import read_table
from tree_tasks.storage.files import read_text

MAX_BYTES = 64_000_000
SPLIT_SHARES = (0.7, 0.1, 0.2)
MAX_QUERY_WORDS = 40
"""For a query that we take from a description."""


class Described(TypedDict):
    """A node, with a description that is empty if it has none."""

    name: str
    description: str
    children: list["Described"]


def split_of_goal(task: Task) -> str:
    """It follows from the goal's path below the root, so no goal is in two splits."""
    path = (task.names[node] for node in task.path_to(task.goal)[1:])
    return SPLITS[Stream("goal", *path).weighted(SPLIT_SHARES)]


def read_queries(path: Path, tree: Task) -> list[Task]:
    """A task for each row of a table with the columns `query` and `goal`."""
    try:
        text = read_text(path, MAX_BYTES)
    except OSError as error:
        raise InputError(f"cannot read the queries {path}: {error.strerror}.") from None
    tasks = []
    for line, cells in read_table(text, path, lambda titles: {"query", "goal"} <= set(titles), "query,goal"):
        with at_line(path, line):
            goal = goal_named(tree, cells["goal"], has_query=True)
            tasks.append(tree.with_goal(goal, checked_query(cells["query"])))
    if not tasks:
        raise InputError(f"{path} holds no queries.")
    return _in_fair_order(tasks)


def described_tasks(root: Described) -> tuple[Task, list[Task]]:
    """The tree, and a task for each node below the root whose description no other node has."""
    nodes = [root]
    for node in nodes:
        node["children"].sort(key=lambda child: child["name"])
        nodes += node["children"]
    tree = tree_from_record({"tree": root})
    queries = [" ".join(node["description"].split()[:MAX_QUERY_WORDS]) for node in nodes]
    uses = Counter(queries)
    return tree, _in_fair_order(
        tree.with_goal(goal, query)
        for goal, query in enumerate(queries)
        if goal and query and query.isprintable() and uses[query] == 1
    )


def _in_fair_order(tasks: Iterable[Task]) -> list[Task]:
    """The first few are then a fair sample, whatever order they came in."""
    return sorted(tasks, key=lambda task: task.digest)
