"""What a model that was not trained on the task is told, and the check that it gets to see it."""

from collections.abc import Callable
from functools import cache
from typing import Any

from tree_tasks.rules import Episode
from tree_tasks.searchers import randomized_dfs
from tree_tasks.streams import Stream
from tree_tasks.tasks import NAME_POOL, TaskFamily
from tree_tasks.text import Message, chat_messages, compact_transcript, rules_text

_MARKER = " ".join(str(number) for number in range(40))


@cache
def instructions(k: int, lenient: bool, examples: int, environment: Any) -> str:
    """The rules, then games played by randomized DFS on trees from the train split."""
    parts = [f"{rules_text(k, lenient=lenient)} {environment.extra_rules}".strip()]
    for index in range(examples):
        family = TaskFamily(2 - index % 2, k, "full", name_pool=max(NAME_POOL, k * k + k + 1))
        episode = environment(family.task(0, index, "train"), Stream("example", index))
        while episode.outcome is None:
            episode.step(randomized_dfs(episode))
        parts.append(f"Example game: {compact_transcript(episode)}")
    return "\n\n".join(parts)


def base_preamble(k: int, lenient: bool = False, examples: int = 0, environment: Any = Episode) -> str:
    """What comes before the compact transcript for a model with no chat template."""
    return f"{instructions(k, lenient, examples, environment)}\n\nGame:"


def conversation(episode: Episode, *, plain: bool, examples: int = 0) -> list[Message]:
    """The chat with the rules in front: as a system message or, for `plain` turns, in the first."""
    environment: Any = type(episode)
    rules = instructions(episode.task.k, episode.lenient, examples, environment)
    first, *rest = chat_messages(episode, plain=plain)
    if not plain:
        return [{"role": "system", "content": rules}, first, *rest]
    how = "Reply with just your call, such as down(1) or up()."
    return [{"role": "user", "content": f"{rules}\n{how}\n\n{first['content']}"}, *rest]


def sample_episode() -> Episode:
    """A game two moves in, for trying out templates."""
    episode = Episode(TaskFamily(3).task(0, 0, "train"))
    episode.step(1)
    episode.step(2)
    return episode


def dropped_parts(size: Callable[[list[Message]], int], *, plain: bool) -> list[str]:
    """The parts of a chat that never reach the model.

    `size` measures a rendered chat. A part that is shown makes it larger when it is lengthened,
    which can be seen even through an endpoint that reports nothing but token counts.
    """

    def lengthened(index: int) -> list[Message]:
        messages = conversation(sample_episode(), plain=plain)
        target: Any = messages[index]
        if "tool_calls" in target:
            target["tool_calls"][0]["function"]["arguments"]["child"] = int("1234567890" * 4)
        else:
            target["content"] += _MARKER
        return messages

    whole = size(conversation(sample_episode(), plain=plain))
    parts = {"rules": 0, "calls": -4, "results": -3}
    return [part for part, index in parts.items() if size(lengthened(index)) <= whole]


def fallback_note(reason: str) -> str:
    return f"The chat template {reason}, so the game is played in plain turns."
