"""The studies behind docs/results/: which runs each one needs, and where their results are stored.

`job` turns one run into a result file. `report` fills the pages with `tables` and `figures`, which read
only those files. All prose, and so every conclusion, is written by hand in the pages.
"""

from pathlib import Path
from typing import NamedTuple

from tree_tasks.storage.files import JsonObject

Results = dict[str, list[JsonObject]]
"""The contents of each recipe's result files, by seed. The list is empty until all its seeds have run."""

STUDY_RECIPES = Path(__file__).with_name("recipes")
"""The folder of the controls and variants that only a study trains."""

CONTROLS = ["no-base", "learned-positions", "imitation"]
VARIANTS = [*CONTROLS, "k2", "k4"]
CURRICULA = ["paper", "paper-depth2-only", "paper-depth1-only", "default", "depth2-only", "depth1-only"]
RANKED = ["paper-ranked", "ranked-mild", "ranked", "ranked-permuted", "ranked-undiscounted"]
SHORT_PRETRAINED = [
    "distilgpt2-short",
    "gpt2-short",
    "pythia-short",
    "distilgpt2-no-long-contexts",
    "distilgpt2-no-single-tokens",
]
ANALYSED = ["paper", "default", "bundled-gpt2", "distilgpt2"]
CHAT_AGENT = "bundled-chat"
CHAT_CONTROL = "smollm2-switches"
SWITCHES = ["smollm2-search-depth2", CHAT_CONTROL]
FORGETTING = ["forget", "forget-no-limit", "forget-window", "forget-folded", "forget-no-same-name"]

FIND_FLAGS = {
    "find-baselines": "--model dfs encoder-dfs encoder-greedy",
    "find-rank": "--lenient --model encoder-rank",
    "find-shuffled": "--tiers cut2 cut3 --shuffle_queries --model encoder-dfs",
}
"""The runs that train nothing, with their flags for `tree-tasks evaluate --benchmark find --no-lenient`."""

STUDIES = {
    "depth": ["default", "replication"],
    "paper": ["paper"],
    "circuits": ANALYSED,
    "model": ["default", *VARIANTS],
    "curriculum": CURRICULA,
    "randomized": ["paper", "default"],
    "ranked": RANKED,
    "pretrained": ["distilgpt2", *SHORT_PRETRAINED],
    "chat": [CHAT_AGENT, *SWITCHES],
    "chat_circuit": [CHAT_AGENT],
    "find": list(FIND_FLAGS),
    "forget": FORGETTING,
}
"""The recipes that each study needs. A bundled agent or a key of `FIND_FLAGS` counts as a recipe too."""

SEEDS = (
    dict.fromkeys([*CONTROLS, *CURRICULA, *RANKED, *FORGETTING, "distilgpt2"], range(3))
    | dict.fromkeys(["default", "paper", "forget"], range(5))
    | {"replication": range(5, 17)}
)
"""Each recipe's seeds were fixed before it was run. Every other recipe has only seed 0."""


class Run(NamedTuple):
    """One seed of one recipe, which gives one result file."""

    recipe: str
    seed: int

    @property
    def name(self) -> str:
        """The name of its folder, its log and its result file."""
        return f"{self.recipe}-seed{self.seed}"

    def result_path(self, docs_dir: Path) -> Path:
        """Return the path of its result file under a docs folder."""
        return docs_dir / "results" / f"{self.name}.json"


def runs_of(recipe: str) -> list[Run]:
    """Return a run for each seed of the recipe that is reported."""
    return [Run(recipe, seed) for seed in SEEDS.get(recipe, [0])]
