"""An evaluation's episodes on disk, which are also the record of what it has finished.

transcripts.jsonl has a line for each episode, and trees.jsonl one for each tree, however often it is played.
An episode is stored as its moves and replies. All else follows from those and its task.
"""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache, partial
from itertools import pairwise
from operator import itemgetter
from pathlib import Path
from typing import NotRequired, Self, TextIO, TypedDict, cast

from tree_tasks import Episode, InputError, Interface, Observation, Outcome, Task, View, task_record
from tree_tasks.game.deep_trees import DeepTask
from tree_tasks.game.episode import move_of, step_of
from tree_tasks.game.memory import ALL, Memory
from tree_tasks.game.mistakes import Lifetime, lifetime
from tree_tasks.game.moves import FORGET, UP, Step
from tree_tasks.interfaces import INTERFACES
from tree_tasks.sources.benchmark import Cell
from tree_tasks.sources.records import stored_tree
from tree_tasks.storage import migrations
from tree_tasks.storage.files import FORMAT_VERSION, JsonObject, check_version, well_formed

TRANSCRIPTS_FILE, TREES_FILE = EPISODE_FILES = ("transcripts.jsonl", "trees.jsonl")
LONG_GAME = 10_000
"""The line of a game with more steps leaves out `nodes`, and its `errors` read like "7 up_at_root"."""
MAX_WORDED_NODES = 1500
"""In a larger tree, the words of a user's own code are not stored, and the usual ones stand in."""
RIGHT_CHOICE, WRONG_CHOICE, RECOVERY = "right first choice", "wrong first choice", "recovery"


class EpisodeRecord(TypedDict):
    """A line of transcripts.jsonl. The lists have an entry a step."""

    format_version: int
    model: str
    interface: str
    index: int
    """The task's place in the command that played it."""
    number: int
    """Its place among the tasks of its row."""
    tree: str
    """The `id` of a line of trees.jsonl."""
    goal: int
    query: NotRequired[str]
    task_group: NotRequired[str]
    memory: NotRequired[str]
    lenient: NotRequired[bool]
    outcome: str
    detail: str | None
    actions: list[int | None]
    nodes: list[int]
    errors: list[str | None] | None
    replies: list[str | None] | None
    reasoning: NotRequired[list[str]]
    texts: NotRequired[list[str]]
    observations: NotRequired[list[int]]
    calls: NotRequired[list[int | None]]
    """These two are places in `texts`. All three are kept only where the user's code made the texts."""
    prompt_tokens: int
    reply_tokens: int
    cached_tokens: NotRequired[int]
    reasoning_tokens: NotRequired[int]
    served_by: NotRequired[list[str]]
    canonical_replies: NotRequired[int]


class Wording(TypedDict):
    """An episode's observations and calls, as places in a list that has each text once."""

    texts: list[str]
    observations: list[int]
    calls: list[int | None]


@dataclass(frozen=True)
class StoredEpisode:
    """A line of transcripts.jsonl, with its task."""

    record: EpisodeRecord
    task: Task

    @classmethod
    def of(cls, episode: Episode, model: str, index: int, number: int) -> Self:
        """Return the record of an episode that has ended, with its texts too if the user's code made them.

        `index` is its task's position in the command, and `number` that among the tasks of its kind of tree.
        """
        steps, task = episode.steps, episode.task
        replies = [step.move.reply for step in steps]
        errors: list[str | None] = [step.error for step in steps]
        record: EpisodeRecord = {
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
            "errors": errors if any(errors) else None,
            "replies": replies if any(reply is not None for reply in replies) else None,
            "prompt_tokens": episode.prompt_tokens,
            "reply_tokens": episode.reply_tokens,
        }
        if task.query:
            record["query"] = task.query
        if task.group:
            record["task_group"] = task.group
        if episode.memory.kind != ALL:
            record["memory"] = str(episode.memory)
        if episode.lenient:
            record["lenient"] = True
        if any(step.move.reasoning for step in steps):
            record["reasoning"] = [step.move.reasoning for step in steps]
        if episode.served_by:
            record["served_by"] = list(episode.served_by)
            record["cached_tokens"] = episode.cached_tokens
            record["reasoning_tokens"] = episode.reasoning_tokens
        if episode.canonical_replies is not None:
            record["canonical_replies"] = episode.canonical_replies
        is_built_in = type(episode) is Episode and episode.plain_interface in INTERFACES.values()
        if not is_built_in and len(task.names) <= MAX_WORDED_NODES:  # A later report may lack that code.
            record.update(cls(record, task)._worded(dict(enumerate(episode.observations)), episode.interface))
        return cls(record, task)

    @property
    def model(self) -> str:
        return self.record["model"]

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.record["outcome"])

    @property
    def place(self) -> tuple[Cell, int]:
        """Its kind of tree and its number there, which identify it whatever command asks for it."""
        return Cell.of(self.task, str(self.memory)), self.record["number"]

    @property
    def memory(self) -> Memory:
        return Memory.of(self.record.get("memory", ALL))

    @property
    def lenient(self) -> bool:
        """Whether it was played under today's lenient rules."""
        return self.record.get("lenient", False)

    @property
    def actions(self) -> int:
        """How many of its steps count as actions."""
        return sum(step.is_action(self.lenient) for step in self.steps)

    @cached_property
    def path(self) -> list[int]:
        """The node at which each step was made, and then the one after the last."""
        return [0, *self.record["nodes"]]

    @cached_property
    def steps(self) -> list[Step]:
        """Its steps, without the replies."""
        record = self.record
        errors = record["errors"] or [None] * len(record["nodes"])
        return [
            step_of(move_of(action), node, Outcome(error) if error else None)
            for action, node, error in zip(record["actions"], record["nodes"], errors, strict=True)
        ]

    @property
    def replies(self) -> Sequence[str | None]:
        """What the model wrote at each step, or None where it only chose an action."""
        return self.record["replies"] or [None] * len(self.steps)

    @property
    def lifetime(self) -> Lifetime:
        """The number of actions up to its first mistake, and that mistake."""
        return lifetime(self.task, self.steps, self.outcome, lenient=self.lenient)

    def choices(self) -> Iterator[tuple[int, str]]:
        """Yield the turn and kind of the first move at each fork on the way to a query's goal.

        After a wrong one, the move that takes the right child of that fork is a `RECOVERY`.
        """
        task, strayed = self.task, set()
        if not task.query:
            return
        onward = {node: child for node, child in pairwise(task.path_to(task.goal)) if task.count(node) > 1}
        for turn, (node, step) in enumerate(zip(self.path, self.steps, strict=False)):
            if step.node == onward.get(node):
                del onward[node]
                yield turn, RECOVERY if node in strayed else RIGHT_CHOICE
            elif node in onward and node not in strayed and step.is_action(self.lenient):
                strayed.add(node)
                yield turn, WRONG_CHOICE

    @property
    def transcript(self) -> str:
        """Its calls and their results as one line. A reply that named no action stands for itself."""
        wording = self.wording(range(len(self.path)))
        texts, (first, *results) = wording["texts"], wording["observations"]
        parts = [texts[first]]
        for call, reply, step, result in zip(
            wording["calls"], self.replies, self.steps, results, strict=True
        ):
            parts.append((reply or "") if call is None else texts[call])
            if step.error:
                parts.append(f"error: {Interface.refusals[step.error]}.")
            parts.append(texts[result])
        return " ".join(parts)

    def wording(self, turns: Sequence[int]) -> Wording:
        """Return the observations and calls of these turns, which end with the game's last observation.

        Stored texts are used if there are any. Otherwise they are made anew in its interface or, if that is
        not built in, in the usual one.
        """
        record, task = self.record, self.task
        if "texts" in record:
            return Wording(
                texts=record["texts"],
                observations=[record["observations"][turn] for turn in turns],
                calls=[record["calls"][turn] for turn in turns[:-1]],
            )
        episode = Episode(task, interface=INTERFACES.get(record["interface"]), memory=self.memory)
        return self._worded({turn: episode.observe(self.path[turn]) for turn in turns}, episode.interface)

    def _worded(self, seen: Mapping[int, Observation], interface: Interface) -> Wording:
        """Put turns into an interface's words. `seen` has their observations, and ends with the last one."""
        places: dict[str, int] = {}
        view_at = cache(partial(View.at, self.task))  # Nodes can be wide.
        observation = cache(interface.observation)

        def place_of(text: str) -> int:
            return places.setdefault(text, len(places))

        views = [view_at(self.path[turn], seen[turn], turn == 0) for turn in seen]
        actions = [self.record["actions"][turn] for turn in list(seen)[:-1]]
        observations = [place_of(observation(view)) for view in views]
        calls = [
            None if action is None else place_of(str(interface.write(action, view)))
            for action, view in zip(actions, views, strict=False)
        ]
        return Wording(texts=list(places), observations=observations, calls=calls)


def write_episodes(folder: Path, episodes: Iterable[StoredEpisode]) -> None:
    """Append each episode to the folder's files as it comes. A tree is on disk before any line about it."""
    known_trees = set(_tree_offsets(folder))
    with (
        (folder / TRANSCRIPTS_FILE).open("a", encoding="utf-8") as transcripts,
        (folder / TREES_FILE).open("a", encoding="utf-8") as trees,
    ):
        for episode in episodes:
            if (tree := episode.record["tree"]) not in known_trees:
                known_trees.add(tree)
                _write_line(trees, {"id": tree, **_tree_line(episode.task)})
            _write_line(transcripts, _packed(episode.record))


def _tree_line(task: Task) -> JsonObject:
    """Return a task's tree for trees.jsonl, without its goal. A deep one is only its seed and settings."""
    if isinstance(task, DeepTask):
        return {"name_seed": task.name_seed, "depth": task.depth, "k": task.k, "goal_prior": task.goal_prior}
    return {key: value for key, value in task_record(task.with_goal(0)).items() if key != "goal"}


def _tree_of_line(line: JsonObject) -> Task:
    """Return the tree that `_tree_line` stored."""
    if "name_seed" in line:
        return DeepTask.of(
            line["name_seed"], line["depth"], line["k"], 0, tuple(line["goal_prior"] or ()) or None
        )
    return stored_tree(line)


def _packed(record: EpisodeRecord) -> Mapping[str, object]:
    """Return the record as it is stored: unchanged, unless it has over `LONG_GAME` steps and no `texts`.

    Then `nodes` is None, and `errors` lists only those that occurred, each after its turn.
    """
    if len(record["actions"]) <= LONG_GAME or "texts" in record:
        return record
    errors = [f"{turn} {error}" for turn, error in enumerate(record["errors"] or ()) if error]
    return {**record, "nodes": None, "errors": errors}


def _unpacked(line: JsonObject, task: Task) -> EpisodeRecord:
    """Return the record in a line. Where a long game's nodes were left out, walk its moves again."""
    if line["nodes"] is None:
        error_at = dict(map(str.split, line["errors"]))
        errors = [error_at.get(str(turn)) for turn in range(len(line["actions"]))]
        node, nodes = 0, []
        for action, error in zip(line["actions"], errors, strict=True):
            if not error and action != FORGET:
                node = task.parents[node] if action == UP else task.first_child[node] + action - 1
            nodes.append(node)
        line |= {"nodes": nodes, "errors": errors if any(errors) else None}
    return cast(EpisodeRecord, line)


def read_episodes(
    folder: str | os.PathLike[str], planned: Callable[[], Iterable[tuple[tuple[Cell, int], Task]]] = tuple
) -> Iterator[StoredEpisode]:
    """Yield every episode of an evaluation, with its `record`, `task` and `transcript`.

    `planned` gives the tasks of a command that continues the folder, each after its place. They stand in
    for lost lines of trees.jsonl, and number the episodes of format 1.
    """
    folder = Path(folder).expanduser()
    offsets = _tree_offsets(folder)

    planned_trees = cache(lambda: {task.tree_id: task for _, task in planned()})

    @lru_cache(maxsize=64)
    def tree_of(tree: str) -> Task:
        if tree not in offsets:
            if tree in planned_trees():
                return planned_trees()[tree]
            raise InputError(f"{folder / TREES_FILE} lacks a tree; the command that played it restores it.")
        with (folder / TREES_FILE).open("rb") as file:
            file.seek(offsets[tree])
            return _tree_of_line(json.loads(file.readline()))

    interfaces = migrations.interfaces(folder)

    @cache
    def numbers() -> dict[int, int]:
        lines = (line for _, line in _lines(folder / TRANSCRIPTS_FILE, "outcome"))
        by_index = dict(enumerate((task.names, number) for (_, number), task in planned()))
        return migrations.episode_numbers(lines, by_index)

    for _, line in _lines(folder / TRANSCRIPTS_FILE, "model", "index", "outcome"):
        record, own_task = migrations.episode(line, interfaces)
        tree = stored_tree(own_task) if own_task else tree_of(record["tree"])
        if own_task:
            record |= {"tree": tree.tree_id, "goal": tree.labels.index(own_task["goal"])}
        if "number" not in record:
            record["number"] = numbers()[record["index"]]
        task = tree.with_goal(record["goal"], record.get("query"), record.get("task_group"))
        yield StoredEpisode(_unpacked(record, task), task)


def _tree_offsets(folder: Path) -> dict[str, int]:
    """Return where in trees.jsonl each tree's line begins, by its id."""
    return {line["id"]: offset for offset, line in _lines(folder / TREES_FILE, "id")}


def _lines(path: Path, *keys: str) -> Iterator[tuple[int, JsonObject]]:
    """Yield the byte offset and content of each line of a JSONL file, or nothing if there is no such file.

    A line that is no JSON or lacks one of the `keys` raises `InputError`, unless it is the last, which is
    skipped as torn. Each line's format version is checked too.
    """
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, text in enumerate(file, 1):
            if not text.strip():
                continue
            try:
                line = json.loads(text)
                itemgetter(*keys)(line)
            except (ValueError, TypeError, KeyError):
                if not file.read(1):
                    return
                raise InputError(
                    f"{path} line {number} is damaged; delete it, and repeat the command that wrote it."
                ) from None
            check_version(line, f"{path} line {number}")
            yield file.tell() - len(text), line


def _write_line(file: TextIO, line: Mapping[str, object]) -> None:
    """Write one line of JSON and flush it, with any lone surrogate replaced."""
    text = json.dumps(line, separators=(",", ":"))
    if "\\ud" in text:
        text = well_formed(json.dumps(line, separators=(",", ":"), ensure_ascii=False))
    file.write(text + "\n")
    file.flush()
