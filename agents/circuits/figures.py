"""The analysis as figures, drawn from the contents of circuit.json."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from agents.circuits.schema import Evidence, Head, head_name, head_names, roles_of
from agents.reporting.plotting import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, episode_axis, panels
from agents.run_folder import StageRecord
from tree_tasks.storage.files import JsonObject

COLOURS = {
    "history": BLUE,
    "failure": ORANGE,
    "ranking": GREEN,
    "goal": GREEN,
    "repeated_move": BLUE,
    "down_at_leaf": ORANGE,
    "up_at_root": PURPLE,
}
"""Of each role, and of each way to end a game. Any other is grey."""
ATTENTION_MAPS = {
    "earlier_moves": ("earlier moves from this node", "history"),
    "same_status": ("the status and tokens like it", "failure"),
    "first_token": ("the first token", None),
}
"""For each label that is mapped, its words and the role whose heads are framed."""
BEHAVIOURS = {
    "backtracks": ("Up at dead ends", ORANGE),
    "avoids_repeats": ("No repeats", BLUE),
    "leaves_exhausted": ("Up at exhausted nodes", PURPLE),
    "success": ("Success", GREEN),
}
"""The label and the colour of each behaviour in a timeline."""
MOST_SHOWN = 8
"""Of the heads that each interface picks."""


def attention_maps(circuit: JsonObject) -> Figure:
    """Draw where each head looks, by layer and head, with a frame round each role's heads."""
    layers = circuit["heads"][-1]["head"][0] + 1
    figure, axes = panels(1, len(ATTENTION_MAPS), (10, 2.9 + 0.09 * layers))
    for axis, (label, (words, role)) in zip(axes, ATTENTION_MAPS.items(), strict=True):
        values = np.reshape([entry["attention"][label]["mean"] for entry in circuit["heads"]], (layers, -1))
        attention_map(axis, values, f"Attention on\n{words}")
        for layer, head in circuit.get(f"{role}_heads", []):
            axis.add_patch(Rectangle((head - 0.47, layer - 0.47), 0.94, 0.94, fill=False, ec=RED, lw=2))
    return figure


def attention_map(axis: Axes, attention: np.ndarray, title: str) -> None:
    """Draw attention by layer and head as a heat map, with its values if they are few."""
    axis.figure.colorbar(axis.imshow(attention, "Blues", vmin=0, vmax=1, aspect="auto", origin="lower"))
    axis.set(xlabel="head", ylabel="layer", title=title)
    axis.locator_params(integer=True, min_n_ticks=1)
    if attention.size <= 16:
        _write_values(axis, attention, 0.6)


def heads_by_interface(circuit: JsonObject) -> Figure:
    """Draw, for each role of a chat agent, the best heads' shares of its effect in each interface."""
    roles = roles_of(circuit)
    figure, axes = panels(1, len(roles), (8, 5))
    for axis, role in zip(axes, roles, strict=True):
        axis.set_title(role.capitalize(), fontsize=11)
        interfaces, tests = zip(*interface_tests(circuit, role), strict=True)
        names = [
            interface["name"] + ("*" if interface["trained"] is False else "") for interface in interfaces
        ]
        heads = sorted({tuple(head) for evidence in tests for head in evidence["heads"][:MOST_SHOWN]})
        if not heads:
            axis.text(0.5, 0.5, "The decision does not\nfollow this fact.", ha="center")
            axis.set_axis_off()
            continue
        tables = [evidence["attributions"] for evidence in tests]
        shares = np.array(
            [[table[layer][head] if table else np.nan for table in tables] for layer, head in heads]
        )
        axis.imshow(shares, "Blues", vmin=0, vmax=0.3, aspect="auto", origin="lower")
        _write_values(axis, shares, 0.18)
        axis.set_yticks(range(len(heads)), map(head_name, heads), fontsize=8)
        axis.set_xticks(range(len(names)), names, rotation=35, ha="right", fontsize=9, parse_math=False)
    figure.supxlabel(
        "Each head's share of the effect. A star marks an interface that it never trained in.", size=9
    )
    return figure


def interface_tests(circuit: JsonObject, role: str) -> list[tuple[JsonObject, Evidence]]:
    """Return each interface in which a role of a chat agent was tested, with the evidence from it.

    Ranking has only one interface.
    """
    if role == "ranking":
        return [(circuit["ranked_in"], roles_of(circuit)[role])]
    return [(interface, interface["roles"][role]) for interface in circuit["interfaces"]]


def faithfulness(circuit: JsonObject) -> Figure:
    """Draw the share of each role's gap that its best heads carry, and random ones, against their number."""
    figure, (axis,) = panels(1, 1, (7, 3.4))
    for role, evidence in roles_of(circuit).items():
        curve = evidence.get("faithfulness") or []
        sizes = [point["size"] for point in curve]
        middle, low, high = ([point["share"][key] for point in curve] for key in ("mean", "low", "high"))
        label = f"{role}: {len(evidence['heads'])} picked" if curve else f"{role}: no clear gap"
        axis.plot(sizes, middle, ".-", color=COLOURS[role], label=label)
        axis.fill_between(sizes, low, high, color=COLOURS[role], alpha=0.2, linewidth=0)
        if by_chance := [point["random"] for point in curve if "random" in point]:
            axis.plot(sizes, by_chance, ":", color=COLOURS[role], label="random heads")
    axis.update_datalim([(1, 0), (2, 1)])  # The axes span at least this, also with no curve.
    axis.set_xscale("log", base=2)
    axis.xaxis.set_major_formatter("{x:g}")
    axis.set(xlabel="number of heads", ylabel="share of the gap")
    axis.legend(frameon=False)
    return figure


def ablation_bars(circuit: JsonObject) -> Figure:
    """Draw how games end under each ablation."""
    conditions, episodes = circuit["ablations"], circuit["play"]["episodes"]
    figure, (axis,) = panels(1, 1, (8.5, 1.5 + 0.36 * len(conditions)))
    labels, left = [condition["label"] for condition in conditions], np.zeros(len(conditions))
    outcomes = [condition["play"]["outcomes"] for condition in conditions]
    for name in dict.fromkeys(name for counts in outcomes for name in counts):
        shares = [counts.get(name, 0) / episodes for counts in outcomes]
        axis.barh(
            range(len(labels)),
            shares,
            left=left,
            tick_label=labels,
            color=COLOURS.get(name, GREY),
            label=name.replace("_", " "),
        )
        left += shares
    axis.set(xlabel=f"how {episodes} games at depth {circuit['depth']} end", xlim=(0, 1))
    axis.invert_yaxis()
    figure.legend(loc="outside upper right", ncols=5, frameon=False)
    return figure


def over_training(
    measures: JsonObject, heads: Mapping[str, Sequence[Head]], stages: list[StageRecord]
) -> Figure:
    """Draw success and skills, and each role's attention and patching effect, against episodes of training.

    `measures` maps the name of each quantity to its values at the snapshots.
    """
    roles = {role: (f"{role} ({head_names(heads[role], 3)})", COLOURS[role]) for role in heads}
    plots = {
        "Behaviour (probability)": BEHAVIOURS,
        "Attention on the role's target": {f"{role}_attention": roles[role] for role in roles},
        "Decision moved by patching (nats)": {f"{role}_patch": roles[role] for role in roles},
    }
    figure, axes = panels(1, len(plots), (13, 3.7))
    for axis, (title, lines) in zip(axes, plots.items(), strict=True):
        plot_timelines(axis, title, [measures], lines, stages)
        if axis.lines:
            axis.legend(frameon=False, fontsize=8, loc="lower right")
    for axis in axes[:2]:
        axis.set_ylim(0, 1.02)
    return figure


def plot_timelines(
    axis: Axes,
    title: str,
    timelines: Sequence[JsonObject],
    lines: Mapping[str, tuple[str, str]],
    stages: list[StageRecord],
) -> None:
    """Plot columns of timelines against the episodes. `lines` has the label and the colour of each column."""
    for measures in timelines:
        for key, (label, colour) in lines.items():
            if key in measures:
                axis.plot("episodes", key, ".-", data=measures, c=colour, label=label, clip_on=False)
    axis.set_title(title, fontsize=10, pad=16)
    episode_axis(axis, stages)


def _write_values(axis: Axes, values: np.ndarray, dark_above: float) -> None:
    """Write each value into its cell of a heat map, in white where the cell is dark."""
    for (row, column), value in np.ndenumerate(values):
        text = "-" if np.isnan(value) else f"{value:z.2f}"
        axis.text(
            column, row, text, ha="center", va="center", size=8, c="white" if value > dark_above else "black"
        )
