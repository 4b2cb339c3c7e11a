"""The measures for tasks with queries, which ask how directly the goal was found."""

from bisect import bisect_right
from itertools import pairwise

from agents.evaluation.played import Played
from agents.evaluation.schema import Finding
from agents.reporting.intervals import mean_of_shares, proportion, wilson
from tree_tasks.game.moves import Outcome
from tree_tasks.game.searchers import path_efficiency

BUDGETS = (5, 10, 20, 40, 100, 1000)


def first_choices(played: Played) -> list[bool]:
    """At each fork on the way to the goal that the agent moved from, whether its first move was right."""
    path = played.task.path_to(played.task.goal)
    onward = {node: child for node, child in pairwise(path) if played.task.count(node) > 1}
    return [
        onward.pop(node) == reached
        for node, reached in pairwise([0, *played.record["nodes"]])
        if node in onward
    ]


class FindingTally:
    def __init__(self) -> None:
        self._efficiencies: list[float] = []
        self._actions_to_goal: list[int] = []
        self._choices = self._right_choices = self._choosers = 0
        self._strayed = self._recovered = 0

    def add(self, played: Played) -> None:
        is_found = played.outcome is Outcome.GOAL
        choices = first_choices(played)
        self._efficiencies.append(path_efficiency(played.task, len(played.steps), played.outcome))
        if is_found:
            self._actions_to_goal.append(len(played.steps))
        self._choices += len(choices)
        self._right_choices += sum(choices)
        self._choosers += bool(choices)
        self._strayed += not all(choices)
        self._recovered += is_found and not all(choices)

    def measures(self, step_limit: int) -> Finding | None:
        if not (episodes := len(self._efficiencies)):
            return None
        actions = sorted(self._actions_to_goal)
        budgets = [*(budget for budget in BUDGETS if budget < step_limit), step_limit]
        first_choice = None
        if self._choices:  # One episode's choices are not independent, so each episode counts as one trial.
            first_choice = wilson(self._right_choices / self._choices, self._choosers)
        return Finding(
            spl=mean_of_shares(self._efficiencies),
            success_within={str(each): proportion(bisect_right(actions, each), episodes) for each in budgets},
            first_choice=first_choice,
            recovery=proportion(self._recovered, self._strayed) if self._strayed else None,
            found_after=[
                (each, bisect_right(actions, each) / episodes) for each in sorted({*actions, step_limit})
            ],
        )
