"""The tables of the results pages. `TABLES`, at the end, has each under the name that its marker uses.

A row maps each column's title to its value. docs/results.md says what the columns mean.
"""

from collections import Counter
from collections.abc import Callable
from itertools import chain
from statistics import median

from agents.circuits.figures import BEHAVIOURS
from agents.circuits.report import Rows, blinding_rows, interface_rows, removal_rows, titled
from training.studies import (
    ANALYSED,
    CHAT_AGENT,
    CHAT_CONTROL,
    CURRICULA,
    FIND_FLAGS,
    RANKED,
    SHORT_PRETRAINED,
    VARIANTS,
    Results,
)
from tree_tasks.storage.files import JsonObject

SKILLS = {key: label for key, (label, _) in BEHAVIOURS.items() if key != "success"}
SKILL_LEVEL = 0.9


def depth_row(run: JsonObject) -> JsonObject:
    """Return a run's success in each depth and shape of tree, and its circuit's verdict."""
    perfect = {f"Depth {depth}": rate for depth, rate in success_rates(run).items()}
    irregular = {f"Irregular {depth}": rate for depth, rate in success_rates(run, "full").items()}
    return perfect | irregular | {"Circuit": run["circuit"]["verdict"]}


def mistake_rows(results: Results) -> Rows:
    """Yield how often each kind of first mistake lost a game on deep perfect trees, over all default runs."""
    rows = [row for run in results["default"] for row in run["rows"] if row["shape"] == "perfect"]
    counts = {depth: _count_mistakes([row for row in rows if row["depth"] == depth]) for depth in (4, 5, 6)}
    for kind, _ in sum(counts.values(), Counter[str]()).most_common():
        yield {"First mistake": kind} | {f"Depth {depth}": counts[depth][kind] for depth in counts}


def whole_circuit_rows(circuit: JsonObject) -> Rows:
    """Yield how an agent plays with only its two roles, and what it does at exhausted nodes."""
    whole = circuit["whole_circuit"]
    yield (
        titled(circuit, depth="Depth", verdict="Verdict")
        | titled(whole, roles_alone="The two roles alone", success="With added heads")
        | {"Heads added": len(whole["added"]) if whole else None}
        | titled(
            circuit["exhausted"],
            up="Up at an exhausted node",
            up_without_history="Without the history",
            freed_child="Takes a freed child",
        )
    )


def variant_rows(run: JsonObject) -> Rows:
    """Yield one row: a run's success, verdict, roles' gaps, unevenness of choice and commonest mistake."""
    unevenness = {"Unevenness": run["randomness"]["mean"]}
    yield depth_row(run) | _by_role(run, "gap") | unevenness | _commonest_mistake(run["rows"])


def curriculum_rows(run: JsonObject) -> Rows:
    """Yield one row: the episodes until the first stage and each skill, and success at depths 2 and 4."""
    skills = {title: appears_at(run["circuit"]["timeline"], skill) for skill, title in SKILLS.items()}
    success = {f"Depth {depth}": success_rates(run)[depth] for depth in (2, 4)}
    yield {"First stage passed": run["stages"][0]["passed_at"]} | skills | success


def ranked_rows(run: JsonObject) -> Rows:
    """Yield one row: a run's goal prior, discount and success, and how closely it follows ranked DFS."""
    yield {
        "Prior": ", ".join(map(str, run["recipe"]["goal_prior"])),
        "Discount": run["recipe"]["gamma"],
        "Success": success_rates(run)[3],
    } | titled(run["ranking"], in_order="In order", length_ratio="Length")


def fine_tuning_rows(run: JsonObject) -> Rows:
    """Yield one row: a run's layers, episodes, minutes, success by depth and commonest mistake."""
    size = {"Layers": run["recipe"].get("keep_layers", "all"), "Episodes": run["episodes"]}
    success = {f"Depth {row['depth']}": _success_with_interval(row) for row in run["rows"]}
    yield size | _minutes(run) | success | _commonest_mistake(run["rows"])


def chat_success_rows(run: JsonObject) -> Rows:
    """Yield the chat agent's success in the interfaces that it trained in, and in the held-out ones."""
    for test in ("updown", "drawn", "transfer"):
        for row in run["tests"][test]:
            yield {
                "Interface": f"{row['task_group']}, held out" if test == "transfer" else test,
                "Depth": row["depth"],
                "Games": row["episodes"],
                "Success [95%]": _success_with_interval(row),
            } | _commonest_mistake([row])


def chat_spl_rows(run: JsonObject) -> Rows:
    """Return the SPL of the chat agent, with true and with shuffled queries, and that of its baselines."""
    tests = run["tests"]
    return spl_rows(tests["find"] + tests["shuffled"] + tests["baselines"])


def chat_control_rows(results: Results) -> Rows:
    """Yield the median and the best success of the chat agent's two controls in the held-out interfaces."""
    for title, recipe, test in (
        ("Without the switches", CHAT_AGENT, "switched-off"),
        ("Trained in updown alone", CHAT_CONTROL, "transfer"),
    ):
        for run in results[recipe]:
            rates = [row["success_rate"] for row in run["tests"][test]]
            yield {"Control": title, "Median": median(rates), "Best": max(rates)}


def spl_rows(evaluation: list[JsonObject]) -> Rows:
    """Yield a row for each model and tree size in the benchmark `find`, with its SPL in each hierarchy.

    SPL is success weighted by path length.
    """
    for (tier, model), rows in by_tier_and_model(evaluation).items():
        scores = {row["task_group"].partition(",")[0]: row["finding"]["spl"] for row in rows}
        yield {"Trees": tier, "Model": model, "Tasks": rows[0]["episodes"]} | scores


def finding_rows(evaluation: list[JsonObject], model: str) -> Rows:
    """Yield a row for each set of trees that one model played in the benchmark `find`.

    It has the goals found in all and within 10 and 100 actions, right first choices, and recoveries.
    """
    for row in evaluation:
        if row["model"] == model:
            finding = row["finding"]
            yield (
                titled(row, task_group="Trees", success_rate="Goals found")
                | {f"Within {n} actions": finding["success_within"][n] for n in ("10", "100")}
                | titled(finding, first_choice="First choice right", recovery="Recovered")
            )


def success_rates(run: JsonObject, shape: str = "perfect") -> dict[int, float]:
    """Return a run's success on trees of one shape, by depth."""
    return {row["depth"]: row["success_rate"] for row in run["rows"] if row["shape"] == shape}


def appears_at(timeline: JsonObject, skill: str) -> int | None:
    """Return the episodes played at the first snapshot from which a skill stays at `SKILL_LEVEL` or more.

    It is None if the skill ends below that level.
    """
    for index, episodes in enumerate(timeline["episodes"]):
        if min(timeline[skill][index:]) >= SKILL_LEVEL:
            return episodes
    return None


def by_tier_and_model(evaluation: list[JsonObject]) -> dict[tuple[str, str], list[JsonObject]]:
    """Group the rows of the benchmark `find` by tier (the depth to which trees are cut) and by model.

    A group has a row for each hierarchy. A model's name loses its owner, and notes any shuffling of queries.
    """
    groups: dict[tuple[str, str], list[JsonObject]] = {}
    for row in evaluation:
        _, tier, *shuffled = row["task_group"].split(", ")
        model = ", ".join([row["model"].rpartition("/")[2], *shuffled])
        groups.setdefault((tier, model), []).append(row)
    return groups


def _by_role(run: JsonObject, key: str) -> JsonObject:
    """Return a cell for each role of a run's circuit, with the role's value for the key."""
    return {f"{role.capitalize()} {key}": values[key] for role, values in run["circuit"]["roles"].items()}


def _minutes(run: JsonObject) -> JsonObject:
    """Return a cell with a run's training time in whole minutes."""
    return {"Minutes": round(run["training_seconds"] / 60)}


def _commonest_mistake(rows: list[JsonObject]) -> JsonObject:
    """Return a cell with the commonest first mistake in some rows of an evaluation, and its share."""
    counts = _count_mistakes(rows)
    commonest = (
        f"{kind.replace('_', ' ')} ({count / counts.total():.0%})" for kind, count in counts.most_common()
    )
    return {"Commonest first mistake": next(commonest, None)}


def _count_mistakes(rows: list[JsonObject]) -> Counter[str]:
    """Add up the first mistakes of several evaluation rows, by kind."""
    return sum((Counter(row["first_mistakes"]) for row in rows), Counter())


def _success_with_interval(row: JsonObject) -> str:
    """Format an evaluation row's success rate with its 95% interval."""
    return "{:.3f} [{:.3f}, {:.3f}]".format(row["success_rate"], *row["success_interval"])


def _per_run(rows_of: Callable[[JsonObject], Rows], *recipes: str) -> Callable[[Results], Rows]:
    """Return a function that yields `rows_of` every run of the recipes, after its recipe and seed.

    The rows of the chat agent and of the benchmark `find` get neither column.
    """

    def table(results: Results) -> Rows:
        """Yield the rows of every run of the recipes, most of them after their recipe and seed."""
        for recipe in recipes:
            needs_no_name = recipe in (CHAT_AGENT, *FIND_FLAGS)  # Their tables are about models.
            for run in results[recipe]:
                for row in rows_of(run):
                    yield row if needs_no_name else {"Recipe": recipe, "Seed": run["recipe"]["seed"]} | row

    return table


def _per_analysis(rows_of: Callable[[JsonObject], Rows]) -> Callable[[Results], Rows]:
    """Return a function that yields `rows_of` every analysis of the analysed runs."""
    return _per_run(lambda run: chain(*map(rows_of, run.get("circuits", []))), *ANALYSED)


TABLES = {
    "depth": _per_run(lambda run: [depth_row(run)], "default"),
    "mistakes": mistake_rows,
    "paper": _per_run(lambda run: [depth_row(run) | _minutes(run) | _by_role(run, "heads")], "paper"),
    "theorem": _per_run(lambda run: [run["theorem"]], "paper"),
    "removals": _per_analysis(removal_rows),
    "whole-circuit": _per_analysis(whole_circuit_rows),
    "variants": _per_run(variant_rows, *VARIANTS),
    "curriculum": _per_run(curriculum_rows, *CURRICULA),
    "unevenness": _per_run(
        lambda run: [titled(run["randomness"], mean="Mean", high="95th percentile")], "paper", "default"
    ),
    "ranked": _per_run(ranked_rows, *RANKED),
    "distilgpt2": _per_run(fine_tuning_rows, "distilgpt2"),
    "short-pretrained": _per_run(fine_tuning_rows, *SHORT_PRETRAINED),
    "chat-success": _per_run(chat_success_rows, CHAT_AGENT),
    "chat-spl": _per_run(chat_spl_rows, CHAT_AGENT),
    "chat-finding": _per_run(lambda run: finding_rows(run["tests"]["find"], CHAT_AGENT), CHAT_AGENT),
    "chat-controls": chat_control_rows,
    "updown-control": _per_run(fine_tuning_rows, CHAT_CONTROL),
    "chat-heads": _per_run(lambda run: interface_rows(run["chat_circuit"]), CHAT_AGENT),
    "chat-ranking": _per_run(lambda run: blinding_rows(run["chat_circuit"]), CHAT_AGENT),
    "find-spl": _per_run(lambda run: spl_rows(run["rows"]), *FIND_FLAGS),
    "find-encoder": _per_run(lambda run: finding_rows(run["rows"], "encoder-dfs"), "find-baselines"),
}
