"""The lenient rules, as a served model meets them: a harmless habit costs nothing, and forgetting does."""

import json
import re
from contextlib import closing
from dataclasses import replace

import pytest

from agents import evaluate, read_episodes
from agents.evaluation.report import results_table
from tests.support.scripted import FORMATS, ScriptedEndpoint, bare, completion, hermes, in_game
from training.compare import compare
from tree_tasks import UP, Episode, TaskFamily, chat_messages, parse_reply, read_tasks, task_from_record
from tree_tasks.interfaces import INTERFACES
from tree_tasks.text.prompts import REVISIT_RULES, instructions

LIMIT = 24
LISTING = re.compile(r"(?:open|dead_end) (n\d[\w/]*)(?:: (n\d+(?:, n\d+)*))?")


def plan(messages):
    """Where a DFS in `files` stands, and its moves up to the next entry that no message shows as tried."""
    results = (LISTING.search(each["content"]) for each in messages if each["role"] in ("user", "tool"))
    seen = [(result[1], result[2]) for result in results]
    entries, here = dict(seen), seen[-1][0]
    place, moves = here, []
    while True:
        untried = [name for name in (entries[place] or "").split(", ") if f"{place}/{name}" not in entries]
        if any(untried):
            return here, [*moves, untried[0]]
        place, moves = place.rpartition("/")[0], [*moves, ".."]


def native(*paths, name="cd", **message):
    functions = [{"name": name, "arguments": json.dumps({"path": path})} for path in paths]
    calls = [{"id": str(number), "type": "function", "function": f} for number, f in enumerate(functions)]
    return {"content": None, "tool_calls": calls, **message}


def written(form, joint, moves):
    return {"content": joint.join(form("cd", {"path": move}) for move in moves)}


def whole_path(here, moves):
    return "/".join([*here.split("/")[: here.count("/") + 2 - len(moves)], moves[-1]])


HABITS = {
    "sibling": lambda here, moves, _: native("/".join(moves)),
    "ups": lambda here, moves, _: native("/".join(moves[:-1] or moves)),
    "whole path": lambda here, moves, _: native(whole_path(here, moves)),
    "absolute path": lambda here, moves, _: native(f"/{whole_path(here, moves)}/"),
    "several calls": lambda here, moves, _: native(*moves),
    "several tags": lambda here, moves, _: written(hermes, "\n", moves),
    "several bare": lambda here, moves, _: written(bare, ", then ", moves),
}
SLIPS = {
    "prose": lambda here, moves, n: native(moves[0]) if n % 4 else {"content": "Let me think."},
    "misspelt": lambda here, moves, n: native(moves[0] if n % 4 else "nn"),
    "misspelt second": lambda here, moves, n: native(moves[0]) if n % 4 else native(moves[0], "nn"),
}


class Player(ScriptedEndpoint):
    """Answers with `habit(path, moves, number of the request)`, and counts tokens as a server would."""

    def __init__(self):
        super().__init__()
        self.habit = lambda here, moves, _: native(moves[0])
        self.plan = plan

    @property
    def moves(self):
        return list(filter(in_game, self.requests))

    def answer(self, request):
        size = len(json.dumps(request["messages"])) // 4
        if not in_game(request):
            return completion(native(".."), prompt_tokens=size)
        return completion(self.habit(*self.plan(request["messages"]), len(self.moves)), prompt_tokens=size)

    def play(self, folder, **options):
        self.requests.clear()
        served = {"base_url": self.base_url, "interface": "files", "concurrency": 1, "quiet": True}
        return evaluate("scripted", folder, **served, **options)


@pytest.fixture
def player():
    with closing(Player()) as endpoint:
        yield endpoint


def horizon(player, folder, **options):
    return player.play(folder, **{"benchmark": "horizon", "episodes": 1, "step_limit": LIMIT} | options)


def assert_no_probe_in_a_game(player):
    kinds = list(map(in_game, player.requests))
    assert kinds == sorted(kinds)


@pytest.mark.parametrize("name", [*HABITS, *SLIPS])
def test_a_harmless_habit_reaches_the_limit(player, tmp_path, name):
    player.habit = (HABITS | SLIPS)[name]
    (row,) = horizon(player, tmp_path)["rows"]
    assert (row["horizon"]["actions"], row["horizon"]["more_than"], row["first_mistakes"]) == (
        LIMIT,
        True,
        {},
    )
    if name in HABITS:
        assert (row["slips"], len(player.moves) < LIMIT) == (0, True)
    else:
        assert row["slips"] == (len(player.moves) - (name == "misspelt second")) // 4 > 0
    messages = player.moves[-1]["messages"]
    assert [each["role"] == "assistant" for each in messages[2:]] == [True, False] * (len(messages) // 2 - 1)
    assert all(each["content"] or each["tool_calls"] for each in messages)
    assert ("reply with a call of cd" in str(messages)) == (name in SLIPS)
    assert_no_probe_in_a_game(player)


def test_long_replies_and_then_a_short_one_are_no_sign_of_a_cut_prompt(player, tmp_path):
    player.habit = lambda here, moves, n: native(moves[0]) if n > 1 else native(*first_moves)
    task = TaskFamily(6).task(0, 0, "test")
    first_moves = [task.names[node] for node in (1, 4, 13, 40)]
    assert horizon(player, tmp_path, step_limit=8)["rows"][0]["horizon"]["more_than"]
    assert_no_probe_in_a_game(player)


def test_the_papers_rules_end_the_game_at_the_first_habit(player, tmp_path):
    player.habit = HABITS["sibling"]
    (row,) = horizon(player, tmp_path, lenient=False)["rows"]
    assert (row["horizon"]["actions"], row["first_mistakes"]) == (6, {"no_such_action": 1})


def test_a_player_that_forgets_does_not_reach_the_limit(player, tmp_path):
    player.plan = lambda messages: ("", [(LISTING.search(messages[-1]["content"])[2] or "..").split(",")[0]])
    (row,) = horizon(player, tmp_path)["rows"]
    assert (row["horizon"]["actions"], row["horizon"]["more_than"], row["slips"]) == (7, False, 0)
    assert row["first_mistakes"] == {"repeat with children left": 1}
    assert row["causes"] == {"fact shown and ignored": 1}


def test_a_player_that_never_calls_a_tool_is_unable(player, tmp_path):
    player.habit = lambda *_: {"content": "I would rather not."}
    evaluate("dfs", tmp_path, benchmark="horizon", episodes=2, step_limit=LIMIT, quiet=True)
    results = horizon(player, tmp_path, episodes=2)
    row = results["rows"][1]
    assert (row["unable"], row["horizon"], row["slips"], row["first_mistakes"]) == (True, None, 10, {})
    assert "unable to play" in results_table(results).markdown()
    line = compare([tmp_path])[1]
    assert (line.value, line.difference, line.in_words()[2]) == (None, None, "horizon unable to play")


def test_transcripts_keep_all_that_was_said(player, tmp_path):
    player.habit = lambda here, moves, n: native(*moves, content=f"Said {n}.", reasoning_content=f"Why {n}.")
    horizon(player, tmp_path, step_limit=8)
    (episode,) = read_episodes(tmp_path)
    assert episode.record["reasoning"] == [*(f"Why {n}." for n in range(1, 8)), ""]
    assert (episode.replies[6].count('"cd"'), episode.replies[6][:7]) == (2, "Said 7.")
    assert "Why 1." not in str(player.moves[-1])
    assert "Why 1." in (tmp_path / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize("memory", ["all", "last:2", "folded", "own:5"])
def test_an_endpoint_is_sent_just_the_shown_turns(player, tmp_path, memory):
    task = TaskFamily(2).task(0, 0, "test")
    game = Episode(task.with_goal(-1), memory=memory, interface="files", lenient=True)
    forgets = [-1] * (memory == "own:5")
    actions, expected = [1, 1, UP, *forgets, 2, UP, *forgets, 3, UP, UP], []
    calls = []
    for action in actions:
        expected.append([each["content"] for each in chat_messages(game)])
        calls.append(game.interface.write(action, game.view()))
        game.step(action)
    player.plan = lambda _: ("", [])
    player.habit = lambda here, moves, n: native(calls[n - 1].arguments.get("path"), name=calls[n - 1].name)
    options = {"depths": [2], "episodes": 1, "no_goal": True, "lenient": True, "step_limit": 8}
    (row,) = player.play(tmp_path, memory=memory, **options)["rows"]
    assert [[each["content"] for each in sent["messages"][1:]] for sent in player.moves] == expected
    assert len(expected[-1]) // 2 == {"all": 7, "last:2": 2, "folded": 7, "own:5": 5}[memory]
    assert next(read_episodes(tmp_path)).record["actions"] == actions
    last = player.moves[-1]
    assert ["forget" in str(part) for part in (last["tools"], last["messages"][0])] == [bool(forgets)] * 2
    assert (row["memory"], row["slips"]) == (memory, 0)
    assert_no_probe_in_a_game(player)


QUERY = {"tree": {"name": "top", "children": [{"name": "a"}, {"name": "b"}]}, "goal": "b", "query": "bee"}


@pytest.mark.parametrize(("lenient", "spl", "actions"), [(True, 1 / 5, 5), (False, 0, None)])
def test_with_a_query_a_revisit_is_legal_and_costs_actions(player, tmp_path, lenient, spl, actions):
    player.plan = lambda _: ("", [])
    player.habit = lambda here, moves, n: native(["a", "..", "a", "../b"][n - 1])
    (row,) = player.play(tmp_path, tasks=[QUERY], lenient=lenient)["rows"]
    assert (row["finding"]["spl"]["mean"], row["mean_actions"]) == (spl, actions)
    assert bool(row["first_mistakes"]) != lenient
    assert (REVISIT_RULES in player.moves[0]["messages"][0]["content"]) == lenient


@pytest.mark.parametrize("interface", INTERFACES)
def test_with_a_query_no_rules_ban_a_revisit_or_ask_for_an_exhaustive_search(interface):
    for number in range(60 if interface == "varied" else 1):
        task = task_from_record(QUERY | {"query": f"bee {number}"})
        rules = instructions(Episode(task, lenient=True, interface=interface).rules)
        assert REVISIT_RULES in rules
        ban = r"wastes|twice|second time|again|before \w+ a|only (when|once)|left to try"
        assert not re.search(ban, rules.replace(REVISIT_RULES, ""))


def moves_of(reply, game):
    before = len(game.steps)
    game.step(parse_reply(reply, game))
    return [step.move.action for step in game.steps[before:]]


@pytest.mark.parametrize("style", FORMATS)
def test_each_call_is_played_once_in_every_syntax(style):
    calls = [FORMATS[style]("down", {"child": child}) for child in (2, 3)]
    task = TaskFamily(3).task(0, 0)
    assert moves_of(calls[0], Episode(task, lenient=True)) == [2]
    if style in ("bare", "hermes", "llama", "pythonic", "mistral", "xml", "fenced", "glm", "gemma", "react"):
        assert moves_of("\n".join(calls), Episode(task, lenient=True)) == [2, 3]


@pytest.mark.parametrize(
    ("reply", "moves"),
    [
        ("First down(1), then down(2).", [1, 2]),
        ("down(1) and down(2)", [1, 2]),
        ("My moves:\n1. down(1)\n2. `down(2)`", [1, 2]),
        ("- down(1)\n- down(2)", [1, 2]),
        ("[down(child=1), down(child=2)]", [1, 2]),
        ("Tried already: down(1), down(2)\n\ndown(3)", [3]),
        ("Not down(1) but down(2)", [2]),
        ("up(); down(1)", [UP]),
    ],
)
def test_bare_calls_are_played_if_they_stand_together(reply, moves):
    assert moves_of(reply, Episode(TaskFamily(3).task(0, 0), lenient=True)) == moves


@pytest.mark.parametrize(("root", "first"), [("top", "x"), (".", "x"), ("top", "x, y"), ("top", "in/out")])
def test_a_whole_path_is_read_as_it_was_shown(root, first):
    def folder(name, *children):
        return {"name": name, "children": list(children)}

    tree = folder(
        root, folder(first, folder("a", folder("b"), folder("c")), folder("d", folder("e"))), folder("z")
    )
    (task,) = read_tasks([{"tree": tree, "goal": "z"}])
    game = Episode(task, lenient=True, interface="files")
    game.step(1)
    shown = game.interface.show(game.view()).removeprefix("open ").rpartition(":")[0]
    assert moves_of(bare("cd", {"path": f"{shown}/a/c"}), game) == [1, 2]
    assert moves_of(bare("cd", {"path": f"{shown}/d/e"}), game) == [UP, UP, 2, 1]


def test_an_interface_of_paths_goes_to_any_path_in_one_call():
    task = TaskFamily(3).task(0, 0)
    game = Episode(task, lenient=True, interface=replace(INTERFACES["dungeon"], child_by="path"))
    for node, moves in [(5, [1, 2]), (9, [UP, UP, 2, 3]), (2, [UP]), (0, [UP])]:
        path = "/".join(task.names[above] for above in task.path_to(node))
        assert moves_of(bare("walk", {"room": path}), game) == moves
