"""The tables of the results pages. `TABLES`, at the end, has each under the name that its marker uses.

A row maps each column's title to its value. The pages say what the columns mean.
"""

from collections import Counter
from collections.abc import Callable
from itertools import chain

from agents.circuits.figures import BEHAVIOURS
from agents.circuits.report import Rows, blinding_rows, interface_rows, removal_rows, titled
from agents.circuits.verdict import FAULTS
from training.studies import (
    ANALYSED,
    CHAT_AGENT,
    CURRICULA,
    FIND_FLAGS,
    FORGETTING,
    RANKED,
    SHORT_PRETRAINED,
    SWITCHES,
    VARIANTS,
    Results,
)
from tree_tasks.game.mistakes import horizon_text
from tree_tasks.storage.files import JsonObject

SKILLS = {key: label for key, (label, _) in BEHAVIOURS.items() if key != "success"}
SKILL_LEVEL = 0.9


def depth_row(run: JsonObject) -> JsonObject:
    """Return a run's success in each depth and shape of tree, and its circuit's verdict."""
    titles = {"perfect": "Depth", "full": "Irregular"}
    success = {f"{titles[row['shape']]} {row['depth']}": row["success_rate"] for row in run["rows"]}
    return success | {"Circuit": run["circuit"]["verdict"]}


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


def curriculum_rows(run: JsonObject) -> Rows:
    """Yield one row: the episodes until each skill appears, and success at depth 4."""
    skills = {title: appears_at(run["circuit"]["timeline"], skill) for skill, title in SKILLS.items()}
    yield skills | {"Depth 4": success_rates(run)[4]}


def ranked_rows(run: JsonObject) -> Rows:
    """Yield one row: a run's goal prior, discount and success, and how closely it follows ranked DFS."""
    yield {
        "Prior": ", ".join(map(str, run["recipe"]["goal_prior"])),
        "Discount": run["recipe"]["gamma"],
        "Success": success_rates(run)[3],
    } | titled(run["ranking"], in_order="In order", length_ratio="Length")


def score_rows(run: JsonObject) -> Rows:
    """Yield one row: a run's episodes and seconds of training, its success by depth, and its mistakes."""
    cost = titled(run, episodes="Episodes", training_seconds="Seconds")
    success = {f"Depth {row['depth']}": _success_with_interval(row) for row in run["rows"]}
    yield cost | success | _first_mistakes(*run["rows"])


def forgetting_rows(run: JsonObject) -> Rows:
    """Yield a run's seconds of training, and how it played trees of depth 4 under each memory."""
    for row in run["rows"]:
        if row["depth"] == 4:
            yield (
                titled(run | row, training_seconds="Seconds", memory="Memory", held_over_fewest="Held")
                | {"Success": _success_with_interval(row)}
                | _first_mistakes(row)
            )


def long_game_rows(run: JsonObject) -> Rows:
    """Yield one row: a forgetting agent's greedy game at depth 12, and its sampled horizon there."""
    greedy = run["greedy"]
    yield (
        {"Moves without a mistake": greedy["horizon"]["actions"], "Most turns held": greedy["most_held"]}
        | _first_mistakes(greedy)
        | {"Sampled horizon": horizon_text(run["sampled"]["horizon"])}
    )


def forgetting_role_rows(run: JsonObject) -> Rows:
    """Yield one row: when an agent forgets, what carries the fact, and whether its base already had that."""
    yield titled(
        run["circuit"]["forgetting"],
        when_finished="Forgets a finished turn",
        when_unfinished="A needed one",
        carrier="Carrier",
        readable_before_ppo="Readable before PPO",
        as_predicted="As predicted",
    )


def forgetting_removal_rows(run: JsonObject) -> Rows:
    """Yield how an agent's games go wrong when its last turn never seems finished, or always does."""
    for removal in run["circuit"]["forgetting"].get("removals", []):
        yield titled(removal, fact="The fact", **FAULTS)


def chat_success_rows(run: JsonObject) -> Rows:
    """Yield the chat agent's success in the interfaces that it trained in, and in the held-out ones."""
    for test in ("updown", "drawn", "transfer"):
        for row in run["tests"][test]:
            yield (
                {"Interface": row.get("task_group", test)}
                | titled(row, depth="Depth", episodes="Games")
                | {"Success": _success_with_interval(row)}
                | _first_mistakes(row)
            )


def chat_spl_rows(run: JsonObject) -> Rows:
    """Return the SPL of the chat agent, with true and with shuffled queries, and that of its baselines."""
    tests = run["tests"]
    return spl_rows(tests["find"] + tests["shuffled"] + tests["baselines"])


def spl_rows(evaluation: list[JsonObject]) -> Rows:
    """Return a row for each model and tree size in the benchmark `find`, with its SPL in each hierarchy.

    SPL is success weighted by path length. A model's name notes shuffled queries.
    """
    lines: dict[tuple[str, str], JsonObject] = {}
    for row in evaluation:
        hierarchy, tier, *shuffled = row["task_group"].split(", ")
        model = ", ".join([row["model"], *shuffled])
        line = lines.setdefault((tier, model), {"Trees": tier, "Model": model})
        line[hierarchy] = row["finding"]["spl"]
    return lines.values()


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


def _by_role(run: JsonObject, key: str) -> JsonObject:
    """Return a cell for each role of a run's circuit, with the role's value for the key."""
    return {f"{role.capitalize()} {key}": values[key] for role, values in run["circuit"]["roles"].items()}


def _first_mistakes(*rows: JsonObject) -> JsonObject:
    """Return a cell with the count of each kind of first mistake in these rows, the commonest first."""
    counts = sum((Counter(row["first_mistakes"]) for row in rows), Counter[str]())
    kinds = (f"{kind.replace('_', ' ')}: {count}" for kind, count in counts.most_common())
    return {"First mistakes": "; ".join(kinds) or None}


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
    "depth": _per_run(lambda run: [depth_row(run) | _first_mistakes(*run["rows"])], "default"),
    "replication": _per_run(score_rows, "replication"),
    "paper": _per_run(lambda run: [depth_row(run) | _by_role(run, "heads")], "paper"),
    "theorem": _per_run(lambda run: [run["theorem"]], "paper"),
    "removals": _per_analysis(removal_rows),
    "whole-circuit": _per_analysis(whole_circuit_rows),
    "variants": _per_run(lambda run: [depth_row(run) | _by_role(run, "gap")], *VARIANTS),
    "curriculum": _per_run(curriculum_rows, *CURRICULA),
    "ranked": _per_run(ranked_rows, *RANKED),
    "distilgpt2": _per_run(score_rows, "distilgpt2"),
    "short-pretrained": _per_run(score_rows, *SHORT_PRETRAINED),
    "chat-success": _per_run(chat_success_rows, CHAT_AGENT),
    "chat-spl": _per_run(chat_spl_rows, CHAT_AGENT),
    "switches": _per_run(score_rows, *SWITCHES),
    "chat-heads": _per_run(lambda run: interface_rows(run["chat_circuit"]), CHAT_AGENT),
    "chat-ranking": _per_run(lambda run: blinding_rows(run["chat_circuit"]), CHAT_AGENT),
    "find-spl": _per_run(lambda run: spl_rows(run["rows"]), *FIND_FLAGS),
    "forget": _per_run(forgetting_rows, *FORGETTING),
    "long-games": _per_run(long_game_rows, "forget"),
    "forget-role": _per_run(forgetting_role_rows, "forget", "forget-no-limit"),
    "forget-removals": _per_run(forgetting_removal_rows, "forget"),
}
