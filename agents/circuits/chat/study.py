"""The experiments on a chat agent, in order. Heads are chosen in one interface, and tested in three more."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

from agents.circuits.ablations import play_summary
from agents.circuits.anatomy import Head
from agents.circuits.chat import verdict
from agents.circuits.chat.contrasts import RANKING, Contrasts
from agents.circuits.chat.findings import summary
from agents.circuits.chat.reading import Reader
from agents.circuits.chat.roles import ROLES, blinding, examine, like
from agents.circuits.chat.schema import Blinding, InInterface
from agents.circuits.roles import HISTORY
from agents.circuits.verdict import verdict as overall_verdict
from agents.families.config import AgentConfig
from agents.rollouts import Agent, rollout
from tree_tasks.game.streams import Stream
from tree_tasks.interfaces import FILES, INTERFACES, Interface
from tree_tasks.storage.files import JsonObject

STAGES = 11
OTHERS, UNSEEN = 3, 2


def other_interfaces(home: Interface, agent: AgentConfig) -> list[Interface]:
    """Built-in ones. The first is one that the agent was trained in, if there is another."""
    others = [each for each in INTERFACES.values() if each is not home]
    seen = [each for each in others if agent.was_trained_in(each)][: OTHERS - UNSEEN]
    return [*seen, *(each for each in others if not agent.was_trained_in(each))][:OTHERS]


def with_queries(contrasts: Contrasts) -> Contrasts:
    """A query needs a listing of names to choose among, so `files` stands in for an interface with none."""
    view, show = contrasts.game("example", 0).view(), contrasts.interface.show
    lists_names = show(view) != show(view._replace(children=view.children[::-1]))
    return contrasts if lists_names else replace(contrasts, interface=FILES)


def run_study(
    reader: Reader,
    player: Agent,
    agent: AgentConfig,
    contrasts: Contrasts,
    probes: int,
    episodes: int,
    stage: Callable[[str], None],
) -> JsonObject:
    def named(interface: Interface) -> InInterface:
        return {"name": interface.name, "trained": agent.was_trained_in(interface), "roles": {}}

    blinded = with_queries(contrasts).blinded(probes) if contrasts.sought else []
    stage("Playing")
    play = play_summary(rollout(player, [contrasts.game("plays", index) for index in range(episodes)]))
    home = named(contrasts.interface)
    for role in ROLES if contrasts.sought else verdict.SEARCH_ROLES:
        stage(f"Choosing the {role} heads")
        home["roles"][role] = examine(
            reader, with_queries(contrasts) if role == RANKING else contrasts, role, probes
        )
    chosen = {role: found["heads"] for role, found in home["roles"].items()}

    others = []
    for interface in other_interfaces(contrasts.interface, agent):
        others.append(named(interface))
        for role in verdict.SEARCH_ROLES:
            stage(f"Testing the {role} heads in {interface.name}")
            there = replace(contrasts, interface=interface)
            others[-1]["roles"][role] = examine(reader, there, role, probes, chosen[role])

    stage("Telling ranking from history")
    reader.forget()
    blindings: list[Blinding] = []
    if chosen.get(RANKING):
        controls = like(chosen[RANKING], reader.anatomy.heads_per_layer, Stream("blind", contrasts.seed))
        groups: dict[str, Sequence[Head]] = {"none": [], RANKING: chosen[RANKING], "random": controls}
        groups |= {HISTORY: chosen[HISTORY]} if chosen[HISTORY] else {}
        blindings = [blinding(reader, blinded, label, heads) for label, heads in groups.items()]

    count = len(reader.anatomy.heads)
    established = {role: verdict.is_established(found, count) for role, found in home["roles"].items()}
    return {
        "verdict": overall_verdict(
            [established[role] for role in verdict.SEARCH_ROLES],
            play["success"]["mean"] >= verdict.RULE.plays,
        ),
        "sameness": verdict.sameness(others),
        **{f"{role}_heads": sorted(chosen[role]) if established.get(role) else [] for role in ROLES},
        "summary": list(summary(play, contrasts.family, home, others, blindings, count)),
        "play": play,
        "probes": probes,
        "interfaces": [home, *others],
        "ranked_in": named(with_queries(contrasts).interface),
        "blindings": blindings,
        "thresholds": asdict(verdict.RULE),
    }
