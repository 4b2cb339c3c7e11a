"""Probes: transcripts cut off at a decision, and counterfactuals that differ from them in one fact."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from agents.rendering.base import TrainedFormat
from agents.rendering.encoding import Span
from tree_tasks.errors import InputError, require_one_of
from tree_tasks.game.episode import DEAD_END, UP, Episode, Observation
from tree_tasks.game.streams import Stream

NEW, PARTLY_TRIED, EXHAUSTED = "new", "partly_tried", "exhausted"
SITUATIONS = (DEAD_END, NEW, PARTLY_TRIED, EXHAUSTED)
MIN_PROBES = 4


@dataclass(frozen=True, repr=False)
class Probe:
    format: TrainedFormat
    episode: Episode
    seen: tuple[Observation, ...]
    nodes: tuple[int, ...]
    actions: tuple[int, ...]
    """One fewer than observations: the next is the decision."""
    situation: str

    @cached_property
    def spans(self) -> list[Span]:
        return list(self.format.spans(self.episode, self.seen, self.actions))

    @property
    def ids(self) -> list[int]:
        return [token for span in self.spans for token in span.tokens]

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
        task, game = self.episode.task, type(self.episode)(self.episode.task)
        leaf = next(node for node, first in enumerate(task.first_child) if not first and node != task.goal)
        node, situation = (0, NEW) if self.situation == DEAD_END else (leaf, DEAD_END)
        now = self.seen[-1]._replace(status=game.observe(node).status)
        return replace(self, seen=(*self.seen[:-1], now), situation=situation)

    def with_move_changed(self, stream: Stream, *, here: bool) -> tuple["Probe", int, int]:
        """An earlier move goes to a child that was not tried here. Also returns the old child and the new."""
        turns = self.moves(here=here)
        turn = turns[stream.below(len(turns))]
        old, children = self.actions[turn], range(1, self.format.k + 1)
        others = [child for child in children if child != old and not (here and child in self.tried)]
        new = others[stream.below(len(others))]
        return replace(self, actions=(*self.actions[:turn], new, *self.actions[turn + 1 :])), old, new

    def with_child_freed(self, stream: Stream) -> tuple["Probe", int]:
        """One move out of this node repeats another, so its own child is left untried. Also returns that."""
        turns = self.moves(here=True)
        changed, copied = (turns[index] for index in stream.distinct(2, len(turns)))
        actions = (*self.actions[:changed], self.actions[copied], *self.actions[changed + 1 :])
        return replace(self, actions=actions), self.actions[changed]


LABELS: dict[str, Callable[[Probe], tuple[str, Sequence[int]]]] = {
    "earlier_moves": lambda probe: ("move", probe.moves(here=True)),
    "other_moves": lambda probe: ("move", probe.moves(here=False)),
    "current_status": lambda probe: ("status", [len(probe.actions)]),
    "same_status": lambda probe: (
        "status",
        [turn for turn, seen in enumerate(probe.seen) if seen.status == probe.seen[-1].status],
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
    actions, seen = tuple(step.move.action or UP for step in episode.steps), tuple(episode.observations)
    probes = []
    for turn, node in enumerate(nodes[:-1] if episode.outcome else nodes):
        situation = {0: NEW, episode.task.k: EXHAUSTED}.get(nodes[:turn].count(node), PARTLY_TRIED)
        situation = DEAD_END if episode.status(node) == DEAD_END else situation
        probes.append(Probe(format, episode, seen[: turn + 1], nodes[: turn + 1], actions[:turn], situation))
    return probes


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
