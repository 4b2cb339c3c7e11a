"""Saved agents were trained on these very prompts, so they never change."""

import json
from pathlib import Path

import tree_tasks
from agents import load_agent
from tree_tasks import Episode, Move, Outcome, TaskFamily


def test_a_game_is_shown_as_it_always_was():
    game = Episode(TaskFamily(2).task(0, 0), lenient=True)
    for move in (0, 2, 1, 1, 0, Move(None, Outcome.UNREADABLE_REPLY, "Hm.")):
        game.step(move)
    models = {"chat-run": {}, "chat-start": {"examples": 2}, "single-token-start": {"examples": 1}}
    shown = {
        "rules": [tree_tasks.rules_text(3), tree_tasks.rules_text(5, lenient=True)],
        "tools": tree_tasks.tool_schemas(3),
        "chat": tree_tasks.chat_messages(game),
        "plain": tree_tasks.chat_messages(game, plain=True),
        "compact": tree_tasks.compact_transcript(game),
        "first_prompts": {
            name: load_agent(Path(__file__).parent / "samples" / name, **options).first_prompt(
                Episode(game.task)
            )
            for name, options in models.items()
        },
    }
    released = Path(__file__).with_name("prompts.json").read_text()
    # A slip's reminder names the tools. It is part of the lenient rules, under which no agent was trained.
    assert shown == json.loads(
        released.replace("no tool call.", "no tool call; reply with a call of down or up.")
    )
