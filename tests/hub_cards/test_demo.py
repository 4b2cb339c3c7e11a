"""The playground, in a real browser."""

from itertools import pairwise
from xml.etree import ElementTree

import pytest
from huggingface_hub import SpaceCard

from hub_cards import push
from tree_tasks import InputError

PHONE = {"width": 375, "height": 667}


def take_lowest_child(page):
    page.evaluate("Math.random = () => 0.01")


@pytest.mark.parametrize("size", [PHONE, {"width": 1100, "height": 800}])
def test_a_visitor_sees_the_context_grow_and_shrink_with_the_tree_in_view(page, demo, size):
    page.set_viewport_size(size)
    page.goto(demo.as_uri())
    take_lowest_child(page)
    chapter(page, "forget")
    played(page)
    held, struck, status = page.evaluate("""() => {
      const held = [], struck = [];
      for (goTo(0); !hasEnded(); goTo(state.step + 1)) {
        held.push([byId("meter").value, byId("rows").children.length - 1]);
        struck.push(Boolean(document.querySelector("#rows .forgets")));
      }
      return [held, struck, byId("status").textContent];
    }""")
    assert status.startswith("The agent found the goal")
    assert all(meter == rows <= 16 for meter, rows in held)
    changes = [later[0] - earlier[0] for earlier, later in pairwise(held)]
    assert (changes, any(struck)) == ([-1 if forgets else 1 for forgets in struck[:-1]], True)
    tree, last_row = (page.locator(part).last.bounding_box() for part in ("#tree", "#rows tr"))
    assert last_row["y"] + last_row["height"] - tree["y"] <= size["height"]
    chapter(page, "watch")
    assert page.text_content("#held") == "Turns in the context: 0"


def chapter(page, name):
    page.click(f"#chapters [value={name}]")


def centre_of(page, selector):
    box = page.evaluate(
        "(each) => document.querySelector(each).getBoundingClientRect().toJSON()", f"{selector} circle"
    )
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def press(page, x, y):
    """As long as a finger stays on a mouse button."""
    page.mouse.move(x, y)
    page.mouse.down()
    page.wait_for_timeout(100)
    page.mouse.up()


def played(page):
    page.wait_for_function("() => state.game.outcome")


def test_a_real_press_is_never_lost_while_the_agent_plays(page, demo):
    page.set_viewport_size({"width": 1100, "height": 1000})
    page.goto(demo.as_uri())
    chapter(page, "deeper")
    for leaf in (120, 80, 101):
        page.keyboard.press("p")
        page.wait_for_function("() => state.step > 0")
        press(page, *centre_of(page, f"[data-node='{leaf}']"))
        assert page.locator("#tree .goal").get_attribute("data-node") == str(leaf)
    chapter(page, "heads")
    for off in ("history", "failure"):
        bar = page.locator(f"#switches [value={off}] .tally").bounding_box()
        press(page, bar["x"] + 2, bar["y"] + 5)
        assert page.evaluate("state.off") == off


def test_a_keyboard_is_enough_and_keeps_its_focus(page, demo):
    page.goto(demo.as_uri())
    page.evaluate("moveGoal(12)")
    page.press("#goals [value='1']", "Enter")
    assert "at child 1, then 1." in page.get_attribute("#tree", "aria-label")
    page.press("#chapters [value=deeper]", "Enter")
    page.press("#depths [value='2']", "Enter")
    assert page.locator("#tree [data-node]").count() == 13
    page.press("#chapters [value=you]", "Enter")
    page.reload()
    assert page.evaluate("state.chapter") == "you"
    page.press("#moves button", "Enter")  # Up from the root ends the game.
    assert page.evaluate("document.activeElement.textContent") == "up()"
    page.press("#rival", "Enter")
    assert page.evaluate("[document.activeElement.id, state.running]") == ["rival", True]


def test_the_agent_plays_a_few_moves_at_a_time_and_needs_no_worker(page, demo):
    page.add_init_script("delete window.Worker")
    page.goto(demo.as_uri())
    take_lowest_child(page)
    counts = page.evaluate("""async () => {
      newTree(4);
      moveGoal(120);
      const counts = [0];
      for (; !state.game.outcome; await pause(0)) counts.push(state.game.actions.length);
      return counts;
    }""")
    assert counts[-1] > 200
    assert max(later - earlier for earlier, later in pairwise(counts)) <= 16
    page.wait_for_function("() => byId('step').max === '236'")


def test_steps_that_are_pressed_at_once_after_a_new_tree_all_count(page, demo):
    page.goto(demo.as_uri())
    chapter(page, "deeper")
    page.evaluate("for (const id of ['new', 'next', 'next', 'next', 'back', 'next']) byId(id).click()")
    played(page)
    assert (page.input_value("#step"), page.locator("#rows tr").count()) == ("3", 4)


def test_a_quick_second_press_is_a_move_and_a_held_key_is_only_one(page, demo):
    page.goto(demo.as_uri())
    chapter(page, "you")
    page.click("#depths [value='4']")
    page.get_by_role("button", name="down(1)").dblclick()
    assert page.evaluate("state.game.actions") == [1, 1]
    for key in ("u", "Enter"):
        for _ in range(5):
            page.keyboard.down(key)
        page.keyboard.up(key)
    assert page.evaluate("state.game.actions") == [1, 1, 0, 1]
    page.click("#new")
    page.mouse.move(*centre_of(page, "[data-node='1']"))
    page.mouse.down(click_count=2)  # A phone counts two quick taps as one double, wherever they fall.
    page.mouse.up(click_count=2)
    assert page.evaluate("state.game.actions") == [1]


@pytest.fixture
def phone(browser, demo):
    """The playground on a small touch screen."""
    with browser.new_context(viewport=PHONE, has_touch=True, is_mobile=True) as context:
        page, errors = context.new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(demo.as_uri())
        yield page
    assert not errors


def places_of_controls(page):
    script = "(controls) => controls.map((control) => control.getBoundingClientRect().toJSON())"
    return page.locator(":is(button, input):visible").evaluate_all(script)


def test_a_tap_too_many_at_the_end_of_a_visitors_game_does_nothing(phone):
    chapter(phone, "you")
    before = places_of_controls(phone)
    box = phone.get_by_role("button", name="up()").bounding_box()
    phone.evaluate("window.taps = 0; addEventListener('click', () => taps++)")
    for _ in range(2):
        phone.touchscreen.tap(box["x"] + 20, box["y"] + 20)
    phone.wait_for_function("() => taps === 2")
    assert phone.text_content("#status") == "You lost by going up from the root after 1 move."
    assert places_of_controls(phone) == before


@pytest.mark.parametrize("miss", [-20, 20])
def test_on_a_phone_a_near_miss_reaches_the_leaf_that_was_meant(phone, miss):
    take_lowest_child(phone)  # The goal is then the last leaf.
    chapter(phone, "you")
    phone.click("#depths [value='4']")
    phone.evaluate("scrollTo(0, 0)")
    before, places, way = places_of_controls(phone), {}, [1, 4, 13, 40, 13, 42, 13, 41, 13, 4, 14, 44]
    for node in way:
        x, y = centre_of(phone, f"[data-node='{node}']")
        assert places.setdefault(node, (x, y)) == (x, y)
        phone.touchscreen.tap(x + miss, y)
        phone.wait_for_function("(node) => state.game.path.at(-1) === node", arg=node)
    assert (phone.evaluate("state.game.path"), places_of_controls(phone)) == ([0, *way], before)


@pytest.mark.parametrize("name", ["watch", "deeper", "heads"])
def test_on_a_phone_the_slider_stays_put_and_the_goals_buttons_are_at_the_tree(phone, name):
    chapter(phone, name)
    played(phone)
    slider, tree = (phone.locator(part).bounding_box() for part in ("#step", "#tree"))
    phone.evaluate("goTo(Infinity)")
    assert (phone.locator("#step").bounding_box(), "after" in phone.text_content("#status")) == (slider, True)
    assert slider["width"] >= 80
    assert tree["y"] <= phone.locator("#goals").bounding_box()["y"] < tree["y"] + tree["height"]


def test_choosing_a_head_leaves_the_transcript_where_it_was(page, demo):
    page.goto(demo.as_uri())
    take_lowest_child(page)
    chapter(page, "deeper")
    played(page)
    page.fill("#step", "60")
    assert page.evaluate("byId('log').scrollTop") > 500
    page.evaluate("byId('log').scrollTop = 100")
    page.get_by_role("button", name="history").last.click()
    assert page.evaluate("[state.head >= 0, byId('log').scrollTop]") == [True, 100]


def test_on_a_phone_the_tree_and_play_share_the_first_screen_in_dark_mode_too(page, demo):
    assert demo.stat().st_size < 3_000_000
    page.set_viewport_size(PHONE)
    page.emulate_media(color_scheme="dark")
    page.goto(demo.as_uri())
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 24, 29)"
    for name, nodes in (("watch", 13), ("heads", 40), ("deeper", 121)):
        chapter(page, name)
        assert page.locator("#tree [data-node]").count() == nodes
        assert page.evaluate("byId('play').getBoundingClientRect().bottom + scrollY") < 667
        assert page.evaluate("document.documentElement.scrollWidth") <= 375
    for _ in range(12):
        page.click("#new")
        assert 0 < centre_of(page, "#tree .goal")[0] < 375
    assert page.locator("#goals button").first.bounding_box()["width"] >= 40
    chapter(page, "heads")
    page.click("#switches [value=failure]")
    assert page.locator("#tree").bounding_box()["y"] >= -1
    page.wait_for_function("() => state.step > 1")
    assert page.evaluate("[...document.querySelectorAll('#log tr')].every((row) => row.offsetHeight < 32)")


def test_a_visitor_moves_the_goal_and_steps_back_and_forth(page, demo):
    page.goto(demo.as_uri())
    take_lowest_child(page)
    page.click("#depths [value='1']")
    played(page)
    press(page, *centre_of(page, "[data-node='2']"))
    played(page)
    assert page.locator("#tree .goal").get_attribute("data-node") == "2"
    assert page.locator("#tree text.chance").count() == 3
    page.get_by_role("button", name="history").last.click()
    for _ in range(2):
        page.keyboard.press("ArrowRight")
    assert page.text_content('#log [title="attention 1"], #log [title^="attention 0.99"]') == "down(1)"
    page.keyboard.press("p")
    page.get_by_text("The agent found the goal after 3 moves.").wait_for()
    assert page.locator("#log span[style]").count() > 0
    rows = page.locator("#rows tr").all_text_contents()
    page.keyboard.press("ArrowRight")  # One too many changes nothing.
    assert (page.locator("#rows tr").all_text_contents(), len(rows)) == (rows, 4)
    for key in ("ArrowLeft", "ArrowLeft"):
        page.keyboard.press(key)
    assert "dead_end" in page.text_content("#status")
    page.fill("#step", "3")
    assert page.locator("#rows tr").all_text_contents() == rows


def test_each_switch_tallies_its_predicted_mistake_and_the_losing_move_is_marked(page, demo):
    page.goto(demo.as_uri())
    chapter(page, "heads")
    page.click("#depths [value='2']")
    page.locator("#switches [value=failure]").get_by_text("Of 100 games").wait_for(timeout=120_000)
    intact, history, failure = page.evaluate("['', 'history', 'failure'].map((off) => tallyOf(off))")
    assert intact["goal"] > 90
    assert (history["repeated_move"] > 25, history.get("down_at_leaf", 0) < 5) == (True, True)
    assert (failure["down_at_leaf"] > 60, failure.get("repeated_move", 0) < 5) == (True, True)
    take_lowest_child(page)
    page.evaluate("moveGoal(12)")
    page.click("#speeds [value='10']")
    page.click("#switches [value=failure]")
    page.get_by_text("The agent lost by going down at a dead end after 3 moves.").wait_for()
    assert (page.locator("#tree .mistake").count(), "down(1)" in page.text_content("#rows .bad")) == (1, True)
    page.get_by_role("button", name="L0H0 · failure").click()
    assert ("switched off" in page.text_content("#looking"), page.locator("#tree .heat").count()) == (True, 0)


def test_a_person_gets_an_unseen_goal_and_then_watches_the_agent_on_that_tree(page, demo):
    page.goto(demo.as_uri())
    place = "state.game.task.names.indexOf(state.game.task.goal)"
    places = page.evaluate(f"Array.from({{ length: 150 }}, () => (choices.chapters('you'), {place}))")
    assert any(earlier == later for earlier, later in pairwise(places))  # The last goal gives nothing away.
    assert (page.locator("#tree [data-node]").count(), page.locator("#tree .goal").count()) == (4, 0)
    page.evaluate("scrollTo(0, 0)")
    press(page, *centre_of(page, "[data-node='3']"))
    for key in "u3":
        page.keyboard.press(key)
    assert page.text_content("#status") == "You lost by repeating a move after 3 moves."
    task = page.evaluate("state.game.task")
    page.click("#rival")
    page.click("#speeds [value='10']")
    page.get_by_text("The agent found the goal").wait_for()
    assert (page.evaluate("state.game.task"), "You lost" in page.text_content("#status")) == (task, True)


def test_the_folder_goes_up_as_a_static_space(hub, demo):
    push(demo.parent, "tester/playground")
    repo = hub.repos["space", "tester/playground"]
    assert (repo.sdk, set(repo.files)) == ("static", {"index.html", "search.svg", "README.md"})
    assert SpaceCard(repo.files["README.md"].decode()).data.sdk == "static"
    assert " goal n" in "".join(ElementTree.fromstring(repo.files["search.svg"]).itertext())
    repo.commit({"app.py": b""})
    with pytest.raises(InputError, match="another kind of app"):
        push(demo.parent, "tester/playground")


def test_what_the_page_cannot_hold_is_refused_and_nothing_is_lost(cli, tiny_lm, demo, tmp_path, monkeypatch):
    def error(model, folder=tmp_path):
        status, _, text = cli("demo", "--model", model, "--output_dir", folder)
        assert (status, text.count("\n")) == (2, 1)
        return text

    assert "too large for the page" in error("bundled-gpt2")
    assert "too large for the page" in error(tiny_lm("llama"))
    assert "no attention heads" in error("dfs")
    assert "--overwrite" in error("bundled", demo.parent)
    monkeypatch.setattr("hub_cards.demo.page.MAX_BYTES", 100_000)
    assert "it would take 0." in error("bundled")
    assert not (tmp_path / "index.html").exists()
    (tmp_path / "index.html").write_text("mine")
    assert "in the way" in error("bundled")
    with pytest.raises(InputError, match="not an agent"):
        push(tmp_path, "tester/mine", dry_run=True)
