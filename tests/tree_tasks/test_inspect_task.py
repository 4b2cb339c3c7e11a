import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from agents import evaluate
from agents.evaluation.transcripts import read_episodes
from tests.agents.test_endpoint import ENDINGS
from tests.agents.test_providers import BAD_REPLIES, OUTAGES
from tests.support.scripted import FORMATS, ScriptedEndpoint, completion, failure, perfect_call
from tree_tasks import InputError, read_tasks, task_from_record
from tree_tasks.game.moves import UNSCORED
from tree_tasks.sources import benchmark
from tree_tasks.text.prompts import instructions, sample_episode

inspect_ai = pytest.importorskip("inspect_ai")
from inspect_ai.model import ContentReasoning, ModelOutput, ModelUsage, get_model  # noqa: E402

from tree_tasks.integrations.inspect_task import search  # noqa: E402


@pytest.fixture
def run(tmp_path, monkeypatch):
    for name in ("XDG_DATA_HOME", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(tmp_path))

    def evaluate(answer, options=None, silent_at=(), **arguments):
        def output(messages, *_):
            reply = answer(*perfect_call(" ".join(message.text for message in messages)))
            if any(message.text in silent_at for message in messages):
                reply = ModelOutput.from_content("", "Hm.")
            return reply.model_copy(update={"usage": ModelUsage()})

        model = get_model("mockllm/model", custom_outputs=output)
        return inspect_ai.eval(
            search(**arguments), model, log_dir=str(tmp_path), display="none", **options or {}
        )[0]

    return evaluate


@pytest.mark.parametrize("native", [True, False])
def test_a_perfect_player_wins(run, native):
    def answer(*call):
        return (
            ModelOutput.for_tool_call("", *call)
            if native
            else ModelOutput.from_content("", FORMATS["glm"](*call))
        )

    log = run(answer, depths=[1, 2], episodes=2, plain=not native)
    metrics = {name: metric.value for name, metric in log.results.scores[0].metrics.items()}
    assert metrics == {"accuracy": 1, "stderr": 0, "depth 1": 1, "depth 2": 1}
    assert log.samples[0].messages[0].text.startswith(instructions(sample_episode().rules))


def test_a_wrong_tool_loses(run):
    log = run(lambda *_: ModelOutput.for_tool_call("", "jump", {}), depths=1, episodes=2)
    assert [sample.scores["reached_goal"].answer for sample in log.samples] == ["no_such_action"] * 2
    assert log.results.scores[0].metrics["accuracy"].value == 0


def test_the_tasks_are_the_benchmarks():
    found = benchmark.Fingerprints(task_from_record(sample.metadata["task"]) for sample in search().dataset)
    assert [found.benchmark(cell) for cell in found.counts] == ["v1"] * 3


def test_it_takes_the_task_flags_of_evaluate_as_inspect_spells_them_and_no_others(tmp_path):
    flags = {"depths": ["1", "2"], "goal_prior": ["0.5", "0.5"], "name_pool": 50, "seed": 3, "episodes": 2}
    numbers = flags | {"depths": [1, 2], "goal_prior": [0.5, 0.5]}
    results = evaluate("dfs", tmp_path, **numbers, split="train", quiet=True)
    task = search(**flags, split="train", lenient=False, k=None)
    assert task.metadata["task_fingerprint"] == results["task_fingerprint"]
    assert len({sample.input for sample in search(benchmark="transfer", episodes=1).dataset}) == 7
    with pytest.raises(InputError, match="unrecognized arguments: --spilt"):
        search(spilt="test")


@pytest.mark.parametrize(("split", "played"), [(None, "test"), ("train", "train"), ("all", None)])
def test_it_plays_the_test_goals_unless_asked_for_others(tmp_path, split, played):
    (source := tmp_path / "source").mkdir()
    (source / "code.py").write_text("".join(f"def f{n}(): 'Does {n}.'\n" for n in range(20)))
    samples = search(tasks=str(source), cut=["1", "3"], split=split).dataset
    queries = [sample.metadata["task"]["query"] for sample in samples]
    assert queries == [task.query for task in read_tasks(source, split=played)]


def test_the_command_finds_the_task_by_name(run, tmp_path, monkeypatch):
    server = ScriptedEndpoint()
    monkeypatch.setenv("LOCAL_API_KEY", "none")
    monkeypatch.setenv("LOCAL_BASE_URL", server.base_url)
    command = (
        "eval tree_tasks/search --model openai-api/local/scripted -T depths=1,2 -T episodes=1 --display none"
    )
    subprocess.run([Path(sys.executable).with_name("inspect"), *command.split()], cwd=tmp_path, check=True)
    server.close()
    log = inspect_ai.log.read_eval_log(next(tmp_path.glob("logs/*.eval")))
    assert [sample.error or sample.metadata["outcome"] for sample in log.samples] == ["goal"] * 2


def test_it_offers_the_horizon(run):
    log = run(
        lambda *call: ModelOutput.for_tool_call("", *call), benchmark="horizon", episodes=2, step_limit=9
    )
    assert {name: each.value for name, each in log.results.scores[0].metrics.items()}.items() >= {
        "actions": 9,
        "more_than": 1,
    }.items()


def called(arguments):
    function = {"name": "down", "arguments": arguments}
    return completion(
        {"content": None, "tool_calls": [{"id": "1", "type": "function", "function": function}]}
    )


RESPONSES = [
    *OUTAGES,
    *(response for response, _ in [*BAD_REPLIES, *ENDINGS] if response != "slow"),
    *(completion({"content": spell("down", {"child": 1})}) for spell in FORMATS.values()),
    *map(called, ['{"child": "1"}', "child=1", "1", '{"child": 1', '"{\\"child\\": 1}"', ""]),
]


def test_it_agrees_with_evaluate_on_every_reply_and_fault(run, tmp_path, monkeypatch):
    """Each game gets one of the responses, at every turn."""
    server, count = ScriptedEndpoint(), len(RESPONSES)
    by_root = dict(
        zip((each.input for each in search(depths=2, episodes=count).dataset), RESPONSES, strict=True)
    )
    server.fault = lambda request: by_root.get(request["messages"][:2][-1]["content"])
    monkeypatch.setenv("LOCAL_API_KEY", "none")
    evaluate(
        "scripted",
        tmp_path / "ours",
        base_url=server.base_url,
        depths=[2],
        episodes=count,
        max_retries=0,
        quiet=True,
    )
    ours = {each.record["index"] + 1: each.outcome for each in read_episodes(tmp_path / "ours")}
    options = {
        "model_base_url": server.base_url,
        "log_dir": str(tmp_path),
        "display": "none",
        "max_retries": 0,
    }
    (log,) = inspect_ai.eval(search(depths=2, episodes=count), "openai-api/local/scripted", **options)
    server.close()
    assert {sample.id: sample.metadata["outcome"] for sample in log.samples} == ours
    assert log.results.scores[0].scored_samples == sum(each not in UNSCORED for each in ours.values())


def perfect(*call):
    return ModelOutput.for_tool_call("", *call)


def metrics_of(log):
    return {name: metric.value for name, metric in log.results.scores[0].metrics.items()}


def test_a_limit_of_inspects_cuts_a_game_short_and_is_no_mistake(run):
    log = run(perfect, {"message_limit": 20}, benchmark="horizon", episodes=2)
    assert metrics_of(log).items() >= {"actions": 9, "more_than": 1}.items()
    log = run(perfect, {"message_limit": 5}, depths=3, episodes=2)
    assert (log.results.scores[0].scored_samples, log.samples[0].metadata["outcome"]) == (0, "cut_short")


@pytest.mark.parametrize(("options", "outcome"), [({}, "cut_short"), ({"max_tokens": 50}, "reply_cut_off")])
def test_a_long_reply_is_a_mistake_only_under_the_users_limit(run, options, outcome):
    log = run(lambda *_: ModelOutput.from_content("", "Hm", "max_tokens"), options, depths=1, episodes=1)
    assert log.samples[0].metadata["outcome"] == outcome


def test_every_epoch_counts_towards_the_horizon(run):
    log = run(perfect, {"epochs": 8}, benchmark="horizon", episodes=1, step_limit=4)
    assert metrics_of(log)["low"] == 4  # One game alone would bound it at 0.


@pytest.mark.parametrize(("status", "result"), [(400, "error"), (503, "success")])
def test_a_bad_setting_is_an_error_and_outages_give_no_horizon(tmp_path, monkeypatch, run, status, result):
    server = ScriptedEndpoint()
    server.fault = lambda _: failure(status, "Unsupported value")
    monkeypatch.setenv("LOCAL_API_KEY", "none")
    options = {
        "model_base_url": server.base_url,
        "log_dir": str(tmp_path),
        "display": "none",
        "max_retries": 0,
    }
    (log,) = inspect_ai.eval(search(benchmark="horizon", episodes=1), "openai-api/local/scripted", **options)
    server.close()
    assert log.status == result
    assert result == "error" or log.results.scores[0].scored_samples == 0


def with_habits(request):
    """Search by the turns in the request. Now and then, answer in prose or make two moves at once."""
    text = " ".join(message["content"] or "" for message in request["messages"][1:])
    if "error:" not in text and text.endswith("7"):
        return completion({"content": "Let me think."})
    seen = re.findall(r"(?:open|dead_end) n\d+", text)
    if len(request.get("tools", ())) == 3 and seen[-1] in seen[:-1] and seen[-2] != seen[-1]:
        calls = [("forget", {})]
    else:
        calls = [perfect_call(text), *[("down", {"child": 1})] * (len(seen) == 1)]
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls]
    listed = [{"id": str(n), "type": "function", "function": call} for n, call in enumerate(functions)]
    return completion({"content": None, "tool_calls": listed})


def test_each_memory_sends_the_chats_and_gives_the_numbers_of_evaluate(run, tmp_path, monkeypatch):
    def chats():
        """Return the results in each request of a game, and clear the requests."""
        games = [request["messages"] for request in server.requests if "wastes" in str(request["messages"])]
        server.requests.clear()
        return sorted(
            [message["content"] for message in chat if message["role"] != "assistant"] for chat in games
        )

    server = ScriptedEndpoint()
    server.fault = lambda request: with_habits(request) if "tools" in request else None
    monkeypatch.setenv("LOCAL_API_KEY", "none")
    flags = {
        "benchmark": "memory",
        "memory": ["all", "last:2", "folded", "own:7"],
        "episodes": 2,
        "step_limit": 14,
    }
    rows = evaluate("scripted", tmp_path / "ours", base_url=server.base_url, quiet=True, **flags)["rows"]
    ours = chats()
    options = {"model_base_url": server.base_url, "log_dir": str(tmp_path), "display": "none"}
    (log,) = inspect_ai.eval(search(**flags), "openai-api/local/scripted", **options)
    server.close()
    assert chats() == ours
    assert metrics_of(log) == {
        f"{row['memory']} {name}".removeprefix("all "): value
        for row in rows
        for name, value in row["horizon"].items()
        if value is not None
    }
    assert (
        sum(sample.scores["slips"].value for sample in log.samples) == sum(row["slips"] for row in rows) > 0
    )
    assert (metrics_of(log)["folded more_than"], metrics_of(log)["last:2 more_than"]) == (1, 0)


def test_the_log_keeps_the_turns_and_the_reasoning_that_are_not_shown(run):
    def answer(*call):
        output = perfect(*call)
        output.message.content = [ContentReasoning(reasoning="Hm.")]
        return output

    (sample,) = run(answer, depths=2, episodes=1, memory="folded", no_goal=True).samples
    assert (sample.scores["reached_goal"].value, sample.metadata["outcome"]) == (1, "searched_all")
    assert [message.content[0].reasoning for message in sample.messages[2::2]] == ["Hm."] * 24


@pytest.mark.parametrize(("lenient", "numbers"), [(None, {"unable": 1}), (False, {"actions": 0})])
def test_a_model_that_calls_no_tool_has_no_horizon_but_under_the_papers_rules(run, lenient, numbers):
    log = run(
        lambda *_: ModelOutput.from_content("", "Hm."), benchmark="horizon", episodes=1, lenient=lenient
    )
    assert {
        name: value for name, value in metrics_of(log).items() if name in ("unable", "actions")
    } == numbers


@pytest.mark.parametrize(
    ("unable", "numbers"),
    [
        (1, {"accuracy": 2 / 3, "stderr": 1 / 3, "depth 1": 2 / 3}),
        (2, {"depth 1 unable": 1}),
    ],
)
def test_a_model_that_is_unable_in_half_its_games_has_no_accuracy(run, unable, numbers):
    flags = {"depths": 1, "episodes": 3, "lenient": True}
    roots = [sample.input for sample in search(**flags).dataset[:unable]]
    log = run(perfect, {"epochs": 2}, silent_at=roots, **flags)
    assert metrics_of(log) == pytest.approx(numbers)
