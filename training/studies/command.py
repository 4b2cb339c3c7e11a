"""`tree-tasks study`: do the runs that have no result file, and fill the results pages."""

import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from training.studies import STUDIES, Run, runs_of
from tree_tasks.cli.flags import Options, Parser, flag
from tree_tasks.cli.terminal import say, usable_cores
from tree_tasks.storage.folders import OutputFolder


@dataclass(frozen=True)
class StudyOptions(Options):
    """The flags of `tree-tasks study`."""

    only: Sequence[str] = flag(
        list(STUDIES),
        "the studies to run; none only fills the pages",
        nargs="*",
        choices=STUDIES,
        metavar="NAME",
    )
    output_dir: str = flag("runs/studies", "for the runs")
    docs_dir: str = flag("docs", "for results.md and results/; a run with a file there is skipped")
    jobs: int = flag(min(usable_cores(), 4), "runs at once; by default one a core, up to 4", 1)


def main(argv: list[str]) -> int:
    """Run `tree-tasks study`: do the chosen studies' runs that have no result file, and fill the pages.

    The runs go in parallel processes. It returns 1 if any of them failed, and otherwise 0.
    """
    parser = Parser("tree-tasks study", example="--only depth --docs_dir runs/report")
    options = StudyOptions(**parser.add_flags(StudyOptions).keywords(argv))
    from training.studies.report import update_report  # Only now, so that --help is quick.

    docs_dir = Path(options.docs_dir).expanduser()
    update_report(docs_dir)  # A fault in a page shows now, and not after hours of training.
    planned = {run for study in options.only for recipe in STUDIES[study] for run in runs_of(recipe)}
    missing = [run for run in sorted(planned) if not run.result_path(docs_dir).exists()]
    if not missing:
        return 0
    with ThreadPoolExecutor(options.jobs) as pool:
        statuses = list(pool.map(lambda run: _run_in_process(run, options.output_dir, docs_dir), missing))
    update_report(docs_dir)
    return int(any(statuses))


def _run_in_process(run: Run, output_dir: str, docs_dir: Path) -> int:
    """Do a run in a process of its own, on one core and with a log, and return its exit status."""
    output = OutputFolder(output_dir, "study")
    command = [sys.executable, "-m", "training.studies.job", *map(str, (*run, output.path, docs_dir))]
    with output.append(f"{run.name}.log") as log:
        say(f"{run.name}: started; its log is {log.name}")
        status = subprocess.call(command, stdout=log, stderr=log, env=os.environ | {"OMP_NUM_THREADS": "1"})
    say(f"{run.name}: {'stopped; see its log' if status else 'done'}")
    return status
