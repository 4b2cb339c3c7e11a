"""`tree-tasks study`."""

import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from training.studies import NAMES
from training.studies.study import Run
from tree_tasks.cli.flags import Parser
from tree_tasks.cli.terminal import say, usable_cores
from tree_tasks.errors import require_at_least
from tree_tasks.storage.folders import OutputFolder


def main(argv: list[str]) -> int:
    parser = Parser(
        "tree-tasks study",
        description="Run the studies and write their report. Run it again to continue.",
        example="--only depth --docs_dir runs/report",
    )
    parser.add_argument(
        "--only",
        nargs="*",
        choices=NAMES,
        default=NAMES,
        metavar="NAME",
        help=f"of {', '.join(NAMES)}; none only rewrites the report",
    )
    parser.add_argument(
        "--output_dir", type=Path, default=Path("runs/studies"), help="for the runs (default runs/studies)"
    )
    parser.add_argument(
        "--docs_dir",
        type=Path,
        default=Path("docs"),
        help="for results.md, and results/; a run with a current file there is skipped",
    )
    parser.add_argument("--jobs", type=int, default=min(usable_cores(), 4), help="runs at once, a core each")
    args = parser.parse_args(argv)
    require_at_least(1, jobs=args.jobs)
    from training.studies.freshness import current_result  # Only now, since these import torch.
    from training.studies.report import FILES, STUDIES, write_report

    docs, runs = OutputFolder(args.docs_dir, "study"), OutputFolder(args.output_dir, "study")
    docs.require_free(*FILES)
    results = docs.path / "results"
    stopping = threading.Event()

    def work(run: Run) -> bool:
        log = runs.path / f"{run.name}.log"
        say(f"{run.name}: started; its log is {log}")
        command: list[str | Path] = [
            sys.executable,
            "-m",
            "training.studies.job",
            run.name,
            runs.path,
            results,
        ]
        with runs.append(log.name) as file:
            job = subprocess.Popen(
                command, stdout=file, stderr=file, env=os.environ | {"OMP_NUM_THREADS": "1"}
            )
            while job.poll() is None:
                if stopping.wait(0.2):
                    job.terminate()
                    job.wait()
            done = job.returncode == 0
        say(f"{run.name}: {'done' if done else 'stopped; see its log'}")
        return done

    planned = dict.fromkeys(run for name in args.only for run in STUDIES[name].runs)
    todo = [run for run in planned if not current_result(run, results)]
    runs.require_free(*(f"{run.name}.log" for run in todo))
    pool = ThreadPoolExecutor(args.jobs)
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        finished = list(pool.map(work, todo))
    finally:
        signal.signal(signal.SIGTERM, usual)
        stopping.set()  # Each job then writes a checkpoint, and ends.
        pool.shutdown(cancel_futures=True)
    write_report(docs.path)
    say(f"Wrote {docs.path / 'results.md'}.")
    return int(not all(finished))
