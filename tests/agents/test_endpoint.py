import json
import threading
import time

import pytest

from agents import evaluate
from tests.support.scripted import FORMATS, ScriptedEndpoint, completion, failure, in_game
from tree_tasks import InputError


@pytest.fixture
def server():
    endpoint = ScriptedEndpoint()
    yield endpoint
    endpoint.close()


def run(server, folder, **options):
    return evaluate(
        "scripted",
        folder,
        **{"base_url": server.base_url, "depths": [2], "episodes": 4, "max_retries": 0, "quiet": True}
        | options,
    )


@pytest.mark.parametrize("style", ["native", *FORMATS])
def test_a_scripted_perfect_endpoint_always_wins(server, tmp_path, style):
    server.style = style
    results = run(server, tmp_path, depths=[1])
    assert (results["rows"][0]["success_rate"], results["models"]["scripted"]["prompt"]) == (1, "tools")
    assert results["rows"][0]["prompt_tokens"] > 0


@pytest.mark.parametrize("fault", ["drops", 400, 500])
def test_a_server_that_loses_or_rejects_calls_gets_plain_turns(server, tmp_path, fault):
    server.style, server.shows_calls = "bare", False
    server.fault = lambda request: fault != "drops" and "tools" in request and failure(fault)
    results = run(server, tmp_path)
    assert (results["rows"][0]["success_rate"], results["models"]["scripted"]["prompt"]) == (1, "plain")
    assert "plain turns" in results["models"]["scripted"]["notes"][0]


def test_errors_are_retried(server, tmp_path):
    faults = [429, 500, 503]
    server.fault = lambda request: in_game(request) and faults and failure(faults.pop())
    assert run(server, tmp_path, max_retries=3, concurrency=1)["rows"][0]["outcomes"]["goal"] == 4
    assert not faults


def test_lasting_errors_are_counted_apart_and_replayed_later(server, tmp_path):
    server.fault = lambda request: len(request["messages"]) > 24 and failure(503)
    row = run(server, tmp_path, episodes=12)["rows"][0]
    lost = row["outcomes"]["endpoint_error"]
    assert 0 < lost < 12
    assert (row["success_rate"], row["scored_episodes"], row["success_bounds"]) == (
        1,
        12 - lost,
        [(12 - lost) / 12, 1],
    )
    server.fault, server.requests = lambda request: None, []
    row = run(server, tmp_path, episodes=12)["rows"][0]
    assert (
        row["episodes"]
        == row["outcomes"]["goal"]
        == len((tmp_path / "transcripts.jsonl").read_text().splitlines())
        == 12
    )
    assert sum(len(request["messages"]) == 2 for request in server.requests) == lost


def test_nothing_but_errors_exits_non_zero_and_can_be_continued(server, tmp_path, cli):
    server.fault = lambda request: failure(503)
    command = [
        "evaluate",
        "--model",
        "scripted",
        "--base_url",
        server.base_url,
        "--output_dir",
        tmp_path,
        "--episodes",
        2,
        "--max_retries",
        0,
    ]
    status, out, _ = cli(*command)
    assert (status, "0 of 2" in out) == (1, True)
    assert json.loads((tmp_path / "results.json").read_text())["rows"][0]["success_rate"] is None
    server.fault = lambda request: None
    assert cli(*command)[0] == 0


ENDINGS = [
    (failure(400, "This model's maximum context length is 8"), "context_full"),
    ((400, {"detail": "The request is longer than max_model_len"}), "context_full"),
    (completion({"content": "Let me think about"}, "length"), "cut_short"),
    (completion({"content": None}), "unreadable_reply"),
    ((200, {"choices": []}), "endpoint_error"),
    ((200, b"<html>"), "endpoint_error"),
    ("slow", "endpoint_error"),
]


@pytest.mark.parametrize(("response", "outcome"), ENDINGS)
def test_endings(server, tmp_path, response, outcome):
    server.fault = lambda request: in_game(request) and (time.sleep(0.9) if response == "slow" else response)
    assert (
        run(server, tmp_path, timeout=0.5 if response == "slow" else 30)["rows"][0]["outcomes"][outcome] == 4
    )


def test_a_wrong_key_or_name_fails_at_once(server, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="no model other"):
        evaluate("other", tmp_path / "out", base_url=server.base_url)
    monkeypatch.setenv("OPENAI_API_KEY", "wrong-key")
    with pytest.raises(InputError, match="refused the key") as raised:
        run(server, tmp_path / "out", max_retries=5)
    assert "wrong-key" not in str(raised.value)
    assert len(server.requests) == 2
    assert not (tmp_path / "out").exists()


def test_the_key_is_never_stored(server, tmp_path, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    server.fault = lambda request: in_game(request) and failure(500, "sk-secret broke it")
    run(server, tmp_path)
    assert not any(b"sk-secret" in path.read_bytes() for path in tmp_path.iterdir())


def test_concurrency_is_bounded_and_changes_nothing(server, tmp_path):
    slots, overflows = threading.Semaphore(3), []

    def watch(_):
        if slots.acquire(blocking=False):
            time.sleep(0.003)
            slots.release()
        else:
            overflows.append(1)

    server.fault = watch
    seeds = []
    for concurrency in (1, 3):
        server.requests = []
        seeds.append(
            (
                run(server, tmp_path / str(concurrency), concurrency=concurrency, episodes=8)["rows"],
                sorted(r["seed"] for r in server.requests),
            )
        )
    assert seeds[0] == seeds[1]
    assert not overflows


def test_a_model_that_the_budget_leaves_without_a_row_exits_non_zero(server, tmp_path, cli):
    flags = ["--base_url", server.base_url, "--output_dir", tmp_path, "--depths", 1, "--episodes", 2]
    status, out, _ = cli("evaluate", "--model", "scripted", *flags, "--token_budget", 1)
    assert (status, "scripted has 2 episodes left" in out) == (1, True)
