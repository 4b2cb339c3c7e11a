"""What we show can be written back: from the prompt that a server gets, to the move."""

import json
import unicodedata
from itertools import product

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agents.evaluation.run import evaluate
from agents.rollouts import SearcherAgent
from tests.support.scripted import FORMATS, hermes
from tests.test_interfaces import tree
from tree_tasks import (
    Call,
    Episode,
    InputError,
    Interface,
    Outcome,
    TaskFamily,
    parse_reply,
    randomized_dfs,
    task_from_record,
)
from tree_tasks.interfaces import FILES, HELD_OUT
from tree_tasks.text.calls import read_call
from tree_tasks.text.prompts import conversation, without_markup

PIECES = [
    *"\"'\\/,:=<>()[]{}` .#|&%",
    *[
        "a",
        "b7",
        "1.10",
        "007",
        "..",
        "true",
        "None",
        "é",
        "e\u0301",
        "😀",
        "\u202f",
        "x" * 50,
        "path",
        "\\n",
    ],
    *["[slug]", "[INST]", "<|im_end|>", "</think>", "<think>", "</parameter>", "</arg_value>", "<tool_call>"],
    *['cd("..")', '{"path": 1}', '<|"|>', "```"],
]
names = st.lists(st.sampled_from(PIECES), min_size=1, max_size=4).map("".join).map(str.strip).filter(bool)


class Menu(Interface):
    """It lists a name a line, and has no `action`."""

    def rules(self, k, lenient, ragged):
        return "Call choose(option) or back()."

    def tools(self, k):
        return [self.tool("choose", "Go on.", option={"type": "string"}), self.tool("back", "Go back.")]

    def show(self, view):
        return f"{view.status}: {', '.join(view.children)}"

    def call(self, action, view):
        return Call("choose", {"option": view.children[action - 1]}) if action else Call("back", {})


def as_listed(game):
    return without_markup(conversation(game, plain=False), game.rules)[-1]["content"].partition("first, ")[2]


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("interface", HELD_OUT, ids=lambda interface: interface.name)
def test_a_server_gets_the_same_chat_as_a_local_model(interface, plain):
    game = Episode(TaskFamily(2).task(0, 0, "test").with_goal(12, "the last one"), interface=interface)
    while game.outcome is None:
        game.step(randomized_dfs(game))
    chat = conversation(game, plain=plain)
    assert without_markup(chat, game.rules) == chat


def test_tags_in_names_are_broken_among_an_interfaces_own():
    game = Episode(tree("<s>", "<a [INST]>"), interface="website")
    shown = without_markup(conversation(game, plain=False), game.rules)[-1]["content"]
    assert '<li><a>"<\u200bs>"</a></li><li><a>"<\u200ba [\u200bINST]>"</a></li>' in shown


@settings(max_examples=300)
@given(names, st.sampled_from([FILES, Menu()]))
def test_a_listed_name_enters_its_entry_in_every_syntax(name, interface):
    game = Episode(tree("first", name), interface=interface)
    listed, call = as_listed(game), interface.write(2, game.view())
    inside = json.loads(listed) if interface is FILES and listed[0] == '"' else listed
    for copied in {listed, inside}:
        arguments = dict.fromkeys(call.arguments, copied)
        assert read_call(call.name, json.dumps(arguments), interface, game.view()).action == 2
    for style, write in FORMATS.items():
        if style != "prose":
            reply = write(call.name, dict.fromkeys(call.arguments, inside))
            assert parse_reply(reply, game).action == 2, reply


@pytest.mark.parametrize(
    ("name", "form"),
    [
        *product(["Print/Scan", "Oil, Gas", 'say "hi"'], ["{}", "{}/", "./{}", '"a/b"/{}']),
        ("http://a.b/", '"a/b"/{}'),
    ],
)
def test_a_quoted_name_may_be_one_part_of_a_path(name, form):
    root = {"name": "a/b", "children": [{"name": "first"}, {"name": name}]}
    game = Episode(task_from_record({"tree": root, "goal": "first"}), interface=FILES)
    assert read_call("cd", {"path": form.format(as_listed(game))}, FILES, game.view()).action == 2


@pytest.mark.parametrize(
    "name", ["a b (old).txt", "x" * 200, "it's", "1.10", "True", "a, b", "1) intro", "a\\b"]
)
@pytest.mark.parametrize("form", ["cd({})", 'cd("{}")', "cd(path={})", "Action: cd\nAction Input: {}"])
def test_a_name_needs_no_quotes_or_escapes(name, form):
    assert parse_reply(form.format(name), Episode(tree("1.1", name), interface=FILES)).action == 2


@pytest.mark.parametrize(
    "name", ["9.15\u202fAM.png", "Re\u0301sume\u0301", "Bob\u2019s", "a  b", "2019\u20132020"]
)
def test_a_name_may_be_typed_as_it_looks_unless_another_looks_the_same(name):
    typed = " ".join(
        unicodedata.normalize("NFKC", name).replace("\u2019", "'").replace("\u2013", "-").split()
    )
    reply = hermes("cd", {"path": typed})
    assert parse_reply(reply, Episode(tree("a", name), interface=FILES)).action == 2
    assert parse_reply(reply, Episode(tree(typed, name), interface=FILES)).action == 1
    assert (
        parse_reply(reply, Episode(tree(f"{name}\u200d", name), interface=FILES)).error
        is Outcome.NO_SUCH_ACTION
    )


@pytest.mark.parametrize(
    ("reply", "read"),
    [
        ("go(2, True)", 2),
        ("go(n=2.0, sure=true)", 2),
        (hermes("go", {"n": "2", "sure": "True"}), 2),
        ("go([2], True)", Outcome.UNREADABLE_REPLY),
        (hermes("go", {"n": [2], "sure": True}), Outcome.UNREADABLE_REPLY),
        ("go(9, True)", Outcome.NO_SUCH_ACTION),
    ],
)
def test_arguments_are_held_to_their_schema(reply, read):
    class Sure(Menu):
        def tools(self, k):
            return [self.tool("go", "Move.", n={"type": "number", "maximum": k}, sure={"type": "boolean"})]

        def call(self, action, view):
            return Call("go", {"n": action, "sure": True})

    move = parse_reply(reply, 3, interface=Sure)
    assert (move.error or move.action) == read


SOURCE = """\
from beside import WORD
from tree_tasks import Call, Interface
class Mine(Interface):
    def rules(self, k, lenient, ragged): return WORD
    def tools(self, k): return [self.tool("go", "Move.", to={"type": "string"})]
    def show(self, view): return SHOW
    def call(self, action, view): return Call("go", {"to": CALL})
"""
LISTING, NAMED = (
    "f'{view.status} {view.children}'",
    "view.children[action - 1] if action else view.ancestors[-1]",
)


@pytest.mark.parametrize(
    ("show", "call", "cause"),
    [
        (LISTING, NAMED, None),
        ("'Somewhere.'", "str(action)", "line 6: the interface Mine shows 'Somewhere.' both for a dead end"),
        ("view.status", NAMED, "line 6: the interface Mine never shows the name"),
        ("view.children[0]", NAMED, "line 6: the interface Mine raised IndexError"),
        (LISTING, "str(min(action, 2))", 'line 7: the interface Mine writes go("2") for both'),
        (LISTING, "[action]", "line 7: the interface Mine writes go([0]), which does not fit"),
        ("view.status +", NAMED, "line 6: cannot load"),
    ],
)
def test_an_authors_mistake_is_named_with_its_line_and_illegal_moves_need_no_code(
    cli, tmp_path, show, call, cause
):
    (tmp_path / "beside.py").write_text("WORD = 'Call go(to).'")
    (tmp_path / "mine.py").write_text(SOURCE.replace("SHOW", show).replace("CALL", call))
    flags = ["--interface", f"{tmp_path}/mine.py:Mine", "--episodes", 20, "--output_dir", tmp_path / "out"]
    status, out, error = cli("evaluate", "--model", "random", *flags)
    assert (status, f"mine.py {cause}" in error if cause else "down at leaf" in out) == (
        2 if cause else 0,
        True,
    )


def test_an_interface_that_hides_the_number_of_children_is_refused_for_ragged_trees(tmp_path):
    class Blind(Menu):
        def show(self, view):
            return view.status

        def call(self, action, view):
            return Call("choose", {"option": str(action)})

    agent = SearcherAgent("mine", randomized_dfs)
    assert (
        evaluate([agent], tmp_path, interface=Blind(), episodes=2, quiet=True)["rows"][0]["interface"]
        == "Blind"
    )
    with pytest.raises(InputError, match="neither the children nor their number"):
        evaluate("dfs", tmp_path / "ragged", interface=Blind(), shape="ragged", episodes=2)
