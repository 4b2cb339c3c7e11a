"""The hand-written summaries in the README and the table of claims, against the result files."""

import json
import re
from pathlib import Path
from statistics import median

import pytest

from agents.bundled import BUNDLED
from agents.circuits.report import removal_rows
from agents.circuits.roles import ROLES
from training.studies.report import load_results
from training.studies.tables import SKILLS, appears_at, success_rates, whole_circuit_rows

ROOT = Path(__file__).parents[2]
RESULTS = load_results(ROOT / "docs")
ROWS = {
    "paper": "The paper's",
    "default": "Our small",
    "distilgpt2": "distilgpt2's",
}


def successes(recipe, depth, shape="perfect"):
    return [success_rates(run, shape)[depth] for run in RESULTS[recipe]]


def chat_rates(test):
    return [row["success_rate"] for row in RESULTS["bundled-chat"][0]["tests"][test]]


def listed(values):
    return ", ".join(f"{value:.3f}" for value in values)


def evidence():
    """Yield how the evidence begins in each row of the table of claims, in order."""
    both = ("paper", "default")

    def middle(recipe, depth, shape="perfect"):
        rates = successes(recipe, depth, shape)
        lowest = f", lowest {min(rates):.3f}" if len(rates) > 1 else ""
        return f"median {median(rates):.3f}{lowest}"

    def in_seeds(holds):
        return [f"{sum(holds(run['circuit']) for run in RESULTS[recipe])} of 5" for recipe in both]

    def mean_spl(test, hierarchies, model="bundled-chat"):
        rows = [row for row in RESULTS["bundled-chat"][0]["tests"][test] if row["model"] == model]
        return sum(row["finding"]["spl"]["mean"] for row in rows if row["task_group"].startswith(hierarchies))

    yield from (middle(recipe, 4, shape) for shape in ("perfect", "full") for recipe in both)
    yield from (middle("default", depth) for depth in (5, 6))
    yield from (f"found in {count}" for count in in_seeds(lambda circuit: circuit["verdict"] == "found"))
    for statement in RESULTS["paper"][0]["theorem"]:
        yield listed(run["theorem"][statement] for run in RESULTS["paper"])
    yield from in_seeds(lambda circuit: all(found["as_predicted"] for found in circuit["removals"].values()))
    yield from in_seeds(lambda circuit: not circuit["whole_circuit"]["added"])
    yield from in_seeds(lambda circuit: circuit["exhausted"]["follows_the_children"])
    yield from (middle(recipe, 4) for recipe in ("no-base", "learned-positions", "imitation", "k2", "k4"))
    for alone in ("depth2-only", "depth1-only"):
        for recipe, full in ((f"paper-{alone}", "paper"), (alone, "default")):
            yield f"{listed(successes(recipe, 4))} against {listed(successes(full, 4)[:3])}"
    for recipe in (*both, "paper-depth2-only", "depth2-only"):
        orders = [
            [appears_at(run["circuit"]["timeline"], skill) for skill in SKILLS] for run in RESULTS[recipe]
        ]
        yield f"{sum(first <= second < third for first, second, third in orders)} of {len(orders)} runs"
    yield from (listed(run["randomness"]["mean"] for run in RESULTS[recipe]) for recipe in both)
    for recipe in ("paper-ranked", "ranked-mild", "ranked", "ranked-permuted", "ranked-undiscounted"):
        yield "in order " + listed(run["ranking"]["in_order"] for run in RESULTS[recipe])
    yield listed(median(successes("distilgpt2", depth)) for depth in (1, 2, 3, 4))
    yield listed(successes(f"{model}-short", 2)[0] for model in ("distilgpt2", "gpt2", "pythia"))
    for control in ("distilgpt2-no-long-contexts", "distilgpt2-no-single-tokens"):
        yield f"{listed(successes('distilgpt2-short', 3))} against {listed(successes(control, 3))}"
    held_out = chat_rates("transfer")
    chat = [*chat_rates("drawn"), median(held_out), min(held_out), *chat_rates("updown")]
    for hierarchies, baseline in ((("wordnet", "django"), "encoder-dfs"), (("icd", "cwe"), "dfs")):
        chat.append(mean_spl("find", hierarchies) / mean_spl("baselines", hierarchies, baseline))
    yield from (f"{figure:.3f}, in one seed" for figure in chat)


def test_the_evidence_for_each_claim_follows_from_the_result_files():
    claims = (ROOT / "docs" / "results" / "claims.md").read_text().partition("| Evidence | Holds |\n")[2]
    _, *rows = claims.partition("\n\n")[0].splitlines()
    for row, expected in zip(rows, evidence(), strict=True):
        assert row.split("|")[4].strip().startswith(expected), row


def test_the_tables_read_the_bundled_agent_as_its_summary_does():
    circuit = json.loads((BUNDLED / "analysis" / "circuit.json").read_text())
    assert [row["As predicted"] for row in removal_rows(circuit)] == [True, True]
    (row,) = whole_circuit_rows(circuit)
    assert (row["Heads added"], row["Takes a freed child"]["mean"] > 0.9) == (1, True)


def test_every_stored_removal_that_is_called_predicted_has_the_predicted_commonest_ending():
    circuits = [circuit for runs in RESULTS.values() for run in runs for circuit in run.get("circuits", [])]
    removals = [entry for circuit in circuits for entry in circuit["removals"].items()]
    assert len(removals) == 48
    for role, removal in removals:
        counts = removal["play"]["outcomes"]
        assert not removal["as_predicted"] or max(counts, key=counts.get) == ROLES[role].outcome


def test_an_agent_without_a_circuit_has_empty_cells():
    circuit = {"depth": 3, "verdict": "absent", "removals": {}, "whole_circuit": None, "exhausted": None}
    assert list(removal_rows(circuit)) == []
    (row,) = whole_circuit_rows(circuit)
    assert set(row.values()) == {3, "absent", None}


@pytest.mark.parametrize("recipe", ROWS)
def test_the_readmes_row_follows_from_the_result_files(recipe):
    row = re.search(rf"^\| {ROWS[recipe]}.*", (ROOT / "README.md").read_text(), re.M)[0]
    assert row.split(" | ")[2:5] == [f"{median(successes(recipe, depth)):.3f}" for depth in (2, 3, 4)]
    analysed = [run for run in RESULTS[recipe] if "circuits" in run]
    assert {run["circuit"]["verdict"] for run in analysed} == {"found"}


def test_the_readmes_chat_figures_are_those_of_the_shipped_agent():
    readme = (ROOT / "README.md").read_text()
    assert "{:.3f} | {:.3f} | | `bundled-chat`".format(*chat_rates("updown")) in readme
    held_out = chat_rates("transfer")
    assert f"from {min(held_out):.2f} to {max(held_out):.2f}" in readme
    assert RESULTS["bundled-chat"][0]["chat_circuit"]["verdict"] == "found"
