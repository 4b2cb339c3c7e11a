"""What do the recall base, the lack of positions and the branching factor each contribute?"""

from training.studies.study import (
    Claim,
    Result,
    Study,
    seeds,
    success,
)

TEXT = """\
{% set variants = ["default", "no-base", "gpt2-positions", "k2", "k4"] | select("in", results) | list %}
{% if variants %}

## What the model brings

One seed each, with the default recipe otherwise; none of these was tuned. `no-base` starts PPO from random
weights, on 1% of the paper's episodes. `gpt2-positions` is a stock `GPT2LMHeadModel`: its base has met the positions
of depth 3, and PPO those of depth 2.

| Recipe | Depth 1 | 2 | 3 | 4 | Stage 1 passed | Stage 2 passed | Circuit |
| --- | --- | --- | --- | --- | --- | --- | --- |
{% for recipe in variants %}
{% set run = results[recipe][0] %}
| {{ recipe }} |{{ rates(run, [1, 2, 3, 4]) }} {{ count(run.stages[0].passed_at) }} | {{ count(run.stages[1].passed_at) }} | {{ run.circuit.verdict }} |
{% endfor %}

The evidence behind each verdict, at depth 3, with 95% intervals. [circuits.md](circuits.md#method) defines the
columns: a role needs a gap of 1, a share of 0.5, and a rise of 0.05 in its predicted error when its heads are ablated.

{{ role_header }}
{% for recipe in variants %}
{{ roles(recipe, results[recipe][0].circuit) }}{% endfor %}
{% endif %}
"""


def _generalises(runs: list[Result]) -> tuple[str, bool]:
    (run,) = runs
    return f"{success(run, 4):.3f}; circuit {run['circuit']['verdict']}", (success(run, 4) or 0) >= 0.9


STUDY = Study(
    seeds(1, "default", "no-base", "gpt2-positions", "k2", "k4"),
    [
        Claim(
            "Reward alone is enough, with no recall base",
            "0.90 at depth 4, within our budget",
            ["no-base"],
            _generalises,
        ),
        Claim("Past the paper: learned positions", "0.90 at depth 4", ["gpt2-positions"], _generalises),
        Claim("It holds for k = 2", "0.90 at depth 4", ["k2"], _generalises),
        Claim("It holds for k = 4", "0.90 at depth 4", ["k4"], _generalises),
    ],
    TEXT,
)
