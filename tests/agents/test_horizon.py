"""The search horizon, what a run costs, folders that grow, and comparisons."""

import csv
import json
import math
import random

import pytest

from agents import evaluate
from agents.reporting.intervals import mean_of_shares
from agents.rollouts import SearcherAgent
from tests.support.models import transcripts
from tests.support.scripted import ScriptedEndpoint, failure, in_game
from tests.test_users_files import STORED
from training.compare import compare
from tree_tasks import UP, InputError, TaskFamily, randomized_dfs
from tree_tasks.game.mistakes import Lifetime, survival

HAZARDS = {str(rate): lambda _, rate=rate: rate for rate in (0.005, 0.02, 0.08, 0.15, 0.3)} | {
    "worsening": lambda action: action / 2000,
    "about 20": lambda action: 0.3 * (action >= 19),
}


def true_horizon(hazard):
    return next(n for n in range(999) if math.prod(1 - hazard(action) for action in range(1, n + 2)) < 0.5)


def erring(hazard):
    def searcher(game):
        errs = game.stream.random() < hazard(len(game.steps) + 1)
        return (UP if game.untried() else 1) if errs else randomized_dfs(game)

    return SearcherAgent("erring", searcher)


@pytest.fixture
def server():
    endpoint = ScriptedEndpoint()
    yield endpoint
    endpoint.close()


@pytest.mark.parametrize("hazard", HAZARDS.values(), ids=HAZARDS)
def test_the_interval_covers_the_true_horizon(hazard):
    draw, truth, found = random.Random(0), true_horizon(hazard), []

    def game():
        end = min(128, draw.randrange(6, 500))
        mistake = next((action for action in range(1, end + 1) if draw.random() < hazard(action)), None)
        return Lifetime(mistake or end, mistake and "repeat")

    found = [survival(game() for _ in range(32))[1] for _ in range(300)]
    covered = sum(each["low"] <= truth <= (999 if each["high"] is None else each["high"]) for each in found)
    assert covered / 300 >= 0.93
    assert sorted(each["actions"] for each in found)[150] == pytest.approx(min(truth, 128), rel=0.1, abs=1)


@pytest.mark.parametrize("name", ["0.02", "worsening"])
def test_a_scripted_player_gets_its_horizon(tmp_path, name):
    (row,) = evaluate(erring(HAZARDS[name]), tmp_path, benchmark="horizon", episodes=100, quiet=True)["rows"]
    assert row["horizon"]["low"] <= true_horizon(HAZARDS[name]) <= row["horizon"]["high"]
    assert {"up at a new node", "down at a leaf"} <= row["first_mistakes"].keys()
    assert (row["outcomes"]["left_early"] > 0, row["success_rate"], row["benchmark"]) == (True, None, None)


def test_a_perfect_player_outlasts_the_benchmark_and_the_limit_can_be_raised(cli, tmp_path):
    command = ["evaluate", "--benchmark", "horizon", "--output_dir", tmp_path]
    assert "more than 128" in cli(*command, "--model", "dfs", "random")[1]
    before = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert "more than 200" in cli(*command, "--model", "dfs", "random", "--step_limit", 200)[1]
    rows = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert ([row["benchmark"] for row in rows], rows[1]) == (
        ["horizon-v2"] * 2,
        before[1] | {"step_limit": 200},
    )
    assert "stopped after 200 actions" in (tmp_path / "report.html").read_text()
    assert "lenient True, not False" in cli(*command, "--model", "dfs", "--no-lenient")[2]


def test_an_agent_with_few_names_plays_it(paper_run, tmp_path):
    options = {"benchmark": "horizon", "episodes": 4, "step_limit": 20, "quiet": True}
    assert evaluate(paper_run, tmp_path, **options)["rows"][0]["horizon"]["actions"] > 1


@pytest.mark.parametrize(("fault", "ends"), [(failure(503), False), (failure(400, "context length"), True)])
def test_an_outage_is_no_mistake_but_a_full_context_is(server, tmp_path, fault, ends):
    server.fault = lambda request: len(request["messages"]) > 20 and fault
    options = {
        "base_url": server.base_url,
        "max_retries": 0,
        "benchmark": "horizon",
        "episodes": 6,
        "quiet": True,
    }
    (row,) = evaluate("scripted", tmp_path, **options)["rows"]
    assert (row["without_mistake"], row["first_mistakes"]) == (
        ([[11, 0]], {"context_full": 6}) if ends else (None, {})
    )


def test_cost_is_known_beforehand_and_a_budget_stops_cleanly(server, tmp_path):
    def billed(request):
        status, body = server.answer(request)
        body["usage"] |= {
            "prompt_tokens_details": {"cached_tokens": 3},
            "completion_tokens_details": {"reasoning_tokens": 2},
        }
        return status, body | {"model": "scripted-0613", "system_fingerprint": "fp_1"}

    def run(**more):
        options = {
            "base_url": server.base_url,
            "depths": [2],
            "episodes": 30,
            "concurrency": 2,
            "quiet": True,
        }
        return evaluate("scripted", tmp_path / "out", **options | more)

    cost, server.fault = run(dry_run=True)["cost"]["scripted"], billed
    assert (server.requests, list(tmp_path.iterdir()), cost["games"]) == ([], [], 30)
    stopped = run(token_budget=20_000)
    (row,) = stopped["rows"]
    assert 20_000 <= row["prompt_tokens"] + row["reply_tokens"] < 20_000 + 2 * cost["dearest_game"]
    assert (
        run(dry_run=True)["cost"]["scripted"]["games"]
        == stopped["unfinished"]["scripted"]
        == 30 - row["episodes"]
    )
    (row,), moves = run()["rows"], sum(map(in_game, server.requests))
    assert moves == round(30 * row["mean_actions"]) == pytest.approx(cost["requests"], rel=0.3)
    assert (row["served_by"], row["cached_tokens"], row["reasoning_tokens"]) == (
        ["scripted-0613 fp_1"],
        3 * moves,
        2 * moves,
    )


def test_a_folder_grows_and_replays_nothing(server, tmp_path):
    def grown(models, **options):
        return evaluate(models, tmp_path / "grown", quiet=True, **options)["rows"]

    endpoint = {"base_url": server.base_url, "depths": [1], "episodes": 2}
    grown("random", depths=[3], episodes=20)
    grown("scripted", **endpoint)
    grown("scripted", **endpoint | {"episodes": 3})
    with pytest.raises(InputError, match="another --name"):
        grown("scripted", temperature=0.5, **endpoint)
    grown("scripted", temperature=0.5, names=["cooler"], **endpoint)
    rows = grown("random", depths=[1, 2, 3], episodes=21)
    assert (
        rows[:3] == evaluate("random", tmp_path / "whole", depths=[3, 1, 2], episodes=21, quiet=True)["rows"]
    )
    assert [(row["model"], row["episodes"]) for row in rows[3:]] == [("scripted", 3), ("cooler", 2)]
    assert sum(in_game(each) and len(each["messages"]) == 2 for each in server.requests) == 5


def test_an_episode_depends_on_its_task_and_the_seed_alone(tmp_path):
    def games(name, tasks):
        evaluate("dfs", tmp_path / name, tasks=tasks, quiet=True)
        return transcripts(tmp_path / name)

    first, second = (TaskFamily(3).task(0, index) for index in range(2))
    _, alone, again = games("three", [first, second, second])
    assert games("one", [second]) == [alone] != [again]


def test_a_row_that_a_kill_left_incomplete_is_not_reported(tmp_path):
    evaluate("dfs", tmp_path, depths=[2], episodes=9, quiet=True)
    file = tmp_path / "transcripts.jsonl"
    file.write_text("".join(file.read_text().splitlines(True)[:5]))
    results = evaluate("random", tmp_path, depths=[2], episodes=9, quiet=True)
    assert ([row["model"] for row in results["rows"]], results["unfinished"]) == (["random"], {"dfs": 4})


@pytest.mark.parametrize(
    "rules", [{"lenient": True}, {"step_limit": 3}, {"interface": "examples/move_interface.py:Move"}]
)
def test_other_rules_earn_no_tag(tmp_path, rules):
    assert evaluate("random", tmp_path, depths=[1], quiet=True, **rules)["rows"][0]["benchmark"] is None


def test_a_paired_interval():
    estimate = mean_of_shares([1] * 10 + [-1] * 2 + [0] * 38, least=-1)
    assert list(estimate.values()) == pytest.approx([0.16, 0.014, 0.293], abs=1e-3)


def test_comparisons_pair_the_same_tasks_and_join_seeds(cli, tmp_path):
    name = "=SUM(1)|<b>&_%"
    for folder, options in {"a": {}, "b": {"seed": 1}, "c": {"seed": 2, "names": ["x", name]}}.items():
        evaluate(["dfs", "random"], tmp_path / folder, depths=[1], episodes=40, quiet=True, **options)
    a, b = (
        json.loads((tmp_path / each / "results.json").read_text())["rows"][1]["success_rate"] for each in "ab"
    )
    _, line = compare([tmp_path / "a"])
    assert (line.difference["mean"], line.note) == (pytest.approx(a - 1), "paired over 40 games")
    _, joined, _, other = compare([tmp_path / each for each in "abc"])
    assert (joined.runs, joined.low, joined.high, joined.note) == (
        2,
        min(a, b),
        max(a, b),
        "paired over 80 games of 2 runs",
    )
    assert (other.difference, other.note) == (None, "not the same tasks, or no scored games")

    assert cli("compare", tmp_path / "c", STORED / "pretrained-run", "--output_dir", tmp_path / "out")[0] == 0
    text = {path.suffix: path.read_text() for path in (tmp_path / "out").glob("compare.*")}
    assert [row["name"] for row in csv.DictReader(text[".csv"].splitlines())][:3] == [
        "x",
        f"'{name}",
        "pretrained-run",
    ]
    assert r"=SUM(1)\|\<b\>\&\_%" in text[".md"]
    assert r"=SUM(1)\textbar{}\textless{}b\textgreater{}\&\_\%" in text[".tex"]
    assert "&lt;b&gt;&amp;" in text[".html"]
    assert "holds no results.json" in cli("compare", tmp_path)[2]


def test_games_that_all_fail_alike_still_give_an_interval():
    _, horizon = survival([Lifetime(56, "down at a leaf")] * 24)
    assert (horizon["low"], horizon["actions"], horizon["high"]) == (55, 55, 56)
