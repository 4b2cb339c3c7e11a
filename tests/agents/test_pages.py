"""The evaluation and analysis pages in a real browser."""

import re
import shutil
import subprocess
from contextlib import closing
from pathlib import Path
from xml.etree import ElementTree

import pytest

from agents import Agent, evaluate, read_episodes
from agents.circuits import analyze
from agents.reporting.plotting import write_curves
from tests.support.scripted import ScriptedEndpoint
from tree_tasks import FORGET, UP, Move, Outcome, randomized_dfs
from tree_tasks.game.searchers import should_forget

MARKUP = '</script><img src=x onerror="document.title=1"><!--'
SLIP = Move(None, Outcome.UNREADABLE_REPLY, "Hm.")


@pytest.fixture
def charts(monkeypatch):
    """Evaluations draw their charts, which conftest.py spares all other tests."""
    monkeypatch.setattr("agents.reporting.plotting.write_curves", write_curves)


class Marked(Agent):
    name = "<b>model</b>"

    def begin(self, episodes):
        return lambda live: [Move([1, UP, 2][len(episodes[row].steps)], reply=MARKUP) for row in live]


def test_the_evaluation_page_replays_and_keeps_markup_as_text(page, tmp_path):
    task = {"tree": {"name": "top", "children": [{"name": "<i>x</i>"}, {"name": "end"}]}, "goal": "end"}
    evaluate([Marked(), "dfs"], tmp_path, tasks=[task], quiet=True)
    page.goto((tmp_path / "report.html").as_uri())
    assert page.text_content("#tree .current text") == "top"
    page.click("#next")
    assert page.text_content("#tree .current text") == "<i>x</i>"
    assert MARKUP in page.text_content("#log")
    assert "<b>model</b>" in page.text_content("#results")
    assert page.locator("img, b, i").count() == 0
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowRight")
    assert "Ended: goal" in page.text_content("#log")


@pytest.fixture(scope="module")
def circuit_page(tmp_path_factory):
    folder = tmp_path_factory.mktemp("circuit")
    analyze("constructed", folder, depth=2, probes=16, episodes=8, quiet=True)
    return folder / "circuit.html"


def test_the_circuit_page_draws_attention_on_the_transcript_and_the_tree(page, circuit_page):
    page.goto(circuit_page.as_uri())
    assert "Verdict: found" in page.text_content(".verdict")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    for _ in range(3):  # Down, down and up: back at a node with one child tried.
        page.click("#next")
    assert page.text_content('#log span[title="attention 1"]').startswith("down(")
    assert page.locator('#tree line.heat[opacity="1"]').count() == 1
    page.select_option("#head", label="L0H1 · failure")
    assert page.text_content('#log span[title="attention 1"]') == "open"
    assert page.locator("#head option").count() == 4
    page.fill("#step", page.get_attribute("#step", "max"))
    assert (page.text_content("#chances"), page.locator("#tree .goal.current").count()) == ("Ended: goal.", 1)


BOXES = "[...document.querySelectorAll('#tree text')].map(text => text.getBoundingClientRect().toJSON())"


def test_the_drawing_marks_a_mistake_whatever_the_browser_restores(page, tmp_path):
    evaluate(["dfs", "random"], tmp_path, depths=[3], episodes=1, quiet=True)
    page.goto((tmp_path / "report.html").as_uri())
    page.select_option("#episode", index=0)
    assert page.locator("#tree .goal").count() == 1
    page.select_option("#episode", index=1)
    page.focus("#episode")
    for _ in range(int(page.get_attribute("#step", "max"))):
        page.keyboard.press("ArrowRight")
    assert page.input_value("#episode").startswith("random")
    assert page.locator("#tree .mistake").count() == page.locator("#log .mistake").count() > 0
    cross = page.locator("#tree .mistake path").last.bounding_box()
    for box in page.evaluate(BOXES):
        is_beside = box["right"] <= cross["x"] or cross["x"] + cross["width"] <= box["left"]
        assert is_beside or abs(box["top"] + box["height"] / 2 - cross["y"] - cross["height"] / 2) > 10
    page.goto("about:blank")
    page.go_back()
    page.wait_for_timeout(100)
    shows_random = page.input_value("#episode").startswith("random")
    assert shows_random == (page.locator("#tree .mistake").count() > 0)


def test_a_huge_tree_with_long_similar_names_is_followed_and_folded(page, tmp_path):
    paths = [
        f"sub-{a:02}/sub-{a:02}_ses-01_task-rest_run-{b:03}_bold.nii.gz" for a in range(8) for b in range(250)
    ]
    (tmp_path / "tree.txt").write_text("\n".join(paths))
    evaluate("ranked-dfs", tmp_path / "out", tasks=tmp_path / "tree.txt", episodes=1, quiet=True)
    played = next(read_episodes(tmp_path / "out"))
    nodes = played.path if len(played.path) <= 501 else played.path[:250] + played.path[-251:]
    page.set_viewport_size({"width": 375, "height": 667})
    page.goto((tmp_path / "out" / "report.html").as_uri())
    page.select_option("#episode", index=0)
    for step in (0, 1, 2, len(nodes) - 1):
        page.fill("#step", str(step))
        assert played.task.names[nodes[step]] == page.text_content("#outline .current")
        assert played.task.names[played.task.goal] in page.text_content("#outline .goal")
        row, frame = (page.locator(each).bounding_box() for each in ("#outline .current", "#outline"))
        assert frame["y"] <= row["y"] <= frame["y"] + frame["height"] - row["height"]
        assert page.locator("#outline div").count() < 35
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert (tmp_path / "out" / "report.html").stat().st_size < 300_000


class Moving(Agent):
    def __init__(self, move):
        self.move = move

    def begin(self, episodes):
        return lambda live: [self.move(episodes[row]) for row in live]


def search(game):
    return FORGET if should_forget(game) else randomized_dfs(game)


def scripted(*scripts):
    """An agent that plays the moves of each script in one game, in the order of the tasks."""
    left = {}

    def move(game):
        if game not in left:
            left[game] = iter(scripts[len(left)])
        return next(left[game], Move(None, Outcome.GAVE_UP))

    return Moving(move)


def marks_of_each_replay(page):
    marks = {}
    for index, title in enumerate(page.locator("#episode option").all_inner_texts()):
        page.select_option("#episode", index=index)
        marks[title.partition(" · task ")[2]] = page.locator("#marks option").all_inner_texts()[1:]
    return marks


def test_a_replay_shows_just_the_turns_that_the_model_was_shown(page, tmp_path):
    memories, shown = ("all", "folded", "last:3", "own:12"), {}

    def watched(game):
        shown.setdefault(str(game.memory), []).append(list(game.shown_turns))
        return SLIP if len(game.steps) in (3, 4) else search(game)

    options = {"depths": [2], "episodes": 1, "no_goal": True, "lenient": True, "step_limit": 11}
    evaluate(Moving(watched), tmp_path, memory=memories, quiet=True, **options)
    page.goto((tmp_path / "report.html").as_uri())
    look = """step => {
        Object.assign(byId("step"), { value: step }).dispatchEvent(new Event("input"));
        const turns = (tag) => [...byId("log").querySelectorAll(tag)].map(e => e.parentNode.dataset.step - 1);
        return [turns("span"), turns("s"), byId("held").textContent];
    }"""
    for index, memory in enumerate(memories):
        page.select_option("#episode", index=index)
        before, limit = [], memory.partition(":")[2]
        for step, turns in enumerate(shown[memory]):
            held = len(turns if memory == "all" else set(turns) - {3, 4})
            count = f"Turns in the context: {held}" + (f" of {limit}" if limit else "")
            gone = [turn for turn in before if turn not in turns]
            assert page.evaluate(look, step) == [[*turns, step], gone, count]
            before = [*turns, step]
    assert page.locator("#meter").is_visible()
    tree, context = (page.locator(each).bounding_box() for each in ("#tree", "#log"))
    assert tree["x"] + tree["width"] <= context["x"]


@pytest.mark.usefixtures("charts")
def test_a_long_game_opens_at_its_first_mistake_and_has_the_later_ones(page, tmp_path):
    early_ups, entered = [], set()

    def hasty(game):
        move = search(game)
        if move > 0 and game.actions >= (1000, 3000, 10**6)[len(early_ups)] and len(game.untried()) == 1:
            early_ups.append((len(game.steps) + 1, {*entered}, game.task.names[game.node]))
            return UP
        entered.add(game.task.names[game.node])
        return move

    options = {"depths": [12], "episodes": 1, "no_goal": True, "step_limit": 6000, "memory": "own:48"}
    evaluate(Moving(hasty), tmp_path, quiet=True, **options)
    (first, visited, left), (second, *_) = early_ups
    assert (tmp_path / "report.html").stat().st_size < 120_000
    page.goto((tmp_path / "report.html").as_uri())
    assert page.text_content("#position").startswith(f"step {first:,} of 11,9")
    assert re.search(r"0.000 after 1,0\d\d actions", page.text_content("#mistakes"))
    assert page.locator("#marks option").all_inner_texts()[1:] == [
        f"step {first}: up with children left (fact shown and ignored)",
        f"step {second}: up with children left",
    ]
    assert page.text_content("#outline div:has(.mistake)") == f"{left}mistake"
    rows = page.locator("#outline div").evaluate_all(
        "rows => rows.map(e => [e.firstChild.data, e.className])"
    )
    assert {name for name, kinds in rows if "visited" in kinds} == {name for name, _ in rows} & visited
    page.select_option("#marks", index=2)
    assert page.text_content("#position").startswith(f"step {second:,} of")
    assert page.text_content("#log .mistake") == "up with children left"


TWO_FORKS = {
    "name": "top",
    "children": [{"name": "a", "children": [{"name": "x"}, {"name": "y"}]}, {"name": "b"}, {"name": "c"}],
}


def test_wrong_first_choices_recoveries_and_slips_are_marked_and_have_a_replay(page, tmp_path):
    tasks = [{"tree": TWO_FORKS, "goal": "y", "query": f"query {number}"} for number in range(6)]
    direct, lost, recovered = [1, 2], [2, UP, 1], [2, UP, 3, UP, 1, 1, UP, 2]
    agent = scripted(direct, direct, lost, [SLIP, 1, 2], recovered, recovered)
    (row,) = evaluate(agent, tmp_path, tasks=tasks, lenient=True, quiet=True)["rows"]
    assert (row["finding"]["recovery"]["mean"], row["finding"]["first_choice"]["mean"]) == (2 / 3, 6 / 11)
    page.goto((tmp_path / "report.html").as_uri())
    assert page.text_content("#position") == "step 1 of 3"
    wrong = "wrong first choice"
    assert marks_of_each_replay(page) == {
        "0 · goal": [],
        "2 · gave up": [f"step 1: {wrong}", "step 3: recovery"],
        "3 · goal": ["step 1: slip"],
        "4 · goal": [f"step 1: {wrong}", "step 5: recovery", f"step 6: {wrong}", "step 8: recovery"],
    }
    page.select_option("#marks", index=4)
    assert [page.locator(f"#tree .{style}").count() for style in ("mistake", "recovery")] == [2, 2]


def test_each_first_mistake_and_cause_of_an_own_memory_has_a_replay(page, tmp_path):
    repeat, fill = [1, 1, UP, 1], [1, 1, UP, 2, UP]
    agent = scripted(repeat, repeat, [1, 1, UP, FORGET, FORGET, 1], [1, UP, 2, 1, UP], fill)
    evaluate(agent, tmp_path, depths=[2], episodes=5, no_goal=True, memory="own:4", quiet=True)
    page.goto((tmp_path / "report.html").as_uri())
    assert marks_of_each_replay(page) == {
        "0 · repeated move": ["step 4: repeat with children left (fact shown and ignored)"],
        "2 · repeated move": [
            "step 5: needed turn erased",
            "step 6: repeat with children left (fact no longer shown)",
        ],
        "3 · memory full": ["step 2: up at a new node (fact shown and ignored)"],
        "4 · memory full": [],
    }
    assert page.text_content("#held") == "Turns in the context: 5 of 4"


def test_results_are_on_a_phones_screen_and_a_table_keeps_its_arrow_keys(cli, page, tmp_path):
    names = ["an-organisation/a-model-with-a-long-name-135M-Instruct", "random"]
    evaluate(["dfs", "random"], tmp_path / "run", names=names, depths=[2], episodes=2, quiet=True)
    assert cli("compare", tmp_path / "run", "--output_dir", tmp_path)[0] == 0
    page.set_viewport_size({"width": 375, "height": 667})
    for name in ("compare.html", "run/report.html"):
        page.goto((tmp_path / name).as_uri())
        assert page.locator("td").evaluate_all(
            "cells => cells.every(e => e.getBoundingClientRect().right < 375)"
        )
    opening = page.text_content("#position")
    page.press(".scroll >> nth=0", "ArrowLeft")
    assert page.text_content("#position") == opening
    page.press("#log", "ArrowLeft")
    assert page.text_content("#position") != opening


CONTRAST = (Path(__file__).parents[1] / "support" / "contrast.js").read_text()


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.usefixtures("charts")
def test_the_reports_fit_a_phone_and_can_be_read_in_light_and_dark(page, tmp_path, circuit_page, scheme):
    with closing(ScriptedEndpoint()) as server:
        evaluate(
            ["scripted", "random"], tmp_path, base_url=server.base_url, depths=[2], episodes=3, quiet=True
        )
    page.set_viewport_size({"width": 375, "height": 667})
    page.emulate_media(color_scheme=scheme)
    for path, expected in ((tmp_path / "report.html", "source: endpoint"), (circuit_page, "Verdict")):
        page.goto(path.as_uri())
        page.keyboard.press("ArrowRight")
        assert expected in page.inner_text("body")
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
        assert page.evaluate(CONTRAST) >= 4.5
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert ("invert" in page.evaluate("getComputedStyle(document.images[0]).filter")) == (
            scheme == "dark"
        )


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs TeX")
def test_the_latex_table_compiles(cli, tmp_path):
    names = [r"[a]_$ & 50% #1 {x} ~^\\", "*b <i>|é"]
    evaluate(["dfs", "random"], tmp_path / "run", names=names, depths=[1], episodes=4, quiet=True)
    assert cli("compare", tmp_path / "run", "--output_dir", tmp_path)[0] == 0
    source = r"\documentclass{article}\begin{document}\input{compare.tex}\end{document}"
    subprocess.run(
        ["pdflatex", "-halt-on-error", "-no-shell-escape", "-jobname=article", source],
        cwd=tmp_path,
        check=True,
        capture_output=True,
    )
    assert (tmp_path / "article.pdf").stat().st_size > 1000


@pytest.mark.usefixtures("charts")
def test_the_plot_has_a_line_for_each_model_and_shape_and_names_stay_text(tmp_path):
    name = r"_<a> & $\b$ 木"
    trees = {"depths": [1, 3], "shape": ["perfect", "full"], "episodes": 5}
    evaluate(["dfs", "random"], tmp_path, names=[name, "random"], **trees, quiet=True)
    plot = ElementTree.parse(tmp_path / "success.svg").getroot()
    ticks = plot.findall(".//*[@id='matplotlib.axis_1']//{*}use")
    assert len(ticks) == 3  # Depth 2 keeps its place on the axis.
    labels = [text.text for text in plot.findall(".//*[@id='legend_1']//{*}text")]
    assert labels == [name, f"{name}, full", "random", "random, full"]
    top = next(tick for tick in plot.findall(".//*[@id='matplotlib.axis_2']/*") if "1.0" in tick.itertext())
    points = plot.findall(".//*[@id='axes_1']/{*}g/{*}g[@clip-path]")[0]
    assert [point.get("y") for point in points] == [top.find(".//{*}use").get("y")] * 2
