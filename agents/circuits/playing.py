"""Whole episodes for the analysis: intact, by DFS, or with heads ablated at every decision."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from agents.circuits.anatomy import Anatomy, Head
from agents.policies.constrained import ConstrainedPolicy, Sampler
from agents.reporting.intervals import proportion
from agents.rollouts import turns
from tree_tasks.rules import Episode, Outcome
from tree_tasks.streams import Stream
from tree_tasks.tasks import TaskFamily

BLOCK = 1_000_000
PURPOSES = ("plays", "selection", "confirmation", "ablation", "timeline", "example")


@dataclass(frozen=True)
class Games:
    """Where the analysis gets its episodes."""

    family: TaskFamily
    seed: int
    environment: type[Episode] = Episode

    def fresh(self, purpose: str, count: int) -> list[Episode]:
        """Each purpose has its own block of validation tasks, so no two of them share an episode."""
        first = BLOCK * (1 + PURPOSES.index(purpose))
        return [
            self.environment(
                self.family.task(self.seed, index, "validation"), Stream("analysis", self.seed, index)
            )
            for index in range(first, first + count)
        ]


def play_ablated(
    policy: ConstrainedPolicy,
    anatomy: Anatomy,
    episodes: Sequence[Episode],
    heads: Sequence[Head],
    means: Tensor,
    *,
    control_seed: int | None = None,
) -> Sequence[Episode]:
    for start in range(0, len(episodes), policy.batch_size):
        batch = episodes[start : start + policy.batch_size]
        run = policy.begin(batch)

        def where(run: Sampler = run) -> tuple[Tensor, Tensor]:
            return run.decoder.read

        def mean(head: Head, run: Sampler = run) -> Tensor:
            branches = torch.tensor(list(run.branches.values()), device=means.device)[run.decoder.read[0]]
            return means[head[0], 0, branches, head[1]]

        with anatomy.ablating(heads, where, mean, control_seed=control_seed):
            for _ in turns(run, batch):
                pass
    return episodes


def play_summary(episodes: Sequence[Episode]) -> dict[str, Any]:
    outcomes = {
        outcome.value: count for outcome in Outcome if (count := sum(e.outcome is outcome for e in episodes))
    }
    return {
        "episodes": len(episodes),
        "success": proportion(outcomes.get("goal", 0), len(episodes)),
        "outcomes": outcomes,
    }
