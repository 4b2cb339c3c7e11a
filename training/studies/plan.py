"""Which runs each study needs. The seeds were fixed before any of them was run."""

from pathlib import Path
from typing import NamedTuple


class Run(NamedTuple):
    recipe: str
    seed: int

    @property
    def name(self) -> str:
        return f"{self.recipe}-seed{self.seed}"

    def result_path(self, results: Path) -> Path:
        return results / f"{self.name}.json"


def _runs(seeds: int, *recipes: str) -> list[Run]:
    return [Run(recipe, seed) for recipe in recipes for seed in range(seeds)]


STUDIES = {
    "depth": _runs(5, "default"),
    "randomized": _runs(5, "default"),
    "curriculum": _runs(3, "default", "depth2-only", "depth1-only"),
    "ranked": _runs(3, "ranked", "ranked-undiscounted", "ranked-permuted", "ranked-mild"),
    "model": _runs(1, "default", "no-base", "gpt2-positions", "k2", "k4"),
    "pretrained": _runs(1, "distilgpt2-depth1", "distilgpt2", "smollm2-lora"),
}
