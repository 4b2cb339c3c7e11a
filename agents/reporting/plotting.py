"""The look that all figures share. They are drawn without pyplot, so no display or global state is used."""

import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from agents.run_folder import StageRecord

BLUE, ORANGE, GREEN, RED, PURPLE, GREY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#8a8f98"
Curves = Mapping[str, Sequence[Sequence[float]]]
"""Each curve's points, by its name. A point is an x and a share, which the ends of an interval may follow."""


def panels(rows: int, columns: int, size: tuple[float, float], **options: Any) -> tuple[Figure, list[Any]]:
    """Return a figure of `size` inches and its axes, row by row. `options` go to `subplots`."""
    figure = Figure(figsize=size, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def episode_axis(axis: Axes, stages: list[StageRecord]) -> None:
    """Put the x axis in episodes on a square-root scale, and mark the curriculum's stages on it.

    Each stage is labelled with its depth, and every second one is shaded. Call it after the curves are drawn.
    """
    end = max(axis.dataLim.x1, 1) if axis.lines else 1
    axis.set_xscale("function", functions=(lambda x: np.sqrt(np.abs(x)), np.square))
    axis.set_xlabel("episodes (square-root scale)")
    axis.set_xticks([0, *(float(f"{end * share:.1g}") for share in (0.02, 0.1, 0.25, 0.5, 0.97))])
    axis.xaxis.set_major_formatter(EngFormatter(sep=""))
    axis.set_xlim(0, end)
    start = 0
    for number, stage in enumerate(stages):
        stop = end if number == len(stages) - 1 else stage["passed_at"] or end
        if number % 2 == 0:
            axis.axvspan(start, stop, color="black", alpha=0.06, linewidth=0)
        axis.text(
            ((start**0.5 + stop**0.5) / 2) ** 2,
            1.0,
            f"depth {stage['depth']}",
            transform=axis.get_xaxis_transform(),
            ha="center",
            va="bottom",
            fontsize=8,
            color="#555",
        )
        if stop >= end:
            return
        start = stop


@rc_context({"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False, "text.usetex": False})
def write_curves(path: Path, y_label: str, charts: Mapping[str, Curves], *, steps: bool) -> None:
    """Write an SVG file of charts, which are given by the label of their x axis, with one legend below them.

    With `steps`, the curves are stairs on a logarithmic axis. Otherwise their points have intervals.
    Names stay plain text. The sizes are fixed, since a layout engine would draw everything twice.
    """
    names = list(dict.fromkeys(name for curves in charts.values() for name in curves))
    height = 3 * len(charts) + 0.22 * len(names) + 0.2
    figure = Figure(figsize=(max(5, 1 + max(map(len, names)) / 12), height))
    lines = {}
    for row, (x_label, curves) in enumerate(charts.items()):
        place = (0.13, 1 - (3 * row + 2.5) / height, 0.84, 2.4 / height)
        axis = figure.add_axes(place, xlabel=x_label, ylabel=y_label, ylim=(-0.03, 1.03))
        for name, points in curves.items():
            number = names.index(name)  # Curves differ in colour and dash, so that equal ones show through.
            x, shares, *interval = np.transpose(points)
            colour, dash = f"C{number % 10}", ("-", "--", ":")[number % 3]
            if steps:
                (lines[name],) = axis.step(x, shares, colour + dash, where="post")
            else:
                (lines[name],) = axis.plot(x, shares, f"{colour}o{dash}")
                axis.vlines(x, *interval, color=colour)
        if steps:
            axis.set_xscale("log", base=2)
        else:
            axis.locator_params("x", integer=True, min_n_ticks=1)
        axis.xaxis.set_major_formatter("{x:,.0f}")
    figure.legend(lines.values(), lines.keys(), loc="lower center", frameon=False)
    with warnings.catch_warnings(action="ignore"):  # A browser finds the glyphs that matplotlib's font lacks.
        figure.savefig(path, metadata={"Date": None})


def save(figure: Figure, path: Path) -> None:
    """Write a figure to `path` at 130 dots an inch."""
    figure.savefig(path, dpi=130)
