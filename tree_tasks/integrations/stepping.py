"""One step of an environment whose agent keeps its own chat."""

from tree_tasks.game.episode import Episode
from tree_tasks.game.memory import ALL
from tree_tasks.game.moves import Move
from tree_tasks.text.prompts import compact_transcript, result_text


def step_and_observe(episode: Episode, move: Move | int) -> str:
    """Play a move and any others of its reply, and return their results, one to a line.

    Under a limited memory it returns all the shown turns, so that the agent needs to keep nothing.
    """
    first = len(episode.steps)
    episode.step(move)
    if episode.memory.kind != ALL:
        return compact_transcript(episode)
    return "\n".join(result_text(episode, turn) for turn in range(first, len(episode.steps)))
