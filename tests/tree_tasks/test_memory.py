"""Which turns each memory shows, why a game was lost, and trees too deep to list."""

import tracemalloc

import pytest

from tree_tasks import (
    FORGET,
    UP,
    Episode,
    InputError,
    Move,
    Outcome,
    Stream,
    TaskFamily,
    compact_transcript,
    task_record,
)
from tree_tasks.game.memory import Memory, memory_use
from tree_tasks.game.mistakes import IGNORED, NOT_SHOWN, cause_of_loss, lifetime
from tree_tasks.game.searchers import should_forget, shown_dfs
from tree_tasks.interfaces import INTERFACES
from tree_tasks.sources.picking import without_goal

SLIP = Move(None, Outcome.UNREADABLE_REPLY, "Hm.")
TREE = without_goal(TaskFamily(2).task(0, 0))


def played(moves, memory="all", **rules):
    game = Episode(TREE, memory=memory, **rules)
    for move in moves:
        game.step(move)
    return game


def search(game):
    while game.outcome is None:
        game.step(FORGET if should_forget(game) else shown_dfs(game))
    return game


def shown_by_the_table(game):
    """The turns that a memory shows, worked out afresh from all the steps."""
    task, steps, (kind, limit) = game.task, game.steps, game.memory
    made_at = [0, *(step.node for step in steps)]
    shown = []
    for turn, (move, _, error) in enumerate(steps):
        if move.action == FORGET:
            shown.pop()
        elif move.action is not None:
            if kind == "folded" and move.action == UP and not error:
                entry = max(old for old in shown if made_at[old] == task.parents[made_at[turn]])
                shown = [old for old in shown if old <= entry]
            shown.append(turn)
    last_move = max((turn for turn, step in enumerate(steps) if step.move.action is not None), default=-1)
    kept = shown[max(len(shown) - limit, 0) :] if kind == "last" else shown
    return [*kept, *range(last_move + 1, len(steps))]


@pytest.mark.parametrize("memory", ["last:0", "last:3", "folded", "own:99"])
@pytest.mark.parametrize("query", [None, "something"])
def test_random_play_is_shown_the_turns_of_its_memory(memory, query):
    for seed in range(8):
        task, draw = TaskFamily(3, shape="ragged").task(seed, 0), Stream(seed)
        game = Episode(task.with_goal(-1, query), lenient=True, memory=memory, step_limit=60)
        moves = [UP, UP, 1, 2, 3, SLIP, *[FORGET] * memory.startswith("own")]
        while game.outcome is None:
            game.step(draw.choice(moves))
            turns = shown_by_the_table(game)
            assert list(game.shown_turns) == turns
            assert game.shown.observations == [game.observations[turn] for turn in (*turns, -1)]
            assert compact_transcript(game).count("something") == bool(query)


def test_folding_keeps_the_turn_that_leaves_and_forgetting_erases_it():
    root, second = TREE.names[0], TREE.names[2]
    folded = played([2, 1, UP, 3, UP, UP], "folded")
    assert compact_transcript(folded) == f"open {root} down(2) open {second} up() open {root}"
    own = played([2, UP, FORGET], "own:2")
    assert (compact_transcript(own), own.actions, own.node) == (f"open {root} down(2) open {root}", 2, 0)


def test_holding_too_many_turns_loses_and_there_is_no_forgetting_of_nothing():
    assert played([1, 1], "own:2").outcome is None
    full = played([1, 1, UP], "own:2")
    assert lifetime(TREE, full.steps, full.outcome) == (3, "memory_full", None)
    assert played([FORGET], "own:2").outcome == played([1, FORGET], "folded").outcome == "no_such_action"


def test_a_slip_is_an_action_only_under_the_papers_rules():
    assert [played([1, SLIP], lenient=lenient).actions for lenient in (False, True)] == [2, 1]


@pytest.mark.parametrize("memory", ["all", "folded", "own:10"])
@pytest.mark.parametrize("interface", INTERFACES)
def test_a_search_by_the_shown_turns_is_perfect(memory, interface):
    for seed, shape in enumerate(["perfect", "ragged", "ragged"]):
        task = without_goal(TaskFamily(3, shape=shape).task(seed, 0))
        game = search(Episode(task, memory=memory, interface=interface))
        assert (game.outcome, game.actions) == ("searched_all", 2 * len(task.names) - 2)


def test_a_short_window_is_enough_only_where_children_are_listed():
    task = without_goal(TaskFamily(3).task(0, 0))
    games = [search(Episode(task, memory="last:4", interface=name)) for name in ("files", "updown")]
    assert [game.outcome for game in games] == ["searched_all", "repeated_move"]


@pytest.mark.parametrize(
    ("moves", "memory", "cause"),
    [
        ([1, 1, UP, 1], "all", IGNORED),
        ([1, 1, UP, 1], "folded", IGNORED),
        ([1, 1, UP, 1], "last:2", IGNORED),
        ([1, 1, UP, 1], "last:1", NOT_SHOWN),
        ([1, 1, UP, 2, UP, 2], "last:2", IGNORED),
        ([1, 1, UP, 2, UP, 1], "last:3", NOT_SHOWN),
        ([1, 1, UP, FORGET, 1], "own:9", IGNORED),
        ([1, 1, UP, FORGET, FORGET, 1], "own:9", NOT_SHOWN),
        ([1, 1, UP, 2, UP, UP], "last:4", IGNORED),
        ([1, 1, UP, 2, UP, UP], "last:3", NOT_SHOWN),
        ([1, UP], "last:1", IGNORED),
        ([1, UP], "last:0", NOT_SHOWN),
        ([1, FORGET, UP], "own:9", NOT_SHOWN),
        ([UP], "last:0", IGNORED),
        ([1, 1, 1], "last:0", IGNORED),
        ([1, 1, UP], "last:0", None),
        ([1, SLIP], "last:0", None),
    ],
)
def test_a_first_mistake_gets_its_cause(moves, memory, cause):
    game = played(moves, memory)
    turn = lifetime(TREE, game.steps, game.outcome).turn
    assert cause_of_loss(game.steps, turn, game.memory) == cause


@pytest.mark.parametrize(
    ("moves", "erased", "held", "fewest"),
    [
        ([1, 1, UP, FORGET, 2, UP, FORGET], [], 4, 4),
        ([1, 1, UP, 2, UP, 3, UP], [], 7, 5),
        ([1, 1, UP, FORGET, FORGET, FORGET, 2], [4, 5], 3, 3),
        ([1, 1, FORGET, UP, FORGET, SLIP], [2], 2, 3),
    ],
)
def test_the_use_of_an_own_memory_is_measured(moves, erased, held, fewest):
    use = memory_use(Memory.of("own:9"), played(moves, "own:9").steps)
    assert use == {"needed_erased": erased, "most_held": held, "fewest_possible": fewest}


def test_the_fewest_turns_possible_are_just_enough():
    best = search(Episode(TREE, memory="own:7"))
    assert memory_use(best.memory, best.steps) == {"needed_erased": [], "most_held": 7, "fewest_possible": 7}
    assert (best.outcome, search(Episode(TREE, memory="own:6")).outcome) == ("searched_all", "memory_full")


@pytest.mark.parametrize(("depth", "k"), [(7, 3), (11, 2), (2, 50)])
def test_a_deep_tree_is_the_listed_one_with_unique_names(depth, k):
    deep, listed = (TaskFamily(depth, k, name_pool=pool).task(0, 0) for pool in (2048, 9999))
    assert (type(deep) is type(listed), len(set(deep.names)), deep.depth) == (False, len(listed.names), depth)
    for part in ("parents", "first_child", "leaves", "subtree_sizes"):
        assert list(getattr(deep, part)) == list(getattr(listed, part))
    assert deep.goal in deep.leaves
    assert deep == TaskFamily(depth, k).task(0, 0) != TaskFamily(depth, k).task(0, 1)


def test_a_deep_tree_takes_no_memory_for_its_nodes():
    tracemalloc.start()
    task = TaskFamily(12).task(0, 0, "test")
    game = search(Episode(task, memory="folded", step_limit=200, interface="files"))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(task.names), game.actions) == (797_161, 200)
    assert peak < len(task.names)


def test_a_task_without_a_goal_is_not_stored_with_an_invented_one():
    with pytest.raises(InputError, match="without a goal"):
        task_record(without_goal(TaskFamily(2).task(0, 0)))
