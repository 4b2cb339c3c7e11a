"""Agents in `transformers serve` and `pipeline`, without this package."""

import ast
import hashlib
import json
import re
from pathlib import Path

import pytest
from openai import OpenAI
from transformers import AutoTokenizer, pipeline

from agents import evaluate, load_agent
from agents.bundled import BUNDLED, BUNDLED_GPT2, SMALL_AGENTS
from hub_cards.cards import model_card
from tests.support.cards import play_card
from tests.support.models import episodes
from tests.support.server import transformers_serve
from tree_tasks import TaskFamily, tool_schemas
from tree_tasks.text.prompts import conversation, sample_episode, with_json_arguments

UP_CALL = {"type": "function", "function": {"name": "up", "arguments": {}}}


@pytest.fixture(scope="module")
def base_url():
    with transformers_serve() as url:
        yield url


def test_a_model_that_drops_calls_is_played_in_plain_turns(base_url, tiny_lm, tmp_path):
    model = tiny_lm("llama", "drops_calls")
    options = {
        "base_url": base_url,
        "tasks": [TaskFamily(1).task(0, 0)] * 3,
        "max_new_tokens": 4,
        "quiet": True,
    }
    results = evaluate(model, tmp_path / "served", **options)
    assert results["models"][model]["prompt"] == "plain"
    assert results["rows"][0]["scored_episodes"] == 3
    assert 0 < results["rows"][0]["reply_tokens"] <= 12
    lines = (tmp_path / "served" / "transcripts.jsonl").read_text().splitlines()
    assert len({json.loads(line)["replies"][0] for line in lines}) == 3  # The model's saved top_k is 1.


@pytest.mark.parametrize(("name", "depth"), [("bundled", 2), ("caller", 1)])
def test_a_served_agent_calls_tools_and_scores_as_it_does_locally(base_url, caller, tmp_path, name, depth):
    model, client = str(BUNDLED) if name == "bundled" else caller, OpenAI(base_url=base_url, api_key="none")
    messages = with_json_arguments(conversation(sample_episode(), plain=False))
    reply = client.chat.completions.create(
        model=model, messages=messages, tools=tool_schemas(3), temperature=0
    )
    (call,) = reply.choices[0].message.tool_calls
    arguments = json.loads(call.function.arguments)
    assert (call.function.name, arguments) in [("up", {}), *(("down", {"child": n}) for n in (1, 2, 3))]

    options = {"depths": [depth], "episodes": 8, "quiet": True}
    served = evaluate(model, tmp_path / "served", base_url=base_url, concurrency=1, **options)
    low, high = evaluate(model, tmp_path / "local", **options)["rows"][0]["success_interval"]
    assert served["models"][model]["prompt"] == "tools"
    assert low <= served["rows"][0]["success_rate"] <= high


def test_pipeline_plays_text_and_chats():
    play = pipeline("text-generation", str(BUNDLED), device="cpu")
    text = "Unknown words: open n17 down(1) dead_end n5"
    assert play(text)[0]["generated_text"] == f"{text} up()"
    assert play([{"role": "user", "content": text}])[0]["generated_text"][-1]["tool_calls"] == [UP_CALL]


@pytest.mark.parametrize("reply", ["n17", "<pad>", "down(2)", "open up()", "x up()"])
def test_no_other_reply_is_taken_for_up(reply):
    tokenizer = AutoTokenizer.from_pretrained(BUNDLED)
    assert tokenizer.parse_response(reply, prefix="open n1")["tool_calls"] != [UP_CALL]


def test_bundled_revisions_still_name_these_weights():
    files = [folder / "model.safetensors" for folder in SMALL_AGENTS.values()]
    files.append(BUNDLED_GPT2 / "overlay.safetensors")
    assert [hashlib.sha256(file.read_bytes()).hexdigest()[:12] for file in files] == [
        "536cf9dcbef4",
        "cb8aea21e0de",
        "e03b8696c82f",
    ]


def test_a_chat_agents_card_plays_by_its_calls(caller):
    played = play_card(model_card(Path(caller)), caller)
    assert played.lines[0].startswith("down(")


def test_a_chat_agents_card_gives_it_the_very_prompt_of_its_training(caller):
    card, chat, game = model_card(Path(caller)), load_agent(caller).format, episodes(1, 1)[0]
    tools, rules = (
        ast.literal_eval(re.search(f"^{name} = (.+)$", card, re.M)[1]) for name in ("tools", "messages")
    )
    messages = [*rules, {"role": "user", "content": f"open {game.observation.name}"}]
    prompt = chat.tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True)
    assert prompt["input_ids"] == chat.render(game).ids


@pytest.mark.parametrize("folder", SMALL_AGENTS.values())
def test_a_bundled_card_is_todays(folder):
    assert (folder / "README.md").read_text() == model_card(folder)
