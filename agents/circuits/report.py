"""The analysis as files and in the terminal. Its page is drawn from circuit.json alone, without torch."""

import base64
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

from matplotlib.figure import Figure

from agents.circuits.figures import (
    ablation_bars,
    attention_maps,
    faithfulness,
    heads_by_interface,
    interface_tests,
    over_training,
)
from agents.circuits.schema import REPORT_FILE, columns, head_names, roles_of
from agents.circuits.verdict import FAULTS, VERDICTS, endings, holds
from agents.reporting.intervals import Estimate, show
from agents.reporting.pages import write_page
from agents.reporting.plotting import save
from agents.reporting.tables import Table
from agents.run_folder import CIRCUIT_FILE
from tree_tasks.cli.terminal import say
from tree_tasks.storage.files import JsonObject, write_json

Rows = Iterable[JsonObject]
"""The rows of a table, each of which maps the columns' titles to its values."""


class PageSection(NamedTuple):
    """A part of the page: a heading and a paragraph, with a figure, the rows of a table, or both."""

    title: str
    text: str
    rows: Rows = ()
    figure: tuple[str, Figure] | None = None
    """With the name of its file."""


def write_report(folder: Path, circuit: JsonObject) -> None:
    """Write circuit.json, its figures and its page. The page leaves out what an older analysis lacks."""
    sections = list(_swapping_sections(circuit) if "interfaces" in circuit else _patching_sections(circuit))
    images = {}
    for name, figure in (section.figure for section in sections if section.figure):
        save(figure, folder / name)
        images[name] = base64.b64encode((folder / name).read_bytes()).decode()
    write_page(
        folder / REPORT_FILE,
        "circuit.html",
        circuit=circuit,
        headline=VERDICTS[circuit["verdict"]],
        sections=sections,
        table_of=table_of,
        images=images,
        example=json.loads(circuit.get("example", "null")),
    )
    write_json(folder / CIRCUIT_FILE, circuit)


def print_summary(circuit: JsonObject, folder: Path) -> None:
    """Print the verdict and the findings, and say where the page is."""
    say(f"Verdict: {circuit['verdict']}. {VERDICTS[circuit['verdict']]}")
    for sentence in circuit["summary"]:
        say(f"  {sentence}")
    say(f"Open {folder / REPORT_FILE} for the whole report.")


def table_of(rows: Rows) -> Table:
    """Return the rows as a table of text, with the columns of the first.

    With no rows, the table has the single heading "Not run".
    """
    rows = list(rows)
    titles = list(rows[0]) if rows else ["Not run"]
    return Table(titles, [[_cell(row.get(title)) for title in titles] for row in rows])


def _cell(value: Any) -> str:
    """Return a value as the text of a table's cell, which is a dash for None or an empty list.

    A dict is shown as an estimate with its interval, a list as names of heads, and a bool as yes or no.
    """
    match value:
        case None | []:
            return "-"
        case bool():
            return "yes" if value else "no"
        case int():
            return f"{value:,}"
        case float():
            return f"{value:.3f}"
        case dict():
            return show(cast(Estimate, value))
        case list():
            return head_names(value, 40)
    return value


def titled(values: JsonObject | None, **titles: str) -> JsonObject:
    """Return a table's cells: for each keyword `key=title`, the title with that key's entry in `values`.

    A cell is None if the key is missing, or if `values` is None.
    """
    return {title: (values or {}).get(key) for key, title in titles.items()}


def removal_rows(circuit: JsonObject) -> Rows:
    """Yield how the games are lost when each role's fact is removed."""
    for role, removal in circuit["removals"].items():
        cells = titled(
            removal | {"play": endings(removal["play"])},
            heads="From heads",
            play="Games end by",
            predicted_mistake="Lost by the predicted mistake",
            as_predicted="As predicted",
        )
        controls = removal["controls"]
        cells["Won with random heads instead"] = (
            f"{min(controls):.2f} to {max(controls):.2f}" if controls else None
        )
        yield {"Depth": circuit["depth"], "Fact removed": role} | cells


def interface_rows(circuit: JsonObject) -> Rows:
    """Yield what the heads that were chosen for each role of a chat agent do in each interface."""
    for role, home in roles_of(circuit).items():
        for interface, evidence in interface_tests(circuit, role):
            shared = sum(head in home["heads"] for head in evidence["heads"])
            again = f"{shared} of {len(home['heads'])} also picked here"
            yield (
                {"Role": role}
                | titled(interface, name="Interface", trained="Trained in")
                | {"Gap in nats": evidence["gap"], "Heads": home["heads"] if evidence is home else again}
                | titled(
                    evidence["removal"],
                    share="Their share of it",
                    intact_mistake="The role's mistake",
                    mistake="Without the heads",
                    random_mistake="Without random heads",
                )
                | {"Holds": holds(evidence) if evidence["removal"] else "untested"}
            )


def blinding_rows(circuit: JsonObject) -> Rows:
    """Yield a row on a chat agent's choices for each set of heads denied the history and the query."""
    for blinding in circuit["blindings"]:
        yield titled(
            blinding,
            heads="Heads that read no history and an unrelated query",
            first_choice_right="First choice right",
            names_an_entry="Names an entry",
            repeats_it="Repeats a choice that failed",
        )


def _patching_sections(circuit: JsonObject) -> Iterator[PageSection]:
    """Yield the sections of the page of an analysis by patching."""
    if circuit.get("removals"):
        yield PageSection(
            "Does each head do its own job?",
            "Here the heads of one role give what they gave at a decision where their fact was absent. The "
            "paper predicts repeated moves without history, and moves down at dead ends without failure.",
            removal_rows(circuit),
        )
    yield PageSection(
        "Which heads carry each fact?",
        "The gap is how far the decision follows the changed fact. A share is the part of it that patching "
        "moves, in the weaker direction.",
        (
            {"Role": role, "Gap in nats": evidence["gap"]}
            | titled(patch, heads="Patched", share="Share carried")
            for role, evidence in circuit["roles"].items()
            for place, patch in enumerate([evidence.get("group_patch"), *evidence["patches"]])
            if not place or patch["heads"] != evidence["heads"]
        ),
        ("faithfulness.png", faithfulness(circuit)),
    )
    yield PageSection(
        "Where do heads look?",
        "Red frames mark established heads. Each map is a mean over different decisions, those at which its "
        "fact matters, so a head's three values may add up to more than 1.",
        figure=("heads.png", attention_maps(circuit)),
    )
    if circuit["plays"]:
        yield PageSection(
            "Do they matter?",
            "An ablated head gives, at each decision, what it gave at a random other one. That removes its "
            "fact, but can also give it a false one.",
            (
                {"Ablation": row["label"], "Games end by": endings(row["play"])}
                for row in circuit["ablations"]
            ),
            ("ablations.png", ablation_bars(circuit)),
        )
    forgetting = circuit.get("forgetting", {})
    if "sublayers" in forgetting:
        yield PageSection(
            "What makes it forget?",
            "Two transcripts differ in whether the last turn is finished. Only the mean difference between "
            "their outputs is patched, so a part that just fetches a name carries nothing.",
            (titled(row, name="Patched", share="Share carried") for row in forgetting["sublayers"]),
        )
    if "removals" in forgetting:
        text = f"Here the fact is fixed in {forgetting['carrier']}, at every decision."
        rows = (titled(games, fact="The fact", **FAULTS) for games in forgetting["removals"])
        yield PageSection("Does it forget without that?", text, rows)
    if timeline := circuit["timeline"]:
        figure = over_training(columns(timeline["points"]), timeline["heads"], timeline["stages"])
        text = "The final heads in each snapshot, on the same DFS transcripts. Episode 0 is before PPO."
        yield PageSection("Over training", text, figure=("over_training.png", figure))


def _swapping_sections(circuit: JsonObject) -> Iterator[PageSection]:
    """Yield the sections of the page of a chat agent."""
    yield PageSection(
        "Is it the same circuit in other interfaces?",
        "The chosen heads read a counterfactual transcript, while all others read the real one. A role's "
        "mistake is the move that would be right there. The heads are chosen in the first interface. Each "
        "other one ranks all heads anew, and a chosen head is 'also picked here' if it is among as many of "
        "the best.",
        interface_rows(circuit),
        ("heads.png", heads_by_interface(circuit)),
    )
    if circuit["blindings"]:
        text = "Choices are among the listed entries. The random heads lie in the ranking heads' layers."
        yield PageSection("Do ranking and history have their own heads?", text, blinding_rows(circuit))
    text = "Each curve ends at the set that was chosen."
    yield PageSection(
        "How many heads does it take?", text, figure=("faithfulness.png", faithfulness(circuit))
    )
