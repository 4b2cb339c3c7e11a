"""An evaluation's results as a table, as charts, and as a page that replays episodes."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from agents.evaluation.results import Results, Row, cell_of
from agents.evaluation.transcripts import StoredEpisode
from agents.reporting.intervals import show
from agents.reporting.pages import LineChart, write_page
from agents.reporting.tables import Meter, Table
from tree_tasks import Outcome, Task
from tree_tasks.game.searchers import horizon_text
from tree_tasks.interfaces import usual_interface
from tree_tasks.storage.files import JsonObject

REPORT_FILE, PLOT_FILE, MISTAKES_FILE = "report.html", "success.svg", "mistakes.svg"
REPLAYS_PER_OUTCOME = 2
MOST_MOVES, MOST_CHARACTERS = 500, 2000
"""Of a longer episode the end is shown, and of a longer text both ends."""
DRAWN_NODES, DRAWN_NAME = 130, 8
"""A larger tree, or one with a longer name, is shown as an outline."""
MOST_LISTED = 8
"""Of a node with more children, an outline lists only those on the way to the agent or the goal."""


def trees_label(row: Row, *, with_interface: bool = True) -> str:
    """Return a row's kind of tree in words, which leave out whatever is the default."""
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
        parts.append(f"{row['tasks']['split']} split")
    if with_interface and row["interface"] != usual_interface(has_query="finding" in row).name:
        parts.append(f"in {row['interface']}")
    return ", ".join(parts)


def success_label(row: Row) -> str:
    """Return a row's success rate and its interval in words."""
    if row["success_rate"] is None or not row["success_interval"]:
        return "-"
    return "{:.3f} [{:.3f}, {:.3f}]".format(row["success_rate"], *row["success_interval"])


def _mistakes_label(row: Row) -> str:
    """Return the counts of a row's first mistakes in words."""
    return (
        ", ".join(f"{kind} {count}" for kind, count in row["first_mistakes"].items()).replace("_", " ") or "-"
    )


def _endings_label(row: Row) -> str:
    """Return the counts of a row's endings other than the goal in words, the commonest first."""
    endings = []
    for outcome, count in sorted(row["outcomes"].items(), key=lambda item: -item[1]):
        if count and outcome != Outcome.GOAL:
            endings.append(f"{outcome.replace('_', ' ')} {count}")
        if outcome == Outcome.UP_AT_ROOT and (early := row["up_at_root_after_leaving_early"]):
            endings[-1] += f" ({early} left early)"
    if row.get("not_canonical_share"):
        endings.append(f"replies not canonical {row['not_canonical_share']:.1%}")
    return ", ".join(endings) or "-"


def _cells(row: Row) -> dict[str, object]:
    """Return a row's cells by column. The horizon and tasks with queries have columns of their own."""
    episodes, success = str(row["episodes"]), success_label(row)
    if row["scored_episodes"] < row["episodes"]:
        episodes = f"{row['scored_episodes']} of {episodes}"
        if row["success_bounds"]:
            success += "; {:.3f} to {:.3f} with the others as lost or won".format(*row["success_bounds"])
    cells: dict[str, object] = {"Model": row["model"], "Trees": trees_label(row), "Episodes": episodes}
    if "horizon" in row:
        return cells | {
            "Step limit": row["step_limit"],
            "Horizon [95%]": horizon_text(row["horizon"]) if row["horizon"] else "-",
            "First mistakes": _mistakes_label(row),
        }
    if "finding" in row:
        finding: JsonObject = dict(row["finding"] or {})
        within = finding.get("success_within", {})
        budgets = [budget for budget in within if budget in ("10", list(within)[-1])]
        cells |= {
            "SPL [95%]": show(finding.get("spl")),
            "Found within actions": "; ".join(f"{budget}: {show(within[budget])}" for budget in budgets)
            or "-",
            "First choice right": show(finding.get("first_choice")),
            "Recovered": show(finding.get("recovery")),
        }
    else:
        actions, went_up = row["mean_actions"], row["up_after_dead_end"]
        cells |= {
            "Success [95%]": Meter(success, row["success_rate"]),
            "Actions / DFS": "-" if actions is None else f"{actions:.1f} / {row['mean_dfs_actions']:.1f}",
            "Dead end → up": "-" if went_up is None else f"{went_up:.3f}",
        }
    return cells | {"Other endings": _endings_label(row)}


def results_table(results: Results) -> Table:
    """Return the table of an evaluation's rows."""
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
    columns = list(rows[0]) if rows else ["Model"]
    return Table(columns, [list(cells.values()) for cells in rows], caption, group_by=1)


def _success_charts(results: Results) -> list[LineChart]:
    """Return the chart of success against depth, or with queries one of goals found for each kind of tree."""
    by_depth: dict[str, list[tuple[Any, ...]]] = defaultdict(list)
    by_budget: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(dict)
    for row in results["rows"]:
        if finding := row.get("finding"):
            by_budget[row["task_group"]][row["model"]] = finding["found_after"]
        elif row["success_interval"] and "task_group" not in row:
            name = row["model"] + trees_label(row).removeprefix(f"depth {row['depth']}")
            by_depth[name].append((row["depth"], row["success_rate"], *row["success_interval"]))
    if not by_depth:
        return [
            _steps_chart(f"budget of actions: {trees}", "goals found", curves, start=0)
            for trees, curves in by_budget.items()
        ]
    depths = sorted({point[0] for points in by_depth.values() for point in points})
    return [LineChart("depth", "success", by_depth, depths, lambda x: (depths.index(x) + 0.5) / len(depths))]


def _mistake_charts(results: Results) -> list[LineChart]:
    """Return the chart of games without a mistake, for each model's deepest trees of each kind, if any."""
    deepest = {(row["model"], cell_of(row)._replace(depth=0)): row for row in results["rows"]}
    curves = {
        f"{row['model']}, {trees_label(row)}": curve
        for row in deepest.values()
        if (curve := row.get("without_mistake")) and "finding" not in row
    }
    return [_steps_chart("actions", "games without a mistake", curves, start=1)] if curves else []


def _steps_chart(
    x_label: str, y_label: str, curves: dict[str, list[tuple[int, float]]], start: float
) -> LineChart:
    """Return a chart of shares that begin at `start` and change in steps, against a logarithm of actions."""
    longest = max(2, *(steps[-1][0] for steps in curves.values()))
    corners = {}
    for name, steps in curves.items():
        corners[name] = points = [(1, start)]
        for actions, share in steps:
            points += [(actions, points[-1][1]), (actions, share)]
    ticks = [2**power for power in range(longest.bit_length())]
    return LineChart(x_label, y_label, corners, ticks, lambda actions: math.log(max(actions, 1), longest))


def write_charts(folder: Path, results: Results) -> None:
    """Write the charts that apply to these results as SVG files."""
    if not results["benchmark"]:
        write_page(folder / PLOT_FILE, "charts.svg", charts=_success_charts(results))
    if not results.get("queries"):
        write_page(folder / MISTAKES_FILE, "charts.svg", charts=_mistake_charts(results))


def write_report(path: Path, results: Results, episodes: Iterable[StoredEpisode]) -> None:
    """Write the page with an evaluation's tables, charts and replays."""
    rows = results["rows"]
    labels = {(row["model"], cell_of(row)): trees_label(row) for row in rows}
    mistakes = [
        [row["model"], trees_label(row), _mistakes_label(row)] for row in rows if "first_mistakes" in row
    ]
    by_trees = results.copy()
    by_trees["rows"] = sorted(
        rows, key=lambda row: (row.get("task_group", ""), row["depth"], trees_label(row))
    )
    write_page(
        path,
        "evaluation.html",
        results=results,
        results_table=results_table(by_trees),
        mistakes_table=Table(["Model", "Trees", "First mistakes"], mistakes),
        success_charts=_success_charts(results),
        mistake_charts=_mistake_charts(results),
        replays=[
            _replay(episode, labels.get((episode.model, episode.place[0]), "an unfinished row"))
            for episode in _episodes_to_replay(episodes, list(results["models"]))
        ],
    )


def _episodes_to_replay(episodes: Iterable[StoredEpisode], models: list[str]) -> list[StoredEpisode]:
    """Return the first few episodes of each row and outcome, in the order of the models."""
    groups: dict[object, list[StoredEpisode]] = defaultdict(list)

    def order(episode: StoredEpisode) -> tuple[int, int]:
        return models.index(episode.model), episode.record["index"]

    for episode in episodes:
        key = episode.model, episode.place[0], episode.outcome
        groups[key] = sorted([*groups[key], episode], key=order)[:REPLAYS_PER_OUTCOME]
    return sorted((episode for group in groups.values() for episode in group), key=order)


def _replay(episode: StoredEpisode, trees: str) -> JsonObject:
    """Return what the page needs to replay the end of an episode. `trees` is what its row is called."""
    record, count = episode.record, len(episode.steps)
    start = max(count - MOST_MOVES, 0)
    path = [0, *record["nodes"]][start:]
    task, numbers = _part_of_tree(episode.task, path)
    errors: list[str | None] = [step.error for step in episode.steps]
    moves_to_mistake, mistake = episode.lifetime
    if mistake and moves_to_mistake <= count:
        errors[moves_to_mistake - 1] = errors[moves_to_mistake - 1] or mistake
    wording = episode.wording(start)
    outcome = episode.outcome.replace("_", " ")
    return {
        "title": f"{episode.model} · {trees} · task {record['index']} · {outcome} after {count:,}",
        "task": task,
        "skipped": start,
        "path": [numbers[node] for node in path],
        **wording,
        "texts": list(map(_shortened, wording["texts"])),
        "actions": record["actions"][start:],
        "errors": errors[start:],
        "replies": [_shortened(reply) if reply else reply for reply in episode.replies[start:]],
        "ending": f"{outcome}. {record['detail'] or ''}",
    }


def _part_of_tree(task: Task, path: Sequence[int]) -> tuple[JsonObject, dict[int, int]]:
    """Return the nodes that the page may show along this path, and the number that each has there."""
    is_drawn = len(task.names) <= DRAWN_NODES and max(map(len, task.labels)) <= DRAWN_NAME
    kept = set(range(len(task.names))) if is_drawn else set()
    for node in set().union(*map(task.path_to, {*path, task.goal})):
        kept.update([node, *task.children(node)[:MOST_LISTED]])
    numbers = {node: number for number, node in enumerate(sorted(kept))}
    names = task.labels if is_drawn else task.names
    shown = {
        "isDrawn": is_drawn,
        "k": task.k,
        "names": [names[node] for node in numbers],
        "parents": [numbers.get(task.parents[node], -1) for node in numbers],
        "mostListed": MOST_LISTED,
        "counts": list(map(task.count, numbers)),
        "goal": names[task.goal],
        "query": task.query,
        "goalNode": numbers[task.goal],
    }
    return shown, numbers


def _shortened(text: str) -> str:
    """Return the text, with its middle left out if it is long."""
    half = MOST_CHARACTERS // 2
    return text if len(text) <= MOST_CHARACTERS else f"{text[:half]} … {text[-half:]}"
