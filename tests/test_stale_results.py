"""A stored result is reused only if all that made it is the same, and a run loses nothing of the user's."""

import json
import linecache
import os
import shlex
import shutil
import signal
from functools import partial

import pytest
from transformers import TrainerCallback

from agents import evaluate
from agents.circuits import Lab
from hub_cards import push
from tests.support.models import make_trainer, random_agent
from tests.support.scripted import ScriptedEndpoint, failure, in_game
from tests.test_users_files import DATASET, EVALUATE, STORED, TRAIN, quick_runs  # noqa: F401
from tests.tree_tasks.test_kills import states_during
from training.rl.checkpoints import Interrupted, checkpoints_in
from training.rl.trainer import PPOTrainer
from training.runs.folder import RunFolder
from tree_tasks import InputError
from tree_tasks.game.episode import load_environment
from tree_tasks.interfaces import UPDOWN
from tree_tasks.interfaces.loading import load_interface
from tree_tasks.user_code import code_digest

pytestmark = pytest.mark.usefixtures("quick_runs")
VARIANT = """
from tree_tasks import Episode
SCALE = 1
def paid(value):
    return SCALE * value
class Mine(Episode):
    bonus = 0
    @property
    def reward(self):
        return paid(super().reward) + self.bonus
"""
EDITS = [("SCALE = 1", "SCALE = 2"), ("* value", "+ value"), ("bonus = 0", "bonus = 1"), ("+ self", "- self")]


def test_a_digest_follows_the_source_file(tmp_path):
    def digest(text):
        (tmp_path / "variant.py").write_text(text)
        return code_digest(load_environment(f"{tmp_path}/variant.py:Mine"))

    assert digest(VARIANT) == digest(VARIANT)
    assert len({digest(VARIANT), *(digest(VARIANT.replace(*edit)) for edit in EDITS)}) == 1 + len(EDITS)
    assert code_digest(UPDOWN, load_environment(None), ()) is None
    assert code_digest(load_interface("examples/move_interface.py:Move"))
    closures = [(lambda factor: lambda: factor)(scale) for scale in (1, 2, 1)]
    assert len(set(map(code_digest, [*closures, partial(closures[0], 1), partial(closures[0], 2)]))) == 4


@pytest.mark.parametrize("scope", [{}, {"__name__": "__main__"}, {"__name__": "gone"}])
def test_code_with_no_source_file_goes_by_its_name(scope):
    exec("def pay(): ...\ndef other(): ...\nclass Mine: ...", scope)
    assert code_digest(scope["pay"]) not in (None, code_digest(scope["other"]))
    assert code_digest(scope["Mine"]) == code_digest(scope["Mine"]())


def test_in_a_notebook_only_the_lines_of_the_class_count(monkeypatch):
    def digest(cell):
        monkeypatch.setitem(linecache.cache, "<cell>", (len(cell), None, cell.splitlines(True), "<cell>"))
        exec(compile(cell, "<cell>", "exec"), scope := {"__name__": "__main__"})
        return code_digest(scope["Mine"])

    assert digest(VARIANT) == digest(f"{VARIANT}resume = True\n")
    assert len({digest(VARIANT), *(digest(VARIANT.replace(*edit)) for edit in EDITS[2:])}) == 3


def rewrite_as_released(path, changes):
    """Change a JSON file of ours, and take the hashes out of its manifest, as earlier releases had none."""
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    for manifest in (*path.parent.glob(".tree-tasks-*.json"), *path.parents[1].glob(".tree-tasks-*.json")):
        stored = json.loads(manifest.read_text())
        manifest.write_text(json.dumps(stored | {"files": dict.fromkeys(stored["files"])}))


@pytest.mark.parametrize("command", [EVALUATE, TRAIN])
def test_edited_code_is_refused(cli, tmp_path, command):
    (tmp_path / "variant.py").write_text(VARIANT)
    flags = [
        *command.split(),
        "--environment",
        f"{tmp_path}/variant.py:Mine",
        "--output_dir",
        tmp_path / "out",
    ]
    assert cli(*flags)[0] == 0
    (tmp_path / "out" / "run.json").unlink(missing_ok=True)
    (tmp_path / "variant.py").write_text(VARIANT.replace(*EDITS[0]))
    status, _, error = cli(*flags)
    assert (status, "other code for the environment" in error) == (2, True)

    for code in (None, {"environment": "cpython-311:0123456789abcdef"}):
        (tmp_path / "out" / "run.json").unlink(missing_ok=True)
        for path in [*tmp_path.glob("out/settings.json"), *tmp_path.glob("out/*/ppo_state.json")]:
            rewrite_as_released(path, {"code": code})
        status, _, error = cli(*flags)
        assert (status, "would go unnoticed" in error) == (0, True)


def test_other_rewards_are_refused(tmp_path):
    def trainer(pay, **options):
        rewards = [lambda prompts, **_: [pay] * len(prompts)]
        return make_trainer(tmp_path, *random_agent(), depths=[1], reward_funcs=rewards, **options)

    trainer(1.0).train()
    with pytest.raises(InputError, match="other code for the rewards"):
        trainer(2.0, max_steps=8).train(str(tmp_path / "checkpoint-4"))


def test_the_printed_command_keeps_every_setting_and_follows_no_link(cli, tmp_path, monkeypatch):
    run, collect = tmp_path / "run", PPOTrainer.collect_rollout

    def signalled(trainer):
        if trainer.state.global_step == 16:
            signal.raise_signal(signal.SIGTERM)
        return collect(trainer)

    flags = TRAIN.replace("8 --save_steps 4 --save_total_limit 1", "28 --save_steps 4 --save_total_limit 5")
    with monkeypatch.context() as patch:
        patch.setattr(PPOTrainer, "collect_rollout", signalled)
        status, out, _ = cli(*flags.split(), "--trust_remote_code", "--output_dir", run)
    (run / "checkpoint-4").rename(tmp_path / "archive")
    (run / "checkpoint-4").symlink_to(tmp_path / "archive")
    archived = sorted(os.listdir(tmp_path / "archive"))
    assert (status, cli(*shlex.split(out.splitlines()[-1])[1:])[0]) == (143, 0)
    assert list(checkpoints_in(run)) == [4, 12, 16, 20, 24, 28]
    assert (sorted(os.listdir(tmp_path / "archive")), (run / "analysis").exists()) == (archived, False)
    assert json.loads((run / "evaluation" / "results.json").read_text())["rows"][0]["episodes"] == 2

    (run / "resume.yaml").unlink()  # As in a released run, where the limit is unknown.
    more = "--max_steps 32 --eval_episodes 0 --analyze false".split()
    assert (cli("train", "--resume_from_checkpoint", run, *more)[0], len(checkpoints_in(run))) == (0, 7)


def test_a_signal_in_the_last_rollout_stops_the_run(tmp_path):
    class Signal(TrainerCallback):
        def on_step_begin(self, args, state, *_, **__):
            if state.global_step == args.max_steps - 1:
                signal.raise_signal(signal.SIGINT)

    for steps in (4, 6):
        with pytest.raises(Interrupted):
            make_trainer(
                tmp_path / str(steps), *random_agent(), callbacks=[Signal()], max_steps=steps
            ).train()
        assert steps in checkpoints_in(tmp_path / str(steps))


def test_a_run_removes_no_evaluation_but_its_own(cli, tmp_path):
    assert cli(*TRAIN.split(), "--output_dir", tmp_path)[0] == 0
    mine = ["--model", tmp_path, *"--depths 1 --episodes 3 --name_pool 16 --overwrite".split()]
    assert cli("evaluate", *mine, "--output_dir", tmp_path / "evaluation")[0] == 0
    before = (tmp_path / "evaluation" / "results.json").read_text()
    extend = ["train", "--resume_from_checkpoint", tmp_path, "--max_steps", 12]
    assert "is not this run's" in cli(*extend)[2]
    assert cli(*extend, "--eval_episodes", 0)[0] == 0
    assert (tmp_path / "evaluation" / "results.json").read_text() == before
    assert "## Results" not in (tmp_path / "README.md").read_text()
    assert "evaluation/results.json" not in push(tmp_path, "user/agent", dry_run=True).files


def test_in_a_folder_with_no_list_a_doubt_keeps_the_file(cli, tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    best = shutil.copytree(run / "checkpoint-4", run / "checkpoint-4-best")
    files = sorted(os.listdir(best))
    assert (cli(*TRAIN.split(), "--output_dir", run, "--overwrite")[0], sorted(os.listdir(best))) == (
        0,
        files,
    )
    (tmp_path / "results.md").write_text("I ran `tree-tasks study`.")
    assert cli("study", "--only", "--docs_dir", tmp_path)[0] == 2


def test_a_kill_while_a_run_is_overwritten_leaves_one_run(cli, tmp_path, monkeypatch):
    run, kills, begin = tmp_path / "run", [], RunFolder.begin
    assert cli(*TRAIN.split(), "--output_dir", run)[0] == 0
    monkeypatch.setattr(
        RunFolder,
        "begin",
        lambda *args: kills.extend(states_during(partial(begin, *args), run, tmp_path / "kills")),
    )
    assert cli(*TRAIN.split(), "--learning_rate", 0.5, "--output_dir", run, "--overwrite")[0] == 0
    found = set()
    for copy in kills:
        RunFolder({"output_dir": copy, "overwrite": True})
        old = [(copy / name).exists() for name in ("checkpoint-8", "run.json", "evaluation/results.json")]
        found.add((*old, "learning_rate: 0.5" in (copy / "recipe.yaml").read_text()))
    assert found == {(True, True, True, False), (False, False, False, True)}


KEY = "sk-9fQ2x7LmA"


@pytest.mark.parametrize(
    "fields",
    [
        {"extra_headers": {"Authorization": f"Bearer {KEY}"}},
        {"provider": [{"X-Api-Key": KEY}]},
        {"metadata": json.dumps({"jeton": KEY})},
        {"api_base": f"https://me:{KEY}@example.org", "user": [KEY]},
    ],
)
def test_no_secret_is_stored(tmp_path, fields):
    server, fields = ScriptedEndpoint(), fields | {"reasoning_effort": "low"}
    server.fault = lambda request: in_game(request) and failure(500, json.dumps(request)[-300:])
    options = {"base_url": server.base_url, "depths": [1], "episodes": 1, "max_retries": 0, "quiet": True}
    results = evaluate("scripted", tmp_path, request_fields=fields, **options)
    assert server.requests[-1].items() >= fields.items()
    assert results["models"]["scripted"]["request_fields"]["reasoning_effort"] == "low"
    assert not [path.name for path in tmp_path.iterdir() if KEY.encode() in path.read_bytes()]

    stored = json.loads((tmp_path / "settings.json").read_text())  # As a release left it.
    for name in ("request_fields", "sent_fields"):
        stored["models"]["scripted"][name] |= fields
    rewrite_as_released(tmp_path / "settings.json", stored)
    evaluate("scripted", tmp_path, request_fields=fields, **options)
    server.close()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()]


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f'{EVALUATE} --request_fields {{"top_p":NaN}}', "plain JSON"),
        (f"{EVALUATE} --environment env.py", "names no class"),
        ("train --model_name_or_path any --single_tokens --name_pool 100000000", "the limit is"),
    ],
)
def test_bad_input_takes_one_line(cli, tmp_path, command, cause):
    status, _, error = cli(*command.split(), "--output_dir", tmp_path)
    assert (status, error.count("\n"), cause in error) == (2, 1, True)


def test_a_lab_refuses_too_many_games():
    with pytest.raises(InputError, match="the limit is"):
        Lab("constructed").play(10**9)


@pytest.mark.parametrize(
    "command",
    [
        f"{DATASET} --model dfs --output_dir",
        f"{EVALUATE} --output_dir",
        f"compare {STORED / 'evaluation'} --output_dir",
        "export bundled",
    ],
    ids=lambda command: command.split()[0],
)
def test_after_a_kill_at_any_write_the_same_command_gives_the_same_files(cli, tmp_path, command):
    def files(folder):
        return {path.relative_to(folder) for path in folder.rglob("[!.]*") if "/." not in str(path)}

    whole = tmp_path / "whole"
    whole.mkdir()
    kills = states_during(lambda: cli(*command.split(), whole), whole, tmp_path / "kills")
    unfinished = [copy for copy in kills if any(path.is_dir() for path in copy.glob(".*"))]
    by_state = {
        frozenset(path.name for path in copy.glob("*") if "partial" not in path.name): copy
        for copy in unfinished
    }
    assert len(by_state) > 3
    for copy in by_state.values():
        assert (cli(*command.split(), copy)[0], files(copy)) == (0, files(whole))


def test_a_run_with_no_checkpoint_that_was_killed_in_its_evaluation_starts_again(cli, tmp_path):
    command = [*TRAIN.split(), "--save_strategy", "no", "--output_dir", tmp_path]
    assert cli(*command)[0] == 0
    (tmp_path / "run.json").unlink()
    assert "with seed 0, not 1" in cli(*command, "--seed", 1)[2]
    assert (cli(*command)[0], (tmp_path / "run.json").exists()) == (0, True)
