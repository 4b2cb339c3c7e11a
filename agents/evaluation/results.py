"""The fields of results.json, which docs/evaluation.md explains, and how they follow from the episodes."""

import hashlib
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import count
from pathlib import Path
from typing import NotRequired, TypedDict, TypeVar, cast

from agents.evaluation.folder import EvaluationFolder
from agents.evaluation.transcripts import RECOVERY, RIGHT_CHOICE, StoredEpisode
from agents.reporting.intervals import Estimate, mean_of_shares, proportion, wilson
from agents.rollouts import Description
from tree_tasks.game.episode import STEPS_WITH_QUERY
from tree_tasks.game.memory import ALL, OWN, Memory, memory_use
from tree_tasks.game.mistakes import Horizon, cause_of_loss, survival
from tree_tasks.game.moves import UNREAD, UNSCORED, UP, WON, Outcome
from tree_tasks.game.searchers import dfs_actions, path_efficiency
from tree_tasks.game.tasks import RAGGED
from tree_tasks.interfaces import INTERFACES
from tree_tasks.sources.benchmark import HORIZON, LENIENT_TAGS, MEMORY, Cell, Fingerprints
from tree_tasks.sources.picking import Origin
from tree_tasks.storage import migrations
from tree_tasks.storage.files import JsonObject, library_versions, read_json

RESULTS_FILE = "results.json"
BUDGETS = (5, 10, 20, 40, 100, 1000)
"""The numbers of actions within which the share of goals found is reported."""
_RARE = (Outcome.LEFT_EARLY, Outcome.MEMORY_FULL, Outcome.UNABLE, Outcome.SEARCHED_ALL)
"""A row lists these endings only if they occur."""
T = TypeVar("T")


class QueryMeasures(TypedDict):
    """How well tasks with queries were solved."""

    spl: Estimate
    success_within: dict[str, Estimate]
    """By the budget of actions. The last is the step limit."""
    first_choice: Estimate | None
    recovery: Estimate | None
    found_after: list[tuple[int, float]]
    """Each number of actions at which the share of goals found rises, and that share."""


class RowSettings(TypedDict):
    """The fields of a row that its own commands chose. `compare` keeps rows apart that differ in any."""

    interface: str
    memory: str
    episodes: int
    goal_prior: Sequence[float] | None
    tasks: Origin | None
    step_limit: int | None
    own_code: NotRequired[str]
    """A hash of the user's own environment, interface and rules, if there are any."""


class Row(RowSettings):
    """One model on one kind of tree. In the horizon benchmark, there is no success rate."""

    model: str
    depth: int
    shape: str
    k: int
    task_group: NotRequired[str]
    """If it is given, `depth` and `k` are the greatest among its trees."""
    scored_episodes: int
    success_rate: float | None
    success_interval: list[float] | None
    success_bounds: list[float] | None
    mean_actions: float | None
    mean_dfs_actions: float | None
    dead_ends: int
    up_after_dead_end: float | None
    outcomes: dict[str, int]
    up_at_root_after_leaving_early: int
    prompt_tokens: int
    reply_tokens: int
    first_mistakes: dict[str, int]
    causes: NotRequired[dict[str, int]]
    """How many first mistakes lacked a fact that was no longer shown, and how many ignored a shown one."""
    slips: NotRequired[int]
    """Under lenient rules, the replies that were no move."""
    unable: NotRequired[bool]
    """Whether half its games or more ended for want of a move. It then has no rate and no horizon."""
    needed_turns_erased: NotRequired[int]
    held_over_fewest: NotRequired[float | None]
    """Under `own:N`, the most turns held in a game over the fewest possible, both summed over the games."""
    without_mistake: list[tuple[int, float]] | None
    horizon: NotRequired[Horizon | None]
    finding: NotRequired[QueryMeasures | None]
    served_by: NotRequired[list[str]]
    cached_tokens: NotRequired[int]
    reasoning_tokens: NotRequired[int]
    replies: NotRequired[int]
    unreadable_share: NotRequired[float]
    not_canonical_share: NotRequired[float]
    versions: dict[str, str]
    task_fingerprint: str
    seed_0_fingerprint: NotRequired[str]
    """That of the tasks which its command would play with seed 0, unless they are drawn or the seed is 0."""
    trees_fingerprint: str
    benchmark: str | None


class Results(TypedDict):
    """results.json."""

    rows: list[Row]
    seed: int
    lenient: bool
    rules_version: NotRequired[int | None]
    environment: str | None
    benchmark: str | None
    """`horizon`, if episodes ended at their first mistake."""
    queries: NotRequired[bool | None]
    unfinished: dict[str, int]
    """For each model that has any, how many of its episodes are still to be played."""
    task_fingerprint: str
    models: dict[str, Description]
    tasks: Origin | None
    step_limit: int | None
    """These two are None where the rows differ in them."""
    versions: dict[str, str]


def read_results(folder: Path) -> Results:
    """Read a folder's results.json, in today's format."""
    return cast(Results, migrations.results(read_json(folder / RESULTS_FILE)))


def cell_of(row: Row) -> Cell:
    """Return the kind of tree that a row covers."""
    if "task_group" in row:
        return Cell.of_group(row["task_group"], row["memory"])
    return Cell(
        row["depth"], row["shape"], row["k"], tuple(row["goal_prior"] or ()) or None, None, row["memory"]
    )


class EpisodeSummary:
    """What a row needs of one episode. It keeps neither the tree nor the replies, which can be large."""

    def __init__(self, episode: StoredEpisode) -> None:
        """Work out the episode's outcome, first mistake and its cause, path efficiency and move counts.

        DFS's expected actions are 0 unless it was won. An unscored episode counts only its tokens.
        """
        record, task = episode.record, episode.task
        self.digest, self.tree, self.split = task.digest, record["tree"], task.split
        self.depth, self.k, self.shape = task.depth, task.k, task.shape
        self.number, self.interface = record["number"], record["interface"]
        self.served_by = record.get("served_by", [])
        self.outcome = episode.outcome
        self.is_scored = self.outcome not in UNSCORED
        self.is_won = self.outcome in WON
        self.lifetime = episode.lifetime
        self.cause = cause_of_loss(episode.steps, self.lifetime.turn, episode.memory)
        self.actions = episode.actions
        self.dfs_actions = dfs_actions(task) if self.is_won else 0
        self.efficiency = path_efficiency(task, self.actions, self.outcome)
        self.first_choices = [choice == RIGHT_CHOICE for _, choice in episode.choices() if choice != RECOVERY]
        self.counts = {key: value for key, value in record.items() if key.endswith("_tokens")}
        """What a row adds up. An episode that was not the model's to lose counts only its tokens."""
        if self.is_scored:
            self.counts |= _move_counts(episode)


def _move_counts(episode: StoredEpisode) -> dict[str, int]:
    """Count an episode's moves at dead ends, and how many of them went up.

    Where they apply, it adds its slips, its use of its own memory, and its kinds of reply.
    """
    record = episode.record
    at_dead_ends = [
        step.move.action
        for node, step in zip(episode.path, episode.steps, strict=False)
        if step.is_action(episode.lenient) and not episode.task.count(node)
    ]
    counts = {"dead_ends": len(at_dead_ends), "ups_at_dead_ends": at_dead_ends.count(UP)}
    if episode.lenient:
        counts["slips"] = sum(step.is_slip for step in episode.steps)
    if episode.memory.kind == OWN:
        use = memory_use(episode.memory, episode.steps)
        counts |= cast(dict[str, int], use) | {"needed_erased": len(use["needed_erased"])}
    if "canonical_replies" in record:  # Only an agent in the chat format has canonical ones.
        counts["replies"] = sum(reply is not None for reply in episode.replies) or len(episode.steps)
        counts["canonical"] = record["canonical_replies"]
        counts["unreadable"] = sum(step.error in UNREAD for step in episode.steps)
    return counts


def summaries_by_row(episodes: Iterable[StoredEpisode]) -> dict[tuple[str, Cell], list[EpisodeSummary]]:
    """Return the episodes' summaries by model and kind of tree, in the order of their tasks."""
    rows = defaultdict(list)
    for episode in episodes:
        rows[episode.model, episode.place[0]].append(EpisodeSummary(episode))
    for games in rows.values():
        games.sort(key=lambda game: game.number)
    return rows


def compute_results(folder: EvaluationFolder) -> JsonObject:
    """Compute results.json from all stored episodes: a row of measures for each model and kind of tree.

    A row covers the largest number of episodes that was asked for and is complete, and is absent if none is.
    Beside the rows are the rules, the models, a task fingerprint and the counts of unplayed episodes.
    """
    summaries = summaries_by_row(folder.episodes())
    names = list(folder.models)
    unfinished = Counter({name: sum(map(max, asked.values())) for name, asked in folder.asked.items()})
    overall = Fingerprints()
    rows = []
    for name, cell in sorted(summaries, key=lambda key: (names.index(key[0]), _row_order(key[1]))):
        numbers = {game.number for game in summaries[name, cell]}
        unfinished[name] -= len(numbers)
        # Short episodes end first, so a row counts only a number of them that was asked for and is complete.
        first_gap = next(number for number in count() if number not in numbers)
        size = max(asked for asked in (0, *folder.asked[name][cell.key]) if asked <= first_gap)
        if games := [game for game in summaries[name, cell] if game.number < size]:
            rows.append(_row(folder, name, cell, games))
        tasks = cell._replace(memory=ALL)
        for game in games[overall.counts.get(tasks, 0) :]:
            overall.add_digest(tasks, game.digest)
    return {
        "rows": rows,
        **folder.rules,
        "task_fingerprint": overall.overall(),
        "models": folder.models,
        "unfinished": dict(+unfinished),
        "versions": library_versions(),
        "tasks": _common_value([row["tasks"] for row in rows]),
        "step_limit": _common_value([row["step_limit"] for row in rows]),
    }


def _row(folder: EvaluationFolder, name: str, cell: Cell, games: list[EpisodeSummary]) -> JsonObject:
    """Return the row of one model on one kind of tree: what it covers, its measures and its origin.

    It has a benchmark's tag only if the games are that benchmark's tasks, under its rules and in our own
    words. Tasks with queries add their measures as `finding`.
    """
    model, rules = folder.models[name], folder.rules
    is_horizon = rules["benchmark"] == HORIZON
    fingerprints = Fingerprints()
    for game in games:
        fingerprints.add_digest(cell, game.digest)
    trees = " ".join(sorted({game.tree for game in games}))
    # A benchmark's tasks earn its tag only under its own rules and measure, in our own words.
    tag = fingerprints.benchmark(cell) or ""
    is_memory_benchmark = tag.startswith(MEMORY)
    other_rules = (
        rules["step_limit"] or rules["environment"] or not (is_memory_benchmark or cell.memory == ALL)
    )
    other_words = model.get("rules_file") or model.get("examples") or model["interface"] not in INTERFACES
    if other_rules or other_words or is_horizon != tag.startswith((HORIZON, MEMORY)):
        tag = ""
    elif rules["lenient"] or is_memory_benchmark:
        tag = LENIENT_TAGS.get(tag, "") if rules["lenient"] else ""
    unknown_origin: JsonObject = {"tasks": None, "step_limit": rules["step_limit"], "versions": {}}
    row = {
        "model": name,
        "interface": games[0].interface if cell.group else model["interface"],
        "memory": cell.memory,
        "depth": max(game.depth for game in games),
        "shape": _common_value([game.shape for game in games]) or RAGGED,
        "k": max(game.k for game in games),
        "goal_prior": cell.goal_prior,
        **_measures(games, is_horizon),
        **folder.origins.get(name, {}).get(cell.key, unknown_origin),
        "task_fingerprint": fingerprints.of(cell),
        "trees_fingerprint": hashlib.sha256(trees.encode()).hexdigest()[:16],
        "benchmark": tag or None,
    }
    if cell.group:
        row["task_group"] = cell.group
    elif row["tasks"] and row["tasks"]["drawn"]:
        row["tasks"] = row["tasks"] | {"split": games[0].split}
    if is_horizon:
        limits_met = [game.actions for game in games if game.outcome is Outcome.STEP_LIMIT]
        row["step_limit"] = min(limits_met, default=row["step_limit"])
    if rules["queries"]:
        scored = [game for game in games if game.is_scored and not row.get("unable")]
        row["finding"] = _query_measures(scored, row["step_limit"] or STEPS_WITH_QUERY) if scored else None
    return row


def _measures(games: list[EpisodeSummary], is_horizon: bool) -> JsonObject:
    """Return the statistics of games: success, actions, endings, first mistakes, survival and tokens.

    Rates leave out unscored games. If half the scored games or more ended as `UNABLE`, success and survival
    are None. With `is_horizon`, success is None too, and the horizon is added.
    """
    totals = Counter[str]()
    for game in games:
        totals.update(game.counts)
    outcomes = Counter(game.outcome for game in games)
    mistakes = Counter(game.lifetime.mistake for game in games if game.lifetime.mistake)
    won = [game for game in games if game.is_won]
    scored = sum(game.is_scored for game in games)
    unscored = len(games) - scored
    is_able = 2 * outcomes[Outcome.UNABLE] < scored
    success = proportion(len(won), scored) if is_able and not is_horizon else None
    curve, horizon = survival(game.lifetime for game in games) if is_able else (None, None)
    measures: JsonObject = {
        "episodes": len(games),
        "scored_episodes": scored,
        "success_rate": success["mean"] if success else None,
        "success_interval": [success["low"], success["high"]] if success else None,
        "success_bounds": [len(won) / len(games), (len(won) + unscored) / len(games)],
        "mean_actions": _share(sum(game.actions for game in won), len(won)),
        "mean_dfs_actions": _share(sum(game.dfs_actions for game in won), len(won)),
        "dead_ends": totals["dead_ends"],
        "up_after_dead_end": _share(totals["ups_at_dead_ends"], totals["dead_ends"]),
        "outcomes": {
            outcome.value: outcomes[outcome]
            for outcome in Outcome
            if outcomes[outcome] or outcome not in _RARE
        },
        "up_at_root_after_leaving_early": sum(
            game.lifetime.actions < game.actions for game in games if game.outcome is Outcome.UP_AT_ROOT
        ),
        "prompt_tokens": totals["prompt_tokens"],
        "reply_tokens": totals["reply_tokens"],
        "first_mistakes": dict(sorted(mistakes.items(), key=lambda item: (-item[1], item[0]))),
        "causes": dict(Counter(game.cause for game in games if game.cause).most_common()),
        "without_mistake": curve,
    }
    if scored and not is_able:
        measures["unable"] = True
    if "slips" in totals:
        measures["slips"] = totals["slips"]
    if "most_held" in totals:
        measures["needed_turns_erased"] = totals["needed_erased"]
        measures["held_over_fewest"] = _share(totals["most_held"], totals["fewest_possible"])
    if is_horizon:
        measures |= {"horizon": horizon, "success_bounds": None}
    if served_by := {name for game in games for name in game.served_by}:
        measures["served_by"] = sorted(served_by)
        measures |= {key: totals[key] for key in ("cached_tokens", "reasoning_tokens")}
    if replies := totals["replies"]:
        measures["replies"] = replies
        measures["unreadable_share"] = totals["unreadable"] / replies
        measures["not_canonical_share"] = 1 - totals["canonical"] / replies
    return measures


def _query_measures(games: list[EpisodeSummary], step_limit: int) -> QueryMeasures:
    """Return how directly the games found their goals: SPL, success by budget, first choices and recovery.

    SPL is success weighted by path length. Recovery is the success after a wrong first choice at a fork.
    First choices and recovery are None if no game has a choice that counts for them.
    """
    actions = sorted(game.actions for game in games if game.is_won)
    budgets = [*(budget for budget in BUDGETS if budget < step_limit), step_limit]
    choices = [choice for game in games for choice in game.first_choices]
    # One episode's choices are not independent, so each episode counts as one trial.
    trials = sum(bool(game.first_choices) for game in games)
    strayed = [game.is_won for game in games if not all(game.first_choices)]

    def found_within(budget: int) -> Estimate:
        return proportion(bisect_right(actions, budget), len(games))

    return QueryMeasures(
        spl=mean_of_shares([game.efficiency for game in games]),
        success_within={str(budget): found_within(budget) for budget in budgets},
        first_choice=wilson(sum(choices) / len(choices), trials) if choices else None,
        recovery=proportion(sum(strayed), len(strayed)) if strayed else None,
        found_after=[(budget, found_within(budget)["mean"]) for budget in sorted({*actions, step_limit})],
    )


def _share(part: float, whole: float) -> float | None:
    """Return part / whole, or None if the whole is 0."""
    return part / whole if whole else None


def _common_value(values: list[T]) -> T | None:
    """Return the value that all have, or None if they differ or there are none."""
    return values[0] if values and values.count(values[0]) == len(values) else None


def _row_order(cell: Cell) -> tuple[object, ...]:
    """Return a row's sort key: group, k, goal prior, shape with perfect trees first, depth, and memory."""
    trees = cell.group or "", cell.k, cell.goal_prior or (), cell.shape != "perfect", cell.shape, cell.depth
    return *trees, Memory.of(cell.memory)
