import ast
import subprocess
import sys
from pathlib import Path

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

from tests.support.scripted import perfect_call
from tree_tasks import TaskFamily, TreeSearchEnv, TreeToolEnvironment, rule_penalty, task_record
from tree_tasks.cli import COMMANDS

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
    env, row = TreeToolEnvironment(), task_record(TaskFamily(2).task(0, 0))
    seen = env.reset(prompt="", **row)
    while not seen.endswith(f"goal {row['goal']}"):
        assert env.get_reward() == 0
        name, arguments = perfect_call(seen)
        seen += " " + getattr(env, name)(**arguments)
    assert env.get_reward() == 1
    env.reset(**row)
    assert env.up().startswith("error: the root")
    assert (env.down(1), env.get_reward()) == ("error: the game is over.", 0)


@pytest.mark.parametrize("command", ["", *COMMANDS])
def test_help_is_short_has_an_example_and_does_not_import_torch(command):
    argv = [*command.split(), "--help"]
    code = f"import sys, tree_tasks.cli as c\ntry: c.main({argv})\nfinally: print('torch' in sys.modules)"
    output = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout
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
    environment.reset(**task_record(task))
    environment.down(task.goal)
    chat = [
        {
            "role": "assistant",
            "tool_calls": [{"function": {"name": name, "arguments": {"child": task.goal}}} for name in names],
        }
        for names in [*before, ["down"]]
    ]
    assert environment.get_reward() + rule_penalty([chat], [environment])[0] == total
