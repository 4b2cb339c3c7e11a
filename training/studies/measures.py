"""From a run folder's evaluations and analysis to the few figures that a result file keeps."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

from agents import Agent, evaluate, load_agent, run_folder
from agents.circuits.report import CIRCUIT_FILE
from agents.evaluation import journal
from agents.evaluation.command import main as evaluate_command
from agents.evaluation.played import Played
from agents.evaluation.schema import RESULTS_FILE, read_results
from training.studies.study import Run
from tree_tasks.errors import InputError
from tree_tasks.game.moves import Outcome
from tree_tasks.game.situations import situations_along
from tree_tasks.storage.files import JsonObject, read_json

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
) -> list[JsonObject]:
    """An evaluation beyond the run's own, of its agent or of another `model`."""
    pool = read_json(folder / run_folder.RUN_FILE)["recipe"]["name_pool"]
    trees = {"shape": shape, "depths": depths, "episodes": episodes, "name_pool": pool}
    return rows_on(load_agent(model or folder, dtype=dtype), run.seed, trees)


def evaluated_rows(flags: list[str], folder: Path) -> list[JsonObject]:
    """Those of `tree-tasks evaluate`, without their curves. It continues what the folder holds."""
    if evaluate_command([*flags, "--output_dir", str(folder)]):
        raise InputError(f"the evaluation in {folder} is not finished; run the study again.")
    rows = read_results(folder)["rows"]
    return [{key: value for key, value in row.items() if key != "without_mistake"} for row in rows]


def rows_on(agent: Agent, seed: int, trees: JsonObject) -> list[JsonObject]:
    """`trees` are arguments of `evaluate`."""
    agent.name = run_folder.AGENT
    with TemporaryDirectory() as where:
        evaluate(agent, where, **trees, seed=seed)
        return rows_of(Path(where), agent.name)


def rows_of(folder: Path, model: str) -> list[JsonObject]:
    """`first_mistakes` are those of the lost games. `moves` counts right and wrong ones in each situation."""
    mistakes, moves = defaultdict[int, Counter[str]](Counter), defaultdict[int, Counter[str]](Counter)
    for played in journal.read_episodes(folder):
        if played.model == model:
            moves[played.task.depth].update(judged_moves(played))
            if played.outcome is not Outcome.GOAL:
                mistakes[played.task.depth][played.lifetime.mistake or str(played.outcome)] += 1
    rows = [row for row in read_json(folder / RESULTS_FILE)["rows"] if row["model"] == model]
    return [
        {key: row[key] for key in _KEPT if key in row}
        | {"first_mistakes": mistakes[row["depth"]], "moves": moves[row["depth"]]}
        for row in rows
    ]


def judged_moves(played: Played) -> Iterator[str]:
    """Such as `wrong at new`, for each move up to and including the first mistake."""
    count, mistake = played.lifetime
    situations = islice(situations_along(played.task, played.record["nodes"]), count)
    for number, situation in enumerate(situations, 1):
        yield f"{'wrong' if mistake and number == count else 'right'} at {situation}"


def circuit_of(folder: Path) -> JsonObject | None:
    if not (folder / CIRCUIT_FILE).exists():
        return None
    circuit = read_json(folder / CIRCUIT_FILE)
    if "interfaces" in circuit:  # A chat agent's is small as it is.
        return circuit
    points = circuit["timeline"]["points"] if circuit["timeline"] else []
    return {
        **{key: circuit[key] for key in ("verdict", "scored_on", "depth")},
        **{key: circuit[key] for key in ("removals", "whole_circuit", "exhausted") if key in circuit},
        "roles": {role: _role(evidence) for role, evidence in circuit["roles"].items()},
        "timeline": {
            key: [round(point[key], 3) for point in points] for key in (points[0] if points else ())
        },
    }


def _role(evidence: JsonObject) -> JsonObject:
    return {
        **{key: evidence[key] for key in ("heads", "established", "shortfall", "gap", "elsewhere")},
        "share": evidence["group_patch"] and evidence["group_patch"]["share"],
        "stable_heads": evidence.get("stable_heads"),
        "backups": evidence["backup"]["heads"] if evidence["backup"] else [],
    }
