"""What an analysis stores: its files, the parts of circuit.json, and the thresholds of its rule.

docs/circuits.md explains each measure. This module imports no torch.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypedDict

from agents.reporting.intervals import Estimate
from agents.run_folder import CIRCUIT_FIGURES, CIRCUIT_FILE
from tree_tasks.storage.files import JsonObject

REPORT_FILE = "circuit.html"
CIRCUIT_FILES = (CIRCUIT_FILE, REPORT_FILE, *CIRCUIT_FIGURES)

HISTORY, FAILURE, RANKING = "history", "failure", "ranking"

Head = tuple[int, int]
"""A layer, and a head's index in it."""


class Thresholds(NamedTuple):
    """The numbers in the rule that decides whether a role is established."""

    completeness: float
    """A set of heads is grown until it carries this share."""
    most_heads: float
    """The largest part of a model's heads that is still a circuit."""
    plays: float = 0.5
    """The success at which a model counts as able to play."""
    gap: float = 1.0
    """The nats by which the decision must follow the changed fact."""
    group_share: float = 0.5
    """The share of the gap that the set must carry."""
    attention_odds: float = 2.0
    """A head looks at a fact if its odds of attending to it are this many times those of a uniform head."""
    elsewhere: float = 0.5
    """The most that a move made at another node may move the decision, as a share of the gap."""


PATCHING = Thresholds(completeness=0.9, most_heads=0.5)
SWAPPING = Thresholds(completeness=0.8, most_heads=0.25)


class Play(TypedDict):
    """How a number of games ended."""

    episodes: int
    success: Estimate
    outcomes: dict[str, int]


class Evidence(TypedDict, total=False):
    """What was measured for one role. Without a clear gap, most of it is empty or None."""

    gap: Estimate
    heads: list[Head]
    shortfall: str | None
    """Why the role is not established, or None if it is."""
    faithfulness: list[JsonObject] | None
    """The `share` that the best heads carry, for each `size` of their set."""

    # From patching:
    candidates: list[Head]
    """The best of the heads that look at the fact. `patches` has the `share` of each alone."""
    patches: list[JsonObject]
    group_patch: JsonObject | None
    """The effect of patching `heads` together, with its `share` of the gap."""
    elsewhere: Estimate | None
    """For history, how far a move at another node moves the decision, as a share of the gap."""

    # From swapping a chat agent's context, in one interface:
    attributions: list[list[float]]
    """By layer and head, as shares of their sum."""
    removal: JsonObject | None
    """The effect when the chosen heads read the counterfactual, with its `share` of the gap."""


def roles_of(circuit: JsonObject) -> dict[str, Evidence]:
    """Return each role's evidence. For a chat agent, it is that of the interface where heads were chosen."""
    roles: dict[str, Evidence] = circuit.get("interfaces", [circuit])[0]["roles"]
    return roles


def columns(records: Sequence[JsonObject], keys: Iterable[str] = ()) -> JsonObject:
    """Return, for each key, its values in all the records, to three decimals. The default is every key."""
    return {key: [round(record[key], 3) for record in records] for key in keys or records[0]}


def head_name(head: Iterable[int]) -> str:
    """Return a head's name, such as L1H0 for head 0 of layer 1."""
    return "L{}H{}".format(*head)


def head_names(heads: Sequence[Head], most: int = 6) -> str:
    """Return the names of the first `most` heads, and how many more there are."""
    more = f" and {len(heads) - most} more" if len(heads) > most else ""
    return ", ".join(map(head_name, heads[:most])) + more
