"""What a report replays. A page holds only so much of any episode and tree, however large they are."""

from collections.abc import Iterable, Sequence
from itertools import chain

from agents.evaluation.played import Played
from tree_tasks.game.tasks import Task
from tree_tasks.sources.benchmark import Cell
from tree_tasks.storage.files import JsonObject

REPLAYS_PER_OUTCOME = 2
MOST_MOVES, MOST_CHARACTERS = 500, 2000
"""Of a longer episode the end is shown, and of a longer text both ends."""
DRAWN_NODES, DRAWN_NAME = 130, 8
"""A larger tree, or one with a longer name, is shown as an outline."""
NEIGHBOURS = 2


def chosen_episodes(episodes: Iterable[Played], models: list[str]) -> list[Played]:
    """The first of each row and outcome."""
    groups: dict[tuple[str, Cell, str], list[Played]] = {}

    def place(played: Played) -> tuple[int, int]:
        return models.index(played.model), played.record["index"]

    for played in episodes:
        group = groups.setdefault((played.model, played.slot.cell, played.outcome), [])
        group[:] = sorted([*group, played], key=place)[:REPLAYS_PER_OUTCOME]
    return sorted(chain.from_iterable(groups.values()), key=place)


def replay(played: Played, trees: str) -> JsonObject:
    """`trees` is what its row is called."""
    record, count = played.record, len(played.steps)
    start = max(count - MOST_MOVES, 0)
    path = [0, *record["nodes"]][start:]
    task, numbers = _part_of_tree(played.task, path)
    errors = list(record["errors"] or [None] * count)
    moves_to_mistake, mistake = played.lifetime
    if mistake and moves_to_mistake <= count:
        errors[moves_to_mistake - 1] = errors[moves_to_mistake - 1] or mistake
    wording = played.wording(start)
    outcome = record["outcome"].replace("_", " ")
    return {
        "title": f"{played.model} · {trees} · task {record['index']} · {outcome} after {count:,}",
        "task": task,
        "skipped": start,
        "path": [numbers[node] for node in path],
        **wording,
        "texts": list(map(_shortened, wording["texts"])),
        "actions": record["actions"][start:],
        "errors": errors[start:],
        "replies": [reply and _shortened(reply) for reply in (record["replies"] or [None] * count)[start:]],
        "ending": f"{outcome}. {record['detail'] or ''}",
    }


def _part_of_tree(task: Task, path: Sequence[int]) -> tuple[JsonObject, dict[int, int]]:
    """The nodes that the page may show, and the number that each has there."""
    is_drawn = len(task.names) <= DRAWN_NODES and max(map(len, task.labels)) <= DRAWN_NAME
    kept = set(range(len(task.names))) if is_drawn else {0}
    for node in set().union(*map(task.path_to, {*path, task.goal})):
        kept.update(task.children(node)[:8])
        siblings = task.children(task.parents[node]) if node else range(0)
        kept.update(other for other in range(node - NEIGHBOURS, node + NEIGHBOURS + 1) if other in siblings)
    numbers = {node: number for number, node in enumerate(sorted(kept))}
    names = task.labels if is_drawn else task.names
    shown = {
        "isDrawn": is_drawn,
        "k": task.k,
        "names": [names[node] for node in numbers],
        "parents": [numbers.get(task.parents[node], -1) for node in numbers],
        "places": [node - task.first_child[task.parents[node]] if node else 0 for node in numbers],
        "counts": list(map(task.count, numbers)),
        "goal": names[task.goal],
        "query": task.query,
        "goalNode": numbers[task.goal],
    }
    return shown, numbers


def _shortened(text: str) -> str:
    half = MOST_CHARACTERS // 2
    return text if len(text) <= MOST_CHARACTERS else f"{text[:half]} … {text[-half:]}"
