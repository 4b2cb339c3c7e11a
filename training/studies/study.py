"""What a study is made of, and the ways of reading result files that several share."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from matplotlib.figure import Figure

Result = dict[str, Any]
Results = dict[str, list[Result]]
"""By `Run.recipe`, in the order of the runs. A group appears only once all of it has run."""
Check = Callable[..., tuple[str, bool]]


STUDY_RECIPES = Path(__file__).with_name("recipes")
"""Controls and variants that only a study runs."""

SMALL, PAPER = "small", "paper's"


class Run(NamedTuple):
    recipe: str
    """Or a shipped agent, such as `bundled-chat`, which is only measured."""
    seed: int

    evaluation: str | None = None
    """The flags of `tree-tasks evaluate`, for a run that trains nothing."""

    @property
    def is_shipped(self) -> bool:
        return self.recipe.startswith("bundled")

    @property
    def name(self) -> str:
        return f"{self.recipe}-seed{self.seed}"

    @property
    def flags(self) -> list[str]:
        own = STUDY_RECIPES / f"{self.recipe}.yaml"
        return ["--config", str(own) if own.is_file() else self.recipe, "--seed", str(self.seed)]

    def result_path(self, results: Path) -> Path:
        return results / f"{self.name}.json"


class Claim(NamedTuple):
    claim: str
    test: str
    recipes: list[str]
    check: Check
    """From the results of each recipe: what was measured, and whether the claim holds."""
    model: str = SMALL


@dataclass(frozen=True)
class Study:
    runs: list[Run]
    """Their seeds were fixed before any of them was run."""
    claims: list[Claim]
    text: str
    """Its section of results.md: a template that sees `results`, `helpers` and results.md.jinja's macros."""
    helpers: Mapping[str, Any] = field(default_factory=dict)
    measure: Callable[[Run, Path], Result] | None = None
    """What it adds to the result of one of its runs, given the run's folder."""
    figure: Callable[[Results], Figure] | None = None
    adds: tuple[str, ...] = ()
    """Keys that `measure` gives. A result file without one is out of date."""


def seeds(count: int, *recipes: str) -> list[Run]:
    return [Run(recipe, seed) for recipe in recipes for seed in range(count)]


def of_paper(recipe: str) -> str:
    """The same experiment on the paper's model."""
    return {"default": "paper", "ranked-mild": "paper-ranked"}.get(recipe, f"paper-{recipe}")


def on_both(claim: str, test: str, recipes: list[str], check: Check) -> list[Claim]:
    return [Claim(claim, test, [*map(of_paper, recipes)], check, PAPER), Claim(claim, test, recipes, check)]


def success(result: Result, depth: int, shape: str = "perfect") -> float | None:
    return next(
        (row["success_rate"] for row in result["rows"] if (row["depth"], row["shape"]) == (depth, shape)),
        None,
    )


def successes(runs: list[Result], depth: int, shape: str = "perfect") -> list[float]:
    return [rate for run in runs if (rate := success(run, depth, shape)) is not None]


def listed(values: list[float | None] | list[float]) -> str:
    return ", ".join("-" if value is None else f"{value:.3f}" for value in values)


def commonest_mistake(result: Result) -> str:
    """Over the lost episodes of all of a run's evaluations."""
    counts = sum((Counter(row["first_mistakes"]) for row in result["rows"]), Counter[str]())
    return next((f"{kind} ({count / counts.total():.0%})" for kind, count in counts.most_common(1)), "-")
