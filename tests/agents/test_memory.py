"""Local models and evaluations under each memory."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from agents import evaluate, load_agent, read_episodes
from agents.evaluation.transcripts import LONG_GAME, StoredEpisode, write_episodes
from agents.policies.base import Player
from agents.policies.constrained import ConstrainedPolicy
from agents.policies.writing import WritingPolicy
from training.compare import compare
from tree_tasks import FORGET, UP, Episode, InputError, Move, Outcome, Stream, TaskFamily, randomized_dfs
from tree_tasks.game.searchers import should_forget
from tree_tasks.sources.picking import without_goal

MEMORIES = ("all", "last:3", "folded", "own:12")
RELEASED = Path(__file__).parents[1] / "released"
SLIP = Move(None, Outcome.UNREADABLE_REPLY, "Hm.")


def games(count, memory, depth=2, **rules):
    tasks = (without_goal(TaskFamily(depth, name_pool=40).task(0, index)) for index in range(count))
    return [Episode(task, Stream(index), memory=memory, **rules) for index, task in enumerate(tasks)]


def search(game):
    return FORGET if should_forget(game) else randomized_dfs(game)


@torch.no_grad()
def plain_log_probs(policy, ids):
    return policy.model(torch.tensor([ids])).logits[0].log_softmax(-1)


def expected_logits(policy, game):
    """What the policy first samples from, by plain passes on a new rendering of the shown turns."""
    ids, calls = policy.format.render(game).latest()
    if isinstance(policy, WritingPolicy):
        return plain_log_probs(policy, ids)[-1]
    if isinstance(policy, ConstrainedPolicy):
        trie, numbers = policy.table.trie_of(calls)
        log_probs = plain_log_probs(policy, [*ids, *trie.branches[0].stem])[-1:]
        return policy.table.options(log_probs, torch.tensor(numbers[:1]))[0]
    passes = (plain_log_probs(policy, [*ids, *call])[len(ids) - 1 : -1] for call in calls)
    return torch.stack([each[range(len(call)), call].sum() for each, call in zip(passes, calls, strict=True)])


def check_logits(policy, batch, monkeypatch):
    """Play a search, and compare the cached logits at each turn. Row i ends i moves before the others."""
    player, sampled = policy.begin([game.default_to(policy.interface) for game in batch]), {}

    def sample(rows, logits):
        for row, values in zip(rows, logits, strict=True):
            sampled.setdefault(row, values)
        return Player.sample(player, rows, logits)

    monkeypatch.setattr(player, "sample", sample)
    for rendering in player.renderings:  # The search's moves are made in place of what the model wrote.
        monkeypatch.setattr(rendering, "wrote", lambda _: None)
    for turn in range(14):
        live = [row for row in range(len(batch)) if turn < 14 - row]
        sampled.clear()
        player(live)
        for row in live:
            expected = expected_logits(policy, batch[row]).softmax(-1)
            cached = sampled[row][: len(expected)].softmax(-1)
            torch.testing.assert_close(
                cached.clamp(1e-20).log(), expected.clamp(1e-20).log(), atol=5e-3, rtol=0
            )
            batch[row].step(search(batch[row]))
    assert any(step.is_forget for step in batch[0].steps) == (batch[0].memory.kind == "own")


@pytest.fixture(scope="module")
def bundled():
    return load_agent("bundled")


@pytest.fixture(scope="module")
def paper():
    policy = load_agent(RELEASED / "samples" / "paper-run")
    torch.manual_seed(0)
    for matrix in policy.model.matrices().values():
        matrix.data.normal_()
    return policy


@pytest.mark.parametrize("memory", MEMORIES[:3])
@pytest.mark.parametrize(("model", "rows"), [("bundled", 1), ("bundled", 3), ("paper", 1), ("paper", 3)])
def test_a_model_of_words_gives_the_logits_of_the_shown_turns(request, monkeypatch, model, rows, memory):
    batch = [*games(1, memory, depth=3), *games(rows, memory)[1:]]  # Folding then parts their lengths.
    check_logits(request.getfixturevalue(model), batch, monkeypatch)


@pytest.fixture(
    scope="module", params=["constrained", "likelihood", "generate", "scored", "prompted", "chat"]
)
def text_model(request, tiny_lm):
    if request.param == "chat":
        return load_agent(RELEASED / "samples-3" / "chat-run", max_new_tokens=2)
    mode = {"scored": "likelihood", "prompted": "generate"}.get(request.param, request.param)
    limit = {"max_new_tokens": 2} if mode == "generate" else {}
    return load_agent(tiny_lm("llama", None if mode == request.param else "drops_calls"), mode=mode, **limit)


@pytest.mark.parametrize("memory", MEMORIES)
def test_a_text_model_gives_the_logits_of_the_shown_turns(text_model, monkeypatch, memory):
    check_logits(text_model, games(2, memory), monkeypatch)


@pytest.mark.parametrize("mode", ["constrained", "likelihood"])
def test_a_text_model_can_choose_to_forget(tiny_lm, monkeypatch, mode):
    policy, (game,) = load_agent(tiny_lm("llama"), mode=mode), games(1, "own:3")
    game.step(1)
    monkeypatch.setattr(Player, "sample", lambda _, rows, logits: {0: int((logits[0] > -1e4).sum()) - 1})
    assert policy.format.tokenizer.decode(policy.format.render(game).calls[-1]) == " forget()"
    assert policy.begin([game])([0]) == [Move(FORGET)]


def test_a_chat_agent_is_shown_its_own_tokens_only_at_the_turns_that_are_left():
    policy, (game,) = load_agent(RELEASED / "samples-3" / "chat-run"), games(1, "folded")
    rendering = policy.format.render(game.default_to(policy.interface))
    for turn, action in enumerate([1, 1, UP, UP, 2]):
        rendering.latest()
        rendering.wrote([100 + turn])
        game.step(action)
    assert [turn.move for turn in rendering.turns] == [(), (100,), (103,), (104,)]


def test_a_model_with_no_word_for_forgetting_is_unable(bundled, tmp_path):
    options = {"benchmark": "memory", "episodes": 2, "quiet": True}
    rows = {row["memory"]: row for row in evaluate(bundled, tmp_path, **options)["rows"]}
    assert (rows["own:24"]["unable"], rows["own:24"]["horizon"]) == (True, None)
    assert [rows[memory]["first_mistakes"] for memory in ("all", "folded")] == [{}, {}]
    assert rows["last:24"]["causes"] == {"fact no longer shown": 2}
    assert rows["folded"]["prompt_tokens"] < rows["all"]["prompt_tokens"]


@pytest.mark.parametrize("memory", ["folded", "last:9"])
def test_names_are_used_again_only_once_no_shown_turn_has_them(bundled, memory):
    words = type(bundled.format)(bundled.format.tokenizer, 3, 30)
    game = Episode(TaskFamily(12 if memory == "last:9" else 4).task(0, 0).with_goal(-1), memory=memory)
    rendering = words.render(game)
    for _ in range(230):
        names = [seen.name for seen in game.shown.observations]
        tokens = [turn.seen[-1] for turn in rendering.turns]
        assert list(map(tokens.index, tokens)) == list(map(names.index, names))
        game.step(randomized_dfs(game))
    assert len({seen.name for seen in game.observations}) > 90


def test_a_long_game_is_stored_small_and_read_back_equal(tmp_path):
    game = Episode(
        without_goal(TaskFamily(12).task(0, 0)), memory="folded", lenient=True, step_limit=LONG_GAME + 5
    )
    game.step(UP)
    while game.outcome is None:
        game.step(SLIP._replace(reply=None) if len(game.steps) == 77 else randomized_dfs(game))
    stored = StoredEpisode.of(game, "dfs", 0, 0)
    write_episodes(tmp_path, [stored])
    assert list(read_episodes(tmp_path)) == [stored]
    assert (stored.steps[0].error, stored.steps[77].is_slip) == ("up_at_root", True)
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) < 2.1 * LONG_GAME


def test_memories_are_added_to_a_folder_and_compared_as_rows_of_their_own(tmp_path):
    options = {"depths": [3], "episodes": 4, "no_goal": True, "quiet": True}
    evaluate("shown-dfs", tmp_path, memory=["folded", "last:2"], **options)
    before = list(read_episodes(tmp_path))
    results = evaluate("shown-dfs", tmp_path, memory=["all", "last:02", "own:10"], **options)
    assert list(read_episodes(tmp_path))[:8] == before
    rates = {"all": 1, "folded": 1, "last:2": 0, "own:10": 1}
    assert {row["memory"]: row["success_rate"] for row in results["rows"]} == rates
    assert ({row["episodes"] for row in results["rows"]}, results["unfinished"]) == ({4}, {})
    assert len({row["task_fingerprint"] for row in results["rows"]}) == 1
    own = results["rows"][-1]
    assert (own["mean_actions"], own["needed_turns_erased"], own["held_over_fewest"]) == (78, 0, 1)
    lines = compare([tmp_path])
    assert [line.settings for line in lines] == ["", "memory folded", "memory last:2", "memory own:10"]
    assert [line.difference["mean"] for line in lines[1:]] == [0, -1, 0]


def test_an_old_lenient_folder_opens_as_played_and_is_not_continued(tmp_path):
    folder = shutil.copytree(RELEASED / "samples-2" / "evaluation", tmp_path / "old")
    for name in ("settings.json", "results.json"):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | {"lenient": True}))
    before = [episode.transcript for episode in read_episodes(folder)]
    with pytest.raises(InputError, match="earlier version of the lenient rules"):
        evaluate("dfs", folder, depths=[1], lenient=True, quiet=True)
    assert [episode.transcript for episode in read_episodes(folder)] == before
    assert "rules version 1" in compare([folder])[0].settings


def test_an_old_horizon_says_how_to_continue_it(tmp_path):
    folder = shutil.copytree(RELEASED / "samples-2" / "horizon", tmp_path / "old")
    with pytest.raises(InputError, match="--no-lenient"):
        evaluate("random", folder, benchmark="horizon", episodes=1, quiet=True)
    assert "lenient False" in compare([folder])[0].settings


def test_the_bundled_agent_that_forgets_searches_a_whole_tree_within_the_fewest_turns(tmp_path):
    settings = {"depths": [5], "no_goal": True, "episodes": 2, "memory": "own:16", "temperature": 0}
    (row,) = evaluate("bundled-forget", tmp_path, quiet=True, **settings)["rows"]
    assert (row["success_rate"], row["held_over_fewest"], row["needed_turns_erased"]) == (1, 1, 0)
