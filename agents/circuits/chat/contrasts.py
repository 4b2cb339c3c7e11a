"""For each role, decisions beside a counterfactual that differs in its fact and is rendered again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple, TypeVar

from agents.circuits.chat.reading import Contrast
from agents.circuits.probes import MIN_PROBES, NEW, PARTLY_TRIED, Probe, decisions
from agents.circuits.roles import FAILURE, HISTORY
from agents.decoding.decoder import common_length
from agents.rendering.base import Tokens, TrainedFormat
from tree_tasks.errors import InputError
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import UP
from tree_tasks.game.searchers import randomized_dfs
from tree_tasks.game.streams import Stream
from tree_tasks.game.tasks import Task, TaskFamily
from tree_tasks.game.variants import Environment
from tree_tasks.interfaces import UPDOWN, VARIED, Interface
from tree_tasks.sources.cuts import sampled, subtree
from tree_tasks.sources.transfer import with_words

RANKING = "ranking"
MOST_MOVES = 10
"""A probe is cut from a game's first moves, since its cost grows with its length."""
PURPOSES = ("selection", "confirmation", "plays", "example")
BLOCK, TRIES = 1_000_000, 20
T = TypeVar("T")


class Choice(NamedTuple):
    """A node with its children as leaves, and two queries for them. A third query fits none."""

    tree: Task
    first: tuple[int, str]
    second: tuple[int, str]
    unrelated: str


class Blinded(NamedTuple):
    """The counterfactual has no history and an unrelated query. The options are the entries."""

    first_choice: Contrast
    after_failing: Contrast
    """Its first option is the entry that fits the query, which has turned out a dead end."""


@dataclass(frozen=True)
class Contrasts:
    format: TrainedFormat
    interface: Interface
    family: TaskFamily
    environment: Environment
    seed: int
    sought: Sequence[Task] = ()
    """Tasks with queries, from which the choices are made."""

    def game(self, purpose: str, index: int) -> Episode:
        """Each purpose has games of its own."""
        index += BLOCK * (1 + PURPOSES.index(purpose))
        task = self.family.task(self.seed, index, "validation")
        task = task if self.interface in (UPDOWN, VARIED) else with_words(task)
        return self.environment(task, Stream("analysis", self.seed, index)).default_to(self.interface)

    def of(self, role: str, size: int, purpose: str) -> list[Contrast]:
        """No two come from one game."""
        made = {HISTORY: self._history, FAILURE: self._failure, RANKING: self._ranking}[role](purpose)
        return _first(size, made, role)

    def blinded(self, size: int) -> list[Blinded]:
        return _first(size, self._blinded(), RANKING)

    def _history(self, purpose: str) -> Iterator[Contrast | None]:
        for probe in self._probes(purpose, PARTLY_TRIED):
            other, tried, untried = probe.with_move_changed(probe.episode.stream, here=True)
            yield _contrast(probe, other, [untried, tried])

    def _failure(self, purpose: str) -> Iterator[Contrast | None]:
        for inner in self._probes(purpose, NEW):
            leaf = inner.with_status_flipped()
            yield _contrast(leaf, inner, [UP], rivals=inner.rendering.calls[1:] + leaf.rendering.calls[1:])

    def _ranking(self, purpose: str) -> Iterator[Contrast | None]:
        for tree, first, second, _ in self._choices(purpose):
            probe = self._asked(tree, first[1])
            yield _contrast(probe, _with_query(probe, second[1]), [first[0], second[0]])

    def _blinded(self) -> Iterator[Blinded | None]:
        for tree, (fitting, query), _, unrelated in self._choices("plays"):
            start, returned = self._asked(tree, query), self._asked(tree, query, fitting, UP)
            actions = [fitting, *(child for child in tree.children(0) if child != fitting)]
            blank = _with_query(start, unrelated)
            first, again = _contrast(start, blank, actions), _contrast(returned, blank, actions)
            yield Blinded(first, again) if first and again else None

    def _probes(self, purpose: str, situation: str) -> Iterator[Probe]:
        for index in range(BLOCK):
            game = self.game(purpose, index)
            while not game.outcome and len(game.steps) < MOST_MOVES:
                game.step(randomized_dfs(game))
            # The root is a dead end in no game, but in trees of depth 1 there is no other new node.
            later = decisions(self.format, game)[self.family.depth > 1 :]
            if fitting := [probe for probe in later if probe.situation == situation]:
                yield fitting[game.stream.below(len(fitting))]

    def _asked(self, tree: Task, query: str, *actions: int) -> Probe:
        game = self.environment(tree.with_goal(-1, query)).default_to(self.interface)
        for action in actions:
            game.step(action)
        return decisions(self.format, game)[-1]

    def _choices(self, purpose: str) -> Iterator[Choice]:
        """Each node gives one, and serves one purpose."""
        k = self.family.k
        by_parent: dict[tuple[str, int], dict[int, Task]] = {}
        for task in self.sought:
            by_parent.setdefault((task.tree_id, task.parents[task.goal]), {})[task.goal] = task
        groups = [list(tasks.values()) for tasks in by_parent.values() if len(tasks) > 1]
        groups = [tasks for tasks in groups if tasks[0].count(tasks[0].parents[tasks[0].goal]) >= k]
        stream = Stream("choices", self.seed)
        order = stream.distinct(len(groups), len(groups))
        for place in range(PURPOSES.index(purpose), len(order), 3):
            tasks = groups[order[place]]
            first, second = (tasks[index] for index in stream.distinct(2, len(tasks)))
            parent = first.parents[first.goal]
            others = [child for child in first.children(parent) if child not in (first.goal, second.goal)]
            kept = [first.goal, second.goal, *sampled(others, k - 2, stream)]
            tree, nodes = subtree(first, parent, {parent: kept}, k)
            asked = ((nodes.index(task.goal), str(task.query)) for task in (first, second))
            yield Choice(tree, next(asked), next(asked), str(groups[order[place - 1]][0].query))


def _first(size: int, made: Iterator[T | None], role: str) -> list[T]:
    found = list(islice(filter(None, islice(made, TRIES * size)), size))
    if len(found) < min(size, MIN_PROBES):
        raise InputError(
            f"too few decisions can show the role {role}; it needs nodes with k children, of which two "
            f"have {'queries' if role == RANKING else 'calls that part at one token'}."
        )
    return found


def _with_query(probe: Probe, query: str) -> Probe:
    return replace(probe, views=(probe.views[0]._replace(query=query), *probe.views[1:]))


def _contrast(
    probe: Probe, other: Probe, actions: Sequence[int], rivals: Sequence[Tokens] = ()
) -> Contrast | None:
    """The decision is read where the calls of these actions part, or the first from its last rival.

    None unless they all part at one token.
    """
    calls = [probe.rendering.calls[action] for action in actions]
    stem = calls[0][: max(common_length(calls[0], call) for call in (*calls[1:], *rivals))]
    if any(call[: len(stem)] != stem for call in calls):
        return None
    if len(set(options := tuple(call[len(stem)] for call in calls))) < len(calls):
        return None
    real, changed = tuple(probe.ids), tuple(other.ids)
    alike = min(common_length(real[::-1], changed[::-1]), len(probe.rendering.turns[-1].seen))
    alike = min(alike, len(real) - 1, len(changed) - 1)
    cut = len(real) - alike
    if not (tail := real[cut:] + stem):
        raise InputError("the transcript has no token between a result and the decision; use a chat agent.")
    return Contrast(real[:cut], changed[: len(changed) - alike], tail, options)
