from collections import Counter
from dataclasses import replace
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tree_tasks import (
    UP,
    Episode,
    InputError,
    Move,
    Outcome,
    Stream,
    TaskFamily,
    chat_messages,
    compact_transcript,
    dfs_actions,
    random_walk,
    randomized_dfs,
    ranked_dfs,
    task_from_record,
    task_record,
)
from tree_tasks.sources.benchmark import DEPTHS, FINGERPRINT, SHAPES, Fingerprints
from tree_tasks.sources.picking import DrawnTasks

families = st.builds(
    TaskFamily,
    st.integers(1, 4),
    st.integers(2, 4),
    st.sampled_from(SHAPES),
    branch_probability=st.floats(0, 1),
)
tasks = st.builds(TaskFamily.task, families, st.integers(0, 99), st.integers(0, 99))
SMALL = task_from_record(
    {"tree": {"name": "n17", "children": [{"name": "n1"}, {"name": "n42"}, {"name": "n7"}]}, "goal": "n7"}
)


def play(task, searcher, key=0):
    episode = Episode(task, Stream(key))
    while episode.outcome is None:
        episode.step(searcher(episode))
    return episode


def after(task, *actions, **options):
    episode = Episode(task, **options)
    for action in actions:
        episode.step(action)
    return episode


def over_all_goals(depth, prior, length):
    """The exact mean of `length` under the goal prior."""
    task, total = TaskFamily(depth, goal_prior=prior).task(0, 0), 0.0
    for leaf in (node for node, first in enumerate(task.first_child) if not first):
        chance = 1.0
        for node in task.path_to(leaf)[1:]:
            chance *= prior[(node - 1) % 3]
        total += chance * length(replace(task, goal=leaf))
    return total


@pytest.mark.parametrize(("depth", "balanced", "ranked"), [(1, 3, 2), (2, 12, 7), (3, 39, 21), (4, 120, 62)])
def test_exact_mean_lengths(depth, balanced, ranked):
    def played(task):
        return len(play(task, ranked_dfs).steps)

    assert over_all_goals(depth, [1 / 3] * 3, played) == pytest.approx(balanced)
    assert over_all_goals(depth, [1 / 3] * 3, dfs_actions) == pytest.approx(balanced)
    for prior in ([0.6, 0.3, 0.1], [0.3, 0.1, 0.6]):
        assert over_all_goals(depth, prior, played) == pytest.approx(ranked)


def test_randomized_dfs_meets_its_expectation_on_an_irregular_tree():
    task = TaskFamily(3, shape="full").task(0, 1)
    games = [play(task, randomized_dfs, key) for key in range(4000)]
    assert fmean(len(game.steps) for game in games) == pytest.approx(dfs_actions(task), rel=0.03)
    assert all(1230 < count < 1440 for count in Counter(game.steps[0].move.action for game in games).values())


@given(tasks, st.integers())
def test_dfs_always_succeeds(task, key):
    assert play(task, randomized_dfs, key).reward == 1
    assert len(play(task, ranked_dfs).steps) == dfs_actions(task, ranked=True)


@given(families, st.integers(0, 99))
def test_drawn_trees_are_full_and_reach_their_depth(family, index):
    task = family.task(0, index)
    assert task == replace(family).task(0, index) == task_from_record(task_record(task))
    assert task.depth == family.depth
    assert set(Counter(task.parents[1:]).values()) == {family.k}
    assert len(set(task.names)) == len(task.names) <= family.max_nodes
    assert not task.children(task.goal)
    assert len(play(task, randomized_dfs).steps) <= 2 * (family.max_nodes - 1) - family.depth


@given(tasks, st.data(), st.sampled_from([randomized_dfs, random_walk]))
def test_nothing_reveals_the_goal_before_it_is_reached(task, data, searcher):
    other = data.draw(st.sampled_from([node for node, first in enumerate(task.first_child) if not first]))
    one, two = Episode(task), Episode(replace(task, goal=other))
    while one.outcome is None and two.outcome is None:
        action = searcher(one)
        one.step(action)
        two.step(action)
    assert chat_messages(one)[:-1] == chat_messages(two)[:-1]
    assert "goal" not in compact_transcript(one).rpartition(")")[0]


def test_goals_follow_the_prior_and_names_say_nothing():
    drawn = [TaskFamily(1, goal_prior=[0.3, 0.1, 0.6]).task(0, index) for index in range(5000)]
    goals = Counter(task.goal for task in drawn)
    assert [goals[child] / 5000 for child in (1, 2, 3)] == pytest.approx([0.3, 0.1, 0.6], abs=0.02)
    for node in range(4):
        assert fmean(int(task.names[node][1:]) for task in drawn) == pytest.approx(1023.5, abs=30)


def test_neighbouring_seeds_and_splits_share_no_task():
    assert not {TaskFamily(1).task(0, i) for i in range(200)} & {TaskFamily(1).task(1, i) for i in range(200)}
    crowded = TaskFamily(1, name_pool=4)  # Only 72 tasks exist.
    splits = [
        {crowded.task(seed, i, split) for i in range(150)}
        for seed, split in enumerate(("train", "validation", "test"))
    ]
    assert sum(map(len, splits)) == len(set.union(*splits)) > 60


def test_the_benchmark_never_changes():
    prints = Fingerprints(
        DrawnTasks([TaskFamily(d, shape=s) for s in SHAPES for d in DEPTHS], "test").fixed(200, 0)
    )
    assert prints.overall() == FINGERPRINT == "b071c0ce5d2ec040"
    assert {prints.benchmark(cell) for cell in prints.counts} == {"v1"}


@pytest.mark.parametrize(
    ("actions", "outcome"),
    [
        ([UP], Outcome.UP_AT_ROOT),
        ([1, 1], Outcome.DOWN_AT_LEAF),
        ([1, UP, 1], Outcome.REPEATED_MOVE),
        ([4], Outcome.NO_SUCH_ACTION),
        ([-1], Outcome.NO_SUCH_ACTION),
        ([1, UP, 3], Outcome.GOAL),
        ([Move(None, Outcome.UNREADABLE_REPLY)], Outcome.UNREADABLE_REPLY),
    ],
)
def test_endings(actions, outcome):
    episode = after(SMALL, *actions)
    assert (episode.outcome, episode.reward) == (outcome, float(outcome == "goal"))
    with pytest.raises(RuntimeError, match="has ended"):
        episode.step(UP)


def test_leaving_early_is_legal_and_loses_the_subtree():
    episode = after(TaskFamily(2).task(0, 0), 1, UP)
    assert (episode.outcome, episode.left_early, episode.untried()) == (None, True, [2, 3])
    assert not after(SMALL, 1, UP).left_early


def test_lenient_mistakes_cost_a_step_up_to_the_limit():
    episode = after(SMALL, UP, 1, 2, UP, 3, lenient=True)
    assert (episode.reward, len(episode.steps)) == (1, 5)
    assert chat_messages(episode)[2]["content"] == "error: the root has no parent. open n17"
    assert after(SMALL, UP, UP, lenient=True, step_limit=2).outcome == Outcome.STEP_LIMIT


def test_text_forms():
    episode = after(SMALL, 2, UP, 3)
    assert compact_transcript(episode) == "open n17 down(2) dead_end n42 up() open n17 down(3) goal n7"
    messages = chat_messages(episode)
    assert [message["role"] for message in messages] == ["user", *["assistant", "tool"] * 3]
    assert messages[1]["tool_calls"][0]["function"] == {"name": "down", "arguments": {"child": 2}}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"k": 1}, "k is 1"),
        ({"depth": 0}, "depth is 0"),
        ({"depth": 7, "shape": "full"}, "name pool"),
        ({"depth": 10**9}, "limit"),
        ({"goal_prior": [0.5, 0.5]}, "2 entries"),
        ({"goal_prior": [1, 1, 1]}, "sum to 1"),
        ({"goal_prior": [float("nan"), 0, 1]}, "sum to 1"),
        ({"shape": "round"}, "choose from"),
    ],
)
def test_bad_families(options, cause):
    with pytest.raises(InputError, match=cause):
        TaskFamily(**{"depth": 2} | options)
