"""`dfs` in `files` on one folder of 200 entries, and on one of 2,000, with the default number of episodes."""

import tempfile
import time
from pathlib import Path

from agents.evaluation.run import evaluate


def width() -> dict[str, float]:
    _cost(20)  # Libraries load here.
    narrow, wide = _cost(200), _cost(2000)
    return {
        "seconds": wide[0],
        "megabytes": wide[1],
        "times_the_time": wide[0] / narrow[0],
        "times_the_disk": wide[1] / narrow[1],
    }


def _cost(entries: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as scratch:
        paths, results = Path(scratch, "tree.txt"), Path(scratch, "results")
        paths.write_text("".join(f"data/file-{number:05d}.csv\n" for number in range(entries)))
        began = time.perf_counter()
        evaluate("dfs", results, tasks=paths, interface="files", quiet=True)
        return time.perf_counter() - began, sum(file.stat().st_size for file in results.iterdir()) / 1e6
