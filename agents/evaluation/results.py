"""From the episodes in an evaluation's folder to its results.json, plots and report."""

import copy
import hashlib
from collections import Counter, defaultdict
from collections.abc import Mapping, Sized
from itertools import count
from typing import NamedTuple, TypeVar

from agents.evaluation.ledger import Ledger
from agents.evaluation.report import REPORT_FILE, write_plots, write_report
from agents.evaluation.schema import RESULTS_FILE, Provenance, Results, Row, read_results
from agents.evaluation.tally import Tally
from tree_tasks.game.episode import STEPS_WITH_QUERY
from tree_tasks.game.tasks import RAGGED
from tree_tasks.interfaces import INTERFACES
from tree_tasks.sources.benchmark import HORIZON, Cell, Fingerprints
from tree_tasks.storage.files import library_versions, write_json

T = TypeVar("T")
_Key = tuple[str, Cell]
"""A row: one model on one kind of tree."""


class _Identity(NamedTuple):
    digest: bytes
    tree: str
    split: str
    depth: int
    k: int
    shape: str
    interface: str


def write_results(ledger: Ledger) -> Results:
    found = defaultdict[_Key, dict[int, _Identity]](dict)
    for played in ledger.episodes():
        task, (cell, number) = played.task, played.slot
        found[played.model, cell][number] = _Identity(
            task.digest,
            played.record["tree"],
            task.split,
            task.depth,
            task.k,
            task.shape,
            played.record["interface"],
        )
    counted = {key: _complete_start(tasks, ledger.asked[key[0]][key[1].key]) for key, tasks in found.items()}
    tallies = defaultdict[_Key, Tally](Tally)
    for played in ledger.episodes():
        cell, number = played.slot
        if number < len(counted[played.model, cell]):
            tallies[played.model, cell].add(played)

    models = list(ledger.models)
    overall = Fingerprints()
    keys = sorted(tallies, key=lambda key: (models.index(key[0]), _order(key[1])))
    for name, cell in keys:
        for identity in counted[name, cell][overall.counts.get(cell, 0) :]:
            overall.add_digest(cell, identity.digest)
    rows = [_row(ledger, key, tallies[key], counted[key]) for key in keys]
    results = {
        "rows": rows,
        **ledger.rules,
        "task_fingerprint": overall.overall(),
        "models": ledger.models,
        "unfinished": _unfinished(ledger, found),
        "versions": library_versions(),
        "tasks": _shared([row["tasks"] for row in rows]),
        "step_limit": _shared([row["step_limit"] for row in rows]),
    }
    with ledger.folder.writing() as staging:
        write_json(staging / RESULTS_FILE, results)
        stored = read_results(staging)
        write_plots(staging, stored)
        write_report(staging / REPORT_FILE, stored, ledger.episodes())
    return stored


def _complete_start(tasks: dict[int, _Identity], asked: list[int]) -> list[_Identity]:
    """Short episodes end first, so a row counts only a number of them that was asked for and is complete."""
    first_gap = next(number for number in count() if number not in tasks)
    return [tasks[number] for number in range(max(size for size in (0, *asked) if size <= first_gap))]


def _row(ledger: Ledger, key: _Key, tally: Tally, tasks: list[_Identity]) -> Row:
    name, cell = key
    fingerprints = Fingerprints()
    for task in tasks:
        fingerprints.add_digest(cell, task.digest)
    unknown = Provenance(tasks=None, step_limit=ledger.rules["step_limit"], versions={})
    provenance = copy.deepcopy(ledger.origins.get(name, {}).get(cell.key, unknown))
    if provenance["tasks"] and provenance["tasks"]["drawn"] and not cell.group:
        provenance["tasks"]["split"] = tasks[0].split
    if ledger.plan.horizon and tally.limits_met:
        provenance["step_limit"] = min(tally.limits_met)
    trees = " ".join(sorted({task.tree for task in tasks}))
    row: Row = {
        "model": name,
        "interface": tasks[0].interface if cell.group else ledger.models[name]["interface"],
        "depth": max(task.depth for task in tasks),
        "shape": _shared([task.shape for task in tasks]) or RAGGED,
        "k": max(task.k for task in tasks),
        "goal_prior": cell.goal_prior,
        **tally.row(horizon=ledger.plan.horizon),
        **provenance,
        "task_fingerprint": fingerprints.of(cell),
        "trees_fingerprint": hashlib.sha256(trees.encode()).hexdigest()[:16],
        "benchmark": _tag(ledger, name, fingerprints.benchmark(cell)),
    }
    if cell.group:
        row["task_group"] = cell.group
    if ledger.plan.has_queries:
        row["finding"] = tally.finding.measures(provenance["step_limit"] or STEPS_WITH_QUERY)
    return row


def _tag(ledger: Ledger, name: str, tag: str | None) -> str | None:
    """A benchmark's tasks earn its tag only under its own rules, in our own words."""
    model = ledger.models[name]
    other_rules = any(ledger.rules[key] for key in ("lenient", "step_limit", "environment"))
    other_words = model.get("rules_file") or model.get("examples") or model["interface"] not in INTERFACES
    other_measure = ledger.plan.horizon != str(tag).startswith(HORIZON)
    return None if other_rules or other_words or other_measure else tag


def _unfinished(ledger: Ledger, found: Mapping[_Key, Sized]) -> dict[str, int]:
    lacking = Counter({name: sum(map(max, asked.values())) for name, asked in ledger.asked.items()})
    for (name, _), tasks in found.items():
        lacking[name] -= len(tasks)
    return dict(+lacking)


def _shared(values: list[T]) -> T | None:
    return values[0] if values and values.count(values[0]) == len(values) else None


def _order(cell: Cell) -> tuple[object, ...]:
    return cell.group or "", cell.k, cell.goal_prior or (), cell.shape != "perfect", cell.shape, cell.depth
