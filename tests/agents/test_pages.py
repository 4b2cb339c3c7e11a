"""The evaluation and analysis pages in a real browser."""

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
from tree_tasks import UP, Move

MARKUP = '</script><img src=x onerror="document.title=1"><!--'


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
    assert page.locator("#tree .goal").count() == 1
    page.select_option("#episode", index=1)
    page.focus("#episode")
    for _ in range(int(page.get_attribute("#step", "max"))):
        page.keyboard.press("ArrowRight")
    assert page.input_value("#episode").startswith("random")
    assert page.locator("#tree .mistake").count() == page.locator("#log .bad").count() > 0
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
    evaluate("ranked-dfs", tmp_path / "out", tasks=tmp_path / "tree.txt", episodes=2, quiet=True)
    played = next(read_episodes(tmp_path / "out"))
    nodes = [0, *played.record["nodes"]][-501:]
    page.set_viewport_size({"width": 375, "height": 667})
    page.goto((tmp_path / "out" / "report.html").as_uri())
    page.select_option("#episode", index=played.record["index"])
    for step in (0, 1, 2, len(nodes) - 1):
        page.fill("#step", str(step))
        assert f" {played.task.names[nodes[step]]} here" in page.text_content("#outline .current")
        assert played.task.names[played.task.goal] in page.text_content("#outline .goal")
        row, frame = (page.locator(each).bounding_box() for each in ("#outline .current", "#outline"))
        assert frame["y"] <= row["y"] <= frame["y"] + frame["height"] - row["height"]
        assert page.locator("#outline div").count() < 35
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    assert (tmp_path / "out" / "report.html").stat().st_size < 300_000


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
    labels = [text.text for text in plot.findall(".//*[@id='legend_1']//{*}text")]
    assert labels == [name, f"{name}, full", "random", "random, full"]
    top = next(tick for tick in plot.findall(".//*[@id='matplotlib.axis_2']/*") if "1.0" in tick.itertext())
    points = plot.findall(".//*[@id='axes_1']/{*}g/{*}g[@clip-path]")[0]
    assert [point.get("y") for point in points] == [top.find(".//{*}use").get("y")] * 2
