"""`tree-tasks compare`: evaluations and training runs side by side, with paired differences."""

import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import median
from typing import NamedTuple

from agents import run_folder
from agents.evaluation.report import trees_label
from agents.evaluation.results import (
    RESULTS_FILE,
    EpisodeSummary,
    Results,
    Row,
    cell_of,
    read_results,
    summaries_by_row,
)
from agents.evaluation.transcripts import read_episodes
from agents.reporting.intervals import Estimate, mean, mean_of_shares, paired, show
from agents.reporting.pages import write_page
from agents.reporting.tables import Table
from training.options import ModelRecipe, PPOOptions, RunOptions, defaults_of
from tree_tasks import InputError
from tree_tasks.cli.flags import Parser
from tree_tasks.cli.terminal import say
from tree_tasks.game.tasks import NAME_POOL
from tree_tasks.interfaces import usual_interface
from tree_tasks.sources.benchmark import HORIZON, HORIZON_STEPS
from tree_tasks.storage.folders import OutputFolder

SUCCESS, SPL = "success", "SPL"
COLUMNS = ("Model", "Trees", "Measure", "Runs", "Result", "Difference [95%]", "Against")
CAPTION = (
    "One run has its 95% interval in brackets. Runs that differ only in seed have their median and range. "
    "A difference in horizon is the share of games in which the model lasted longer, less the share in which "
    "it lasted less long."
)


class ComparedRow(NamedTuple):
    """One model's row in one folder."""

    row: Row
    seed: int
    rules: list[str]
    """How they differ from the standard ones, in words."""
    games: list[EpisodeSummary]
    """In the order of the tasks. Empty if the folder has no transcripts."""


class ComparisonLine(NamedTuple):
    """A line of the table. With one run, `low` and `high` are its 95% interval; with several, their range."""

    name: str
    trees: str
    measure: str
    runs: int
    value: float | None
    more_than: bool
    low: float | None
    high: float | None
    against: str = ""
    difference: Estimate | None = None
    note: str = ""

    def in_words(self) -> list[object]:
        """Return its cells under `COLUMNS`."""
        form = "g" if self.measure == HORIZON else ".3f"
        value, low, high = (
            "more" if x is None else format(x, form) for x in (self.value, self.low, self.high)
        )
        result = f"{value} [{low}, {high}]" if self.runs == 1 else f"{value} ({low} to {high})"
        if self.value is None:
            result = "-"
        elif self.more_than:
            result = f"more than {result}"
        against = f"{self.against}: {self.note}" if self.against else "-"
        return [self.name, self.trees, self.measure, self.runs, result, show(self.difference, 3), against]

    def in_numbers(self) -> list[object]:
        """Return its fields for the CSV file, where the difference and its interval take three columns."""
        *cells, _, note = self
        return [*cells, *(self.difference.values() if self.difference else [None] * 3), note]


def main(argv: list[str]) -> int:
    """Run `tree-tasks compare`, which prints its table and writes it as a page, CSV, Markdown and LaTeX."""
    parser = Parser(
        "tree-tasks compare",
        description="Put evaluations and training runs side by side. Each is compared with the first.",
        usage="%(prog)s DIR... [flags]",
        example="runs/seed0 runs/seed1 runs/baselines",
    )
    parser.add_argument("folders", nargs="+", metavar="DIR", help="the output_dir of evaluate or of train")
    parser.add_argument("--output_dir", default="runs/comparison", help="default runs/comparison")
    args = parser.parse_args(argv)
    lines = compare(args.folders)
    table = Table(COLUMNS, [line.in_words() for line in lines], CAPTION)
    fields = [*ComparisonLine._fields[:-1], "difference_low", "difference_high", "note"]
    numbers = Table(fields, [line.in_numbers() for line in lines])
    folder = OutputFolder(args.output_dir, "compare")
    with folder.claim(), folder.writing() as staging:
        write_page(staging / "compare.html", "comparison.html", comparison=table)
        for suffix, text in {
            "csv": numbers.csv(),
            "md": table.markdown() + "\n",
            "tex": table.latex(),
        }.items():
            (staging / f"compare.{suffix}").write_bytes(text.encode())
    table.print()
    say(f"Open {folder.path / 'compare.html'}. The table is beside it as CSV, Markdown and LaTeX.")
    return 0


def compare(folders: Sequence[str | os.PathLike[str]]) -> list[ComparisonLine]:
    """Return a line for each kind of tree and set of like runs, compared with the first on those trees."""
    groups: dict[tuple[str, str], dict[str, list[ComparedRow]]] = defaultdict(lambda: defaultdict(list))
    names: dict[str, str] = {}
    for folder in dict.fromkeys(Path(folder).expanduser() for folder in folders):
        for key, name, run in _rows_in(folder):
            # An interface is a mark of the model's line, unless the benchmark chose it.
            trees = trees_label(run.row, with_interface=run.row.get("task_group") == run.row["interface"])
            by_key = groups[_measure_of(run.row), trees]
            while any(other.seed == run.seed for other in by_key[key]):
                key += " again"  # It is no further seed, so it must not count as one.
            names.setdefault(key, f"{name} ({folder})" if name in names.values() else name)
            by_key[key].append(run)
    lines = []
    for measure, trees in sorted(groups, key=lambda group: (group[0] != SUCCESS, len(group[1]), group)):
        by_key = groups[measure, trees]
        first, *_ = by_key
        for key, runs in by_key.items():
            against = () if key == first else (names[first], *_difference(runs, by_key[first]))
            lines.append(ComparisonLine(names[key], trees, measure, len(runs), *_result(runs), *against))
    return lines


def _rows_in(folder: Path) -> Iterator[tuple[str, str, ComparedRow]]:
    """Yield a key, a name and each row of an evaluation, or each of a training run's own agent.

    This is where runs are judged alike: their keys are the same if only their seeds differ.
    """
    run = run_folder.read_run(folder) if (folder / run_folder.RUN_FILE).is_file() else None
    where = folder / run_folder.EVALUATION if run else folder
    if not (where / RESULTS_FILE).is_file():
        raise InputError(f"{where} holds no {RESULTS_FILE}; give an evaluation, or a run that was evaluated.")
    results = read_results(where)
    if run and not run_folder.is_current(folder, run_folder.EVALUATION):
        raise InputError(f"{where} is about other weights than the run's; evaluate the run again.")
    if run_folder.AGENT not in results["models"]:
        run = None
    summaries = summaries_by_row(read_episodes(where))
    for row in results["rows"]:
        name = row["model"]
        # A first prompt shows a task, which comes from the seed.
        settings = results["models"][name] | {"name": name, "first_prompt": None, "notes": None}
        if run:
            if name != run_folder.AGENT:
                continue
            name = folder.resolve().name
            # A recipe lacks the settings that came after it, so those that have their default are left out.
            defaults = defaults_of(PPOOptions, ModelRecipe, RunOptions)
            settings = {
                key: value
                for key, value in run["recipe"].items()
                if key != "seed" and value != defaults.get(key)
            }
        rules = _unusual_rules(results, row)
        remarks = ", ".join(rules + _unusual_trees(row, run))
        games = summaries[row["model"], cell_of(row)][: row["episodes"]]
        key = json.dumps([settings, remarks], sort_keys=True)
        yield key, f"{name} ({remarks})" if remarks else name, ComparedRow(row, results["seed"], rules, games)


def _unusual_rules(results: Results, row: Row) -> list[str]:
    """Return how a row's rules differ from the standard ones, in words."""
    remarks = []
    if row["interface"] not in (usual_interface(has_query="finding" in row).name, row.get("task_group")):
        remarks.append(f"in {row['interface']}")
    if results["environment"]:
        remarks.append(results["environment"])
    if results["lenient"]:
        remarks.append("lenient")
    if row["step_limit"] != (HORIZON_STEPS if "horizon" in row else None):
        remarks.append(f"step limit {row['step_limit']}")
    return remarks


def _unusual_trees(row: Row, run: run_folder.RunRecord | None) -> list[str]:
    """Return what sets a row's trees apart from the benchmark's. Their split is in the column of trees."""
    origin = row["tasks"]
    if origin and origin["drawn"]:
        return [] if origin["name_pool"] in (NAME_POOL, None) else [f"{origin['name_pool']} names"]
    whose = "its training" if run and run.get("scored_on") == run_folder.TRAINING_TREES else "own"
    return [f"{whose} trees {row['trees_fingerprint'][:8]}"]


def _measure_of(row: Row) -> str:
    """Return the name of the measure by which a row is compared."""
    if "horizon" in row:
        return HORIZON
    return SPL if "finding" in row else SUCCESS


def _estimate_of(row: Row) -> Sequence[float | None]:
    """Return the value of a row's measure, and the two ends of its interval."""
    if finding := row.get("finding"):
        return finding["spl"]["mean"], finding["spl"]["low"], finding["spl"]["high"]
    if horizon := row.get("horizon"):
        return horizon["actions"], horizon["low"], horizon["high"]
    return row["success_rate"], *(row["success_interval"] or (None, None))


def _result(runs: list[ComparedRow]) -> tuple[float | None, bool, float | None, float | None]:
    """Return the `value`, `more_than`, `low` and `high` of the line that these runs make."""
    values = [value for run in runs if (value := _estimate_of(run.row)[0]) is not None]
    if not values:
        return None, False, None, None
    horizons = [run.row.get("horizon") for run in runs]
    outlasted = [horizon["actions"] for horizon in horizons if horizon and horizon["more_than"]]
    _, low, high = _estimate_of(runs[0].row)
    if len(runs) > 1:
        low, high = min(values), None if outlasted else max(values)
    return median(values), any(limit <= median(values) for limit in outlasted), low, high


def _difference(ours: list[ComparedRow], theirs: list[ComparedRow]) -> tuple[Estimate | None, str]:
    """Return the paired difference of two lines, and a note on how it was paired or why it was not.

    Several runs are paired run by run, since seeds differ by more than their games would suggest.
    """
    pairs = [(a, b) for a in ours for b in theirs if a.row["task_fingerprint"] == b.row["task_fingerprint"]]
    if len({len(pairs), len(ours), len(theirs)}) > 1:
        return None, "not the same tasks"
    if any(len(run.games) != run.row["episodes"] for run in ours + theirs):
        return None, "no transcripts to pair"
    measure = _measure_of(ours[0].row)
    gains = [
        [
            _gain(own, other, measure)
            for own, other in zip(a.games, b.games, strict=True)
            if own.is_scored and other.is_scored
        ]
        for a, b in pairs
    ]
    if not all(gains):
        return None, "no game was scored for both"
    rules = "" if ours[0].rules == theirs[0].rules else ", under other rules"
    if len(pairs) > 1:
        return mean([sum(games) / len(games) for games in gains]), f"paired over {len(pairs)} runs{rules}"
    estimate = mean_of_shares(gains[0], least=-1) if measure == SPL else paired(gains[0])
    return estimate, f"paired over {len(gains[0])} games{rules}"


def _gain(own: EpisodeSummary, other: EpisodeSummary, measure: str) -> float:
    """Return the gain in SPL over another game of the same task, or else 1, 0 or -1 for who did better."""
    if measure == SPL:
        return own.efficiency - other.efficiency
    if measure == SUCCESS:
        return own.is_won - other.is_won
    return _outlasts(own, other) - _outlasts(other, own)


def _outlasts(own: EpisodeSummary, other: EpisodeSummary) -> bool:
    """Return whether a game was still without a mistake at the action where the other made one."""
    flawless_actions = own.lifetime.actions - 1 if own.lifetime.mistake else own.lifetime.actions
    return bool(other.lifetime.mistake) and flawless_actions >= other.lifetime.actions
