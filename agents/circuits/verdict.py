"""The rule that turns evidence into a verdict, and an analysis's findings in words.

docs/circuits.md states the rule. Each of its tests reads an interval at its unfavourable end.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence

from agents.circuits.schema import (
    FAILURE,
    HISTORY,
    PATCHING,
    RANKING,
    SWAPPING,
    Evidence,
    Play,
    Thresholds,
    head_name,
    head_names,
    roles_of,
)
from agents.reporting.intervals import percent
from tree_tasks.game.memory import ALL
from tree_tasks.storage.files import JsonObject

WRONG_MOVES = 0.05
"""The most that the probability of a wrong move may rise without the fact that makes an agent forget."""
SUPPLIED = 0.8
"""The base supplied a fact if that could be read in this share of transcripts before PPO."""
FAULTS = {
    "overflows": "Games that overflow",
    "erases": "That erase a needed turn",
    "errs": "With a mistake of search",
    "wrong_move": "Wrong moves in intact contexts",
}
"""What is measured without the fact that makes an agent forget, with its title."""
VERDICTS = {
    "found": "This model searches with the paper's circuit: history heads and failure heads.",
    "partial": "Part of the paper's circuit is there, but the whole is not established.",
    "absent": "Neither role of the paper's circuit is established in this model.",
}
SAMENESS = {
    "same": "The same heads do both jobs in every other interface that was tested.",
    "partly": "The same heads do some of the jobs in other interfaces, but not all.",
    "different": "These heads are not shown to do either job in another interface.",
    "untested": "No other interface could test these heads.",
}
TRAINED = {True: "trained", False: "not trained", None: "also tested"}
FACTS = {HISTORY: "which child was tried", FAILURE: "whether the node is a dead end", RANKING: "the query"}
ENDINGS = {
    "goal": "reaching the goal",
    "repeated_move": "repeating a move",
    "down_at_leaf": "going down at a dead end",
    "up_at_root": "going up at the root",
    "no_such_action": "making an impossible call",
    "memory_full": "overflowing its memory",
}
JOBS = {
    "dead_end": "helps it go up at dead ends",
    "new": "keeps it from leaving new nodes",
    "partly_tried": "helps it choose an untried child",
    "exhausted": "sends it up at exhausted nodes",
}
"""What an added head is said to do, by the situation in which it is needed."""


def shortfall(evidence: Evidence, rule: Thresholds, head_count: float) -> str | None:
    """Return why a role is not established in a model with so many heads, or None if it is.

    The reason is the first test that fails: of the gap, of moves at other nodes, of the heads' share, of
    random heads as a control, or of the number of heads.
    """
    if evidence["gap"]["low"] < rule.gap:
        return f"the gap's interval reaches below {rule.gap:g} nat"
    if "elsewhere" in evidence:
        if not (elsewhere := evidence["elsewhere"]):
            return "games that stay at depth 1 cannot show whether it ties moves to their node"
        if elsewhere["high"] > rule.elsewhere:
            return f"a move made at another node may count too ({percent(elsewhere['mean'])} as much)"
    effect = group_effect(evidence)
    if not effect or effect["share"]["low"] < rule.group_share:
        return f"heads that look at the fact are not shown to carry {percent(rule.group_share)} of the gap"
    if "beyond_random" in effect and effect["beyond_random"]["low"] <= 0:
        return "random heads may cause its mistake as much"
    if len(evidence["heads"]) > rule.most_heads * head_count:
        return "it takes most of the model's heads"
    return None


def forgetting_shortfall(evidence: JsonObject) -> str | None:
    """Return why the role of forgetting is not established, or None if it is."""
    if evidence["when_finished"]["low"] <= 0.5:
        return "it is not shown to forget most finished turns"
    if evidence["when_unfinished"]["high"] >= 0.5:
        return "it is not shown to keep most other turns"
    if "carrier" not in evidence or evidence["share"]["low"] < PATCHING.group_share:
        return f"no layer's heads or MLP are shown to carry {percent(PATCHING.group_share)} of the gap"
    return None


def is_forgetting_as_predicted(intact: JsonObject, never: JsonObject, always: JsonObject) -> bool:
    """Return whether games overflow if no turn seems finished, and lose needed turns if every turn does.

    That must be so in most games, and clearly more often than in intact ones, with hardly more wrong moves.
    """
    return all(
        games[fault]["low"] > max(intact[fault]["high"], 0.5)
        and games["wrong_move"]["mean"] - intact["wrong_move"]["mean"] <= WRONG_MOVES
        for games, fault in ((never, "overflows"), (always, "erases"))
    )


def group_effect(evidence: Evidence) -> JsonObject | None:
    """Return what the intervention on all of a role's heads does, or None if they could not be tested."""
    return evidence.get("group_patch") or evidence.get("removal")


def holds(evidence: Evidence) -> bool:
    """Return whether a chat agent's chosen heads do their job in one interface, however many they are."""
    return not shortfall(evidence, SWAPPING, math.inf)


def verdict(established: Sequence[bool], plays: bool) -> str:
    """Return `found`, `partial` or `absent`, from whether each role is established and the model can play.

    `found` needs every role and a model that can play. Short of that, one role is enough for `partial`.
    """
    if plays and all(established):
        return "found"
    return "partial" if any(established) else "absent"


def sameness(interfaces: Sequence[JsonObject]) -> str:
    """Return whether a chat agent's heads do their jobs in these other interfaces, as a key of `SAMENESS`.

    A role that the agent does not follow in an interface cannot be tested there, and is not the same.
    """
    tests = [interface["roles"][role] for interface in interfaces for role in (HISTORY, FAILURE)]
    if not any(evidence["removal"] for evidence in tests):
        return "untested"
    if all(map(holds, tests)):
        return "same"
    return "partly" if any(map(holds, tests)) else "different"


def endings(play: Play) -> str:
    """Return every way in which the games ended, with its share. The commonest comes first."""
    return " or ".join(
        f"{ENDINGS.get(outcome, outcome)} ({percent(count / play['episodes'])})"
        for outcome, count in Counter(play["outcomes"]).most_common()
    )


def summary(circuit: JsonObject, head_count: int) -> list[str]:
    """Return the findings of an analysis as sentences."""
    success, games = percent(circuit["play"]["success"]["mean"]), circuit["play"]["episodes"]
    wins = f"It wins {success} of {games} games at depth {circuit['depth']}"
    if circuit.get("memory", ALL) != ALL:
        wins += f" under the memory {circuit['memory']}"
    if circuit["environment"]:
        wins += f" of the variant {circuit['environment']}"
    roles = [_role_sentence(role, evidence, head_count) for role, evidence in roles_of(circuit).items()]
    if "interfaces" in circuit:
        return [f"{wins} in {circuit['interface']}.", *roles, *_chat_sentences(circuit)]
    scored_on = "its own episodes" if circuit["plays"] else "DFS transcripts, as a model that cannot play"
    return [f"{wins}, so it is scored on {scored_on}.", *roles, *_experiment_sentences(circuit, head_count)]


def _role_sentence(role: str, evidence: Evidence, head_count: int) -> str:
    """Return sentences on whether a role is established, how large its gap is, and which heads carry that."""
    heads = evidence["heads"]
    text = (
        f"{role.capitalize()}: {_status(evidence)}. Changing {FACTS[role]} moves the decision by "
        f"{evidence['gap']['mean']:z.1f} nats in the right direction."
    )
    if effect := group_effect(evidence):
        share = percent(effect["share"]["mean"])
        text += f" Of that, {share} is carried by {len(heads)} of {head_count} heads: {head_names(heads)}."
    return text


def _experiment_sentences(circuit: JsonObject, head_count: int) -> Iterator[str]:
    """Yield sentences on removing each fact, on the heads that the circuit lacks, and on exhausted nodes."""
    for role, removal in circuit["removals"].items():
        yield (
            f"With the {role} heads' fact removed, its games end by {endings(removal['play'])}. "
            f"That is {'' if removal['as_predicted'] else 'not '}what the paper predicts."
        )
    if whole := circuit["whole_circuit"]:
        text = f"With all heads but the two roles' ablated, its games end by {endings(whole['play'])}."
        if added := [entry["head"] for entry in whole["added"]]:
            text += (
                f" With {len(added)} more of its {head_count} heads ({head_names(added)}), it wins "
                f"{percent(whole['success']['mean'])}."
            )
        yield text
        for entry in whole["added"]:
            if entry["situation"]:
                yield f"{head_name(entry['head'])} {JOBS[entry['situation']]}."
    exhausted = circuit["exhausted"]
    if exhausted and exhausted["up"]["low"] > 0.5:
        wins = "wins" if exhausted["follows_the_children"] else "is not shown to win"
        yield (
            f"At an exhausted node it goes up with probability {exhausted['up']['mean']:.2f}. If one child "
            f"is freed, it takes that child with {exhausted['freed_child']['mean']:.2f}, so up {wins} "
            "because of which children were tried."
        )
    if "forgetting" in circuit:
        yield from _forgetting_sentences(circuit["forgetting"])


def _forgetting_sentences(evidence: JsonObject) -> Iterator[str]:
    """Yield sentences on what makes an agent forget, on games without it, and on what the base supplied."""
    finished, needed = evidence["when_finished"]["mean"], evidence["when_unfinished"]["mean"]
    yield (
        f"Forgetting: {_status(evidence)}. It forgets a finished turn with probability {finished:.2f}, and "
        f"one that is still needed with {needed:.2f}."
    )
    if evidence["shortfall"]:
        return
    carrier, share = evidence["carrier"], percent(evidence["share"]["mean"])
    yield f"Whether the last turn is finished is first held by {carrier}, with {share} of the gap."
    for games in evidence["removals"][1:]:
        overflows, erases, errs, wrong = (percent(games[fault]["mean"]) for fault in FAULTS)
        yield (
            f"With that set to {games['fact']}, {overflows} of games overflow, {erases} erase a needed turn "
            f"and {errs} have a mistake of search. In intact contexts, {wrong} of moves are wrong."
        )
    yield f"These two results are {'' if evidence['as_predicted'] else 'not '}as predicted."
    if before := evidence["readable_before_ppo"]:
        supplied = "supplied" if before["low"] >= SUPPLIED else "is not shown to supply"
        yield (
            f"Before PPO, that fact could be read there in {percent(before['mean'])} of transcripts, so the "
            f"base {supplied} the comparison of names. Reward taught the agent to act on it."
        )


def _status(evidence: Evidence | JsonObject) -> str:
    """Say that a role is established, or why it is not."""
    return f"not established, since {reason}" if (reason := evidence.get("shortfall")) else "established"


def _chat_sentences(circuit: JsonObject) -> Iterator[str]:
    """Yield sentences on what a chat agent's heads do in other interfaces, and what blinding them does."""
    if circuit.get("supervised"):
        yield "A supervised warm-up taught it these facts, and may have told these heads where to look."
    yield SAMENESS[circuit["sameness"]]
    tested = [] if circuit["sameness"] == "untested" else circuit["interfaces"][1:]
    for interface in tested:
        text = f"It was {TRAINED[interface['trained']]} in {interface['name']}."
        for role, evidence in interface["roles"].items():
            if removal := evidence["removal"]:
                doubt = "" if holds(evidence) else ", which does not meet the rule"
                text += f" The {role} heads carry {percent(removal['share']['mean'])} there{doubt}."
            else:
                text += f" The {role} heads cannot be tested there."
        yield text
    if RANKING not in roles_of(circuit):
        yield "Ranking was not tested, since that needs tasks with queries."
    for row in circuit["blindings"]:
        who = "With all its heads" if row["heads"] == "none" else f"With {row['heads']} heads blinded"
        yield (
            f"{who}, if it names one of {circuit['k']} entries, its first choice is right with probability "
            f"{row['first_choice_right']['mean']:.2f}, and it repeats a choice that failed with "
            f"{row['repeats_it']['mean']:.2f}."
        )
