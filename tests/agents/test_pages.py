"""The evaluation and analysis pages in a real browser."""

from itertools import combinations
from xml.etree import ElementTree

from agents import Agent, evaluate, load_agent
from agents.circuits import analyze
from tree_tasks import UP, Move

MARKUP = '</script><img src=x onerror="document.title=1"><!--'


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


def test_the_circuit_page_draws_attention_on_the_transcript_and_the_tree(page, tmp_path):
    analyze("constructed", tmp_path, depth=2, probes=16, episodes=8, quiet=True)
    page.goto((tmp_path / "circuit.html").as_uri())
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


def test_long_similar_and_other_names_stay_apart_at_any_width(page, tmp_path):
    long = "a-very-long-beginning-{}-and-a-very-long-ending"
    names = [
        long.format(1),
        long.format(2),
        "👩‍👩‍👧" * 30,
        "東京都",
        "مجلد",
        *(f"harbour-{n}" for n in range(9)),
    ]
    (tmp_path / "tree.txt").write_text("\n".join(f"{top}/{name}" for top in "ab" for name in names))
    evaluate("dfs", tmp_path / "out", tasks=tmp_path / "tree.txt", episodes=1, quiet=True)
    page.goto((tmp_path / "out" / "report.html").as_uri())
    labels = page.evaluate("labelsOf(replays[0].task)")
    assert {*names[:2], *names[3:], "👩‍👩‍👧" * 9 + "…" + "👩‍👩‍👧" * 10} < set(labels)
    assert page.locator("#tree .goal").count() == 1
    for width in (1200, 400):
        page.set_viewport_size({"width": width, "height": 800})
        page.wait_for_function(
            "() => byId('tree').width.baseVal.value == byId('tree').parentNode.clientWidth"
        )
        boxes = page.evaluate(BOXES)
        assert len(boxes) >= (12 if width > 1000 else 3)
        for a, b in combinations(boxes, 2):
            assert abs(a["bottom"] - b["bottom"]) > 9 or a["right"] <= b["left"] or b["right"] <= a["left"]


def test_the_drawing_follows_the_agent_and_marks_its_mistake_whatever_the_browser_restores(page, tmp_path):
    evaluate(["dfs", "random"], tmp_path, depths=[6], episodes=1, quiet=True)
    page.goto((tmp_path / "report.html").as_uri())
    for step in ("0", "6", page.get_attribute("#step", "max")):
        page.fill("#step", step)
        box = page.locator("#tree .current .target").bounding_box()
        assert 0 < box["x"] < page.viewport_size["width"]
    page.select_option("#episode", index=1)
    page.focus("#episode")
    for _ in range(int(page.get_attribute("#step", "max"))):
        page.keyboard.press("ArrowRight")
    assert page.input_value("#episode").startswith("random")
    assert page.locator("#tree .mistake").count() == page.locator("#log .bad").count() > 0
    page.goto("about:blank")
    page.go_back()
    page.wait_for_timeout(100)
    shows_random = page.input_value("#episode").startswith("random")
    assert shows_random == (page.locator("#tree .mistake").count() > 0)


def test_the_plot_has_a_line_for_each_model_and_shape_and_names_stay_text(tmp_path):
    odd = load_agent("dfs")
    odd.name = "<a> & $b$"
    evaluate([odd, "random"], tmp_path, depths=[1, 3], shape=["perfect", "full"], episodes=5, quiet=True)
    plot = ElementTree.parse(tmp_path / "success.svg").getroot()
    labels = [text.text for text in plot.findall("{*}text")][-4:]
    assert labels == ["<a> & $b$", "<a> & $b$, full", "random", "random, full"]
    assert plot.find("{*}g/{*}polyline").get("points").split() == ["200.0,15.0", "480.0,15.0"]
