"""Do pretrained language models learn search from reward?"""

import math
from bisect import bisect_left
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from agents import evaluate, run_folder
from agents.circuits import analyze
from agents.circuits.report import CIRCUIT_FILE
from agents.reporting.plotting import GREEN, episode_axis, panels
from training.studies.measures import circuit_of, further_rows, rows_of
from training.studies.study import (
    Check,
    Claim,
    Result,
    Results,
    Run,
    Study,
    seeds,
    successes,
)
from tree_tasks.files import read_json

RECIPES = ("distilgpt2-depth1", "distilgpt2", "smollm2-lora")
TEXT = """\
{% set pretrained = finished(results) %}
{% if pretrained %}

## Pretrained models

One seed each, on the same 200 trees a depth before and after. Before, a model is told the rules and samples among the
actions (`--mode constrained`). After, it has only the transcript. The settings come from three short runs of
distilgpt2 with seed 100, compared by training success. `distilgpt2-depth1` was added after `distilgpt2` had been
measured, to test depth 1 before the second stage changes it. The number of threads affects rounding, so a run on more
cores takes another course.

| Recipe | When | Depth 1 | 2 | 3 | Irregular 2 | Commonest first mistake | Circuit |
| --- | --- | --- | --- | --- | --- | --- | --- |
{% for recipe, run in pretrained.items() %}
| {{ recipe }} | before |{{ rates(run.before, [1, 2, 3]) }} - | {{ commonest_mistake(run.before) }} | {{ run.before.circuit.verdict }} |
| | after {{ count(run.episodes) }} episodes |{{ rates(run, [1, 2, 3]) }}{{ rates(run, [2], "full") }} {{ commonest_mistake(run) }} | {{ run.circuit.verdict }} |
{% endfor %}

A stage passes at a running success of 0.9. Minutes are those spent on rollouts and gradients; optimizer steps and
checkpoints come on top. SmolLM2 shared its core for part of its run, so its minutes are upper bounds.

| Recipe | Training depth | Passed after episodes | Minutes | Minutes in all |
| --- | --- | --- | --- | --- |
{% for recipe, run in pretrained.items() %}
{% for stage in run.stages %}
| {{ recipe }} | {{ stage.depth }} | {{ count(stage.passed_at) }} | {{ minutes(run, stage.passed_at) if stage.passed_at else "-" }} | {{ minutes(run, run.episodes) if loop.last }} |
{% endfor %}
{% endfor %}

![Success in training](results/pretrained.png)

The circuit is analysed at the deepest training depth, with 16 probes of each kind, so the intervals are wide. The
verdict `absent` means that neither role is established, not that no head carries the fact: see the shares.

{{ role_header }}
{% for recipe, run in pretrained.items() %}
{{ roles(recipe ~ ", before", run.before.circuit) }}{{ roles(recipe ~ ", after", run.circuit) }}{% endfor %}
{% endif %}
"""


def finished(results: Results) -> dict[str, Result]:
    return {recipe: results[recipe][0] for recipe in RECIPES if recipe in results}


def _measure(run: Run, folder: Path) -> Result:
    recipe, depth = (
        read_json(folder / run_folder.RUN_FILE)["recipe"],
        read_json(folder / run_folder.ANALYSIS / CIRCUIT_FILE)["depth"],
    )
    return {
        "rows": further_rows(run, folder, "full", [2], 200),
        "history": _history(folder),
        "before": _before(recipe, folder / "before", depth=depth),
    }


def _history(folder: Path) -> dict[str, list[float]]:
    """The learning curve. TRL's step times are summed, since they survive a resume."""
    entries = read_json(folder / run_folder.METRICS_FILE)["history"]
    steps = pairwise([0, *(entry["step"] for entry in entries)])
    seconds = (entry["step_time"] * (end - start) for entry, (start, end) in zip(entries, steps, strict=True))
    return {
        "episodes": [entry["episodes"] for entry in entries],
        "success": [round(entry["success"], 3) for entry in entries],
        "seconds": [round(total) for total in accumulate(seconds)],
    }


def _before(recipe: dict[str, Any], folder: Path, *, depth: int) -> dict[str, Any]:
    """The untrained model on the same tasks. It is told the rules, and samples as in training."""
    model = recipe["model_name_or_path"]
    options = {"revision": recipe.get("model_revision"), "seed": recipe["seed"], "quiet": True}
    evaluate(model, folder, mode="constrained", **options)
    if not (folder / CIRCUIT_FILE).exists():
        analyze(model, folder, depth=depth, **options)
    return {"rows": rows_of(folder, model), "circuit": circuit_of(folder)}


def minutes(result: Result, episodes: int) -> int:
    """The training time until the first log entry that covers these episodes."""
    history = result["history"]
    index = min(bisect_left(history["episodes"], episodes), len(history["seconds"]) - 1)
    return math.ceil(history["seconds"][index] / 60)


def _learns(depth: int) -> Check:
    def check(runs: list[Result]) -> tuple[str, bool]:
        (before,), (after,) = successes([runs[0]["before"]], depth), successes(runs, depth)
        return f"{after:.3f}, from {before:.3f}", after >= 0.9

    return check


def _grows_circuit(runs: list[Result]) -> tuple[str, bool]:
    before, after = (stage["circuit"]["verdict"] for stage in (runs[0]["before"], runs[0]))
    return f"{after}, from {before}", after == "found"


def _figure(results: Results) -> Figure:
    runs = finished(results)
    figure, axes = panels(1, len(runs), (5 * len(runs), 3.4), sharey=True)
    for axis, (recipe, run) in zip(axes, runs.items(), strict=True):
        axis.plot(run["history"]["episodes"], run["history"]["success"], color=GREEN)
        axis.set_title(recipe, pad=16, fontsize=11)
        episode_axis(axis, run["stages"])
    axes[0].set(ylabel="success in training", ylim=(0, 1.02))
    return figure


STUDY = Study(
    seeds(1, *RECIPES),
    [
        Claim(
            "Past the paper: distilgpt2 learns from reward",
            "0.90 at depth 1",
            ["distilgpt2-depth1"],
            _learns(1),
        ),
        Claim(
            "Past the paper: distilgpt2 learns to leave subtrees",
            "0.90 at depth 2",
            ["distilgpt2"],
            _learns(2),
        ),
        Claim(
            "Past the paper: distilgpt2 then keeps depth 1",
            "0.90 at depth 1, after depth 2",
            ["distilgpt2"],
            _learns(1),
        ),
        Claim(
            "Past the paper: distilgpt2 generalises in depth", "0.90 at depth 3", ["distilgpt2"], _learns(3)
        ),
        Claim(
            "Past the paper: distilgpt2 grows the circuit",
            "The analysis finds both heads",
            ["distilgpt2"],
            _grows_circuit,
        ),
        Claim(
            "Past the paper: SmolLM2 with LoRA learns from reward",
            "0.90 at depth 1",
            ["smollm2-lora"],
            _learns(1),
        ),
    ],
    TEXT,
    {"finished": finished, "minutes": minutes},
    _measure,
    _figure,
    all_cores=True,
)
