"""An evaluation's results as a table, as charts, and as a page that replays episodes."""

from base64 import b64encode
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from agents.evaluation.replays import choose_replays
from agents.evaluation.results import Results, Row, cell_of
from agents.evaluation.transcripts import StoredEpisode
from agents.reporting.intervals import show
from agents.reporting.pages import write_page
from agents.reporting.tables import Table
from tree_tasks.game.memory import ALL
from tree_tasks.game.mistakes import horizon_text
from tree_tasks.game.moves import WON
from tree_tasks.interfaces import usual_interface
from tree_tasks.storage.files import JsonObject

REPORT_FILE, PLOT_FILE, MISTAKES_FILE = "report.html", "success.svg", "mistakes.svg"


def trees_label(row: Row, *, with_interface: bool = True, with_memory: bool = True) -> str:
    """Return a row's kind of tree in words, such as `depth 3, k = 4`, without whatever is the default.

    A task group's name replaces the depth and shape. An unusual split, interface or memory follows.
    """
    parts = [f"depth {row['depth']}"]
    if row["shape"] != "perfect":
        parts.append(row["shape"])
    if row["k"] != 3:
        parts.append(f"k = {row['k']}")
    if row["goal_prior"]:
        parts.append("prior " + " ".join(f"{chance:.2g}" for chance in row["goal_prior"]))
    if "task_group" in row and row["task_group"] != row["interface"]:
        parts = [row["task_group"]]
    if row["tasks"] and row["tasks"]["split"] not in (None, "test"):
        parts.append(f"{row['tasks']['split']} split".replace("all split", "all goals"))
    if with_interface and row["interface"] != usual_interface(has_query="finding" in row).name:
        parts.append(f"in {row['interface']}")
    if with_memory and row["memory"] != ALL:
        parts.append(f"memory {row['memory']}")
    return ", ".join(parts)


def success_label(row: Row) -> str:
    """Return a row's success rate in words, with its interval and any unscored games."""
    rate, interval = row["success_rate"], row["success_interval"]
    text = "{:.3f} [{:.3f}, {:.3f}]".format(rate or 0, *interval) if interval else _no_rate(row)
    return text + unscored_label([row], [rate])


def _no_rate(row: Row) -> str:
    """Return the text for a missing rate: `unable to play` if the row is marked so, and else a dash."""
    return "unable to play" if row.get("unable") else "-"


def unscored_label(rows: Sequence[Row], rates: Sequence[float | None]) -> str:
    """Return a suffix with the range of a rate if unscored games were lost or won, or "" if there are none.

    `rates` has each row's rate over its scored games. Several rows are taken together.
    """
    games = sum(row["episodes"] for row in rows)
    unscored = games - sum(row["scored_episodes"] for row in rows)
    if not unscored:
        return ""
    won = sum(row["scored_episodes"] * (rate or 0) for row, rate in zip(rows, rates, strict=True))
    return f"; {won / games:.3f} to {(won + unscored) / games:.3f} with {unscored} unscored as lost or won"


def games_label(scored: int, games: int) -> str:
    """Return the number of games as text: `100` if all were scored, and else such as `97 of 100`."""
    return str(games) if scored == games else f"{scored} of {games}"


def _counts_label(counts: Mapping[str, int]) -> str:
    """Return counts as text, such as `gave up 3`, the commonest first, without wins and zeros, or a dash."""
    others = (f"{kind} {count}" for kind, count in Counter(counts).most_common() if count and kind not in WON)
    return ", ".join(others).replace("_", " ") or "-"


def _cells(row: Row) -> dict[str, object]:
    """Return a result row's table cells by column: its model, trees and episodes, and then its statistics.

    Those are of the horizon benchmark, of tasks with queries, or else of success and actions.
    """
    episodes = games_label(row["scored_episodes"], row["episodes"])
    cells: dict[str, object] = {"Model": row["model"], "Trees": trees_label(row), "Episodes": episodes}
    if "horizon" in row:
        return cells | {
            "Step limit": row["step_limit"],
            "Horizon [95%]": horizon_text(row["horizon"]) if row["horizon"] else _no_rate(row),
            "First mistakes": _counts_label(row["first_mistakes"]),
            "Slips": row.get("slips", "-"),
            "Tokens": f"{row['prompt_tokens'] + row['reply_tokens']:,}",
        }
    if "finding" in row:
        finding: JsonObject = dict(row["finding"] or {})
        spl, within = finding.get("spl"), finding.get("success_within", {})
        budgets = [budget for budget in within if budget in ("10", list(within)[-1])]
        cells |= {
            "SPL [95%]": (show(spl) if spl else _no_rate(row)) + unscored_label([row], [spl and spl["mean"]]),
            "Found within actions": "; ".join(f"{budget}: {show(within[budget])}" for budget in budgets)
            or "-",
            "First choice right": show(finding.get("first_choice")),
            "Recovered": show(finding.get("recovery")),
        }
    else:
        actions, went_up = row["mean_actions"], row["up_after_dead_end"]
        cells |= {
            "Success [95%]": success_label(row),
            "Actions / DFS": "-" if actions is None else f"{actions:.1f} / {row['mean_dfs_actions']:.1f}",
            "Dead end → up": "-" if went_up is None else f"{went_up:.3f}",
        }
    if "slips" in row:
        cells["Slips"] = row["slips"]
    return cells | {"Other endings": _counts_label(row["outcomes"])}


def results_table(results: Results) -> Table:
    """Return a table with a line for each row of the results, and a caption that explains its measures.

    Its columns are those of success, of the horizon or of queries, whichever the evaluation measured.
    """
    caption = "Actions are the mean over solved tasks, beside DFS's expectation on those same tasks."
    if results["benchmark"]:
        caption = "The horizon is how many actions a model lasts without a mistake in half its games."
    elif results.get("queries"):
        caption = (
            "SPL is the mean of the shortest path over the path taken, with 0 for a goal that was missed. "
            "First choices are those at forks on the way to the goal. Recovered is the share of games with a "
            "wrong first choice that still found the goal."
        )
    rows = list(map(_cells, results["rows"]))
    columns = list(dict.fromkeys(column for cells in rows for column in cells)) or ["Model"]
    return Table(columns, [[cells.get(column, "-") for column in columns] for cells in rows], caption)


def mistakes_table(rows: list[Row]) -> Table:
    """Return the table of how long each row lasted, its first mistakes, their causes, and its own memory."""
    table = []
    for row in rows:
        curve, held = row.get("without_mistake"), row.get("held_over_fewest")
        lasted = "{1:.3f} after {0:,} actions".format(*curve[-1]) if curve else "-"
        own = (
            f"{row['needed_turns_erased']} needed turns erased; held {held:.2f} of the fewest"
            if held
            else "-"
        )
        counts = row.get("first_mistakes", {}), row.get("causes", {})
        table.append([row["model"], trees_label(row), lasted, *map(_counts_label, counts), own])
    return Table(["Model", "Trees", "Without a mistake", "First mistakes", "Causes", "Own memory"], table)


def _write_charts(folder: Path, rows: list[Row]) -> None:
    """Write to the folder those of success.svg and mistakes.svg for which the rows have data.

    The first shows success against depth or, with queries, goals found against actions. The second shows the
    share of games without a mistake on each model's deepest trees, and is left out with queries.
    """
    from agents.reporting.plotting import write_curves  # matplotlib is slow to import.

    unscored = Counter[str]()
    for row in rows:
        unscored[row["model"]] += row["episodes"] - row["scored_episodes"]
    by_depth = defaultdict(list)
    by_budget: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(dict)
    deepest = {}
    for row in rows:
        model, trees = row["model"], trees_label(row)
        if unscored[model]:
            model += f" ({unscored[model]} games unscored)"
        name = model + trees.removeprefix(f"depth {row['depth']}")
        if finding := row.get("finding"):
            line = model if row["memory"] == ALL else f"{model}, memory {row['memory']}"
            by_budget[f"budget of actions: {row['task_group']}"][line] = [(1, 0), *finding["found_after"]]
        elif curve := row.get("without_mistake"):
            deepest[name] = f"{model}, {trees}", [(1, 1), *curve]
        if row["success_interval"] and "task_group" not in row:
            by_depth[name].append((row["depth"], row["success_rate"] or 0, *row["success_interval"]))
    if by_budget:
        write_curves(folder / PLOT_FILE, "goals found", by_budget, steps=True)
    if by_depth:
        write_curves(folder / PLOT_FILE, "success", {"depth": by_depth}, steps=False)
    if curves := dict(deepest.values()):
        write_curves(folder / MISTAKES_FILE, "games without a mistake", {"actions": curves}, steps=True)


def write_report(path: Path, results: Results, episodes: Iterable[StoredEpisode]) -> None:
    """Write an evaluation's page, with its tables, charts and replays, to a folder that has no charts yet.

    The charts also stay beside it, as files of their own.
    """
    rows = results["rows"]
    _write_charts(path.parent, rows)
    write_page(
        path,
        "evaluation.html",
        results=results,
        results_table=results_table(results),
        mistakes_table=mistakes_table(rows),
        charts={file.stem: b64encode(file.read_bytes()).decode() for file in path.parent.glob("*.svg")},
        replays=choose_replays(episodes, {(row["model"], cell_of(row)): trees_label(row) for row in rows}),
    )
