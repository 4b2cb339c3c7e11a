"""With imbalanced goals and a discount, does the agent try the likeliest child first?"""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from agents import run_folder
from agents.evaluation import journal
from agents.evaluation.played import Played
from training.studies.study import (
    Claim,
    Result,
    Run,
    Study,
    listed,
    on_both,
    seeds,
    successes,
)
from tree_tasks import Outcome, dfs_actions

_RANKED = "In order at 95% of nodes, length within 5% of ranked DFS, success 0.97"
TEXT = """\
{% if "ranked" in results %}

## Ranked DFS

**A discount makes an agent try the likeliest child first.** The small model does so fully only where the prior is strong.

Each run plays {{ games(results.ranked[0], 3) }} trees of depth 3. A node is in order if the children tried there follow the prior from the likeliest down.
Length is the agent's actions over ranked DFS's, on the tasks that the agent solved. An entropy bonus works against a
fixed order, most where the order gains least. The small model keeps one of {{ results.ranked[0].recipe.entropy_coef }}; for the paper's model it falls to
zero. That model has the paper's own prior, discount and number of names, and trains P's row for `up`.

| Recipe | Prior | Discount | Seed | Success | In order | Length |
| --- | --- | --- | --- | --- | --- | --- |
{% for recipe in ("paper-ranked", "ranked-mild", "ranked", "ranked-permuted", "ranked-undiscounted") if recipe in results %}
{% for run in results[recipe] %}
| {{ recipe }} | {{ run.recipe.goal_prior | join(", ") }} | {{ run.recipe.gamma }} | {{ run.recipe.seed }} |{{ rates(run, [3]) }} {{ rate(run.ranking.in_order) }} | {{ rate(run.ranking.length_ratio) }} |
{% endfor %}
{% endfor %}
{% endif %}
"""


def ranking(episodes: Iterable[Played]) -> dict[str, Any]:
    """How often a node's children are tried in the prior's order, and length beside ranked DFS."""
    nodes = in_order = actions = ranked_actions = 0.0
    for played in episodes:
        record, task = played.record, played.task
        prior = task.goal_prior or (1,) * task.k
        order = sorted(range(1, task.k + 1), key=lambda child: -prior[child - 1])
        tried: dict[int, list[int]] = defaultdict(list)
        for node, action in zip([0, *record["nodes"]], record["actions"], strict=False):
            if action and task.children(node):
                tried[node].append(action)
        nodes += len(tried)
        in_order += sum(children == order[: len(children)] for children in tried.values())
        if record["outcome"] == Outcome.GOAL:
            actions += len(record["actions"])
            ranked_actions += dfs_actions(task, ranked=True)
    return {
        "in_order": in_order / nodes if nodes else None,
        "length_ratio": actions / ranked_actions if actions else None,
    }


def _measure(run: Run, folder: Path) -> Result:
    episodes = journal.read_episodes(folder / run_folder.EVALUATION)
    own = (played for played in episodes if played.model == run_folder.AGENT and played.task.depth == 3)
    return {"ranking": ranking(own)}


def _ranked(runs: list[Result]) -> tuple[str, bool]:
    order, length = ([run["ranking"][key] for run in runs] for key in ("in_order", "length_ratio"))
    holds = all((share or 0) >= 0.95 for share in order) and all(
        abs((ratio or 0) - 1) <= 0.05 for ratio in length
    )
    return (
        f"in order {listed(order)}; length {listed(length)}; success {listed(successes(runs, 3))}",
        holds and min(successes(runs, 3)) >= 0.97,
    )


def _unranked(runs: list[Result]) -> tuple[str, bool]:
    order = [run["ranking"]["in_order"] for run in runs]
    return f"in order {listed(order)}", all((share or 0) < 0.5 for share in order)


STUDY = Study(
    seeds(3, "ranked", "ranked-undiscounted", "ranked-permuted", "ranked-mild", "paper-ranked"),
    [
        *on_both("A discount and the paper's mild prior give ranked DFS", _RANKED, ["ranked-mild"], _ranked),
        Claim("A discount and a strong prior give ranked DFS", "As for the mild prior", ["ranked"], _ranked),
        Claim("The order follows the prior", "The same, with a permuted prior", ["ranked-permuted"], _ranked),
        Claim(
            "The order needs the discount",
            "In order at under 50% of nodes with discount 1",
            ["ranked-undiscounted"],
            _unranked,
        ),
    ],
    TEXT,
    measure=_measure,
)
