"""With balanced goals, does the agent try children in a random order?"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from agents import load_agent, run_folder
from agents.policies.constrained import ConstrainedPolicy
from training.studies.study import Result, Run, Study, listed, on_both, seeds
from tree_tasks import Episode, Stream, TaskFamily
from tree_tasks.storage.files import read_json

GAMES, DEPTH = 300, 4
TEXT = """\
{% if "default" in results and "paper" in results %}

## Randomized DFS

**With balanced goals, both models try the children in random order.** *Unevenness* is the total variation between uniform and the policy's probabilities over the untried children. It is
measured in each state that has two or more, in {{ GAMES }} games of depth {{ DEPTH }}. A fixed order scores 0.5 or more, even if it
is another order at each node. Every order earns the same reward here, and both recipes have an entropy bonus, so
**evenness is the bonus's work at least as much as the reward's**.

| Model | Mean over states, for each seed | 95th percentile |
| --- | --- | --- |
{% for recipe in ("paper", "default") %}
| {{ recipe }} |{% for key in ("mean", "high") %} {{ listed(results[recipe] | map(attribute="randomness." + key) | list) }} |{% endfor %}

{% endfor %}
{% endif %}
"""


def unevenness(policy: ConstrainedPolicy, episodes: Sequence[Episode]) -> list[float]:
    """For each state with a choice of untried children, how far the policy among them is from uniform."""
    found = []
    for episode, trajectory in zip(episodes, policy.sample(episodes), strict=True):
        replay = Episode(episode.task)
        for step, logits in zip(episode.steps, trajectory.logits, strict=True):
            if len(untried := replay.untried()) > 1:
                found.append(float((logits[untried].softmax(0) - 1 / len(untried)).abs().sum() / 2))
            replay.step(step.move)
    return found


def randomness(run: Run, folder: Path) -> Result:
    policy: Any = load_agent(folder)
    recipe = read_json(folder / run_folder.RUN_FILE)["recipe"]
    family = TaskFamily(DEPTH, recipe["k"], name_pool=recipe["name_pool"])
    games = [
        Episode(family.task(run.seed, index, "test"), Stream("evenness", index)) for index in range(GAMES)
    ]
    found = unevenness(policy, games)
    return {"randomness": {"mean": float(np.mean(found)), "high": float(np.quantile(found, 0.95))}}


def _uniform(runs: list[Result]) -> tuple[str, bool]:
    means = [run["randomness"]["mean"] for run in runs]
    return listed(means), max(means) <= 0.05


STUDY = Study(
    seeds(5, "default", "paper"),
    on_both(
        "With balanced goals the policy is randomized DFS",
        "Mean unevenness at most 0.05",
        ["default"],
        _uniform,
    ),
    TEXT,
    {"GAMES": GAMES, "DEPTH": DEPTH},
    randomness,
    adds=("randomness",),
)
