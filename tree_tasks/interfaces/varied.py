"""`varied`: a family of interfaces, of which each task draws one.

A model memorises ten values of a choice, and reads a thousand. So each choice is composed from parts, and
most may be any ordinary word. A mark or a small word such as "of" always parts a name from such a word, so
that a reader can tell where the name ends. Nothing from `products.py` or `files` may be added here.
"""

from dataclasses import dataclass, replace
from typing import Literal

from tree_tasks.game.tasks import Stream, Task
from tree_tasks.interfaces.scripted import Scripted, ToolWords
from tree_tasks.interfaces.vocabulary import LINKS, distinct_names, is_drawn_name, one_of, words

_INTO = "enter visit go move select choose view show explore inspect expand pick follow load jump try".split()
_OUT = "up back leave exit return ascend out undo escape climb collapse pop cancel quit rise previous".split()
_NODES = "node place item page area branch menu zone topic level box entry screen group stop site".split()
_PARAMETERS = "name target to item choice id label value option child where title next which entry".split()
_UP_MARKS = ("-", "^", "<", "<<", "~", "*", "0", "!", "<-", "@up", "<up>", "/up", "go back", "one level up")
_BRACKETS = ("  ",) * 12 + ("[]", "[]", "()", "{}")
_QUOTES = ("  ",) * 12 + ("''", "``", "[]", "[]")

_MARKS = "<>|=:;*#~@!^+/\\%&?(){}"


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

    def marks(self) -> str:
        first, second = self(*_MARKS), self(*_MARKS)
        return self(first, first, 2 * first, first + second)

    def tag(self) -> str:
        word = self.word()
        return self(word, word, word.title(), word.upper(), word[:3].upper(), word[:2])

    def lead(self) -> str:
        """Words that lead up to a name."""
        start = self("", "", "the ", "one ", "you can ", "see ", "it has ", f"{self.word()} ")
        return f"{start}{self.word()} {self(*LINKS)} {self('', '', 'the ', 'a ')}"

    def sentence(self) -> str:
        verb = self("is", "are", "has", "was", "can", "does not", "has no", "cannot", "is not", "will")
        start = self("The", "This", "Your", "A", "No", "Each", "Here the", "Now, your", "Some", "We")
        end = self("", "", f" {self(*LINKS)} {self.word()}", f", {self.lead()}{self.word()}")
        return f"{start} {self.word()} {verb} {self.word()}{end}."

    def framed(self, name: str) -> str:
        """Among marks and words that mean nothing. The marks may touch the name."""
        marks, tag, space = self.marks(), self.tag(), self("", " ")
        closing = marks[::-1].translate(str.maketrans("<>(){}", "><)(}{"))
        before = self.marks() + tag + self(">", ":", marks)
        return self(
            f"{marks}{space}{name}{space}{closing}",
            f"{marks}{space}{name}",
            f"{tag}{self('(', '{', '=', ':', '>', marks)}{name}{self.marks()}",
            f"{before}{name}{self('<', '/', closing)}{self.marks()}{self.tag()}",
            f"{self.around(tag, ('()', '{}', '<>', '||', '**'))} {name}",
            f"{tag}{self(':', ' =', ' ->', marks)} {name}",
            f"{self.lead()}{name}",
            f"{self.lead().capitalize()}{name}{self('', '.', f', {self.word()}', f' ({tag})')}",
        )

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
    parameter = draw.word(*_PARAMETERS) if draw.chance(0.75) else draw.identifier(*_NODES)
    does = draw(does, does, f"{does} {draw.sentence()}", f"{draw.word().title()}s {draw.lead()}{node}.")
    enter = ToolWords(
        name, does, parameter, draw(f"{about}.", f"{about}.", f"{draw.lead().capitalize()}{node}.", "")
    )
    if draw.chance(0.4):
        while (other := draw.identifier(*_OUT)).lower() == name.lower():
            pass
        told = draw("", "", f"Call {other} to {upward}.", f"To {upward}, use {other}().")
        does = draw(
            f"{upward.capitalize()}.", f"Lets you {upward}.", f"{draw.sentence()} Use it to {upward}."
        )
        return enter, ToolWords(other, does), told
    plain = draw(draw(*_UP_MARKS), draw(*"<>|=:;*~@!^+%&?")) if draw.chance(0.2) else draw.word(*_OUT)
    word: str | int = plain
    if plain.isalpha():
        mark = draw(*":!@-.*~/")
        word = draw(
            *[plain] * 3,
            plain.title(),
            plain.title(),
            plain.upper(),
            mark + plain,
            plain + mark,
            f"__{plain}",
        )
    if child_by == "number" and not numbers_are_text:
        word = one_of(draw.stream, (0, 0, 0, -1, -1, -9))
    bare = str(word) if str(word).isalnum() else f"`{word}`"
    shown = draw(f'"{word}"', f'"{word}"', f"'{word}'", bare) if isinstance(word, str) else str(word)
    told = draw(
        f"To {upward}, give {shown}.",
        f"Use {shown} to {upward}.",
        f"With {shown} you {upward}.",
        f"The value {shown} means: {upward}.",
        f"Send {name}({shown}) when you want to {upward}.",
    )
    if draw.chance(0.35):
        effect = draw("takes you to", "leads to", "brings back", "returns to", "shows", "stands for", "is")
        above = draw(
            f"the {node} before", f"the last {node}", "the parent", "where you were", "the level above"
        )
        told = f"{draw('', 'The ' + draw.word() + ' ', 'Giving ')}{shown} {effect} {above}."
    where = draw("rules", "schema", "both")
    if where != "rules":
        either = f"{about}{draw(',', ';', '')} {draw('or', 'or', 'or else')} {shown}"
        texts = (
            f"{about}. {told}",
            f"{either} to {upward}.",
            either + draw(".", f" for the {draw.word('parent')}."),
        )
        enter = enter._replace(about_parameter=draw(*texts))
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
    if draw.chance(0.1):
        key, other = draw.word("name", "title", "label"), draw.word("id", "index", "rank")
        as_object = f'{{"{other}": {"$number" if numbered else "$size"}, "{key}": $json}}'
        return as_object if numbered or draw.chance(0.3) else "$json", ", ", f'{{"{label}": [$entries]}}'
    entry = "$json" if draw.chance(0.12) else draw.around("$name", _QUOTES)
    if draw.chance(0.5):
        entry = draw.framed(entry)
    if draw.chance(0.2):
        detail = draw.around(draw.word() + draw(" ", "=") + "$size", _BRACKETS)
        entry = draw(
            f"{entry}\n{draw('', ' ', '   ')}{detail}",
            f"{entry} ($size {draw.word('KB', 'MB')})",
            f"{entry} ({draw.word()})",
            f"{entry}: $size",
        )
    if numbered or draw.chance(0.1):
        before = ("$number. ", "$number) ", "[$number] ", "$number: ", "#$number ", "($number) ", "$number=")
        after = (" = $number", " ($number)", f": {draw.word('is')} $number", f" -- {draw.lead()}$number")
        other = f"{draw('', draw.marks() + ' ', draw.tag() + ' ')}$number {draw.marks()} "
        entry = entry + draw(*after) if draw.chance(0.25) else draw(*before, other, other) + entry
    if "\n" in entry or draw.chance(0.4):
        bullet = "" if "$number" in entry else draw("", "", "- ", "* ", "+ ", "> ", "  ", "  * ", "-> ")
        rule = draw(*[""] * 6, f"{draw.tag()} {draw.marks()} {draw.tag()}", 4 * draw(*"-=*"))
        return bullet + entry, "\n", "\n".join(filter(None, (heading, rule, "$entries")))
    separator = draw(", ", ", ", ", ", "; ", "; ", " | ", " / ", " - ", " + ", " & ", ", or ")
    if draw.chance(0.3):
        is_closed = not entry[-1].isalpha()
        separator = (
            draw(" or ", " plus ", " then ", f" {draw.word()} ", " ", ",")
            if is_closed
            else draw(" or ", ",", ";")
        )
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
    place = draw.framed(where) if draw.chance(0.3) else lead + where
    return place + draw(*[""] * 8, f" [$count {draw.word()}]", f" - {draw.word()} $count")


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
            draw.sentence(),
            draw(
                draw.framed(draw.sentence()),
                f"{draw.word()}: {draw.word('none', 'no', '0')}\n{draw.word()}: no",
            ),
            "" if place else nothing,
        )
    more = listing or draw(
        "$count children",
        "has $count ways on",
        "open, $count options",
        "branches: $count",
        "more below ($count)",
    )
    asides = (f"({draw.word()}: {draw.word()})", "Your move?", f"Status {draw.word('ok')}.", draw.sentence())
    aside = draw(*asides) if draw.chance(0.25) else ""
    joint = "\n" if "\n" in listing else draw(". ", ". ", " -- ", "\n", "\n", draw.marks())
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
    story = " ".join(draw.sentence() for _ in range(draw.stream.below(3)))
    return f"{aim} {draw.shuffled(ban, how_to_leave, aside, story)}"


VARIED = Varied(**vars(drawn_interface(Stream("varied", "sample"), lists_names=True)))
