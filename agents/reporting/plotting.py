"""The look that all figures share. They are drawn without pyplot, so no display or global state is used."""

from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from agents.run_folder import StageRecord

BLUE, ORANGE, GREEN, RED, PURPLE, GREY = "#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#8a8f98"


def panels(rows: int, columns: int, size: tuple[float, float], **options: Any) -> tuple[Figure, list[Any]]:
    """Return a figure of `size` inches and its axes, row by row. `options` go to `subplots`."""
    figure = Figure(figsize=size, layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for axis in axes:
        axis.spines[["top", "right"]].set_visible(False)
    return figure, axes


def episode_axis(axis: Axes, stages: list[StageRecord]) -> None:
    """Label the x axis in episodes, and shade every second stage of the curriculum.

    The scale is a square root, since most is learned in the first tenth of a run.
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


def save(figure: Figure, path: Path) -> None:
    """Write a figure at the resolution that all of ours have."""
    figure.savefig(path, dpi=130)
