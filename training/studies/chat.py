"""Does a chat model learn to search from reward, writing real tool calls with nothing forced?"""

from collections import Counter
from pathlib import Path
from statistics import median

from agents import run_folder
from agents.bundled import BUNDLED_CHAT
from agents.evaluation.schema import RESULTS_FILE
from training.studies.measures import further_rows
from training.studies.study import Check, Claim, Result, Run, Study, listed, seeds, successes
from training.studies.transfer import transfer
from tree_tasks.storage.files import JsonObject, read_json

RECIPE, WITHOUT_RECALL = "smollm2-search", "smollm2-chat"
RELEASE = "dc2099c"
ONE_TOOL = Run("smollm2-search-depth2", 0, interface="examples/move_interface.py:Move", release=RELEASE)
BEFORE_DEPTH_3 = "checkpoint-192"
TARGETS = {1: 0.98, 2: 0.95, 3: 0.8, 4: 0.5}
TEXT = """\
{% if "smollm2-search" in results %}
{% set runs = results["smollm2-search"] %}

## A chat model

```bash
accelerate launch training/ppo.py --config smollm2-search --seed SEED --threads 1 --output_dir runs/chat
```

`{{ runs[0].recipe.model_name_or_path }}` keeps all its layers and its own tokenizer. It reads the rules and tools through
its chat template, and writes every token of its calls. A [warm-up](training.md#chat-models) on random chats teaches it the
syntax of a call, and to recall which calls followed a name. Search comes from reward alone, in {{ count(runs[0].episodes) }} episodes.
**The last {{ runs[0].recipe.stage_episodes[-1] }} of them include trees of depth 3.**
**All runs in this section used the code of {{ ONE_TOOL.release }},** whose agents write calls as `[down(child=2)]` after a simpler warm-up, so today's code may score otherwise.

The table has success with sampled replies on 200 fresh perfect trees a depth (50 at depth 4), with 95% intervals. Training and
evaluation were in bfloat16, on an {{ runs[0].processor }}. The minutes include 18 for the warm-up, and three runs shared two cores.

| Seed | Trained on depths | Minutes | Depth 1 | 2 | 3 | 4 | Unreadable replies | Commonest first mistake |
| --- | --- | --- | --- | --- | --- | --- | --- | --- |
{% for run in runs %}
| {{ run.recipe.seed }} | 1 to 3 | {{ minutes(run) }} | {{ intervals(run, [1, 2, 3, 4]) }} | {{ "{:.2%}".format(unreadable(run)) }} | {{ commonest_mistake(run) }} |
{% endfor %}

Before that last stage, on 100 trees of depth 2 and 50 of depth 3, the same runs scored:

| Seed | Trained on depths | Depth 2 | 3 |
| --- | --- | --- | --- |
{% for run in runs %}
| {{ run.recipe.seed }} | 1 and 2 | {{ intervals({"rows": run.before_depth_3}, [2, 3]) }} |
{% endfor %}

The three seeds were fixed beforehand. **They share one warm-up,** so they differ only in PPO, and other warm-ups may do better
or worse. The recipe was tuned from that same warm-up, with seeds 101 to 104, against depths 2 and 3. Unlike the small model,
these agents prefer some children to others.

`bundled-chat` is the median seed at depth 3, which is seed {{ bundled_chat().seed }}, and was trained on depths 1 to 3. To fit in 15 MB, the change
to each of its matrices is cut to a low rank. So it is measured again, on the benchmark's tasks:

```bash
tree-tasks evaluate --model bundled-chat --output_dir runs/bundled-chat
```

| Depth 1 | 2 | 3 |
| --- | --- | --- |
| {{ intervals(bundled_chat(), [1, 2, 3]) }} |

### Where it errs

These are wrong moves over all moves in each situation, up to a game's first mistake, summed over the seeds.

| Trained on depths | Depth | New node | Partly tried | Exhausted | Dead end |
| --- | --- | --- | --- | --- | --- |
{% for trained, key, depths in (("1 and 2", "before_depth_3", [2, 3]), ("1 to 3", "rows", [2, 3, 4])) %}
{% for depth in depths %}
| {{ trained }} | {{ depth }} | {{ wrong_moves(runs | map(attribute=key) | sum(start=[]), depth) }} |
{% endfor %}
{% endfor %}
{% if "smollm2-chat" in results and ONE_TOOL.group in results %}
{% set old, one_tool = results["smollm2-chat"][0], results[ONE_TOOL.group][0] %}

### What made the difference

Two controls were trained on depths 1 and 2, with one seed each, in float32. The first is the same recipe up to its last stage, with
[one tool](../examples/move_interface.py) in place of two, so that `up` and the children compete at a single token. It has a warm-up of its own.
The second is `smollm2-chat`, which has the two tools and no warm-up on recall. Its settings for PPO differ too, and its seed informed them.

```bash
tree-tasks train {{ ONE_TOOL.flags | join(" ") }} --output_dir runs/one-tool
tree-tasks train --config smollm2-chat --seed 0 --output_dir runs/no-recall
```

All figures are at depth 2. The last four columns are wrong moves over all moves in that situation.

| Recipe | Tools | Warm-up | Seed | Episodes | Games | Success | New node | Partly tried | Exhausted | Dead end |
| --- | --- | --- | --- | --- | --- | --- | --- | --- | --- | --- |
{% macro control(title, run, episodes, rows) %}
| {{ title }} | {{ run.recipe.seed }} | {{ count(episodes) }} | {{ games({"rows": rows}, 2) }} | {{ intervals({"rows": rows}, [2]) }} | {{ wrong_moves(rows, 2) }} |
{% endmacro %}
{% for run in runs %}
{{ control("`smollm2-search`, before depth 3 | `up`, `down` | syntax, recall", run, run.stages[1].passed_at, run.before_depth_3) -}}
{% endfor %}
{{ control("`smollm2-search-depth2` | `move` | syntax, recall", one_tool, one_tool.episodes, one_tool.rows) -}}
{{ control("`smollm2-chat` | `up`, `down` | syntax", old, old.episodes, old.rows) }}
At depth 1, the model wins {{ intervals({"rows": old.untuned}, [1]) }} before any training, {{ intervals({"rows": old.warmed_up}, [1]) }} after the warm-up on
syntax alone, and {{ intervals(old, [1]) }} after `smollm2-chat`. [circuits.md](circuits.md#chat-agents) says what follows from these controls.
{% endif %}

### What it did not learn

With no more training, each seed played 50 trees of depth 2 with ordinary words as names, and 50 in the interface `files`, whose tool
it has never seen. The loss is in nats a token, on one paragraph of ordinary prose (`training/studies/transfer.py`).

| Seed | Trained on depths | Words as names | In `files` | Loss on prose, before | After |
| --- | --- | --- | --- | --- | --- |
{% for run in runs %}
| {{ run.recipe.seed }} | 1 to 3 | {{ intervals({"rows": [run.words]}, [2]) }} | {{ intervals({"rows": [run.files]}, [2]) }} | {{ "%.2f" % run.text_loss.before }} | {{ "%.2f" % run.text_loss.after }} |
{% endfor %}
{% endif %}
"""


def _measure(run: Run, folder: Path) -> Result:
    recipe = read_json(folder / run_folder.RUN_FILE)["recipe"]
    start = recipe["model_name_or_path"]
    dtype = "bfloat16" if recipe.get("bf16") else "auto"
    if run == ONE_TOOL:
        return {}
    if run.recipe == WITHOUT_RECALL:
        return {
            "untuned": further_rows(run, folder, "perfect", [1], 50, start),
            "warmed_up": further_rows(run, folder, "perfect", [1], 200, folder / run_folder.BASE),
        }
    before = [
        further_rows(run, folder, "perfect", [depth], games, folder / BEFORE_DEPTH_3, dtype=dtype)[0]
        for depth, games in ((2, 100), (3, 50))
    ]
    deeper = further_rows(run, folder, "perfect", [4], 50, dtype=dtype)
    return {"rows": deeper, "before_depth_3": before, **transfer(folder, start, run.seed, dtype)}


def unreadable(run: Result) -> float:
    rows = run["rows"]
    return float(
        sum(row["unreadable_share"] * row["replies"] for row in rows) / sum(row["replies"] for row in rows)
    )


def wrong_moves(rows: list[JsonObject], depth: int) -> str:
    moves = sum((Counter(row["moves"]) for row in rows if row["depth"] == depth), Counter[str]())
    counts = [
        (moves[f"wrong at {situation}"], moves[f"right at {situation}"])
        for situation in ("new", "partly_tried", "exhausted", "dead_end")
    ]
    return " | ".join(f"{wrong} of {wrong + right:,}" for wrong, right in counts)


def bundled_chat() -> Result:
    seed = read_json(BUNDLED_CHAT / run_folder.RUN_FILE)["recipe"]["seed"]
    return read_json(BUNDLED_CHAT / run_folder.EVALUATION / RESULTS_FILE) | {"seed": seed}


def _wins(depth: int) -> Check:
    def check(runs: list[Result]) -> tuple[str, bool]:
        rates = successes(runs, depth)
        return listed(rates), median(rates) >= TARGETS[depth] and max(map(unreadable, runs)) < 0.01

    return check


STUDY = Study(
    [run._replace(release=RELEASE) for run in (*seeds(3, RECIPE), ONE_TOOL, *seeds(1, WITHOUT_RECALL))],
    [
        Claim(
            "Past the paper: a chat model learns to search by tool calls, trained up to depth 3",
            f"Median {target:.2f} at depth {depth}, under 1% of replies unreadable",
            [RECIPE],
            _wins(depth),
            "chat",
        )
        for depth, target in TARGETS.items()
    ],
    TEXT,
    {
        "ONE_TOOL": ONE_TOOL,
        "unreadable": unreadable,
        "wrong_moves": wrong_moves,
        "bundled_chat": bundled_chat,
    },
    _measure,
)
