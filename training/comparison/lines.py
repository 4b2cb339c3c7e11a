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
from agents.evaluation.schema import RESULTS_FILE, Results, Row, cell_of, read_results
from agents.reporting.intervals import Estimate, mean, mean_of_shares, paired
from agents.run_folder import RunRecord
from training.conditions import Values, defaults_of
from training.options import ModelRecipe, PPOOptions, RunOptions
from tree_tasks.errors import InputError
from tree_tasks.game.horizon import Lifetime
from tree_tasks.game.moves import UNSCORED, Outcome
from tree_tasks.game.searchers import path_efficiency
from tree_tasks.game.tasks import NAME_POOL
from tree_tasks.interfaces import usual_interface
from tree_tasks.sources.benchmark import HORIZON_STEPS

SUCCESS, SPL, HORIZON = "success", "SPL", "horizon"


class Game(NamedTuple):
    place: int
    outcome: str
    lifetime: Lifetime
    efficiency: float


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
    def measure(self) -> str:
        return HORIZON if "horizon" in self.row else SPL if "finding" in self.row else SUCCESS

    @property
    def value(self) -> float | None:
        if finding := self.row.get("finding"):
            return finding["spl"]["mean"]
        horizon = self.row.get("horizon")
        return horizon["actions"] if horizon else self.row["success_rate"]

    @property
    def interval(self) -> Sequence[float | None]:
        if finding := self.row.get("finding"):
            return finding["spl"]["low"], finding["spl"]["high"]
        horizon = self.row.get("horizon")
        return (horizon["low"], horizon["high"]) if horizon else self.row["success_interval"] or (None, None)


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
                entry.measure,
                _trees_label(entry.row),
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


def _trees_label(row: Row) -> str:
    """An interface is a mark of the model's line, unless the benchmark chose it."""
    is_chosen = row.get("task_group") == row["interface"]
    return trees_label({key: value for key, value in row.items() if key != "interface" or is_chosen})


def _entries(folder: Path) -> Iterator[tuple[str, str, Entry]]:
    """Each with a key that is the same where only the seed differs, and a name."""
    run = run_folder.read_run(folder) if (folder / run_folder.RUN_FILE).is_file() else None
    where = folder / run_folder.EVALUATION if run else folder
    if not (where / RESULTS_FILE).is_file():
        raise InputError(f"{where} holds no {RESULTS_FILE}; give an evaluation, or a run that was evaluated.")
    results = read_results(where)
    games = defaultdict(list)
    if run and not run_folder.is_current(folder, run_folder.EVALUATION):
        raise InputError(f"{where} is about other weights than the run's; evaluate the run again.")
    for played in journal.read_episodes(where):
        cell, number = played.slot
        efficiency = path_efficiency(played.task, len(played.steps), played.outcome)
        games[played.model, cell].append(Game(number, played.outcome, played.lifetime, efficiency))
    if run_folder.AGENT not in results["models"]:
        run = None
    for row in results["rows"]:
        if run and row["model"] != run_folder.AGENT:
            continue
        # A first prompt shows a task, which comes from the seed.
        model = results["models"][row["model"]] | {"name": row["model"], "first_prompt": None, "notes": None}
        rules = _rules(results, row)
        trees = _trees(row, run)
        key = json.dumps([_chosen(run["recipe"]) if run else model, rules, trees], sort_keys=True)
        name = folder.resolve().name if run else row["model"]
        remarks = ", ".join(filter(None, (rules, trees)))

        played_in_row = sorted(games[row["model"], cell_of(row)], key=lambda game: game.place)[
            : row["episodes"]
        ]
        yield (
            key,
            f"{name} ({remarks})" if remarks else name,
            Entry(row, results["seed"], rules, played_in_row),
        )


def _chosen(recipe: Values) -> Values:
    """A recipe lacks the settings that came after it, so those that have their default are left out."""
    defaults = defaults_of(PPOOptions, ModelRecipe, RunOptions)
    return {key: value for key, value in recipe.items() if key != "seed" and value != defaults.get(key)}


def _trees(row: Row, run: RunRecord | None) -> str:
    """What sets a row's trees apart from the benchmark's. Their split is in the column of trees."""
    origin = row["tasks"]
    if origin and origin["drawn"]:
        return "" if origin["name_pool"] in (NAME_POOL, None) else f"{origin['name_pool']} names"
    trained_on = run and run.get("scored_on") == run_folder.TRAINING_TREES
    return f"{'its training' if trained_on else 'own'} trees {row['trees_fingerprint'][:8]}"


def _rules(results: Results, row: Row) -> str:
    usual_limit = HORIZON_STEPS if "horizon" in row else None
    departures = [
        row["interface"] not in (usual_interface(has_query="finding" in row).name, row.get("task_group"))
        and f"in {row['interface']}",
        results["environment"],
        results["lenient"] and "lenient",
        row["step_limit"] != usual_limit and f"step limit {row['step_limit']}",
    ]
    return ", ".join(departure for departure in departures if departure)


def _summary(entries: list[Entry]) -> tuple[float | None, bool, float | None, float | None]:
    values = [entry.value for entry in entries if entry.value is not None]
    horizons = [horizon for entry in entries if (horizon := entry.row.get("horizon"))]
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
    low, high = entries[0].interval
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
    estimate = mean_of_shares(signs[0], least=-1) if ours[0].measure == SPL else paired(signs[0])
    return estimate, f"paired over {len(signs[0])} games{rules}"


def _signs(ours: Entry, theirs: Entry) -> list[float]:
    """For each game that was scored for both: the gain in SPL, or else 1, 0 or -1 for who did better."""

    def did_better(a: Game, b: Game) -> bool:
        if "horizon" not in ours.row:
            return a.outcome == Outcome.GOAL != b.outcome
        own, other = a.lifetime, b.lifetime
        return bool(other.mistake) and own.actions - bool(own.mistake) >= other.actions

    games = zip(ours.games, theirs.games, strict=True)
    scored = [(a, b) for a, b in games if a.outcome not in UNSCORED and b.outcome not in UNSCORED]
    if ours.measure == SPL:
        return [a.efficiency - b.efficiency for a, b in scored]
    return [did_better(a, b) - did_better(b, a) for a, b in scored]
