"""The analysis as files and as a terminal summary."""

import base64
import copy
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rich import box
from rich.table import Table

from agents.circuits import figures
from agents.circuits.anatomy import Head, head_name
from agents.circuits.lab import Lab
from agents.circuits.probes import Probe, decisions
from agents.circuits.schema import Ablation
from agents.circuits.verdict import listed
from agents.reporting.intervals import show
from agents.reporting.pages import write_page
from agents.reporting.plotting import save
from agents.rollouts import rollout
from tree_tasks.cli.terminal import console, say
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import UP
from tree_tasks.sources.records import task_record
from tree_tasks.storage.files import JsonObject, write_json
from tree_tasks.text.messages import move_text

CIRCUIT_FILE = "circuit.json"
REPORT_FILE = "circuit.html"
MOST_SHOWN = 64
"""The page holds the attention of so many heads."""
FIGURES = {
    "heads.png": figures.head_maps,
    "faithfulness.png": figures.faithfulness,
    "ablations.png": figures.ablation_bars,
    "over_training.png": figures.over_training,
}
CIRCUIT_FILES = (CIRCUIT_FILE, REPORT_FILE, *FIGURES)
VERDICTS = {
    "found": "This model searches with the paper's circuit: history heads and failure heads.",
    "partial": "Part of the paper's circuit is there, but the whole is not established.",
    "absent": "Neither role of the paper's circuit is established in this model.",
}


def figure_names(timeline: bool) -> list[str]:
    return [name for name, draw in FIGURES.items() if timeline or draw is not figures.over_training]


def heads_to_show(circuit: JsonObject) -> list[Head]:
    """Every head, or in a large model those that the analysis names."""
    heads = [entry["head"] for entry in circuit["heads"]]
    if len(heads) <= MOST_SHOWN:
        return heads
    named = [head for role in circuit["roles"].values() for head in [*role["heads"], *role["candidates"]]]
    named += [head for helper in circuit["helper_heads"] for head in helper["heads"]]
    named += [each["head"] for each in (circuit["whole_circuit"] or {}).get("added", ())]
    return sorted(list(dict.fromkeys(named or heads))[:MOST_SHOWN])


def example_episode(lab: Lab, heads: Sequence[Head]) -> JsonObject:
    """The longest of a few games no deeper than 2, with each head's attention at each decision."""
    shallow = copy.copy(lab)
    shallow.family = replace(lab.family, depth=min(lab.family.depth, 2))
    games = rollout(lab.transcripts, shallow.games(8, "example"))
    episode = max(games, key=lambda game: (game.reward, len(game.steps)))
    probes = lab.run(decisions(lab.format, episode))
    attention = probes.attention.mean(2)
    return replayed(episode, probes.probes[-1]) | {
        "chances": probes.log_probs.exp().round(decimals=3).tolist(),
        "heads": list(map(head_name, heads)),
        "attention": {
            head_name(head): [
                [round(weight, 3) for weight in attention[head[0], row, head[1], : len(probe.spans)].tolist()]
                for row, probe in enumerate(probes.probes)
            ]
            for head in heads
        },
    }


def replayed(episode: Episode, last: Probe) -> JsonObject:
    """What a page needs to step through the game. `last` is its last decision."""
    return {
        "task": task_record(episode.task),
        "calls": [move_text(episode, turn) for turn in range(len(episode.steps))],
        "outcome": episode.outcome,
        "actions": [step.move.action for step in episode.steps],
        "nodes": [step.node for step in episode.steps],
        "words": [
            (kind, text, *_node_of(last, kind, turn, text)) if tokens else None
            for kind, turn, text, tokens in last.spans
        ],
    }


def _node_of(probe: Probe, kind: str, turn: int, text: str) -> tuple[int, bool]:
    """The node that a span is about, and whether it is about the edge down to that node."""
    if turn < 0:
        return -1, False
    if kind == "entry":
        return probe.episode.task.children(probe.nodes[turn])[probe.views[turn].children.index(text)], False
    arrival = {"move": turn + 1, "transition": turn}.get(kind)
    if arrival and probe.actions[arrival - 1] != UP:
        return probe.nodes[arrival], True
    return probe.nodes[turn], False


def write_outputs(folder: Path, circuit: JsonObject, example: JsonObject) -> None:
    images = {}
    for name in figure_names(bool(circuit["timeline"])):
        save(FIGURES[name](circuit), folder / name)
        images[name] = base64.b64encode((folder / name).read_bytes()).decode()
    write_page(
        folder / REPORT_FILE,
        "circuit.html",
        circuit=circuit,
        headline=VERDICTS[circuit["verdict"]],
        images=images,
        layers=circuit["heads"][-1]["head"][0] + 1,
        example=example,
        show=show,
        head_name=head_name,
        listed=listed,
    )
    write_json(folder / CIRCUIT_FILE, circuit)


def print_summary(circuit: JsonObject, folder: Path) -> None:
    say(f"Verdict: {circuit['verdict']}. {VERDICTS[circuit['verdict']]}")
    for sentence in circuit["summary"]:
        console().print(f"  {sentence}")
    if "ablations" in circuit:
        console().print(_ablation_table(circuit["ablations"]))
    say(f"Open {folder / REPORT_FILE} for the maps and an episode to step through.")


def _ablation_table(conditions: Sequence[Ablation]) -> Table:
    table = Table(
        "Resample ablation",
        "Success [95%]",
        "P(repeat)",
        "P(down at leaf)",
        "P(up too early)",
        box=box.SIMPLE_HEAD,
    )
    for condition in conditions:
        errors = (f"{error['mean']:z.3f}" for error in condition["errors"].values())
        table.add_row(condition["label"], show(condition["play"] and condition["play"]["success"]), *errors)
    return table
