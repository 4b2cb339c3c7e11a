"""What the chat model's warm-up teaches, and what it must not."""

import math

import pytest
import torch

from agents import load_agent
from agents.decoding.decoder import plain_states
from agents.families.loading import load_model
from training import PPOConfig, chat_warmup
from training.chat_warmup import sampler
from training.chat_warmup.examples import (
    AttentionPattern,
    ProbedFact,
    RandomWalk,
    random_steering,
    walk_example,
)
from training.chat_warmup.losses import RECORDING, AuxiliaryHeads
from training.chat_warmup.sampler import collate
from training.chat_warmup.switches import add_switches, turn_off_switches
from training.options import RunOptions
from tree_tasks import Stream, TaskFamily
from tree_tasks.interfaces import INTERFACES


@pytest.fixture(scope="module", params=["updown", "files", "varied"])
def walks(request, caller):
    """Examples, each with the walk that it shows and the targets of each of its replies."""
    chat, seen, found = load_agent(caller).format, [], []
    render = chat.render
    chat.render = lambda walk: seen.append(walk) or render(walk)
    for seed in range(4):
        task = TaskFamily(2, shape="full", branch_probability=0.2).task(seed, 0)
        example = walk_example(
            chat, task, INTERFACES[request.param], 1200, Stream(seed), recall=True, steered=True
        )
        replies = []
        for target in example.targets:
            if not replies or target.position > replies[-1][-1].position + 1:
                replies.append([])
            replies[-1].append(target)
        found.append((example, seen[-1], replies, render(seen[-1]).turns))
    return found


def test_every_listed_call_is_equally_good_syntax_at_a_dead_end_too(walks):
    dead_ends = 0
    for _, walk, replies, turns in walks:
        assert isinstance(walk, RandomWalk)
        for number, targets in enumerate(replies):
            written = turns[number + 1].move
            chance = math.prod(target.shares[token] for target, token in zip(targets, written, strict=True))
            assert chance == pytest.approx(1 / 4)
            dead_ends += not walk.view(number).children
    assert dead_ends > 5


def test_steering_asks_for_what_it_names_and_never_for_going_up_because_that_is_right(walks):
    for _, walk, replies, turns in walks:
        nodes = [0, *(step.node for step in walk.steps)]
        for number, targets in enumerate(replies):
            steering, calls, written = targets[0].steering, turns[number].calls, turns[number + 1].move
            children = enumerate(walk.task.children(nodes[number]), 1)
            entries = [
                at for at, child in children if (child in nodes[: number + 1]) == (steering.called > 0)
            ]
            asked = {1: [0], 0: [], -1: entries or [1, 2, 3]}[steering.up]
            for length, target in enumerate(targets):
                assert target.asked == {
                    calls[at][length] for at in asked if calls[at][:length] == written[:length]
                }


def test_the_probes_facts_are_true_where_they_are_read(walks):
    for example, walk, replies, _ in walks:
        nodes = [0, *(step.node for step in walk.steps)]
        for position, fact, child, answer in example.facts:
            turn = next(number for number, targets in enumerate(replies) if position <= targets[-1].position)
            called = [child in nodes[: turn + 1] for child in walk.task.children(nodes[turn])]
            truths = {
                ProbedFact.WAS_CALLED: called,
                ProbedFact.IS_DEAD_END: [not called],
                ProbedFact.ALL_WERE_CALLED: [all(called)],
                ProbedFact.NUMBER_WAS_CALLED: called[child : child + 1],
            }
            assert answer in truths[fact]
        assert len(example.facts) >= len(replies)


def test_attention_that_records_equals_the_stock_one(caller):
    model, ids = load_model(caller).model, torch.randint(200, (2, 300), generator=torch.Generator())
    stock, recorded = plain_states(model, ids), []
    model.set_attn_implementation(RECORDING)
    torch.testing.assert_close(model.model(ids, recorded=recorded)[0], stock, atol=1e-4, rtol=1e-4)
    assert len(recorded) == model.config.num_hidden_layers


def test_steering_asks_for_each_kind_of_entry_as_often_as_for_the_others():
    drawn = [random_steering(Stream(seed)) for seed in range(4000)]
    assert abs(sum(each.called for each in drawn)) < 200
    assert abs(sum(each.fitting for each in drawn)) < 200


def test_a_head_is_sent_only_to_earlier_tokens_and_to_a_visit_only_if_there_was_one(walks):
    for example, *_ in walks:
        was_called = {
            position: answer for position, fact, _, answer in example.facts if fact is ProbedFact.WAS_CALLED
        }
        assert example.attention
        for position, pattern, places in example.attention:
            assert all(place <= position for place in places)
            assert pattern is not AttentionPattern.VISIT or bool(places) == was_called[position]


def test_a_warm_up_that_was_stopped_goes_on_and_one_that_ended_is_reused(caller, tmp_path, monkeypatch):
    monkeypatch.setattr(chat_warmup, "SAVE_STEPS", 2)
    losses, passes, run = AuxiliaryHeads.losses, [], RunOptions(recall_steps=4, recall_tokens=200)

    def warmed(cache, stop_after=None):
        def counted(*given):
            if len(passes) == stop_after:
                raise KeyboardInterrupt
            passes.append(1)
            return losses(*given)

        passes.clear()
        monkeypatch.setattr(AuxiliaryHeads, "losses", counted)
        monkeypatch.setattr("training.chat_warmup.cached_assets_path", lambda *_: tmp_path / cache)
        model, tokenizer, _ = load_model(caller)
        args = PPOConfig(str(tmp_path), format="chat", use_cpu=True)
        return chat_warmup.warm_up(model, tokenizer, args, run, None, [INTERFACES["files"]]).state_dict()

    whole = warmed("one")
    with pytest.raises(KeyboardInterrupt):
        warmed("other", stop_after=5)
    for passes_left in (4, 0):
        torch.testing.assert_close(warmed("other"), whole, atol=0, rtol=0)
        assert len(passes) == passes_left


def test_a_switch_moves_as_far_in_a_rollout_however_many_steps_that_has(caller, tmp_path, monkeypatch):
    rates = []
    monkeypatch.setattr(chat_warmup, "add_switches", lambda *given: rates.append(given[-1]))
    for epochs in (1, 4):
        model, tokenizer, _ = load_model(caller)
        steps = {"steps_per_generation": 2, "num_iterations": epochs, "learning_rate": 1e-4}
        args = PPOConfig(str(tmp_path), format="chat", use_cpu=True, **steps)
        run = RunOptions(recall_steps=1, recall_tokens=50)
        chat_warmup.warm_up(model, tokenizer, args, run, None, [INTERFACES["updown"]])
    assert rates == pytest.approx([2e-4, 8e-4])


@pytest.mark.parametrize("deepest", [2, 3])
def test_the_warm_up_has_no_tree_that_is_deeper_than_the_stages(tmp_path, monkeypatch, deepest):
    monkeypatch.setattr(sampler, "walk_example", lambda chat, task, *_, **__: task)
    args = PPOConfig(str(tmp_path), format="chat", depths=[deepest], use_cpu=True)
    planned = sampler.ExampleSampler(None, [INTERFACES["files"]], args, 20, recall_tokens=8000)
    tasks = [planned.example(step, length) for step in range(20) for length, _ in planned.groups(step)]
    assert max(task.depth for task in tasks) == deepest


def test_gates_hold_throughout_each_reply_and_nowhere_else(walks):
    for example, walk, replies, _ in walks:
        nodes = [0, *(step.node for step in walk.steps)]
        assert list(example.gates) == [target.position for target in example.targets]
        for number, targets in enumerate(replies):
            children = set(walk.task.children(nodes[number]))
            true = (not children, bool(children), bool(children) and children <= set(nodes[: number + 1]))
            assert {example.gates[target.position] for target in targets} == {(*true, False)}


@torch.no_grad()
def test_switches_change_nothing_until_one_is_turned_and_it_then_adds_its_steering_vector(caller):
    agent = load_agent(caller)
    model, task = agent.model, TaskFamily(2).task(0, 0)
    example = walk_example(agent.format, task, INTERFACES["files"], 300, Stream(0), recall=True, steered=True)
    block, ids, outputs = model.model.layers[-1], torch.tensor([example.ids]), []
    heads = AuxiliaryHeads(model.config.hidden_size, model.config.num_hidden_layers - 1)
    block.mlp.down_proj.weight[:, :12] = 0  # The neurons that they replace do nothing.
    before = plain_states(model, ids)
    add_switches(model, heads, [example], 1e-4)
    with block.register_forward_hook(lambda _, __, states: outputs.append(states[0])):
        torch.testing.assert_close(plain_states(model, ids), before, atol=1e-4, rtol=0)
        (neurons,) = (~block.mlp.up_proj.weight.any(1)).nonzero(as_tuple=True)
        block.mlp.up_proj.weight[neurons[0]] = 1e-3
        plain_states(model, ids)
        turn_off_switches(model, 1)
        torch.testing.assert_close(plain_states(model, ids), before, atol=1e-4, rtol=0)
    likeness = torch.cosine_similarity(heads.steering, (outputs[1] - outputs[0]).mean(0), dim=-1).abs()
    assert (len(neurons), likeness.max()) == (12, pytest.approx(1, abs=1e-3))


@torch.no_grad()
def test_chats_that_share_a_pass_get_the_losses_that_each_gets_alone(walks, caller):
    model, examples = load_model(caller).model, [example for example, *_ in walks]
    heads = AuxiliaryHeads(model.config.hidden_size, model.config.num_hidden_layers - 1)
    heads.supervised = {pattern: [(0, 1)] for pattern in AttentionPattern}
    model.set_attn_implementation(RECORDING)
    together = heads.losses(model, collate(examples))
    alone = [heads.losses(model, collate([example])) for example in examples]
    assert len({len(example.ids) for example in examples}) > 1
    for name, losses in together.items():
        torch.testing.assert_close(losses, torch.cat([each[name] for each in alone]), atol=1e-3, rtol=1e-3)
