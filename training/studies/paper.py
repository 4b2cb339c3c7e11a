"""Does reward alone build the paper's four matrices from zero, as its Theorem 1 says?"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from safetensors.torch import load_file
from torch import Tensor

from agents import run_folder
from agents.reporting.plotting import panels
from training.studies.measures import further_rows
from training.studies.study import PAPER, Check, Claim, Result, Results, Run, Study, listed, seeds
from tree_tasks.game.moves import DEAD_END, OPEN, STATUSES, UP

STATEMENTS = {
    "diagonal": "B's diagonal is above its filler row",
    "filler": "B's filler row is above the rest",
    "same_label": "C attends to the same label",
    "lowers_tried": "P lowers a child that was tried",
    "up_or_down": "Q raises up at a wrong leaf, and the downs at an inner node",
}
SHOWN_NAMES = 12
SHOWN_SNAPSHOTS = (0, 2, 4, 7, -1)
TEXT = """\
{% if "paper" in results %}
{% set recipe = results.paper[0].recipe %}

## The paper's model

**The paper's two heads learn search from zero weights, and their matrices take the shape that its Theorem 1 predicts.** Only B's diagonal falls a little short of our test.

![The four matrices through training](results/paper.png)

Softmax ignores a constant, so B and C are drawn less their columns' medians, and the theorem is tested within columns.
A column is a query in B and C, and what was attended to in P and Q.

`tree-tasks train --config paper --seed SEED` uses the same trainer, rules and curriculum as every other agent. [The manual](training.md#the-papers-model) defines the
model. The table has its success on {{ games(results.paper[0], 4) }} trees a depth, with {{ recipe.name_pool }} names:

| Seed | Depth 1 | 2 | 3 | 4 | Irregular 4 | Minutes | Circuit | History head | Failure head |
| --- | --- | --- | --- | --- | --- | --- | --- | --- | --- |
{% for run in results.paper %}
| {{ run.recipe.seed }} |{{ rates(run, [1, 2, 3, 4]) }}{{ rates(run, [4], "full") }} {{ minutes(run) }} | {{ run.circuit.verdict }} |{% for role in run.circuit.roles.values() %} {{ role.heads | heads or "-" }} |{% endfor %}

{% endfor %}

L0H0 is the head of B and P, and L0H1 that of C and Q. The analysis is not told so.

Our optimiser departs from the paper's as below. It was tuned against depth 4, on seeds 100 and 101. `--config paper-exact`
has the paper's settings. Its steps are tested against REINFORCE, but **it has not been run to its end**.

| | The paper | `paper` |
| --- | --- | --- |
| Episodes | 12,953,600 | {{ count(results.paper[0].episodes) }} |
| Optimiser | Gradient ascent at a rate of 10 | Adam at {{ recipe.learning_rate }}, falling to zero over the second half; B at {{ recipe.attention_lr_scale }} of that; gradients clipped to norm 1 |
| Gradient | The reward times an episode's summed log-probabilities | The reward centred and scaled over the batch; the mean over actions |
| Bonuses | None | {{ recipe.entropy_coef }} on entropy; {{ recipe.exploration_coef }} on all actions' log-probabilities, falling to zero half-way |
| Depth 1 lasts | 256,000 episodes | Until running success is {{ recipe.thresholds[0] }}: {{ count(results.paper[0].stages[0].passed_at) }} episodes in seed 0 |
| Trained at depth 2 | B and P | All four |

Both take one step on each batch of {{ recipe.per_device_train_batch_size }} episodes, so PPO's clipping never acts, and neither has a critic.
{% endif %}
"""


def theorem(matrices: Mapping[str, Tensor]) -> dict[str, float]:
    """For each statement, the share of the columns that it speaks of in which it is true."""
    b, c, p, q = (matrices[name] for name in "BCPQ")
    names, filler = b[:-1, :-1], b[-1, :-1]
    rest = names.masked_fill(torch.eye(len(names), dtype=torch.bool), -torch.inf).amax(0)
    inner, leaf = STATUSES.index(OPEN), STATUSES.index(DEAD_END)
    found = {
        "diagonal": names.diag() > filler,
        "filler": filler > rest,
        "same_label": torch.stack([c[inner, inner] > c[leaf, inner], c[leaf, leaf] > c[inner, leaf]]),
        "lowers_tried": torch.stack([(p[:, n] > p[n, n]).sum() == len(p) - 1 for n in range(1, len(p))]),
        "up_or_down": torch.stack([q[UP, leaf] > q[1:, leaf].max(), q[UP, inner] < q[1:, inner].min()]),
    }
    return {name: float(true.float().mean()) for name, true in found.items()}


def _matrices(path: Path) -> dict[str, Tensor]:
    return {name[-1]: weight for name, weight in load_file(path).items()}


def _drawn(matrices: dict[str, Tensor]) -> Result:
    """The first names and the filler row of B. No decision is made at the goal, so that label is left out."""
    b, c = (each - each.quantile(0.5, 0) for each in (matrices["B"], matrices["C"][:2, :2]))
    shown = matrices | {"B": b[[*range(SHOWN_NAMES), -1], :SHOWN_NAMES], "C": c, "Q": matrices["Q"][:, :2]}
    return {name: shown[name].double().round(decimals=1).tolist() for name in "BCPQ"}


def _measure(run: Run, folder: Path) -> Result:
    snapshots = run_folder.snapshots(folder)
    shown = [snapshots[index] for index in SHOWN_SNAPSHOTS if run.seed == 0 and index < len(snapshots)]
    return {
        "rows": further_rows(run, folder, "full", [4], 500),
        "theorem": theorem(_matrices(folder / "model.safetensors")),
        "matrices": {episodes: _drawn(_matrices(path)) for episodes, path in shown},
    }


def _statement(key: str) -> Check:
    def check(runs: list[Result]) -> tuple[str, bool]:
        shares = [run["theorem"][key] for run in runs]
        return listed(shares), min(shares) >= 0.95

    return check


def _figure(results: Results) -> Figure:
    shown = results["paper"][0]["matrices"]
    figure, axes = panels(4, len(shown), (2.3 * len(shown) + 1, 8), height_ratios=[3, 1.2, 2, 2])
    actions = ["up", *(f"down {n}" for n in range(1, results["paper"][0]["recipe"]["k"] + 1))]
    labels = STATUSES[:2]
    ticks = {
        "B": ("previous node by node", [""] * SHOWN_NAMES + ["filler"], []),
        "C": ("label by label", labels, labels),
        "P": ("action by previous action", actions, [*(each[-2:] for each in actions), "filler"]),
        "Q": ("action by label", actions, labels),
    }
    for row, (name, (title, down, across)) in zip(np.reshape(axes, (4, -1)), ticks.items(), strict=True):
        for axis, (episodes, matrices) in zip(row, shown.items(), strict=True):
            limit = max(np.abs(matrices[name]).max(), 0.1)
            image = axis.imshow(matrices[name], cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
            figure.colorbar(image, ax=axis).ax.tick_params(labelsize=7)
            axis.set_xticks(range(len(across)), across, fontsize=8)
            axis.set_yticks(range(len(down)), down if axis is row[0] else [""] * len(down), fontsize=8)
            axis.set_title(f"{int(episodes):,} episodes" * (name == "B"), fontsize=10)
        row[0].set_ylabel(f"{name}: " + title.replace(" by ", "\nby "), fontsize=9)
    return figure


STUDY = Study(
    seeds(5, "paper"),
    [
        Claim(f"Theorem 1: {text}", "In 95% of columns, in every seed", ["paper"], _statement(key), PAPER)
        for key, text in STATEMENTS.items()
    ],
    TEXT,
    measure=_measure,
    figure=_figure,
    adds=("theorem",),
)
