"""`Interface`, which puts a game into words and tool calls, and its subclasses `updown` and `files`."""

import json
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, TypedDict, cast

from tree_tasks.errors import InputError
from tree_tasks.game.moves import FORGET, OPEN, UP, Observation, Outcome
from tree_tasks.game.tasks import RAGGED, Task

Schema = dict[str, Any]
"""A JSON schema."""


class FunctionSchema(TypedDict):
    """A tool's name, description and parameters."""

    name: str
    description: str
    parameters: Schema


class Tool(TypedDict):
    """A tool as chat templates and endpoints take it."""

    type: str
    function: FunctionSchema


def quoted(value: object) -> str:
    """Write a value as JSON, so text in double quotes, with its letters unescaped."""
    return json.dumps(value, ensure_ascii=False)


class Call(NamedTuple):
    """A tool's name and arguments."""

    name: str
    arguments: Mapping[str, Any]
    """JSON values, by the names of the tool's parameters."""

    def __str__(self) -> str:
        """Write the call as plain text, such as `down(2)`."""
        return f"{self.name}({', '.join(map(quoted, self.arguments.values()))})"


class View(NamedTuple):
    """The node that an agent stands on, and the names around it. It does not say where the goal is."""

    k: int
    status: str = OPEN
    name: str = ""
    ancestors: tuple[str, ...] = ()
    """From the root down to the parent."""
    children: tuple[str, ...] = ()
    siblings: tuple[str, ...] = ()
    """All the children of the parent, this node among them."""
    ragged: bool = False
    """Whether nodes differ in their number of children. An observation must then show that number."""
    path: str = ""
    """From the root, if another node has the same name."""
    query: str = ""
    """What is sought. Only the first view of an episode has it."""
    lenient: bool = False
    """Whether a reply may hold several moves."""

    @property
    def label(self) -> str:
        """What tells this node from all others."""
        return self.path or self.name

    @property
    def entries(self) -> tuple[str, ...]:
        """The names of the node's children or, at a leaf, of its parent's children."""
        return self.children or self.siblings

    def with_room_for(self, action: int) -> "View":
        """Return this view, with made-up names for the parent or child that `action` needs but lacks."""
        if action == UP:
            return self if self.ancestors else self._replace(ancestors=("..",))
        if 0 < action <= len(self.children):
            return self
        missing = map(str, range(len(self.entries) + 1, action + 1))
        return self._replace(children=self.entries + tuple(missing))

    @classmethod
    def at(cls, task: Task, node: int, seen: Observation, is_first: bool = False) -> "View":
        """Return the view of a node whose observation is `seen`. It has the query only if `is_first`.

        The goal is shown without children, even if it has some.
        """
        shows_path = seen.name == task.labels[node] and seen.name != task.names[node]
        return cls(
            task.k,
            seen.status,
            name=task.names[node] if shows_path else seen.name,
            ancestors=tuple(task.names[above] for above in task.path_to(node)[:-1]),
            children=() if node == task.goal else task.child_names(node),
            siblings=task.child_names(task.parents[node]) if node else (),
            ragged=task.shape == RAGGED,
            path=seen.name if shows_path else "",
            query=task.query if is_first and task.query else "",
        )

    @classmethod
    def sample(cls, k: int) -> "View":
        """Return an inner node with made-up names, for examples and checks."""
        children = tuple(f"name{child}" for child in range(1, k + 1))
        return cls(k, OPEN, "here", ("root",), children, ("here", *children[1:]))


class Interface(ABC):
    """All that a model reads and writes in a game. The rules themselves stay in `Episode`.

    Actions are integers: 0 goes up, and i from 1 to k goes to the i-th child.
    examples/move_interface.py is a complete subclass.
    """

    refusals: ClassVar[Mapping[Outcome, str]] = {
        Outcome.REPEATED_MOVE: "you already made that move at this node",
        Outcome.DOWN_AT_LEAF: "a dead end has no children",
        Outcome.UP_AT_ROOT: "the root has no parent",
        Outcome.NO_SUCH_ACTION: "there is no such tool or child",
        Outcome.UNREADABLE_REPLY: "the reply held no tool call",
        Outcome.REPLY_CUT_OFF: "the reply was too long",
    }
    """What a model is told about a move that was refused."""
    query_rules = (
        "In this game you are told what is sought. The goal is the node that fits it, and may have "
        "children. Try the likeliest child first."
    )
    """What the rules gain where a task has a query."""

    @property
    def name(self) -> str:
        """What saved agents and results call it."""
        return type(self).__name__

    def for_task(self, task: Task) -> "Interface":
        """Return the interface that this task is played in: this one, unless a family draws a member."""
        return self

    @abstractmethod
    def rules(self, k: int, lenient: bool, ragged: bool) -> str:
        """Return the rules in words. They should name the tools, since some servers drop schemas.

        In a `ragged` tree, k is the most children that a node has.
        """

    @abstractmethod
    def tools(self, k: int) -> list[Tool]:
        """Return the tools' schemas. `tool` makes one."""

    def show(self, view: View) -> str:
        """Return a node's observation, with no blank line. By default, it is the node's status and label.

        In a ragged tree, the number of children follows.
        """
        text, count = f"{view.status} {view.label}", len(view.children)
        if view.ragged and count:
            text += " (1 child)" if count == 1 else f" ({count} children)"
        return text

    def ask(self, query: str) -> str:
        """Word a query, which stands before the first observation."""
        return f"Find: {quoted(query)}."

    def observation(self, view: View) -> str:
        """Return what `show` writes, after the query if the view has one."""
        return f"{self.ask(view.query)} {self.show(view)}" if view.query else self.show(view)

    @abstractmethod
    def call(self, action: int, view: View) -> Call:
        """Return the call that takes this action. The view always has a parent, and such a child."""

    def action(self, call: Call, view: View) -> int | None:
        """Return the action of a call that is spelled otherwise than `call` writes it, or None.

        It is always None unless a subclass overrides it. The call already fits the schema of one of the
        tools.
        """
        return None

    def split(self, call: Call, view: View) -> list[Call]:
        """Return the single moves of a call that goes several levels at once. By default, the list is empty.

        Subclasses override it. It is asked only under lenient rules, about a call that is no action.
        """
        return []

    @staticmethod
    def tool(name: str, description: str, /, **parameters: Schema) -> Tool:
        """Return the schema of a tool whose parameters are all required."""
        schema = {"type": "object", "properties": parameters, "required": list(parameters)}
        return {
            "type": "function",
            "function": {"name": name, "description": description, "parameters": schema},
        }

    def write(self, action: int, view: View) -> Call:
        """Return the call for any action, legal or not."""
        return self.call(action, view.with_room_for(action))

    def calls(self, view: View) -> list[Call]:
        """Return the call for going up, and for each child. At a leaf, its parent's children stand in."""
        return [self.write(action, view) for action in range((len(view.entries) or view.k) + 1)]


class UpDown(Interface):
    """The default interface: `open n17`, and the tools `down(child)` and `up()`."""

    name = "updown"

    def rules(self, k: int, lenient: bool, ragged: bool) -> str:
        """Return the rules in words, as those of a hidden tree."""
        penalty = "wastes a step" if lenient else "loses the game"
        children = f"up to {k} children" if ragged else f"{k} children or none"
        inner = "its number of children follows" if ragged else "it has children"
        return (
            f"Find the goal in a hidden tree. You start at the root. Every node has {children}, "
            "and one leaf is the goal. You see only the status and name of your current node: "
            f"open ({inner}), dead_end (a leaf) or goal.\n"
            f"Each turn, call exactly one tool: down(child) moves to that child, from down(1) to "
            f"down({k}), and up() moves to the parent.\n"
            f"An illegal move {penalty}: up at the root, down at a dead end, or a move you already "
            "made at the same node. So go up only when no child is left to try."
        )

    def tools(self, k: int) -> list[Tool]:
        """Return the schemas of `down` and `up`."""
        child = {"type": "integer", "description": f"Which child, from 1 to {k}."}
        return [
            self.tool("down", "Move to a child of the current node.", child=child),
            self.tool("up", "Move to the parent of the current node."),
        ]

    def action(self, call: Call, view: View) -> int | None:
        """Return the child that a call asks for, even if this node lacks it. `up()` and child 0 give None."""
        return call.arguments.get("child") or None

    def call(self, action: int, view: View) -> Call:
        """Return `up()` for action 0, and otherwise `down(action)`."""
        return Call("up", {}) if action == UP else Call("down", {"child": action})


UPDOWN = UpDown()


def require_updown(interface: Interface) -> None:
    """Refuse any interface but `updown`, for an agent with one token a word."""
    if interface.name != UPDOWN.name:
        raise InputError(
            f"an agent with one token a word reads only the interface {UPDOWN.name}, not {interface.name}; "
            "use a model that reads text."
        )


PARENT = ".."
_PATH_PART = re.compile(r'"(?:\\.|[^"\\])*"|[^/]+')


class FileSystem(Interface):
    """The tree as a file system: `open n17/n4: n42, n7, n903`, and the one tool `cd(path)`.

    A listing shows names alone. Which entries are leaves stays hidden, as it does in `updown`.
    """

    name = "files"

    def rules(self, k: int, lenient: bool, ragged: bool) -> str:
        """Return the rules in words, as those of a hidden file system."""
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
        """Return the schema of `cd`."""
        path = {"type": "string", "description": "An entry of the current folder, or .. for its parent."}
        return [self.tool("cd", "Move to another folder.", path=path)]

    def show(self, view: View) -> str:
        """Write the status, the path and the entries of a folder."""
        place = f"{view.status} {'/'.join(map(_listed, (*view.ancestors, view.name)))}"
        return f"{place}: {', '.join(map(_listed, view.children))}" if view.children else place

    def call(self, action: int, view: View) -> Call:
        """Return the call of `cd` that goes to the parent, or to that child by its name."""
        if action == UP:
            return Call("cd", {"path": PARENT})
        return Call("cd", {"path": _entry_name(view.children[action - 1]) if action > 0 else str(action)})

    def action(self, call: Call, view: View) -> int | None:
        """Return the action of a path to the parent or an entry, such as `./NAME`, `NAME/` or a whole path.

        Any other path gives None.
        """
        paths = [PARENT, *map(_entry_name, view.entries)]
        typed = call.arguments["path"]
        shown = "/".join((*view.ancestors, view.name))
        here, above, tidied = (
            posixpath.normpath(path).lstrip("/") for path in (shown, "/".join(view.ancestors), typed.strip())
        )
        for path in (typed, typed.removeprefix(f"{shown}/"), tidied, tidied.removeprefix(f"{here}/")):
            if path in paths:
                return paths.index(path)
        return UP if view.ancestors and tidied == above and above != "." else None

    def split(self, call: Call, view: View) -> list[Call]:
        """Return a `cd` for each level of a path, which may start here or at the root, or [] for one move.

        A list of paths may have `.` for its root, so `./NAME` starts here only if that is an entry.
        """
        here = [*view.ancestors, view.name]
        names = {_listed(name): name for name in here}
        parts = [names.get(part, part) for part in _PATH_PART.findall(call.arguments["path"].strip())]
        starts_here = here[0] == "." and not {PARENT, *view.children}.isdisjoint(parts[1:2])
        if parts[:1] == [here[0]] and here[0] not in view.children and not starts_here:
            shared = len(posixpath.commonprefix([here, parts]))
            parts = [PARENT] * (len(here) - shared) + parts[shared:]
        parts = [part for part in parts if part != "."]
        return [Call("cd", {"path": part}) for part in parts] if len(parts) > 1 else []


def _entry_name(name: str) -> str:
    """Return the name to enter a node by: its own, but with a space added if that is `..`."""
    return f"{name} " if name == PARENT else name


def _listed(name: str) -> str:
    """Return a name as a listing shows it: in quotes, if it could be taken for part of the listing."""
    return quoted(_entry_name(name)) if re.search(r'[,/:"]|^\.\.$', name) else name


FILES = FileSystem()
FORGET_CALL = Call("forget", {})


class _WithForget:
    """Another interface, with the tool `forget()` added as the last of its calls. All else is that one's."""

    def __init__(self, inner: Interface) -> None:
        """Wrap an interface, and refuse one that already has a tool called `forget`."""
        if any(tool["function"]["name"].lower() == FORGET_CALL.name for tool in inner.tools(3)):
            raise InputError(f"the memory own:N adds the tool forget, but {inner.name} has one; rename that.")
        self._inner = inner

    def __getattr__(self, name: str) -> object:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def tools(self, k: int) -> list[Tool]:
        """Return the schemas of the other interface's tools, and then that of `forget`."""
        return [*self._inner.tools(k), Interface.tool("forget", "Erase the latest turn that you remember.")]

    def write(self, action: int, view: View) -> Call:
        """Return `forget()` for the action `FORGET`, and otherwise the other interface's call."""
        return FORGET_CALL if action == FORGET else self._inner.write(action, view)

    def calls(self, view: View) -> list[Call]:
        """Return the other interface's calls for this view, and then `forget()`."""
        return [*self._inner.calls(view), FORGET_CALL]


@lru_cache(maxsize=1024)
def with_forget(interface: Interface) -> Interface:
    """Return the interface with the tool `forget()` added, and refuse one that already has such a tool."""
    return cast(Interface, _WithForget(interface))
