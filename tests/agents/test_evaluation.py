import io
import json
import shutil

import pytest

from agents import Agent, evaluate, load_agent
from agents.bundled import BUNDLED
from agents.reporting.intervals import mean, proportion, ratio
from tree_tasks import UP, InputError, TaskFamily, write_tasks


class Fixed(Agent):
    """Plays a list of moves."""

    def __init__(self, *moves):
        self.moves = moves

    def begin(self, episodes):
        return lambda live: [self.moves[len(episodes[row].steps)] for row in live]


def tree(names, goal):
    return {"tree": {"name": "root", "children": [{"name": name} for name in names]}, "goal": goal}


def test_rows_match_a_count_by_hand(tmp_path):
    tasks = [tree("abc", goal) for goal in "abcc"]
    row = evaluate(Fixed(1, UP, 2, 2), tmp_path, tasks=tasks, quiet=True)["rows"][0]
    assert {name: count for name, count in row["outcomes"].items() if count} == {"goal": 2, "down_at_leaf": 2}
    assert (row["success_rate"], row["mean_actions"], row["mean_dfs_actions"]) == (0.5, 2, 3)
    assert (row["dead_ends"], row["up_after_dead_end"]) == (5, 0.6)
    assert row["success_interval"] == pytest.approx([0.150, 0.850], abs=1e-3)
    assert (row["model"], row["depth"], row["shape"], row["k"], row["goal_prior"], row["episodes"]) == (
        "agent",
        1,
        "perfect",
        3,
        None,
        4,
    )


def test_up_at_the_root_records_whether_a_subtree_was_left_early(tmp_path):
    early = evaluate(Fixed(1, UP, UP), tmp_path / "a", depths=[2], episodes=3, quiet=True)["rows"][0]
    direct = evaluate(Fixed(UP), tmp_path / "b", depths=[2], episodes=3, quiet=True)["rows"][0]
    assert [
        (row["outcomes"]["up_at_root"], row["up_at_root_after_leaving_early"]) for row in (early, direct)
    ] == [(3, 3), (3, 0)]


def test_intervals():
    assert list(proportion(0, 10).values()) == pytest.approx([0, 0, 0.2775], abs=1e-4)
    assert list(mean([1, 2, 3]).values()) == pytest.approx([2, 2 - 2.4841, 2 + 2.4841], abs=1e-4)
    assert list(ratio([1, 2, 4], [2, 4, 8]).values()) == pytest.approx([0.5] * 3)


def test_default_tasks_are_the_benchmark(tmp_path):
    assert [row["benchmark"] for row in evaluate("dfs", tmp_path / "a", quiet=True)["rows"]] == ["v1"] * 3
    assert evaluate("dfs", tmp_path / "b", depths=[1], seed=1, quiet=True)["rows"][0]["benchmark"] is None


KILLED = {"depths": [1, 2], "episodes": 6, "quiet": True}


@pytest.fixture(scope="module")
def constructed():
    return load_agent("constructed")


@pytest.fixture(scope="module")
def whole_run(constructed, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    return folder, evaluate(["random", constructed], folder, **KILLED)


@pytest.mark.parametrize("cut", [0, 1, 40, 2500, 20000])
def test_a_killed_run_continues_to_the_same_results(constructed, whole_run, tmp_path, monkeypatch, cut):
    folder, whole = whole_run
    file = shutil.copytree(folder, tmp_path / "out") / "transcripts.jsonl"
    data = file.read_bytes()
    file.write_bytes(data[: max(len(data) - cut, 0)])
    (file.parent / "results.json").unlink()
    monkeypatch.setattr(constructed, "batch_size", 4)
    assert evaluate(["random", constructed], file.parent, **KILLED) == whole
    assert sorted(file.read_bytes().splitlines()) == sorted(data.splitlines())


@pytest.mark.parametrize("name", ["transcripts.jsonl", "trees.jsonl"])
def test_a_damaged_line_is_left_alone_and_the_advice_mends_the_folder(tmp_path, name):
    whole = evaluate("dfs", tmp_path, episodes=2, quiet=True)
    file = tmp_path / name
    lines = file.read_bytes()
    file.write_bytes(lines[5:])
    with pytest.raises(InputError, match=f"{name} line 1 is damaged; delete it, and repeat the command"):
        evaluate("dfs", tmp_path, episodes=2, quiet=True)
    assert file.read_bytes() == lines[5:]
    file.write_bytes(lines.partition(b"\n")[2])
    assert evaluate("dfs", tmp_path, episodes=2, quiet=True) == whole
    assert sorted(file.read_bytes().splitlines()) == sorted(lines.splitlines())


@pytest.mark.parametrize("change", [{"seed": 1}, {"name_pool": 99}, {"lenient": True}, {"temperature": 0.5}])
def test_changed_settings_are_refused(tmp_path, change):
    model = "bundled" if "temperature" in change else "dfs"
    options = {"models": model, "output_dir": tmp_path, "depths": [1], "episodes": 2, "quiet": True}
    evaluate(**options)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(InputError, match="holds a run with"):
        evaluate(**options | change)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert evaluate(**options | change, overwrite=True)["rows"][0]["episodes"] == 2


def test_changed_weights_are_refused(tmp_path):
    folder = shutil.copytree(BUNDLED, tmp_path / "agent")
    evaluate(folder, tmp_path / "out", episodes=1, quiet=True)
    weights = folder / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"\0\0\0\x3f")
    with pytest.raises(InputError, match="revision"):
        evaluate(folder, tmp_path / "out", episodes=1, quiet=True)


def test_the_bundled_agent_searches_deeper_than_it_was_trained(tmp_path):
    row = evaluate("bundled", tmp_path, depths=[4], episodes=40, seed=9, quiet=True)["rows"][0]
    assert row["success_rate"] >= 0.95
    assert max(json.loads((BUNDLED / "run.json").read_text())["recipe"]["depths"]) == 2
    assert sum(path.stat().st_size for path in BUNDLED.rglob("*")) < 5_000_000


def test_own_trees_with_foreign_names_and_another_k(tmp_path, cli):
    file = tmp_path / "trees.jsonl"
    file.write_text(
        "\n".join(json.dumps(tree(names, names[1])) for names in (["attic", "n1", "up()"], "abc", "xy"))
    )
    status, _, error = cli(
        "evaluate", "--model", "dfs", "bundled", "--tasks", file, "--output_dir", tmp_path / "out"
    )
    assert status == 2
    assert error.count("\n") == 1
    assert "line 3: the tree has k = 2 but the agent was built for k = 3" in error
    assert not (tmp_path / "out").exists()
    assert (
        evaluate("bundled", tmp_path / "out", tasks=file, k=3, quiet=True)["rows"][0]["outcomes"]["goal"] == 2
    )


def test_a_full_context_ends_the_episode_instead_of_truncating(short_run, tmp_path):
    write_tasks(tmp_path / "big.jsonl", [TaskFamily(4).task(0, index) for index in range(4)])
    row = evaluate(short_run, tmp_path / "out", tasks=tmp_path / "big.jsonl", lenient=True, quiet=True)[
        "rows"
    ][0]
    assert row["outcomes"]["context_full"] == 4 - row["outcomes"]["goal"] > 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model dfs --k 1", "k is 1"),
        ("--model dfs --episodes 0", "episodes is 0"),
        ("--model dfs dfs", "only once"),
        ("--model ./missing", "does not exist"),
        ("--model nobody/nothing", "neither a folder"),
        ("--model dfs --tasks no.jsonl", "does not exist"),
        ("--model dfs --temperature -1", "temperature"),
        ("--model x --base_url ftp://x", "must be a URL"),
        ("--model dfs --depth x", "invalid int"),
    ],
)
def test_bad_flags_get_one_line(cli, tmp_path, flags, cause):
    status, _, error = cli("evaluate", *flags.split(), "--output_dir", tmp_path / "out")
    assert (status, error.count("\n"), cause in error) == (2, 1, True)
    assert not (tmp_path / "out").exists()


def test_a_person_can_play_and_watch(cli, monkeypatch):
    goal = TaskFamily(1).task(0, 0).goal
    monkeypatch.setattr("sys.stdin", io.StringIO(f"what\n{goal % 3 + 1}\nu\ndown({goal})\n"))
    status, out, _ = cli("play", "--depth", 1)
    assert (status, "Type 1 to 3" in out, "Found the goal after 3 moves" in out) == (0, True, True)
    assert (out.count(" *\n"), out.count(" (goal) *\n")) == (2, 1)
    assert "unfinished" in cli("play")[1]
    assert "Found the goal" in cli("play", "--model", "bundled")[1]
