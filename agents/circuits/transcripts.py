"""Reading a user's own transcript, such as `open n17 down(2) dead_end n42`, back into an episode."""

import re
from collections.abc import Sequence
from itertools import count

from tree_tasks.errors import InputError
from tree_tasks.game.episode import Episode
from tree_tasks.game.moves import DEAD_END, OPEN, UP
from tree_tasks.game.variants import Environment
from tree_tasks.sources.records import Node, task_from_record


def episode_of(text: str, calls: Sequence[str], environment: Environment) -> Episode:
    """`calls` has the text of each action. Nodes that the transcript never shows become leaves."""
    parts = re.split(f"({'|'.join(map(re.escape, calls))})", text)
    seen = [part.split() for part in parts[::2]]
    actions = list(map(calls.index, parts[1::2]))
    for words in seen:
        if len(words) != 2 or words[0] not in (OPEN, DEAD_END):
            raise InputError(
                f"{' '.join(words)!r} stands where an observation should; a transcript goes like "
                f"'open n17 {calls[1]} dead_end n42', and ends before a decision."
            )
    shown = {name for _, name in seen}
    spare_names = (name for number in count() if (name := f"n{number}") not in shown)
    path = [Node(name="", children=[])]
    unseen = list[Node]()
    for action, (status, name) in zip([None, *actions], seen, strict=True):
        if action == UP and len(path) > 1:
            path.pop()
        elif action and path[-1]["children"]:
            path.append(path[-1]["children"][action - 1])
        if not path[-1]["name"]:
            path[-1]["name"] = name
            path[-1]["children"] = [Node(name="", children=[]) for _ in calls[1:] if status == OPEN]
            unseen += path[-1]["children"]
    if not (unseen := [node for node in unseen if not node["name"]]):
        raise InputError("the transcript leaves no place for the goal.")
    for node in unseen:
        node["name"] = next(spare_names)

    episode = environment(task_from_record({"tree": path[0], "goal": unseen[-1]["name"]}))
    for action, words in zip(actions, seen[1:], strict=True):
        episode.step(action)
        if episode.outcome:
            raise InputError(f"the transcript goes on after a move that loses: {episode.outcome}.")
        if [episode.status(episode.node), episode.task.names[episode.node]] != words:
            raise InputError(f"the transcript has {' '.join(words)!r} where it had {episode.observation}.")
    return episode
