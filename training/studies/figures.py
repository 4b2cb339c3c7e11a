"""The figures of the results pages. A study's figure is saved as results/STUDY.png."""

from statistics import mean, median

import numpy as np
from matplotlib.figure import Figure

from agents.circuits.figures import BEHAVIOURS, heads_by_interface, over_training, plot_timelines
from agents.reporting.plotting import BLUE, ORANGE, panels
from training.studies import CHAT_AGENT, CURRICULA, FIND_FLAGS, Results
from training.studies.tables import by_tier_and_model, success_rates
from tree_tasks.game.moves import STATUSES


def success_by_depth(results: Results) -> Figure:
    """Plot the success of the default runs against the depth, on perfect and on irregular trees."""
    figure, (axis,) = panels(1, 1, (6.5, 3.4))
    for shape, colour in (("perfect", BLUE), ("full", ORANGE)):
        seeds = [success_rates(run, shape) for run in results["default"]]
        depths = list(seeds[0])
        rates = [[seed[depth] for seed in seeds] for depth in depths]
        axis.plot(
            depths, list(map(median, rates)), color=colour, label=f"{shape} trees: median, and each seed"
        )
        axis.plot(depths, rates, "o", color=colour, alpha=0.5, markersize=4)
    axis.axvspan(0.7, 2.3, color="black", alpha=0.06, linewidth=0, label="trained on")
    axis.set(xlabel="depth", ylabel="success")
    axis.legend(frameon=False, loc="lower left")
    return figure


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


def distilgpt2_training(results: Results) -> Figure:
    """Plot the success of each seed of distilgpt2 through its training."""
    figure, (axis,) = panels(1, 1, (7, 3.4))
    runs, title = results["distilgpt2"], "The success of each seed of distilgpt2 in training"
    plot_timelines(axis, title, [run["history"] for run in runs], BEHAVIOURS, runs[0]["stages"])
    return figure


def chat_by_interface(results: Results) -> Figure:
    """Draw the chat agent's success at depth 2 in each interface, as bars with their intervals."""
    tests = results[CHAT_AGENT][0]["tests"]
    figure, (axis,) = panels(1, 1, (7.5, 3))
    series = {
        "trained in": {test: tests[test][0] for test in ("updown", "drawn")},
        "held out": {row["task_group"]: row for row in tests["transfer"]},
    }
    for label, rows in series.items():
        axis.bar(list(rows), [row["success_rate"] for row in rows.values()], label=label)
        for interface, row in rows.items():
            axis.vlines(interface, *row["success_interval"], color="black")
    axis.set(ylabel="success at depth 2", ylim=(0, 1.15))
    axis.legend(frameon=False, ncols=2, loc="upper right")
    return figure


def goals_by_budget(results: Results) -> Figure:
    """Plot the share of goals that each model finds against the number of actions that it is allowed.

    There is a panel for hierarchies cut to depth 2, one for depth 3, and one for whole hierarchies.
    """
    figure, axes = panels(1, 3, (11, 3.3))
    axis_of = dict(zip(("cut to depth 2", "cut to depth 3", "whole"), axes, strict=True))
    budgets = range(1, 101)
    for run in (run for recipe in FIND_FLAGS for run in results[recipe]):
        for (tier, model), rows in by_tier_and_model(run["rows"]).items():
            curves = [row["finding"]["found_after"] for row in rows]
            shares = [mean(_share_within(curve, budget) for curve in curves) for budget in budgets]
            axis_of[tier].step(budgets, shares, where="post", label=model)
            axis_of[tier].set(title=tier, xscale="log", xlabel="budget of actions", ylim=(0, 1.02))
    axes[0].set_ylabel("goals found, over the four hierarchies")
    axes[-1].legend(*axes[0].get_legend_handles_labels(), frameon=False)
    return figure


def _share_within(curve: list[list[float]], budget: int) -> float:
    """Return the share of goals found within a budget, from a rising curve of (actions, share) points."""
    return max((share for actions, share in curve if actions <= budget), default=0)


FIGURES = {
    "depth": success_by_depth,
    "paper": paper_matrices,
    "model": circuit_over_training,
    "curriculum": skills_over_training,
    "pretrained": distilgpt2_training,
    "chat": chat_by_interface,
    "chat_circuit": lambda results: heads_by_interface(results[CHAT_AGENT][0]["chat_circuit"]),
    "find": goals_by_budget,
}
"""Each study's figure, which can be drawn once the study's first recipe has run."""
