"""The analysis as files and in the terminal. Its page is drawn from circuit.json and one example game."""

import base64
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from agents.circuits.figures import draw_figures, interface_tests
from agents.circuits.probes import Probe
from agents.circuits.schema import REPORT_FILE, Head, head_name, head_names, roles_of
from agents.circuits.verdict import SAMENESS, VERDICTS, holds
from agents.rendering.base import Span
from agents.reporting.intervals import Estimate, show
from agents.reporting.pages import write_page
from agents.reporting.plotting import save
from agents.reporting.tables import Table
from agents.rollouts import Agent, rollout
from agents.run_folder import CIRCUIT_FILE
from tree_tasks import UP, Episode, task_record
from tree_tasks.cli.terminal import console, say
from tree_tasks.storage.files import JsonObject, write_json
from tree_tasks.text.prompts import move_text

CHAT_MISTAKES = {
    "history": "repeating a move",
    "failure": "not going up at a dead end",
    "ranking": "entering what the other query describes",
}


class PageSection(NamedTuple):
    """A part of the page: a heading and a paragraph, with a table, a figure's file name, or both."""

    title: str
    text: str
    table: Table | None = None
    figure: str = ""


def write_report(folder: Path, circuit: JsonObject, example: JsonObject) -> None:
    """Write circuit.json, its figures and its page, on which one can step through the `example` game."""
    images = {}
    for name, figure in draw_figures(circuit).items():
        save(figure, folder / name)
        images[name] = base64.b64encode((folder / name).read_bytes()).decode()
    write_page(
        folder / REPORT_FILE,
        "circuit.html",
        circuit=circuit,
        headline=f"{VERDICTS[circuit['verdict']]} {SAMENESS.get(circuit.get('sameness', ''), '')}",
        sections=_swapping_sections(circuit) if "interfaces" in circuit else _patching_sections(circuit),
        images=images,
        example=example,
    )
    write_json(folder / CIRCUIT_FILE, circuit)


def print_summary(circuit: JsonObject, folder: Path) -> None:
    """Print the verdict, the findings and any ablations, and say where the page is."""
    say(f"Verdict: {circuit['verdict']}. {VERDICTS[circuit['verdict']]}")
    for sentence in circuit["summary"]:
        console().print(f"  {sentence}")
    if "ablations" in circuit:
        _ablation_table(circuit).print()
    say(f"Open {folder / REPORT_FILE} for the maps and an episode to step through.")


def _table(first_column: str, records: Mapping[str, JsonObject], **columns: str) -> Table:
    """Return a table with a row for each named record. `columns` has the heading of each key to show."""
    rows = [[name, *(_cell(record.get(key)) for key in columns)] for name, record in records.items()]
    return Table([first_column, *columns.values()], rows)


def _cell(value: Estimate | str | bool | None) -> str:
    """Return a value of circuit.json as the text of a table's cell."""
    if isinstance(value, bool):
        return "yes" if value else "no"
    return value if isinstance(value, str) else show(value)


def _ablation_table(circuit: JsonObject) -> Table:
    """Return the success, and the probability of each mistake, under each ablation."""
    return _table(
        "Resample ablation",
        {row["label"]: row["errors"] | (row["play"] or {}) for row in circuit["ablations"]},
        success="Success",
        repeated_move="P(repeat)",
        down_at_leaf="P(down at leaf)",
        up_too_early="P(up too early)",
    )


def _patching_sections(circuit: JsonObject) -> Iterator[PageSection]:
    """Yield the sections of the page of an analysis by patching."""
    removals, patches, rule = {}, {}, circuit["thresholds"]
    for role, removal in circuit["removals"].items():
        controls = ", ".join(f"{success:.2f}" for success in sorted(removal["controls"]))
        removals[f"{role}: {head_names(removal['heads'])}"] = (
            removal | removal["play"] | {"controls": controls}
        )
    if removals:
        yield PageSection(
            "Does each head do its own job?",
            "Here the heads of one role give what they gave at a decision where their fact was absent. The "
            "paper predicts repeated moves without history, and moves down at dead ends without failure.",
            _table(
                "Fact removed",
                removals,
                predicted_mistake="Games lost by the predicted mistake",
                other_mistake="Lost by the other",
                success="Won",
                controls="Won with random heads instead",
                as_predicted="As predicted",
            ),
        )
    if whole := circuit["whole_circuit"]:
        added = {head_name(entry["head"]): entry for entry in whole["added"]}
        yield PageSection(
            "Is the circuit complete?",
            f"With every other head ablated, the two roles win {show(whole['roles_alone'])} of the games. "
            f"With {len(added)} more, they win {show(whole['success'])}.",
            _table("Added head", added, job="What it does", rise="Rise in wrong moves without it"),
        )
    for role, evidence in circuit["roles"].items():
        patches[f"{role}: the whole transcript, in {evidence['pairs']} pairs"] = {"nats": evidence["gap"]}
        for patch in filter(None, [evidence["group_patch"], *evidence["patches"]]):
            patches[f"{role}: {head_names(patch['heads'])}"] = patch
    yield PageSection(
        "Which heads carry each fact?",
        f"A role is established if the decision follows the changed fact by {rule['gap']} nats, and heads "
        f"that look at the fact carry {rule['group_share']} of that in both directions. For history, a move "
        f"at another node must count less than {rule['elsewhere']} as much.",
        _table("Patched", patches, nats="Nats moved", noising="Share: noising", denoising="Share: denoising"),
        "faithfulness.png",
    )
    yield PageSection("Where do heads look?", "Red frames mark established heads.", figure="heads.png")
    yield PageSection(
        "Do they matter?",
        "An ablated head gives, at each decision, what it gave at a random other one. That removes its fact, "
        "but can also give it a false one. Each probability is that at one decision where the mistake is "
        "possible.",
        _ablation_table(circuit),
        "ablations.png",
    )
    if circuit["timeline"]:
        text = "The final heads in each snapshot, on the same DFS transcripts. Episode 0 is before PPO."
        yield PageSection("Over training", text, figure="over_training.png")


def _swapping_sections(circuit: JsonObject) -> Iterator[PageSection]:
    """Yield the sections of the page of a chat agent."""
    rule = circuit["thresholds"]
    yield PageSection(
        "Is it the same circuit in other interfaces?",
        f"At up to {circuit['probes']} decisions, the chosen heads read a counterfactual transcript while "
        f"all others read the real one. They do their job if they clearly carry {rule['carried']} of the "
        "gap, and cause their mistake more than random heads of the same layers do.",
        figure="heads.png",
    )
    for role, home in roles_of(circuit).items():
        tests: JsonObject = {}
        for name, evidence in interface_tests(circuit, role, " (never trained in)"):
            tests[name] = {"gap": evidence["gap"], "holds": "not tested"}
            if evidence["removal"]:
                again = f"{sum(head in home['heads'] for head in evidence['heads'])} of {len(home['heads'])}"
                tests[name] |= evidence["removal"] | {"again": again, "holds": holds(evidence)}
        table = _table(
            "Interface",
            tests,
            gap="Gap (nats)",
            share="Share carried",
            intact_mistake=f"Chance of {CHAT_MISTAKES[role]}",
            mistake="Without these heads",
            random_mistake="Without random ones",
            again="Also picked there",
            holds="Does its job",
        )
        yield PageSection(role.capitalize(), head_names(home["heads"], 40), table)
    if circuit["blindings"]:
        yield PageSection(
            "Do ranking and history have their own heads?",
            "A blinded head reads a transcript with no history and an unrelated query. The random heads lie "
            "in the layers of the ranking heads.",
            _table(
                "Heads blinded",
                {row["heads"]: row for row in circuit["blindings"]},
                first_choice_right="The first choice is right",
                names_an_entry="It names a listed entry",
                repeats_it="It repeats the choice that failed",
            ),
        )
    text = f"Each curve ends at the first set that carries {rule['complete']} of the gap."
    yield PageSection("How many heads does it take?", text, figure="faithfulness.png")


def longest_win(agent: Agent, games: Sequence[Episode]) -> Episode:
    """Play the games, and return the longest that the agent wins, or else the longest of all."""
    return max(rollout(agent, games), key=lambda game: (game.reward, len(game.steps)))


def replay_record(
    probes: Sequence[Probe],
    attention: Sequence[Float[Tensor, "layer head span"]],
    groups: Mapping[str, Sequence[Head]],
) -> JsonObject:
    """Return what the page needs to step through a game, with each named group's mean attention.

    `probes` are the game's decisions, and `attention` is that at each of them.
    """
    episode, last = probes[-1].episode, probes[-1]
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
            (span.kind, span.text, *_node_of(last, span)) if span.tokens else None for span in last.spans
        ],
        "heads": list(groups),
        "attention": by_group,
    }


def _node_of(probe: Probe, span: Span) -> tuple[int, bool]:
    """Return the node that a span is about, or -1, and whether it is about the edge down to that node."""
    kind, turn, text, _ = span
    if turn < 0:
        return -1, False
    if kind == "entry":
        return probe.episode.task.children(probe.nodes[turn])[probe.views[turn].children.index(text)], False
    arrival = {"move": turn + 1, "transition": turn}.get(kind)
    if arrival and probe.actions[arrival - 1] != UP:
        return probe.nodes[arrival], True
    return probe.nodes[turn], False
