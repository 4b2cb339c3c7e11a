"""The analysis as figures, drawn from the contents of `circuit.json`."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from agents.circuits.roles import ROLES
from agents.circuits.verdict import listed
from agents.reporting.plotting import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, episode_axis, panels
from tree_tasks.storage.files import JsonObject

_ENDINGS = {
    "goal": GREEN,
    "repeated_move": BLUE,
    "down_at_leaf": ORANGE,
    "up_at_root": PURPLE,
    "context_full": GREY,
}
_ERRORS = {"repeated_move": BLUE, "down_at_leaf": ORANGE, "up_too_early": PURPLE}
_ROLE_COLOURS = dict(zip(ROLES, (BLUE, ORANGE), strict=True))


def head_maps(circuit: JsonObject) -> Figure:
    layers, heads = (size + 1 for size in circuit["heads"][-1]["head"])
    figure, axes = panels(1, 5, (13, 2.9 + 0.09 * layers))

    def grid(*keys: str) -> np.ndarray:
        return np.array([entry[keys[0]][keys[1]]["mean"] for entry in circuit["heads"]]).reshape(
            layers, heads
        )

    maps = [
        ("Attention on earlier\nmoves from this node", "history", grid("attention", "earlier_moves")),
        ("Direct effect: untried\nover tried (nats)", "history", grid("direct_effect", "history")),
        ("Attention on the status\nand tokens like it", "failure", grid("attention", "same_status")),
        ("Direct effect: up at\ndead ends (nats)", "failure", grid("direct_effect", "failure")),
        ("Attention on\nthe first token", None, grid("attention", "first_token")),
    ]
    for axis, (title, role, values) in zip(axes, maps, strict=True):
        limit = 1.0 if title.startswith("Attention") else max(np.abs(values).max(), 0.1)
        colours = (
            {"cmap": "Blues", "vmin": 0}
            if title.startswith("Attention")
            else {"cmap": "RdBu", "vmin": -limit}
        )
        figure.colorbar(axis.imshow(values, vmax=limit, aspect="auto", origin="lower", **colours), ax=axis)
        axis.set(xlabel="head", ylabel="layer")
        axis.set_title(title, fontsize=10)
        for ruler in (axis.xaxis, axis.yaxis):
            ruler.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        for (layer, head), value in np.ndenumerate(values if values.size <= 16 else np.empty((0, 0))):
            axis.text(
                head,
                layer,
                f"{value:z.2f}",
                ha="center",
                va="center",
                color="white" if abs(value) > 0.6 * limit else "black",
            )
        for layer, head in circuit.get(f"{role}_heads", []):
            axis.add_patch(
                Rectangle((head - 0.47, layer - 0.47), 0.94, 0.94, fill=False, edgecolor=RED, linewidth=2)
            )
    return figure


def faithfulness(circuit: JsonObject) -> Figure:
    figure, axes = panels(1, 2, (10, 3.3))
    for axis, (role, evidence) in zip(axes, circuit["roles"].items(), strict=True):
        axis.set_title(f"{role.capitalize()}: the share of the gap that patching moves", fontsize=10)
        if not (curve := evidence["faithfulness"]):
            axis.text(0.5, 0.5, "The decision does not follow this fact.", ha="center")
            axis.set_axis_off()
            continue
        sizes = [point["size"] for point in curve]
        colour = _ROLE_COLOURS[role]
        middle, low, high = ([point["share"][key] for point in curve] for key in ("mean", "low", "high"))
        axis.plot(sizes, middle, ".-", color=colour, label="the top heads")
        axis.fill_between(sizes, low, high, color=colour, alpha=0.2, linewidth=0)
        axis.plot(sizes, [point["random"] for point in curve], ".--", color=GREY, label="random heads")
        axis.fill_between(
            sizes,
            *zip(*(point["random_range"] for point in curve), strict=True),
            color=GREY,
            alpha=0.2,
            linewidth=0,
        )
        if evidence["heads"]:
            axis.axvline(len(evidence["heads"]), color=RED, linewidth=1, label="the smallest set")
        axis.set_xscale("log", base=2)
        axis.xaxis.set_major_formatter("{x:g}")
        axis.set_xlabel("number of heads")
        axis.legend(frameon=False, fontsize=8)
    return figure


def ablation_bars(circuit: JsonObject) -> Figure:
    """How games end under each ablation or, for a model that cannot play, its mistakes on probes."""
    conditions = circuit["ablations"]
    figure, (axis,) = panels(1, 1, (8.5, 1.5 + 0.36 * len(conditions)))
    rows = np.arange(len(conditions))
    if circuit["plays"]:
        left = np.zeros(len(rows))
        for ending, colour in _ENDINGS.items():
            shares = np.array(
                [c["play"]["outcomes"].get(ending, 0) / c["play"]["episodes"] for c in conditions]
            )
            if shares.any():
                axis.barh(rows, shares, left=left, color=colour, label=ending.replace("_", " "))
            left += shares
        axis.set_xlabel(f"how {conditions[0]['play']['episodes']} games at depth {circuit['depth']} end")
    else:
        for offset, (error, colour) in enumerate(_ERRORS.items(), -1):
            axis.barh(
                rows + 0.27 * offset,
                [c["errors"][error]["mean"] for c in conditions],
                0.27,
                color=colour,
                label=error.replace("_", " "),
            )
        axis.set_xlabel("probability of each mistake on DFS transcripts")
    axis.set_yticks(rows, [condition["label"] for condition in conditions])
    axis.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5))
    figure.legend(loc="outside upper right", ncols=5, frameon=False)
    return figure


def over_training(circuit: JsonObject) -> Figure:
    timeline = circuit["timeline"]
    figure, axes = panels(1, 3, (13, 3.7))
    roles = [(role, f"{role} ({listed(heads, 3)})") for role, heads in timeline["heads"].items()]
    curves = [
        [
            ("success", f"success at depth {circuit['depth']}", GREEN),
            ("backtracks", "up at dead ends", ORANGE),
            ("avoids_repeats", "a new child when one is left", BLUE),
            ("leaves_exhausted", "up at exhausted nodes", PURPLE),
        ],
        [(f"{role}_attention", label, _ROLE_COLOURS[role]) for role, label in roles],
        [(f"{role}_patch", label, _ROLE_COLOURS[role]) for role, label in roles],
    ]
    titles = (
        "Behaviour (probability)",
        "Attention on the role's target",
        "Decision moved by patching (nats)",
    )
    for axis, title, lines in zip(axes, titles, curves, strict=True):
        points = timeline["points"]
        for key, label, colour in lines:
            if key in points[0]:
                axis.plot(
                    [p["episodes"] for p in points],
                    [p[key] for p in points],
                    ".-",
                    color=colour,
                    label=label,
                    clip_on=False,
                )
        axis.set_title(title, fontsize=10, pad=16)
        episode_axis(axis, timeline["stages"])
        if axis.lines:
            axis.legend(frameon=False, fontsize=8, loc="lower right")
    for axis in axes[:2]:
        axis.set_ylim(0, 1.02)
    axes[2].axhline(0, color=GREY, linewidth=0.8)
    return figure
