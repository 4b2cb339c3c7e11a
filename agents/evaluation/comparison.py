"""Evaluations and training runs side by side, with paired differences where they played the same tasks."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import NamedTuple

from agents import run_folder
from agents.evaluation import journal
from agents.evaluation.report import trees_label
from agents.evaluation.run import RESULTS_FILE, read_results
from agents.evaluation.schema import Results, Row
from agents.evaluation.tally import cell_of
from agents.reporting.intervals import Estimate, mean, paired
from tree_tasks.errors import InputError
from tree_tasks.game.episode import Outcome
from tree_tasks.game.horizon import Lifetime
from tree_tasks.sources.benchmark import Cell
from tree_tasks.storage.files import read_json

SUCCESS, HORIZON = "success", "horizon"


class Game(NamedTuple):
    place: int
    outcome: str
    lifetime: Lifetime


@dataclass
class Entry:
    """One model's row in one folder."""

    row: Row
    seed: int
    rules: str
    """How they differ from the standard ones, in words."""
    games: list[Game]
    """In the order of the tasks. Empty if the folder has no transcripts."""

    @property
    def value(self) -> float | None:
        horizon = self.row.get("horizon")
        return horizon["actions"] if horizon else self.row["success_rate"]


class Line(NamedTuple):
    """A row of the table. With one run, `low` and `high` are its 95% interval; with several, their range."""

    name: str
    trees: str
    measure: str
    runs: int
    value: float | None
    more_than: bool
    low: float | None
    high: float | None
    against: str
    difference: Estimate | None
    note: str


def compare(folders: Sequence[str | os.PathLike[str]]) -> list[Line]:
    """For each kind of tree, every line is compared with the first."""
    groups: dict[tuple[str, str], dict[str, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    names: dict[str, str] = {}
    for folder in dict.fromkeys(Path(each).expanduser() for each in folders):
        for key, name, entry in _entries(folder):
            trees = (
                HORIZON if "horizon" in entry.row else SUCCESS,
                trees_label(entry.row | {"interface": "updown"}),
            )
            while any(other.seed == entry.seed for other in groups[trees].get(key, ())):
                key += " again"  # It is no further seed, so it must not count as one.
            names.setdefault(key, name if name not in names.values() else f"{name} ({folder})")
            groups[trees][key].append(entry)
    lines = []
    for (measure, label), by_key in sorted(
        groups.items(), key=lambda item: (item[0][0] != SUCCESS, len(item[0][1]), item[0])
    ):
        first, *_ = by_key
        for key, entries in by_key.items():
            against = ("", None, "") if key == first else (names[first], *_difference(entries, by_key[first]))
            lines.append(Line(names[key], label, measure, len(entries), *_summary(entries), *against))
    return lines


def _entries(folder: Path) -> Iterator[tuple[str, str, Entry]]:
    """Each with a key that is the same where only the seed differs, and a name."""
    run = read_json(folder / run_folder.RUN_FILE) if (folder / run_folder.RUN_FILE).is_file() else None
    where = folder / run_folder.EVALUATION if run else folder
    if not (where / RESULTS_FILE).is_file():
        raise InputError(f"{where} holds no {RESULTS_FILE}; give an evaluation, or a run that was evaluated.")
    results, games = read_results(where), defaultdict(list)
    for record in journal.read_records(where / journal.FILE):
        game = Game(record.get("number", record["index"]), record["outcome"], journal.lifetime_of(record))
        games[record["model"], cell_of(record)].append(game)
    is_run = run is not None and run_folder.AGENT in results["models"]
    for row in results["rows"]:
        if is_run and row["model"] != run_folder.AGENT:
            continue
        rules = _rules(results, row)
        settings = (
            run["recipe"] if run and is_run else {"name": row["model"], **results["models"][row["model"]]}
        )
        # A first prompt shows a task, which comes from the seed.
        key = json.dumps(
            [{**settings, "seed": None, "first_prompt": None, "notes": None}, rules], sort_keys=True
        )
        name = (folder.resolve().name if is_run else row["model"]) + (f" ({rules})" if rules else "")
        cell = Cell(row["depth"], row["shape"], row["k"], tuple(row["goal_prior"] or ()) or None)
        played = sorted(games[row["model"], cell], key=lambda game: game.place)
        yield key, name, Entry(row, results["seed"], rules, played[: row["episodes"]])


def _rules(results: Results, row: Row) -> str:
    limit = results["step_limit"] and "horizon" not in row and f"step limit {results['step_limit']}"
    interface = row.get("interface", "updown") != "updown" and f"in {row['interface']}"
    return ", ".join(
        each
        for each in (interface, results.get("environment"), results["lenient"] and "lenient", limit)
        if each
    )


def _summary(entries: list[Entry]) -> tuple[float | None, bool, float | None, float | None]:
    values = [entry.value for entry in entries if entry.value is not None]
    horizons = [entry.row["horizon"] for entry in entries if entry.row.get("horizon")]
    if not values:
        return None, False, None, None
    more_than = any(each["more_than"] and each["actions"] <= median(values) for each in horizons)
    if len(entries) > 1:
        return (
            median(values),
            more_than,
            min(values),
            None if any(each["more_than"] for each in horizons) else max(values),
        )
    low, high = (horizons[0]["low"], horizons[0]["high"]) if horizons else entries[0].row["success_interval"]
    return values[0], more_than, low, high


def _difference(ours: list[Entry], theirs: list[Entry]) -> tuple[Estimate | None, str]:
    """Several runs are paired run by run, since seeds differ by more than their games would suggest."""
    pairs = [(a, b) for a in ours for b in theirs if a.row["task_fingerprint"] == b.row["task_fingerprint"]]
    if not len(pairs) == len(ours) == len(theirs):
        return None, "not the same tasks"
    if not all(len(entry.games) == entry.row["episodes"] for entry in (*ours, *theirs)):
        return None, "no transcripts to pair"
    if not all(signs := [_signs(*pair) for pair in pairs]):
        return None, "no game was scored for both"
    rules = ", under other rules" * (ours[0].rules != theirs[0].rules)
    if len(pairs) > 1:
        return mean([sum(each) / len(each) for each in signs]), f"paired over {len(pairs)} runs{rules}"
    return paired(signs[0]), f"paired over {len(signs[0])} games{rules}"


def _signs(ours: Entry, theirs: Entry) -> list[int]:
    """For each game without an outage: 1 if ours did better, and -1 if theirs did."""

    def did_better(a: Game, b: Game) -> bool:
        if "horizon" not in ours.row:
            return a.outcome == Outcome.GOAL != b.outcome
        own, other = a.lifetime, b.lifetime
        return bool(other.mistake) and own.actions - bool(own.mistake) >= other.actions

    games = zip(ours.games, theirs.games, strict=True)
    scored = [(a, b) for a, b in games if Outcome.ENDPOINT_ERROR not in (a.outcome, b.outcome)]
    return [did_better(a, b) - did_better(b, a) for a, b in scored]
