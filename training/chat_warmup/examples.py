"""The warm-up's training examples: random walks in trees without a goal, as chats with labels.

No label says which move comes next. At every turn, going up and every entry of the last listing are equally
good syntax, at a dead end too. A steering vector may ask for one kind of call. It is drawn without regard to
the situation, and asks for each kind of entry as often as for the others.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cache
from typing import NamedTuple

from agents.rendering.base import Calls, Tokens, Turn
from agents.rendering.text import ChatFormat
from tree_tasks import UP, Episode, Interface, Outcome, Stream, Task

UP_CHANCES = (0.12, 0.25, 0.4)
"""Each walk has one of these chances to leave an inner node. With a low one, it sees a listing often."""
PROBED_CHILDREN = 5
"""Where calls hold numbers and not names, the probe is asked about the first so many children."""
STEERING_CHANCES = (0.12, 0.22, 0.66)
"""The chances that a turn is not steered, is steered up, and is steered to an entry."""
CLOSING_TOKENS = 4
"""At most this many tokens end a call, after the one that follows its argument."""
GAP_CHANCE, LONGEST_GAP = 0.12, 1200
"""After a move up, position ids may jump ahead, as if a large subtree had been seen."""


class Steering(NamedTuple):
    """The sign of each steering vector: 1 asks for a kind of call, -1 for the others, and 0 for nothing."""

    up: int = 0
    called: int = 0
    """An entry that was called before."""
    fitting: int = 0
    """The entry that the query describes."""


class Gates(NamedTuple):
    """The facts on which switches fire. Each holds throughout a reply."""

    is_dead_end: bool
    has_entries: bool
    all_were_called: bool
    has_query: bool


class ProbedFact(IntEnum):
    """What the linear probe is asked. The first two are read at an entry, the others where calls diverge."""

    WAS_CALLED = 0
    FITS_QUERY = 1
    IS_DEAD_END = 2
    ALL_WERE_CALLED = 3
    NUMBER_WAS_CALLED = 4
    """Where calls hold no names. The probe has an output for each of the first children."""


class AttentionPattern(IntEnum):
    """What a supervised head should attend to. Where there is no such thing, it is the first token."""

    VISIT = 0
    """From an entry: the call that entered it, and the name in that call's result."""
    CALLS_HERE = 1
    """From a reply, where calls hold no names: each earlier call at the same node."""
    CALLED_ENTRIES = 2
    OTHER_ENTRIES = 3
    """From a reply: the entries of the last result that were called before, and the others."""
    SOURCE = 4
    """From a reply: where its next word stands in the chat."""
    HERE = 5
    """From a reply, where calls hold no names: the end of the node's name in the last result."""


class TokenTarget(NamedTuple):
    """What a model may write after the token at `position`."""

    position: int
    shares: dict[int, float]
    """Each token's share of the calls that are still possible."""
    asked: set[int]
    """The tokens that the steering asks for. It is empty where that asks for nothing."""
    steering: Steering


@dataclass
class WarmUpExample:
    """The tokens of one chat, and all their labels."""

    ids: list[int] = field(default_factory=list)
    targets: list[TokenTarget] = field(default_factory=list)
    facts: list[tuple[int, ProbedFact, int, bool]] = field(default_factory=list)
    """Each has the position at which it is read, the fact, its child's index or else 0, and its truth."""
    attention: list[tuple[int, AttentionPattern, list[int]]] = field(default_factory=list)
    """Each has the position that attends, the pattern, and the positions that it should attend to."""
    gates: dict[int, Gates] = field(default_factory=dict)
    """The gates' values at each position of a reply."""
    copies: list[int] = field(default_factory=list)
    """Positions inside a name that a result shows again, where the next token can be copied."""
    gaps: dict[int, int] = field(default_factory=dict)
    """How many position ids are skipped before a token."""


class RandomWalk(Episode):
    """An episode that has no rule against repeating a move, and so never ends."""

    def _walk(self, action: int | None) -> Outcome | None:
        """Move to the chosen child, or else to the parent, and return None, since no move ends the walk."""
        self.node = self.task.children(self.node)[action - 1] if action else self.task.parents[self.node]
        return None

    def random_move(self, up_chance: float) -> int:
        """Draw a move: up at a leaf, down at the root, and elsewhere up with `up_chance`.

        A move down goes to a uniformly random child, whether or not it was visited before.
        """
        children = self.task.count(self.node)
        goes_up = not children or (self.node > 0 and self.stream.random() < up_chance)
        return UP if goes_up else 1 + self.stream.below(children)


def walk_example(
    chat: ChatFormat,
    task: Task,
    interface: Interface,
    length: int,
    stream: Stream,
    *,
    recall: bool,
    steered: bool,
) -> WarmUpExample:
    """Return the labelled chat of a random walk in the task's tree, about `length` tokens past the opening.

    The walk has no goal. With `recall`, it also has facts and gaps in its position ids; without, only syntax
    is labelled. Only a `steered` walk has random steering and gates.
    """
    no_goal = task.with_goal(-1 - stream.below(2**30), task.query)
    walk = RandomWalk(no_goal, stream, step_limit=length + 1, interface=interface)
    labeller = _WalkLabeller(chat, walk, task.path_to(task.goal) if task.query else ())
    example, up_chance = labeller.example, UP_CHANCES[stream.below(len(UP_CHANCES))]
    end = len(labeller.rendering.ids) + length
    while len(labeller.rendering.ids) < end:
        move = walk.random_move(up_chance)
        labeller.take_turn(move, random_steering(stream) if steered else Steering(), recall=recall)
        if recall and move == UP and stream.random() < GAP_CHANCE:
            example.gaps[example.targets[-1].position + 2] = stream.below(LONGEST_GAP)
    if not steered:
        example.gates.clear()
    example.ids = labeller.rendering.ids[: example.targets[-1].position + 1]
    return example


def random_steering(stream: Stream) -> Steering:
    """Draw the signs of the steering vectors for one turn, which are either all 0 or each 1 or -1."""
    up = (0, 1, -1)[stream.weighted(STEERING_CHANCES)]
    called, fitting = (stream.below(2) * 2 - 1 for _ in range(2))
    return Steering(up, called, fitting) if up else Steering()


class _WalkLabeller:
    """Follows a walk, and labels its chat. `described` are the nodes on the way to what the query seeks."""

    def __init__(self, chat: ChatFormat, walk: RandomWalk, described: Sequence[int]) -> None:
        """Render the walk's opening, and start an empty example and records of positions."""
        self.example = WarmUpExample()
        self.rendering = chat.render(walk)
        self._walk, self._described = walk, described
        self._called = set[int]()
        self._shown_names = set[str]()
        # Token positions: of the calls into each node, of those and its name, and of the current name's end.
        self._calls_into = defaultdict[int, list[int]](list)
        self._visits = defaultdict[int, list[int]](list)
        self._here = list[int]()
        # Each token as a word without spaces, and the positions of each word.
        self._word = cache(lambda token: str(chat.tokenizer.decode([token])).strip())
        self._words = list[str]()
        self._positions_of = defaultdict[str, list[int]](list)

    def take_turn(self, action: int, steering: Steering, *, recall: bool) -> None:
        """Label the last result and the reply that makes this move, and then make the move.

        Without `recall`, it labels only the reply's tokens, and adds no facts or gates.
        """
        walk, turn, ids = self._walk, self.rendering.turns[-1], self.rendering.ids
        start = len(ids) - 1
        written = turn.calls[action]
        asked = self._asked_actions(steering, len(turn.calls))
        targets = [
            _token_target(turn.calls, written[:length], asked, start, steering)
            for length in range(len(written))
        ]
        self.example.targets += targets
        decisions = [target.position for target in targets if len(target.shares) > 1]
        if recall:
            for word in map(self._word, ids[len(self._words) :]):
                self._positions_of[word].append(len(self._words))
                self._words.append(word)
            entries = self._label_result(turn)
            children = walk.task.children(walk.node)
            is_exhausted = bool(children) and self._called.issuperset(children)
            gates = Gates(not children, bool(children), is_exhausted, bool(walk.task.query))
            self.example.gates |= {target.position: gates for target in targets}
            self._label_decisions(decisions, entries, gates)
            self._label_sources(turn.calls, written, asked, entries, start)

        walk.step(action)
        if action != UP:
            argument_end = max(start + 1 + len(written) - CLOSING_TOKENS, decisions[-1] + 2)
            argument = range(decisions[-1] + 1, argument_end)
            self._called.add(walk.node)
            self._visits[walk.node] += argument
            self._calls_into[walk.node] += argument
            if self._here and self._calls_hold_no_names():
                self.example.attention.append((argument[-1], AttentionPattern.HERE, self._here))

    def _asked_actions(self, steering: Steering, action_count: int) -> list[int]:
        """Return the actions that the steering asks for: none, up, or the entries that meet its demands.

        A demand that no entry meets is ignored.
        """
        if steering.up >= 0:
            return [UP] if steering.up else []
        asked = list(range(1, action_count))
        children = self._walk.task.children(self._walk.node)
        for sign, nodes in ((steering.called, self._called), (steering.fitting, self._described)):
            if sign and children:
                asked = [action for action in asked if (children[action - 1] in nodes) == (sign > 0)] or asked
        return asked

    def _label_result(self, turn: Turn) -> dict[int, range]:
        """Label the names in the last tool result, and return the positions of each entry, by its action.

        The labels say which names can be copied, whether each entry was called or fits the query, and where
        it was visited. It also notes where the current node's name stands.
        """
        walk, task, example = self._walk, self._walk.task, self.example
        entries, self._here = {}, []
        positions = range(len(self.rendering.ids) - len(turn.seen))
        for span in turn.label(turn.seen, len(walk.steps)):
            positions = range(positions.stop, positions.stop + len(span.tokens))
            if span.kind in ("name", "entry"):
                if span.text in self._shown_names:
                    example.copies += positions[:-1]
                self._shown_names.add(span.text)
            if span.kind == "name":
                self._here = [*positions[-2:], positions.stop]
                if walk.steps and walk.steps[-1].move.action != UP:
                    self._visits[walk.node] += positions
            if span.kind == "entry":
                index = task.child_names(walk.node).index(span.text)
                child = task.children(walk.node)[index]
                entries[index + 1] = positions
                example.facts += [(at, ProbedFact.WAS_CALLED, 0, child in self._called) for at in positions]
                if task.query:
                    example.facts.append((positions[-1], ProbedFact.FITS_QUERY, 0, child in self._described))
                if walk.steps:
                    example.attention.append((positions[-1], AttentionPattern.VISIT, [*self._visits[child]]))
        return entries

    def _label_decisions(self, decisions: list[int], entries: dict[int, range], gates: Gates) -> None:
        """Add the same probe facts and attention targets to the example at each position in `decisions`.

        The facts are whether the node is a dead end and all children were called; the targets are the called
        and the other entries. Nameless calls add a fact per child, and targets on earlier calls and the name.
        """
        children = self._walk.task.children(self._walk.node)
        facts = [(ProbedFact.IS_DEAD_END, 0, gates.is_dead_end)]
        attention: list[tuple[AttentionPattern, list[int]]] = []
        if children:
            facts.append((ProbedFact.ALL_WERE_CALLED, 0, gates.all_were_called))
        if children and self._calls_hold_no_names():
            for index, child in enumerate(children[:PROBED_CHILDREN]):
                facts.append((ProbedFact.NUMBER_WAS_CALLED, index, child in self._called))
            earlier_calls = [list(self._calls_into[child]) for child in children if child in self._called]
            attention += [(AttentionPattern.CALLS_HERE, call) for call in earlier_calls or [[]]]
            if self._here:
                attention.append((AttentionPattern.HERE, self._here))
        if entries or not children:
            called, others = list[int](), list[int]()
            for action, positions in entries.items():
                (called if children[action - 1] in self._called else others).extend(positions)
            attention += [(AttentionPattern.CALLED_ENTRIES, called), (AttentionPattern.OTHER_ENTRIES, others)]
        for position in decisions:
            self.example.facts += [(position, *fact) for fact in facts]
            self.example.attention += [(position, *target) for target in attention]

    def _label_sources(
        self, calls: Calls, written: Tokens, asked: list[int], entries: dict[int, range], start: int
    ) -> None:
        """Add attention targets from each token of a reply to where its next word can be copied from.

        Only alphabetic words count, and only of the calls that the steering asks for, if any is possible.
        Where a listing spells a word in other pieces than a call does, the whole entry stands for it.
        """
        for length in range(len(written) - CLOSING_TOKENS + 1):
            possible = [action for action, call in enumerate(calls) if call[:length] == written[:length]]
            sources = list[int]()
            for action in [action for action in possible if action in asked] or possible:
                word = self._word(calls[action][length])
                if not word.isalpha():
                    continue
                entry = entries.get(action)
                is_argument = any(call[: length + 1] != calls[action][: length + 1] for call in calls[1:])
                if entry and is_argument:
                    sources += [position for position in entry if self._words[position] == word] or entry
                elif length > 1:
                    sources += self._positions_of[word]
            if sources:
                self.example.attention.append((start + length, AttentionPattern.SOURCE, sources))

    def _calls_hold_no_names(self) -> bool:
        """Whether the interface calls a child by its number. It is tested at the root, which has entries."""
        view, calls = self._walk.view(0), self._walk.interface.calls
        return calls(view) == calls(view._replace(children=view.children[::-1]))


def _token_target(
    calls: Calls, prefix: Tokens, asked: Sequence[int], start: int, steering: Steering
) -> TokenTarget:
    """Return the target after `prefix`, in a reply that begins after position `start`.

    It has each possible next token's share of the calls, and the tokens that continue an `asked` action.
    """
    length = len(prefix)
    next_token = {action: call[length] for action, call in enumerate(calls) if call[:length] == prefix}
    shares = {token: count / len(next_token) for token, count in Counter(next_token.values()).items()}
    asked_tokens = {next_token[action] for action in asked if action in next_token}
    return TokenTarget(start + length, shares, asked_tokens, steering)
