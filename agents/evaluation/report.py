"""Results as a terminal table and as a page."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from agents.evaluation.played import Played
from agents.evaluation.replays import chosen_episodes, replay
from agents.evaluation.schema import Finding, Results, Row, cell_of
from agents.reporting.intervals import show
from agents.reporting.pages import write_page
from agents.reporting.tables import Table
from tree_tasks.game.horizon import horizon_text
from tree_tasks.game.moves import Outcome
from tree_tasks.interfaces import usual_interface

REPORT_FILE, PLOT_FILE, MISTAKES_FILE = "report.html", "success.svg", "mistakes.svg"
COLUMNS = ("Model", "Trees", "Episodes", "Success [95%]", "Actions / DFS", "Dead end → up", "Other endings")
HORIZON_COLUMNS = ("Model", "Trees", "Episodes", "Step limit", "Horizon [95%]", "First mistakes")
FINDING_COLUMNS = (
    "Model",
    "Trees",
    "Episodes",
    "SPL [95%]",
    "Found within actions",
    "First choice right",
    "Recovered",
    "Other endings",
)


def trees_label(row: Mapping[str, Any]) -> str:
    prior = f", prior {' '.join(f'{p:.2g}' for p in row['goal_prior'])}" if row["goal_prior"] else ""
    usual = usual_interface(has_query="finding" in row).name
    split = (row.get("tasks") or {}).get("split")
    group = None if row.get("task_group") == row.get("interface") else row.get("task_group")
    shape = "" if row["shape"] == "perfect" else f", {row['shape']}"
    k = "" if row["k"] == 3 else f", k = {row['k']}"
    return (
        (group or f"depth {row['depth']}{shape}{k}{prior}")
        + (f", {split} split" if split not in (None, "test") else "")
        + ("" if row.get("interface", usual) == usual else f", in {row['interface']}")
    )


def success_label(row: Row) -> str:
    if row["success_rate"] is None or row["success_interval"] is None:
        return "-"
    return "{:.3f} [{:.3f}, {:.3f}]".format(row["success_rate"], *row["success_interval"])


def mistakes_label(row: Row) -> str:
    return (
        ", ".join(f"{kind.replace('_', ' ')} {count}" for kind, count in row["first_mistakes"].items()) or "-"
    )


def columns_of(results: Results) -> tuple[str, ...]:
    return (
        HORIZON_COLUMNS
        if results.get("benchmark")
        else FINDING_COLUMNS
        if results.get("queries")
        else COLUMNS
    )


def legend_of(results: Results) -> str:
    if results.get("benchmark"):
        return "The horizon is how many actions a model lasts without a mistake in half its games."
    if results.get("queries"):
        return (
            "SPL is the mean of the shortest path over the path taken, with 0 for a goal that was missed. "
            "First choices are those at forks on the way to the goal. Recovered is the share of games with a "
            "wrong first choice that still found the goal."
        )
    return "Actions are the mean over solved tasks, beside DFS's expectation on those same tasks."


def _finding_cells(finding: Finding | None) -> list[str]:
    if not finding:
        return ["-"] * 4
    within = finding["success_within"]
    budgets = dict.fromkeys(each for each in ("10", list(within)[-1]) if each in within)
    found = "; ".join(f"{budget}: {show(within[budget])}" for budget in budgets)
    return [show(finding["spl"]), found, show(finding["first_choice"]), show(finding["recovery"])]


def cells(row: Row) -> list[str]:
    """One row of results in words, in the order of its columns."""
    success = success_label(row)
    episodes = str(row["episodes"])
    if row["scored_episodes"] < row["episodes"]:
        episodes = f"{row['scored_episodes']} of {episodes}"
    if "horizon" in row:
        horizon = horizon_text(row["horizon"]) if row["horizon"] else "-"
        return [
            row["model"],
            trees_label(row),
            episodes,
            str(row["step_limit"]),
            horizon,
            mistakes_label(row),
        ]
    if row["scored_episodes"] < row["episodes"] and row["success_bounds"]:
        success += "; {:.3f} to {:.3f} with the others as lost or won".format(*row["success_bounds"])
    early = row["up_at_root_after_leaving_early"]
    endings = [
        f"{outcome.replace('_', ' ')} {count}"
        + (f" ({early} left early)" if outcome == Outcome.UP_AT_ROOT and early else "")
        for outcome, count in sorted(row["outcomes"].items(), key=lambda item: -item[1])
        if count and outcome != Outcome.GOAL
    ]
    if row.get("not_canonical_share"):
        endings.append(f"replies not canonical {row['not_canonical_share']:.1%}")
    if "finding" in row:
        return [
            row["model"],
            trees_label(row),
            episodes,
            *_finding_cells(row["finding"]),
            ", ".join(endings) or "-",
        ]
    return [
        row["model"],
        trees_label(row),
        episodes,
        success,
        "-" if row["mean_actions"] is None else f"{row['mean_actions']:.1f} / {row['mean_dfs_actions']:.1f}",
        "-" if row["up_after_dead_end"] is None else f"{row['up_after_dead_end']:.3f}",
        ", ".join(endings) or "-",
    ]


def results_table(results: Results) -> Table:
    return Table(columns_of(results), list(map(cells, results["rows"])), legend_of(results))


def _curves(results: Results) -> dict[str, list[Row]]:
    """The rows of each model and kind of tree, by depth."""
    curves: dict[str, list[Row]] = {}
    for row in results["rows"]:
        if row["success_rate"] is not None and "task_group" not in row:
            curves.setdefault(
                row["model"] + trees_label(row).removeprefix(f"depth {row['depth']}"), []
            ).append(row)
    return curves


def _survival(results: Results) -> dict[str, list[tuple[int, float]]]:
    """For each model and kind of tree, the curve of its deepest trees."""
    deepest = {
        (row["model"], cell_of(row)._replace(depth=0)): row for row in results["rows"] if "finding" not in row
    }
    curves = {f"{row['model']}, {trees_label(row)}": row.get("without_mistake") for row in deepest.values()}
    return {name: curve for name, curve in curves.items() if curve}


def _budgets(results: Results) -> dict[str, dict[str, list[tuple[int, float]]]]:
    """For each kind of tree and each model, the share of goals found against the number of actions."""
    charts: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for row in results["rows"]:
        if finding := row.get("finding"):
            charts.setdefault(row["task_group"], {})[row["model"]] = finding["found_after"]
    return charts


def write_plots(folder: Path, results: Results) -> None:
    if results.get("queries"):
        write_page(folder / PLOT_FILE, "budgets.svg", budgets=_budgets(results))
        return
    if not results.get("benchmark"):
        write_page(folder / PLOT_FILE, "success.svg", curves=_curves(results))
    write_page(folder / MISTAKES_FILE, "mistakes.svg", survival=_survival(results))


def write_report(path: Path, results: Results, episodes: Iterable[Played]) -> None:
    labels = {(row["model"], cell_of(row)): trees_label(row) for row in results["rows"]}
    chosen = chosen_episodes(episodes, list(results["models"]))
    rows = [(row, cells(row)) for row in results["rows"]]
    write_page(
        path,
        "evaluation.html",
        results=results,
        columns=columns_of(results),
        legend=legend_of(results),
        budgets=_budgets(results),
        survival=_survival(results),
        mistakes=[
            (row["model"], trees_label(row), mistakes_label(row))
            for row in results["rows"]
            if "first_mistakes" in row
        ],
        rows=rows,
        replays=[
            replay(played, labels.get((played.model, played.slot.cell), "an unfinished row"))
            for played in chosen
        ],
        curves=_curves(results),
    )
