"""What do the recall base, the lack of positions, reward and the branching factor each contribute?"""

from matplotlib.figure import Figure

from agents.circuits.figures import over_training
from training.studies.depth import reaches
from training.studies.randomized import randomness
from training.studies.study import Claim, Results, Study, seeds

CONTROLS = ("no-base", "learned-positions", "imitation")
TEXT = """\
{% set variants = ["no-base", "learned-positions", "imitation", "k2", "k4"] | select("in", results) | list %}
{% if variants %}

## Controls

**The small model must be able to recall before reward can teach it to search.** The recall base supplies where its heads look, and
reward supplies what that means. Learned positions, imitation and another k change little.

![The circuit of the default run's seed 0, from its base onwards](results/model.png)

Each recipe differs from the default in one thing, and has the same budget. The first three had their learning rate chosen among three, on seed 100.

- `no-base` starts PPO from random weights. With no recall to protect, it trains attention at the full rate.
- `learned-positions` trains position embeddings, from zero. Its base meets every position that depth 4 needs.
- `imitation` is **a baseline, not reinforcement learning**. It is shown games of randomized DFS at depths 1 and 2.
- `k2` and `k4` change the trees.

| Recipe | Seed | Depth 1 | 2 | 3 | 4 | Unevenness | Circuit | History gap (nats) | Failure gap | Commonest first mistake |
| --- | --- | --- | --- | --- | --- | --- | --- | --- | --- | --- |
{% for recipe in variants %}
{% for run in results[recipe] %}
| {{ recipe }}{{ " (baseline)" if recipe == "imitation" }} | {{ run.recipe.seed }} |{{ rates(run, [1, 2, 3, 4]) }} {{ rate(run.randomness.mean) }} | {{ run.circuit.verdict }} |{% for role in run.circuit.roles.values() %} {{ estimate(role.gap) }} |{% endfor %} {{ commonest_mistake(run) }} |
{% endfor %}
{% endfor %}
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
    [*seeds(5, "default"), *seeds(3, *CONTROLS), *seeds(1, "k2", "k4")],
    [Claim(claim, "Median 0.90 at depth 4", [recipe], reaches(0.9, 4)) for recipe, claim in CLAIMS.items()],
    TEXT,
    {},
    randomness,
    _figure,
    adds=("randomness",),
)
