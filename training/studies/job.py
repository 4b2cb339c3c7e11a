"""One run of a study: train if need be, measure, and write its small result file."""

import sys
from pathlib import Path

from agents import run_folder
from training.runs.run import train
from training.studies import load_studies
from training.studies.measures import circuit_of, rows_of
from training.studies.study import Run
from tree_tasks.commands import exit_status
from tree_tasks.files import read_json, write_json
from tree_tasks.folders import OutputFolder


def run_job(run: Run, runs: Path, results: Path) -> int:
    folder = runs / run.name
    flags = ["--config", run.recipe, "--seed", str(run.seed), "--output_dir", str(folder), "--threads", "1"]
    if not (folder / run_folder.RUN_FILE).exists() and (status := train(flags)):
        return status
    result = read_json(folder / run_folder.RUN_FILE)
    result["rows"] = rows_of(folder / run_folder.EVALUATION, run_folder.AGENT)
    result["circuit"] = circuit_of(folder / run_folder.ANALYSIS)
    for study in load_studies().values():
        if study.measure and run in study.runs:
            found = study.measure(run, folder)
            result |= found | {"rows": result["rows"] + found.get("rows", [])}
    with OutputFolder(results.parent, "study").writing() as staging:
        write_json(run.result_path(staging / results.name), result)
    return 0


if __name__ == "__main__":
    sys.exit(exit_status(lambda: run_job(Run(sys.argv[1], int(sys.argv[2])), *map(Path, sys.argv[3:]))))
