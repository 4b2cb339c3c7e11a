"""The figures of the results pages. A study's figure is saved as results/STUDY.png."""

import numpy as np
from matplotlib.figure import Figure

from agents.circuits.figures import BEHAVIOURS, heads_by_interface, over_training, plot_timelines
from agents.reporting.plotting import BLUE, panels
from training.studies import ANALYSED, CHAT_AGENT, CURRICULA, FIND_FLAGS, FORGETTING, RANKED, Results
from tree_tasks.game.moves import STATUSES
from tree_tasks.storage.files import JsonObject


def dot_plot(quantity: str, points: list[tuple[str, float]]) -> Figure:
    """Plot each (label, value) as a dot on its label's line."""
    figure, (axis,) = panels(1, 1, (7.5, 0.8 + 0.3 * len(dict(points))))
    for label, value in points:
        axis.scatter(value, label, color=BLUE, alpha=0.5)
    axis.set_xlabel(quantity)
    axis.grid(alpha=0.3)
    axis.invert_yaxis()
    return figure


def success_by_depth(runs: list[JsonObject]) -> Figure:
    """Plot each run's success on each kind of tree."""
    points = [
        (f"{row['shape']}, depth {row['depth']}", row["success_rate"]) for run in runs for row in run["rows"]
    ]
    return dot_plot("success", points)


def paper_matrices(results: Results) -> Figure:
    """Draw the four matrices of the paper's model, one to a row, at several snapshots of seed 0."""
    run = results["paper"][0]
    snapshots = run["matrices"]
    figure, axes = panels(4, len(snapshots), (12.5, 8), height_ratios=[3, 1.2, 2, 2], sharey="row")
    children = [str(child + 1) for child in range(run["recipe"]["k"])]
    actions = ["up", *(f"down {child}" for child in children)]
    labels = STATUSES[:2]
    titles_and_ticks = {
        "B": ("previous node\nby node", [], []),
        "C": ("label\nby label", labels, labels),
        "P": ("action\nby previous action", actions, ["up", *children, "filler"]),
        "Q": ("action\nby label", actions, labels),
    }
    for column, (episodes, matrices) in enumerate(snapshots.items()):
        axes[column].set_title(f"{int(episodes):,} episodes")
        for axis, name in zip(axes[column :: len(snapshots)], "BCPQ", strict=True):
            title, down, across = titles_and_ticks[name]
            limit = max(np.abs(matrices[name]).max(), 0.1)
            figure.colorbar(
                axis.imshow(matrices[name], cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
            )
            axis.set_xticks(range(len(across)), across, fontsize=8)
            axis.set_yticks(range(len(down)), down, fontsize=8)
            if column == 0:
                axis.set_ylabel(f"{name}: {title}")
    axes[0].set_yticks([len(matrices["B"]) - 1], ["filler"], fontsize=8)
    return figure


def circuit_over_training(results: Results) -> Figure:
    """Plot the behaviour and the heads of the default run's seed 0 at each of its snapshots."""
    run = results["default"][0]
    heads = {role: evidence["heads"] for role, evidence in run["circuit"]["roles"].items()}
    return over_training(run["circuit"]["timeline"], heads, run["stages"])


def skills_over_training(results: Results) -> Figure:
    """Plot each skill through the training of seeds 0 to 2, with a panel for each model and curriculum."""
    figure, axes = panels(2, 3, (13, 6.8), sharey=True)
    for axis, recipe in zip(axes, CURRICULA, strict=True):
        if runs := results[recipe][:3]:
            plot_timelines(
                axis, recipe, [run["circuit"]["timeline"] for run in runs], BEHAVIOURS, runs[0]["stages"]
            )
    figure.legend(handles=axes[0].lines[:4], loc="outside lower center", ncols=4, frameon=False)
    return figure


def predicted_mistakes(results: Results) -> Figure:
    """Plot, for each analysis and role, the share of games that its removal loses as predicted."""
    points = [
        (f"{recipe}, without {role}", removal["predicted_mistake"]["mean"])
        for recipe in ANALYSED
        for run in results[recipe]
        for circuit in run.get("circuits", [])
        for role, removal in circuit["removals"].items()
    ]
    return dot_plot("games lost by the predicted mistake", points)


def order_of_search(results: Results) -> Figure:
    """Plot the share of nodes that each run searches in the prior's order."""
    points = [(recipe, run["ranking"]["in_order"]) for recipe in RANKED for run in results[recipe]]
    return dot_plot("nodes searched in the prior's order", points)


def chat_by_interface(results: Results) -> Figure:
    """Plot the chat agent's success in each held-out interface, with and without its switches."""
    tests = results[CHAT_AGENT][0]["tests"]
    rows = tests["transfer"] + tests["switched-off"]
    points = [(f"{row['model']} in {row['task_group']}", row["success_rate"]) for row in rows]
    return dot_plot("success at depth 2", points)


def spl_by_model(results: Results) -> Figure:
    """Plot each model's SPL in each hierarchy of the benchmark `find`, by the size of the trees."""
    points = [
        (f"{row['task_group'].partition(', ')[2]}: {row['model']}", row["finding"]["spl"]["mean"])
        for recipe in FIND_FLAGS
        for run in results[recipe]
        for row in run["rows"]
    ]
    return dot_plot("SPL", sorted(points))


def success_by_memory(results: Results) -> Figure:
    """Plot the success at depth 4 of each run on forgetting, under each memory that it played in."""
    points = [
        (f"{recipe}, {row['memory']}", row["success_rate"])
        for recipe in FORGETTING
        for run in results[recipe]
        for row in run["rows"]
        if row["depth"] == 4
    ]
    return dot_plot("success at depth 4", points)


FIGURES = {
    "depth": lambda results: success_by_depth(results["default"] + results["replication"]),
    "paper": paper_matrices,
    "circuits": predicted_mistakes,
    "model": circuit_over_training,
    "curriculum": skills_over_training,
    "ranked": order_of_search,
    "pretrained": lambda results: success_by_depth(results["distilgpt2"]),
    "chat": chat_by_interface,
    "chat_circuit": lambda results: heads_by_interface(results[CHAT_AGENT][0]["chat_circuit"]),
    "find": spl_by_model,
    "forget": success_by_memory,
}
"""Each study's figure, which can be drawn once the study's first recipe has run."""
