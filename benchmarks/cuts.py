"""`python -m benchmarks.cuts`: loading a hierarchy of over 100,000 nodes, beside drawing 1,000 cuts of it.

It is a command of its own, so that the memory is its own.
"""

import json
import resource
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

from tree_tasks.sources.picking import TaskOptions


def _measure(folder: Path) -> dict[str, float]:
    paths = ["/".join(f"part{number}" for number in place) for place in product(range(10), repeat=5)]
    (folder / "tree.txt").write_text("\n".join(paths))
    (folder / "queries.csv").write_text(
        "query,goal\n" + "".join(f"about {path},{path}\n" for path in paths[::100])
    )
    began = time.perf_counter()
    source = TaskOptions(folder / "tree.txt", queries=folder / "queries.csv", cut=(3, 5)).source()
    loaded = time.perf_counter()
    tasks = [source.draw(0, index) for index in range(1000)]
    drawing = time.perf_counter() - loaded
    return {
        "nodes_in_a_cut": len(tasks[0].names),
        "loading_seconds": loaded - began,
        "drawing_over_loading": drawing / (loaded - began),
        "megabytes": peak_megabytes(),
    }


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(_measure(Path(scratch))))
