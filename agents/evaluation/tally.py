"""From episode records to rows of results, in constant memory."""

from collections import Counter

from agents.evaluation.schema import Record, Row
from agents.reporting.intervals import proportion
from tree_tasks.benchmark import Cell
from tree_tasks.rules import UNREAD, Outcome


def cell_of(record: Record) -> Cell:
    task = record["task"]
    return Cell(task["depth"], task["shape"], task["k"], tuple(task["goal_prior"] or ()) or None)


class Tally:
    """One model on one kind of task. Episodes lost to the endpoint count towards no rate."""

    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self.sums: Counter[str] = Counter()

    def add(self, record: Record) -> None:
        outcome = record["outcome"]
        self.outcomes[outcome] += 1
        self.sums.update(prompt_tokens=record["prompt_tokens"], reply_tokens=record["reply_tokens"])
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

    def row(self) -> Row:
        sums, episodes = self.sums, self.outcomes.total()
        wins, errors = self.outcomes[Outcome.GOAL], self.outcomes[Outcome.ENDPOINT_ERROR]
        success = proportion(wins, episodes - errors) if episodes > errors else None
        return {
            "episodes": episodes,
            "scored_episodes": episodes - errors,
            "success_rate": success and success["mean"],
            "success_interval": success and [success["low"], success["high"]],
            "success_bounds": [wins / episodes, (wins + errors) / episodes],
            "mean_actions": _share(sums["actions"], wins),
            "mean_dfs_actions": _share(sums["dfs_actions"], wins),
            "dead_ends": sums["dead_ends"],
            "up_after_dead_end": _share(sums["ups_at_dead_ends"], sums["dead_ends"]),
            "outcomes": {outcome.value: self.outcomes[outcome] for outcome in Outcome},
            "up_at_root_after_leaving_early": sums["left_early"],
            "prompt_tokens": sums["prompt_tokens"],
            "reply_tokens": sums["reply_tokens"],
        } | (self._replies() if sums["replies"] else {})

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
