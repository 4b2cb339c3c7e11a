"""Probes: transcripts cut off at a decision, and counterfactuals that differ from them in one fact."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from agents.circuits.names import with_new_children
from agents.policies.action_trie import ActionTrie
from agents.rendering.base import Rendering, Span, TrainedFormat
from tree_tasks.errors import InputError, require_one_of
from tree_tasks.game.episode import Episode, Rules
from tree_tasks.game.moves import UP, Move, Observation, Step
from tree_tasks.game.situations import Situation, situations_along
from tree_tasks.game.streams import Stream
from tree_tasks.interfaces.base import Interface, View

NEW, PARTLY_TRIED, EXHAUSTED = Situation.NEW, Situation.PARTLY_TRIED, Situation.EXHAUSTED
SITUATIONS = tuple(map(str, Situation))
MIN_PROBES = 4


@dataclass(frozen=True, repr=False)
class Probe:
    """A `Transcript` up to a decision. A counterfactual has other views or actions, and is rendered anew."""

    format: TrainedFormat
    episode: Episode
    views: tuple[View, ...]
    nodes: tuple[int, ...]
    actions: tuple[int, ...]
    """One fewer than views: the next is the decision."""
    situation: Situation

    @property
    def rules(self) -> Rules:
        return self.episode.rules

    @property
    def interface(self) -> Interface:
        return self.episode.interface

    @property
    def node_names(self) -> Sequence[str]:
        return self.episode.node_names

    @cached_property
    def steps(self) -> list[Step]:
        return [
            Step(Move(action), node, None) for action, node in zip(self.actions, self.nodes[1:], strict=True)
        ]

    @cached_property
    def observations(self) -> list[Observation]:
        return [Observation(view.status, view.label) for view in self.views]

    def view(self, turn: int = -1) -> View:
        return self.views[turn]

    @cached_property
    def rendering(self) -> Rendering:
        return self.format.render(self)

    @cached_property
    def spans(self) -> list[Span]:
        return self.rendering.spans

    @property
    def ids(self) -> list[int]:
        return self.rendering.ids

    @property
    def tried(self) -> list[int]:
        return [self.actions[turn] for turn in self.moves(here=True)]

    def __repr__(self) -> str:
        words = (span.text for span in self.spans if span.kind not in ("start", "rules", "template"))
        return f"Probe({' '.join(words)})"

    def moves(self, *, here: bool) -> list[int]:
        """The turns of the moves out of the current node, or of the moves down from any other."""
        return [
            turn
            for turn, action in enumerate(self.actions)
            if (self.nodes[turn] == self.nodes[-1]) == here and (here or action != UP)
        ]

    def labelled(self, label: str) -> list[int]:
        """The indices of the spans with that label."""
        require_one_of(tuple(LABELS), label=label)
        kind, turns = LABELS[label](self)
        return [index for index, span in enumerate(self.spans) if span.holds(kind, turns)]

    def with_status_flipped(self) -> "Probe":
        """A dead end as a new inner node, or the other way round."""
        task = self.episode.task
        view = self.views[-1]
        fresh = type(self.episode)(task)
        if self.situation is NEW:
            leaf = next(node for node in task.leaves if node != task.goal)
            view = view._replace(
                status=fresh.observe(leaf).status, children=(), siblings=view.siblings or view.children
            )
            return replace(self, views=(*self.views[:-1], view), situation=Situation.DEAD_END)
        view = view._replace(status=fresh.observe(0).status)
        shape = ActionTrie(self.rendering.calls).paths
        view = with_new_children(
            view,
            lambda other: ActionTrie(self.format.calls(self.interface, other)).paths == shape,
            task.names,
        )
        return replace(self, views=(*self.views[:-1], view), situation=NEW)

    def with_move_changed(self, stream: Stream, *, here: bool) -> tuple["Probe", int, int]:
        """An earlier move goes to a child that was not tried here. Also returns the old child and the new."""
        turns = self.moves(here=here)
        turn = turns[stream.below(len(turns))]
        old = self.actions[turn]
        children = range(1, len(self.views[turn].children) + 1)
        others = [child for child in children if child != old and not (here and child in self.tried)]
        new = others[stream.below(len(others))]
        return self._with_action(turn, new), old, new

    def with_child_freed(self, stream: Stream) -> tuple["Probe", int]:
        """One move out of this node repeats another, so its own child is left untried. Also returns that."""
        turns = self.moves(here=True)
        changed, copied = (turns[index] for index in stream.distinct(2, len(turns)))
        return self._with_action(changed, self.actions[copied]), self.actions[changed]

    def _with_action(self, turn: int, action: int) -> "Probe":
        """All that followed stays. Where children were listed, the place takes the name of the new entry."""
        actions, views = list(self.actions), list(self.views)
        actions[turn] = action
        if any(span.kind == "entry" for span in self.spans):
            name = views[turn].children[action - 1]
            level = len(views[turn].ancestors) + 1
            for later in takewhile(lambda at: len(views[at].ancestors) >= level, range(turn + 1, len(views))):
                path = [*views[later].ancestors, views[later].name]
                path[level] = name
                views[later] = views[later]._replace(ancestors=tuple(path[:-1]), name=path[-1])
        return replace(self, actions=tuple(actions), views=tuple(views))


LABELS: dict[str, Callable[[Probe], tuple[str, Sequence[int]]]] = {
    "earlier_moves": lambda probe: ("move", probe.moves(here=True)),
    "other_moves": lambda probe: ("move", probe.moves(here=False)),
    "current_status": lambda probe: ("status", [len(probe.actions)]),
    "same_status": lambda probe: (
        "status",
        [turn for turn, view in enumerate(probe.views) if view.status == probe.views[-1].status],
    ),
    "current_name": lambda probe: ("name", [len(probe.actions)]),
    "same_name": lambda probe: (
        "name",
        [turn for turn, node in enumerate(probe.nodes) if node == probe.nodes[-1]],
    ),
    "first_token": lambda _: ("start", [-1]),
    "rules": lambda _: ("rules", [-1]),
}


def decisions(format: TrainedFormat, episode: Episode) -> list[Probe]:
    """A probe for every decision of a strict episode, with the coming one if it has not ended."""
    nodes = (0, *(step.node for step in episode.steps))
    actions = tuple(step.move.action or UP for step in episode.steps)
    views = tuple(map(episode.view, range(len(nodes))))
    situations = list(situations_along(episode.task, nodes[1:]))
    return [
        Probe(format, episode, views[: turn + 1], nodes[: turn + 1], actions[:turn], situation)
        for turn, situation in enumerate(situations[:-1] if episode.outcome else situations)
    ]


def draw_probes(
    games: Sequence[Sequence[Probe]], situations: Sequence[str], count: int, stream: Stream
) -> list[Probe]:
    """As many of each situation, up to `count`. No two of one situation come from the same game."""
    drawn = []
    for situation in situations:
        fitting = ([probe for probe in game if probe.situation == situation] for game in games)
        drawn.append([probes[stream.below(len(probes))] for probes in fitting if probes][:count])
    if EXHAUSTED in situations[1:] and len(drawn[situations.index(EXHAUSTED)]) < MIN_PROBES:
        del drawn[situations.index(EXHAUSTED)]  # Trees of depth 1 have none.
    if (size := min(map(len, drawn))) < min(MIN_PROBES, count):
        raise InputError("the episodes hold too few decisions to analyse; raise probes or depth.")
    return [probe for probes in drawn for probe in probes[:size]]


def natural_weights(games: Sequence[Sequence[Probe]], probes: Sequence[Probe]) -> list[float]:
    """They undo the balancing: they sum to 1, and follow how often each situation arises."""
    frequency = Counter(probe.situation for game in games for probe in game)
    total = sum(frequency[probe.situation] for probe in probes)
    return [frequency[probe.situation] / total for probe in probes]
