"""The study of each head's job, and the README's table, which sums up the studies."""

import json
import re
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median

import pytest

from agents.bundled import BUNDLED
from training.studies import chat, circuits
from training.studies.freshness import current_result
from training.studies.job import run_job
from training.studies.study import Run, successes

ROOT = Path(__file__).parents[2]
ROWS = {
    "paper": "The paper's",
    "default": "Our small",
    "distilgpt2": "distilgpt2's",
}


def results_of(group):
    return [json.loads(path.read_text()) for path in ROOT.glob(f"docs/results/{group}-seed?.json")]


def test_an_old_analysis_is_done_again_and_another_goes_past_training(tmp_path, monkeypatch):
    folder = shutil.copytree(BUNDLED, tmp_path / "run", ignore=shutil.ignore_patterns("analysis"))
    quick = partial(circuits.analyze, probes=4, episodes=4, quiet=True)
    quick(folder, folder / "analysis", depth=2)
    path = folder / "analysis" / "circuit.json"

    monkeypatch.setattr(circuits, "analyze", quick)
    found = circuits.circuits(Run("default", 0), folder)
    assert [each["depth"] for each in found["circuits"]] == [2, 3]

    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "removals"}))
    (again,) = circuits.circuits(Run("default", 0), folder)["circuits"]
    assert again == found["circuits"][1]


def test_a_shipped_agent_is_measured_and_not_trained(tmp_path, monkeypatch):
    run, results = Run("bundled", 0), tmp_path / "docs" / "results"
    monkeypatch.setattr(circuits, "STUDY", replace(circuits.STUDY, runs=[run]))
    monkeypatch.setattr(circuits, "analyze", partial(circuits.analyze, probes=4, episodes=4, quiet=True))
    monkeypatch.setattr("training.studies.job.train", None)
    assert run_job(run, tmp_path / "runs", results) == 0
    assert current_result(run, results)["circuit"]["roles"]["failure"]["heads"] == [[0, 0]]


def test_the_claims_read_the_bundled_agent_as_its_summary_does():
    circuit = json.loads((BUNDLED / "analysis" / "circuit.json").read_text())
    assert circuits.fails_as_predicted(circuit)
    assert circuits.follows_the_children(circuit)
    assert not circuits.needs_no_other_head(circuit)
    assert circuits.added_heads(circuit["whole_circuit"]) == "L1H1 sends it up at exhausted nodes"


def test_no_claim_holds_for_an_agent_without_a_circuit():
    circuit = {"removals": {}, "whole_circuit": None, "exhausted": None}
    assert not any(holds(circuit) for _, holds in circuits.CLAIMS.values())


@pytest.mark.parametrize("recipe", ROWS)
def test_the_readmes_row_follows_from_the_result_files(recipe):
    runs = results_of(recipe)
    row = re.search(rf"^\| {ROWS[recipe]}.*", (ROOT / "README.md").read_text(), re.M)[0]
    assert row.split(" | ")[2:5] == [f"{median(successes(runs, depth)):.3f}" for depth in (2, 3, 4)]
    analysed = [run for run in runs if "circuits" in run]
    assert {run["circuit"]["verdict"] for run in analysed} == {"found"}


def test_the_readmes_chat_figures_are_those_of_the_shipped_agent():
    (agent,) = results_of("bundled-chat")
    readme = (ROOT / "README.md").read_text()
    assert "{:.3f} | {:.3f} | | `bundled-chat`".format(*chat.rates(agent["tests"]["updown"])) in readme
    held_out = chat.rates(agent["tests"]["transfer"])
    assert f"from {min(held_out):.2f} to {max(held_out):.2f}" in readme
    assert agent["chat_circuit"]["verdict"] == "found"
