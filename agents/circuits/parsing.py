"""Reading a transcript that a user has typed, so that a lab can probe its last decision."""

import re
from collections.abc import Callable, Sequence
from itertools import count

from tree_tasks import UP, Episode, InputError, Task, task_from_record
from tree_tasks.game.moves import DEAD_END, OPEN
from tree_tasks.storage.files import JsonObject


def parse_transcript(text: str, calls: Sequence[str], new_game: Callable[[Task], Episode]) -> Episode:
    """Return the episode that a user's transcript shows, such as `open n17 down(2) dead_end n42`.

    `calls` has the text of each action. Nodes that it never shows become leaves, and one of them the goal. It
    refuses a transcript that is malformed, contradicts itself, or has a losing move.
    """
    parts = re.split(f"({'|'.join(map(re.escape, calls))})", text)
    observations = [part.split() for part in parts[::2]]
    actions = list(map(calls.index, parts[1::2]))
    path: tuple[int, ...] = ()
    seen: dict[tuple[int, ...], list[str]] = {}  # Each node's status and name, by the moves down to it.
    for action, words in zip([UP, *actions], observations, strict=True):
        if len(words) != 2 or words[0] not in (OPEN, DEAD_END):
            raise InputError(
                f"{' '.join(words)!r} stands where an observation should; a transcript goes like "
                f"'open n17 {calls[1]} dead_end n42', and ends before a decision."
            )
        path = path[:-1] if action == UP else (*path, action)
        seen.setdefault(path, words)

    spare_names = (name for name in map("n{}".format, count()) if name not in text)
    unseen = []

    def record_of(path: tuple[int, ...]) -> JsonObject:
        """Return the record of the subtree that these moves down lead to."""
        if path not in seen:
            unseen.append(next(spare_names))
            return {"name": unseen[-1]}
        status, name = seen[path]
        moves_down = range(1, len(calls)) if status == OPEN else ()
        return {"name": name, "children": [record_of((*path, action)) for action in moves_down]}

    tree = record_of(())
    if not unseen:
        raise InputError("the transcript leaves no place for the goal.")
    episode = new_game(task_from_record({"tree": tree, "goal": unseen[-1]}))
    for action, words in zip(actions, observations[1:], strict=True):
        episode.step(action)
        if episode.outcome:
            raise InputError(f"the transcript goes on after a move that loses: {episode.outcome}.")
        if [episode.status(episode.node), episode.task.names[episode.node]] != words:
            raise InputError(f"the transcript has {' '.join(words)!r} where it had {episode.observation}.")
    return episode
