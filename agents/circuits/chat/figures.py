"""A chat agent's analysis as figures, drawn from the contents of `circuit.json`."""

import numpy as np
from matplotlib.figure import Figure

from agents.circuits.anatomy import head_name
from agents.circuits.chat.contrasts import RANKING
from agents.reporting.plotting import BLUE, GREEN, GREY, ORANGE, panels
from tree_tasks.storage.files import JsonObject

MOST_SHOWN = 8
"""Of the heads that each interface picks."""


def heads_by_interface(circuit: JsonObject) -> Figure:
    home, *_ = interfaces = circuit["interfaces"]
    figure, axes = panels(1, len(home["roles"]), (8, 5))
    for axis, role in zip(axes, home["roles"], strict=True):
        axis.set_title(role.capitalize(), fontsize=11)
        tested = [each for each in interfaces if role in each["roles"]]
        findings = [each["roles"][role] for each in tested]
        heads = sorted({tuple(head) for found in findings for head in found["heads"][:MOST_SHOWN]})
        if not heads:
            axis.text(0.5, 0.5, "The decision does not\nfollow this fact.", ha="center")
            axis.set_axis_off()
            continue
        shares = np.array(
            [
                [
                    found["attributions"][layer][head] if found["attributions"] else np.nan
                    for found in findings
                ]
                for layer, head in heads
            ]
        )
        axis.imshow(shares, cmap="Blues", vmin=0, vmax=0.3, aspect="auto", origin="lower")
        for (row, column), share in np.ndenumerate(shares):
            text = "-" if np.isnan(share) else f"{share:z.2f}"
            axis.text(
                column, row, text, ha="center", va="center", size=8, c="white" if share > 0.18 else "black"
            )
        axis.set_yticks(range(len(heads)), map(head_name, heads), fontsize=8)
        shown = [circuit["ranked_in"]] if role == RANKING else tested
        labels = [each["name"] + ("" if each["trained"] else "*") for each in shown]
        axis.set_xticks(range(len(tested)), labels, rotation=35, ha="right", fontsize=9, parse_math=False)
    figure.supxlabel(
        "Each head's share of the effect. A star marks an interface that it never trained in.", size=9
    )
    return figure


def completeness(circuit: JsonObject) -> Figure:
    figure, (axis,) = panels(1, 1, (6.5, 3.2))
    roles = circuit["interfaces"][0]["roles"]
    for (role, found), colour in zip(roles.items(), (BLUE, ORANGE, GREEN), strict=False):
        sizes = [point["size"] for point in found["curve"]]
        middle, low, high = (
            [point["share"][key] for point in found["curve"]] for key in ("mean", "low", "high")
        )
        axis.plot(sizes, middle, ".-", color=colour, label=role)
        axis.fill_between(sizes, low, high, color=colour, alpha=0.2, linewidth=0)
    axis.axhline(circuit["thresholds"]["complete"], color=GREY, linewidth=0.8, linestyle="--")
    axis.set_xlim(0.9, 1.1 * max(len(found["heads"]) or 2 for found in roles.values()))
    axis.set_xscale("log", base=2)
    axis.xaxis.set_major_formatter("{x:g}")
    axis.set(xlabel="number of heads", ylabel="share of the effect recovered")
    axis.legend(frameon=False)
    return figure
