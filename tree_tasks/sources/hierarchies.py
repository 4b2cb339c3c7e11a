"""One tree from a list of paths, or from a table of parents and children.

Children are sorted by name, so the order of the lines does not change the task.
"""

import codecs
import csv
import io
import json
import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypedDict

from tree_tasks.errors import InputError
from tree_tasks.game.tasks import MAX_DEPTH, MAX_OWN_NODES
from tree_tasks.sources.records import checked_name

MAX_BYTES = 64_000_000
TABLES, LISTS = (".csv", ".tsv"), ("", ".txt", ".lst", ".list")
ROOT = "."
_PARENT = ("parent", "parentid")
_CHILD = ("child", "childid", "id", "node", "name")

Folder = dict[str, "Folder"]


class Node(TypedDict):
    name: str
    children: list["Node"]


def is_hierarchy(path: Path) -> bool:
    """By its suffix. A text file may hold JSON all the same."""
    with path.open("rb") as file:
        start = file.read(4096).decode("ascii", errors="ignore").replace("\0", "")
    return path.suffix.lower() in (*TABLES, *LISTS) and not re.match(r'\s*(\{\s*["}]|\[\s*[{\]])', start)


def read_hierarchy(path: Path) -> Node:
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES or data.count(b"\n") > 2 * MAX_OWN_NODES:
        raise InputError(f"{path} passes the limit of {MAX_OWN_NODES:,} nodes or {MAX_BYTES:,} bytes.")
    try:
        text = unicodedata.normalize("NFC", data.decode(json.detect_encoding(data))).replace("\xa0", " ")
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 or UTF-16 text; save it as UTF-8.") from None
    if not text.strip():
        raise InputError(f"{path} holds no tasks.")
    return _from_table(text, path) if path.suffix.lower() in TABLES else _from_paths(text, path)


@contextmanager
def _at(path: Path, line: int) -> Iterator[None]:
    try:
        yield
    except (InputError, UnicodeError) as error:
        raise InputError(f"{path} line {line}: {error}") from None


def _from_paths(text: str, path: Path) -> Node:
    """The root is the deepest folder that holds everything."""
    top: Folder = {}
    size = 0
    for number, line in enumerate(re.split(r"\r\n|[\r\n\0]", text), 1):
        with _at(path, number):
            folder = top
            for part in _parts(line.strip()):
                if part not in folder:
                    folder[checked_name(part, "a name")], size = {}, size + 1
                folder = folder[part]
            if size > MAX_OWN_NODES:
                raise InputError(f"the tree passes the limit of {MAX_OWN_NODES:,} nodes.")
    name = ROOT
    while len(top) == 1 and any(top.values()):
        ((name, top),) = top.items()
    return _as_node(name, top)


def _parts(line: str) -> list[str]:
    if re.match(r"[│├└]|[|`+\\]--|\.:$|total \d+$|Directory of |Directory: ", line):
        raise InputError("this is no path; give one whole path a line, as `find` or `dir /s /b` prints them.")
    if len(line) > 1 and line[0] == line[-1] == '"':  # git quotes an unusual name, and escapes its bytes.
        line = line[1:-1]
        if re.fullmatch(r'([^\\]|\\["\\]|\\[0-3][0-7]{2})*', line):
            line = unicodedata.normalize("NFC", codecs.escape_decode(line.encode())[0].decode())
    parts = [part for part in map(str.strip, re.split(r"[/\\]", line)) if part not in ("", ".")]
    if len(parts) > MAX_DEPTH:
        raise InputError(f"the path passes the limit of depth {MAX_DEPTH}.")
    return parts


def _as_node(name: str, folder: Folder) -> Node:
    return {"name": name, "children": [_as_node(*entry) for entry in sorted(folder.items())]}


def _from_table(text: str, path: Path) -> Node:
    """Nodes without a parent get a common root, if there are several."""
    parents: dict[str, str] = {}
    names: dict[str, str] = {}
    for line, child, parent, name in _rows(text, path):
        with _at(path, line):
            names[child] = checked_name(name, "a node's name")
            if parent and parents.setdefault(child, checked_name(parent, "a parent")) != parent:
                raise InputError(
                    f"{child!r} has a second parent: {parents[child]!r} and {parent!r}. If these are two "
                    "nodes, give each an id, in the columns id, parent and name."
                )
    nodes = {key: Node(name=names.get(key, key), children=[]) for key in (*names, *parents.values())}
    for child in sorted(parents, key=names.__getitem__):
        nodes[parents[child]]["children"].append(nodes[child])
    rooted = nodes.keys() - parents.keys()
    roots = sorted((nodes[key] for key in rooted), key=lambda node: node["name"])
    spellings = {_loosely(key): key for key in (*sorted(rooted), *parents)}
    for key in sorted(rooted):
        if (other := spellings[_loosely(key)]) != key:
            raise InputError(
                f"{path}: {key!r} has no parent, and is spelled almost like {other!r}; spell them alike, or "
                "give it a parent."
            )
    for key in parents:
        above: set[str] = set()
        while key not in rooted:
            if key in above:
                raise InputError(f"{path}: {key!r} is its own ancestor; a hierarchy can have no cycle.")
            above.add(key)
            key = parents[key]
        rooted |= above
    return roots[0] if len(roots) == 1 else Node(name=ROOT, children=roots)


def _loosely(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold().rstrip(".,;:")


def _rows(text: str, path: Path) -> Iterator[tuple[int, str, str, str]]:
    """Each row's line, child, parent and name."""
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
        try:
            filled = [(reader.line_num, [*map(str.strip, row)]) for row in reader if "".join(row).strip()]
        except csv.Error as error:
            raise InputError(f"{path} line {reader.line_num}: {error}.") from None
        (_, titles), *rows = [each for each in filled if not each[1][0].startswith("sep=")] or [(0, [])]
        header = [re.sub(r"[\s_-]", "", title.lower()) for title in titles]
        parent, child = (
            [header.index(each) for each in known if each in header] for known in (_PARENT, _CHILD)
        )
        if parent and child:
            break
    else:
        raise InputError(f"{path} must begin with a row that names its columns, such as parent,child.")
    if doubled := [title for title in (*_PARENT, *_CHILD) if header.count(title) > 1]:
        raise InputError(f"{path} has two columns called {doubled[0]}; keep one.")
    columns = (child[0], parent[0], header.index("name") if "name" in header else child[0])
    for line, row in rows:
        if any(row[len(header) :]) or len(row) <= child[0]:
            raise InputError(f"{path} line {line} has {len(row)} cells for {len(header)} columns.")
        key, above, name = ([*row, *[""] * len(header)][column] for column in columns)
        if not key:
            raise InputError(f"{path} line {line} names no {header[child[0]]}.")
        yield line, key, above, name or key
