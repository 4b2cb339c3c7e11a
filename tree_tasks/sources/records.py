"""Tasks as JSON records, in the nested form that people write and the flat form that datasets store."""

import json
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from difflib import SequenceMatcher, get_close_matches
from functools import lru_cache
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from tree_tasks.errors import InputError
from tree_tasks.game.tasks import (
    MAX_CHILDREN,
    MAX_DEPTH,
    MAX_OWN_NODES,
    RAGGED,
    Task,
    checked_prior,
)
from tree_tasks.storage.files import FORMAT_VERSION, JsonObject, check_version

MAX_NAME_LENGTH = 255
MAX_QUERY_LENGTH = 2000
NO_GOAL = 0
"""The root, which is never a leaf."""
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def _list_of(*kinds: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and any(isinstance(item, kinds) for item in value)


# Our keys, each with a test of whether a value under a similar key was meant for it.
_Keys = dict[str, Callable[[Any], bool]]
_NODE_KEYS: _Keys = {"name": lambda _: False, "children": _list_of(Mapping, str)}
_TASK_KEYS: _Keys = {
    "tree": lambda value: isinstance(value, Mapping) and "children" in value,
    "goal": lambda value: isinstance(value, str | int),
    "goal_prior": _list_of(float),
    "shape": lambda value: value == "full",
    "format_version": lambda _: False,
    "query": lambda _: False,
}
KEYS = frozenset({*_NODE_KEYS, *_TASK_KEYS, "id", "names", "parents", "task_group"})


class TaskRecord(TypedDict):
    """The flat form: each node's name and its parent's index, breadth first."""

    format_version: int
    names: list[str]
    parents: list[int]
    goal: str
    goal_prior: list[float] | None
    k: int
    depth: int
    shape: str
    query: NotRequired[str]
    task_group: NotRequired[str]


def task_record(task: Task) -> TaskRecord:
    """The task as a dictionary, in the flat form that datasets store."""
    record: TaskRecord = {
        "format_version": FORMAT_VERSION,
        "names": list(task.names),
        "parents": list(task.parents),
        "goal": task.labels[task.goal],
        "goal_prior": list(task.goal_prior) if task.goal_prior else None,
        "k": task.k,
        "depth": task.depth,
        "shape": task.shape,
    }
    if task.query:
        record["query"] = task.query
    if task.group:
        record["task_group"] = task.group
    return record


def stored_tree(record: JsonObject) -> Task:
    """The tree of a flat record that we wrote ourselves, without the cost of validating it again."""
    first_child = [0] * len(record["names"])
    for node in reversed(range(1, len(first_child))):
        first_child[record["parents"][node]] = node
    prior = tuple(record["goal_prior"] or ()) or None
    return Task(tuple(record["names"]), tuple(first_child), NO_GOAL, record["k"], record["shape"], prior)


def task_from_record(record: object) -> Task:
    """Validate a record with a nested `tree`, or with `names` and `parents`. Unrelated keys are ignored."""
    if (task := tree_from_record(record)).goal == NO_GOAL:
        raise InputError('"goal" is missing; give the name of a leaf.')
    return task


def tree_from_record(record: object) -> Task:
    """As `task_from_record`, but a record that names no goal gets `NO_GOAL`."""
    if not isinstance(record, Mapping):
        raise InputError('a task must be an object with "tree" and "goal".')
    check_version(record, "the task")
    _refuse_near_misses(record, _TASK_KEYS)
    names, first_child, counts = _flatten(_root(record))
    k = max(*counts, 2)
    shape = "full" if len(counts) == 1 and min(counts) > 1 else RAGGED
    if record.get("shape") == RAGGED and record.get("format_version"):
        k = max(k, min(stated, MAX_CHILDREN) if type(stated := record.get("k")) is int else k)
        shape = RAGGED
    depth = Task(names, first_child, NO_GOAL, k, shape).depth
    if shape == "full" != record.get("shape") and first_child.index(0) == (k**depth - 1) // (k - 1):
        shape = "perfect"
    prior = record.get("goal_prior")
    if prior is not None and not (isinstance(prior, list) and all(type(p) in (int, float) for p in prior)):
        raise InputError('"goal_prior" must be a list of numbers, one per child.')
    if prior is not None and (shape == RAGGED or record.get("goal") is None):
        raise InputError('"goal_prior" needs a goal, and the same number of children everywhere.')
    tree = Task(names, first_child, NO_GOAL, k, shape, checked_prior(prior, k))
    if len(set(tree.labels)) < len(names):
        ((label, _),) = Counter(tree.labels).most_common(1)
        raise InputError(f"the path {_quoted(label)} is used twice; a node's children need different names.")
    query = None if record.get("query") is None else checked_query(record["query"])
    if record.get("goal") is None:
        if query:
            raise InputError('a "query" needs a "goal"; give the name or the path of what it describes.')
        return tree
    group = None if record.get("task_group") is None else checked_name(record["task_group"], '"task_group"')
    return tree.with_goal(goal_named(tree, record["goal"], has_query=bool(query)), query, group)


def node_named(tree: Task, given: object) -> int:
    """By a name that only one node has, or by its path, with or without the root."""
    name = given if isinstance(given, str) and "/" in given else checked_name(given, '"goal"')
    if name in tree.node_of:
        return tree.node_of[name]
    is_path = "/" in name or "\\" in name
    for typed in (name, name.replace("\\", "/")) if is_path or name not in tree.names else ():
        for path in (typed, f"{tree.names[0]}/{typed.removeprefix('./')}"):
            if (node := _at_path(tree, 0, path.strip().rstrip("/"))) is not None:
                return node
    if namesakes := [label for label, other in zip(tree.labels, tree.names, strict=True) if other == name]:
        raise InputError(
            f"several nodes are called {_quoted(name)}; give the goal's path, as in "
            f"{' or '.join(namesakes[:3])}."
        )
    raise InputError(f"goal {_quoted(name)} is not in the tree; {_nearest_nodes(tree, name)}.")


def _nearest_nodes(tree: Task, name: str) -> str:
    last = re.split(r"[/\\]", name.rstrip("/"))[-1].casefold()
    alike = get_close_matches(last, {other.casefold() for other in tree.names})
    labels = [
        label for label, other in zip(tree.labels, tree.names, strict=True) if other.casefold() in alike
    ]
    nearest = get_close_matches(name, labels[:1000], cutoff=0)
    return f"the nearest are {', '.join(nearest)}" if nearest else "give a node's name or its path"


def _at_path(tree: Task, node: int, path: str) -> int | None:
    """`path` begins with this node's name. A name may hold a slash."""
    if path == tree.names[node]:
        return node
    if not path.startswith(f"{tree.names[node]}/"):
        return None
    below = (_at_path(tree, child, path[len(tree.names[node]) + 1 :]) for child in tree.children(node))
    return next((found for found in below if found is not None), None)


def goal_named(tree: Task, given: object, *, has_query: bool) -> int:
    node = node_named(tree, given)
    if tree.first_child[node] and not has_query:
        raise InputError(f"goal {_quoted(tree.labels[node])} has children; the goal must be a leaf.")
    if node == 0:
        raise InputError(f"goal {_quoted(tree.labels[node])} is the root, where every search starts.")
    return node


def checked_query(value: object) -> str:
    """As one line."""
    query = " ".join(value.split()) if isinstance(value, str) else ""
    if not 0 < len(query) <= MAX_QUERY_LENGTH or _CONTROL.search(query):
        raise InputError(f"a query must be text of 1 to {MAX_QUERY_LENGTH:,} printable characters.")
    return query


def _refuse_near_misses(record: Mapping[str, Any], ours: _Keys) -> None:
    """Ignoring `Children` or `goal-prior` would give another task than the one that was meant."""
    for key in record.keys() - KEYS:
        own, likeness = _nearest(str(key), tuple(ours))
        value = record[key]
        if value is not None and (
            likeness == 1 or (likeness > 0.65 and record.get(own) in (None, []) and ours[own](value))
        ):
            raise InputError(
                f'the key {_quoted(str(key))} is not read; spell it "{own}", or name it less alike.'
            )


@lru_cache(maxsize=1024)
def _nearest(key: str, ours: tuple[str, ...]) -> tuple[str, float]:
    letters = re.sub(r"[\W_]", "", key[:100].casefold())
    scores = {own: SequenceMatcher(None, letters, own.replace("_", "")).ratio() for own in ours}
    return max(scores.items(), key=lambda item: item[1])


def _root(record: Mapping[str, Any]) -> Any:
    if record.get("tree") is not None:
        return record["tree"]
    if record.get("children") is not None:  # networkx's `tree_data`, with a goal added.
        return record
    names, parents = record.get("names"), record.get("parents")
    if not isinstance(names, list) or not isinstance(parents, list):
        raise InputError('"tree" is missing; give {"name": ..., "children": [...]}.')
    if len(names) != len(parents) or parents[:1] != [-1]:
        raise InputError('"parents" must have an entry for each name, and -1 for the first.')
    nodes: list[dict[str, Any]] = [{"name": name, "children": []} for name in names]
    for index, parent in enumerate(parents[1:], 1):
        if parent not in range(index):
            raise InputError(
                f'"parents" has {parent!r} at index {index}; give the number of an earlier node.'
            )
        nodes[int(parent)]["children"].append(nodes[index])
    return nodes[0]


def _flatten(root: Any) -> tuple[tuple[str, ...], tuple[int, ...], set[int]]:
    """The names, each node's first child, and the numbers of children that inner nodes have."""
    names = []
    first_child = []
    counts = set()
    queue = deque([(root, 0)])
    size = 1
    while queue:
        node, depth = queue.popleft()
        if not isinstance(node, Mapping):
            raise InputError(f'a node at depth {depth} is not an object with a "name".')
        _refuse_near_misses(node, _NODE_KEYS)
        given = node.get("id") if node.get("name") is None else node["name"]
        if given is None:
            raise InputError(f'a node at depth {depth} has no "name" or "id".')
        name = checked_name(given, "a name")
        children = [] if node.get("children") is None else node["children"]
        if not isinstance(children, list):
            raise InputError(f'the "children" of {_quoted(name)} must be a list.')
        if not (children or depth):
            raise InputError("the root has no children; it needs at least one.")
        if len(children) > MAX_CHILDREN:
            raise InputError(f"node {_quoted(name)} passes the limit of {MAX_CHILDREN:,} children.")
        names.append(name)
        first_child.append(size if children else 0)
        counts.add(len(children))
        size += len(children)
        if size > MAX_OWN_NODES or depth > MAX_DEPTH:
            raise InputError(f"the tree passes the limit of {MAX_OWN_NODES:,} nodes or depth {MAX_DEPTH}.")
        queue.extend((child, depth + 1) for child in children)
    return tuple(names), tuple(first_child), counts - {0}


def checked_name(value: object, what: str) -> str:
    if type(value) not in (str, int):
        raise InputError(f"{what} must be text or a whole number, not {type(value).__name__}.")
    name = str(value).strip()
    if not 0 < len(name) <= MAX_NAME_LENGTH or _CONTROL.search(name):
        raise InputError(
            f"{what} must be 1 to {MAX_NAME_LENGTH} printable characters, unlike {_quoted(name)}."
        )
    return name


def _quoted(name: str) -> str:
    return json.dumps(name[:40], ensure_ascii=not name.isprintable())


class Node(TypedDict):
    name: str
    children: list["Node"]


ROOT = "."
"""The name of a root that a file does not name."""


@contextmanager
def at_line(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except (InputError, UnicodeError) as error:
        raise InputError(f"{path} line {line}: {error}") from None
