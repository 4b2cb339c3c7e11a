"""What games would cost with a model that searches perfectly. Nothing is loaded, and nothing is sent."""

import json
from collections.abc import Iterable
from functools import cache
from itertools import groupby
from typing import TypedDict

from tree_tasks.game.episode import Episode
from tree_tasks.game.searchers import randomized_dfs
from tree_tasks.text.messages import move_text, result_text
from tree_tasks.text.prompts import Briefing, conversation

CHARACTERS_PER_TOKEN = 3.5
CALL_MARKUP, RESULT_MARKUP = 22, 14
"""The tokens that a template puts around a call in JSON, and around its result."""


class Cost(TypedDict):
    games: int
    requests: int
    prompt_tokens: int
    reply_tokens: int
    dearest_game: int
    """Its prompt and reply tokens together."""


def perfect_cost(episodes: Iterable[Episode], briefing: Briefing) -> Cost:
    """Every request holds the whole chat so far, so an episode's cost grows with the square of its length."""
    cost = Cost(games=0, requests=0, prompt_tokens=0, reply_tokens=0, dearest_game=0)
    for _, on_one_tree in groupby(episodes, key=lambda episode: episode.task.tree_id):
        turns: dict[tuple[int, int], tuple[int, int]] = {}
        for episode in on_one_tree:
            read, written = _play(episode, briefing, turns)
            cost["games"] += 1
            cost["requests"] += len(episode.steps)
            cost["prompt_tokens"] += read
            cost["reply_tokens"] += written
            cost["dearest_game"] = max(cost["dearest_game"], read + written)
    return cost


def _play(
    episode: Episode, briefing: Briefing, turns: dict[tuple[int, int], tuple[int, int]]
) -> tuple[int, int]:
    """The tokens read and written. `turns` keeps those of the call and the result along each edge."""
    opening = [message["content"] for message in conversation(episode, plain=False, briefing=briefing)]
    chat = _tokens(json.dumps([opening, episode.interface.tools(episode.task.k)]))
    result_at = cache(lambda node: RESULT_MARKUP + _tokens(result_text(episode, -1)))
    read = written = 0
    while episode.outcome is None:
        start = episode.node
        episode.step(randomized_dfs(episode))
        if (edge := (start, episode.node)) not in turns:
            turns[edge] = CALL_MARKUP + _tokens(move_text(episode, -1)), result_at(episode.node)
        reply, result = turns[edge]
        read += chat
        written += reply
        chat += reply + result
    return read, written


def cost_text(name: str, cost: Cost, *, queries: bool = False) -> str:
    how = "Searching with no help from the queries" if queries else "Searching perfectly"
    return (
        "Games for {name} to play: {games:,}. {how}, it would make {requests:,} requests, with "
        "about {prompt_tokens:,} prompt tokens and {reply_tokens:,} reply tokens, and its reasoning on top. "
        "The dearest game would take {dearest_game:,}."
    ).format(name=name, how=how, **cost)


def _tokens(text: str) -> int:
    return round(len(text) / CHARACTERS_PER_TOKEN)
