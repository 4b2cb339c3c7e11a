"""`varied`: a family of interfaces, of which each task draws one.

A model memorises ten values of a choice, and reads a thousand. So each choice is composed from parts, and
most may be any ordinary word. A mark or a small word such as "of" always parts a name from such a word, so
that a reader can tell where the name ends. Nothing from the held-out interfaces may be added here.

A task must always draw the same interface, so the number and order of the draws are fixed. Every argument
of a draw is itself drawn first, whether or not it is then chosen. A choice that is listed twice is twice
as likely.
"""

from dataclasses import dataclass, replace

from tree_tasks.game.deep_trees import DeepTask
from tree_tasks.game.tasks import Stream, Task
from tree_tasks.interfaces.scripted import TemplateInterface, ToolText
from tree_tasks.interfaces.vocabulary import LINKS, distinct_names, is_drawn_name, words

_ENTER_VERBS = (
    "enter visit go move select choose view show explore inspect expand pick follow load jump try".split()
)
_LEAVE_VERBS = (
    "up back leave exit return ascend out undo escape climb collapse pop cancel quit rise previous".split()
)
_NODES = "node place item page area branch menu zone topic level box entry screen group stop site".split()
_PARAMETERS = "name target to item choice id label value option child where title next which entry".split()
_UP_MARKS = ("-", "^", "<", "<<", "~", "*", "0", "!", "<-", "@up", "<up>", "/up", "go back", "one level up")
_BRACKETS = ("  ",) * 12 + ("[]", "[]", "()", "{}")
_QUOTES = ("  ",) * 12 + ("''", "``", "[]", "[]")
"""Pairs of marks to put around a text. A pair of spaces stands for none."""
_MARKS = "<>|=:;*#~@!^+/\\%&?(){}"


class _Wording:
    """Draws the small parts of an interface's text from one random stream."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream

    def __call__(self, *choices: str) -> str:
        """Draw one of the choices."""
        return self.stream.choice(choices)

    def chance(self, share: float) -> bool:
        """Return True with this probability."""
        return self.stream.random() < share

    def word(self, *usual: str) -> str:
        """Draw one of the `usual` words half of the time if there are any, and else any training word."""
        return self(*usual) if usual and self.chance(0.5) else self.stream.choice(words())

    def around(self, text: str, pairs: tuple[str, ...]) -> str:
        """Put the text between a pair of marks that is drawn from `pairs`. A pair of spaces adds nothing."""
        pair = self(*pairs)
        return f"{pair[0]}{text}{pair[1]}".strip(" ")

    def marks(self) -> str:
        """Draw one or two punctuation marks."""
        first, second = self(*_MARKS), self(*_MARKS)
        return self(first, first, 2 * first, first + second)

    def tag(self) -> str:
        """Draw a random word, which may be capitalized, in upper case or shortened."""
        word = self.word()
        return self(word, word, word.title(), word.upper(), word[:3].upper(), word[:2])

    def lead(self) -> str:
        """Draw a few words that lead up to a name, such as "the door to a "."""
        start = self("", "", "the ", "one ", "you can ", "see ", "it has ", f"{self.word()} ")
        return f"{start}{self.word()} {self(*LINKS)} {self('', '', 'the ', 'a ')}"

    def sentence(self) -> str:
        """Draw a sentence that means nothing."""
        verb = self("is", "are", "has", "was", "can", "does not", "has no", "cannot", "is not", "will")
        start = self("The", "This", "Your", "A", "No", "Each", "Here the", "Now, your", "Some", "We")
        end = self("", "", f" {self(*LINKS)} {self.word()}", f", {self.lead()}{self.word()}")
        return f"{start} {self.word()} {verb} {self.word()}{end}."

    def framed(self, name: str) -> str:
        """Put a name among drawn marks and words that mean nothing. The marks may touch the name."""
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
        """Draw the name of a tool or parameter, of one or two words."""
        first, second = self.word(*usual), self.word(*_NODES)
        return self(first, first, f"{first}_{second}", f"{first}{second.title()}", f"{second}_{first}")


@dataclass(frozen=True, eq=False)
class Varied(TemplateInterface):
    """The family of drawn interfaces. Its own fields are one draw, which stands in where there is no task."""

    def for_task(self, task: Task) -> TemplateInterface:  # type: ignore[override]
        """Return the interface that this task draws, which is always the same one.

        It shows drawn names such as `n17` as words, except in a deep tree.
        """
        stream = Stream("varied", task.digest.hex())
        interface = drawn_interface(stream, lists_names=bool(task.query))
        if not isinstance(task, DeepTask) and all(map(is_drawn_name, task.names)):
            names = [name for name in distinct_names(len(task.names) + 1, stream) if name != interface.leave]
            interface = replace(interface, aliases=dict(zip(task.names, names, strict=False)))
        return interface.for_task(task)


def drawn_interface(stream: Stream, *, lists_names: bool = False) -> TemplateInterface:
    """Draw a whole interface. With `lists_names`, its observations surely list the children by name."""
    draw = _Wording(stream)
    node = draw(*_NODES) if draw.chance(0.85) else draw.word()
    child_by = ("name", "number", "path")[stream.weighted((0.65, 0.3, 0.05))]
    numbered, numbers_are_text = child_by == "number", draw.chance(0.5)
    is_listed = lists_names or not numbered or draw.chance(0.8)
    enter, leave, how_to_leave = _draw_tools(draw, node, child_by, numbered and not numbers_are_text)
    entry, separator, listing = _draw_listing(draw, numbered)
    place = _draw_place(draw, node, needs_path=child_by == "path", needs_name=not is_listed)
    observations = _draw_observations(draw, place, listing if is_listed else "")
    rules = _draw_rules(draw, node, enter.name, how_to_leave)
    step = draw("/", "/", " > ")
    request = draw("Find", "Look for", "Target", "Query", "I need", "Locate", "Sought")
    request += draw(": $json", " $json.", ": $name ->")
    return TemplateInterface(
        "varied",
        rules,
        enter,
        leave,
        child_by,
        *observations,
        entry,
        separator,
        step,
        request,
        numbers_are_text,
    )


def _draw_tools(
    draw: _Wording, node: str, child_by: str, takes_integers: bool
) -> tuple[ToolText, ToolText | str | int, str]:
    """Draw the tool that enters a child, the tool or value that goes up, and what the rules say about that.

    `node` is the interface's word for a node, and `child_by` says how a call names a child.
    """
    name = draw.identifier(*_ENTER_VERBS)
    argument = (
        draw("The", "A child's", "Which", f"The {node}'s", "Give its", "Exact", "Listed") + f" {child_by}"
    )
    verb = draw(
        "Go to", "Enter", "Move into", "Visit", "Select", "Step down to", "Look inside", "Navigate to"
    )
    does = f"{verb} {draw('a', 'one', 'the given', 'another', 'a listed')} {node}."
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
    about_parameter = draw(f"{argument}.", f"{argument}.", f"{draw.lead().capitalize()}{node}.", "")
    leave: ToolText | str | int
    if draw.chance(0.4):
        leave, how_to_leave = _draw_up_tool(draw, name, upward)
    else:
        leave, shown = _draw_up_value(draw, takes_integers)
        how_to_leave = _draw_up_sentence(draw, node, name, shown, upward)
        told_in = draw("rules", "schema", "both")
        if told_in != "rules":
            either = f"{argument}{draw(',', ';', '')} {draw('or', 'or', 'or else')} {shown}"
            ending = draw(".", f" for the {draw.word('parent')}.")
            about_parameter = draw(f"{argument}. {how_to_leave}", f"{either} to {upward}.", either + ending)
        if told_in == "schema":
            how_to_leave = ""
    return ToolText(name, does, parameter, about_parameter), leave, how_to_leave


def _draw_up_tool(draw: _Wording, enter_name: str, upward: str) -> tuple[ToolText, str]:
    """Draw a tool of its own for going up, and the sentence of the rules that mentions it, if any."""
    name = enter_name
    while name.lower() == enter_name.lower():
        name = draw.identifier(*_LEAVE_VERBS)
    sentence = draw("", "", f"Call {name} to {upward}.", f"To {upward}, use {name}().")
    does = draw(f"{upward.capitalize()}.", f"Lets you {upward}.", f"{draw.sentence()} Use it to {upward}.")
    return ToolText(name, does), sentence


def _draw_up_value(draw: _Wording, takes_integers: bool) -> tuple[str | int, str]:
    """Draw the argument that makes the entering tool go up, and how the rules quote it.

    It is 0 or a negative number if the tool `takes_integers`, and otherwise a word or a mark.
    """
    word = draw(draw(*_UP_MARKS), draw(*"<>|=:;*~@!^+%&?")) if draw.chance(0.2) else draw.word(*_LEAVE_VERBS)
    if word.isalpha():
        mark, title = draw(*":!@-.*~/"), word.title()
        word = draw(word, word, word, title, title, word.upper(), mark + word, word + mark, f"__{word}")
    if takes_integers:
        number = draw("0", "0", "0", "-1", "-1", "-9")
        return int(number), number
    return word, draw(f'"{word}"', f'"{word}"', f"'{word}'", word if word.isalnum() else f"`{word}`")


def _draw_up_sentence(draw: _Wording, node: str, tool: str, value: str, upward: str) -> str:
    """Draw a sentence that says that giving `value` to the tool goes up."""
    sentence = draw(
        f"To {upward}, give {value}.",
        f"Use {value} to {upward}.",
        f"With {value} you {upward}.",
        f"The value {value} means: {upward}.",
        f"Send {tool}({value}) when you want to {upward}.",
    )
    if not draw.chance(0.35):
        return sentence
    effect = draw("takes you to", "leads to", "brings back", "returns to", "shows", "stands for", "is")
    above = draw(f"the {node} before", f"the last {node}", "the parent", "where you were", "the level above")
    start = draw("", f"The {draw.word()} ", "Giving ")
    return f"{start}{value} {effect} {above}."


def _draw_listing(draw: _Wording, numbered: bool) -> tuple[str, str, str]:
    """Draw how children are listed: the template of an entry, what parts two, and the frame around all."""
    label = draw.word("children", "options", "contains", "entries", "next", "choices", "inside", "below")
    heading = draw(
        f"{label}:", f"{label.title()}:", f"{label} =", f"$count {label}:", f"It has these {label}:", "->", ""
    )
    if draw.chance(0.1):  # As JSON.
        name_key, number_key = draw.word("name", "title", "label"), draw.word("id", "index", "rank")
        as_object = f'{{"{number_key}": {"$number" if numbered else "$size"}, "{name_key}": $json}}'
        entry = as_object if numbered or draw.chance(0.3) else "$json"
        return entry, ", ", f'{{"{label}": [$entries]}}'
    entry = _draw_entry(draw, numbered)
    if "\n" in entry or draw.chance(0.4):  # One entry a line.
        bullet = "" if "$number" in entry else draw("", "", "- ", "* ", "+ ", "> ", "  ", "  * ", "-> ")
        rule = draw(*[""] * 6, f"{draw.tag()} {draw.marks()} {draw.tag()}", 4 * draw(*"-=*"))
        return bullet + entry, "\n", "\n".join(filter(None, (heading, rule, "$entries")))
    separator = draw(", ", ", ", ", ", "; ", "; ", " | ", " / ", " - ", " + ", " & ", ", or ")
    if draw.chance(0.3):
        if entry[-1].isalpha():  # No mark shows where the name ends, so not just any word may follow.
            separator = draw(" or ", ",", ";")
        else:
            separator = draw(" or ", " plus ", " then ", f" {draw.word()} ", " ", ",")
    return entry, separator, f"{heading} {draw.around('$entries', _BRACKETS)}{draw('', '', '.')}".lstrip()


def _draw_entry(draw: _Wording, numbered: bool) -> str:
    """Draw the template of one child in a listing: its name, perhaps with a frame, a detail and a number."""
    entry = "$json" if draw.chance(0.12) else draw.around("$name", _QUOTES)
    if draw.chance(0.5):
        entry = draw.framed(entry)
    if draw.chance(0.2):
        detail = draw.around(draw.word() + draw(" ", "=") + "$size", _BRACKETS)
        indent = draw("", " ", "   ")
        entry += draw(
            f"\n{indent}{detail}", f" ($size {draw.word('KB', 'MB')})", f" ({draw.word()})", ": $size"
        )
    if numbered or draw.chance(0.1):
        before = ("$number. ", "$number) ", "[$number] ", "$number: ", "#$number ", "($number) ", "$number=")
        after = (" = $number", " ($number)", f": {draw.word('is')} $number", f" -- {draw.lead()}$number")
        marked = f"{draw('', draw.marks() + ' ', draw.tag() + ' ')}$number {draw.marks()} "
        entry = entry + draw(*after) if draw.chance(0.25) else draw(*before, marked, marked) + entry
    return entry


def _draw_place(draw: _Wording, node: str, *, needs_path: bool, needs_name: bool) -> str:
    """Draw the part of an observation that says where the agent is. It may be empty if nothing needs it."""
    if not (needs_path or needs_name) and draw.chance(0.1):
        return ""
    where = draw.around("$path" if needs_path or draw.chance(0.15) else "$here", _QUOTES)
    with_node = (f"In {node} ", f"{node.title()}: ", f"Current {node}: ")
    lead = draw("", "", "At ", "Now in ", "You are at ", *with_node, f"{draw.word()} = ")
    place = draw.framed(where) if draw.chance(0.3) else lead + where
    return place + draw(*[""] * 8, f" [$count {draw.word()}]", f" - {draw.word()} $count")


def _draw_observations(draw: _Wording, place: str, listing: str) -> tuple[str, str, str]:
    """Draw the templates that show an inner node, a dead end and the goal."""
    dead_end = _draw_dead_end(draw, place, listing)
    inner = listing or draw(
        "$count children",
        "has $count ways on",
        "open, $count options",
        "branches: $count",
        "more below ($count)",
    )
    asides = (f"({draw.word()}: {draw.word()})", "Your move?", f"Status {draw.word('ok')}.", draw.sentence())
    aside = draw(*asides) if draw.chance(0.25) else ""
    joint = "\n" if "\n" in listing else draw(". ", ". ", " -- ", "\n", "\n", draw.marks())
    place_comes_first = draw.chance(0.9)

    def whole(state: str) -> str:
        """Join what is said about a node with its place and the aside."""
        parts = (place, state, aside) if place_comes_first else (state, place, aside)
        return joint.join(filter(None, parts)).replace(".. ", ". ")

    return whole(inner), whole(dead_end), whole(draw("Found!", "goal", "Success."))


def _draw_dead_end(draw: _Wording, place: str, listing: str) -> str:
    """Draw the words that stand at a dead end, where an inner node has its listing."""
    thing = draw.word("children", "options", "entries", "exits", "way on", "results", "match", "luck")
    lacking = (
        f"No {thing}.",
        f"There are no {thing} here.",
        f"{thing}: none",
        f"0 {thing}",
        f"It lacks {thing}.",
    )
    plain = draw(
        *lacking, "dead end", "Nothing here.", "(empty)", "leaf", "Not found.", "closed", "This is the end."
    )
    if not listing:
        return plain
    # The missing listing says it all, so any words may stand there.
    emptied = listing.replace("$entries", draw("", "none", "-")).rstrip()
    word, sentence = draw.word(), draw.sentence()
    noise = draw(
        draw.framed(draw.sentence()), f"{draw.word()}: {draw.word('none', 'no', '0')}\n{draw.word()}: no"
    )
    return draw(*[plain] * 4, emptied, emptied, word, sentence, noise, "" if place else plain)


def _draw_rules(draw: _Wording, node: str, tool: str, how_to_leave: str) -> str:
    """Draw the template of the rules: the aim first, and the other sentences in any order."""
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
    shuffled = draw.stream.sample((ban, how_to_leave, aside, story), 4)
    return " ".join(filter(None, (aim, *shuffled)))


VARIED = Varied(**vars(drawn_interface(Stream("varied", "sample"), lists_names=True)))
