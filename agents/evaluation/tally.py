"""From episode records to rows of results, in little memory."""

from collections import Counter

from agents.evaluation.finding import FindingTally
from agents.evaluation.played import Played
from agents.evaluation.schema import Measures
from agents.reporting.intervals import proportion
from tree_tasks.game.horizon import Lifetime, survival
from tree_tasks.game.moves import UNREAD, UNSCORED, UP, Outcome
from tree_tasks.game.searchers import dfs_actions
from tree_tasks.game.situations import Situation


class Tally:
    """One model on one kind of task. Episodes that were not the model's to lose count towards no rate."""

    def __init__(self) -> None:
        self.outcomes: Counter[str] = Counter()
        self.sums: Counter[str] = Counter()
        self.lifetimes: Counter[Lifetime] = Counter()
        self.served_by: set[str] = set()
        self.limits_met: set[int] = set()
        self.dfs_actions = 0.0
        self.finding = FindingTally()

    def add(self, played: Played) -> None:
        record = played.record
        outcome = played.outcome
        sums = self.sums
        self.outcomes[outcome] += 1
        self.lifetimes[played.lifetime] += 1
        self.served_by.update(record.get("served_by", ()))
        sums.update(prompt_tokens=record["prompt_tokens"], reply_tokens=record["reply_tokens"])
        sums.update(cached=record.get("cached_tokens", 0), reasoning=record.get("reasoning_tokens", 0))
        if outcome in UNSCORED:
            return
        if played.task.query:
            self.finding.add(played)
        moves = Counter((situation, action == UP) for situation, action in played.decisions())
        sums["ups_at_dead_ends"] += moves[Situation.DEAD_END, True]
        sums["dead_ends"] += moves[Situation.DEAD_END, True] + moves[Situation.DEAD_END, False]
        if "canonical_replies" in record:
            sums["replies"] += len(played.steps)
            sums["canonical"] += record["canonical_replies"]
            sums["unreadable"] += sum(step.error in UNREAD for step in played.steps)
        if outcome is Outcome.UP_AT_ROOT:
            earlier = list(played.decisions())[:-1]
            sums["left_early"] += any(action == UP and not situation.goes_up for situation, action in earlier)
        if outcome is Outcome.STEP_LIMIT:
            self.limits_met.add(len(played.steps))
        if outcome is Outcome.GOAL:
            sums["actions"] += len(played.steps)
            self.dfs_actions += dfs_actions(played.task)

    def row(self, *, horizon: bool = False) -> Measures:
        """In the `horizon` benchmark episodes end early, so that success says nothing."""
        sums = self.sums
        episodes = self.outcomes.total()
        wins = self.outcomes[Outcome.GOAL]
        errors = sum(self.outcomes[outcome] for outcome in UNSCORED)
        success = proportion(wins, episodes - errors) if episodes > errors and not horizon else None
        curve, lasted = survival(self.lifetimes.elements()) if episodes > errors else (None, None)
        mistakes = Counter(each.mistake for each in self.lifetimes.elements() if each.mistake)
        row: Measures = {
            "episodes": episodes,
            "scored_episodes": episodes - errors,
            "success_rate": success["mean"] if success else None,
            "success_interval": [success["low"], success["high"]] if success else None,
            "success_bounds": None if horizon else [wins / episodes, (wins + errors) / episodes],
            "mean_actions": _share(sums["actions"], wins),
            "mean_dfs_actions": _share(self.dfs_actions, wins),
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
            row["horizon"] = lasted
        if self.served_by:
            row["served_by"] = sorted(self.served_by)
            row["cached_tokens"], row["reasoning_tokens"] = sums["cached"], sums["reasoning"]
        if replies := sums["replies"]:  # Only an agent in the chat format has canonical ones.
            row["replies"] = replies
            row["unreadable_share"] = sums["unreadable"] / replies
            row["not_canonical_share"] = 1 - sums["canonical"] / replies
        return row


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
