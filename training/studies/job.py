"""One run of a study: train if need be, measure, and write its small result file."""

import sys
from pathlib import Path

from agents import run_folder
from agents.families.loading import folder_of
from training.runs.run import train
from training.runs.settings import read_recipe
from training.studies import load_studies
from training.studies.freshness import changed_settings
from training.studies.measures import circuit_of, evaluated_rows, rows_of
from training.studies.study import Result, Run
from tree_tasks.cli.terminal import exit_status, say
from tree_tasks.storage.files import read_json, write_json
from tree_tasks.storage.folders import OutputFolder


def run_job(run: Run, runs: Path, results: Path) -> int:
    folder = runs / run.name
    result: Result
    if run.evaluation:
        result = {"evaluation": run.evaluation, "rows": evaluated_rows(run.evaluation.split(), folder)}
    elif run.is_shipped:
        result = {"recipe": read_json(folder_of(run.recipe) / run_folder.RUN_FILE)["recipe"], "rows": []}
    elif status := _train_if_needed(run, folder):
        return status
    else:
        result = dict(run_folder.read_run(folder))
        result["rows"] = rows_of(folder / run_folder.EVALUATION, run_folder.AGENT)
        result["circuit"] = circuit_of(folder / run_folder.ANALYSIS)
    wanted = (study.measure for study in load_studies().values() if run in study.runs)
    for measure in dict.fromkeys(filter(None, wanted)):
        found = measure(run, folder)
        result |= found | {"rows": result["rows"] + found.get("rows", [])}
    with OutputFolder(results.parent, "study").writing() as staging:
        write_json(run.result_path(staging / results.name), result)
    return 0


def _train_if_needed(run: Run, folder: Path) -> int:
    recipe = folder / run_folder.RECIPE_FILE
    changed = changed_settings(run, read_recipe(recipe)) if recipe.exists() else []
    flags = [*run.flags, "--output_dir", str(folder), "--threads", "1", *["--overwrite"] * bool(changed)]
    say(f"The recipe has another {', '.join(changed)}, so the run starts again.", quiet=not changed)
    return train(flags) if changed or not (folder / run_folder.RUN_FILE).exists() else 0


if __name__ == "__main__":
    name, runs, results = sys.argv[1:]
    planned = {run.name: run for study in load_studies().values() for run in study.runs}
    sys.exit(exit_status(lambda: run_job(planned[name], Path(runs), Path(results))))
