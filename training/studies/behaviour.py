"""How an agent searches: its first mistakes, the order in which it tries children, and how evenly."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from agents.evaluation.journal import Record
from agents.policies.constrained import Choices, ConstrainedPolicy
from agents.rollouts import turns
from tree_tasks import UP, Episode, Outcome, dfs_actions, task_from_record
from tree_tasks.rules import DEAD_END

MIN_VISITS = 30
"""Situations seen less often than this are left out of `unevenness`."""


def first_mistake(record: Record) -> str | None:
    """The first move that DFS would not have made."""
    episode = Episode(task_from_record(record["task"]))
    for action in record["actions"]:
        untried = episode.untried()
        if action == UP and untried:
            return "up at a new node" if len(untried) == episode.task.k else "up with children left"
        if action != UP and action not in untried:
            if episode.observation.status == DEAD_END:
                return "down at a leaf"
            return "repeat with children left" if untried else "repeat at an exhausted node"
        episode.step(action)
    return None


def ranking(records: Iterable[Record]) -> dict[str, Any]:
    """How often a node's children are tried in the prior's order, and length beside ranked DFS."""
    nodes = in_order = actions = ranked_actions = 0.0
    for record in records:
        task = task_from_record(record["task"])
        prior = task.goal_prior or (1,) * task.k
        order = sorted(range(1, task.k + 1), key=lambda child: -prior[child - 1])
        tried: dict[int, list[int]] = defaultdict(list)
        for node, action in zip([0, *record["nodes"]], record["actions"], strict=False):
            if action != UP and task.children(node):
                tried[node].append(action)
        nodes += len(tried)
        in_order += sum(children == order[: len(children)] for children in tried.values())
        if record["outcome"] == Outcome.GOAL:
            actions += len(record["actions"])
            ranked_actions += dfs_actions(task, ranked=True)
    return {
        "in_order": in_order / nodes if nodes else None,
        "length_ratio": actions / ranked_actions if actions else None,
    }


def unevenness(policy: ConstrainedPolicy, episodes: Sequence[Episode]) -> list[float]:
    """For each depth of node, the total variation between uniform and the mean policy over untried children.

    Each set of two or more untried children is averaged apart, and the worst set counts: a mean
    over all of them could hide a fixed order.
    """
    record: list[Choices] = []
    chances: dict[tuple[int, tuple[int, ...]], list[torch.Tensor]] = defaultdict(list)
    run = policy.begin(episodes, record)

    def act(live: list[int]) -> Any:
        moves = run(live)
        choices = record.pop()
        for row, logits in zip(choices.episodes, choices.logits, strict=True):
            episode = episodes[row]
            if len(untried := episode.untried()) > 1:
                chances[len(episode.task.path_to(episode.node)) - 1, tuple(untried)].append(
                    logits[untried].softmax(0)
                )
        return moves

    for _ in turns(act, episodes):
        pass
    worst: dict[int, float] = defaultdict(float)
    for (depth, children), seen in chances.items():
        if len(seen) >= MIN_VISITS:
            worst[depth] = max(
                worst[depth], float((torch.stack(seen).mean(0) - 1 / len(children)).abs().sum() / 2)
            )
    return [worst[depth] for depth in sorted(worst)]
