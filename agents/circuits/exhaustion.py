"""The paper's account of an exhausted node: `up` wins there only because every child has been lowered."""

from collections.abc import Sequence
from typing import TypedDict

from agents.circuits.ablations import bounded
from agents.circuits.anatomy import Head
from agents.circuits.lab import Lab
from agents.circuits.probe_set import ProbeSet
from agents.circuits.probes import EXHAUSTED
from agents.circuits.roles import HISTORY
from agents.reporting.intervals import Estimate
from tree_tasks.game.moves import UP
from tree_tasks.game.streams import Stream


class Exhaustion(TypedDict):
    """Probabilities at exhausted nodes."""

    up: Estimate
    up_without_history: Estimate
    """When the history heads give what they gave at a new node."""
    up_with_a_child_freed: Estimate
    freed_child: Estimate
    """When one earlier move repeats another: the node was left as often, but a child is untried."""
    follows_the_children: bool


def exhaustion(lab: Lab, sample: ProbeSet, history_heads: Sequence[Head]) -> Exhaustion | None:
    """If the account holds, a freed child wins. A model that counts its visits to the node still goes up."""
    if not (rows := sample.rows(EXHAUSTED)):
        return None
    stream = Stream("freed", lab.seed)
    changed, children = zip(*(sample.probes[row].with_child_freed(stream) for row in rows), strict=True)
    freed = lab.run(changed).log_probs.exp()
    new_nodes = lab.without_fact(HISTORY)
    source = new_nodes[:, [row % new_nodes.shape[1] for row in range(len(sample.probes))]]
    up, freed_child = bounded(sample.log_probs[rows, UP].exp()), bounded(freed[range(len(rows)), children])
    return {
        "up": up,
        "up_without_history": bounded(sample.patched(history_heads, source)[rows, UP].exp()),
        "up_with_a_child_freed": bounded(freed[:, UP]),
        "freed_child": freed_child,
        "follows_the_children": min(up["low"], freed_child["low"]) > 0.5,
    }
