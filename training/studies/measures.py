"""From a run folder's evaluations and analysis to the few figures that a result file keeps."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from agents import Agent, evaluate, load_agent, run_folder
from agents.circuits.probes import EXHAUSTED, NEW, PARTLY_TRIED
from agents.circuits.report import CIRCUIT_FILE
from agents.evaluation import journal
from agents.evaluation.run import RESULTS_FILE
from agents.evaluation.schema import Record, Row
from training.studies.study import Run
from tree_tasks.game.episode import DEAD_END
from tree_tasks.storage.files import read_json

_KEPT = "depth shape episodes success_rate success_interval task_fingerprint".split()
_KEPT += ["replies", "unreadable_share", "not_canonical_share"]


def further_rows(
    run: Run,
    folder: Path,
    shape: str,
    depths: list[int],
    episodes: int,
    model: str | Path | None = None,
    dtype: str = "auto",
) -> list[Row]:
    """An evaluation beyond the run's own, of its agent or of another `model`."""
    pool = read_json(folder / run_folder.RUN_FILE)["recipe"]["name_pool"]
    trees = {"shape": shape, "depths": depths, "episodes": episodes, "name_pool": pool}
    return rows_on(load_agent(model or folder, dtype=dtype), run.seed, trees)


def rows_on(agent: Agent, seed: int, trees: dict[str, Any]) -> list[Row]:
    """`trees` are arguments of `evaluate`."""
    agent.name = run_folder.AGENT
    with TemporaryDirectory() as where:
        evaluate(agent, where, **trees, seed=seed)
        return rows_of(Path(where), agent.name)


def rows_of(folder: Path, model: str) -> list[Row]:
    """`first_mistakes` are those of the lost games. `moves` counts right and wrong ones in each situation."""
    mistakes, moves = defaultdict[int, Counter[str]](Counter), defaultdict[int, Counter[str]](Counter)
    for record in journal.read_records(folder / journal.FILE):
        if record["model"] == model:
            depth = record["task"]["depth"]
            moves[depth].update(judged_moves(record))
            if record["outcome"] != "goal":
                mistakes[depth][journal.lifetime_of(record).mistake or record["outcome"]] += 1
    rows = [row for row in read_json(folder / RESULTS_FILE)["rows"] if row["model"] == model]
    return [
        {key: row[key] for key in _KEPT if key in row}
        | {"first_mistakes": mistakes[row["depth"]], "moves": moves[row["depth"]]}
        for row in rows
    ]


def judged_moves(record: Record) -> Iterator[str]:
    """Such as `wrong at new`, for each move up to and including the first mistake."""
    children, tried = Counter(record["task"]["parents"]), Counter[int]()
    count, mistake = journal.lifetime_of(record)
    for number, node in enumerate([0, *record["nodes"]][:count], 1):
        situation = {0: NEW, children[node]: EXHAUSTED}.get(tried[node], PARTLY_TRIED)
        verdict = "wrong" if mistake and number == count else "right"
        yield f"{verdict} at {situation if children[node] else DEAD_END}"
        tried[node] += 1


def circuit_of(folder: Path) -> dict[str, Any] | None:
    if not (folder / CIRCUIT_FILE).exists():
        return None
    circuit = read_json(folder / CIRCUIT_FILE)
    points = circuit["timeline"]["points"] if circuit["timeline"] else []
    return {
        **{key: circuit[key] for key in ("verdict", "scored_on", "depth")},
        **{key: circuit[key] for key in ("removals", "whole_circuit", "exhausted") if key in circuit},
        "roles": {role: _role(evidence) for role, evidence in circuit["roles"].items()},
        "timeline": {
            key: [round(point[key], 3) for point in points] for key in (points[0] if points else ())
        },
    }


def _role(evidence: dict[str, Any]) -> dict[str, Any]:
    return {
        **{key: evidence[key] for key in ("heads", "established", "shortfall", "gap", "elsewhere")},
        "share": evidence["group_patch"] and evidence["group_patch"]["share"],
        "stable_heads": evidence.get("stable_heads"),
        "backups": evidence["backup"]["heads"] if evidence["backup"] else [],
    }
