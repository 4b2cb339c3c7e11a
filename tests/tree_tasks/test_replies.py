import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.scripted import FORMATS, hermes
from tree_tasks import Outcome, parse_reply

ONE, THREE = hermes("down", {"child": 1}), hermes("down", {"child": 3})


@pytest.mark.parametrize("style", FORMATS)
@pytest.mark.parametrize("action", [0, 1, 12])
def test_every_format_round_trips(style, action):
    call = ("down", {"child": action}) if action else ("up", {})
    assert parse_reply(FORMATS[style](*call), 12).action == action


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("That was a leaf.\nup()", 0),
        ("**`down( child = 3 )`**", 3),
        ("down(2) failed, hence down(3)", 3),
        (ONE.removesuffix("</tool_call>"), 1),
        (THREE + ONE, 3),
        (f"down(2) is spent. {THREE} After that, up().", 3),
        (f"Why not {ONE}? No.</think>{THREE}", 3),
        (hermes("down", '{"child": 3}'), 3),
        (hermes("down", {"child": "3"}), 3),
        ("{'name': 'down', 'arguments': {'child': 3}}", 3),
        ('{"type": "function", "function": {"name": "down", "arguments": {"child": 3}}}', 3),
        ('[TOOL_CALLS] [{"name": "up", "arguments": {}}]</s>', 0),
        ("<|tool_call_start|>[down(child=3), up()]<|tool_call_end|>", 3),
        ("Action: down\nAction Input: 3\nObservation: dead_end n1\nAction: up", 3),
        ("Action: down(3)\nObservation: dead_end n1\nAction: up()", 3),
        (hermes("down", json.dumps('{"child": 3}')), 3),
        (hermes("down", '```json\n{"child": 3}\n```'), 3),
        (hermes("down", [3]), 3),
        (hermes("down", "{child: 3}"), 3),
        (hermes("down", '{"child": 3}{"child": 1}'), 3),
        (hermes("down", {"arguments": {"child": 3.0}}), 3),
        (hermes("down(3)", {}), 3),
        (hermes("default_api.up", ""), 0),
        (hermes("up<|channel|>commentary", "{}"), 0),
        (
            "<|channel|>analysis<|message|>up()?<|end|><|start|>assistant<|channel|>final<|message|>down(3)",
            3,
        ),
        ('<tool_call>\njson\n{"name": "up", "arguments": {}}', 0),
        ("<tool_call>\n<function=down>\n<parameter=child>\n3\n</function>\n</tool_call>", 3),
        ("<function=down><parameter=child>3</function>", 3),
        ("<function=down>\n<parameter=child>\n2\n<parameter=why>\nnew\n</parameter>", 2),
        ("<tool_call>down<arg_key>child</arg_key><arg_value>1</tool_call>", 1),
        ('>>>down\n{"child": 3}', 3),
        ("<function_calls>down(child=3)\nup()</function_calls>", 3),
        ('At {"name": "n4"} I go down(3)', 3),
    ],
)
def test_readable_replies(reply, action):
    move = parse_reply(reply, 3)
    assert (move.action, move.error, move.reply) == (action, None, reply)


@pytest.mark.parametrize(
    ("reply", "error"),
    [
        ("", Outcome.UNREADABLE_REPLY),
        ("Either up or down will do.", Outcome.UNREADABLE_REPLY),
        ("setup() and countdown(2)", Outcome.UNREADABLE_REPLY),
        ("[down(child=4-1)]", Outcome.UNREADABLE_REPLY),
        (ONE[:-22], Outcome.UNREADABLE_REPLY),
        (f"down(2) is spent. {ONE[:-22]}", Outcome.UNREADABLE_REPLY),
        ("up() is wrong. <tool_call>down<arg_key>child</arg_key><arg_value>1", Outcome.UNREADABLE_REPLY),
        ("<|channel|>analysis<|message|>Perhaps down(2)", Outcome.UNREADABLE_REPLY),
        ("<function=up", Outcome.UNREADABLE_REPLY),
        (f"<think>Say {ONE}", Outcome.UNREADABLE_REPLY),
        (hermes("down", {"child": True}), Outcome.UNREADABLE_REPLY),
        (hermes("down", {}), Outcome.UNREADABLE_REPLY),
        ("down(__import__('os').getpid())", Outcome.UNREADABLE_REPLY),
        ('{"a":' * 3000, Outcome.UNREADABLE_REPLY),
        (hermes("jump", {}), Outcome.NO_SUCH_ACTION),
        ("down(0)", Outcome.NO_SUCH_ACTION),
        ("down(9)", Outcome.NO_SUCH_ACTION),
    ],
    ids=lambda value: value[:30],
)
def test_replies_without_a_move(reply, error):
    assert parse_reply(reply, 3)[:2] == (None, error)


def test_a_cut_off_reply_counts_only_if_its_call_is_deliberate():
    assert parse_reply("I tried down(1), and so the next", 3, cut_off=True).error == Outcome.REPLY_CUT_OFF
    assert parse_reply(f"{THREE} and then I", 3, cut_off=True).action == 3
    assert parse_reply("down(2) because it", 3, cut_off=True).action == 2


@given(
    st.lists(
        st.sampled_from([*'{}[]()":,\n 2', "down", "up", "name", "arguments", "Action:", "<function=", ">"])
        | st.text(max_size=3)
    )
)
def test_any_text_gives_a_valid_action_or_a_reason(parts):
    move = parse_reply("".join(parts), 3)
    assert move.action in range(4) if move.error is None else move.action is None
