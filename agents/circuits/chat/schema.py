"""What the analysis of a chat agent stores in circuit.json. docs/circuits.md explains each measure."""

from typing import TypedDict

from agents.circuits.anatomy import Head
from agents.reporting.intervals import Estimate


class CurvePoint(TypedDict):
    size: int
    share: Estimate


class Finding(TypedDict):
    """For one role in one interface. Without a clear gap, all else is empty."""

    gap: Estimate
    attributions: list[list[float]]
    """By layer and head, as shares of their sum."""
    curve: list[CurvePoint]
    """Only in the interface where the heads are chosen."""
    heads: list[Head]
    """Those that this interface picks alone."""
    removal: "Removal | None"


class Removal(TypedDict):
    """When the chosen heads read the counterfactual. A mistake is a chance at one decision."""

    share: Estimate
    intact_mistake: Estimate
    mistake: Estimate
    random_mistake: Estimate
    beyond_random: Estimate


class InInterface(TypedDict):
    name: str
    trained: bool
    roles: dict[str, Finding]


class Blinding(TypedDict):
    """When some heads read a context with no history and an unrelated query."""

    heads: str
    first_choice_right: Estimate
    """Among the entries."""
    names_an_entry: Estimate
    repeats_it: Estimate
    """Among the entries, after the one that fits the query has failed."""
