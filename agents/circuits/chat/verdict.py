"""The rule that turns a chat agent's findings into verdicts. docs/circuits.md states it."""

from collections.abc import Sequence
from dataclasses import dataclass

from agents.circuits.chat.schema import Finding, InInterface
from agents.circuits.roles import FAILURE, HISTORY

SEARCH_ROLES = (HISTORY, FAILURE)


@dataclass(frozen=True)
class Rule:
    plays: float = 0.5
    """Success at which a model counts as able to play."""
    gap: float = 1.0
    """Nats by which the decision must follow the changed fact."""
    complete: float = 0.8
    """The share of the gap that a role's heads recover."""
    most_heads: float = 0.25
    """The largest part of a model's heads that is still a circuit."""
    carried: float = 0.5
    """The share that they must recover in another interface."""


RULE = Rule()


def holds(found: Finding) -> bool:
    """Whether the chosen heads carry the fact here, and its mistake comes from them more than from others."""
    removal = found["removal"]
    return bool(removal and removal["share"]["low"] >= RULE.carried and removal["beyond_random"]["low"] > 0)


def is_established(found: Finding, head_count: int) -> bool:
    return holds(found) and len(found["heads"]) <= RULE.most_heads * head_count


def sameness(others: Sequence[InInterface]) -> str:
    """A role that the agent does not follow in an interface cannot be tested there, and is not the same."""
    findings = [each["roles"][role] for each in others for role in SEARCH_ROLES]
    if not any(found["removal"] for found in findings):
        return "untested"
    return "same" if all(map(holds, findings)) else "partly" if any(map(holds, findings)) else "different"
