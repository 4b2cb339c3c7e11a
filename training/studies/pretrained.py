"""Do pretrained language models learn search from reward, and carry it to deeper trees?"""

from pathlib import Path
from statistics import median

from matplotlib.figure import Figure

from agents import run_folder
from agents.bundled import BUNDLED_GPT2
from agents.evaluation.report import success_label
from agents.evaluation.schema import RESULTS_FILE
from agents.reporting.plotting import episode_axis, panels
from training.studies.circuits import circuits
from training.studies.study import Claim, Result, Results, Run, Study, listed, seeds, successes
from tree_tasks.storage.files import read_json

MODEL = "pretrained"
TARGETS = {1: 0.98, 2: 0.97, 3: 0.9, 4: 0.8}
SHORT = ("distilgpt2-short", "gpt2-short", "pythia-short")
CONTROLS = ("distilgpt2-no-long-contexts", "distilgpt2-no-single-tokens")
TEXT = """\
{% macro pretrained_rows(recipes, depths) %}
| Recipe | Seed | Layers | Episodes | Minutes | {% for depth in depths %}{{ "Depth " if loop.first }}{{ depth }} | {% endfor %}Commonest first mistake |
|{{ " --- |" * (6 + depths | length) }}
{% for recipe in recipes %}
{% for run in results.get(recipe, []) %}
| {{ recipe }} | {{ run.recipe.seed }} | {{ run.recipe.keep_layers }} | {{ count(run.episodes) }} | {{ minutes(run) }} | {{ intervals(run, depths) }} | {{ commonest_mistake(run) }} |
{% endfor %}
{% endfor %}
{% endmacro %}
{% if "distilgpt2" in results %}

## Pretrained models

**Pretrained GPT-2 learns to search with no warm-up, and carries it past the depths of its training.** Seeds differ widely at depth 4.

![Success in training](results/pretrained.png)

```bash
accelerate launch training/ppo.py --config RECIPE --seed SEED --threads 1 --output_dir runs/RECIPE
```

The table has success on {{ games(results.distilgpt2[0], 1) }} fresh perfect trees a depth, with 95% intervals. **No training tree is deeper than 2, but training
contexts are long:** shallow games take turns in contexts of up to {{ results.distilgpt2[0].recipe.context_actions | max }} actions, the most that a game of depth 4 takes.
Upper layers are dropped, and each word is one token; [training.md](training.md#pretrained-models) has the method. With
single tokens, a run starts from the uniform policy. All are in float32, on one core ({{ results.distilgpt2 | map(attribute="processor") | unique | join("; ") }}).

{{ pretrained_rows(["distilgpt2"], [1, 2, 3, 4]) }}
Seed 0 and the short runs passed their stages by a running success that was up to 0.04 too high, so a repeat may pass them later.

`bundled-gpt2` is seed 0, with its trained weights rounded to half precision. On the benchmark's tasks:

```bash
tree-tasks evaluate --model bundled-gpt2 --depths 1 2 3 4 --output_dir runs/bundled-gpt2
```

| Depth 1 | 2 | 3 | 4 |
| --- | --- | --- | --- |
| {{ intervals(bundled(), [1, 2, 3, 4]) }} |

The seeds, and the one to ship, were fixed beforehand. The recipe was tuned on seeds 100 to 102, and **depth 4 informed
it**: the phases of its contexts and its length were chosen after seeing that depth on those seeds. Which ordinary
tokens the words borrow was chosen by a linear probe for recall on DFS transcripts of depth 3; no agent saw those.

### Other models, and what matters

**It needs both long contexts and single tokens, in this budget.** Each row is one seed of the short recipe, whose contexts end at 96 actions. It was tuned on distilgpt2 alone. The last two
each change one thing in `distilgpt2-short`. The run with no long contexts takes more steps, to play about as many actions.
The run in GPT-2's own tokens keeps its frozen output layer. It takes the same steps and about the same time, but never
passes the second stage, so its contexts stay short; a longer or retuned run might do better.
All stop at depth 3, since GPT-2's own spellings overrun its 1,024 positions at depth 4.

{{ pretrained_rows(short_runs, [1, 2, 3]) }}{% endif %}
"""


def intervals(result: Result, depths: list[int]) -> str:
    labels = {row["depth"]: success_label(row) for row in result["rows"]}
    return " | ".join(labels.get(depth, "-") for depth in depths)


def bundled() -> Result:
    return read_json(BUNDLED_GPT2 / run_folder.EVALUATION / RESULTS_FILE)


def _measure(run: Run, folder: Path) -> Result:
    entries = read_json(folder / run_folder.METRICS_FILE)["history"]
    history = {key: [round(entry[key], 3) for entry in entries] for key in ("episodes", "success")}
    return {"history": history} | (circuits(run, folder) if run.recipe == "distilgpt2" else {})


def _reaches_targets(runs: list[Result]) -> tuple[str, bool]:
    medians = [median(successes(runs, depth)) for depth in TARGETS]
    return listed(medians), all(
        found >= target for found, target in zip(medians, TARGETS.values(), strict=True)
    )


def _learns_depth_2(*recipes: list[Result]) -> tuple[str, bool]:
    rates = [successes(runs, 2)[0] for runs in recipes]
    return listed(rates), min(rates) >= 0.9


def _matters(full: list[Result], control: list[Result]) -> tuple[str, bool]:
    whole, without = (next(row for row in runs[0]["rows"] if row["depth"] == 3) for runs in (full, control))
    measured = f"{whole['success_rate']:.3f} against {without['success_rate']:.3f}"
    return measured, whole["success_interval"][0] > without["success_interval"][1]


def _figure(results: Results) -> Figure:
    figure, (axis,) = panels(1, 1, (7, 3.4))
    for seed, run in enumerate(results["distilgpt2"]):
        axis.plot(run["history"]["episodes"], run["history"]["success"], label=f"seed {seed}", linewidth=1)
    episode_axis(axis, results["distilgpt2"][0]["stages"])
    axis.set(ylabel="distilgpt2's success in training", ylim=(0, 1.02))
    axis.legend(frameon=False, loc="lower right")
    return figure


STUDY = Study(
    [*seeds(3, "distilgpt2"), *seeds(1, *SHORT, *CONTROLS)],
    [
        Claim(
            "Past the paper: distilgpt2 searches deeper than it was trained",
            f"Medians of {listed(list(TARGETS.values()))} at depths 1 to 4",
            ["distilgpt2"],
            _reaches_targets,
            MODEL,
        ),
        Claim(
            "Past the paper: the short recipe suits distilgpt2, GPT-2 and Pythia",
            "0.90 at depth 2 for each",
            list(SHORT),
            _learns_depth_2,
            MODEL,
        ),
        *(
            Claim(
                f"Past the paper: it needs {what}, in this budget",
                "Better at depth 3, with intervals apart",
                [SHORT[0], control],
                _matters,
                MODEL,
            )
            for what, control in zip(("long contexts", "single tokens"), CONTROLS, strict=True)
        ),
    ],
    TEXT,
    {"intervals": intervals, "bundled": bundled, "short_runs": [*SHORT, *CONTROLS]},
    _measure,
    _figure,
)
