"""The example game of an analysis, which its page steps through with the heads' attention."""

from collections.abc import Mapping, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from agents.circuits.probes import Probe
from agents.circuits.schema import Head
from agents.rendering.base import Span
from agents.rollouts import Agent, rollout
from tree_tasks import UP, Episode, task_record
from tree_tasks.storage.files import JsonObject
from tree_tasks.text.prompts import move_text


def longest_win(agent: Agent, games: Sequence[Episode]) -> Episode:
    """Play the games, and return the longest that the agent wins, or else the longest of all."""
    return max(rollout(agent, games), key=lambda game: (game.reward, len(game.steps)))


def replay_record(
    probes: Sequence[Probe],
    attention: Sequence[Float[Tensor, "layer head span"]],
    groups: Mapping[str, Sequence[Head]],
) -> JsonObject:
    """Return what the page needs to step through a game, with each named group's mean attention.

    `probes` are the game's decisions, and `attention` is that at each of them. Each has its own `words`,
    since a limited memory does not only add to them.
    """
    episode = probes[-1].episode
    by_group: dict[str, list[list[float]]] = {name: [] for name in groups}
    for probe, weights in zip(probes, attention, strict=True):
        for name, heads in groups.items():
            mean = torch.stack([weights[head] for head in heads]).mean(0)[: len(probe.spans)]
            by_group[name].append(mean.double().round(decimals=3).tolist())
    return {
        "task": task_record(episode.task),
        "calls": [move_text(episode, turn) for turn in range(len(episode.steps))],
        "outcome": episode.outcome,
        "actions": [step.move.action for step in episode.steps],
        "nodes": [step.node for step in episode.steps],
        "words": [
            [(span.kind, span.text, *_node_of(probe, span)) if span.tokens else None for span in probe.spans]
            for probe in probes
        ],
        "heads": list(groups),
        "attention": by_group,
    }


def _node_of(probe: Probe, span: Span) -> tuple[int, bool]:
    """Return the node that a span is about, or -1, and whether it is about the edge down to that node."""
    kind, turn, text, _ = span
    if turn < 0:
        return -1, False
    children = probe.episode.task.children
    if kind == "entry":
        return children(probe.nodes[turn])[probe.views[turn].children.index(text)], False
    moved_in = {"move": turn, "transition": turn - 1}.get(kind, -1)
    if moved_in >= 0 and probe.actions[moved_in] != UP:
        return children(probe.nodes[moved_in])[probe.actions[moved_in] - 1], True
    return probe.nodes[turn], False
