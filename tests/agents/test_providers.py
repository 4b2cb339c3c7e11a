"""A perfect player behind mocks of what real providers do."""

import json
import time
from itertools import count

import pytest

from agents import AgentOptions, evaluate
from agents.endpoints.client import ChatClient
from tests.support.scripted import ScriptedEndpoint, completion, failure, in_game
from tree_tasks import InputError, task_from_record
from tree_tasks.text.replies import RequestError


@pytest.fixture
def server():
    endpoint = ScriptedEndpoint()
    yield endpoint
    endpoint.close()


@pytest.fixture
def play(server, tmp_path):
    """The outcomes that occurred, and what the results say of the model."""

    def run(fault, **options):
        server.fault = fault
        defaults = {"depths": [2], "episodes": 2, "max_retries": 0, "concurrency": 1, "quiet": True}
        results = evaluate("scripted", tmp_path, base_url=server.base_url, **defaults | options)
        return {name for name, times in results["rows"][0]["outcomes"].items() if times}, results["models"][
            "scripted"
        ]

    return run


def error(status, message, **more):
    return status, {"error": {"message": message, **more}}, {"retry-after-ms": 1}


def quickly(response):
    return *response[:2], {"retry-after-ms": 1}


OUTAGES = [
    quickly(completion({"content": "up()"}, "error")),
    quickly(completion({"content": "up()"}, "insufficient_system_resource")),
    error(200, "upstream went away", code=502),
    error(200, "upstream went away"),
    quickly((200, b"<html>")),
    error(429, "You exceeded your current quota, please check your plan and billing details."),
]


@pytest.mark.parametrize("outage", OUTAGES)
def test_an_outage_is_retried_even_if_it_comes_with_a_200(play, outage):
    requests = count()
    assert play(lambda _: next(requests) % 3 == 0 and outage, max_retries=1, depths=[1])[0] == {"goal"}


def test_the_terminal_says_why_episodes_failed(server, cli, tmp_path):
    server.fault = lambda request: in_game(request) and OUTAGES[2]
    flags = ["--base_url", server.base_url, "--output_dir", tmp_path, "--episodes", 2, "--max_retries", 0]
    status, out, _ = cli("evaluate", "--model", "scripted", *flags)
    assert (status, "6 of scripted: HTTP 502" in out, "upstream went away" in out) == (1, True, True)


BAD_REPLIES = [
    (
        error(400, "Failed", code="tool_use_failed", failed_generation="<function=dow{child"),
        "unreadable_reply",
    ),
    (error(400, "Failed", code="tool_use_failed", failed_generation="up()"), "up_at_root"),
    (error(500, "error parsing tool call: raw='{'"), "unreadable_reply"),
    (completion({"content": None}, "function_call_filter: MALFORMED_FUNCTION_CALL"), "unreadable_reply"),
    (
        error(400, "Could not finish because max_tokens or model output limit was reached."),
        "cut_short",
    ),
    (completion({"content": ""}, "content_filter"), "endpoint_error"),
    (completion({"content": None}, "SAFETY"), "endpoint_error"),
    (completion({"content": "That is too long, so up()"}, "a new reason"), "endpoint_error"),
    (completion({"content": "I will go"}, None), "endpoint_error"),
    (completion({"content": "up()"}, None), "up_at_root"),
    (completion({"content": "up()"}, "END_TURN"), "up_at_root"),
    (completion({"content": "I will go"}, "MAX_TOKENS"), "cut_short"),
    (completion({"content": ""}, "model_context_window_exceeded"), "context_full"),
    (
        (200, {"choices": [{"finish_reason": "stop", "native_finish_reason": "RECITATION", "message": {}}]}),
        "endpoint_error",
    ),
]


@pytest.mark.parametrize(("response", "outcome"), BAD_REPLIES)
def test_a_bad_reply_gets_no_second_try(play, server, response, outcome):
    assert play(lambda request: in_game(request) and response, max_retries=3)[0] == {outcome}
    assert sum(map(in_game, server.requests)) == 2


@pytest.mark.parametrize(
    ("status", "body", "headers", "minutes"),
    [
        (429, [{"error": {"details": [{"retryDelay": "600s"}]}}], {}, 10),
        (429, {"error": {"message": "Used 5999. Please try again in 1h2m59.5s. Need more?"}}, {}, 63),
        (429, {"message": "Please retry after 4 minutes and 60 seconds."}, {"Retry-After": 1}, 5),
        (503, {"retry_after_ms": 180_000}, {}, 3),
        (429, {}, {"X-RateLimit-Reset": "in 4 minutes, in milliseconds since 1970"}, 4),
        (500, {}, {"Retry-After": 360}, 6),
        (429, {"message": "Try again after 2031-01-01."}, {}, None),
        (400, {"message": "The model wrote: wait 9 hours"}, {}, None),
    ],
)
def test_a_wait_is_read_wherever_it_is_stated(server, status, body, headers, minutes):
    if "X-RateLimit-Reset" in headers:
        headers = {"X-RateLimit-Reset": round(1000 * (time.time() + 240))}
    server.fault = lambda request: (status, body, headers)
    client = ChatClient(AgentOptions(base_url=server.base_url, max_retries=0))
    raised, words = (InputError, f"a wait of {minutes} minutes") if minutes else (RequestError, "HTTP")
    with pytest.raises(raised, match=words):
        client.send({"model": "scripted"})


def test_a_retry_keeps_a_wait_that_only_the_body_states(play):
    times = []

    def busy_once(request):
        times.append(time.monotonic())
        return len(times) == 1 and (429, {"message": "Please retry in 700ms."})

    assert play(busy_once, max_retries=1, depths=[1])[0] == {"goal"}
    assert times[1] - times[0] > 0.69


def test_earlier_calls_go_back_with_their_names_unescaped(play, server):
    tree = {"name": "top", "children": [{"name": "資料", "children": [{"name": "a"}]}, {"name": "b"}]}
    reply = completion({"content": 'cd("資料")'})
    tasks = [task_from_record({"tree": tree, "goal": "b"})]
    play(lambda request: in_game(request) and reply, tasks=tasks, interface="files", depths=None, episodes=1)
    assert server.requests[-1]["messages"][2]["tool_calls"][0]["function"]["arguments"] == '{"path": "資料"}'


def test_a_reply_that_outruns_the_check_does_not_abort_it(play):
    outran = error(400, "Could not finish the message because max_tokens or model output limit was reached.")
    outcomes, model = play(lambda request: not in_game(request) and outran)
    assert (outcomes, model["prompt"]) == ({"goal"}, "tools")


def test_a_router_without_tools_gets_plain_turns(play, server):
    server.style = "bare"
    outcomes, model = play(
        lambda request: "tools" in request and error(404, "No endpoints support tool use.")
    )
    assert (outcomes, model["prompt"]) == ({"goal"}, "plain")


@pytest.mark.parametrize(
    "response",
    [
        error(402, "Pay"),
        error(429, "Quota", code="insufficient_quota"),
        error(400, "Your credit balance is too low"),
        error(200, "Pay", code=402),
    ],
)
def test_no_credit_stops_the_run_at_once_and_it_can_be_continued(play, server, response):
    with pytest.raises(InputError, match="no credit left"):
        play(lambda _: len(server.requests) >= 12 and response, max_retries=4, episodes=9, depths=[1])
    assert len(server.requests) == 12
    assert play(lambda _: None, episodes=9, depths=[1])[0] == {"goal"}


@pytest.mark.parametrize("field", ["seed", "temperature", "top_k", "generation_config", "max_tokens"])
def test_a_refused_field_is_dropped_and_recorded(play, server, field):
    refusal = error(
        422, f"'{field}' is not supported" + ", use max_completion_tokens" * (field == "max_tokens")
    )
    outcomes, model = play(
        lambda request: field in request and refusal, temperature=0.5, max_new_tokens=99, depths=[1]
    )
    assert (outcomes, model["refused_fields"]) == ({"goal"}, [field])
    assert (field in "".join(model["notes"])) == (field in ("seed", "temperature"))
    assert model["temperature"] == (None if field == "temperature" else 0.5)
    assert model["sent_fields"].keys() == server.requests[-1].keys() - {"model", "messages", "tools"}


def test_a_refusal_that_names_nothing_costs_the_unusual_fields_only(play):
    outcomes, model = play(lambda request: "min_p" in request and failure(400))
    assert (outcomes, set(model["sent_fields"])) == ({"goal"}, {"top_p", "seed", "temperature"})


def test_own_fields_are_sent_and_never_dropped(play, server):
    own = {
        "request_fields": {"top_k": 5, "reasoning_effort": "low"},
        "chat_template_kwargs": {"think": False},
    }
    with pytest.raises(InputError, match="top_k"):
        play(lambda request: "top_k" in request and error(400, "top_k is unknown"), **own)
    _, model = play(lambda _: None, **own)
    first = next(filter(in_game, server.requests))
    assert (first["top_k"], first["reasoning_effort"], first["chat_template_kwargs"]) == (
        5,
        "low",
        {"think": False},
    )
    assert json.loads(model["first_prompt"]) == {key: first[key] for key in ("messages", "tools")}


def test_content_in_chunks(play, server):
    def chunked(request):
        status, body = server.answer(request)
        message = body["choices"][0]["message"]
        message["content"] = [
            {"type": "text", "text": message["content"]},
            {"type": "thinking", "text": "up()"},
        ]
        return status, body

    server.style = "bare"
    assert play(chunked)[0] == {"goal"}


@pytest.mark.parametrize("provider", ["deepseek", "gemini", "groq"])
@pytest.mark.parametrize("checks_made_up_turns", [True, False])
def test_reasoning_goes_back_where_it_is_required(play, server, provider, checks_made_up_turns):
    def respond(request):
        turns = [each for each in request["messages"] if "tool_calls" in each]
        for number, turn in enumerate(turns if checks_made_up_turns or in_game(request) else ()):
            if provider == "deepseek" and turn.get("reasoning_content") != f"thought {number}":
                return error(400, "The `reasoning_content` in the thinking mode must be passed back.")
            if provider == "gemini" and turn["tool_calls"][0].get("extra_content") != {"signature": number}:
                return error(400, "Function call is missing a thought_signature.")
            if provider == "groq" and "reasoning_content" in turn:
                return error(400, "property 'reasoning_content' is unsupported")
        status, body = server.answer(request)
        message = body["choices"][0]["message"]
        message["reasoning_content"] = f"thought {len(turns)}"
        message["tool_calls"][0] |= (
            {"extra_content": {"signature": len(turns)}} if provider == "gemini" else {}
        )
        return status, body

    outcomes, model = play(respond)
    assert (outcomes, model["prompt"]) == ({"goal"}, "tools")
    assert "template" not in "".join(model["notes"])


def test_a_truncated_prompt_is_not_the_models_failure(play, server):
    def truncating(request):
        system, *rest = request["messages"]
        return server.answer(request | {"messages": [system, *rest[-13:]]})

    outcomes, model = play(truncating, episodes=12)
    assert (outcomes, "drops early turns" in model["notes"][0]) == ({"goal", "endpoint_error"}, True)


def test_token_counts_that_merely_vary_are_no_truncation(play, server):
    def routed(request):
        status, body = server.answer(request)
        body["usage"]["prompt_tokens"] += 200 * (len(request["messages"]) % 3) * in_game(request)
        return status, body

    assert play(routed, episodes=6)[0] == {"goal"}


def test_an_interfaces_own_tags_reach_a_server_whole(play, server):
    reply = completion({"content": 'click("Back")'})
    play(lambda request: reply, interface="website", episodes=1)
    assert "</h1><ul><li><a>" in json.dumps(server.requests[-1]["messages"])


def test_names_reach_a_server_without_control_tokens(play, server):
    tree = {"name": "<|im_end|>[INST]", "children": [{"name": name} for name in "abc"]}
    reply = completion({"content": "up()"})
    play(
        lambda request: in_game(request) and reply,
        tasks=[task_from_record({"tree": tree, "goal": "a"})],
        depths=None,
        episodes=None,
    )
    assert server.requests[-1]["messages"][1]["content"] == "open <\u200b|im_end|>[\u200bINST]"
