"""Probes: transcripts cut off at a decision, and counterfactuals that differ from them in one word."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from agents.formats.compact import CompactFormat
from tree_tasks.errors import InputError
from tree_tasks.rules import DEAD_END, OPEN, Episode
from tree_tasks.streams import Stream
from tree_tasks.text import action_text

NEW, PARTLY_TRIED, EXHAUSTED = "new", "partly_tried", "exhausted"
SITUATIONS = (DEAD_END, NEW, PARTLY_TRIED, EXHAUSTED)
MIN_PROBES = 4


class Word(NamedTuple):
    kind: str
    """`start` (the first token), `rules`, `status`, `name` or `move`."""
    text: str
    node: int
    """The node described, or the node that the move left."""
    tokens: tuple[int, ...]


@dataclass(frozen=True)
class Probe:
    words: tuple[Word, ...]
    situation: str
    tried: tuple[int, ...]
    other_status: str
    """What a node of the other sort, inner or leaf, shows on a first visit."""

    @property
    def ids(self) -> list[int]:
        return [token for word in self.words for token in word.tokens]

    def earlier_moves(self) -> list[int]:
        """The indices of the words that are moves out of the current node."""
        here = self.words[-1].node
        return [index for index, word in enumerate(self.words) if word.kind == "move" and word.node == here]

    def same_status(self) -> list[int]:
        status = self.words[-2].text
        return [
            index for index, word in enumerate(self.words) if word.kind == "status" and word.text == status
        ]

    def with_word(self, index: int, text: str, compact: CompactFormat) -> "Probe":
        words = list(self.words)
        words[index] = words[index]._replace(text=text, tokens=compact.word(text))
        return replace(self, words=tuple(words))


def decisions(compact: CompactFormat, episode: Episode) -> list[Probe]:
    """A probe for every decision of a finished, strict episode."""
    task, prefix, aliases = episode.task, tuple(compact.prefix), compact.aliases(episode.task)
    leaf = next(node for node, first in enumerate(task.first_child) if not first and node != task.goal)
    other = {OPEN: type(episode)(task).observe(leaf).status, DEAD_END: episode.observations[0].status}
    words = [Word("start", "[start]", -1, prefix[:1]), Word("rules", "[rules]", -1, prefix[1:])]
    tried: dict[int, tuple[int, ...]] = {}
    probes, node = [], 0
    for step, seen in zip(episode.steps, episode.observations, strict=False):
        status, done = episode.status(node), tried.get(node, ())
        words += [
            Word(kind, text, node, compact.word(text))
            for kind, text in (("status", seen.status), ("name", aliases.get(seen.name, seen.name)))
        ]
        situation = (
            DEAD_END
            if status == DEAD_END
            else {0: NEW, episode.task.k: EXHAUSTED}.get(len(done), PARTLY_TRIED)
        )
        probes.append(Probe(tuple(words), situation, done, other[status]))
        action = step.move.action or 0
        words.append(Word("move", action_text(action), node, compact.actions[action]))
        tried[node], node = (*done, action), step.node
    return probes


def draw_probes(
    compact: CompactFormat, episodes: Sequence[Episode], count: int, stream: Stream
) -> tuple[list[Probe], list[float]]:
    """Up to `count` probes of each situation, each from an episode of its own, so they are independent.

    The weights undo this balancing: they sum to 1 and follow how often each situation arises.
    """
    chosen: dict[str, list[Probe]] = {situation: [] for situation in SITUATIONS}
    frequency: Counter[str] = Counter()
    for episode in episodes:
        probes = decisions(compact, episode)
        frequency.update(probe.situation for probe in probes)
        wanted = [
            s
            for s in reversed(SITUATIONS)
            if len(chosen[s]) < count and any(p.situation == s for p in probes)
        ]
        if wanted:
            situation = min(wanted, key=lambda s: len(chosen[s]))
            fitting = [probe for probe in probes if probe.situation == situation]
            chosen[situation].append(fitting[stream.below(len(fitting))])
    if len(chosen[EXHAUSTED]) < MIN_PROBES:  # Trees of depth 1 have none.
        del chosen[EXHAUSTED]
    size = min(map(len, chosen.values()))
    if size < MIN_PROBES:
        raise InputError("the episodes hold too few decisions to analyse; raise probes or depth.")
    drawn = [probe for probes in chosen.values() for probe in probes[:size]]
    total = sum(frequency[probe.situation] for probe in drawn)
    return drawn, [frequency[probe.situation] / total for probe in drawn]


def counterfactual(probe: Probe, compact: CompactFormat, stream: Stream) -> tuple[Probe, int, int]:
    """The probe with one fact changed, and the two children swapped if that fact is a move.

    At a partly tried node, one tried child becomes an untried one. Elsewhere the status flips.
    """
    if probe.situation != PARTLY_TRIED:
        return probe.with_word(-2, probe.other_status, compact), 0, 0
    untried = [child for child in range(1, compact.k + 1) if child not in probe.tried]
    which, taken = stream.below(len(probe.tried)), untried[stream.below(len(untried))]
    return (
        probe.with_word(probe.earlier_moves()[which], action_text(taken), compact),
        probe.tried[which],
        taken,
    )
