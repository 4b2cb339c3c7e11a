"""One tree from a list of paths, or from a table of parents and children.

Children are sorted by name, so the order of the lines does not change the task.
"""

import re
from pathlib import Path

from tree_tasks.errors import InputError
from tree_tasks.game.tasks import MAX_OWN_NODES
from tree_tasks.sources.parent_tables import tree_of_table
from tree_tasks.sources.path_lists import tree_of_paths
from tree_tasks.sources.records import Node
from tree_tasks.storage.files import read_text

MAX_BYTES = 64_000_000
TABLES = (".csv", ".tsv")
LISTS = ("", ".txt", ".lst", ".list")


def is_hierarchy(path: Path) -> bool:
    """By its suffix. A text file may hold JSON all the same."""
    with path.open("rb") as file:
        start = file.read(4096).decode("ascii", errors="ignore").replace("\0", "")
    return path.suffix.lower() in (*TABLES, *LISTS) and not re.match(r'\s*(\{\s*["}]|\[\s*[{\]])', start)


def read_hierarchy(path: Path) -> Node:
    text = read_text(path, MAX_BYTES)
    if text.count("\n") > 2 * MAX_OWN_NODES:
        raise InputError(f"{path} passes the limit of {MAX_OWN_NODES:,} nodes.")
    if not text.strip():
        raise InputError(f"{path} holds no tasks.")
    return tree_of_table(text, path) if path.suffix.lower() in TABLES else tree_of_paths(text, path)
