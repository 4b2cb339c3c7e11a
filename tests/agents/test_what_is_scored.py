"""A score belongs to what the user gave, says where it came from, and never counts our limits as errors."""

import csv
import json
import shutil
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from agents import evaluate, load_agent, read_episodes
from agents.evaluation.report import results_table, success_label
from agents.families.loading import load_model
from agents.rollouts import SearcherAgent
from tests.agents.test_providers import error, play, server  # noqa: F401
from tests.support.scripted import in_game
from training.compare import compare
from tree_tasks import UP, Move, Outcome, read_tasks
from tree_tasks.errors import InputError, InputWarning


def flat_tree(number):
    return {"tree": {"name": f"t{number}", "children": [{"name": name} for name in "abc"]}}


def test_trees_without_goals_are_all_played_in_any_order_and_each_is_stored_once(tmp_path):
    trees = list(map(flat_tree, range(20)))
    rows = [
        evaluate(["random", "dfs"], tmp_path / name, tasks=given, episodes=100, quiet=True)["rows"]
        for name, given in (("forward", trees), ("reversed", trees[::-1]))
    ]
    assert rows[0] == rows[1]
    assert set(Counter(each.task.names for each in read_episodes(tmp_path / "forward")).values()) == {10}
    assert len((tmp_path / "forward" / "trees.jsonl").read_text().splitlines()) == 20
    with pytest.warns(InputWarning, match="15 trees of depth 1 are not played"):
        evaluate("dfs", tmp_path / "few", tasks=trees, episodes=5, quiet=True)


def test_a_run_on_its_own_trees_draws_new_goals_and_is_scored_on_all(cli, tmp_path):
    trees = [
        {
            "tree": {
                "name": f"t{n}",
                "children": [
                    {"name": "src", "children": [{"name": x} for x in "ab"]},
                    {"name": "lib", "children": [{"name": x} for x in "ab"]},
                ],
            }
        }
        for n in range(4)
    ]
    (tmp_path / "trees.json").write_text(json.dumps(trees))
    flags = "--base_steps 0 --max_positions 128 --max_steps 4 --eval_episodes 8 --analyze false".split()
    assert cli("train", "--tasks", tmp_path / "trees.json", *flags, "--output_dir", tmp_path / "run")[0] == 0
    assert len({each.task.names for each in read_episodes(tmp_path / "run" / "evaluation")}) == 4
    assert "its training trees" in cli("compare", tmp_path / "run", "--output_dir", tmp_path / "table")[1]


@pytest.mark.parametrize("change", ["nothing", "more tokens", "trained tokens", "other keys", "other shapes"])
@torch.no_grad()
def test_an_adapter_is_applied_whole_or_refused_with_the_cause(tiny_lm, tmp_path, change):
    model, ids = load_model(tiny_lm("llama")).model, torch.tensor([[1, 5, 9]])
    if change.endswith("tokens"):
        model.resize_token_embeddings(700)
    tables = ["embed_tokens", "lm_head"] if change == "trained tokens" else None
    lora = LoraConfig(r=2, target_modules=["q_proj"], modules_to_save=tables, init_lora_weights=False)
    tuned = get_peft_model(model, lora).eval()
    for name, weight in tuned.named_parameters():
        if "modules_to_save" in name:
            weight += torch.randn_like(weight)
    tuned.save_pretrained(tmp_path, save_embedding_layers=change.endswith("tokens"))
    weights = load_file(file := tmp_path / "adapter_model.safetensors")
    if change == "other keys":
        save_file({key.replace("layers", "blocks"): value for key, value in weights.items()}, file)
    if change == "other shapes":
        save_file({key: value.repeat(2, 2) for key, value in weights.items()}, file)
    if change.startswith("other"):
        with pytest.raises(InputError, match=r"matches no layer|size mismatch"):
            load_agent(tmp_path)
    else:
        torch.testing.assert_close(
            load_agent(tmp_path).model(ids).logits, tuned(ids).logits, atol=1e-4, rtol=0
        )


def test_each_row_keeps_its_own_split_and_step_limit(tmp_path):
    evaluate("dfs", tmp_path / "a", split="train", depths=[1], episodes=2, quiet=True)
    results = evaluate("dfs", tmp_path / "a", depths=[2], episodes=2, quiet=True)
    assert ([row["tasks"]["split"] for row in results["rows"]], results["tasks"]) == (["train", "test"], None)
    for name, limit in (("dfs", 8), ("ranked-dfs", 16)):
        results = evaluate(
            name, tmp_path / "b", benchmark="horizon", episodes=2, step_limit=limit, quiet=True
        )
    assert ([row["step_limit"] for row in results["rows"]], results["step_limit"]) == ([8, 16], None)


def asked(*goals):
    return {"tasks": [flat_tree(0) | {"goal": goal, "query": f"find {goal}"} for goal in goals]}


@pytest.mark.parametrize(
    ("first", "second", "apart"),
    [
        ({}, {}, None),
        ({"tasks": [flat_tree(0)]}, {"tasks": [flat_tree(0)]}, None),
        (asked("a", "b") | {"cut": [1, 2]}, asked("a", "b") | {"cut": [1, 2]}, None),
        ({}, {"split": "train"}, "train split"),
        ({}, {"episodes": 3}, "episodes 3"),
        ({}, {"lenient": True}, "lenient"),
        ({}, {"name_pool": 99}, "name pool 99"),
        ({"goal_prior": [0.5, 0.3, 0.2]}, {"goal_prior": [0.501, 0.3, 0.199]}, "0.501"),
        ({"tasks": [flat_tree(0)]}, {"tasks": [flat_tree(1)]}, "own trees"),
        (asked("a", "b"), asked("a", "c"), "own trees"),
        ({"benchmark": "horizon", "step_limit": 8}, {"benchmark": "horizon", "step_limit": 16}, "limit 16"),
    ],
)
def test_rows_are_merged_if_only_their_seeds_differ(tmp_path, first, second, apart):
    folders = [tmp_path / "0", tmp_path / "1"]
    for seed, options in enumerate((first, second)):
        depths = {} if "benchmark" in options else {"depths": [1]}
        evaluate("dfs", folders[seed], seed=seed, quiet=True, **{"episodes": 2} | depths | options)
    lines = {line.folders: line for line in compare(folders)}
    if apart:
        line, other = lines[str(folders[1])], lines[str(folders[0])]
        assert apart in line.trees + line.settings != other.trees + other.settings
    else:
        assert [(key, line.games) for key, line in lines.items()] == [(f"{folders[0]}, {folders[1]}", 4)]


def test_other_rules_in_a_file_of_the_same_name_are_another_line(server, tmp_path):  # noqa: F811
    options = {"base_url": server.base_url, "depths": [1], "episodes": 1, "quiet": True}
    for seed, rules in enumerate(["Search.", "Search.", "Search well."]):
        (file := tmp_path / "rules.txt").write_text(rules)
        evaluate("scripted", tmp_path / str(seed), seed=seed, rules_file=str(file), **options)
    assert [line.runs for line in compare([tmp_path / seed for seed in "012"])] == [2, 1]


def test_a_difference_over_seeds_is_in_range_has_a_width_and_survives_a_further_seed(tmp_path):
    loser = SearcherAgent("loser", lambda _: UP)
    for seed, models in enumerate([["dfs", loser, "random"], ["dfs", loser, "random"], ["dfs"]]):
        evaluate(models, tmp_path / str(seed), seed=seed, depths=[1], episodes=4, quiet=True)
    dfs, lost, random = compare([tmp_path / seed for seed in "012"])
    assert (dfs.runs, lost.difference["mean"], lost.note) == (3, -1, "paired over 8 games of 2 runs")
    for line in (lost, random):
        assert -1 <= line.difference["low"] < line.difference["high"] <= 1


def test_no_rate_is_shown_without_its_unscored_games(cli, tmp_path):
    picky = SearcherAgent("picky", lambda game: 1 if game.task.goal == 1 else Move(None, Outcome.CUT_SHORT))
    results = evaluate(picky, tmp_path / "run", **asked(*"abbc"), quiet=True)
    bounds = "0.250 to 1.000 with 3 unscored as lost or won"
    assert bounds in results_table(results).markdown()
    assert bounds in success_label(results["rows"][0])
    cli("compare", tmp_path / "run", "--output_dir", tmp_path)
    for suffix in ("html", "md", "tex", "csv"):
        assert bounds in (tmp_path / f"compare.{suffix}").read_text()
    (row,) = csv.DictReader((tmp_path / "compare.csv").read_text().splitlines())
    assert (row["value"], row["games"], row["scored_games"]) == ("1.0", "4", "1")


def test_training_goals_are_played_only_if_asked(server, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.chdir(tmp_path)
    (source := tmp_path / "source").mkdir()
    (source / "code.py").write_text("".join(f"def f{n}(): 'Does {n}.'\n" for n in range(20)))
    agent = shutil.copytree(Path(__file__).parents[1] / "released/samples-3/chat-run", "scripted")
    held_out = {task.query for task in read_tasks(source, split="test")}

    def games(*models, **options):
        costs = evaluate(models, tmp_path / "no", tasks=source, dry_run=True, quiet=True, **options)["cost"]
        return {cost["games"] for cost in costs.values()}

    assert games("dfs", "nobody/nothing") == games(agent, split="all") == {20}
    assert games("dfs", load_agent(agent)) == games("bundled-chat") == games(agent) == {len(held_out)}

    options = {"tasks": source, "cut": [1, 2], "step_limit": 1, "quiet": True}
    evaluate([agent, "dfs"], tmp_path / "served", base_url=server.base_url, **options)
    assert {episode.task.query for episode in read_episodes(tmp_path / "served")} == held_out
    with pytest.raises(InputError, match="with their --split"):
        evaluate("random", tmp_path / "served", **options)
    assert "all goals" in results_table(evaluate("random", tmp_path / "all", **options)).markdown()


def test_runs_are_merged_across_a_new_default_but_not_with_an_outdated_evaluation(short_run, tmp_path):
    other = shutil.copytree(short_run, tmp_path / "other")
    for name, change in (
        ("run.json", lambda run: run["recipe"].pop("lam_fraction", run["recipe"].pop("detach_critic"))),
        ("evaluation/results.json", lambda results: results.update(seed=1)),
    ):
        stored = json.loads((other / name).read_text())
        change(stored)
        (other / name).write_text(json.dumps(stored))
    assert {line.runs for line in compare([short_run, other])} == {2}
    (other / "evaluation" / "results.json").unlink()
    evaluate("dfs", other / "evaluation", depths=[1], episodes=2, overwrite=True, quiet=True)
    with pytest.raises(InputError, match="other weights"):
        compare([other])


def test_an_edited_table_is_never_replaced(cli, tmp_path):
    evaluate("dfs", tmp_path / "a", depths=[1], episodes=2, quiet=True)
    command = ["compare", tmp_path / "a", "--output_dir", tmp_path]
    assert cli(*command)[0] == cli(*command)[0] == 0
    (tmp_path / "compare.tex").write_text("mine")
    assert ("compare.tex was edited" in cli(*command)[2], (tmp_path / "compare.tex").read_text()) == (
        True,
        "mine",
    )


@pytest.mark.parametrize(("limit", "outcome"), [(None, "cut_short"), (256, "reply_cut_off")])
def test_a_long_reply_is_a_mistake_only_under_the_users_limit(play, server, tmp_path, limit, outcome):  # noqa: F811
    no_message = 200, {"choices": [{"finish_reason": "length"}]}
    assert play(lambda request: in_game(request) and no_message, max_new_tokens=limit)[0] == {outcome}
    assert {request.get("max_tokens") for request in server.requests} == {limit}
    (row,) = json.loads((tmp_path / "results.json").read_text())["rows"]
    assert (row["success_rate"], bool(row["without_mistake"])) == ((0, True) if limit else (None, False))


def test_a_local_model_that_outruns_our_default_is_cut_short(tiny_lm, caller, tmp_path, monkeypatch):
    monkeypatch.setattr("agents.policies.writing.LOCAL_REPLY_TOKENS", 2)
    (row,) = evaluate(tiny_lm("llama", "qwen"), tmp_path, depths=[1], episodes=2, quiet=True)["rows"]
    assert (row["outcomes"]["cut_short"], row["success_bounds"]) == (2, [0, 1])
    assert [
        load_agent(caller, max_new_tokens=limit).describe()["max_new_tokens"] for limit in (None, 256)
    ] == [20, 256]


def test_the_budget_counts_all_that_is_billed_or_says_that_it_cannot(play, server):  # noqa: F811
    def billing(usage):
        return lambda request: (200, server.answer(request)[1] | {"usage": usage})

    reasoned = {"prompt_tokens": 10, "completion_tokens": 5, "total_tokens": 1000}
    play(billing(reasoned), token_budget=10_000, depths=[1], episodes=50)
    assert 10 <= len(server.requests) < 15
    with pytest.raises(InputError, match="token_budget cannot hold"):
        play(billing(None), token_budget=10_000, overwrite=True)


def test_a_provider_that_says_to_wait_gets_no_request_meanwhile(play, server):  # noqa: F811
    times = []

    def limited(seconds):
        return lambda request: (
            in_game(request) and (times.append(time.monotonic()), (429, {}, {"Retry-After": seconds}))[1]
        )

    assert play(limited(0.3), episodes=2)[0] == {"endpoint_error"}
    assert times[1] - times[0] >= 0.3
    with pytest.raises(InputError, match="a wait of 10 minutes"):
        play(limited(600), max_retries=4)
    assert len(times) == 3


@pytest.mark.parametrize(
    "response",
    [
        error(422, "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4097."),
        error(422, "Input validation error: `inputs` must have less than 1024 tokens. Given: 1200"),
        error(403, "Input token count + max_tokens parameter must be less than the context length"),
        error(400, "input length and `max_tokens` exceed context limit: 190000 + 20000 > 200000"),
    ],
)
def test_a_prompt_that_is_too_long_is_known_in_each_providers_words(play, response):  # noqa: F811
    assert play(lambda request: in_game(request) and response)[0] == {"context_full"}


def test_a_refusal_of_tools_keeps_its_reason(play, server):  # noqa: F811
    server.style, refusal = "bare", error(400, "Function tools with reasoning_effort are not supported.")
    assert "are not supported" in play(lambda request: "tools" in request and refusal)[1]["notes"][0]
