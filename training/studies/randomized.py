"""With balanced goals, does the agent try children in a random order?"""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from agents import load_agent
from agents.policies.constrained import ConstrainedPolicy
from training.studies.study import (
    Claim,
    Result,
    Run,
    Study,
    listed,
    seeds,
)
from tree_tasks import Episode, Stream, TaskFamily

MIN_VISITS = 30
"""Situations seen less often than this are left out of `unevenness`."""
TEXT = """\
{% if "default" in results %}

## Randomized DFS

Total variation between uniform and the policy's mean probabilities over untried children, in 300 episodes of
depth 4. Each set of untried children is averaged apart, and the worst set is shown.

| Seed | At the root | Depth 1 | Depth 2 | Depth 3 |
| --- | --- | --- | --- | --- |
{% for run in results.default %}
| {{ run.recipe.seed }} |{% for value in run.unevenness %} {{ rate(value) }} |{% endfor %}

{% endfor %}
{% endif %}
"""


def unevenness(policy: ConstrainedPolicy, episodes: Sequence[Episode]) -> list[float]:
    """For each depth of node, the total variation between uniform and the mean policy over untried children.

    Each set of two or more untried children is averaged apart, and the worst set counts: a mean
    over all of them could hide a fixed order.
    """
    chances: dict[tuple[int, tuple[int, ...]], list[torch.Tensor]] = defaultdict(list)
    for trajectory in policy.sample(episodes):
        replay = Episode(trajectory.episode.task)
        for step, logits in zip(trajectory.episode.steps, trajectory.logits, strict=True):
            if len(untried := replay.untried()) > 1:
                depth = len(replay.task.path_to(replay.node)) - 1
                chances[depth, tuple(untried)].append(logits[untried].softmax(0))
            replay.step(step.move)
    worst: dict[int, float] = defaultdict(float)
    for (depth, children), seen in chances.items():
        if len(seen) >= MIN_VISITS:
            worst[depth] = max(
                worst[depth], float((torch.stack(seen).mean(0) - 1 / len(children)).abs().sum() / 2)
            )
    return [worst[depth] for depth in sorted(worst)]


def _measure(run: Run, folder: Path) -> Result:
    policy: Any = load_agent(folder)
    games = [
        Episode(TaskFamily(4).task(run.seed, index, "test"), Stream("evenness", index))
        for index in range(300)
    ]
    return {"unevenness": unevenness(policy, games)}


def _uniform(runs: list[Result]) -> tuple[str, bool]:
    worst = [max(run["unevenness"]) for run in runs]
    return listed(worst), max(worst) <= 0.05


STUDY = Study(
    seeds(5, "default"),
    [
        Claim(
            "With balanced goals the policy is randomized DFS",
            "Total variation at most 0.05",
            ["default"],
            _uniform,
        ),
    ],
    TEXT,
    measure=_measure,
)
