import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from agents import load_agent
from training.runs.recipes import RECIPES, override
from training.runs.settings import build_settings, given_values, read_recipe, with_task_defaults
from training.studies import STUDY_RECIPES
from tree_tasks import Episode, InputError, TaskFamily, chat_messages, task_record

pytestmark = pytest.mark.usefixtures("quick_endings")
TINY = (
    "--base_steps 0 --max_positions 256 --name_pool 64 --per_device_train_batch_size 4 --eval_episodes 2 "
    "--eval_depths 1 --analyze false"
)


@pytest.fixture
def quick_endings(monkeypatch):
    """Most of a tiny run's time would go into rendering its learning curve."""
    monkeypatch.setattr("training.runs.summary.save", lambda figure, path: path.touch())


def test_a_short_run_learns_depth_one(short_run):
    rows = json.loads((short_run / "evaluation" / "results.json").read_text())["rows"]
    success = {row["model"]: row["success_rate"] for row in rows if row["depth"] == 1}
    assert success["agent"] >= 0.9
    assert success["random"] < 0.4
    assert json.loads((short_run / "run.json").read_text())["curriculum_complete"]
    assert not list(short_run.rglob("*.bin"))


@pytest.mark.filterwarnings("error")
def test_auto_classes_alone_give_the_policy(short_run):
    episode = Episode(TaskFamily(1, name_pool=256).task(0, 0))
    episode.step(episode.task.goal % 3 + 1)
    episode.step(0)
    model = AutoModelForCausalLM.from_pretrained(short_run)
    tokenizer = AutoTokenizer.from_pretrained(short_run)
    assert all(type(part).__module__.startswith("transformers.") for part in (model, tokenizer))
    chat = chat_messages(episode)
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    (scores,) = model.generate(**inputs, output_scores=True, return_dict_in_generate=True).scores
    chances = scores.softmax(-1)[
        0, tokenizer.convert_tokens_to_ids(["up()", "down(1)", "down(2)", "down(3)"])
    ]
    words = tokenizer.decode(inputs["input_ids"][0]).split()
    assert (words[0], len(words)) == ("<bos>", 9)
    (trajectory,) = load_agent(short_run).sample([episode])
    torch.testing.assert_close(chances, trajectory.logits[0].softmax(0), atol=1e-5, rtol=0)


def test_the_saved_recipe_repeats_the_settings(short_run):
    settings = build_settings(given_values(["--config", str(short_run / "recipe.yaml")]))
    assert settings.recipe == json.loads((short_run / "run.json").read_text())["recipe"]


@pytest.mark.parametrize(
    "path", sorted([*RECIPES.rglob("*.yaml"), *STUDY_RECIPES.glob("*.yaml")]), ids=lambda path: path.stem
)
def test_shipped_recipes_parse(path):
    assert isinstance(read_recipe(path), dict)


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: text.replace(" ", "\xa0").encode(),  # As copied from a web page.
        lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(),
        lambda text: text.encode("utf-16"),
    ],
)
def test_recipes_read_the_same_however_saved(tmp_path, encode):
    (tmp_path / "r.yaml").write_bytes(
        encode("learning_rate: 1e-3\ngoal_prior: [5e-1, 0.25, .25]\nk: 4\ndepths: 1\nanalyze: no\n")
    )
    values = given_values(["--k", "3", f"--config={tmp_path / 'r.yaml'}"])
    assert values == {
        "learning_rate": 0.001,
        "goal_prior": [0.5, 0.25, 0.25],
        "k": 3,
        "depths": [1],
        "analyze": False,
        "config": str(tmp_path / "r.yaml"),
    }


@pytest.mark.parametrize(
    ("line", "value"),
    [
        ("seed: 010", 10),
        ("output_dir: 1.10", "1.10"),
        ("output_dir: 2026-13-45", "2026-13-45"),
        ("run_name: 12:30", "12:30"),
        ("save_strategy: no", "no"),
        ("analyze: Off", False),
        ("max_steps: 1_000  # a remark", 1000),
        ("lr_scheduler_kwargs: {min_lr: 1e-5, steps: 010}", {"min_lr": 1e-05, "steps": 10}),
    ],
)
def test_a_recipes_values_mean_what_was_typed(tmp_path, line, value):
    (tmp_path / "r.yaml").write_text(line)
    assert list(read_recipe(tmp_path / "r.yaml").values()) == [value]


@pytest.mark.parametrize(
    ("flags", "recipe", "cause"),
    [
        ("--k 1", "", "k is 1"),
        ("--goal_prior 0.5 0.5", "", "2 entries"),
        ("", "learning_rat: 1", "did you mean learning_rate"),
        ("--depths 1 7", "", "name pool"),
        ("--depths 1 3 --max_positions 100 --base_steps 0", "", "context is 100"),
        ("--eval_depths 4 --name_pool 64", "", "name pool"),
        ("", "k: 2\nk: 3", "twice"),
        ("", "# nothing", "key: value"),
        ("", "shape:", "has no value"),
        ("", "k: [", "not valid YAML"),
        ("", "k: 2.5", "invalid int"),
        ("--thresholds 0.1 0.2 0.3", "", "thresholds has 3"),
        ("", "depths: 1,2", "depths: [1, 2]"),
        ("", "depths: 1 2", "depths: [1, 2]"),
        ("--goal_prior 1/3 1/3 1/3", "", "0.333"),
        ("--num_layers 90 --max_positions 30000", "", "limit of 8 GB"),
        ("", "stages: [1, 1:0.2,2:0.8]", "sum to 1"),
        ("--stages 1 2 --depths 2", "", "disagree"),
        ("--environment nowhere.py:Variant", "", "FILE.py:CLASS"),
        ("--name_pool 1000000000", "", "the limit is"),
        ("", "hidden_size: 100000", "the limit is"),
        pytest.param("", "k: " + "[" * 3000 + "]" * 3000, "limit of nesting", id="nested"),
        ("--gamma 2", "", "between 0 and 1"),
        ("--nonsense 1", "", "unrecognized"),
        ("--resume_from_checkpoint nowhere", "", "no checkpoint"),
        ("--model_name_or_path bundled --hidden_size 32", "", "cannot go with"),
        ("--seed -1", "", "seed"),
        ("--report_to nothing", "", "nothing"),
        ("--use_peft", "", "pretrained"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(cli, tmp_path, flags, recipe, cause):
    (tmp_path / "r.yaml").write_text(recipe or "seed: 0")
    status, out, error = cli(
        "train", "--config", tmp_path / "r.yaml", "--output_dir", tmp_path / "run", *flags.split()
    )
    assert (status, out, error.count("\n")) == (2, "", 1)
    assert cause in error
    assert not (tmp_path / "run").exists()


def test_a_missed_threshold_is_reported_and_the_run_can_be_extended(cli, tmp_path):
    command = ["train", "--output_dir", tmp_path, *TINY.split(), "--max_steps", 6]
    status, out, _ = cli(*command)
    assert status == 0
    assert "Stage 1 (depth 1) never passed" in out
    assert "Stage 2 (depth 2) was never reached" in out
    assert "did not pass" in (tmp_path / "README.md").read_text()

    weights = (tmp_path / "model.safetensors").read_bytes()
    for again in (command, ["train", "--resume_from_checkpoint", tmp_path]):
        assert "holds a finished run" in cli(*again)[2]
    assert (
        "not 0.5" in cli("train", "--resume_from_checkpoint", tmp_path, "--max_steps", 12, "--gamma", 0.5)[2]
    )
    assert (tmp_path / "model.safetensors").read_bytes() == weights

    assert (
        "checkpoint-4"
        in cli(
            "train",
            "--resume_from_checkpoint",
            tmp_path,
            "--max_steps",
            12,
            "--analyze",
            "false",
            "--eval_episodes",
            0,
        )[1]
    )
    assert json.loads((tmp_path / "run.json").read_text())["episodes"] == 3 * 16
    (tmp_path / "notes.txt").write_text("mine")
    assert cli(*command, "--overwrite", "--eval_episodes", 0)[0] == 0
    assert (tmp_path / "model.safetensors").read_bytes() == weights
    assert Path(tmp_path, "notes.txt").exists()


def test_a_run_does_not_continue_on_changed_tasks(cli, tmp_path):
    def write_tasks(seed):
        tasks = (TaskFamily(1).task(seed, index) for index in range(5))
        (tmp_path / "tasks.jsonl").write_text("".join(json.dumps(task_record(task)) + "\n" for task in tasks))

    run, quick = tmp_path / "run", ["--analyze", "false", "--eval_episodes", 0]
    extend = ["train", "--resume_from_checkpoint", run, "--max_steps", 8, *quick]
    write_tasks(0)
    own = ["--tasks", tmp_path / "tasks.jsonl", "--depths", 1]
    assert cli("train", "--output_dir", run, *TINY.split(), *own, "--max_steps", 4, *quick)[0] == 0
    write_tasks(1)
    assert "other tasks" in cli(*extend)[2]
    assert json.loads((run / "run.json").read_text())["steps"] == 4
    write_tasks(0)
    assert cli(*extend)[0] == 0


def test_the_base_is_reused(cli, tmp_path, monkeypatch):
    command = ["train", *TINY.split(), "--base_steps", 3, "--base_lengths", 4, "--max_steps", 1]
    command += ["--eval_episodes", 0]
    assert cli(*command, "--output_dir", tmp_path / "first")[0] == 0
    monkeypatch.setattr("training.pretrain.recall.train_recall", None)
    assert cli(*command, "--output_dir", tmp_path / "second")[0] == 0
    assert len({(tmp_path / run / "model.safetensors").read_bytes() for run in ("first", "second")}) == 1


@pytest.mark.parametrize("name", ["recipe.yaml", "model.safetensors", "evaluation/results.json"])
def test_a_file_of_the_users_that_is_in_the_way_is_kept_and_named(cli, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    status, _, error = cli("train", *TINY.split(), "--output_dir", tmp_path)
    assert (status, "choose another output_dir" in error, (tmp_path / name).read_text()) == (2, True, "mine")


def test_the_users_files_are_not_taken_for_leftovers(cli, tmp_path):
    names = ["README.md", "analysis/notes.txt", "checkpoint-5/weights"]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    assert cli("train", *TINY.split(), "--max_steps", 4, "--output_dir", tmp_path)[0] == 0
    assert {(tmp_path / name).read_text() for name in names} == {"mine"}
    assert (tmp_path / "README.new.md").exists()


def test_other_interfaces_do_not_inherit_a_recipes_shares():
    recipe = {"interface": ["varied", "updown"], "interface_shares": [0.7, 0.3]}
    assert override(recipe, {"interface": ["files"]}) == {"interface": ["files"]}
    assert override(recipe, {"interface": ["varied", "updown"]}) == override(recipe, {}) == recipe


def test_a_recipe_extends_a_shipped_one_or_a_file_beside_it(tmp_path):
    (tmp_path / "base.yaml").write_text("extends: ranked\nstages: [1, 2full]\nseed: 4")
    (tmp_path / "mine.yaml").write_text("extends: base.yaml\ndepths: [2]\ngamma: 0.5")
    assert read_recipe(tmp_path / "mine.yaml") == read_recipe("ranked") | {
        "seed": 4,
        "depths": [2],
        "gamma": 0.5,
    }
    for text, cause in [
        ("mine.yaml", "in a circle"),
        ("nothing", "does not exist"),
        ("[a, b]", "one recipe"),
    ]:
        (tmp_path / "base.yaml").write_text(f"extends: {text}")
        with pytest.raises(InputError, match=cause):
            read_recipe(tmp_path / "mine.yaml")


def test_a_stage_with_queries_is_played_in_an_interface_that_lists_names():
    assert with_task_defaults({"stages": ["1", "2find"]})["interface"] == ["files"]
    assert with_task_defaults({"stages": ["2find"], "interface": ["varied"]})["interface"] == ["varied"]
    assert "interface" not in with_task_defaults({"stages": ["2full"]})
