"""The Hub's two files for leaderboards: a dataset's `eval.yaml`, and a model's `.eval_results/`."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import yaml
from huggingface_hub import EvalResultEntry, eval_result_entries_to_yaml, hf_hub_download

from agents import evaluate
from tree_tasks.errors import library_errors
from tree_tasks.storage.files import JsonObject

BENCHMARK_FILE, SCORES_FILE = "eval.yaml", ".eval_results/tree-tasks.yaml"


def _task_id(config: str, shape: str, depth: int) -> str:
    """Return the name of the leaderboard for one depth and shape of a configuration."""
    return f"{config}-{shape}-depth-{depth}"


def benchmark_files(manifests: Mapping[str, JsonObject]) -> dict[str, bytes]:
    """Return an eval.yaml, by its file name, with a leaderboard for each depth and shape of the test tasks.

    Configurations of trajectories do not count. With no leaderboard, the dictionary is empty.
    """
    tasks = [
        {"id": _task_id(name, shape, depth), "config": name, "split": "test"}
        for name, manifest in manifests.items()
        if "test" in manifest["splits"] and not manifest["played_by"]
        for shape in manifest["shapes"]
        for depth in manifest["depths"]
    ]
    benchmark = {
        "name": "tree-tasks",
        "description": "The share of hidden trees in which an agent finds the goal, with no illegal move.",
        # Not `inspect-ai`: the solvers that such a file may name cannot play a game of several turns.
        "evaluation_framework": "tree-tasks",
        "tasks": tasks,
    }
    return {BENCHMARK_FILE: yaml.safe_dump(benchmark, sort_keys=False).encode()} if tasks else {}


def scores_file(agent: Path, dataset_id: str, token: str | None) -> bytes:
    """Evaluate an agent on a Hub dataset's test split, and return its leaderboard scores as YAML.

    It plays the first configuration in the dataset's eval.yaml. An unscored game counts as lost.
    """
    with library_errors(
        f"cannot read {BENCHMARK_FILE} in {dataset_id}; push that dataset first, and omit dataset_id "
        "until the Hub has approved its benchmark"
    ):
        path = Path(hf_hub_download(dataset_id, BENCHMARK_FILE, repo_type="dataset", token=token))
        config = yaml.safe_load(path.read_bytes())["tasks"][0]["config"]
    commit = path.parent.name
    tasks = hf_hub_download(
        dataset_id, f"{config}/test.parquet", repo_type="dataset", revision=commit, token=token
    )
    with tempfile.TemporaryDirectory() as scratch:
        rows = evaluate(agent, scratch, tasks=tasks)["rows"]
    entries = [
        EvalResultEntry(
            dataset_id,
            _task_id(config, row["shape"], row["depth"]),
            min(row["success_bounds"] or [0.0]),  # A game that was not scored counts as lost.
            commit,
            notes=f"{row['episodes']} games, sampled, in {row['interface']}",
        )
        for row in rows
    ]
    return yaml.safe_dump(eval_result_entries_to_yaml(entries), sort_keys=False).encode()
