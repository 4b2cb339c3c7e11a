"""The analysis as figures, drawn from the contents of circuit.json."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from agents.circuits.schema import Evidence, head_name, head_names, roles_of
from agents.reporting.plotting import BLUE, GREEN, GREY, ORANGE, PURPLE, RED, episode_axis, panels
from tree_tasks.storage.files import JsonObject

COLOURS = {
    "history": BLUE,
    "failure": ORANGE,
    "ranking": GREEN,
    "goal": GREEN,
    "repeated_move": BLUE,
    "down_at_leaf": ORANGE,
    "up_at_root": PURPLE,
    "up_too_early": PURPLE,
}
"""Of each role, and of each way to end a game. Any other is grey."""
ATTENTION_MAPS = {
    "earlier_moves": ("earlier moves from this node", "history"),
    "same_status": ("the status and tokens like it", "failure"),
    "first_token": ("the first token", None),
}
"""For each label that is mapped, its words and the role whose heads are framed."""
MOST_SHOWN = 8
"""Of the heads that each interface picks."""


def draw_figures(circuit: JsonObject) -> dict[str, Figure]:
    """Return the figures that this analysis has, by file name."""
    figures = {"faithfulness.png": faithfulness(circuit)}
    if "interfaces" in circuit:
        return figures | {"heads.png": heads_by_interface(circuit)}
    if circuit["timeline"]:
        figures["over_training.png"] = over_training(circuit)
    return figures | {"heads.png": attention_maps(circuit), "ablations.png": ablation_bars(circuit)}


def attention_maps(circuit: JsonObject) -> Figure:
    """Draw where each head looks, by layer and head, with a frame round each role's heads."""
    layers = circuit["heads"][-1]["head"][0] + 1
    figure, axes = panels(1, len(ATTENTION_MAPS), (10, 2.9 + 0.09 * layers))
    for axis, (label, (words, role)) in zip(axes, ATTENTION_MAPS.items(), strict=True):
        values = np.reshape([entry["attention"][label]["mean"] for entry in circuit["heads"]], (layers, -1))
        figure.colorbar(axis.imshow(values, "Blues", vmin=0, vmax=1, aspect="auto", origin="lower"))
        axis.set(xlabel="head", ylabel="layer", title=f"Attention on\n{words}")
        axis.locator_params(integer=True, min_n_ticks=1)
        if values.size <= 16:
            _write_values(axis, values, 0.6)
        for layer, head in circuit.get(f"{role}_heads", []):
            axis.add_patch(Rectangle((head - 0.47, layer - 0.47), 0.94, 0.94, fill=False, ec=RED, lw=2))
    return figure


def heads_by_interface(circuit: JsonObject) -> Figure:
    """Draw, for each role of a chat agent, the best heads' shares of its effect in each interface."""
    roles = roles_of(circuit)
    figure, axes = panels(1, len(roles), (8, 5))
    for axis, role in zip(axes, roles, strict=True):
        axis.set_title(role.capitalize(), fontsize=11)
        names, tests = zip(*interface_tests(circuit, role, "*"), strict=True)
        heads = sorted({tuple(head) for evidence in tests for head in evidence["heads"][:MOST_SHOWN]})
        if not heads:
            axis.text(0.5, 0.5, "The decision does not\nfollow this fact.", ha="center")
            axis.set_axis_off()
            continue
        shares = np.full((len(heads), len(tests)), np.nan)
        for column, evidence in enumerate(tests):
            if evidence["attributions"]:
                shares[:, column] = [evidence["attributions"][layer][head] for layer, head in heads]
        axis.imshow(shares, "Blues", vmin=0, vmax=0.3, aspect="auto", origin="lower")
        _write_values(axis, shares, 0.18)
        axis.set_yticks(range(len(heads)), map(head_name, heads), fontsize=8)
        axis.set_xticks(range(len(names)), names, rotation=35, ha="right", fontsize=9, parse_math=False)
    figure.supxlabel(
        "Each head's share of the effect. A star marks an interface that it never trained in.", size=9
    )
    return figure


def interface_tests(circuit: JsonObject, role: str, untrained_mark: str) -> list[tuple[str, Evidence]]:
    """Return a chat agent's evidence for a role in each interface, under that interface's name."""
    tests = []
    for interface in circuit["interfaces"]:
        if role in interface["roles"]:
            where = circuit["ranked_in"] if role == "ranking" else interface
            tests.append(
                (where["name"] + ("" if where["trained"] else untrained_mark), interface["roles"][role])
            )
    return tests


def faithfulness(circuit: JsonObject) -> Figure:
    """Draw the share of each role's gap that its best heads carry, and random ones, against their number."""
    figure, (axis,) = panels(1, 1, (7, 3.4))
    for role, evidence in roles_of(circuit).items():
        curve = evidence.get("faithfulness") or evidence.get("curve") or []
        sizes = [point["size"] for point in curve]
        middle, low, high = ([point["share"][key] for point in curve] for key in ("mean", "low", "high"))
        label = f"{role}: {len(evidence['heads'])} picked" if curve else f"{role}: no clear gap"
        axis.plot(sizes, middle, ".-", color=COLOURS[role], label=label)
        axis.fill_between(sizes, low, high, color=COLOURS[role], alpha=0.2, linewidth=0)
        if evidence.get("faithfulness"):
            axis.plot(
                sizes, [point["random"] for point in curve], ":", color=COLOURS[role], label="random heads"
            )
    axis.update_datalim([(1, 0), (2, 1)])  # The axes span at least this, also with no curve.
    axis.set_xscale("log", base=2)
    axis.xaxis.set_major_formatter("{x:g}")
    axis.set(xlabel="number of heads", ylabel="share of the gap")
    axis.legend(frameon=False)
    return figure


def ablation_bars(circuit: JsonObject) -> Figure:
    """Draw how games end under each ablation or, for a model that cannot play, its mistakes on probes."""
    conditions, episodes = circuit["ablations"], circuit["play"]["episodes"]
    figure, (axis,) = panels(1, 1, (8.5, 1.5 + 0.36 * len(conditions)))
    rows = np.arange(len(conditions))
    if circuit["plays"]:
        outcomes, left = [condition["play"]["outcomes"] for condition in conditions], np.zeros(len(rows))
        for name in dict.fromkeys(name for counts in outcomes for name in counts):
            shares = [counts.get(name, 0) / episodes for counts in outcomes]
            axis.barh(rows, shares, left=left, color=COLOURS.get(name, GREY), label=name.replace("_", " "))
            left += shares
        axis.set_xlabel(f"how {episodes} games at depth {circuit['depth']} end")
    else:
        for offset, name in enumerate(conditions[0]["errors"], -1):
            chances = [condition["errors"][name]["mean"] for condition in conditions]
            axis.barh(rows + 0.27 * offset, chances, 0.27, color=COLOURS[name], label=name.replace("_", " "))
        axis.set_xlabel("probability of each mistake on DFS transcripts")
    axis.set_yticks(rows, [condition["label"] for condition in conditions])
    axis.set(xlim=(0, 1), ylim=(len(rows) - 0.5, -0.5))
    figure.legend(loc="outside upper right", ncols=5, frameon=False)
    return figure


def over_training(circuit: JsonObject) -> Figure:
    """Draw behaviour, and each role's attention and patching effect, against the episodes of training."""
    timeline, points = circuit["timeline"], circuit["timeline"]["points"]
    roles = {
        role: (f"{role} ({head_names(heads, 3)})", COLOURS[role]) for role, heads in timeline["heads"].items()
    }
    plots = {
        "Behaviour (probability)": {
            "success": (f"success at depth {circuit['depth']}", GREEN),
            "backtracks": ("up at dead ends", ORANGE),
            "avoids_repeats": ("a new child when one is left", BLUE),
            "leaves_exhausted": ("up at exhausted nodes", PURPLE),
        },
        "Attention on the role's target": {f"{role}_attention": roles[role] for role in roles},
        "Decision moved by patching (nats)": {f"{role}_patch": roles[role] for role in roles},
    }
    figure, axes = panels(1, len(plots), (13, 3.7))
    episodes = [point["episodes"] for point in points]
    for axis, (title, lines) in zip(axes, plots.items(), strict=True):
        for key, (label, colour) in lines.items():
            if key in points[0]:
                axis.plot(
                    episodes, [point[key] for point in points], ".-", c=colour, label=label, clip_on=False
                )
                axis.legend(frameon=False, fontsize=8, loc="lower right")
        axis.set_title(title, fontsize=10, pad=16)
        episode_axis(axis, timeline["stages"])
    for axis in axes[:2]:
        axis.set_ylim(0, 1.02)
    axes[2].axhline(0, color=GREY, linewidth=0.8)
    return figure


def _write_values(axis: Axes, values: np.ndarray, dark_above: float) -> None:
    """Write each value into its cell of a heat map, in white where the cell is dark."""
    for (row, column), value in np.ndenumerate(values):
        text = "-" if np.isnan(value) else f"{value:z.2f}"
        axis.text(
            column, row, text, ha="center", va="center", size=8, c="white" if value > dark_above else "black"
        )
