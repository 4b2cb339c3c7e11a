"""What the chat model's warm-up teaches, and what it must not."""

import math

import pytest
import torch

from agents import load_agent
from agents.decoding.banded import banded_attention
from agents.decoding.decoder import plain_states
from agents.families.loading import load_model
from training.pretrain.walks import Fact, _Walk, lesson
from tree_tasks import Stream, TaskFamily
from tree_tasks.interfaces import INTERFACES


@pytest.fixture(params=["updown", "files", "varied"])
def walks(request, caller, monkeypatch):
    """Lessons, each with the walk that it shows and the targets of each of its replies."""
    chat, seen, found = load_agent(caller).format, [], []
    render = chat.render
    monkeypatch.setattr(chat, "render", lambda walk: seen.append(walk) or render(walk))
    for seed in range(4):
        task = TaskFamily(2, shape="full", branch_probability=0.2).task(seed, 0)
        taught = lesson(chat, task, INTERFACES[request.param], 12, Stream(seed), recall=True)
        replies = []
        for target in taught.targets:
            if not replies or target.position > replies[-1][-1].position + 1:
                replies.append([])
            replies[-1].append(target)
        found.append((taught, seen[-1], replies, render(seen[-1]).turns))
    return found


def test_every_listed_call_is_as_good_unless_the_cue_asks_for_an_earlier_one(walks):
    dead_ends = cued = 0
    for _, walk, replies, turns in walks:
        assert isinstance(walk, _Walk)
        nodes = [0, *(step.node for step in walk.steps)]
        for number, targets in enumerate(replies):
            written, cue = turns[number + 1].move, targets[0].cue
            called = [child in nodes[: number + 1] for child in walk.task.children(nodes[number])]
            weights = [1.0, *(math.exp(cue * each) for each in called or [False] * 3)]
            chance = math.prod(target.shares[token] for target, token in zip(targets, written, strict=True))
            assert chance == pytest.approx(weights[walk.steps[number].move.action] / sum(weights))
            assert cue >= 0
            dead_ends += not called
            cued += cue > 0
    assert min(dead_ends, cued) > 5


def test_the_readers_facts_are_true_where_they_are_read(walks):
    for taught, walk, replies, _ in walks:
        nodes = [0, *(step.node for step in walk.steps)]
        for position, fact, answer in taught.facts:
            turn = next(number for number, targets in enumerate(replies) if position <= targets[-1].position)
            called = [child in nodes[: turn + 1] for child in walk.task.children(nodes[turn])]
            truths = {
                Fact.WAS_CALLED: called,
                Fact.IS_DEAD_END: [not called],
                Fact.ALL_WERE_CALLED: [all(called)],
            }
            assert answer in truths[fact]
        assert len(taught.facts) >= len(replies)


def test_banded_attention_equals_the_stock_one(caller):
    model, ids = (
        load_model(caller).model,
        torch.randint(200, (1, 300), generator=torch.Generator().manual_seed(0)),
    )
    with banded_attention(model):
        assert model.config._attn_implementation == "banded"
        ours = plain_states(model, ids)
    torch.testing.assert_close(ours, plain_states(model, ids), atol=1e-4, rtol=1e-4)
