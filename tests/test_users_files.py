"""No command loses a user's file, ignores a flag in silence, or fails in more than a line."""

import errno
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from datasets import load_dataset

from tree_tasks import TaskFamily, write_tasks

STORED = Path(__file__).parent / "released" / "format-1"
TRAIN = (
    "train --base_steps 0 --max_positions 64 --name_pool 16 --depths 1 --per_device_train_batch_size 4 "
    "--max_steps 8 --save_steps 4 --save_total_limit 1 --eval_episodes 2 --analyze false"
)
EVALUATE = "evaluate --model dfs --depths 1 --episodes 2"
DATASET = "dataset --depths 1 --train 2 --validation 0 --test 2"
ANALYZE = "analyze --model constructed --depth 1 --probes 4 --episodes 4"
NAMES = (
    "README.md notes.txt tokenizer.json results.json report.html over_training.png metrics.json .lock "
    "analysis/notes.txt analysis/heads.png evaluation/notes.txt evaluation/results.json base/notes.txt "
    "snapshots/notes.txt snapshots/episodes-best.safetensors checkpoint-1-notes.txt checkpoint-4/notes.txt "
    "checkpoint-8/notes.txt checkpoint-2/optimizer.pt .partial-notes tasks/notes.txt tasks/validation.parquet"
).split()


@pytest.fixture
def quick_runs(monkeypatch):
    """A short run spends half its time on drawing its learning curve."""
    monkeypatch.setattr(
        "matplotlib.figure.Figure.savefig", lambda _, path, **__: Path(path).write_text("PNG")
    )


pytestmark = pytest.mark.usefixtures("quick_runs")


def contents(folder):
    return {
        path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"
    }


@pytest.mark.parametrize(
    ("seed", "start"), list(enumerate([None, "run", "run", "dataset", "evaluation", "analysis"]))
)
def test_no_sequence_of_commands_touches_a_foreign_file(cli, tmp_path, seed, start):
    draw, folder, mine, worked = random.Random(seed), tmp_path / "out", {}, 0
    shutil.copytree(STORED / start, folder) if start else folder.mkdir()
    commands = [TRAIN, TRAIN, EVALUATE, DATASET, f"{DATASET} --config_name other"]
    for turn in range(7):
        path = folder / draw.choice(NAMES)
        if not path.exists() or path.name == "README.md":
            path.parent.mkdir(exist_ok=True)
            mine[path] = path.read_text() if path.exists() else ""
            path.write_text(mine[path] + f"mine {turn}")
            mine[path] = path.read_text().rpartition("\n---\n")[2]  # A dataset's header lists what is added.
        command = draw.choice(commands) + draw.choice(["", " --overwrite", " --overwrite"])
        if turn % 3 == 2:
            command = f"train --resume_from_checkpoint true --max_steps {8 + 4 * turn}"
            command += " --analyze false --eval_episodes 0"
        if (start, turn) == ("analysis", 6):
            command = f"{ANALYZE} --overwrite"
        status, _, error = cli(*command.split(), "--output_dir", folder)
        assert status in (0, 2), error
        worked += status == 0
        assert {path: path.read_text().rpartition("\n---\n")[2] for path in mine} == mine, command
    assert worked


def test_overwrite_keeps_every_foreign_file_and_leaves_none_of_the_old_run(cli, tmp_path):
    run = shutil.copytree(STORED / "pretrained-run", tmp_path / "run")
    names = [name for name in NAMES if "notes" in name or name.endswith("best.safetensors")]
    for name in names:
        (run / name).parent.mkdir(exist_ok=True)
        (run / name).write_text("mine")
    assert cli(*TRAIN.split(), "--eval_episodes", 0, "--output_dir", run, "--overwrite")[0] == 0
    assert {(run / name).read_text() for name in names} == {"mine"}
    assert [path.name for path in (run / "checkpoint-4").iterdir()] == ["notes.txt"]
    assert not (run / "evaluation" / "results.json").exists()
    assert not (run / "snapshots" / "episodes-64.safetensors").exists()
    assert "started from random weights" in (run / "README.new.md").read_text()
    assert "has the new figures" in cli("push", run, "--repo_id", "user/old", "--dry_run")[2]


@pytest.mark.parametrize(
    "bad",
    ["--adam_beta2 1.5", "--optim adamw_8bit", '--lr_scheduler_kwargs {"nonsense":1}', "--tasks none.json"],
)
def test_a_bad_setting_leaves_the_finished_run_as_it_was(cli, tmp_path, bad):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    before = contents(run)
    status, _, error = cli(*TRAIN.split(), *bad.split(), "--output_dir", run, "--overwrite")
    assert (status, error.count("\n"), contents(run)) == (2, 1, before)


def test_extending_a_run_keeps_its_edited_card(cli, tmp_path):
    assert cli(*TRAIN.split(), "--output_dir", tmp_path)[0] == 0
    (tmp_path / "README.md").write_text(card := (tmp_path / "README.md").read_text() + "My remark.")
    flags = ["--max_steps", 12, "--eval_episodes", 0, "--analyze", "false"]
    status, _, error = cli("train", "--resume_from_checkpoint", tmp_path, *flags)
    assert (status, (tmp_path / "README.md").read_text(), "README.new.md" in error) == (0, card, True)
    assert "for 48 episodes" in (tmp_path / "README.new.md").read_text()


def test_an_edited_dataset_card_is_kept_lists_what_is_added_and_is_published(cli, tmp_path, hub):
    folder = shutil.copytree(STORED / "dataset", tmp_path / "data")
    card = folder / "README.md"
    card.write_text(card.read_text().replace("apache-2.0", "mit") + "\nMy remark.\n")
    assert cli(*DATASET.split(), "--output_dir", folder)[0] == 0
    assert len(load_dataset(str(folder), "tasks")["train"]) == 4
    assert cli("push", folder, "--repo_id", "tester/edited")[0] == 0
    from huggingface_hub import hf_hub_download

    for path in (card, Path(hf_hub_download("tester/edited", "README.md", repo_type="dataset"))):
        assert "My remark." in path.read_text()
        assert "license: mit" in path.read_text()


def test_a_format_1_dataset_card_is_kept_and_lists_the_new_configuration(cli, tmp_path):
    folder = shutil.copytree(STORED / "dataset", tmp_path / "data")
    assert cli(*DATASET.split(), "--output_dir", folder)[0] == 0
    assert "config_name: tasks" in (folder / "README.md").read_text()


def test_a_study_does_not_replace_someone_elses_results(cli, tmp_path):
    (tmp_path / "results.md").write_text("mine")
    assert cli("study", "--only", "--docs_dir", tmp_path)[0] == 2
    assert (tmp_path / "results.md").read_text() == "mine"


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("evaluate --model dfs --tasks t.jsonl --depths 1 3", "depth 3"),
        ("evaluate --model dfs --tasks t.jsonl --shape perfect full", "shape full"),
        ("evaluate --model dfs --tasks t.jsonl --episodes 50", "episodes is 50"),
        ("evaluate --model dfs --tasks t.jsonl --split nonsense", "split nonsense"),
        ("evaluate --model dfs --tasks t.jsonl --dataset_config x", "dataset_config"),
        ("evaluate --model dfs --tasks t.jsonl --name_pool 99", "name_pool"),
        (f"{EVALUATE} --dataset_revision v1", "dataset_revision"),
        (f"{EVALUATE} --temperature 0", "temperature"),
        (f"{EVALUATE} --model random", "--model is given more than once"),
        ("evaluate --model bundled --depths 1 --episodes 2 --revision v1", "revision"),
        ("evaluate --model bundled --depths 1 --episodes 2 --timeout 5", "timeout"),
        (f"{DATASET} --temperature 0", "temperature"),
        (f"{ANALYZE} --revision v1", "revision"),
        (f"{TRAIN} --tasks t.jsonl", "2 of the training tasks"),
    ],
)
def test_what_has_no_effect_gets_one_warning(cli, tmp_path, monkeypatch, command, named):
    monkeypatch.chdir(tmp_path)
    write_tasks("t.jsonl", [TaskFamily(depth).task(0, index) for depth in (1, 2) for index in range(2)])
    status, _, error = cli(*command.split(), "--output_dir", "out")
    assert (status, error.count("\n"), error.startswith("warning: "), named in error) == (0, 1, True, True)


def test_ignored_training_flags_are_named_and_stay_off_the_card(cli, tmp_path):
    ignored = (
        "--lora_r 4 --lora_dropout 0.2 --pad_to_multiple_of 8 --label_smoothing_factor 0.1 --data_seed 3 "
        "--shuffle_dataset false --do_eval true --hub_strategy end --vllm_mode server --model_revision main "
        "--include_num_input_tokens_seen true --shape full --hub_model_id a/b --base_echo 1 "
        "--goal_prior 1 0 0"
    ).split()
    write_tasks(tmp_path / "t.jsonl", [TaskFamily(1).task(0, 0)])
    run = tmp_path / "run"
    status, _, error = cli(*TRAIN.split(), *ignored, "--tasks", tmp_path / "t.jsonl", "--output_dir", run)
    names = {word[2:] for word in ignored if word.startswith("--")}
    assert (status, {line.split()[1] for line in error.splitlines()}) == (0, names)
    assert not [name for name in names if f"{name}:" in (run / "README.md").read_text()]


def test_results_state_the_split_that_was_played(cli, tmp_path):
    write_tasks(tmp_path / "data" / "train.jsonl", [TaskFamily(1).task(0, 0)])
    for number, (source, split) in enumerate([("data", "train"), ("data/train.jsonl", None)]):
        out = tmp_path / str(number)
        error = cli("evaluate", "--model", "dfs", "--tasks", tmp_path / source, "--output_dir", out)[2]
        assert json.loads((out / "results.json").read_text())["tasks"]["split"] == split
        assert ("no test split" in error) == bool(split)


def test_sizes_past_a_limit_are_refused_before_torch_is_imported(tmp_path):
    commands = [
        "evaluate --model bundled --episodes 1000000000",
        "dataset --train 1000000000",
        "analyze --model bundled --probes 1000000000",
    ]
    code = """import sys, tree_tasks.cli as c
for line in sys.argv[1:]:
    print(c.main([*line.split(), "--output_dir", "out"]), "torch" in sys.modules)"""
    done = subprocess.run(
        [sys.executable, "-c", code, *commands], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "2 False\n" * len(commands)
    assert ["limit" in line for line in done.stderr.splitlines()] == [True] * len(commands)


@pytest.mark.parametrize(
    ("command", "writer"),
    [
        (TRAIN, "torch.save"),
        (EVALUATE, "pathlib.Path.write_text"),
        (DATASET, "pyarrow.parquet.ParquetWriter"),
    ],
)
def test_a_full_disk_takes_one_line_and_the_command_works_afterwards(
    cli, tmp_path, monkeypatch, command, writer
):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "")

    with monkeypatch.context() as patch:
        patch.setattr(writer, full)
        status, _, error = cli(*command.split(), "--output_dir", tmp_path)
    assert (status, error.count("\n"), "free some disk space" in error) == (2, 1, True)
    assert cli(*command.split(), "--output_dir", tmp_path)[0] == 0


def test_a_narrow_terminal_encoding_and_a_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    code = "import sys, tree_tasks.cli as c; sys.exit(c.main())"
    argv = [sys.executable, "-c", code, *EVALUATE.split(), "--output_dir=~/x"]
    assert b"Dead end" in subprocess.run(argv, cwd=tmp_path, capture_output=True, check=True).stdout
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


def test_advice_can_be_followed(cli):
    assert "did you mean bundled?" in cli("play", "--model", "bundeld")[2]
    assert "raise name_pool" in cli("play", "--model", "dfs", "--depth", 7, "--shape", "full")[2]
    assert cli("play", "--model", "dfs", "--depth", 7, "--name_pool", 4000, "--seed", 1)[0] == 0


def without_dotfiles(folder, copy):
    return shutil.copytree(folder, copy, ignore=shutil.ignore_patterns(".*"))


@pytest.mark.parametrize(
    ("command", "changed"),
    [(TRAIN, "model.safetensors"), (TRAIN, "evaluation/report.html"), (EVALUATE, "report.html")],
)
def test_a_copy_without_dotfiles_is_overwritten_and_no_change_is_lost(cli, tmp_path, command, changed):
    assert cli(*command.split(), "--output_dir", tmp_path / "first")[0] == 0
    copy = without_dotfiles(tmp_path / "first", tmp_path / "copy")
    (copy / changed).write_bytes(mine := (copy / changed).read_bytes() + b" ")
    (copy / "notes.txt").write_text("mine")
    status, _, error = cli(*command.split(), "--seed", 1, "--overwrite", "--output_dir", copy)
    (kept,) = copy.glob("replaced-*")
    assert (status, error.count(f"{kept} has copies")) == (0, 1)
    assert ((kept / changed).read_bytes(), (copy / "notes.txt").read_text()) == (mine, "mine")
    results = copy / ("evaluation" if command == TRAIN else "") / "results.json"
    assert json.loads(results.read_text())["seed"] == 1
    assert "has copies" not in cli(*command.split(), "--overwrite", "--output_dir", copy)[2]


def test_an_evaluation_without_dotfiles_continues(cli, tmp_path):
    assert cli(*EVALUATE.split(), "--output_dir", tmp_path / "first")[0] == 0
    copy = without_dotfiles(tmp_path / "first", tmp_path / "copy")
    assert cli(*EVALUATE.replace("dfs", "random").split(), "--output_dir", copy)[0] == 0
    assert list(json.loads((copy / "results.json").read_text())["models"]) == ["dfs", "random"]


def test_a_damaged_checkpoint_does_not_stop_the_run_that_overwrites_it(cli, tmp_path):
    command = [*TRAIN.split(), "--eval_episodes", 0, "--output_dir", tmp_path]
    assert cli(*command)[0] == 0
    (tmp_path / "checkpoint-8" / "trained.safetensors").write_text("mine")
    assert cli(*command, "--overwrite")[0] == 0
    assert [path.read_text() for path in tmp_path.glob("replaced-*/*/*")] == ["mine"]


def test_export_replaces_another_agent_only_if_asked_and_changed_weights_never(cli, tmp_path):
    weights, other = tmp_path / "model.safetensors", STORED / "run"
    assert [cli("export", "bundled", tmp_path)[0] for _ in range(2)] == [0, 0]
    assert "holds other weights" in cli("export", other, tmp_path)[2]
    assert cli("export", other, tmp_path, "--overwrite")[0] == 0
    assert weights.read_bytes() == (other / weights.name).read_bytes()
    weights.write_text("mine")
    for flags in ([], ["--overwrite"]):
        assert (cli("export", "bundled", tmp_path, *flags)[0], weights.read_text()) == (2, "mine")


def test_dataset_and_export_import_no_large_library(tmp_path):
    code = """import sys, tree_tasks.cli as c
assert not any(c.main(line.split()) for line in sys.argv[1:])
assert not {"torch", "transformers", "datasets"} & sys.modules.keys()"""
    commands = [f"{DATASET} --model dfs --output_dir data", "export bundled stock"]
    subprocess.run([sys.executable, "-c", code, *commands], cwd=tmp_path, check=True)
