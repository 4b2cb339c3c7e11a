"""One tree from a table in which each row names a node and its parent."""

import graphlib
import re
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from tree_tasks.errors import InputError, did_you_mean, errors_at
from tree_tasks.sources.records import ROOT, Node, checked_name, new_node
from tree_tasks.sources.text_files import TableRow, read_table

_PARENT = ("parent", "parentid")
_KEY = ("child", "childid", "id", "node", "name")
_NOTHING = ("0", "-1", "-", "na", "n/a", "nan", "none", "null")
"""What programs write for no parent. As a node's name, any of these would give another tree."""


class _Entry(NamedTuple):
    """One node of the table: its line, its parent's key and its name."""

    line: int
    parent: str
    name: str


def tree_of_table(text: str, path: Path) -> Node:
    """Return the tree of a table's text.

    Nodes with an empty parent get a common root, if there are several.
    """
    rows = read_table(
        text, path, lambda titles: bool({*titles} & {*_PARENT} and {*titles} & {*_KEY}), "parent,child"
    )
    if not rows:
        raise InputError(f"{path} holds no tasks.")
    entries, has_ids = _entries(rows, path)
    if not has_ids:
        _add_unlisted_root(entries)
    for entry in entries.values():
        if entry.parent and entry.parent not in entries:
            guess = did_you_mean(entry.parent, islice(entries, 5000))
            raise InputError(
                f"{path} line {entry.line}: the parent {entry.parent!r} has no row of its own; "
                + (guess or "give it one, and leave a root's parent empty.")
            )
    try:
        graphlib.TopologicalSorter({key: [entry.parent] for key, entry in entries.items()}).prepare()
    except graphlib.CycleError as error:
        raise InputError(
            f"{path}: {error.args[1][0]!r} is its own ancestor; a hierarchy can have no cycle."
        ) from None

    nodes = {key: new_node(entry.name) for key, entry in entries.items()}
    nodes[""] = new_node(ROOT)
    for key, entry in sorted(entries.items(), key=lambda item: item[1].name):
        nodes[entry.parent]["children"].append(nodes[key])
    for key, entry in entries.items():
        is_total = key.casefold() == "total" and entry.parent.isdigit()  # Its parent is a sum.
        if not nodes[key]["children"] and (
            is_total or (not entry.parent and _is_footer(key, entry, entries))
        ):
            raise InputError(f"{path} line {entry.line} looks like a total or a note, not a node; delete it.")
    roots = nodes[""]["children"]
    return roots[0] if len(roots) == 1 else nodes[""]


def _entries(rows: list[TableRow], path: Path) -> tuple[dict[str, _Entry], bool]:
    """Guess the columns, and return the nodes by their keys, and whether those keys are ids."""
    titles = list(rows[0].cells)
    parent_column = next(title for title in _PARENT if title in titles)
    key_column = next(title for title in _KEY if title in titles)
    other_ids = [title for title in titles if title.endswith("id") and title not in _PARENT]
    if key_column == "name" and parent_column == "parentid" and len(other_ids) == 1:
        key_column = other_ids[0]
    keys = {row.cells[key_column] for row in rows}
    entries: dict[str, _Entry] = {}
    for line, cells in rows:
        key, parent = cells[key_column], cells[parent_column]
        if parent not in keys and re.fullmatch(r"-?\d+\.0+", parent):  # So pandas writes a column with a gap.
            parent = parent.partition(".")[0] if parent.partition(".")[0] in keys else parent
        with errors_at(f"{path} line {line}"):
            if not key:
                raise InputError(f"the row names no {key_column}.")
            entry = _Entry(line, parent, checked_name(cells.get("name") or key, "a node's name"))
            earlier = entries.setdefault(key, entry)
            if earlier.parent != parent:
                raise InputError(
                    f"{key!r} has a second parent: {earlier.parent!r} and {parent!r}. If these are two "
                    "nodes, give each an id, in the columns id, parent and name."
                )
            if earlier.name != entry.name:
                raise InputError(
                    f"the id {key!r} is also that of line {earlier.line}; give each node its own."
                )
    return entries, key_column == "id" or (key_column != "name" and "name" in titles)


def _add_unlisted_root(entries: dict[str, _Entry]) -> None:
    """Add the root of a list of edges, which is nobody's child. A second such name could be a typo."""
    unlisted = Counter(entry.parent for entry in entries.values() if entry.parent not in entries)
    root = next(iter(unlisted), "")
    is_placeholder = root.lower() in _NOTHING and unlisted[root] == 1
    if "" not in unlisted and root and not is_placeholder:
        entries[root] = _Entry(0, "", checked_name(root, "a parent"))


def _is_footer(key: str, entry: _Entry, entries: dict[str, _Entry]) -> bool:
    """Say whether a row without parent or children looks like a total or a note below the table."""
    is_odd_id = (
        not key.isdigit() and len(entries) > 1 and all(other.isdigit() for other in entries if other != key)
    )
    return is_odd_id or any(
        re.fullmatch(r"(grand |sub)?(total|sum|count)s?\W*\d*", text, re.I) for text in (key, entry.name)
    )
