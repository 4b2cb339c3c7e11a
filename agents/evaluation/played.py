"""An episode as an evaluation stores it: its moves and replies. All else follows from those and its task."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import NamedTuple, Self, TypedDict

from agents.evaluation.schema import Record
from tree_tasks.game.episode import Episode
from tree_tasks.game.horizon import Lifetime, lifetime
from tree_tasks.game.moves import Move, Observation, Outcome, Step
from tree_tasks.game.situations import Situation, situations_along
from tree_tasks.game.tasks import Task
from tree_tasks.interfaces import INTERFACES, usual_interface
from tree_tasks.interfaces.base import Interface, View
from tree_tasks.sources.benchmark import Cell
from tree_tasks.storage.files import FORMAT_VERSION

MAX_WORDED_NODES = 1500
"""In a larger tree, the words of a user's own code are not stored, and the usual ones stand in."""


class Slot(NamedTuple):
    """Which episode of a model this is, whatever command asks for it."""

    cell: Cell
    number: int


class Wording(TypedDict):
    """An episode's observations and calls, as places in a list that has each text once."""

    texts: list[str]
    observations: list[int]
    calls: list[int | None]


@dataclass(frozen=True)
class Played:
    """A line of transcripts.jsonl, with its task."""

    record: Record
    task: Task

    @classmethod
    def of(cls, episode: Episode, model: str, index: int, number: int) -> Self:
        steps, task = episode.steps, episode.task
        replies = [step.move.reply for step in steps]
        record: Record = {
            "format_version": FORMAT_VERSION,
            "model": model,
            "interface": episode.interface.name,
            "index": index,
            "number": number,
            "tree": task.tree_id,
            "goal": task.goal,
            "outcome": str(episode.outcome),
            "detail": episode.detail,
            "actions": [step.move.action for step in steps],
            "nodes": [step.node for step in steps],
            "errors": [step.error for step in steps] if any(step.error for step in steps) else None,
            "replies": replies if any(reply is not None for reply in replies) else None,
            "prompt_tokens": episode.prompt_tokens,
            "reply_tokens": episode.reply_tokens,
        }
        if task.query:
            record["query"] = task.query
        if task.group:
            record["task_group"] = task.group
        if episode.served_by:
            record["served_by"] = list(episode.served_by)
            record["cached_tokens"] = episode.cached_tokens
            record["reasoning_tokens"] = episode.reasoning_tokens
        if episode.canonical_replies is not None:
            record["canonical_replies"] = episode.canonical_replies
        is_built_in = type(episode) is Episode and episode.interface in INTERFACES.values()
        if not is_built_in and len(task.names) <= MAX_WORDED_NODES:  # A later report may lack that code.
            record.update(_wording(task, steps, episode.observations, episode.interface, 0))
        return cls(record, task)

    @property
    def model(self) -> str:
        return self.record["model"]

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.record["outcome"])

    @property
    def slot(self) -> Slot:
        return Slot(Cell.of(self.task), self.record["number"])

    @cached_property
    def steps(self) -> list[Step]:
        actions = self.record["actions"]
        nodes = self.record["nodes"]
        errors = self.record["errors"]
        return [
            Step(Move(action), node, Outcome(error) if error else None)
            for action, node, error in zip(actions, nodes, errors or [None] * len(nodes), strict=True)
        ]

    @property
    def lifetime(self) -> Lifetime:
        return lifetime(self.task, self.steps, self.record["outcome"])

    def decisions(self) -> Iterator[tuple[Situation, int | None]]:
        """Each move's situation and action."""
        return zip(situations_along(self.task, self.record["nodes"]), self.record["actions"], strict=False)

    @property
    def transcript(self) -> str:
        """Its observations and calls as one line. A reply that named no action stands for itself."""
        wording = self.wording()
        replies = self.record["replies"] or [None] * len(self.steps)
        texts, (first, *results) = wording["texts"], wording["observations"]
        parts = [texts[first]]
        for call, reply, result in zip(wording["calls"], replies, results, strict=True):
            parts += [reply or "" if call is None else texts[call], texts[result]]
        return " ".join(parts)

    def wording(self, start: int = 0) -> Wording:
        """From that turn on."""
        record, task = self.record, self.task
        if "texts" in record:
            return Wording(
                texts=record["texts"],
                observations=record["observations"][start:],
                calls=record["calls"][start:],
            )
        seen = list(map(Episode(task).observe, [0, *record["nodes"]]))
        interface = INTERFACES.get(record["interface"], usual_interface(has_query=bool(task.query)))
        return _wording(task, self.steps, seen, interface.for_task(task), start)


def _wording(
    task: Task, steps: Sequence[Step], seen: Sequence[Observation], interface: Interface, start: int
) -> Wording:
    places: dict[str, int] = {}
    view = cache(partial(View.at, task))

    def place(text: str) -> int:
        return places.setdefault(text, len(places))

    @cache
    def shown(node: int, observation: Observation, is_first: bool = False) -> int:
        return place(interface.observation(view(node, observation, is_first)))

    nodes = [0, *(step.node for step in steps)][start:]
    steps, seen = steps[start:], seen[start:]
    observations = [shown(nodes[0], seen[0], not start), *map(shown, nodes[1:], seen[1:])]
    calls = [
        None
        if step.move.action is None
        else place(str(interface.write(step.move.action, view(node, observation))))
        for step, node, observation in zip(steps, nodes, seen, strict=False)
    ]
    return Wording(texts=list(places), observations=observations, calls=calls)
