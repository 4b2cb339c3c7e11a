"""Does a chat model carry search to tools that it has never seen, and does it use a query?"""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

from matplotlib.figure import Figure

from agents import run_folder
from agents.families.loading import folder_of, load_model
from agents.options import AgentOptions
from agents.reporting.plotting import panels
from training.pretrain.switches import turn_off_switches
from training.studies.measures import evaluated_rows
from training.studies.study import Claim, Result, Results, Run, Study
from tree_tasks.sources.find import FOR_TRAINING
from tree_tasks.storage.files import atomic

AGENT, IN_UPDOWN = Run("bundled-chat", 0), Run("smollm2-search-depth2", 0)

_MODEL = f"--model {AGENT.recipe} --dtype bfloat16"
_FIND = "--benchmark find --tiers cut2 --episodes 100"
TESTS = {
    "transfer": f"--model {AGENT.recipe} --benchmark transfer",
    "updown": f"{_MODEL} --interface updown --depths 2 3 --episodes 200",
    "drawn": f"{_MODEL} --interface varied --depths 2 3 --episodes 200",
    "find": f"{_MODEL} {_FIND}",
    "shuffled": f"{_MODEL} {_FIND} --shuffle_queries",
    "baselines": f"--model dfs encoder-dfs {_FIND}",
}
"""The flags of `tree-tasks evaluate`."""
CONTROL_TEST = "--benchmark transfer --episodes 30 --dtype bfloat16"
SWITCHED_OFF = "switched-off"

TEXT = """\
{% if "bundled-chat" in results %}
{% set agent = results["bundled-chat"][0] %}
{% set tests = agent.tests %}

## A chat model

**A chat model of 135M parameters searches through tools that it has never seen.**
SmolLM2-135M-Instruct keeps all its layers and its own tokenizer, and writes every token of its calls. A [warm-up](training.md#chat-models) teaches it
facts and skills. Reward alone then teaches it when to use each, in {{ count(agent.recipe.stage_episodes | sum) }} episodes. **Both end on some trees of depth 3.**

![Success at depth 2, by interface](results/chat.png)

```bash
accelerate launch training/ppo.py --config smollm2-search --seed 0 --threads 1 --output_dir runs/chat
{% for test, flags in CHAT_TESTS.items() %}
tree-tasks evaluate {{ flags }} --output_dir runs/chat-{{ test }}
{% endfor %}
```

`bundled-chat` is that run's agent, with its change to the base model rounded to fit in 25 MB. The figures are those of the rounded weights.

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

Most games that it loses end in "no such action". It miscopies a name, as in `Resonance` for `resonance`, or it copies a neighbouring word too.
In drawn interfaces, it also confuses names, numbers and paths. It does worse with names that are no words, such as `n1463`. With `--dtype bfloat16 --interface files --depths 2 --episodes 32`, it won 17 games.

**It follows a query almost as well as a sentence encoder does in WordNet and Django,** the two hierarchies that it trained in. Shuffled queries halve its SPL.
**In the two held-out hierarchies, it is no better than blind search,** within the intervals. The query helps there too, but four games in ten end in a name that is not listed.
Those names have about six words, where the training hierarchies have one or two. It often copies only a part, such as `Direct Request` for `Direct Request ('Forced Browsing')`.

| Hierarchy, cut to depth 2 | Goals found | First choice right | SPL | With shuffled queries | `dfs` | `encoder-dfs` |
| --- | --- | --- | --- | --- | --- | --- |
{% for row in tests.find %}
| {{ row.task_group.partition(",")[0] }} | {{ rate(row.success_rate) }} | {{ estimate(row.finding.first_choice) }} |{% for each in [row, tests.shuffled[loop.index0]] + tests.baselines | selectattr("task_group", "eq", row.task_group) | list %} {{ estimate(each.finding.spl) }} |{% endfor %}

{% endfor %}

### Controls for the chat model

**Neither control searches in the held-out interfaces.** Each was evaluated with `{{ CONTROL_TEST }}`. The first is a copy of `bundled-chat` whose
[switches](training.md#chat-models) are set back to zero, which `tree-tasks study --only chat` makes. It keeps the rest of PPO's changes, so it only approximates the model before PPO.

| Control | Median of the seven | Best of the seven |
| --- | --- | --- |
| Without the switches | {{ median_and_best(tests["switched-off"]) }} |
{% for run in results.get("smollm2-search-depth2", []) %}
| Trained in `updown` alone | {{ median_and_best(run.tests.transfer) }} |

The second is `tree-tasks train --config smollm2-search-depth2 --seed 0`, which took {{ minutes(run) }} minutes on one core. In `updown` it wins {{ rate(success(run, 2)) }} of {{ games(run, 2) }} games at depth 2,
and it keeps calling `down` when it is given other tools. Its warm-up is far shorter than that of `bundled-chat`, so it is not a control with the same budget.
{% endfor %}

### Limits of these figures

- **They are of one seed, where the targets were set for the median of three.** Seeds 1 and 2 were trained from the same warm-up, but their weights were not kept.
  Seed 1 won from 21 to 30 of 30 games in each held-out interface, with a median of 28. At depth 2, it won 45 of 50 in drawn interfaces and all 50 in `updown`. Seed 2 was not evaluated.
- **The held-out tests had some influence on training.** The family has no form of a held-out interface, but it was widened after an earlier agent's mistakes in those tests had been read.
  The size of a switch's step was also lowered after an earlier run with a reporting seed had collapsed.
- **The warm-up differed slightly from the command's.** It ran on a GPU under a time limit, so its learning rate reached zero after 2,441 of the 2,500 steps. It used a fused
  normalisation, and its change was rounded to five bits a weight. PPO then ran on a CPU.
{% endif %}
"""


def without_switches(folder: Path) -> Path:
    """A copy of the shipped agent. It is the nearest that we have to the model before PPO."""
    copy = folder / f"{SWITCHED_OFF}-agent"
    if not copy.exists():
        model, tokenizer, _ = load_model(AGENT.recipe, AgentOptions(device="cpu"))
        turn_off_switches(model, run_folder.read_run(folder_of(AGENT.recipe))["recipe"]["train_layers"])
        with atomic(copy) as partial:
            model.save_pretrained(partial)
            tokenizer.save_pretrained(partial)
    return copy


def scores(run: Run, folder: Path) -> Result:
    def control(model: Path, name: str) -> list[str]:
        return ["--model", str(model), "--name", name, *CONTROL_TEST.split()]

    if run == AGENT:
        tests = {test: flags.split() for test, flags in TESTS.items()}
        tests[SWITCHED_OFF] = control(without_switches(folder), SWITCHED_OFF)
    else:
        tests = {"transfer": control(folder, run_folder.AGENT)}
    return {"tests": {test: evaluated_rows(flags, folder / test) for test, flags in tests.items()}}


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

    def check(self, runs: list[Result]) -> tuple[str, bool]:
        figure = self.figure(runs[0]["tests"])
        return f"{figure:.3f}, in one seed", figure >= self.least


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


def chat_cells(row: Result) -> str:
    commonest = Counter[str](row["first_mistakes"]).most_common(2)
    mistakes = ", ".join(f"{kind.replace('_', ' ')} ({count})" for kind, count in commonest) or "-"
    success = "{:.3f} [{:.3f}, {:.3f}]".format(row["success_rate"], *row["success_interval"])
    return f"{row['depth']} | {row['episodes']} | {success} | {mistakes}"


def median_and_best(rows: list[Result]) -> str:
    return f"{median(rates(rows)):.3f} | {max(rates(rows)):.3f}"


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
    [AGENT, IN_UPDOWN],
    [
        Claim(
            "Past the paper: a chat model searches through new tools and by a query, trained up to depth 3",
            f"At least {target.least:.2f} {target.what}",
            [AGENT.recipe],
            target.check,
            "chat",
        )
        for target in TARGETS
    ],
    TEXT,
    {
        "CHAT_TESTS": TESTS,
        "CONTROL_TEST": CONTROL_TEST,
        "chat_cells": chat_cells,
        "median_and_best": median_and_best,
    },
    scores,
    _figure,
    ("tests",),
)
