"""The warm-up's chats: random walks in trees without a goal, and what there is to learn in each.

No target says which move comes next. At every turn, going up and every entry of the last listing are
equally good syntax, at a dead end too. A cue may ask for one kind of call. It is drawn without regard to
the situation, and asks for each kind of entry as often as for the others.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from agents.rendering.base import Calls, Tokens, Turn
from agents.rendering.tool_calls import ChatFormat
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import UP, Outcome
from tree_tasks.game.streams import Stream
from tree_tasks.game.tasks import Task
from tree_tasks.interfaces.base import Interface

UP_SHARES = (0.12, 0.25, 0.4)
"""Of a walk's moves at an inner node below the root. With a low one, it comes back to a listing often."""
MOST_NUMBERS = 5

CUE_SHARES = (0.12, 0.22, 0.66)
"""Of no cue, a cue for going up, and a cue for an entry."""
CLOSING_TOKENS = 4
"""At most this many end a call after the token that follows its value."""
GAP_SHARE, LONGEST_GAP = 0.12, 1200
"""After this share of the moves up, positions are skipped, as if a large subtree had been seen."""


class Cues(NamedTuple):
    """Each is 1 to ask for a kind of call, -1 to ask for the others, or 0."""

    up: int = 0
    called: int = 0
    """An entry that was called before."""
    fitting: int = 0
    """The entry that the query describes."""


class Gates(NamedTuple):
    """Facts that hold throughout a reply."""

    is_dead_end: bool
    has_entries: bool
    all_were_called: bool
    has_query: bool


class Fact(IntEnum):
    """What a reader is asked. The first two are read at an entry, and the others where calls part."""

    WAS_CALLED = 0
    FITS_QUERY = 1
    IS_DEAD_END = 2
    ALL_WERE_CALLED = 3
    NUMBER_WAS_CALLED = 4
    """Where calls hold no names. The reader has an answer for each of the first children."""


class Look(IntEnum):
    """What a head is asked to look at. Where there is no such thing, it looks at the first token."""

    VISIT = 0
    """From an entry: the call that entered it, and the name in that call's result."""
    CALLS_HERE = 1
    """From a reply, where calls hold no names: each earlier call at the same node."""
    CALLED_ENTRIES = 2
    OTHER_ENTRIES = 3
    """From a reply: those of the last result."""
    SOURCE = 4
    """From a reply: where its next word stands in the chat."""
    HERE = 5
    """From a reply, where calls hold no names: the end of the node's name in the last result."""


class Target(NamedTuple):
    """What a model may write after the token at `position`."""

    position: int
    shares: dict[int, float]
    """Each token's share of the calls that are still possible."""
    asked: set[int]
    """The tokens that the cues ask for. It is empty where they ask for nothing."""
    cues: Cues


@dataclass
class Lesson:
    ids: list[int] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)
    facts: list[tuple[int, Fact, int, bool]] = field(default_factory=list)
    """Each has the position at which it is read, the place of its child or else 0, and its truth."""
    looks: list[tuple[int, Look, list[int]]] = field(default_factory=list)
    """Each with the position that looks, and those that it looks at."""
    gates: dict[int, Gates] = field(default_factory=dict)
    """By position."""
    copies: list[int] = field(default_factory=list)
    """Positions inside a name that a result shows again. The next token can be copied."""
    gaps: dict[int, int] = field(default_factory=dict)
    """How many position ids are skipped before a token."""


class _Walk(Episode):
    def _walk(self, action: int | None) -> Outcome | None:
        self.node = self.task.children(self.node)[action - 1] if action else self.task.parents[self.node]
        return None

    def random_move(self, up_share: float) -> int:
        children = self.task.count(self.node)
        goes_up = not children or (self.node > 0 and self.stream.random() < up_share)
        return UP if goes_up else 1 + self.stream.below(children)


def lesson(
    chat: ChatFormat, task: Task, interface: Interface, length: int, stream: Stream, *, recall: bool
) -> Lesson:
    """It goes on for `length` tokens after its opening. Without `recall`, it has targets and no cues."""
    no_goal = task.with_goal(-1 - stream.below(2**30), task.query)
    walk = _Walk(no_goal, stream, step_limit=length + 1, interface=interface)
    notes = _Notes(chat, walk, task.path_to(task.goal) if task.query else ())
    taught, up_share = notes.lesson, UP_SHARES[stream.below(len(UP_SHARES))]
    end = len(notes.rendering.ids) + length
    while len(notes.rendering.ids) < end:
        move = walk.random_move(up_share)
        notes.take_turn(move, _drawn_cues(stream) if recall else Cues(), recall=recall)
        if recall and move == UP and stream.random() < GAP_SHARE:
            taught.gaps[taught.targets[-1].position + 2] = stream.below(LONGEST_GAP)
    taught.ids = notes.rendering.ids[: taught.targets[-1].position + 1]
    return taught


def _drawn_cues(stream: Stream) -> Cues:
    up = (0, 1, -1)[stream.weighted(CUE_SHARES)]
    called, fitting = (stream.below(2) * 2 - 1 for _ in range(2))
    return Cues(up, called, fitting) if up else Cues()


class _Notes:
    """Follows a walk, and notes where each thing stands in its chat."""

    def __init__(self, chat: ChatFormat, walk: _Walk, described: Sequence[int]) -> None:
        self.lesson = Lesson()
        self.rendering = chat.render(walk)
        self._chat, self._walk, self._described = chat, walk, described
        self._visits = defaultdict[int, list[int]](list)
        self._calls_of = defaultdict[int, list[int]](list)
        self._called = set[int]()
        self._shown = set[str]()
        self._here = list[int]()
        self._word = cache(lambda token: str(chat.tokenizer.decode([token])).strip())
        self._words = list[str]()
        self._places = defaultdict[str, list[int]](list)

    def take_turn(self, action: int, cues: Cues, *, recall: bool) -> None:
        walk, turn, ids = self._walk, self.rendering.turns[-1], self.rendering.ids
        start = len(ids) - 1
        written = turn.calls[action]
        asked = self._asked(cues, len(turn.calls))
        targets = [
            _target(turn.calls, written[:length], asked, start, cues) for length in range(len(written))
        ]
        self.lesson.targets += targets
        partings = [target.position for target in targets if len(target.shares) > 1]
        if recall:
            for word in map(self._word, ids[len(self._words) :]):
                self._places[word].append(len(self._words))
                self._words.append(word)
            entries = self._note_result(turn)
            self._note_decision(partings, entries)
            children = walk.task.children(walk.node)
            is_exhausted = bool(children) and self._called.issuperset(children)
            gates = Gates(not children, bool(children), is_exhausted, bool(walk.task.query))
            self.lesson.gates |= {target.position: gates for target in targets}
            self._note_sources(turn.calls, written, asked, entries, start)

        walk.step(action)
        if action != UP:
            value = range(partings[-1] + 1, max(start + 1 + len(written) - CLOSING_TOKENS, partings[-1] + 2))
            self._called.add(walk.node)
            self._visits[walk.node] += value
            self._calls_of[walk.node] += value
            if recall and self._here and self._is_numbered():
                self.lesson.looks.append((value[-1], Look.HERE, self._here))

    def _asked(self, cues: Cues, count: int) -> list[int]:
        """The actions. A cue that no entry meets is ignored."""
        if cues.up >= 0:
            return [UP] * cues.up
        asked = list(range(1, count))
        children = self._walk.task.children(self._walk.node)
        for cue, nodes in ((cues.called, self._called), (cues.fitting, self._described)):
            if cue and children:
                asked = [action for action in asked if (children[action - 1] in nodes) == (cue > 0)] or asked
        return asked

    def _note_result(self, turn: Turn) -> dict[int, range]:
        """Returns where each entry stands, by its action."""
        walk, task, taught = self._walk, self._walk.task, self.lesson
        entries, self._here = {}, []
        places = range(len(self.rendering.ids) - len(turn.seen))
        for span in turn.label(turn.seen, len(walk.steps)):
            places = range(places.stop, places.stop + len(span.tokens))
            if span.kind in ("name", "entry"):
                taught.copies += places[:-1] if span.text in self._shown else ()
                self._shown.add(span.text)
            if span.kind == "name":
                self._here = [*places[-2:], places.stop]
            if span.kind == "name" and walk.steps and walk.steps[-1].move.action != UP:
                self._visits[walk.node] += places
            if span.kind == "entry":
                place = task.child_names(walk.node).index(span.text)
                child = task.children(walk.node)[place]
                entries[place + 1] = places
                taught.facts += [(each, Fact.WAS_CALLED, 0, child in self._called) for each in places]
                if task.query:
                    taught.facts.append((places[-1], Fact.FITS_QUERY, 0, child in self._described))
                if walk.steps:
                    taught.looks.append((places[-1], Look.VISIT, list(self._visits[child])))
        return entries

    def _note_decision(self, partings: list[int], entries: dict[int, range]) -> None:
        walk, taught = self._walk, self.lesson
        children = walk.task.children(walk.node)
        listed: dict[bool, list[int]] = {True: [], False: []}
        for action, places in entries.items():
            listed[children[action - 1] in self._called] += places
        is_numbered = self._is_numbered()
        for position in partings:
            taught.facts.append((position, Fact.IS_DEAD_END, 0, not children))
            if children:
                taught.facts.append((position, Fact.ALL_WERE_CALLED, 0, self._called.issuperset(children)))
            if children and is_numbered:
                first = enumerate(children[:MOST_NUMBERS])
                taught.facts += [
                    (position, Fact.NUMBER_WAS_CALLED, at, each in self._called) for at, each in first
                ]
                earlier = [list(self._calls_of[child]) for child in children if child in self._called]
                taught.looks += [(position, Look.CALLS_HERE, each) for each in earlier or [[]]]
                taught.looks += [(position, Look.HERE, self._here)] if self._here else []
            if entries or not children:
                taught.looks.append((position, Look.CALLED_ENTRIES, listed[True]))
                taught.looks.append((position, Look.OTHER_ENTRIES, listed[False]))

    def _note_sources(
        self, calls: Calls, written: Tokens, asked: list[int], entries: dict[int, range], start: int
    ) -> None:
        """A listing may spell a word in other pieces than a call does. The whole entry then stands for it."""
        for length in range(len(written) - CLOSING_TOKENS + 1):
            possible = [action for action, call in enumerate(calls) if call[:length] == written[:length]]
            sources = list[int]()
            for action in [action for action in possible if action in asked] or possible:
                word = self._word(calls[action][length])
                entry = entries.get(action, range(0))
                is_value = any(call[: length + 1] != calls[action][: length + 1] for call in calls[1:])
                if action != UP and is_value and entry:
                    same = [place for place in entry if self._words[place] == word]
                    sources += (same or entry) if word.isalpha() else ()
                elif word.isalpha() and length > 1:
                    sources += self._places[word]
            if sources:
                self.lesson.looks.append((start + length, Look.SOURCE, sources))

    def _is_numbered(self) -> bool:
        """Whether calls hold no names. The root always has entries that tell."""
        view, calls = self._walk.view(0), self._walk.interface.calls
        return calls(view) == calls(view._replace(children=view.children[::-1]))


def _target(calls: Calls, begun: Tokens, asked: Sequence[int], start: int, cues: Cues) -> Target:
    following = {action: call[len(begun)] for action, call in enumerate(calls) if call[: len(begun)] == begun}
    shares = {token: count / len(following) for token, count in Counter(following.values()).items()}
    return Target(start + len(begun), shares, {following[each] for each in asked if each in following}, cues)
