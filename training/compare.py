"""`tree-tasks compare`: evaluations and training runs side by side, with paired differences."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from operator import attrgetter
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from agents import run_folder
from agents.evaluation.report import games_label, trees_label, unscored_label
from agents.evaluation.results import (
    RESULTS_FILE,
    EpisodeSummary,
    Results,
    Row,
    RowSettings,
    cell_of,
    read_results,
    summaries_by_row,
)
from agents.evaluation.transcripts import read_episodes
from agents.reporting.intervals import Estimate, mean, mean_of_shares, show
from agents.reporting.pages import write_page
from agents.reporting.tables import Table
from training.options import ModelRecipe, PPOOptions, RunOptions, defaults_of
from tree_tasks import InputError
from tree_tasks.cli.flags import Parser
from tree_tasks.cli.terminal import say
from tree_tasks.game.memory import ALL
from tree_tasks.game.tasks import NAME_POOL
from tree_tasks.interfaces import usual_interface
from tree_tasks.sources.benchmark import HORIZON, HORIZON_STEPS, RULES_VERSION
from tree_tasks.storage.files import JsonObject
from tree_tasks.storage.folders import OutputFolder

SUCCESS, SPL = "success", "SPL"
COLUMNS = ("Model", "Trees", "Result", "Games", "Tokens a game", "Difference [95%]", "Settings", "Folders")
CAPTION = (
    "One run has its 95% interval in brackets. Runs that differ only in seed have their median and range. "
    "A difference is from the first line on the same trees. In horizon, it is the share of games in which "
    "the model lasted longer, less the share in which it lasted less long."
)
NOT_SETTINGS = "rows models seed task_fingerprint unfinished versions tasks first_prompt notes".split()
"""All else that results say of an evaluation or a model is a setting. A first prompt shows a seed's task."""
ALWAYS_SHOWN = (
    "interface environment lenient rules_version memory step_limit name_pool own_trees its_training_trees"
).split()
"""The settings that a line names unless they are the usual ones. Others only tell a model's lines apart."""


class ComparedRow(NamedTuple):
    """One model's row in one folder."""

    folder: Path
    name: str
    row: Row
    seed: int
    settings: JsonObject
    """All that is stored of them but the seed. Runs are alike if these are equal."""
    games: list[EpisodeSummary]
    """In the order of the tasks. Empty if the folder has no transcripts."""


class ComparisonLine:
    """A line of the table, for `runs` that are alike. `group` has the runs of each line on the same trees.

    With one run, `low` and `high` are its 95% interval; with several, their range. A horizon that is longer
    than the games could show is `more_than` its value, or has no `high`.
    """

    def __init__(self, measure: str, trees: str, runs: list[ComparedRow], group: list[list[ComparedRow]]):
        """Work out the runs' median result, its interval or range, their games and tokens, and their labels.

        `measure` is success, SPL or horizon. Each line but the group's first gets its paired difference from
        it.
        """
        rows = [run.row for run in runs]
        rates, lows, highs = zip(*map(_estimate_of, rows), strict=True)
        values = [rate for rate in rates if rate is not None]
        horizons = [row.get("horizon") for row in rows]
        outlasted = [horizon["actions"] for horizon in horizons if horizon and horizon["more_than"]]
        self.name = ", ".join(sorted({run.name for run in runs}))
        self.trees, self.measure, self.runs = trees, measure, len(runs)
        self.value = median(values) if values else None
        self.more_than = any(limit <= median(values) for limit in outlasted)
        self.low, self.high = lows[0], highs[0]
        if values and len(runs) > 1:
            self.low, self.high = min(values), None if outlasted else max(values)
        self.unable = any(row.get("unable") for row in rows)
        self.games = sum(row["episodes"] for row in rows)
        self.scored_games = sum(row["scored_episodes"] for row in rows)
        self.tokens_a_game = round(
            sum(row["prompt_tokens"] + row["reply_tokens"] for row in rows) / self.games
        )
        self.unscored = "" if measure == HORIZON else unscored_label(rows, rates)
        self.settings = _settings_label(runs[0].settings, [other[0].settings for other in group])
        self.folders = ", ".join(str(run.folder) for run in runs)
        self.note, self.difference = ("", None) if runs is group[0] else _difference(runs, group[0], measure)

    def in_words(self) -> list[object]:
        """Return its cells under `COLUMNS`."""
        form = "g" if self.measure == HORIZON else ".3f"
        value, low, high = (
            "more" if x is None else format(x, form) for x in (self.value, self.low, self.high)
        )
        result = f"{value} [{low}, {high}]" if self.runs == 1 else f"{value} ({low} to {high})"
        if self.value is None:
            result = "unable to play" if self.unable else "-"
        elif self.more_than:
            result = f"more than {result}"
        return [
            self.name,
            self.trees,
            f"{self.measure} {result}{self.unscored}",
            games_label(self.scored_games, self.games),
            f"{self.tokens_a_game:,}",
            f"{show(self.difference, 3)} {self.note}" if self.difference else self.note,
            self.settings,
            self.folders,
        ]

    def in_numbers(self) -> JsonObject:
        """Return its fields for the CSV file, where the difference and its interval take three columns."""
        numbers = self.difference.values() if self.difference else [None] * 3
        return vars(self) | dict(
            zip(("difference", "difference_low", "difference_high"), numbers, strict=True)
        )


def main(argv: list[str]) -> int:
    """Run `tree-tasks compare`, which prints its table and writes it as a page, CSV, Markdown and LaTeX."""
    parser = Parser(
        "tree-tasks compare", usage="%(prog)s DIR... [flags]", example="runs/seed0 runs/seed1 runs/baselines"
    )
    parser.add_argument("folders", nargs="+", metavar="DIR", help="the output_dir of evaluate or of train")
    parser.add_argument("--output_dir", default="runs/comparison", help="default runs/comparison")
    args = parser.parse_args(argv)
    lines = compare(args.folders)
    table = Table(COLUMNS, [line.in_words() for line in lines], CAPTION)
    numbers = Table(list(lines[0].in_numbers()), [list(line.in_numbers().values()) for line in lines])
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
    """Return a line for each kind of tree and set of like runs, compared with the first on those trees.

    It refuses folders that hold no finished row.
    """
    groups: dict[tuple[str, str], list[list[ComparedRow]]] = defaultdict(list)
    paths = (Path(folder).expanduser() for folder in folders)
    for run in chain.from_iterable(map(_rows_in, {path.resolve(): path for path in paths}.values())):
        # An interface is a setting of the model's line, unless the benchmark chose it.
        trees = trees_label(
            run.row, with_interface=run.row.get("task_group") == run.row["interface"], with_memory=False
        )
        group = groups[_measure_of(run.row), trees]
        for runs in group:  # A seed that comes again is no further sample, so it gets a line of its own.
            if all(other.settings == run.settings and other.seed != run.seed for other in runs):
                runs.append(run)
                break
        else:
            group.append([run])
    if not groups:
        raise InputError("these folders hold no finished row; run their commands again to continue them.")
    return [
        ComparisonLine(*key, runs, groups[key])
        for key in sorted(groups, key=lambda key: (key[0] != SUCCESS, len(key[1]), key))
        for runs in groups[key]
    ]


def _rows_in(folder: Path) -> Iterator[ComparedRow]:
    """Yield each row of an evaluation, or each of a training run's own agent.

    It refuses a folder without results, and a run whose evaluation is about other weights than its own.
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
        if not run or row["model"] == run_folder.AGENT:
            name = folder.resolve().name if run else row["model"]
            games = summaries[row["model"], cell_of(row)][: row["episodes"]]
            yield ComparedRow(folder, name, row, results["seed"], _settings_of(results, row, run), games)


def _settings_of(results: Results, row: Row, run: run_folder.RunRecord | None) -> JsonObject:
    """Return all stored settings of a row but the seed, and the recipe of the `run` that trained its agent.

    Usual values are left out, since a folder lacks the settings that came after it.
    """
    stored = {"model": row["model"], "name": row["model"], **results, **results["models"][row["model"]]}
    stored |= {key: row.get(key) for key in RowSettings.__annotations__} | dict(row["tasks"] or {})
    if not stored.get("drawn"):
        tasks = row.get("seed_0_fingerprint", row["task_fingerprint"])
        if run and "finding" not in row:  # A run draws the goals by its seed, before it hands them over.
            tasks = row["trees_fingerprint"]
        is_trained_on = run and run.get("scored_on") == run_folder.TRAINING_TREES
        stored["its_training_trees" if is_trained_on else "own_trees"] = tasks[:8]
    if run:
        stored["revision"] = None  # The weights follow from the recipe and the seed.
        defaults = defaults_of(PPOOptions, ModelRecipe, RunOptions) | {"seed": run["recipe"].get("seed")}
        stored |= {
            f"training {key}": value for key, value in run["recipe"].items() if value != defaults.get(key)
        }
    usual = {
        "interface": usual_interface(has_query="finding" in row).name,
        "lenient": "horizon" in row or "finding" in row,
        "rules_version": RULES_VERSION,
        "memory": ALL,
        "name_pool": NAME_POOL,
        "step_limit": HORIZON_STEPS if "horizon" in row else None,
    }
    return {
        key: value
        for key, value in stored.items()
        if key not in NOT_SETTINGS and value not in (None, usual.get(key))
    }


def _settings_label(settings: JsonObject, neighbours: list[JsonObject]) -> str:
    """Return a line's unusual rules and tasks in words, and how it differs from its model's other lines."""
    namesakes = [other for other in neighbours if other["model"] == settings["model"]]
    return ", ".join(
        f"{key.replace('_', ' ')} {value}".removesuffix(" True")
        for key, value in settings.items()
        if key in ALWAYS_SHOWN or any(other.get(key) != value for other in namesakes)
    )


def _measure_of(row: Row) -> str:
    """Return the name of a row's main score: `horizon` or `SPL` if the row has that, and else `success`.

    The horizon counts actions before a first mistake, and SPL is success weighted by path length.
    """
    if "horizon" in row:
        return HORIZON
    return SPL if "finding" in row else SUCCESS


def _estimate_of(row: Row) -> Sequence[float | None]:
    """Return an evaluation row's main score, and the low and high ends of its interval. Any may be None.

    The score is SPL (success weighted by path length) for tasks with queries, the number of actions before a
    mistake in the benchmark `horizon`, and otherwise the success rate.
    """
    if finding := row.get("finding"):
        return finding["spl"]["mean"], finding["spl"]["low"], finding["spl"]["high"]
    if horizon := row.get("horizon"):
        return horizon["actions"], horizon["low"], horizon["high"]
    return row["success_rate"], *(row["success_interval"] or (None, None))


def _difference(
    ours: list[ComparedRow], theirs: list[ComparedRow], measure: str
) -> tuple[str, Estimate | None]:
    """Return a note on how two lines were paired or why they were not, and their paired difference.

    Each run is paired with at most one that played the same tasks, in the order of the seeds.
    Seeds can differ by more than their games suggest, so the interval also covers that over the pairs.
    """
    if any(run.row.get("unable") for run in ours + theirs):
        return "one was unable to play", None
    unpaired = sorted(theirs, key=attrgetter("seed"))
    gains = []
    for run in sorted(ours, key=attrgetter("seed")):
        tasks = [game.digest for game in run.games]
        for partner in unpaired:
            if tasks == [game.digest for game in partner.games]:
                unpaired.remove(partner)
                pairs = zip(run.games, partner.games, strict=True)
                gains.append([_gain(a, b, measure) for a, b in pairs if a.is_scored and b.is_scored])
                break
    gains = list(filter(None, gains))
    if not gains:
        return "not the same tasks, or no scored games", None
    pooled = list(chain(*gains))
    estimate, note = mean_of_shares(pooled, least=-1), f"paired over {len(pooled)} games"
    if len(gains) > 1:
        over_runs = mean(list(map(fmean, gains)))
        estimate["low"] = max(min(estimate["low"], over_runs["low"]), -1)
        estimate["high"] = min(max(estimate["high"], over_runs["high"]), 1)
        note += f" of {len(gains)} runs"
    return note, estimate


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
