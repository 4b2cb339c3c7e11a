"""Trees with any number of children, as people have them, and the environments that play them."""

import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import fmean

import gymnasium
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agents import evaluate
from hub_cards import build_dataset
from tests.support.scripted import ScriptedEndpoint, perfect_cd
from tree_tasks import (
    Episode,
    InputError,
    Stream,
    TaskFamily,
    TreeSearchEnv,
    TreeToolEnvironment,
    compact_transcript,
    dfs_actions,
    randomized_dfs,
    read_tasks,
    task_from_record,
    task_record,
)

PATHS = ["README.md", "docs/README.md", "docs/api/café.md", "src/a b.py", "src/only/x.py"]


def tasks_in(folder, text, name="tree.txt", encoding="utf-8", **options):
    (folder / name).write_bytes(text.encode(encoding))
    return list(read_tasks(folder / name, **{"draws": 3} | options))


def searched(task, seed=0):
    game = Episode(task, Stream(seed))
    while game.outcome is None:
        game.step(randomized_dfs(game))
    return game


@given(st.integers(1, 4), st.integers(2, 5), st.integers(0, 999))
def test_ragged_trees_keep_their_shape_and_dfs_solves_them(depth, k, seed):
    task = TaskFamily(depth, k, "ragged").task(seed, 0)
    counts = [task.parents.count(node) for node in range(len(task.names))]
    assert (task.depth, max(counts) <= k, counts) == (depth, True, [*map(task.count, range(len(counts)))])
    assert (task_from_record(task_record(task)), task_record(task)["format_version"]) == (task, 3)
    assert searched(task).outcome == "goal"


def test_the_expected_length_of_dfs_is_exact():
    task = TaskFamily(3, 4, "ragged").task(3, 0)
    assert fmean(len(searched(task, seed).steps) for seed in range(1500)) == pytest.approx(
        dfs_actions(task), rel=0.05
    )


def test_an_observation_counts_or_lists_the_children_and_tells_names_apart(tmp_path):
    task = tasks_in(tmp_path, "\n".join(PATHS))[0]
    game = Episode(task.with_goal(task.names.index("x.py")))
    for action in (2, 1, 0, 2, 2):
        game.step(action)
    assert compact_transcript(game) == (
        "open . (3 children) down(2) open docs (2 children) down(1) dead_end ./docs/README.md up() open docs "
        "(2 children) down(2) open api (1 child) down(2) error: there is no such tool or child. "
        "open api (1 child)"
    )
    assert 'dead_end ./docs/README.md cd("..") open ./docs: README.md, api' in compact_transcript(
        game, interface="files"
    )
    repeated = task.with_goal(task.labels.index("./docs/README.md"))
    assert task_from_record(task_record(repeated)) == repeated


def test_lists_of_paths_give_the_same_tree(tmp_path):
    expected = tasks_in(tmp_path, "\n".join(PATHS))
    assert len({task.goal for task in tasks_in(tmp_path, "\n".join(PATHS), draws=50)}) == len(PATHS)
    git = "\n".join(PATHS).replace("docs/api/café.md", '"docs/api/caf\\303\\251.md"')
    find = "\n".join([".", "./src", "./docs/", *(f"./{path}" for path in reversed(PATHS)), ""])
    assert tasks_in(tmp_path, git) == tasks_in(tmp_path, find, "paths") == expected
    windows = "".join(f"C:/Users/me/project/{path}\r\n" for path in PATHS).replace("/", "\\")
    (task, *_) = tasks_in(tmp_path, windows, encoding="utf-16")
    assert (task.names, task.parents) == (("project", *expected[0].names[1:]), expected[0].parents)


def test_tables_give_the_same_tree(tmp_path):
    tables = [
        "parent,child\nanimal,bird\nanimal,fish\nbird,owl",
        "Child;Notes;Parent\r\nowl;wise;bird\r\nanimal;;\r\nfish;;animal\r\nbird;;animal\r\n;;\r\n",
        "id,parent_id,name\n1,,animal\n7,1,fish\n3,1,bird\n4,3,owl",
    ]
    first, *others = (tasks_in(tmp_path, table, "tree.csv") for table in tables)
    assert (others, first[0].names, first[0].parents) == (
        [first] * 2,
        ("animal", "bird", "fish", "owl"),
        (-1, 0, 0, 1),
    )


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("t.csv", "parent,child\nr,x\na,b\nb,a", "is its own ancestor"),
        ("t.csv", "parent,child\na,c\nb,c", "line 3: 'c' has a second parent"),
        ("t.csv", "a,b\nb,c", "names its columns"),
        ("t.csv", "parent,child\na,b,c", "line 2 has 3 cells"),
        ("t.txt", ".\n├── a", "line 2: this is no path"),
        ("t.txt", "a/" * 101, "depth 100"),
        pytest.param(
            "t.txt", "".join(f"{number}{'/x' * 99}\n" for number in range(2600)), "250,000 nodes", id="long"
        ),
    ],
)
def test_what_is_no_hierarchy_is_refused(tmp_path, name, text, cause):
    with pytest.raises(InputError, match=cause):
        tasks_in(tmp_path, text, name)


@pytest.mark.parametrize("interface", ["updown", "files", "examples/move_interface.py:Move"])
def test_models_that_read_text_play_them(tiny_lm, caller, tmp_path, interface):
    tasks = [
        *tasks_in(tmp_path, "\n".join(PATHS)),
        *(TaskFamily(2, 5, "ragged").task(0, each) for each in (0, 1)),
    ]
    models = ["dfs", tiny_lm("gpt2"), tiny_lm("llama", "qwen"), caller]
    rows = evaluate(
        models, tmp_path / "out", tasks=tasks, interface=interface, max_new_tokens=20, quiet=True
    )["rows"]
    assert [row["success_rate"] for row in rows[:2]] == [1, 1]
    assert [row["outcomes"]["no_such_action"] for row in rows[2:4]] == [
        0,
        0,
    ]  # It chooses among real children.
    assert [row["episodes"] for row in rows] == [3, 2] * 4
    with pytest.raises(InputError, match="built for k = 3"):
        evaluate("bundled", tmp_path / "small", tasks=tasks)


def test_a_player_that_sees_only_the_listing_wins_and_datasets_hold_the_trees(tmp_path):
    server = ScriptedEndpoint()
    server.player = perfect_cd
    options = {"base_url": server.base_url, "interface": "files", "shape": "ragged", "k": 4, "depths": [3]}
    assert (
        evaluate("scripted", tmp_path / "out", episodes=4, quiet=True, **options)["rows"][0]["success_rate"]
        == 1
    )
    server.close()
    assert "up to 4 entries" in server.requests[-1]["messages"][0]["content"]
    build_dataset(
        tmp_path / "data", depths=[2], shape="ragged", train=0, validation=0, test=5, model="dfs", quiet=True
    )
    assert list(read_tasks(tmp_path / "data")) == [
        TaskFamily(2, shape="ragged").task(0, each, "test") for each in range(5)
    ]


def test_a_chat_model_trains_on_them_and_is_scored_on_them(cli, caller, tmp_path):
    tasks_in(tmp_path, "\n".join([*PATHS, "setup.py"]))
    flags = "--max_steps 4 --per_device_train_batch_size 2 --max_new_tokens 20 --eval_episodes 4".split()
    run = tmp_path / "run"
    status, out, _ = cli(
        "train", "--model_name_or_path", caller, "--tasks", tmp_path / "tree.txt", *flags, "--output_dir", run
    )
    recipe = json.loads((run / "run.json").read_text())["recipe"]
    assert (status, recipe["k"], recipe["depths"], "on the trees that it was trained on" in out) == (
        0,
        4,
        [3],
        True,
    )
    assert "The trees that it was trained on with seed" in (run / "README.md").read_text()


class Generous(Episode):
    extra_rules = "Every game pays."
    reward = 5.0


def test_gymnasium_and_trl_take_own_tasks_an_interface_and_a_variant(tmp_path):
    task = tasks_in(tmp_path, "\n".join(PATHS))[0]
    env = gymnasium.make(
        "tree_tasks:TreeSearch-v0", tasks=tmp_path / "tree.txt", interface="files", environment=Generous
    )
    assert env.reset(seed=1)[0] == "open .: README.md, docs, src"
    assert env.step(2)[:2] == ("open ./docs: README.md, api", 5)
    assert env.step(2)[0] in env.observation_space
    assert TreeSearchEnv().reset(options={"task": task})[0] == "open . (3 children)"
    tools = TreeToolEnvironment.of("files", environment=Generous)()
    tools.reset(**(row := tools.row(task)))
    rules, root = (message["content"] for message in row["prompt"])
    assert (rules.endswith("Every game pays."), root) == (True, "open .: README.md, docs, src")
    assert (tools.cd(path="src"), tools.get_reward()) == ("open ./src: a b.py, only", 5)


def test_openenv_clients_play_seeded_games_at_once_and_never_see_the_goal(cli, monkeypatch):
    client = pytest.importorskip("openenv.core.generic_client").GenericEnvClient
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def play(seed):
        game = Episode(TaskFamily(2).task(seed, 0), Stream(seed))
        with client(base_url=f"http://127.0.0.1:{port}").sync() as env:
            result = env.reset(seed=seed)
            assert [tool["function"]["name"] for tool in result.observation["tools"]] == ["down", "up"]
            while not result.done:
                assert result.observation["text"] == str(game.observation)
                assert (
                    game.task.names[game.task.goal] not in f"{result} {env.state()}".replace("'", " ").split()
                )
                game.step(action := randomized_dfs(game))
                result = env.step(
                    {"name": "down", "arguments": {"child": action}} if action else {"reply": "up()"}
                )
        return result.reward, result.observation["outcome"]

    def serve_while_they_play(app, **settings):
        server = uvicorn.Server(uvicorn.Config(app, **settings))
        with ThreadPoolExecutor(5) as pool:
            serving = pool.submit(server.run)
            try:
                while not (server.started or serving.done()):
                    time.sleep(0.05)
                results.extend(pool.map(play, range(8)))
            finally:
                server.should_exit = True

    results, uvicorn = [], pytest.importorskip("uvicorn")
    monkeypatch.setattr(uvicorn, "run", serve_while_they_play)
    assert cli("serve", "--port", port)[0] == 0
    assert results == [(1, "goal")] * 8


@pytest.mark.parametrize("misspelled", ["Animal", "animal.", "BIRD"])
def test_a_misspelled_parent_does_not_become_another_root(tmp_path, misspelled):
    (tmp_path / "t.csv").write_text(f"parent,child\nanimal,bird\n{misspelled},owl\n")
    with pytest.raises(InputError, match=r"line 3: the parent .* has no row of its own"):
        list(read_tasks(tmp_path / "t.csv"))
