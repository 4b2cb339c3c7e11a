"""Interfaces that are made of text templates, and six of them that read like real products."""

import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from posixpath import commonprefix
from string import Template
from typing import NamedTuple, Self

from tree_tasks.game.moves import DEAD_END, GOAL, UP
from tree_tasks.game.tasks import Task
from tree_tasks.interfaces.base import Call, Interface, Schema, Tool, View, quoted


class ToolText(NamedTuple):
    """The name and description of a tool, and of its one parameter if it has any."""

    name: str
    description: str
    parameter: str = ""
    about_parameter: str = ""


@dataclass(frozen=True, eq=False)
class TemplateInterface(Interface):
    """An interface that is all data. Its texts are templates, in which `$` marks what is filled in."""

    title: str
    rules_text: str
    """With `$k` and `$penalty`."""
    enter: ToolText
    leave: ToolText | str | int
    """A tool of its own, or the value that makes `enter` go up."""
    child_by: str
    """How a call names a child: by its `name`, `number` or `path`."""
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
        """What saved agents and results call it."""
        return self.title

    def for_task(self, task: Task) -> Self:
        """Return this interface, with an alias for any entry that is called like the word for going up."""
        if self.child_by == "name" and self.leave in task.name_set and self.leave not in self.aliases:
            return replace(self, aliases={**self.aliases, str(self.leave): f"{self.leave} (entry)"})
        return self

    def rules(self, k: int, lenient: bool, ragged: bool) -> str:
        """Return the rules, with k and the penalty for an illegal move filled in. `ragged` is unused."""
        return Template(self.rules_text).substitute(
            k=k, penalty="wastes a turn" if lenient else "ends the game"
        )

    def tools(self, k: int) -> list[Tool]:
        """Return the schemas of the tool that enters and of any that leaves, sorted by name."""
        is_integer = self.child_by == "number" and not self.numbers_are_text
        schema: Schema = {"type": "integer" if is_integer else "string"}
        if self.enter.about_parameter:
            schema["description"] = self.enter.about_parameter
        tools = [self.tool(self.enter.name, self.enter.description, **{self.enter.parameter: schema})]
        if isinstance(self.leave, ToolText):
            tools.append(self.tool(self.leave.name, self.leave.description))
        return sorted(tools, key=lambda tool: tool["function"]["name"])

    def ask(self, query: str) -> str:
        """Fill in the template of the query."""
        return Template(self.request).substitute(name=query, json=quoted(query))

    def show(self, view: View) -> str:
        """Fill in the template for the node's status, with a listing of its children."""
        entries = [
            Template(self.entry).substitute(
                name=self._listed(name),
                json=quoted(name),
                number=number,
                size=zlib.crc32(repr((view.ancestors, number)).encode()) % 97 + 1,
            )
            for number, name in enumerate(map(self._path, view.children), 1)
        ]
        text = {DEAD_END: self.dead_end, GOAL: self.goal}.get(view.status, self.inner)
        return Template(text).substitute(
            here=self._path(view.name),
            path=self._path(*view.ancestors, view.name),
            count=len(entries),
            entries=self.separator.join(entries),
        )

    def call(self, action: int, view: View) -> Call:
        """Return the call that takes this action. It names a child by its number, name or path."""
        value: str | int
        if action == UP:
            if isinstance(self.leave, ToolText):
                return Call(self.leave.name, {})
            value = self.leave
        elif self.child_by == "number" and not self.numbers_are_text:
            value = action
        elif self.child_by == "number" or action < 0:
            value = str(action)
        else:
            above = (*view.ancestors, view.name) if self.child_by == "path" else ()
            value = self._path(*above, view.children[action - 1])
        return Call(self.enter.name, {self.enter.parameter: value})

    def split(self, call: Call, view: View) -> list[Call]:
        """Return one call for each level on the way from here to the path from the root that `call` names.

        The list is empty unless calls name children by such paths, and for a path that is just one level
        down.
        """
        if self.child_by != "path":
            return []
        here = [self._path(name) for name in (*view.ancestors, view.name)]
        parts = str(call.arguments.get(self.enter.parameter)).split(self.step)
        shared = len(commonprefix([here, parts]))
        paths = [self.step.join(parts[: level + 1]) for level in range(shared, len(parts))]
        calls = [self.call(UP, view)] * (len(here) - shared)
        calls += [Call(self.enter.name, {self.enter.parameter: path}) for path in paths]
        return calls if shared and (len(calls) > 1 or not paths) else []

    def _path(self, *names: str) -> str:
        """Join names into a path, with each alias in place of its name."""
        return self.step.join(self.aliases.get(name, name) for name in names)

    def _listed(self, name: str) -> str:
        """Return a name as a listing shows it: in quotes, if it holds a mark that parts the entries."""
        marks = set(re.sub(r"[\w\s]", "", self.separator))
        is_unclear = not marks.isdisjoint(name) or (not marks and self.separator in name)
        return quoted(name) if is_unclear else name


# With `files`, these are held out of all training and tuning. A test holds that `varied` draws none of their
# tool names, listings or sentences. Other words here would be another version of the benchmark `transfer`.
PRODUCTS = (
    TemplateInterface(
        "browser",
        "You control a file browser. Somewhere in these folders lies the document that the user lost. Look "
        "through them until it turns up. Opening a folder twice $penalty, and so does leaving the top one.",
        ToolText(
            "open_folder", "Opens a folder shown in the window.", "folder_name", "Its name, as displayed."
        ),
        ToolText("parent_folder", "Returns to the enclosing folder."),
        "name",
        inner="Window: $here ($count items)\n$entries",
        dead_end="Window: $here (0 items)\nThis folder is empty.",
        goal="Window: $here\nThe lost document is here.",
        entry="[DIR] $name",
        separator="\n",
        request="The user describes it as $json.",
    ),
    TemplateInterface(
        "website",
        "You are browsing a website, and want the page with the download button. Click one link at a time. "
        'The link "Back" loads the page that you came from. Revisiting a link $penalty.',
        ToolText("click", "Follows a link on the current page.", "link_text", "The text of the link."),
        "Back",
        "name",
        inner="<h1>$here</h1><ul>$entries</ul>",
        dead_end="<h1>$here</h1><p>No further links on this page.</p>",
        goal="<h1>$here</h1><button>Download</button>",
        entry="<li><a>$name</a></li>",
        separator="",
        request="Your search was $json.",
    ),
    TemplateInterface(
        "phone",
        "You have called a company's phone line, and need to reach a person. Listen to each menu, and press "
        'a key. The key "#" plays the previous menu. Choosing an option that you chose before $penalty.',
        ToolText(
            "press",
            "Presses a key on the keypad.",
            "key",
            "A digit from the menu, or # for the previous menu.",
        ),
        "#",
        "number",
        inner="You have reached $here. $entries",
        dead_end="You have reached $here. Sorry, nobody can take your call.",
        goal="You have reached $here. An adviser is on the line.",
        entry="For $name, press $number.",
        separator=" ",
        request="You are calling about $json.",
        numbers_are_text=True,
    ),
    TemplateInterface(
        "dungeon",
        "You wander a dungeon in search of the treasure. Each room has doors that lead deeper, and you can "
        "always retreat the way you came. Walking through the same door twice $penalty.",
        ToolText("walk", "Walk through a door.", "room", "The room behind that door."),
        ToolText("retreat", "Return to the room you came from."),
        "name",
        inner="You stand in the $here. There is $entries.",
        dead_end="You stand in the $here. The walls are bare, with no other door.",
        goal="You stand in the $here. The treasure glitters before you!",
        entry="a door to the $name",
        separator=" and ",
        request="A note says where it lies: $json.",
    ),
    TemplateInterface(
        "shop",
        "You query the catalogue of an online shop. One category has the product in stock; locate it. "
        "Requesting a category for the second time $penalty.",
        ToolText(
            "get_category",
            "Fetches a category.",
            "slug",
            'A subcategory from the last response, or "_parent".',
        ),
        "_parent",
        "name",
        inner="category: $here\nsubcategories:\n$entries",
        dead_end="category: $here\nsubcategories: null\nin_stock: false",
        goal="category: $here\nin_stock: true",
        entry="  - slug: $name\n    products: $size",
        separator="\n",
        request="wanted: $json;",
    ),
    TemplateInterface(
        "manual",
        "You consult a long manual for the section that answers the reader's question. Sections contain "
        "subsections. Reading a section again $penalty, so close one only once you are done with it.",
        ToolText("read_section", "Shows a subsection of the open section.", "row", "Its row in the table."),
        ToolText("close_section", "Closes the open section, and shows the one around it."),
        "number",
        inner="## $here\n| Row | Subsection |\n| --- | --- |\n$entries",
        dead_end="## $here\nThe text does not mention the question.",
        goal="## $here\nThis section has the answer.",
        entry="| $number | $name |",
        separator="\n",
        request="The question is about $json.",
    ),
)
