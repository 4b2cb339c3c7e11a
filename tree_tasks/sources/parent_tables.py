"""One tree from a table in which each row names a node and its parent."""

import re
from collections import Counter
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tree_tasks.errors import InputError, did_you_mean, errors_at
from tree_tasks.game.tasks import MAX_DEPTH, Task
from tree_tasks.sources.records import ROOT, NodePath, checked_name, tree_of_paths
from tree_tasks.sources.text_files import TableRow, read_table

_PARENT = ("parent", "parentid")
_KEY = ("child", "childid", "id", "node", "name")
_NOTHING = ("0", "-1", "-", "na", "n/a", "nan", "none", "null")
"""What programs write for no parent. As a node's name, any of these would give another tree."""
_TOTAL = re.compile(r"(grand |sub)?(total|sum|count)s?\W*\d*", re.IGNORECASE)


class NodeRow(NamedTuple):
    """A node as a table lists it: its parent's key, which is empty at the top, and its own texts."""

    parent: str
    name: str
    description: str = ""


def path_of(key: str, nodes: Mapping[str, NodeRow]) -> NodePath:
    """Return the path of the node with this key."""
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
    """Return the tree of a table's text. If several nodes have an empty parent, they get a common root."""
    rows = read_table(
        text, path, lambda titles: bool({*titles} & {*_PARENT} and {*titles} & {*_KEY}), "parent,child"
    )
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


def _read_nodes(rows: list[TableRow], path: Path) -> tuple[dict[str, NodeRow], dict[str, int]]:
    """Guess the columns, and return the nodes and their lines by their keys."""
    titles = list(rows[0].cells)
    parent_column = next(title for title in _PARENT if title in titles)
    key_column = next(title for title in _KEY if title in titles)
    other_ids = [title for title in titles if title.endswith("id") and title not in _PARENT]
    if key_column == "name" and parent_column == "parentid" and len(other_ids) == 1:
        key_column = other_ids[0]
    keys = {row.cells[key_column] for row in rows}
    nodes: dict[str, NodeRow] = {}
    lines: dict[str, int] = {}
    for line, cells in rows:
        key, parent = cells[key_column], cells[parent_column]
        if parent not in keys:  # pandas writes 1.0 for 1 in a column with a gap.
            parent = re.sub(r"^(-?\d+)\.0+$", r"\1", parent)
        with errors_at(f"{path} line {line}"):
            if not key:
                raise InputError(f"the row names no {key_column}.")
            node = NodeRow(parent, checked_name(cells.get("name") or key, "a node's name"))
            earlier = nodes.setdefault(key, node)
            lines.setdefault(key, line)
            if earlier.parent != parent:
                raise InputError(
                    f"{key!r} has a second parent: {earlier.parent!r} and {parent!r}. If these are two "
                    "nodes, give each an id, in the columns id, parent and name."
                )
            if earlier != node:
                raise InputError(f"the id {key!r} is also that of line {lines[key]}; give each node its own.")
    if key_column != "id" and (key_column == "name" or "name" not in titles):
        _add_unlisted_root(nodes)
    return nodes, lines


def _add_unlisted_root(nodes: dict[str, NodeRow]) -> None:
    """Add the root of a list of edges, which is nobody's child. A second such name could be a typo."""
    unlisted = Counter(node.parent for node in nodes.values() if node.parent not in nodes)
    root = next(iter(unlisted), "")
    is_placeholder = root.lower() in _NOTHING and unlisted[root] == 1
    if "" not in unlisted and root and not is_placeholder:
        nodes[root] = NodeRow("", root)
