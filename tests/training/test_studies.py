import json
import re
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from agents import load_agent, rollout
from agents.evaluation.transcripts import StoredEpisode
from tests.support.models import episodes
from training.runs.settings import OPERATIONAL, read_recipe
from training.studies import STUDY_RECIPES, Run, job, report
from training.studies.job import long_game_summary, ranking, run_job, unevenness
from training.studies.tables import TABLES, appears_at
from tree_tasks import FORGET, UP, Episode, Move, TaskFamily
from tree_tasks.cli import main
from tree_tasks.game.mistakes import lifetime
from tree_tasks.sources.picking import without_goal

DOCS = Path(__file__).parents[2] / "docs"
MARKED = re.compile(r"^<!-- table: (\S+) -->\n(.*?)<!-- end of table -->", re.S | re.M)
PUBLISHED = "\n".join(page.read_text() for page in sorted(DOCS.glob("results/*.md")))
SMALLER = {
    "train": "--max_steps 4 --eval_episodes 2 --analyze false",
    "evaluate": "--episodes 2",
    "analyze": "--probes 4 --episodes 4",
}


@pytest.fixture
def docs(tmp_path, monkeypatch):
    """The published pages as one, and their result files. Figures are not drawn, since that is slow."""
    monkeypatch.setattr(report, "FIGURES", {})
    copy_result_files(tmp_path)
    (tmp_path / "results.md").write_text(PUBLISHED)
    return tmp_path


@pytest.fixture
def commands(tmp_path, monkeypatch):
    """Make each study one seed of tiny commands, with recipes in `tmp_path`. The list has those that ran."""
    ran = []

    def smaller(words):
        ran.append(words[0])
        one_hierarchy = "--hierarchies cwe --tiers cut2" if "find" in words else ""
        return main([*words, *SMALLER[words[0]].split(), *one_hierarchy.split()])

    monkeypatch.setattr("tree_tasks.cli.main", smaller)
    monkeypatch.setattr("training.studies.SEEDS", {})
    monkeypatch.setattr(job, "STUDY_RECIPES", tmp_path)
    monkeypatch.setattr(report, "save", lambda figure, path: path.touch())
    return ran


def copy_result_files(folder):
    shutil.copytree(DOCS / "results", folder / "results", ignore=shutil.ignore_patterns("*.png", "*.md"))


def tables_of(page):
    return dict(MARKED.findall(page.read_text()))


def result_of(recipe, folder, **settings):
    """Do the job of the recipe's seed 0 in the folder, with these settings as its recipe."""
    (folder / f"{recipe}.yaml").write_text(json.dumps(settings))
    run_job(Run(recipe, 0), folder / "runs", folder / "docs")
    return json.loads((folder / "docs" / "results" / f"{recipe}-seed0.json").read_text())


def filled_tables(cli, folder):
    """Return the tables that have rows, in a new page about the jobs that were done in the folder."""
    status, _, error = cli("study", "--only", "--docs_dir", folder / "docs")
    assert status == 0, error
    tables = tables_of(folder / "docs" / "results.md")
    return {name: table for name, table in tables.items() if "Not run" not in table}


@pytest.mark.parametrize(
    ("actions", "mistake"),
    [
        ([1, 1, UP, 2], None),
        ([1, Move(None, "unreadable_reply")], "unreadable_reply"),
        ([1, UP], "up at a new node"),
        ([1, 1, UP, UP], "up with children left"),
        ([1, 1, 1], "down at a leaf"),
        ([1, 1, UP, 1], "repeat with children left"),
        ([1, 1, UP, 2, UP, 3, UP, 2], "repeat at an exhausted node"),
    ],
)
def test_first_mistakes(actions, mistake):
    game = next(game for game in episodes(2, 20) if game.task.goal > 6)
    for action in actions:
        game.step(action)
    assert lifetime(game.task, game.steps, str(game.outcome)).mistake == mistake


def test_ranking_tells_ranked_from_randomized_dfs():
    def measured(name):
        return ranking(
            StoredEpisode.of(game, name, 0, 0)
            for game in rollout(load_agent(name), episodes(3, 100, goal_prior=[0.3, 0.1, 0.6]))
        )

    assert measured("ranked-dfs") == {"in_order": 1, "length_ratio": 1}
    assert measured("dfs")["in_order"] < 0.3
    assert measured("dfs")["length_ratio"] > 1.4


def test_unevenness_sees_a_preference():
    policy = load_agent("constructed")
    assert max(unevenness(policy, episodes(2, 50))) < 0.01
    policy.model.lm_head.weight.data[6, 0] += 0.005  # Five nats for down(1), through the constant feature.
    assert max(unevenness(policy, episodes(2, 50))) == pytest.approx(0.65, abs=0.01)


def test_an_order_that_is_fixed_for_each_name_is_not_random():
    """Averaged over names, such a policy is uniform."""

    class ByName:
        def sample(self, games):
            for game in games:
                logits = []
                while game.outcome is None:
                    order = (torch.arange(4) + int(game.observation.name[1:])) % 3 * 20.0
                    game.step(max(game.untried(), key=order.__getitem__, default=UP))
                    logits.append(order)
                yield SimpleNamespace(episode=game, logits=logits)

    assert min(unevenness(ByName(), episodes(2, 50))) == pytest.approx(0.5, abs=0.01)


def test_a_new_folder_gets_the_published_tables_and_every_figure(cli, tmp_path):
    copy_result_files(tmp_path / "docs")
    assert filled_tables(cli, tmp_path) == dict(MARKED.findall(PUBLISHED))
    drawn = {path.name for path in tmp_path.glob("docs/results/*.png")}
    assert drawn == set(re.findall(r"\((\w+\.png)\)", PUBLISHED)) - {"gpt2_heads.png"}
    assert drawn <= set(re.findall(r"results/(\w+\.png)", (tmp_path / "docs" / "results.md").read_text()))


def test_with_every_success_rate_at_zero_the_tables_change_and_nothing_is_concluded(cli, docs):
    for path in docs.glob("results/*-seed*.json"):
        path.write_text(re.sub(r'"success_rate": [\d.]+', '"success_rate": 0.0', path.read_text()))
    page = docs / "results.md"
    assert cli("study", "--only", "--docs_dir", docs)[0] == 0
    assert set(re.findall(r"\d\.\d+", tables_of(page)["depth"])) == {"0.000"}
    assert MARKED.sub("", page.read_text()) == MARKED.sub("", PUBLISHED)

    page.unlink()
    assert cli("study", "--only", "--docs_dir", docs)[0] == 0
    own_words = set(MARKED.sub("", page.read_text()).splitlines()) - {f"## {name}" for name in TABLES}
    assert own_words == {"", "# Results", "## Figures", "Each appears once its study has run."}


def test_a_recipe_that_lacks_a_seed_is_in_no_table(cli, docs):
    (docs / "results" / "default-seed3.json").unlink()
    assert cli("study", "--only", "--docs_dir", docs)[0] == 0
    tables = tables_of(docs / "results.md")
    assert "Not run" in tables["depth"] and "| default |" not in "".join(tables.values())


def test_any_page_can_have_a_table_and_keeps_all_its_other_bytes(cli, docs):
    before, after = b"Caf\xe9\r\n\r\n<!-- table: theorem -->", b"<!-- end of table -->\r\n\r\n| mine |\r\n"
    (docs / "more").mkdir()
    (docs / "more" / "paper.md").write_bytes(before + b"\r\n| old |\r\n" + after)
    assert cli("study", "--only", "--docs_dir", docs)[0] == 0
    table = tables_of(DOCS / "results" / "paper.md")["theorem"]
    assert (docs / "more" / "paper.md").read_bytes() == before + b"\n" + table.encode() + after


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("<!-- table: ranked -->", "<!-- table: rnaked -->", "unknown table rnaked"),
        ("<!-- end of table -->", "", "must be followed by"),
        ("<!-- table: ranked -->", "<!-- table: ranked -->\nMy remark.", "ranked must be followed by"),
    ],
)
def test_a_wrong_marker_is_refused_before_any_run(cli, docs, old, new, message):
    text = (docs / "results.md").read_text().replace(old, new)
    (docs / "results.md").write_text(text)
    (docs / "results" / "default-seed3.json").unlink()
    status, _, error = cli("study", "--docs_dir", docs, "--output_dir", docs / "runs")
    assert (status, message in error, (docs / "runs").exists()) == (2, True, False)
    assert (docs / "results.md").read_text() == text


def test_a_users_page_and_figure_are_kept(cli, docs, monkeypatch):
    monkeypatch.setattr(report, "FIGURES", {"depth": lambda results: None})
    monkeypatch.setattr(report, "save", lambda figure, path: path.touch())
    (docs / "results" / "depth.png").write_text("mine")
    assert cli("study", "--only", "--docs_dir", docs)[0] == 2
    (docs / "results" / "depth.png").rename(docs / "results.md")
    assert "marks a table" in cli("study", "--only", "--docs_dir", docs)[2]
    (docs / "other.md").write_text("<!-- table: depth -->\n<!-- end of table -->\n")
    assert cli("study", "--only", "--docs_dir", docs)[0] == 0
    assert (docs / "results.md").read_text() == "mine"


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_the_command_does_only_the_missing_runs_and_reports_a_failure(cli, docs, commands, monkeypatch):
    def in_this_process(command, **_):
        monkeypatch.setattr("sys.argv", command[2:])
        runpy.run_module(command[2], run_name="__main__")
        return 0

    (docs / "results" / "find-shuffled-seed0.json").unlink()
    monkeypatch.setitem(job.FIND_FLAGS, "find-shuffled", "--shuffle_queries --model dfs")
    study = ["study", "--only", "find", "--docs_dir", docs, "--output_dir", docs / "runs"]
    monkeypatch.setattr("subprocess.call", lambda *_, **__: 1)
    status, out, _ = cli(*study)
    assert (status, "find-shuffled-seed0: stopped; see its log" in out) == (1, True)

    monkeypatch.setattr("subprocess.call", in_this_process)
    assert (cli(*study)[0], commands) == (0, ["evaluate"])
    assert "| cut to depth 2 | dfs, shuffled | 0." in tables_of(docs / "results.md")["find-spl"]


def test_a_pretrained_model_is_trained_measured_and_reported(cli, tiny_lm, tmp_path, commands):
    settings = {"model_name_or_path": tiny_lm("gpt2"), "single_tokens": True, "keep_layers": 2}
    result = result_of("gpt2-short", tmp_path, **settings, eval_depths=[1])
    assert (result_of("gpt2-short", tmp_path), commands) == (result, ["train"])  # It is not trained again.
    row = f"| gpt2-short | 0 | {result['episodes']:,} |"
    assert row in filled_tables(cli, tmp_path)["short-pretrained"]


def test_the_papers_model_is_trained_measured_and_reported(cli, tmp_path, commands):
    result = result_of("paper", tmp_path, extends="paper")
    trees = [(row["shape"], row["depth"]) for row in result["rows"]]
    assert trees == [*(("perfect", depth) for depth in (1, 2, 3, 4)), ("full", 4)]
    assert set(filled_tables(cli, tmp_path)) >= {"paper", "theorem", "curriculum"}
    assert 0 <= result["randomness"]["mean"] <= 2 / 3
    assert (tmp_path / "docs" / "results" / "paper.png").exists()


def test_a_ranked_run_is_trained_measured_and_reported(cli, tmp_path, commands):
    result = result_of("paper-ranked", tmp_path, extends=str(STUDY_RECIPES / "paper-ranked.yaml"))
    assert 0 <= result["ranking"]["in_order"] <= 1
    assert set(filled_tables(cli, tmp_path)) == {"ranked"}


def test_the_agent_that_forgets_and_a_control_are_measured_once_and_reported(cli, tmp_path, commands):
    tiny = {"base_steps": 0, "eval_depths": [4]}
    result = result_of("forget", tmp_path, extends="forget", **tiny)
    assert commands == ["train", "analyze", "evaluate", "evaluate"]
    assert (result_of("forget", tmp_path), len(commands)) == (result, 4)
    assert result["greedy"]["first_mistakes"] and result["greedy"]["most_held"] <= 49

    control = result_of(
        "forget-no-limit", tmp_path, extends=str(STUDY_RECIPES / "forget-no-limit.yaml"), **tiny
    )
    assert [row["memory"] for row in result["rows"] + control["rows"]] == ["own:16", "own:1000", "own:16"]
    assert set(filled_tables(cli, tmp_path)) >= {"forget", "long-games", "forget-role"}
    assert (tmp_path / "docs" / "results" / "forget.png").exists()


@pytest.mark.parametrize(
    ("control", "changed"),
    [
        ("no-limit", {"memory", "draw_memory", "max_positions"}),
        ("window", {"memory"}),
        ("folded", {"memory", "draw_memory"}),
        ("no-same-name", {"base_same_name"}),
    ],
)
def test_a_control_for_forgetting_has_the_recipes_budget(control, changed):
    ours, recipe = read_recipe(STUDY_RECIPES / f"forget-{control}.yaml"), read_recipe("forget")
    assert {key for key in ours.keys() - OPERATIONAL if ours[key] != recipe.get(key)} == changed


def test_a_long_game_lasts_until_its_first_mistake():
    def summary(*actions):
        game = Episode(without_goal(TaskFamily(2).task(0, 0)), memory="own:8", step_limit=5)
        for action in actions:
            game.step(action)
        found = long_game_summary([StoredEpisode.of(game, "agent", 0, 0)])
        return found["horizon"]["actions"], found["most_held"], found["first_mistakes"]

    assert summary(1, 1, UP, FORGET, 2, UP) == (5, 4, {})
    assert summary(1, 1, UP, UP, 2) == (3, 5, {"up with children left": 1})


def test_a_bundled_agent_is_not_trained_and_is_analysed_past_its_training(tmp_path, commands, monkeypatch):
    job._analyze(tmp_path / "runs" / "bundled-seed0" / "analysis", "--depth 2", "bundled")
    result = result_of("bundled", tmp_path)
    assert ([circuit["depth"] for circuit in result["circuits"]], commands) == ([2, 3], ["analyze"] * 2)
    assert result["circuit"]["roles"]["failure"]["heads"] == [[0, 0]]
    results = dict.fromkeys(job.ANALYSED, ()) | {"bundled-gpt2": [result]}
    assert [row["Fact removed"] for row in TABLES["removals"](results)] == ["history", "failure"] * 2
    assert [row["Depth"] for row in TABLES["whole-circuit"](results)] == [2, 3]


def test_the_chat_agent_and_its_controls_are_measured_and_reported(
    cli, tiny_lm, tmp_path, commands, monkeypatch
):
    chat = {"format": "chat", "train_layers": 1, "call_steps": 0, "max_new_tokens": 4, "eval_depths": [2]}
    model = tiny_lm("llama", "smollm2")
    result_of(job.CHAT_CONTROL, tmp_path, model_name_or_path=model, per_device_train_batch_size=2, **chat)
    stand_in, load_model = tmp_path / "runs" / f"{job.CHAT_CONTROL}-seed0", job.load_model
    run_command = job._run_command

    leaves = [[f"{folder}{leaf}" for leaf in "123"] for folder in "abcdefghijklmnopqrstuvwxyz"]
    folders = [{"name": names[0][0], "children": [{"name": name} for name in names]} for names in leaves]
    (tmp_path / "trees.json").write_text(json.dumps({"name": "top", "children": folders}))
    rows = (f"about {name},{name}" for names in leaves for name in names)
    (tmp_path / "queries.csv").write_text("\n".join(["query,goal", *rows]))

    def with_stand_in(folder, words, *paths):
        if job.CHAT_AGENT in [*words.split(), *paths]:
            words, paths = f"{words} {' '.join(paths)} --model", [stand_in]
        if words.startswith("analyze"):  # The benchmark's hierarchies take seconds to load.
            paths = [*paths, "--tasks", tmp_path / "trees.json", "--queries", tmp_path / "queries.csv"]
        run_command(folder, words.replace("encoder-dfs", "random"), *paths)

    monkeypatch.setattr(job, "_run_command", with_stand_in)
    monkeypatch.setattr(job, "folder_of", lambda _: stand_in)
    monkeypatch.setattr(job, "load_model", lambda _, options: load_model(str(stand_in), options))
    result = result_of(job.CHAT_AGENT, tmp_path)
    assert [len(result["tests"][test]) for test in ("transfer", "switched-off", "updown")] == [7, 7, 2]
    assert set(filled_tables(cli, tmp_path)) >= {"chat-success", "chat-spl", "chat-heads"}


def test_the_control_that_spells_out_the_short_recipe_keeps_up_with_it():
    ours, short = read_recipe(STUDY_RECIPES / "distilgpt2-no-single-tokens.yaml"), read_recipe("pretrained")
    changed = {key for key in short.keys() - OPERATIONAL if ours.get(key) != short[key]}
    assert changed == {"single_tokens", "keep_layers"}  # It has to be told what `auto` finds.


def test_a_skill_appears_only_once_it_stays():
    timeline = {"episodes": [0, 10, 20, 30], "skill": [0.95, 0.2, 0.9, 1.0]}
    assert appears_at(timeline, "skill") == 20
    timeline["skill"][-1] = 0.5
    assert appears_at(timeline, "skill") is None
