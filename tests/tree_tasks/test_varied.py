"""The family of interfaces, and the held-out ones that it must not touch."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agents import evaluate, read_episodes
from tree_tasks import (
    Episode,
    InputError,
    Stream,
    TaskFamily,
    compact_transcript,
    randomized_dfs,
    task_from_record,
)
from tree_tasks.interfaces import HELD_OUT
from tree_tasks.interfaces.loading import _check_episode
from tree_tasks.interfaces.scripted import PRODUCTS
from tree_tasks.interfaces.varied import drawn_interface
from tree_tasks.interfaces.vocabulary import words
from tree_tasks.text.prompts import move_text
from tree_tasks.text.replies import read_reply

DRAWN = [drawn_interface(Stream(number)) for number in range(3000)]


def tool_names(interface):
    return {tool["function"]["name"] for tool in interface.tools(3)}


def sentences(interface):
    texts = [
        interface.rules(3, False, False),
        *re.findall(r"'description': (.*?)[,}]", str(interface.tools(3))),
    ]
    texts += [getattr(interface, name, "") for name in ("inner", "dead_end", "goal", "request")]
    parts = (part.strip("'\" ") for text in texts for part in re.split(r"[.\n]", text))
    return {part for part in parts if len(part.split()) > 1}


@given(st.integers(0, 10**6), st.sampled_from(["perfect", "ragged"]))
def test_a_drawn_interface_can_be_played_from_its_text(index, shape):
    episode = Episode(TaskFamily(2, shape=shape).task(0, index), interface="varied")
    _check_episode(episode)
    assert episode.reward == 1
    assert not re.search(r"\bn\d+\b|\$|\n\n", compact_transcript(episode))


def test_a_task_always_draws_the_same_interface_and_another_task_another():
    def first(index):
        return compact_transcript(Episode(TaskFamily(1).task(0, index), interface="varied"))

    assert [first(index) for index in range(50)] == [first(index) for index in range(50)]
    assert len({(each.entry, each.separator, each.inner) for each in DRAWN}) > 2900
    assert len({each.leave for each in DRAWN if isinstance(each.leave, str)}) > 500


@pytest.mark.parametrize("interface", HELD_OUT, ids=lambda each: each.name)
def test_the_family_shares_no_tool_listing_or_sentence_with_a_held_out_interface(interface):
    assert not tool_names(interface) & {*words(), *(name for each in DRAWN for name in tool_names(each))}
    assert not sentences(interface) & {part for each in DRAWN for part in sentences(each)}
    assert getattr(interface, "entry", None) not in {each.entry for each in DRAWN}
    assert not set(words()) & set(words(held_out=True))


@pytest.mark.parametrize("interface", [*PRODUCTS, *DRAWN[:20]], ids=lambda each: each.name)
def test_an_entry_that_is_called_like_the_way_up_can_be_entered(interface):
    names = [str(interface.leave), "a, b", "$here"]
    tree = {
        "name": "top",
        "children": [{"name": name, "children": [{"name": "x"}, {"name": "y"}]} for name in names],
    }
    episode = Episode(task_from_record({"tree": tree, "goal": "$here/y"}), interface=interface)
    while episode.outcome is None:
        view, action = episode.view(), randomized_dfs(episode)
        episode.step(action)
        assert read_reply(move_text(episode, -1), episode.interface, view).action == action


def test_transfer_plays_the_same_trees_in_all_seven(tmp_path):
    rows = evaluate("dfs", tmp_path, benchmark="transfer", quiet=True)["rows"]
    assert sorted(row["interface"] for row in rows) == sorted(each.name for each in HELD_OUT)
    assert {(row["benchmark"], row["episodes"], row["depth"], row["success_rate"]) for row in rows} == {
        ("transfer-v1", 100, 2, 1)
    }
    assert {row["trees_fingerprint"] for row in rows} == {"23a678e7927f634e"}
    assert all(
        ("<h1>" in each.transcript) == (each.task.group == "website") for each in read_episodes(tmp_path)
    )
    for model, options, message in (
        ("bundled", {}, "reads only"),
        ("dfs", {"interface": "files"}, "leave out interface"),
    ):
        with pytest.raises(InputError, match=message):
            evaluate(model, tmp_path / "other", benchmark="transfer", **options)
