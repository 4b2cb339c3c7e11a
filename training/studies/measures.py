"""From a run folder's evaluations and analysis to the few figures that a result file keeps."""

from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from agents import evaluate, load_agent, run_folder
from agents.circuits.report import CIRCUIT_FILE
from agents.evaluation import journal
from agents.evaluation.run import RESULTS_FILE
from agents.evaluation.schema import Row
from training.studies.study import Run
from tree_tasks.storage.files import read_json


def further_rows(
    run: Run, folder: Path, shape: str, depths: list[int], episodes: int, model: str | Path | None = None
) -> list[Row]:
    """An evaluation beyond the run's own, of its agent or of another `model`."""
    agent, pool = load_agent(model or folder), read_json(folder / run_folder.RUN_FILE)["recipe"]["name_pool"]
    agent.name = run_folder.AGENT
    trees: dict[str, Any] = {"shape": shape, "depths": depths, "episodes": episodes, "name_pool": pool}
    with TemporaryDirectory() as where:
        evaluate(agent, where, **trees, seed=run.seed, quiet=True)
        return rows_of(Path(where), agent.name)


def rows_of(folder: Path, model: str) -> list[Row]:
    """`first_mistakes` are those of the lost games."""
    mistakes: dict[int, Counter[str]] = {}
    for record in journal.read_records(folder / journal.FILE):
        if record["model"] == model and record["outcome"] != "goal":
            kind = journal.lifetime_of(record).mistake or record["outcome"]
            mistakes.setdefault(record["task"]["depth"], Counter())[kind] += 1
    keys: tuple[str, ...] = (
        "depth",
        "shape",
        "episodes",
        "success_rate",
        "success_interval",
        "task_fingerprint",
    )
    keys += ("replies", "unreadable_share", "not_canonical_share")
    rows = [row for row in read_json(folder / RESULTS_FILE)["rows"] if row["model"] == model]
    return [
        {key: row[key] for key in keys if key in row} | {"first_mistakes": mistakes.get(row["depth"], {})}
        for row in rows
    ]


def circuit_of(folder: Path) -> dict[str, Any] | None:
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
        **{key: evidence[key] for key in ("heads", "established", "shortfall", "gap", "elsewhere")},
        "share": evidence["group_patch"] and evidence["group_patch"]["share"],
        "backups": evidence["backup"]["heads"] if evidence["backup"] else [],
    }
