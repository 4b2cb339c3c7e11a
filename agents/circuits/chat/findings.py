"""A chat agent's findings in words."""

from collections.abc import Iterator, Sequence

from agents.circuits.chat.contrasts import RANKING
from agents.circuits.chat.roles import ROLES
from agents.circuits.chat.schema import Blinding, Finding, InInterface
from agents.circuits.chat.verdict import RULE, SEARCH_ROLES, holds, is_established, sameness
from agents.circuits.schema import Play
from agents.circuits.verdict import listed
from agents.reporting.intervals import percent
from tree_tasks.game.tasks import TaskFamily

SAMENESS = {
    "same": "The same heads do both jobs in every other interface that was tested.",
    "partly": "The same heads do some of the jobs in other interfaces, but not all.",
    "different": "These heads are not shown to do either job in another interface.",
    "untested": "No other interface could test these heads.",
}


def summary(
    play: Play,
    trees: TaskFamily,
    home: InInterface,
    others: Sequence[InInterface],
    blindings: Sequence[Blinding],
    head_count: int,
) -> Iterator[str]:
    wins = percent(play["success"]["mean"])
    yield f"It wins {wins} of {play['episodes']} games at depth {trees.depth} in {home['name']}."
    for role, found in home["roles"].items():
        yield _of_role(role, found, head_count)
    yield SAMENESS[sameness(others)]
    for other in others if sameness(others) != "untested" else ():
        told = " ".join(_elsewhere(role, other["roles"][role]) for role in SEARCH_ROLES)
        yield f"It was {'' if other['trained'] else 'not '}trained in {other['name']}. {told}"
    if RANKING not in home["roles"]:
        yield "Ranking was not tested, since that needs tasks with queries."
    for each in blindings:
        who = "With all its heads" if each["heads"] == "none" else f"With {each['heads']} heads blinded"
        right, again = each["first_choice_right"]["mean"], each["repeats_it"]["mean"]
        yield (
            f"{who}, its first choice among {trees.k} entries is right with probability {right:.2f}, "
            f"and it repeats a choice that failed with {again:.2f}."
        )


def _of_role(role: str, found: Finding, head_count: int) -> str:
    start = (
        f"{role.capitalize()}: {'' if is_established(found, head_count) else 'not '}established. Changing "
        f"{ROLES[role].fact} moves the decision by {found['gap']['mean']:z.1f} nats"
    )
    if not (removal := found["removal"]):
        return f"{start}, but the gap's interval reaches below {RULE.gap:g} nat."
    return (
        f"{start}. {len(found['heads'])} of {head_count} heads carry {percent(removal['share']['mean'])} of "
        f"that: {listed(found['heads'])}."
    )


def _elsewhere(role: str, found: Finding) -> str:
    if not (removal := found["removal"]):
        return f"The {role} heads cannot be tested there."
    doubt = "" if holds(found) else ", which does not meet the rule"
    return f"The {role} heads carry {percent(removal['share']['mean'])} there{doubt}."
