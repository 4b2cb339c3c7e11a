"""Does a chat model carry search to tools that it has never seen, and does it use a query?"""

import shlex
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from matplotlib.figure import Figure

from agents import run_folder
from agents.reporting.plotting import panels
from training.studies.measures import evaluated_rows
from training.studies.study import Claim, Result, Results, Run, Study, listed
from tree_tasks.sources.find import FOR_TRAINING

AGENT = Run("bundled-chat", 0)
OTHER_SEEDS = [Run("smollm2-search", seed) for seed in (1, 2)]
OTHER_GAMES = 30
WITH_BASE = OTHER_SEEDS[0]
"""Its folder has the model before PPO, which is the same for every seed."""


def tests_of(model: str, games: int) -> dict[str, str]:
    """The flags of `tree-tasks evaluate`, with so many games in each held-out interface and hierarchy."""
    find = f"--benchmark find --tiers cut2 --episodes {games}"
    trees = f"--depths 2 3 --episodes {2 * games}"
    return {
        "transfer": f"--model {model} --benchmark transfer --episodes {games}",
        "updown": f"--model {model} --interface updown {trees}",
        "drawn": f"--model {model} --interface varied {trees}",
        "find": f"--model {model} {find}",
        "baselines": f"--model dfs encoder-dfs {find}",
    }


AGENT_TESTS = tests_of(f"{AGENT.recipe} --dtype bfloat16", 100)
AGENT_TESTS["transfer"] = f"--model {AGENT.recipe} --benchmark transfer"
AGENT_TESTS["shuffled"] = f"{AGENT_TESTS['find']} --shuffle_queries"

TEXT = """\
{% if "bundled-varied" in results %}
{% set agent = results["bundled-varied"][0] %}
{% set tests = agent.tests %}

## A chat model

**A chat model learns to search through real tool calls. Trained in drawn interfaces, it searches through some tools that it has never seen, but not reliably.**

SmolLM2-135M-Instruct keeps all its layers and its own tokenizer, and writes every token of its calls. After a [warm-up](training.md#chat-models) that teaches
facts and skills, reward alone teaches it when to use each. **Both recipes end on some trees of depth 3.** Each was tuned in the interfaces that it trains in, with the warm-up seed that it reports.

### In one interface

`bundled-chat` trained in `updown` alone, and wins no game with other tools. It is the median of three seeds of `smollm2-search` under the code of dc2099c, which has another call syntax and a simpler warm-up.
{% if "smollm2-search" in results %}
**Today's code did worse at depth 3,** in the one seed that was run. Its last 32 steps and its evaluation had two threads.
{% else %}
**No run of that recipe has ended under today's code.**
{% endif %}

```bash
tree-tasks evaluate --model bundled-chat --output_dir runs/bundled-chat
accelerate launch training/ppo.py --config smollm2-search --seed 0 --threads 1 --eval_depths 2 3 --eval_episodes 100 --output_dir runs/chat
```

| Agent | Depth | Games | Success [95%] |
| --- | --- | --- | --- |
{% for name, rows in {"`bundled-chat`": bundled_chat_rows(), "`smollm2-search`, seed 0": results.get("smollm2-search", [{"rows": []}])[0].rows}.items() %}
{% for row in rows %}
| {{ name }} | {{ row.depth }} | {{ row.episodes }} | {{ with_interval(row) }} |
{% endfor %}
{% endfor %}

### In drawn interfaces

`bundled-varied` trained for {{ count(agent.recipe.stage_episodes | sum) }} episodes, and its change to the base model is rounded to fit in 25 MB. **Its figures are of one seed,** which is seed {{ agent.recipe.seed }}.
It was trained by the code of 75d962d, whose warm-up drew its chats in another way, and the recipe has not been run to its end since.
Seed 1 won 0.60 of 50 games in drawn interfaces and 0.90 in `updown`, at depth 2. Seed 2, and a control with the same budget in one interface, have not been measured.

![Success at depth 2, by interface](results/chat.png)

```bash
accelerate launch training/ppo.py --config training/studies/recipes/smollm2-varied.yaml --seed 0 --threads 1 --output_dir runs/varied
{% for test, flags in CHAT_TESTS.items() %}
tree-tasks evaluate {{ flags }} --output_dir runs/varied-{{ test }}
{% endfor %}
```

In held-out interfaces, it loses most often by misspelling a name, which is "no such action". It cannot spell a name such as `n1463` at all, so plain `--interface files`, whose trees have those names, gives 0 of 32.
In `updown` at depth 3, it loses track of which numbers it has tried at which node.
The last row is the same agent with its switches set back to zero, which `tree-tasks study --only chat` makes. It keeps the rest of PPO's changes, so the score after the warm-up alone is not known.

| Interface | Depth | Games | Success [95%] | Commonest first mistakes |
| --- | --- | --- | --- | --- |
{% for name, rows in {"`updown`": tests.updown, "drawn": tests.drawn}.items() %}
{% for row in rows %}
| {{ name }} | {{ chat_cells(row) }} |
{% endfor %}
{% endfor %}
{% for row in tests.transfer %}
| `{{ row.task_group }}`, held out | {{ chat_cells(row) }} |
{% endfor %}
| drawn, without the switches | {{ chat_cells(tests["switched-off"][0]) }} |

**It uses a query in the two hierarchies that it trained in, WordNet and Django,** where shuffled queries halve its SPL. Its illegal moves still leave it level with blind search there.
In the held-out hierarchies, it seldom finds a goal.

| Hierarchy, cut to depth 2 | Goals found | First choice right | SPL | With shuffled queries | `dfs` | `encoder-dfs` |
| --- | --- | --- | --- | --- | --- | --- |
{% for row in tests.find %}
| {{ row.task_group.partition(",")[0] }} | {{ rate(row.success_rate) }} | {{ estimate(row.finding.first_choice) }} |{% for each in [row, tests.shuffled[loop.index0]] + tests.baselines | selectattr("task_group", "eq", row.task_group) | list %} {{ estimate(each.finding.spl) }} |{% endfor %}

{% endfor %}
{% endif %}
"""


def scores(run: Run, folder: Path) -> Result:
    def of(model: Path) -> dict[str, str]:
        return tests_of(f"{shlex.quote(str(model))} --name {run_folder.AGENT} --dtype bfloat16", OTHER_GAMES)

    tests = AGENT_TESTS if run == AGENT else of(folder)
    if run == WITH_BASE:
        tests["before_ppo"] = of(folder / run_folder.BASE)["transfer"]
    return {
        "tests": {test: evaluated_rows(shlex.split(flags), folder / test) for test, flags in tests.items()}
    }


def rates(rows: list[Result]) -> list[float]:
    return [row["success_rate"] for row in rows]


def spl(rows: list[Result], *, held_out: bool) -> float:
    """Over the two training hierarchies, or the other two."""
    kept = [row for row in rows if (row["task_group"].partition(",")[0] not in FOR_TRAINING) == held_out]
    return float(mean(row["finding"]["spl"]["mean"] for row in kept))


def _beside(baseline: str, *, held_out: bool) -> Callable[[Results], float]:
    def ratio(tests: Results) -> float:
        others = [row for row in tests["baselines"] if row["model"] == baseline]
        return spl(tests["find"], held_out=held_out) / spl(others, held_out=held_out)

    return ratio


class Target(NamedTuple):
    """All were fixed before any training."""

    what: str
    least: float
    figure: Callable[[Results], float]
    """From the rows of each test."""

    def check(self, *groups: list[Result]) -> tuple[str, bool]:
        figures = [self.figure(run["tests"]) for group in groups for run in group]
        return listed(figures), median(figures) >= self.least


TARGETS = [
    Target("in drawn interfaces at depth 2", 0.9, lambda tests: rates(tests["drawn"])[0]),
    Target("in drawn interfaces at depth 3", 0.65, lambda tests: rates(tests["drawn"])[1]),
    Target("in the middle held-out interface", 0.8, lambda tests: median(rates(tests["transfer"]))),
    Target("in the worst held-out interface", 0.5, lambda tests: min(rates(tests["transfer"]))),
    Target("in `updown` at depth 2", 0.93, lambda tests: rates(tests["updown"])[0]),
    Target("in `updown` at depth 3", 0.75, lambda tests: rates(tests["updown"])[1]),
    Target(
        "times the encoder's SPL in the training hierarchies", 0.85, _beside("encoder-dfs", held_out=False)
    ),
    Target("times blind search's SPL in the held-out hierarchies", 1.5, _beside("dfs", held_out=True)),
]


def with_interval(row: Result) -> str:
    return "{:.3f} [{:.3f}, {:.3f}]".format(row["success_rate"], *row["success_interval"])


def chat_mistakes(rows: list[Result]) -> str:
    counts = sum((Counter[str](row["first_mistakes"]) for row in rows), Counter[str]())
    return ", ".join(f"{kind.replace('_', ' ')} ({count})" for kind, count in counts.most_common(2)) or "-"


def _figure(results: Results) -> Figure:
    tests = results[AGENT.recipe][0]["tests"]
    figure, (axis,) = panels(1, 1, (7.5, 3))
    series = {
        "trained in": {"updown": tests["updown"][0], "drawn": tests["drawn"][0]},
        "held out": {row["task_group"]: row for row in tests["transfer"]},
    }
    for label, rows in series.items():
        axis.bar(list(rows), rates(list(rows.values())), label=label)
        intervals = (row["success_interval"] for row in rows.values())
        axis.vlines(list(rows), *zip(*intervals, strict=True), color="black")
    axis.set(ylabel="success at depth 2", ylim=(0, 1.15))
    axis.legend(frameon=False, ncols=2, loc="upper right")
    return figure


STUDY = Study(
    [AGENT, *OTHER_SEEDS],
    [
        Claim(
            "Past the paper: a chat model searches through new tools and by a query, trained up to depth 3",
            f"A median of {target.least:.2f} {target.what}",
            [AGENT.recipe, WITH_BASE.recipe],
            target.check,
            "chat",
        )
        for target in TARGETS
    ],
    TEXT,
    {
        "AGENT_TESTS": AGENT_TESTS,
        "chat_mistakes": chat_mistakes,
        "with_interval": with_interval,
    },
    scores,
    _figure,
    ("tests",),
)
