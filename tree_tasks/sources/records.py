"""Tasks as JSON records, in the nested form that people write and the flat form that datasets store."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from difflib import get_close_matches
from functools import lru_cache
from heapq import nsmallest
from itertools import islice, pairwise
from pathlib import PureWindowsPath
from typing import Any, NotRequired, TypedDict

from tree_tasks.errors import InputError
from tree_tasks.game.deep_trees import DeepTask
from tree_tasks.game.tasks import (
    GOAL_LEFT_OUT,
    MAX_CHILDREN,
    MAX_DEPTH,
    MAX_NODES,
    MAX_OWN_NODES,
    RAGGED,
    SPLITS,
    Stream,
    Task,
    TaskFamily,
    checked_prior,
)
from tree_tasks.storage.files import FORMAT_VERSION, JsonObject, check_version

MAX_NAME_LENGTH = 255
MAX_QUERY_LENGTH = 2000
NO_GOAL = 0
"""The root, which is never a leaf."""
ROOT = "."
"""The name of a root that a file does not name."""
MAX_QUERY_WORDS = 40
"""For a query that we take from a description."""
SPLIT_SHARES = (0.7, 0.1, 0.2)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


_Keys = dict[str, type | tuple[type, ...]]
"""Our keys, each with the types of value that show a similar key to be meant for it."""
_NODE_KEYS: _Keys = {"name": (), "children": list}
_TASK_KEYS: _Keys = {
    "tree": dict,
    "goal": (str, int),
    "goal_prior": list,
    "shape": (),
    "format_version": (),
    "query": (),
}
KEYS = frozenset({*_NODE_KEYS, *_TASK_KEYS, "id", "names", "parents", "task_group"})
_similar_keys = lru_cache(get_close_matches)


NodePath = tuple[str, ...]
"""The names on the way from the root down to a node. Every reader of a hierarchy lists its nodes so."""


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


def require_listed(trees: Task | TaskFamily) -> None:
    """Refuse deep trees, whose nodes are computed as they are entered, where all nodes must be listed."""
    if isinstance(trees, DeepTask) or (isinstance(trees, TaskFamily) and trees.is_deep):
        raise InputError(
            f"a tree of depth {trees.depth} with k = {trees.k} has more nodes than the name pool or than "
            f"{MAX_NODES:,}, so it can only be played or evaluated; lower the depth or raise name_pool."
        )


def task_record(task: Task) -> TaskRecord:
    """Return the task as a dictionary, in the flat form that datasets store.

    A `DeepTask`, whose nodes are too many to list, is refused, and so is a task whose goal is left out.
    """
    require_listed(task)
    if task.goal == GOAL_LEFT_OUT:
        raise InputError("a task without a goal has no record; store it with one, and give no_goal.")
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
    """Return the tree, without goal or query, of a flat record that we wrote. It is not validated."""
    first_child = [0] * len(record["names"])
    for node in reversed(range(1, len(first_child))):
        first_child[record["parents"][node]] = node
    prior = tuple(record["goal_prior"] or ()) or None
    return Task(tuple(record["names"]), tuple(first_child), NO_GOAL, record["k"], record["shape"], prior)


def task_from_record(record: object) -> Task:
    """Validate a record with a nested `tree`, or with `names` and `parents`, and return its task.

    Unrelated keys are ignored.
    """
    if (task := tree_from_record(record)).goal == NO_GOAL:
        raise InputError('"goal" is missing; give the name of a leaf.')
    return task


def tree_from_record(record: object, previous: Task | None = None) -> Task:
    """Validate a record as `task_from_record` does, but give `NO_GOAL` to one that names no goal.

    A flat record that repeats the tree of the `previous` task shares it, so a large one is checked once.
    """
    if not isinstance(record, Mapping):
        raise InputError('a task must be an object with "tree" and "goal".')
    check_version(record, "the task")
    _refuse_near_misses(record, _TASK_KEYS)
    goal, prior, query, group = map(record.get, ("goal", "goal_prior", "query", "task_group"))
    if previous and _tree_fields(record) == _tree_fields(task_record(previous)):
        tree = previous.with_goal(NO_GOAL)
    else:
        tree = _bare_tree(record)
    if prior is not None:
        if not (isinstance(prior, list) and all(type(p) in (int, float) for p in prior)):
            raise InputError('"goal_prior" must be a list of numbers, one per child.')
        if tree.shape == RAGGED or goal is None:
            raise InputError('"goal_prior" needs a goal, and the same number of children everywhere.')
        tree = replace(tree, goal_prior=checked_prior(prior, tree.k))
    if len(tree.node_of) < len(tree.names):
        ((label, _),) = Counter(tree.labels).most_common(1)
        raise InputError(f"the path {_quoted(label)} is used twice; a node's children need different names.")
    query = None if query is None else checked_query(query)
    if goal is None:
        if query:
            raise InputError('a "query" needs a "goal"; give the name or the path of what it describes.')
        return tree
    group = None if group is None else checked_name(group, '"task_group"')
    node = goal_named(tree, goal, has_query=bool(query), is_label=bool(record.get("format_version")))
    return tree.with_goal(node, query, group)


def _tree_fields(record: Mapping[str, object]) -> list[object]:
    """Return a record's `tree`, `names`, `parents`, `k`, `shape` and `goal_prior`, with None if absent."""
    return [record.get(key) for key in ("tree", "names", "parents", "k", "shape", "goal_prior")]


def _bare_tree(record: Mapping[str, Any]) -> Task:
    """Validate a record's tree, and return it without goal or prior. Its k and shape follow from its nodes.

    A stated shape counts only where the nodes fit it too: a full or ragged tree may happen to be perfect.
    """
    names, parents = _flat_nodes(record)
    children = defaultdict(list)
    for node, parent in enumerate(parents[1:], 1):
        if parent not in range(node):
            raise InputError(f'"parents" has {parent!r} at index {node}; give the number of an earlier node.')
        children[parent].append(node)
    if not children:
        raise InputError("the root has no children; it needs at least one.")
    counts = set(map(len, children.values()))
    k, stated_shape = max(*counts, 2), record.get("shape")
    if len(names) > MAX_OWN_NODES or k > MAX_CHILDREN:
        raise InputError(
            f"the tree passes the limit of {MAX_OWN_NODES:,} nodes, or of {MAX_CHILDREN:,} children a node."
        )
    nodes, first_child = breadth_first(0, children)
    shape = "full" if counts == {k} else RAGGED
    if stated_shape == RAGGED and record.get("format_version"):
        shape = RAGGED
        if type(record.get("k")) is int:
            k = max(k, min(record["k"], MAX_CHILDREN))
    tree = Task(tuple(checked_name(names[node], "a name") for node in nodes), first_child, NO_GOAL, k, shape)
    if tree.depth > MAX_DEPTH:
        raise InputError(f"the tree passes the limit of depth {MAX_DEPTH}.")
    if shape == "full" and stated_shape != "full" and first_child.index(0) == (k**tree.depth - 1) // (k - 1):
        return replace(tree, shape="perfect")
    return tree


def goal_named(tree: Task, goal: object, *, has_query: bool, is_label: bool = False) -> int:
    """Return the node that a goal's name or path means, and refuse if none or several fit, or only the root.

    Only with a query may it have children. With `is_label`, a node with exactly that label is taken at once.
    """
    name = goal if isinstance(goal, str) and re.search(r"[/\\]", goal) else checked_name(goal, '"goal"')
    nodes = [tree.node_of[name]] if is_label and name in tree.node_of else _readings(tree, name)
    if not nodes:
        raise InputError(f"goal {_quoted(name)} is not in the tree; the nearest are {_nearest(tree, name)}.")
    if len(nodes) > 1:
        paths = " or ".join(_clearest_path(tree, node) for node in nodes[:3])
        raise InputError(f"several nodes fit {_quoted(name)}; give the goal's path, as in {paths}.")
    (node,) = nodes
    if tree.first_child[node] and not has_query:
        raise InputError(f"goal {_quoted(tree.labels[node])} has children; the goal must be a leaf.")
    if node == 0:
        raise InputError(f"goal {_quoted(tree.labels[node])} is the root, where every search starts.")
    return node


def _readings(tree: Task, name: str) -> list[int]:
    """Return every node that has this name or path, and the root only if there is no other.

    A path may begin with the root, below it, or as the lines of a list of paths do.
    """
    nodes = set()
    if name in tree.node_of:
        nodes.add(tree.node_of[name])
    elif name in tree.name_set:
        nodes.update(node for node, other in enumerate(tree.names) if other == name)
    for typed in {name, name.replace("\\", "/")}:
        path = typed.strip().rstrip("/")
        below = path.removeprefix("./")
        nodes.update(_at_path(tree, 0, path), _at_path(tree, 0, f"{tree.names[0]}/{below}"))
        if tree.root_path and (listed := below.lstrip("/")).startswith(f"{tree.root_path}/"):
            nodes.update(_at_path(tree, 0, tree.names[0] + listed.removeprefix(tree.root_path)))
    return sorted(nodes - {0} or nodes)


def _at_path(tree: Task, node: int, path: str) -> Iterator[int]:
    """Yield the nodes at a path that begins with `node`'s name. A name may hold a slash."""
    if path == tree.names[node]:
        yield node
    elif path.startswith(start := f"{tree.names[node]}/"):
        for child in tree.children(node):
            yield from _at_path(tree, child, path.removeprefix(start))


def _clearest_path(tree: Task, node: int) -> str:
    """Return a node's path from the root or from `./`, whichever fits fewer nodes."""
    root, *names = goal_path(tree.with_goal(node))
    paths = ("/".join((start, *names)) for start in (root, "."))
    return min(paths, key=lambda path: len(_readings(tree, path)))


def _nearest(tree: Task, goal: str) -> str:
    """List the three nodes whose names differ from a goal's in the fewest pairs of neighbouring letters."""
    pairs = set(pairwise(PureWindowsPath(goal.casefold()).name))  # Such a path has either kind of slash.
    distances = [len(pairs.symmetric_difference(pairwise(name.casefold()))) for name in tree.names]
    return ", ".join(tree.labels[node] for node in nsmallest(3, range(len(distances)), distances.__getitem__))


def checked_query(value: object) -> str:
    """Validate a query, and return it as one line."""
    query = " ".join(value.split()) if isinstance(value, str) else ""
    if not 0 < len(query) <= MAX_QUERY_LENGTH or _CONTROL.search(query):
        raise InputError(f"a query must be text of 1 to {MAX_QUERY_LENGTH:,} printable characters.")
    return query


def _refuse_near_misses(record: Mapping[str, Any], ours: _Keys) -> None:
    """Refuse a key that looks like a misspelling of one of ours, such as `Children` or `goal-prior`.

    Ignoring it would give another task than the one that was meant.
    """
    for key in record.keys() - KEYS:
        letters = re.sub(r"[\W_]", "", str(key)[:100].casefold())
        for own in _similar_keys(letters, tuple(ours), n=1, cutoff=0.65):
            could_stand_in = not record.get(own) and isinstance(record[key], ours[own])
            if record[key] not in (None, []) and (could_stand_in or letters == own.replace("_", "")):
                raise InputError(
                    f'the key {_quoted(str(key))} is not read; spell it "{own}", or name it less alike.'
                )


def _flat_nodes(record: Mapping[str, Any]) -> tuple[list[Any], list[Any]]:
    """Return each node's name and its parent's index, from a record in any form."""
    root = record.get("tree")
    if root is None and record.get("children") is not None:  # networkx's `tree_data`, with a goal added.
        root = record
    if root is not None:
        return _flatten(root)
    names, parents = record.get("names"), record.get("parents")
    if not isinstance(names, list) or not isinstance(parents, list):
        raise InputError('"tree" is missing; give {"name": ..., "children": [...]}.')
    if len(names) != len(parents) or parents[:1] != [-1]:
        raise InputError('"parents" must have an entry for each name, and -1 for the first.')
    return names, parents


def _flatten(root: object) -> tuple[list[Any], list[int]]:
    """Return the names of nested nodes and their parents' indices, breadth first, or refuse a bad node.

    A node without a `name` goes by its `id`. It stops just past the limit of nodes.
    """
    nodes, names, parents = [root], [], [-1]
    for number, node in enumerate(islice(nodes, MAX_OWN_NODES + 1)):  # The list grows as it is read.
        if not isinstance(node, Mapping) or (node.get("name") is None and node.get("id") is None):
            raise InputError(f'the node {_quoted(str(node))} is not an object with a "name" or an "id".')
        _refuse_near_misses(node, _NODE_KEYS)
        names.append(node["id"] if node.get("name") is None else node["name"])
        children = node.get("children") or []
        if not isinstance(children, list):
            raise InputError(f'the "children" of {_quoted(str(names[-1]))} must be a list.')
        nodes += children
        parents += [number] * len(children)
    return names, parents


def breadth_first(root: int, children: Mapping[int, Sequence[int]]) -> tuple[list[int], tuple[int, ...]]:
    """Return the nodes under `root` in the order in which a task numbers them, and its `first_child`."""
    nodes = [root]
    first_child = []
    for node in nodes:  # The list grows as it is read.
        first_child.append(len(nodes) if children.get(node) else 0)
        nodes += sorted(children.get(node, ()))
    return nodes, tuple(first_child)


def checked_name(value: object, what: str) -> str:
    """Validate a name and return it without surrounding spaces. `what` says whose it is, for errors."""
    if type(value) not in (str, int):
        raise InputError(f"{what} must be text or a whole number, not {type(value).__name__}.")
    name = str(value).strip()
    if not 0 < len(name) <= MAX_NAME_LENGTH or _CONTROL.search(name):
        raise InputError(
            f"{what} must be 1 to {MAX_NAME_LENGTH} printable characters, unlike {_quoted(name)}."
        )
    return name


def _quoted(name: str) -> str:
    """Return the first 40 characters of a name in double quotes, for an error message."""
    return json.dumps(name[:40], ensure_ascii=not name.isprintable())


def goal_path(task: Task) -> NodePath:
    """Return the names on the way to a task's goal."""
    return tuple(task.names[node] for node in task.path_to(task.goal))


def split_of_goal(task: Task) -> str:
    """Return the split of a task with a query. It follows from the goal's path, so no goal is in two."""
    return SPLITS[Stream("goal", *goal_path(task)[1:]).weighted(SPLIT_SHARES)]


def _in_tree_order(paths: Iterable[NodePath]) -> list[NodePath]:
    """Sort paths as a tree numbers its nodes: level by level, and siblings by name."""
    return sorted(paths, key=lambda path: (len(path), path))


def tree_of_paths(paths: Iterable[NodePath]) -> Task:
    """Return the tree, without a goal, that has a node at each path. Inner nodes must be listed too."""
    nodes = _in_tree_order(paths)
    numbers = {path: number for number, path in enumerate(nodes)}
    parents = [numbers.get(path[:-1], -1) for path in nodes]
    return tree_from_record({"names": [path[-1] for path in nodes], "parents": parents})


def described_tasks(descriptions: Mapping[NodePath, str]) -> tuple[Task, list[Task]]:
    """Return the tree, and a task for each node below the root whose description no other node has."""
    tree = tree_of_paths(descriptions)
    queries = [_as_query(descriptions[path]) for path in _in_tree_order(descriptions)]
    uses = Counter(queries)
    return tree, in_fair_order(
        tree.with_goal(goal, query)
        for goal, query in enumerate(queries)
        if goal and query and uses[query] == 1
    )


def _as_query(description: str) -> str:
    """Return a description as one line, without control characters and within the limits of a query."""
    words = _CONTROL.sub(" ", description).split()
    return " ".join(words[:MAX_QUERY_WORDS])[:MAX_QUERY_LENGTH].strip()


def in_fair_order(tasks: Iterable[Task]) -> list[Task]:
    """Sort tasks by their hash, so that the first few are a fair sample whatever order they came in."""
    return sorted(tasks, key=lambda task: task.digest)
