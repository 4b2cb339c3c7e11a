"""What games would cost with a model that searches perfectly. Nothing is loaded, and nothing is sent."""

import json
from collections.abc import Iterable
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


def perfect_cost(games: Iterable[Episode], briefing: Briefing) -> Cost:
    """Every request holds the whole chat so far, so a game's cost grows with the square of its length."""
    cost, interface = (
        Cost(games=0, requests=0, prompt_tokens=0, reply_tokens=0, dearest_game=0),
        briefing.interface,
    )
    for game in games:
        opening = [each["content"] for each in conversation(game, plain=False, briefing=briefing)]
        chat, read, written = _tokens(json.dumps([opening, interface.tools(game.task.k)])), 0, 0
        while game.outcome is None:
            game.step(randomized_dfs(game))
            reply = CALL_MARKUP + _tokens(move_text(game, -1, interface))
            read, written = read + chat, written + reply
            chat += reply + RESULT_MARKUP + _tokens(result_text(game, -1, interface))
        cost["games"] += 1
        cost["requests"] += len(game.steps)
        cost["prompt_tokens"] += read
        cost["reply_tokens"] += written
        cost["dearest_game"] = max(cost["dearest_game"], read + written)
    return cost


def cost_text(name: str, cost: Cost) -> str:
    return (
        "Games for {name} to play: {games:,}. Searching perfectly, it would make {requests:,} requests, with "
        "about {prompt_tokens:,} prompt tokens and {reply_tokens:,} reply tokens, and its reasoning on top. "
        "The dearest game would take {dearest_game:,}."
    ).format(name=name, **cost)


def _tokens(text: str) -> int:
    return round(len(text) / CHARACTERS_PER_TOKEN)
