"""Tasks as JSON records, in the nested form that people write and the flat form that datasets store."""

import json
import re
from collections import deque
from collections.abc import Callable, Mapping
from difflib import SequenceMatcher
from functools import lru_cache
from typing import Any, TypedDict

from tree_tasks.errors import InputError
from tree_tasks.storage.files import FORMAT_VERSION, check_version
from tree_tasks.tasks import MAX_DEPTH, MAX_NODES, Task, checked_prior

MAX_NAME_LENGTH = 200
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
}
KEYS = frozenset({*_NODE_KEYS, *_TASK_KEYS, "id", "names", "parents"})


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


def task_record(task: Task) -> TaskRecord:
    return {
        "format_version": FORMAT_VERSION,
        "names": list(task.names),
        "parents": list(task.parents),
        "goal": task.names[task.goal],
        "goal_prior": list(task.goal_prior) if task.goal_prior else None,
        "k": task.k,
        "depth": task.depth,
        "shape": task.shape,
    }


def task_from_record(record: object) -> Task:
    """Validate a record with a nested `tree`, or with `names` and `parents`. Unrelated keys are ignored."""
    if not isinstance(record, Mapping):
        raise InputError('a task must be an object with "tree" and "goal".')
    check_version(record, "the task")
    _refuse_near_misses(record, _TASK_KEYS)
    names, first_child, k = _flatten(_root(record))
    if record.get("goal") is None:
        raise InputError('"goal" is missing; give the name of a leaf.')
    goal = _name(record["goal"], '"goal"')
    if goal not in names:
        raise InputError(f"goal {_quoted(goal)} is not in the tree; give the name of a leaf.")
    if first_child[names.index(goal)]:
        raise InputError(f"goal {_quoted(goal)} has children; the goal must be a leaf.")
    prior = record.get("goal_prior")
    if prior is not None and not (isinstance(prior, list) and all(type(p) in (int, float) for p in prior)):
        raise InputError('"goal_prior" must be a list of numbers, one per child.')
    leaves = first_child.index(0)
    depth = len(Task(names, first_child, 0, k, "full").path_to(len(names) - 1)) - 1
    perfect = leaves == (k**depth - 1) // (k - 1) and record.get("shape") != "full"
    shape = "perfect" if perfect else "full"
    return Task(names, first_child, names.index(goal), k, shape, checked_prior(prior, k))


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


def _flatten(root: Any) -> tuple[tuple[str, ...], tuple[int, ...], int]:
    first_child: dict[str, int] = {}
    queue, size, k = deque([(root, 0)]), 1, 0
    while queue:
        node, depth = queue.popleft()
        if not isinstance(node, Mapping):
            raise InputError(f'a node at depth {depth} is not an object with a "name".')
        _refuse_near_misses(node, _NODE_KEYS)
        given = node.get("id") if node.get("name") is None else node["name"]
        if given is None:
            raise InputError(f'a node at depth {depth} has no "name" or "id".')
        name = _name(given, "a name")
        children = [] if node.get("children") is None else node["children"]
        if name in first_child:
            raise InputError(f"the name {_quoted(name)} is used twice; names must be unique in a tree.")
        if not isinstance(children, list):
            raise InputError(f'the "children" of {_quoted(name)} must be a list.')
        k = k or len(children)
        if k < 2:
            raise InputError(f"the root has {k} {'child' if k else 'children'}; it needs at least 2.")
        if len(children) not in (0, k):
            raise InputError(
                f"node {_quoted(name)} has {len(children)} children but the root has {k}; "
                f"every node must have {k} or none."
            )
        first_child[name] = size if children else 0
        size += len(children)
        if size > MAX_NODES or depth > MAX_DEPTH:
            raise InputError(f"the tree passes the limit of {MAX_NODES:,} nodes or depth {MAX_DEPTH}.")
        queue.extend((child, depth + 1) for child in children)
    return tuple(first_child), tuple(first_child.values()), k


def _name(value: object, what: str) -> str:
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
