"""One tree from a table in which each row names a node and its parent."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tree_tasks.errors import InputError, did_you_mean, errors_at
from tree_tasks.game.tasks import MAX_DEPTH, Task
from tree_tasks.sources.records import ROOT, NodePath, checked_name, tree_of_paths
from tree_tasks.sources.text_files import TableRow, read_table

_PARENT = re.compile(r"parent(\w*id|code|key|name|node|category)?|\w+parentid")
_EDGE_ENDS = ("child", "node")
"""The titles that a list of edges has beside `parent`."""
_NOTHING = ("0", "-1", "-", "na", "n/a", "nan", "none", "null")
"""What programs write for no parent. As a node's name, any of these would give another tree."""
_TOTAL = re.compile(r"(grand |sub)?(total|sum|count)s?\W*\d*", re.IGNORECASE)


class NodeRow(NamedTuple):
    """A node as a table lists it: its parent's key, which is empty at the top, and its own texts."""

    parent: str
    name: str
    description: str = ""


def path_of(key: str, nodes: Mapping[str, NodeRow]) -> NodePath:
    """Return the names from the root down to this key's node, and refuse a cycle or too deep a tree."""
    path: NodePath = ()
    while key:
        key, name, _ = nodes[key]
        path = (name, *path)
        if len(path) > MAX_DEPTH + 1:
            raise InputError(
                f"{name!r} is its own ancestor, or the tree passes the limit of depth {MAX_DEPTH}."
            )
    return path


def tree_of_table(text: str, path: Path) -> Task:
    """Return the tree, without a goal, of a table whose rows name a node and its parent.

    Several nodes with an empty parent get a common root. A parent without a row is refused, and so is a row
    that looks like a total or a note.
    """
    rows = read_table(text, path, _is_header, "parent,child")
    nodes, lines = _read_nodes(rows, path)
    parents = {node.parent for node in nodes.values()}
    odd_ids = [key for key in nodes if not key.isdigit()]
    for key, line in lines.items():
        parent, name, _ = nodes[key]
        if parent and parent not in nodes:
            guess = did_you_mean(parent, islice(nodes, 5000))
            raise InputError(
                f"{path} line {line}: the parent {parent!r} has no row of its own; "
                + (guess or "give it one, and leave a root's parent empty.")
            )
        is_total = _TOTAL.fullmatch(key) and parent.isdigit()  # Its parent is a sum.
        is_note = not parent and (odd_ids == [key] or _TOTAL.fullmatch(key) or _TOTAL.fullmatch(name))
        if key not in parents and (is_total or is_note):
            raise InputError(f"{path} line {line} looks like a total or a note, not a node; delete it.")
    with errors_at(path):
        paths = [path_of(key, nodes) for key in nodes]
        if sum(not node.parent for node in nodes.values()) > 1:
            paths = [(ROOT, *names) for names in ((), *paths)]
        return tree_of_paths(paths)


def _is_header(titles: list[str]) -> bool:
    """Say whether a row names a column of parents, and some other column."""
    is_parent = [_PARENT.fullmatch(title) for title in titles if title]
    return any(is_parent) and not all(is_parent)


def _columns(rows: list[TableRow]) -> tuple[str, str, str]:
    """Return the titles of the columns with each node's parent, its key and its name.

    The key column holds the most of the parents' values. Between equals, the titles decide, and then
    which has more different values. Names are words, or stand under a title that says so.
    """
    titles = list(filter(None, rows[0].cells))
    parent = max(filter(_PARENT.fullmatch, titles), key=lambda title: title.endswith("id"))
    values = {title: {row.cells[title] for row in rows} for title in titles if not _PARENT.fullmatch(title)}
    parents = {row.cells[parent] for row in rows} - {"", *_NOTHING}
    parents |= {text.removesuffix(".0") for text in parents}
    key = _best(
        values,
        lambda title: (
            len(parents & values[title]),
            parent == f"parent{title}",
            title.endswith(("id", "code", "key", *_EDGE_ENDS)),
            title == "name",
            len(values[title]),
        ),
        "holds the parents' ids",
        "delete the others",
    )
    worded = [title for title in values if re.search(r"[^\W\d]", "".join(values[title]))]
    name = _best(
        [key, *worded, *values.keys() & {"name", "title"}],
        lambda title: (
            title == "name",
            title in _EDGE_ENDS and title in worded,
            bool(re.search("name|title|label", title)),
        ),
        "names the nodes",
        'call that one "name"',
    )
    return parent, key, name


def _best(titles: Collection[str], rank: Callable[[str], tuple[int, ...]], role: str, advice: str) -> str:
    """Return the column of the highest rank, and refuse a tie. `role` and `advice` word the refusal."""
    highest = max(map(rank, titles))
    best = [title for title in dict.fromkeys(titles) if rank(title) == highest]
    if len(best) > 1:
        raise InputError(f"it is unclear which of the columns {', '.join(best)} {role}; {advice}.")
    return best[0]


def _read_nodes(rows: list[TableRow], path: Path) -> tuple[dict[str, NodeRow], dict[str, int]]:
    """Return a table's nodes by their keys, and the line of each. A list of edges gets its unlisted root.

    A row without a key is refused, and so is a key with two parents or two names.
    """
    with errors_at(path):
        parent_column, key_column, name_column = _columns(rows)
    keys = {row.cells[key_column] for row in rows}
    nodes: dict[str, NodeRow] = {}
    lines: dict[str, int] = {}
    for line, cells in rows:
        key, parent = cells[key_column], cells[parent_column]
        if parent not in keys:  # pandas writes 1.0 for 1 in a column with a gap.
            parent = parent.removesuffix(".0")
        with errors_at(f"{path} line {line}"):
            if not key:
                raise InputError(f"the row names no {key_column}.")
            node = NodeRow(parent, checked_name(cells[name_column] or key, "a node's name"))
            earlier = nodes.setdefault(key, node)
            lines.setdefault(key, line)
            if earlier.parent != parent:
                raise InputError(
                    f"{key!r} has a second parent: {earlier.parent!r} and {parent!r}. If these are two "
                    "nodes, give each an id, in the columns id, parent and name."
                )
            if earlier != node:
                raise InputError(f"the id {key!r} is also that of line {lines[key]}; give each node its own.")
    if key_column == name_column and key_column != "id":
        _add_unlisted_root(nodes)
    return nodes, lines


def _add_unlisted_root(nodes: dict[str, NodeRow]) -> None:
    """Add to `nodes` the first parent that has no row of its own, as the root of a list of edges.

    Nothing is added if a node has an empty parent, or if that name is a placeholder such as "none" used once.
    """
    unlisted = Counter(node.parent for node in nodes.values() if node.parent not in nodes)
    root = next(iter(unlisted), "")
    is_placeholder = root.lower() in _NOTHING and unlisted[root] == 1
    if "" not in unlisted and root and not is_placeholder:
        nodes[root] = NodeRow("", root)
