"""`varied`: a family of interfaces, of which each task draws one.

A model memorises ten values of a choice, and reads a thousand. So each choice is composed from parts, and
most may be any ordinary word. A mark always parts a name from such a word, so that a reader can tell where
the name ends. Nothing from `products.py` or `files` may be added here.
"""

from dataclasses import dataclass, replace
from typing import Literal

from tree_tasks.game.streams import Stream
from tree_tasks.game.tasks import Task
from tree_tasks.interfaces.scripted import Scripted, ToolWords
from tree_tasks.interfaces.vocabulary import distinct_names, is_drawn_name, one_of, words

_INTO = "enter visit go move select choose view show explore inspect expand pick follow load jump try".split()
_OUT = "up back leave exit return ascend out undo escape climb collapse pop cancel quit rise previous".split()
_NODES = "node place item page area branch menu zone topic level box entry screen group stop site".split()
_PARAMETERS = "name target to item choice id label value option child where title next which entry".split()
_UP_MARKS = ("-", "^", "<", "<<", "~", "*", "0", "!", "<-", "@up", "<up>", "/up", "go back", "one level up")
_BRACKETS = ("  ",) * 12 + ("[]", "[]", "()", "{}")
_QUOTES = ("  ",) * 12 + ("''", "``", "[]", "[]")


class _Draws:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    def __call__(self, *choices: str) -> str:
        return one_of(self.stream, choices)

    def chance(self, share: float) -> bool:
        return self.stream.random() < share

    def word(self, *usual: str) -> str:
        """One of the usual words, or as often any other."""
        return self(*usual) if usual and self.chance(0.5) else one_of(self.stream, words())

    def around(self, text: str, pairs: tuple[str, ...]) -> str:
        pair = self(*pairs)
        return f"{pair[0]}{text}{pair[1]}".strip(" ")

    def identifier(self, *usual: str) -> str:
        first, second = self.word(*usual), self.word(*_NODES)
        return self(first, first, f"{first}_{second}", f"{first}{second.title()}", f"{second}_{first}")

    def shuffled(self, *parts: str) -> str:
        return " ".join(
            parts[place] for place in self.stream.distinct(len(parts), len(parts)) if parts[place]
        )


@dataclass(frozen=True, eq=False)
class Varied(Scripted):
    """Its own fields are one draw, which stands for the family where there is no task."""

    def for_task(self, task: Task) -> Scripted:  # type: ignore[override]
        """The names of a drawn tree become words, file names and phrases. A user's own stay as they are."""
        stream = Stream("varied", task.digest.hex())
        interface = drawn_interface(stream, lists_names=bool(task.query))
        if all(map(is_drawn_name, task.names)):
            names = [name for name in distinct_names(len(task.names) + 1, stream) if name != interface.leave]
            interface = replace(interface, aliases=dict(zip(task.names, names, strict=False)))
        return interface.for_task(task)


def drawn_interface(stream: Stream, *, lists_names: bool = False) -> Scripted:
    draw = _Draws(stream)
    node = draw(*_NODES) if draw.chance(0.85) else draw.word()
    ways: list[Literal["name", "number", "path"]] = ["name", "number", "path"]
    child_by = ways[stream.weighted((0.65, 0.3, 0.05))]
    numbers_are_text = draw.chance(0.5)
    is_listed = lists_names or child_by != "number" or draw.chance(0.8)
    enter, leave, how_to_leave = _tools(draw, node, child_by, numbers_are_text)
    entry, separator, listing = _listing(draw, numbered=child_by == "number")
    place = _place(draw, node, needs_path=child_by == "path", needs_name=not is_listed)
    inner, dead_end, goal = _observations(draw, place, listing if is_listed else "")
    return Scripted(
        "varied",
        _rules(draw, node, enter.name, how_to_leave),
        enter,
        leave,
        child_by,
        inner,
        dead_end,
        goal,
        entry,
        separator,
        step=draw("/", "/", " > "),
        request=draw("Find", "Look for", "Target", "Query", "I need", "Locate", "Sought")
        + draw(": $json", " $json.", ": $name ->"),
        numbers_are_text=numbers_are_text,
    )


def _tools(
    draw: _Draws, node: str, child_by: str, numbers_are_text: bool
) -> tuple[ToolWords, ToolWords | str | int, str]:
    """The tool that enters, the way up, and what the rules say about that way."""
    name = draw.identifier(*_INTO)
    about = draw("The", "A child's", "Which", f"The {node}'s", "Give its", "Exact", "Listed") + f" {child_by}"
    into = draw(
        "Go to", "Enter", "Move into", "Visit", "Select", "Step down to", "Look inside", "Navigate to"
    )
    does = f"{into} {draw('a', 'one', 'the given', 'another', 'a listed')} {node}."
    upward = draw(
        "go up",
        "go back",
        "move up a level",
        f"leave this {node}",
        "reach the parent",
        "step out",
        "backtrack",
    )
    enter = ToolWords(name, does, draw.word(*_PARAMETERS), draw(f"{about}.", f"{about}.", ""))
    if draw.chance(0.4):
        while (other := draw.identifier(*_OUT)).lower() == name.lower():
            pass
        told = draw("", "", f"Call {other} to {upward}.", f"To {upward}, use {other}().")
        return enter, ToolWords(other, f"{upward.capitalize()}."), told
    plain = draw(*_UP_MARKS) if draw.chance(0.15) else draw.word(*_OUT)
    word: str | int = plain
    if plain.isalpha():
        word = draw(*[plain] * 4, plain.title(), plain.upper(), f":{plain}", f"{plain}!")
    if child_by == "number" and not numbers_are_text:
        word = one_of(draw.stream, (0, 0, 0, -1, -1, -9))
    shown = draw(f'"{word}"', f'"{word}"', f"'{word}'", str(word)) if isinstance(word, str) else str(word)
    told = draw(
        f"To {upward}, give {shown}.",
        f"Use {shown} to {upward}.",
        f"With {shown} you {upward}.",
        f"The value {shown} means: {upward}.",
        f"Send {name}({shown}) when you want to {upward}.",
    )
    where = draw("rules", "schema", "both")
    if where != "rules":
        enter = enter._replace(about_parameter=draw(f"{about}. {told}", f"{about}, or {shown} to {upward}."))
    return enter, word, "" if where == "schema" else told


def _listing(draw: _Draws, *, numbered: bool) -> tuple[str, str, str]:
    """An entry, what parts two of them, and the frame around all."""
    label = draw.word("children", "options", "contains", "entries", "next", "choices", "inside", "below")
    heading = draw(
        f"{label}:",
        f"{label.title()}:",
        f"{label} =",
        "$count " + label + ":",
        f"It has these {label}:",
        "->",
        "",
    )
    if draw.chance(0.15):
        key, other = draw.word("name", "title", "label"), draw.word("id", "index", "rank")
        as_object = f'{{"{other}": {"$number" if numbered else "$size"}, "{key}": $json}}'
        return as_object if numbered or draw.chance(0.3) else "$json", ", ", f'{{"{label}": [$entries]}}'
    entry = "$json" if draw.chance(0.12) else draw.around("$name", _QUOTES)
    if draw.chance(0.25):
        entry = draw(
            f"({draw.word()}) {entry}",
            f"{entry} ($size {draw.word('KB', 'MB')})",
            f"{entry} ({draw.word()})",
            f"{entry}: $size",
        )
    if numbered or draw.chance(0.1):
        entry = (
            draw(
                "$number. ", "$number) ", "[$number] ", "$number: ", "#$number ", "($number) ", "$number=", ""
            )
            + entry
        )
        entry = (
            entry
            if "$number" in entry
            else entry + draw(" = $number", " ($number)", f": {draw.word('is')} $number")
        )
    if draw.chance(0.4):
        bullet = "" if "$number" in entry else draw("", "- ", "* ", "+ ", "> ", "  ", "-> ")
        return bullet + entry, "\n", f"{heading}\n$entries".lstrip("\n")
    separator = draw(", ", ", ", ", ", "; ", "; ", " | ", " / ", " - ", " + ", " & ", ", or ")
    return entry, separator, f"{heading} {draw.around('$entries', _BRACKETS)}{draw('', '', '.')}".lstrip()


def _place(draw: _Draws, node: str, *, needs_path: bool, needs_name: bool) -> str:
    if not (needs_path or needs_name) and draw.chance(0.1):
        return ""
    where = draw.around("$path" if needs_path or draw.chance(0.15) else "$here", _QUOTES)
    lead = draw(
        "",
        "",
        "At ",
        "Now in ",
        "You are at ",
        f"In {node} ",
        f"{node.title()}: ",
        f"Current {node}: ",
        f"{draw.word()} = ",
    )
    return lead + where


def _observations(draw: _Draws, place: str, listing: str) -> tuple[str, str, str]:
    thing = draw.word("children", "options", "entries", "exits", "way on", "results", "match", "luck")
    nothing = draw(
        *(
            f"No {thing}.",
            f"There are no {thing} here.",
            f"{thing}: none",
            f"0 {thing}",
            f"It lacks {thing}.",
        ),
        *("dead end", "Nothing here.", "(empty)", "leaf", "Not found.", "closed", "This is the end."),
    )
    if listing:  # The missing listing says it all, so any words may stand there.
        emptied = listing.replace("$entries", draw("", "none", "-")).rstrip()
        nothing = draw(
            *[nothing] * 4,
            emptied,
            emptied,
            draw.word(),
            f"The {draw.word()} has a {draw.word()}.",
            "" if place else nothing,
        )
    more = listing or draw(
        "$count children",
        "has $count ways on",
        "open, $count options",
        "branches: $count",
        "more below ($count)",
    )
    aside = draw(*[""] * 8, f"({draw.word()}: {draw.word()})", "Your move?", f"Status {draw.word('ok')}.")
    joint = "\n" if "\n" in listing else draw(". ", ". ", " -- ", "\n", "\n")
    order = 1 if draw.chance(0.9) else -1
    inner, dead_end, goal = (
        joint.join(filter(None, (*(place, state)[::order], aside))).replace(".. ", ". ")
        for state in (more, nothing, draw("Found!", "goal", "Success."))
    )
    return inner, dead_end, goal


def _rules(draw: _Draws, node: str, tool: str, how_to_leave: str) -> str:
    prize = draw("goal", "target", "prize", "answer", draw.word())
    aim = draw(
        f"Find the {prize}.",
        f"Search every {node} for the {prize}.",
        f"Your task is to reach the {prize}, which is hidden in a tree.",
        f"You are an agent. One {node} holds the {prize}; get there.",
        f"Explore until you see the {prize}.",
        f"Help me get to the {prize} with {tool}.",
    )
    ban = draw(
        f"Entering a {node} again $penalty.",
        "A repeated or illegal move $penalty.",
        f"Never try the same {node} twice: that $penalty.",
        "Any invalid call $penalty.",
    )
    aside = draw(
        "",
        "",
        "Make one call a turn.",
        f"The {draw.word()} does not matter.",
        "Be thorough.",
        "There are at most $k choices at a time.",
    )
    return f"{aim} {draw.shuffled(ban, how_to_leave, aside)}"


VARIED = Varied(**vars(drawn_interface(Stream("varied", "sample"), lists_names=True)))
