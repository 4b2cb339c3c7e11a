"""The episodes that a report replays, and the page's data for each."""

from collections import Counter
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import NamedTuple

from agents.evaluation.transcripts import RECOVERY, RIGHT_CHOICE, StoredEpisode
from tree_tasks.game.memory import ALL, OWN, memory_use
from tree_tasks.game.mistakes import cause_of_loss, mistakes
from tree_tasks.game.moves import WON
from tree_tasks.game.tasks import GOAL_LEFT_OUT
from tree_tasks.sources.benchmark import Cell
from tree_tasks.storage.files import JsonObject

END_STEPS, LEAD_UP_STEPS, MARKS_PER_EVENT = 250, 10, 100
"""A replay has the steps at both ends of its game, and those that lead up to each event's first marks."""
MOST_CHARACTERS = 2000
"""Of a longer text, both ends are shown."""
DRAWN_NODES, DRAWN_NAME = 130, 8
"""A larger tree, or one with a longer name, is shown as an outline."""
MOST_LISTED = 8
"""Of a node with more children, an outline lists only those on the way to the agent or the goal."""
MISTAKE, WARNING = "mistake", "warning"


class Mark(NamedTuple):
    """A step at which something happened that a table counts."""

    turn: int
    style: str
    """`MISTAKE`, `WARNING` or `RECOVERY`."""
    event: str


def choose_replays(
    episodes: Iterable[StoredEpisode], rows: Mapping[tuple[str, Cell], str]
) -> list[JsonObject]:
    """Return the replay of each row's first task with each ending, and with each event when won and lost.

    `rows` has each row's label, by its model and kind of tree. No episode is kept, since one can be huge.
    """
    chosen: dict[object, tuple[tuple[int, int], JsonObject]] = {}
    for episode in episodes:
        cell, number = episode.place
        if (row := (episode.model, cell)) not in rows:
            continue
        place, marks = (list(rows).index(row), number), _marks(episode)
        keys = {(row, mark.event, episode.outcome in WON) for mark in marks}
        # A full memory counts as a first mistake only in a game without another.
        keys.add((row, episode.outcome, any(mark.style == MISTAKE for mark in marks)))
        if earliest := [key for key in keys if key not in chosen or place < chosen[key][0]]:
            chosen |= dict.fromkeys(earliest, (place, _replay(episode, marks, rows[row])))
    return [replay for _, replay in sorted(dict(chosen.values()).items())]


def _marks(episode: StoredEpisode) -> list[Mark]:
    """Return an episode's mistakes, wrong first choices, recoveries, slips and erasures of needed turns.

    They are in the order of the steps. The first mistake also names its cause.
    """
    steps, memory = episode.steps, episode.memory
    marks: list[Mark] = []
    for turn, mistake in mistakes(episode.task, steps, lenient=episode.lenient):
        cause = None if marks else cause_of_loss(steps, turn, memory)
        marks.append(Mark(turn, MISTAKE, f"{mistake} ({cause})" if cause else mistake.replace("_", " ")))
    for turn, choice in episode.choices():
        if choice != RIGHT_CHOICE:
            marks.append(Mark(turn, RECOVERY if choice == RECOVERY else MISTAKE, choice))
    if episode.lenient:
        marks += (Mark(turn, WARNING, "slip") for turn, step in enumerate(steps) if step.is_slip)
    if memory.kind == OWN:
        marks += (
            Mark(turn, WARNING, "needed turn erased") for turn in memory_use(memory, steps)["needed_erased"]
        )
    return sorted(marks)


def _replay(episode: StoredEpisode, marks: list[Mark], trees: str) -> JsonObject:
    """Return the page's data for an episode, with long texts shortened. `trees` is what its row is called.

    It opens after its first mistake. Without one, a lost game opens at its end, and a won one at its start.
    """
    record, count = episode.record, len(episode.steps)
    held, shown_until = _contexts(episode, _stops(count, marks))
    numbers = sorted(shown_until)
    nodes = [episode.path[turn] for turn in numbers]
    task, node_numbers = _part_of_tree(episode, nodes)
    wording = episode.wording(numbers)
    turns: dict[int, JsonObject] = {
        turn: {"number": turn, "node": node_numbers[node], "seen": seen, "until": shown_until[turn]}
        for turn, node, seen in zip(numbers, nodes, wording["observations"], strict=True)
    }
    written = {"reasoning": record.get("reasoning"), "reply": record["replies"]}
    for turn, call in zip(numbers, wording["calls"], strict=False):
        notes = [
            _shortened(f"{kind}: {texts[turn]}") for kind, texts in written.items() if texts and texts[turn]
        ]
        turns[turn] |= {"call": call, "action": record["actions"][turn], "notes": notes}
    after_mistakes = (mark.turn + 1 for mark in marks if mark.style == MISTAKE)
    outcome = episode.outcome.replace("_", " ")
    return {
        "title": f"{episode.model} · {trees} · task {record['number']} · {outcome}",
        "task": task,
        "texts": list(map(_shortened, wording["texts"])),
        "turns": turns,
        "stops": list(held.items()),
        "limit": episode.memory.limit,
        "marks": [mark for mark in marks if mark.turn in held and mark.turn + 1 in held],
        "opening": list(held).index(next(after_mistakes, 0 if episode.outcome in WON else count)),
        "ending": f"Ended: {outcome}. {record['detail'] or ''}",
    }


def _stops(count: int, marks: list[Mark]) -> set[int]:
    """Return the numbers of steps after which a game of `count` steps is shown. Some may lie outside it."""
    stops = {*range(END_STEPS), *range(count - END_STEPS, count + 1)}
    marked = Counter[str]()
    for turn, _, event in marks:
        marked[event] += 1
        if marked[event] <= MARKS_PER_EVENT:
            stops.update(range(turn - LEAD_UP_STEPS, turn + 2))
    return stops


def _contexts(episode: StoredEpisode, stops: set[int]) -> tuple[dict[int, int], dict[int, int]]:
    """Return how many turns were held at each stop, and the last stop at which each of those was shown.

    A slip is in no limited memory, but is shown until the next move. Of `all`, only the stops are kept.
    """
    steps = episode.steps
    if episode.memory.kind == ALL:
        sizes = {now: now for now in range(len(steps) + 1) if now in stops}
        return sizes, dict.fromkeys(sizes, len(steps))
    sizes = {}
    shown_until: dict[int, int] = {}
    for now, held in enumerate(episode.memory.held_along(steps)):
        if now in stops:
            slips = takewhile(lambda turn: steps[turn].is_slip, reversed(range(now)))
            sizes[now] = len(held)
            shown_until |= dict.fromkeys([*held, *slips, now], now)
    return sizes, shown_until


def _part_of_tree(episode: StoredEpisode, nodes: list[int]) -> tuple[JsonObject, dict[int, int]]:
    """Return the page's data for the tree, and a map from each kept node to its number in that data.

    A small tree with short names is kept whole. Of any other, only the ways to the `nodes` and the goal are
    kept, with the first `MOST_LISTED` children of each node on them.
    """
    task = episode.task
    is_drawn = len(task.names) <= DRAWN_NODES and max(map(len, task.labels)) <= DRAWN_NAME
    kept = set(range(len(task.names))) if is_drawn else set()
    goal = None if task.goal == GOAL_LEFT_OUT else task.goal
    for node in set().union(*map(task.path_to, {*nodes, goal or 0})):
        kept.update([node, *task.children(node)[:MOST_LISTED]])
    numbers = {node: number for number, node in enumerate(sorted(kept))}
    first_visits: dict[int, int] = {}
    for turn, node in enumerate(episode.path):
        if node in kept:
            first_visits.setdefault(numbers[node], turn)
    names = task.labels if is_drawn else task.names
    shown = {
        "isDrawn": is_drawn,
        "k": task.k,
        "names": [names[node] for node in numbers],
        "parents": [numbers.get(task.parents[node], -1) for node in numbers],
        "firstVisits": list(first_visits.items()),
        "mostListed": MOST_LISTED,
        "counts": list(map(task.count, numbers)),
        "goal": goal and names[goal],
        "query": task.query,
        "goalNode": goal and numbers[goal],
    }
    return shown, numbers


def _shortened(text: str) -> str:
    """Return the text, with its middle left out if it is long."""
    half = MOST_CHARACTERS // 2
    return text if len(text) <= MOST_CHARACTERS else f"{text[:half]} … {text[-half:]}"
