"""One run of a study: train if need be, measure, and write its small result file."""

import sys
from collections import Counter
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

from agents import evaluate, load_agent, run_folder
from agents.circuits import analyze
from agents.circuits.report import CIRCUIT_FILE
from agents.evaluation import journal
from agents.evaluation.run import RESULTS_FILE
from agents.policies.constrained import ConstrainedPolicy
from training.runs.run import train
from training.studies.behaviour import first_mistake, ranking, unevenness
from training.studies.plan import STUDIES, Run
from tree_tasks import Episode, Stream, TaskFamily
from tree_tasks.commands import exit_status
from tree_tasks.files import read_json, write_json
from tree_tasks.folders import OutputFolder

IRREGULAR = {"full-2": ("full", [2], 200)}
FURTHER = {
    "default": {
        "perfect-6": ("perfect", [6], 200),
        "full-4-5": ("full", [4, 5], 500),
        "full-6": ("full", [6], 200),
    },
    **{run.recipe: IRREGULAR for run in STUDIES["pretrained"]},
}
"""Evaluations beyond a run's own, by recipe and folder: shape, depths and episodes."""


def run_job(run: Run, runs: Path, results: Path) -> int:
    folder = runs / run.name
    if not (folder / run_folder.RUN_FILE).exists():
        status = train(["--config", run.recipe, "--seed", str(run.seed), "--output_dir", str(folder)])
        if status:
            return status
    result = _measure(run, folder)
    with OutputFolder(results.parent, "study").writing() as staging:
        write_json(run.result_path(staging / results.name), result)
    return 0


def _measure(run: Run, folder: Path) -> dict[str, Any]:
    result = read_json(folder / run_folder.RUN_FILE)
    recipe, further = result["recipe"], FURTHER.get(run.recipe, {})
    agent = load_agent(folder)
    assert isinstance(agent, ConstrainedPolicy)
    agent.name = run_folder.AGENT
    for name, (shape, depths, episodes) in further.items():
        evaluate(
            agent, folder / name, shape=shape, depths=depths, episodes=episodes, seed=run.seed, quiet=True
        )
    result["rows"] = [
        row for name in (run_folder.EVALUATION, *further) for row in _rows(folder / name, agent.name)
    ]
    result["circuit"] = _circuit(folder / run_folder.ANALYSIS)
    if run in STUDIES["randomized"]:
        games = [
            Episode(TaskFamily(4).task(run.seed, index, "test"), Stream("evenness", index))
            for index in range(300)
        ]
        result["unevenness"] = unevenness(agent, games)
    if run in STUDIES["ranked"]:
        records = journal.read_records(folder / run_folder.EVALUATION / journal.FILE)
        result["ranking"] = ranking(
            r for r in records if r["model"] == agent.name and r["task"]["depth"] == 3
        )
    if run in STUDIES["pretrained"]:
        result["history"] = _history(folder)
        result["before"] = _before(recipe, folder / "before", depth=result["circuit"]["depth"])
    return result


def _history(folder: Path) -> dict[str, list[float]]:
    """The learning curve. TRL's step times are summed, since they survive a resume."""
    entries = read_json(folder / run_folder.METRICS_FILE)["history"]
    steps = pairwise([0, *(entry["step"] for entry in entries)])
    seconds = (entry["step_time"] * (end - start) for entry, (start, end) in zip(entries, steps, strict=True))
    return {
        "episodes": [entry["episodes"] for entry in entries],
        "success": [round(entry["success"], 3) for entry in entries],
        "seconds": [round(total) for total in accumulate(seconds)],
    }


def _before(recipe: dict[str, Any], folder: Path, *, depth: int) -> dict[str, Any]:
    """The untrained model on the same tasks. It is told the rules, and samples as in training."""
    model = recipe["model_name_or_path"]
    options = {"revision": recipe.get("model_revision"), "seed": recipe["seed"], "quiet": True}
    evaluate(model, folder, mode="constrained", **options)
    if not (folder / CIRCUIT_FILE).exists():
        analyze(model, folder, depth=depth, **options)
    return {"rows": _rows(folder, model), "circuit": _circuit(folder)}


def _rows(folder: Path, model: str) -> list[dict[str, Any]]:
    mistakes: dict[int, Counter[str]] = {}
    for record in journal.read_records(folder / journal.FILE):
        if record["model"] == model and record["outcome"] != "goal":
            mistakes.setdefault(record["task"]["depth"], Counter())[
                first_mistake(record) or record["outcome"]
            ] += 1
    keys = ("depth", "shape", "episodes", "success_rate", "success_interval", "task_fingerprint")
    rows = [row for row in read_json(folder / RESULTS_FILE)["rows"] if row["model"] == model]
    return [
        {key: row[key] for key in keys} | {"first_mistakes": mistakes.get(row["depth"], {})} for row in rows
    ]


def _circuit(folder: Path) -> dict[str, Any] | None:
    if not (folder / CIRCUIT_FILE).exists():
        return None
    circuit = read_json(folder / CIRCUIT_FILE)
    points = circuit["timeline"]["points"] if circuit["timeline"] else []
    return {
        **{key: circuit[key] for key in ("verdict", "scored_on", "depth")},
        "roles": {role: _role(evidence) for role, evidence in circuit["roles"].items()},
        "timeline": {
            key: [round(point[key], 3) for point in points] for key in (points[0] if points else ())
        },
    }


def _role(evidence: dict[str, Any]) -> dict[str, Any]:
    return {
        **{key: evidence[key] for key in ("heads", "established", "gap", "error_beyond_control")},
        "share": evidence["group_patch"] and evidence["group_patch"]["share"],
    }


if __name__ == "__main__":
    sys.exit(exit_status(lambda: run_job(Run(sys.argv[1], int(sys.argv[2])), *map(Path, sys.argv[3:]))))
