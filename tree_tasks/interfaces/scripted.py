"""An interface that is all data: its words, and the forms in which it lists and names children."""

import json
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from string import Template
from typing import Literal, NamedTuple, Self

from tree_tasks.game.moves import DEAD_END, GOAL, UP
from tree_tasks.game.tasks import Task
from tree_tasks.interfaces.base import Call, Interface, Schema, Tool, View


class ToolWords(NamedTuple):
    name: str
    description: str
    parameter: str = ""
    about_parameter: str = ""


@dataclass(frozen=True, eq=False)
class Scripted(Interface):
    """The texts are templates, in which a `$` marks what is filled in."""

    title: str
    rules_text: str
    """With `$k` and `$penalty`."""
    enter: ToolWords
    leave: ToolWords | str | int
    """A tool of its own, or the value that makes `enter` go up."""
    child_by: Literal["name", "number", "path"]
    inner: str
    dead_end: str
    goal: str
    """These three show a node, with `$here`, `$path`, `$count` and `$entries`."""
    entry: str = "$name"
    """With `$name`, `$json` (the name in quotes), `$number` and `$size`, which means nothing."""
    separator: str = ", "
    step: str = "/"
    """What parts the names of a path."""
    request: str = "Find: $json."
    """What is sought, with `$name` or `$json`."""
    numbers_are_text: bool = False
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Names that are shown in place of the task's own."""

    query_rules = ""

    @property
    def name(self) -> str:
        return self.title

    def for_task(self, task: Task) -> Self:
        """Where an entry would be taken for the word that goes up, it gets another name."""
        if self.child_by == "name" and self.leave in task.name_set and self.leave not in self.aliases:
            return replace(self, aliases={**self.aliases, str(self.leave): f"{self.leave} (entry)"})
        return self

    def rules(self, k: int, lenient: bool, ragged: bool) -> str:
        return Template(self.rules_text).substitute(
            k=k, penalty="wastes a turn" if lenient else "ends the game"
        )

    def tools(self, k: int) -> list[Tool]:
        is_integer = self.child_by == "number" and not self.numbers_are_text
        schema: Schema = {"type": "integer" if is_integer else "string"}
        if self.enter.about_parameter:
            schema["description"] = self.enter.about_parameter
        tools = [self.tool(self.enter.name, self.enter.description, **{self.enter.parameter: schema})]
        if isinstance(self.leave, ToolWords):
            tools.append(self.tool(self.leave.name, self.leave.description))
        return sorted(tools, key=lambda tool: tool["function"]["name"])

    def ask(self, query: str) -> str:
        return Template(self.request).substitute(name=query, json=_quoted(query))

    def show(self, view: View) -> str:
        names = [self.aliases.get(name, name) for name in view.children]
        entries = [
            Template(self.entry).substitute(
                name=self._listed(name),
                json=_quoted(name),
                number=number,
                size=zlib.crc32(repr((view.ancestors, number)).encode()) % 97 + 1,
            )
            for number, name in enumerate(names, 1)
        ]
        text = {DEAD_END: self.dead_end, GOAL: self.goal}.get(view.status, self.inner)
        return Template(text).substitute(
            here=self.aliases.get(view.name, view.name),
            path=self._path(*view.ancestors, view.name),
            count=len(entries),
            entries=self.separator.join(entries),
        )

    def call(self, action: int, view: View) -> Call:
        value: str | int
        if action == UP and isinstance(self.leave, ToolWords):
            return Call(self.leave.name, {})
        if action == UP and not isinstance(self.leave, ToolWords):
            value = self.leave
        elif self.child_by == "number" or action < 0:
            value = action if self.child_by == "number" and not self.numbers_are_text else str(action)
        elif self.child_by == "path":
            value = self._path(*view.ancestors, view.name, view.children[action - 1])
        else:
            value = self.aliases.get(view.children[action - 1], view.children[action - 1])
        return Call(self.enter.name, {self.enter.parameter: value})

    def _path(self, *names: str) -> str:
        return self.step.join(self.aliases.get(name, name) for name in names)

    def _listed(self, name: str) -> str:
        """In quotes, if it holds a mark that parts the entries."""
        marks = set(re.sub(r"[\w\s]", "", self.separator))
        is_unclear = not marks.isdisjoint(name) or (not marks and self.separator in name)
        return _quoted(name) if is_unclear else name


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
