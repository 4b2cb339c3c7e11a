"""From episode records to rows of results, in little memory."""

from collections import Counter

from agents.evaluation.journal import lifetime_of
from agents.evaluation.schema import Record, Row
from agents.reporting.intervals import proportion
from tree_tasks.game.episode import UNREAD, Outcome
from tree_tasks.game.horizon import Lifetime, survival
from tree_tasks.sources.benchmark import Cell


def cell_of(record: Record) -> Cell:
    task = record["task"]
    return Cell(task["depth"], task["shape"], task["k"], tuple(task["goal_prior"] or ()) or None)


class Tally:
    """One model on one kind of task. Episodes lost to the endpoint count towards no rate."""

    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self.sums: Counter[str] = Counter()
        self.lifetimes: Counter[Lifetime] = Counter()
        self.served_by: set[str] = set()

    def add(self, record: Record) -> None:
        outcome = record["outcome"]
        self.outcomes[outcome] += 1
        self.lifetimes[lifetime_of(record)] += 1
        self.served_by.update(record.get("served_by", ()))
        self.sums.update(prompt_tokens=record["prompt_tokens"], reply_tokens=record["reply_tokens"])
        self.sums.update(cached=record.get("cached_tokens", 0), reasoning=record.get("reasoning_tokens", 0))
        if outcome == Outcome.ENDPOINT_ERROR:
            return
        self.sums.update(dead_ends=record["dead_ends"], ups_at_dead_ends=record["ups_at_dead_ends"])
        if "canonical_replies" in record:
            unreadable = sum(error in UNREAD for error in record["errors"] or ())
            self.sums.update(
                replies=len(record["actions"]), canonical=record["canonical_replies"], unreadable=unreadable
            )
        self.sums["left_early"] += outcome == Outcome.UP_AT_ROOT and record["left_early"]
        if outcome == Outcome.GOAL:
            self.sums.update(actions=len(record["actions"]), dfs_actions=record["dfs_actions"])  # type: ignore[call-overload]

    def row(self, *, horizon: bool = False) -> Row:
        """In the `horizon` benchmark games are cut short, so that success says nothing."""
        sums, episodes = self.sums, self.outcomes.total()
        wins, errors = self.outcomes[Outcome.GOAL], self.outcomes[Outcome.ENDPOINT_ERROR]
        success = proportion(wins, episodes - errors) if episodes > errors and not horizon else None
        curve, lasted = survival(self.lifetimes.elements())
        mistakes = Counter(each.mistake for each in self.lifetimes.elements() if each.mistake)
        row: Row = {
            "episodes": episodes,
            "scored_episodes": episodes - errors,
            "success_rate": success and success["mean"],
            "success_interval": success and [success["low"], success["high"]],
            "success_bounds": None if horizon else [wins / episodes, (wins + errors) / episodes],
            "mean_actions": _share(sums["actions"], wins),
            "mean_dfs_actions": _share(sums["dfs_actions"], wins),
            "dead_ends": sums["dead_ends"],
            "up_after_dead_end": _share(sums["ups_at_dead_ends"], sums["dead_ends"]),
            "outcomes": {
                outcome.value: self.outcomes[outcome]
                for outcome in Outcome
                if horizon or outcome is not Outcome.LEFT_EARLY
            },
            "up_at_root_after_leaving_early": sums["left_early"],
            "prompt_tokens": sums["prompt_tokens"],
            "reply_tokens": sums["reply_tokens"],
            "first_mistakes": dict(sorted(mistakes.items(), key=lambda item: (-item[1], item[0]))),
            "without_mistake": curve,
        }
        if horizon:
            row["horizon"] = lasted if episodes > errors else None
        if self.served_by:
            row["served_by"] = sorted(self.served_by)
            row["cached_tokens"], row["reasoning_tokens"] = sums["cached"], sums["reasoning"]
        return row | (self._replies() if sums["replies"] else {})

    def _replies(self) -> dict[str, float]:
        """For an agent in the chat format."""
        count = self.sums["replies"]
        return {
            "replies": count,
            "unreadable_share": self.sums["unreadable"] / count,
            "not_canonical_share": 1 - self.sums["canonical"] / count,
        }


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
