import ast
import io
import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from agents.circuits.lab import Lab
from tests.support.scripted import perfect_call
from tree_tasks import (
    Episode,
    InputError,
    TaskFamily,
    TreeSearchEnv,
    TreeToolEnvironment,
    randomized_dfs,
    rule_penalty,
    task_from_record,
    task_record,
)
from tree_tasks.cli import COMMANDS
from tree_tasks.text.prompts import move_text

ROOT = Path(__file__).parents[2]
LAYERS = ["tree_tasks", "agents", "hub_cards", "training", "benchmarks"]


@pytest.mark.parametrize("lenient", [False, True])
def test_gymnasium_accepts_the_environment(lenient):
    env = TreeSearchEnv(TaskFamily(2, k=4), lenient=lenient, render_mode="ansi")
    check_env(env, skip_render_check=True)
    assert env.reset(seed=5)[0] == f"open {env.family.task(5, 0).names[0]}" == env.render()
    assert env.reset()[0] == f"open {env.family.task(5, 1).names[0]}"
    observation, reward, terminated, truncated, _ = env.step(0)
    assert observation in env.observation_space
    assert (reward, terminated, truncated) == (0, not lenient, False)


def test_the_tool_environment_pays_only_for_the_goal():
    env, row = TreeToolEnvironment(), TreeToolEnvironment.row(TaskFamily(2).task(0, 0))
    env.reset(**row)
    seen = row["prompt"][-1]["content"]
    while not seen.endswith(f"goal {row['goal']}"):
        assert env.get_reward() == 0
        name, arguments = perfect_call(seen)
        seen += " " + getattr(env, name)(**arguments)
    assert env.get_reward() == 1
    env.reset(**row)
    assert env.up().startswith("error: the root")
    assert (env.down(child=1), env.get_reward()) == ("error: the game is over.", 0)


HELP = """
import contextlib, sys
from tree_tasks.cli import COMMANDS, main
for command in [[], *([name] for name in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
    print("torch" in sys.modules, end="\\n\\f")
"""


@pytest.fixture(scope="module")
def helps():
    """Each command's help from one new process, and whether torch had been imported by then."""
    run = subprocess.run([sys.executable, "-c", HELP], cwd=ROOT, capture_output=True, text=True, check=True)
    return dict(zip(["", *COMMANDS], run.stdout.split("\f"), strict=False))


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_is_short_has_an_example_and_does_not_import_torch(helps, command):
    output = helps[command]
    assert "usage: tree-tasks" in output
    assert output.endswith("False\n")
    assert len(output.splitlines()) <= 120
    assert max(map(len, output.splitlines())) <= 120
    assert f"Example: tree-tasks {command}" in output


def test_help_all_explains_trls_flags_too(cli, capsys):
    with pytest.raises(SystemExit):
        cli("train", "--help_all")
    assert {"--adam_epsilon", "--lora_alpha", "--stages"} <= set(capsys.readouterr().out.split())


@pytest.mark.parametrize("package", LAYERS)
def test_imports_go_one_way(package):
    banned = {*LAYERS[LAYERS.index(package) + 1 :], "tests", *(["torch"] if package == "tree_tasks" else [])}
    for path in (ROOT / package).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            modules = (
                [node.module]
                if isinstance(node, ast.ImportFrom)
                else [a.name for a in node.names]
                if isinstance(node, ast.Import)
                else []
            )
            assert not banned & {module.split(".")[0] for module in modules}, path
            assert "tree_tasks.cli" not in modules, path
            other = {"rl": "training.pretrain", "pretrain": "training.rl"}.get(path.parent.name)
            assert not (other and any(module.startswith(other) for module in modules)), path


def test_a_vector_of_environments_in_processes_shows_real_observations():
    seen = []
    for vector in (gymnasium.vector.AsyncVectorEnv, gymnasium.vector.SyncVectorEnv):
        games = vector([TreeSearchEnv] * 2)
        seen.append([games.reset(seed=3)[0], games.step([1, 2])[0]])
        games.close()
    assert seen[0] == seen[1]
    assert seen[0][0][0].startswith("open n")


@pytest.mark.parametrize(("before", "total"), [([], 1), ([["jump"]], 0), ([["down", "up"]], 0)])
def test_the_rule_penalty_takes_back_what_evaluation_would_not_pay(before, total):
    task, environment = TaskFamily(1).task(0, 0), TreeToolEnvironment()
    environment.reset(**environment.row(task))
    environment.down(child=task.goal)
    chat = [
        {
            "role": "assistant",
            "tool_calls": [{"function": {"name": name, "arguments": {"child": task.goal}}} for name in names],
        }
        for names in [*before, ["down"]]
    ]
    assert environment.get_reward() + rule_penalty([chat], [environment])[0] == total


def test_an_assigned_generator_decides_the_tasks():
    def roots(seed):
        env = TreeSearchEnv()
        env.np_random = np.random.default_rng(seed)
        return [env.reset()[0] for _ in range(3)]

    assert roots(1) == roots(1) != roots(2)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_a_given_task_with_any_names_lies_in_the_space(mode):
    task = task_from_record(
        {"tree": {"name": "Café 😀", "children": [{"name": "a"}, {"name": "b"}]}, "goal": "b"}
    )
    games = gymnasium.make_vec("tree_tasks:TreeSearch-v0", 2, vectorization_mode=mode)
    seen, _ = games.reset(seed=0, options={"task": task})
    assert (tuple(seen), seen[0] in games.single_observation_space) == (("open Café 😀",) * 2, True)
    assert tuple(games.step([1, 2])[0]) == ("dead_end a", "goal b")
    games.close()


def test_openenv_plays_over_http_and_takes_a_bare_reply():
    pytest.importorskip("openenv")
    from fastapi.testclient import TestClient

    from tree_tasks.integrations.openenv_server import build_app

    client = TestClient(build_app(lambda seed, index: Episode(TaskFamily(2).task(seed, index)), 4))
    assert client.get("/schema").json()["action"]["required"] == ["reply"]
    assert client.post("/step", json={"action": {"reply": "up()"}}).status_code == 409
    games = {key: Episode(TaskFamily(2).task(seed, 0)) for seed, key in enumerate([None, "other"])}
    for seed, key in enumerate(games):
        client.post("/reset", json={"seed": seed, "episode_id": key})
    while live := [key for key, game in games.items() if not game.outcome]:
        for key in live:
            games[key].step(randomized_dfs(games[key]))
            result = client.post(
                "/step", json={"action": {"reply": move_text(games[key], -1)}, "episode_id": key}
            ).json()
            assert (result["observation"]["text"], result["reward"]) == (
                str(games[key].observation),
                games[key].reward,
            )


LETTERS = task_from_record(
    {"names": list("rabcdef"), "parents": [-1, 0, 0, 1, 1, 2, 2], "goal": "f"},
)


@pytest.mark.parametrize(
    ("memory", "actions", "seen"),
    [
        ("all", [1, 1, 0, 0], "open r"),
        ("last:1", [1, 1, 0], "dead_end c up() open a"),
        ("folded", [1, 1, 0, 0], "open r down(1) open a up() open r"),
        ("own:3", [1, 1, 0, 3, 3], "open r down(1) open a"),
    ],
)
def test_gymnasium_shows_just_what_the_memory_holds(memory, actions, seen):
    env = gymnasium.make("tree_tasks:TreeSearch-v0", family=TaskFamily(2, k=2), memory=memory)
    env.reset(options={"task": LETTERS})
    assert [env.step(action) for action in actions][-1] == (seen, 0, False, False, {})
    assert env.action_space.n == (4 if memory == "own:3" else 3)


def test_gymnasium_plays_every_move_of_a_lenient_reply():
    env = TreeSearchEnv(lenient=True)
    env.reset(options={"task": LETTERS})
    assert env.step("Hm.")[0].startswith("error: the reply held no tool call")
    assert env.step("down(1) up() down(2) down(2)")[:3] == ("open a\nopen r\nopen b\ngoal f", 1, True)


@pytest.mark.parametrize(
    ("memory", "seen"),
    [
        ("all", "open r/a: c, d\ndead_end r/a/c"),
        ("last:1", 'open r/a: c, d cd("c") dead_end r/a/c'),
        ("own:5", 'open r: a, b cd("a") open r/a: c, d cd("c") dead_end r/a/c'),
    ],
)
def test_serve_plays_a_path_under_its_memory(cli, monkeypatch, tmp_path, memory, seen):
    pytest.importorskip("openenv")
    from fastapi.testclient import TestClient

    apps = []
    monkeypatch.setattr("uvicorn.run", lambda app, **_: apps.append(app))
    (tmp_path / "tree.jsonl").write_text(json.dumps(task_record(LETTERS)))
    cli("serve", "--tasks", tmp_path / "tree.jsonl", "--interface", "files", "--lenient", "--memory", memory)
    client = TestClient(apps[0])
    tools = client.post("/reset", json={"seed": 0}).json()["observation"]["tools"]
    assert (tools[-1]["function"]["name"] == "forget") == (memory == "own:5")
    action = {"name": "cd", "arguments": {"path": "a/c"}}
    assert client.post("/step", json={"action": action}).json()["observation"]["text"] == seen


def test_a_lenient_variant_in_trl_is_paid_for_several_moves_a_reply():
    class Lenient(Episode):
        def __init__(self, task):
            super().__init__(task, lenient=True)

    environment = TreeToolEnvironment.of("files", 2, environment=Lenient)()
    environment.reset(**environment.row(LETTERS))
    paths = ["a", "../b/f"]
    assert [environment.cd(path=path) for path in paths][-1] == "open r: a, b\nopen r/b: e, f\ngoal r/b/f"
    calls = [{"function": {"name": "cd", "arguments": {"path": path}}} for path in paths]
    assert rule_penalty([[{"role": "assistant", "tool_calls": calls}]], [environment]) == [0]


def test_a_person_sees_only_the_shown_turns_and_can_forget(cli, monkeypatch):
    names = TaskFamily(12).task(0, 0).names
    monkeypatch.setattr("sys.stdin", io.StringIO("1\n1\nu\nf\nf\nq\n"))
    out = cli("play", "--depth", 12, "--memory", "own:3")[1]
    assert out.rpartition("to quit.\n\n")[2].startswith(f"open {names[0]}\n  down(1) -> open {names[1]}\n>")


@pytest.mark.parametrize("depth", [7, 12, 20])
def test_a_deep_tree_is_never_listed(cli, tmp_path, depth):
    with pytest.raises(InputError, match="only be played or evaluated"):
        task_record(TaskFamily(depth).task(0, 0))
    with pytest.raises(InputError, match="only be played or evaluated"):
        Lab("constructed", depth=4, k=7)
    for command in ("dataset --shape perfect --depths", "train --stages"):
        status, _, error = cli(*command.split(), depth, "--output_dir", tmp_path / "out")
        assert (status, "only be played or evaluated" in error) == (2, True), error
        assert not (tmp_path / "out").exists()
