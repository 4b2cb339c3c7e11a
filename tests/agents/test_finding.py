"""The benchmark `find`, its measures and its baselines. The encoder here compares words, with no model."""

import re
import sys
from functools import cache, partial

import pytest
from datasets import load_dataset
from peft import LoraConfig, get_peft_model
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from agents import evaluate, load_agent, read_episodes, rollout
from agents.policies.encoder import EncoderRanker, EncoderSearcher, SentenceEncoder
from agents.reporting.intervals import mean_of_shares
from agents.rollouts import SearcherAgent
from hub_cards import build_dataset, push
from training.compare import compare
from tree_tasks import UP, Episode, InputError, Stream, TaskFamily, read_tasks, task_from_record
from tree_tasks.errors import InputWarning
from tree_tasks.game.searchers import path_efficiency
from tree_tasks.sources.benchmark import Fingerprints
from tree_tasks.sources.find import FOR_TRAINING, PUBLIC, FindTasks
from tree_tasks.sources.picking import with_shuffled_queries


@cache
def stems(text):
    return {word[:5] for word in re.findall("[a-z]{4,}", text.lower())}


class SharedWords:
    identity = {}  # noqa: RUF012

    def likeness(self, choices):

        return [[len(stems(query) & stems(name)) for name in names] for query, names in choices]


def ranked_by(key):
    def move(episode):
        task, moves = episode.task, episode.right_moves()
        return (
            UP
            if moves[0] == UP
            else max(moves, key=lambda child: key(task, task.children(episode.node)[child - 1]))
        )

    return SearcherAgent("blind", move)


DFS = load_agent("dfs")
RANKED = EncoderSearcher("ranked", SharedWords(), backtracks=True)
BLIND = {
    "first": ranked_by(lambda task, node: -node),
    "last": ranked_by(lambda task, node: node),
    "longest": ranked_by(lambda task, node: len(task.names[node])),
    "shortest": ranked_by(lambda task, node: -len(task.names[node])),
    "fullest": ranked_by(lambda task, node: task.subtree_sizes[node]),
    "emptiest": ranked_by(lambda task, node: -task.subtree_sizes[node]),
}


@cache
def tasks_of(tier, shuffled):
    """Whole trees take 100 actions a game, so they get fewer games."""
    tasks = FindTasks(tiers=[tier]).fixed(50 if tier == "whole" else None, 0)
    return list(with_shuffled_queries(tasks) if shuffled else tasks)


@cache
def efficiencies(agent, tier, shuffled=False):
    tasks = tasks_of(tier, shuffled)
    games = rollout(agent, [Episode(task, Stream(index)) for index, task in enumerate(tasks)])
    return [path_efficiency(game.task, len(game.steps), game.outcome) for game in games]


def gain_over_blind_dfs(agent, tier, shuffled=False):
    pairs = zip(efficiencies(agent, tier, shuffled), efficiencies(DFS, tier), strict=True)
    return mean_of_shares([ours - theirs for ours, theirs in pairs], least=-1)


def test_the_benchmarks_tasks_are_pinned():
    found = Fingerprints(FindTasks().fixed(None, 0))
    assert {found.benchmark(cell) for cell in found.counts} == {"find-v1"}


@pytest.mark.parametrize("levels", [2, 3])
def test_a_cut_has_three_to_five_children_and_level_leaves(levels):
    for task in FindTasks(tiers=[f"cut{levels}"]).fixed(30, 1):
        assert {len(task.path_to(leaf)) - 1 for leaf in task.leaves} == {levels}
        assert {task.count(node) for node in range(len(task.names))} <= {0, 3, 4, 5}


@pytest.mark.parametrize("tier", ["cut2", "cut3", "whole"])
def test_only_its_own_query_helps_the_ranked_searcher(tier):
    assert gain_over_blind_dfs(RANKED, tier)["low"] > 0
    control = gain_over_blind_dfs(RANKED, tier, shuffled=True)
    assert control["low"] <= 0 <= control["high"]


@pytest.mark.parametrize("tier", ["cut2", "cut3", "whole"])
@pytest.mark.parametrize("name", BLIND)
def test_order_length_and_size_give_no_goal_away(tier, name):
    gain = gain_over_blind_dfs(BLIND[name], tier)
    assert gain["low"] <= 0 <= gain["high"]


def test_training_never_meets_a_test_goal_or_a_held_out_hierarchy():
    def goals(split):
        return {task.query for task in FindTasks(tiers=["cut2"], split=split).fixed(300, 0)}

    assert not goals("train") & goals("test")
    assert [name for name in PUBLIC if name not in FOR_TRAINING] == ["icd", "cwe"]
    for split in ("train", "validation"):
        with pytest.raises(InputError, match="held out"):
            FindTasks(["cwe"], split=split)


def test_the_measures_of_games_worked_by_hand(tmp_path):
    games = [[1, 1], [1, 2, UP, 1], [2, 1, UP, 2, UP, 3, UP, UP, 1, 1], [2, 1, 1]]
    task = TaskFamily(2).task(0, 0)
    tasks = [task.with_goal(4, str(number)) for number in range(len(games))]
    scripted = SearcherAgent("scripted", lambda game: games[int(game.task.query)][len(game.steps)])
    found = evaluate(scripted, tmp_path, tasks=tasks, step_limit=12, quiet=True)["rows"][0]["finding"]
    assert found["spl"]["mean"] == pytest.approx((1 + 0.5 + 0.2 + 0) / 4)
    assert {budget: each["mean"] for budget, each in found["success_within"].items()} == {
        "5": 0.5,
        "10": 0.75,
        "12": 0.75,
    }
    assert (found["first_choice"]["mean"], found["recovery"]["mean"]) == (4 / 7, 2 / 3)
    assert found["found_after"] == [[2, 0.25], [4, 0.5], [10, 0.75], [12, 0.75]]


@pytest.mark.parametrize(("count", "wins"), [(10, 0.1), (50, 0.02), (200, 0.5)])
def test_the_interval_of_spl_covers_the_truth(count, wins):
    def covers(stream):
        found = mean_of_shares([stream.random() * (stream.random() < wins) for _ in range(count)])
        return found["low"] <= wins / 2 <= found["high"]

    assert sum(covers(Stream(run)) for run in range(300)) >= 0.93 * 300


@pytest.fixture
def own(tmp_path):
    paths = [
        f"shop/{kind}/{colour} {kind}"
        for kind in ("boots", "coats", "hats")
        for colour in ("black", "green", "white")
    ]
    (tmp_path / "tree.txt").write_text("\n".join(paths))
    rows = "".join(f"some <b>{path.rpartition('/')[2]},{path}\n" for path in paths)
    (tmp_path / "queries.csv").write_text(f"query,goal\n{rows}")
    return {"tasks": tmp_path / "tree.txt", "queries": tmp_path / "queries.csv"}


def test_an_evaluation_with_queries_is_stored_continued_compared_and_published(own, tmp_path, page):
    run = partial(evaluate, output_dir=tmp_path / "out", quiet=True, **own)
    run(["dfs"], episodes=4)
    blind, ranked, greedy = run(["dfs", RANKED, EncoderSearcher("greedy", SharedWords(), backtracks=False)])[
        "rows"
    ]
    assert (blind["episodes"], blind["interface"], blind["task_group"]) == (9, "files", "queries")
    assert blind["finding"]["spl"]["mean"] < ranked["finding"]["spl"]["mean"] == greedy["success_rate"] == 1
    assert all(played.task.query in played.transcript for played in read_episodes(tmp_path / "out"))
    assert len((tmp_path / "out" / "trees.jsonl").read_text().splitlines()) == 1
    first, second, _ = compare([tmp_path / "out"])
    assert (second.measure, second.difference["mean"]) == ("SPL", pytest.approx(1 - first.value))
    assert "SPL is the mean" in push(tmp_path / "out", "me/results", dry_run=True).card
    page.goto((tmp_path / "out" / "report.html").as_uri())
    assert 'Find: "some <b>' in page.inner_text("#log")
    with pytest.raises(InputError, match="holds a run with queries"):
        evaluate("dfs", tmp_path / "out")


def test_a_dry_run_counts_the_queries(own, tmp_path, capsys):
    costs = [
        evaluate("m", tmp_path / "o", dry_run=True, cut=cut, **own)["cost"]["m"] for cut in (None, (1, 2))
    ]
    assert costs[0]["games"] == costs[1]["games"] == 9
    assert costs[0]["requests"] > costs[1]["requests"]
    assert "no help from the queries" in capsys.readouterr().out


@pytest.mark.parametrize("model", ["bundled", "constructed"])
def test_an_agent_that_cannot_read_a_query_says_so(cli, own, tmp_path, model):
    flags = ["--model", model, "--tasks", own["tasks"], "--queries", own["queries"]]
    assert "cannot read a query" in cli("evaluate", *flags, "--output_dir", tmp_path / "out")[2]
    assert "cannot read a query" in cli("play", *flags)[2]


def test_a_dataset_keeps_its_queries_and_splits_them_by_goal(own, tmp_path):
    manifest = build_dataset(tmp_path / "data", cut=(2, 2), quiet=True, **own)
    rows = load_dataset(str(tmp_path / "data"), "tasks")
    assert sorted(query for split in rows.values() for query in split["query"]) == sorted(
        task.query for task in read_tasks(own["tasks"], queries=own["queries"])
    )
    assert (
        Fingerprints(read_tasks(tmp_path / "data", split="train")).overall()
        == manifest["splits"]["train"]["fingerprint"]
    )


def test_an_encoder_ranks_as_its_own_files_say(cli, tiny_encoder, own, tmp_path):
    modules = [Transformer(tiny_encoder, max_seq_length=8), Pooling(12, "max"), Dense(12, 6)]
    prompts = {"query": "q ", "document": "d "}
    model = SentenceTransformer(modules=modules, prompts=prompts, similarity_fn_name="dot", device="cpu")
    model.save(str(tmp_path / "encoder"), create_model_card=False)
    name, query = f"encoder-dfs:{tmp_path / 'encoder'}", "warm " * 600
    (ours,) = load_agent(name)._encoder.likeness([(query, ["a", "parseLong_name.py"])])
    vectors = model.encode([f"q {query}", "d a", "d parse Long name"])
    assert ours == pytest.approx(vectors[1:] @ vectors[0], abs=1e-4)
    status, out, _ = cli("play", "--tasks", own["tasks"], "--query", "warm", "--model", name)
    assert (status, len(re.findall(r"^  \w+/\w+ \w+$", out, re.M))) == (0, 5)

    model[2].save(str(tmp_path / "encoder" / "2_Dense"), safe_serialization=False)
    (tmp_path / "encoder" / "2_Dense" / "model.safetensors").unlink()
    with pytest.raises(InputError, match="not in safetensors"):
        load_agent(name)


def test_an_encoder_that_is_an_adapter_ranks_as_its_merged_model(tiny_encoder, tmp_path):
    lora = LoraConfig(r=2, target_modules=["value"], init_lora_weights=False)
    tuned = get_peft_model(AutoModel.from_pretrained(tiny_encoder), lora)
    tuned.save_pretrained(tmp_path / "adapter")
    tuned.merge_and_unload().save_pretrained(tmp_path / "merged")
    for folder in ("adapter", "merged"):
        AutoTokenizer.from_pretrained(tiny_encoder).save_pretrained(tmp_path / folder)
    base, adapter, merged = (
        SentenceEncoder(str(folder)).likeness([("warm", ["hats", "coats"])])[0]
        for folder in (tiny_encoder, tmp_path / "adapter", tmp_path / "merged")
    )
    assert adapter == pytest.approx(merged, abs=1e-4)
    assert adapter != pytest.approx(base, abs=1e-4)


def test_a_cross_encoder_and_a_missing_extra_are_named(tiny_encoder, tmp_path, monkeypatch):
    for part in (AutoModelForSequenceClassification, AutoTokenizer):
        part.from_pretrained(tiny_encoder).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="is a CrossEncoder"):
        load_agent(f"encoder-dfs:{tmp_path}")
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(InputError, match="needs the extra find"):
        load_agent("encoder-dfs")


def test_an_encoder_reads_no_name_that_the_interface_hides(own):
    games = [Episode(task, interface="updown") for task in read_tasks(own["tasks"], queries=own["queries"])]
    with pytest.warns(InputWarning, match="updown lists no names"):
        rollout(RANKED, games)
    assert {step.move.action for game in games for step in game.steps[:2]} == {1}


@pytest.mark.parametrize("memory", ["all", "last:0", "own:9"])
def test_the_ranker_walks_to_the_best_paths_in_turn(memory):
    names = ["shop", "coats", "hats", "green wool", "black", "green", "white"]
    record = {"names": names, "parents": [-1, 0, 0, 1, 1, 2, 2], "goal": "black"}
    task = task_from_record(record | {"query": "green wool coats, or green hats"})
    (game,) = rollout(EncoderRanker("rank", SharedWords()), [Episode(task, lenient=True, memory=memory)])
    walk = [task.names[step.node] for step in game.steps if not step.is_forget]
    assert walk == "coats,green wool,coats,shop,hats,green,hats,shop,coats,black".split(",")
    assert (game.outcome, game.actions) == ("goal", 10)


def test_the_ranker_needs_the_lenient_rules_and_says_what_it_reads(cli, tiny_encoder, own, tmp_path):
    flags = ["--model", f"encoder-rank:{tiny_encoder}", "--tasks", own["tasks"], "--queries", own["queries"]]
    status, _, error = cli("evaluate", *flags, "--output_dir", tmp_path / "strict")
    assert (status, "give --lenient" in error) == (2, True)
    status, out, error = cli("evaluate", *flags, "--lenient", "--output_dir", tmp_path / "out")
    assert (status, "reads the whole tree" in out + error) == (0, True)


@pytest.mark.parametrize("memory", ["last:0", "folded", "own:8"])
def test_an_encoder_searches_alike_under_any_memory(own, memory):
    tasks = [task.with_goal(task.goal, "hats") for task in read_tasks(own["tasks"], queries=own["queries"])]
    whole, limited = (
        rollout(RANKED, [Episode(task, memory=kind) for task in tasks]) for kind in ("all", memory)
    )
    assert [(game.outcome, game.actions) for game in limited] == [("goal", game.actions) for game in whole]


def test_a_chat_model_trains_on_new_cuts_and_is_scored_on_unseen_goals(cli, caller, own, tmp_path):
    flags = "--cut 2 2 --max_steps 4 --per_device_train_batch_size 2 --eval_episodes 4".split()
    given = ["--tasks", own["tasks"], "--queries", own["queries"], "--output_dir", tmp_path / "run"]
    status, out, error = cli("train", "--model_name_or_path", caller, *flags, *given)
    assert (status, "test split of its own tasks" in out) == (0, True), error
    scored = {played.task.query for played in read_episodes(tmp_path / "run" / "evaluation")}
    assert scored == {task.query for task in read_tasks(own["tasks"], queries=own["queries"], split="test")}
    assert str(tmp_path) not in push(tmp_path / "run", "me/agent", dry_run=True).card
