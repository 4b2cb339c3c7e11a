"""What do the recall base, the lack of positions, reward and the branching factor each contribute?"""

from matplotlib.figure import Figure

from agents.circuits.figures import over_training
from training.studies.depth import reaches
from training.studies.randomized import randomness
from training.studies.study import DEVELOPMENT_SEED, Claim, Results, Run, Study, seeds

TRIED_RATES: dict[str, list[tuple[float, float]]] = {
    "no-base": [(3e-4, 1), (1e-3, 1), (3e-3, 1)],
    "learned-positions": [(3e-4, 0.03), (1e-3, 0.03), (3e-3, 0.03)],
    "imitation": [(3e-4, 0.03), (1e-3, 0.03), (3e-3, 0.03)],
}
"""For each control. Its recipe has the rates that did best."""
OTHERS = ("gpt2-positions", "k2", "k4")
TEXT = """\
{% set variants = ["default", "no-base", "learned-positions", "imitation", "gpt2-positions", "k2", "k4"] | select("in", results) | list %}
{% if variants %}

## Controls

Each of three controls differs from the default in one thing, and has the same budget:

- `no-base` starts PPO from the small model's random weights, with no recall training.
- `learned-positions` trains position embeddings, from zero. Its base meets every position that depth 4 needs.
- `imitation` is **a baseline, not reinforcement learning**: `SFTTrainer` on games of randomized DFS at depths 1 and 2.

`k2` and `k4` change the trees and keep the default's rates. `gpt2-positions` is no control, and was not tuned. It is a
stock `GPT2LMHeadModel`, which changes five things: positions are learned, from random values; the first layer is not
local; there is no `copy_init`; attention scores are scaled; and its base is shorter, ending at the lengths of depth 3.

| Recipe | Seed | Depth 1 | 2 | 3 | 4 | Unevenness | Circuit | Commonest first mistake |
| --- | --- | --- | --- | --- | --- | --- | --- | --- |
{% for recipe in variants %}
{% for run in results[recipe] if recipe != "default" %}
| {{ recipe }}{{ " (baseline)" if recipe == "imitation" }} | {{ run.recipe.seed }} |{{ rates(run, [1, 2, 3, 4]) }} {{ rate(run.randomness.mean) }} | {{ run.circuit.verdict }} | {{ commonest_mistake(run) }} |
{% endfor %}
{% endfor %}

The controls' rates were tuned on seed {{ DEVELOPMENT_SEED }}, by mean success over depths 1 to 4, with a tie going to the default's.
Those in bold were kept. The two higher rates of `no-base` are
level within noise. With no recall to protect, `no-base` trains attention at the full rate.

| Recipe | Learning rate | Attention's share of it | Depth 1 | 2 | 3 | 4 |
| --- | --- | --- | --- | --- | --- | --- |
{% for recipe in variants %}
{% for run in results.get(recipe + " tuning", []) %}
{% set kept = results[recipe][0].recipe %}
{% set bold = "**" if (run.recipe.learning_rate, run.recipe.attention_lr_scale) == (kept.learning_rate, kept.attention_lr_scale) else "" %}
| {{ recipe if loop.first }} | {{ bold }}{{ run.recipe.learning_rate }}{{ bold }} | {{ bold }}{{ run.recipe.attention_lr_scale }}{{ bold }} |{{ rates(run, [1, 2, 3, 4]) }}
{% endfor %}
{% endfor %}

### Circuits

The evidence behind each verdict, at depth 3, with 95% intervals. [circuits.md](circuits.md#method) defines the columns.

| Recipe | Seed | Role | Heads | Gap (nats) | Share | Established |
| --- | --- | --- | --- | --- | --- | --- |
{% for recipe in variants %}
{% for run in results[recipe] %}
{% for role, found in run.circuit.roles.items() %}
| {{ recipe if loop.first }} | {{ run.recipe.seed if loop.first }} | {{ role }} | {{ found.heads | heads or "-" }} | {{ estimate(found.gap) }} | {{ estimate(found.share) }} | {{ "yes" if found.established else "no: " + found.shortfall }} |
{% endfor %}
{% endfor %}
{% endfor %}

![The circuit of the default run's seed 0, from its base onwards](results/model.png)
{% endif %}
"""


def _figure(results: Results) -> Figure:
    run = results["default"][0]
    circuit, columns = run["circuit"], run["circuit"]["timeline"]
    timeline = {
        "heads": {role: found["heads"] for role, found in circuit["roles"].items()},
        "stages": run["stages"],
        "points": [dict(zip(columns, point, strict=True)) for point in zip(*columns.values(), strict=True)],
    }
    return over_training(circuit | {"timeline": timeline})


CLAIMS = {
    "no-base": "Reward alone is enough, with no recall base",
    "learned-positions": "Past the paper: it generalises with learned positions",
    "imitation": "Baseline: imitation of DFS generalises too",
    "k2": "It holds for k = 2",
    "k4": "It holds for k = 4",
}
STUDY = Study(
    [
        *seeds(5, "default"),
        *(Run(recipe, DEVELOPMENT_SEED, each) for recipe, rates in TRIED_RATES.items() for each in rates),
        *seeds(3, *TRIED_RATES),
        *seeds(1, *OTHERS),
    ],
    [Claim(claim, "Median 0.90 at depth 4", [recipe], reaches(0.9, 4)) for recipe, claim in CLAIMS.items()],
    TEXT,
    {"DEVELOPMENT_SEED": DEVELOPMENT_SEED},
    randomness,
    _figure,
    adds=("randomness",),
)
