"""The experiments past the verdict, in words."""

from collections.abc import Iterator, Mapping

from agents.circuits.ablations import Removal
from agents.circuits.anatomy import Head, head_name
from agents.circuits.completeness import WholeCircuit
from agents.circuits.exhaustion import Exhaustion
from agents.circuits.roles import FAILURE, HISTORY
from agents.circuits.verdict import listed
from agents.reporting.intervals import percent

MISTAKES = {HISTORY: "repeating a move", FAILURE: "going down at a dead end"}
MOST_NAMED = 6


def of_removals(removals: Mapping[str, Removal]) -> Iterator[str]:
    for role, found in removals.items():
        other = MISTAKES[FAILURE if role == HISTORY else HISTORY]
        yield (
            f"With the {role} heads' fact removed, it loses {percent(found['predicted_mistake']['mean'])} "
            f"of its games by {MISTAKES[role]}, and {percent(found['other_mistake']['mean'])} by {other}. "
            f"That is {'' if found['as_predicted'] else 'not '}what the paper predicts."
        )


def of_whole_circuit(found: WholeCircuit | None, other_heads: int) -> Iterator[str]:
    if not found:
        return
    wins = percent(found["roles_alone"]["mean"])
    alone = f"With all other heads ablated, the two roles win {wins} of the games."
    added = [each["head"] for each in found["added"]]
    if added and len(added) >= other_heads:
        alone += " No smaller circuit was found than the whole model."
    elif added:
        alone += f" With {listed(added)} too, they win {percent(found['success']['mean'])}."
    yield alone
    for each in found["added"][:MOST_NAMED]:
        if each["situation"]:
            yield f"{head_name(each['head'])} {each['job']}."


def of_exhaustion(found: Exhaustion | None) -> Iterator[str]:
    if found and found["up"]["low"] > 0.5:
        yield (
            f"At an exhausted node it goes up with probability {found['up']['mean']:.2f}. If one child is "
            f"freed, it takes that child with {found['freed_child']['mean']:.2f}, so up "
            f"{'wins' if found['follows_the_children'] else 'is not shown to win'} because of which children "
            "were tried."
        )


def of_stability(role: str, heads: list[Head], stable: list[Head], seeds: int) -> Iterator[str]:
    if unstable := [head for head in heads if head not in stable]:
        yield f"Of the {role} heads, not all of {seeds} probe seeds pick {listed(unstable)}."
