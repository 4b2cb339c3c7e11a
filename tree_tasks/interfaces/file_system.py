"""The tree as a file system: `open n17/n4: n42, n7, n903`, and the one tool `cd(path)`."""

import json
import posixpath
import re

from tree_tasks.game.moves import UP
from tree_tasks.interfaces.base import Call, Interface, Tool, View

PARENT = ".."


class FileSystem(Interface):
    """A listing shows names alone. Which entries are leaves stays hidden, as it does in `updown`."""

    name = "files"

    def rules(self, k: int, lenient: bool, ragged: bool) -> str:
        penalty = "wastes a step" if lenient else "loses the game"
        entries = f"up to {k} entries" if ragged else f"{k} entries or none"
        return (
            f"Find the goal in a hidden file system. You start at the root. Every folder has {entries}, "
            "and one empty folder is the goal. You see only the status and path of your current "
            "folder: open (its entries follow), dead_end (it is empty) or goal.\n"
            'Each turn, call the tool cd(path) exactly once, and move one level: cd("NAME") enters the entry '
            'of that name, and cd("..") goes to the parent.\n'
            f'An illegal move {penalty}: cd("..") at the root, entering anything at a dead end, or entering '
            "a folder for the second time. So go to the parent only when no entry is left to try."
        )

    def tools(self, k: int) -> list[Tool]:
        path = {"type": "string", "description": "An entry of the current folder, or .. for its parent."}
        return [self.tool("cd", "Move to another folder.", path=path)]

    def show(self, view: View) -> str:
        place = f"{view.status} {'/'.join(map(_listed, (*view.ancestors, view.name)))}"
        return f"{place}: {', '.join(map(_listed, view.children))}" if view.children else place

    def call(self, action: int, view: View) -> Call:
        if action == UP:
            return Call("cd", {"path": PARENT})
        return Call("cd", {"path": _entry(view.children[action - 1]) if action > 0 else str(action)})

    def action(self, call: Call, view: View) -> int | None:
        """It also takes `./NAME`, `NAME/` and the whole path, as people type them."""
        paths = [PARENT, *map(_entry, view.entries)]
        typed = call.arguments["path"]
        here, above, tidied = (
            posixpath.normpath(path).lstrip("/")
            for path in ("/".join((*view.ancestors, view.name)), "/".join(view.ancestors), typed.strip())
        )
        for path in (typed, tidied, tidied.removeprefix(f"{here}/")):
            if path in paths:
                return paths.index(path)
        return UP if view.ancestors and tidied == above != "." else None


def _entry(name: str) -> str:
    """A node that is called `..` gets another name, which no node can have."""
    return f"{name} " if name == PARENT else name


def _listed(name: str) -> str:
    """In quotes, if it could be taken for part of the listing."""
    return json.dumps(_entry(name), ensure_ascii=False) if re.search(r'[,/:"]|^\.\.$', name) else name


FILES = FileSystem()
