"""The playground, in a real browser."""

import json
import shutil
from itertools import pairwise
from xml.etree import ElementTree

import pytest
import torch
from huggingface_hub import SpaceCard
from safetensors.torch import load_file, save_file

from agents.bundled import BUNDLED
from agents.circuits import Lab
from agents.circuits.heads import intervening
from agents.circuits.probes import decisions
from hub_cards import push
from tree_tasks import InputError, task_record
from tree_tasks.cli import main

PLAY = """([task, off, draws]) => {
  // A turn draws its probe and then its move.
  const probes = weights.donors[off]?.[0].length;
  const numbers = draws.flatMap((draw, turn) => [(turn % 4 + 0.5) / probes, draw]);
  Math.random = () => numbers.shift();
  const { actions, outcome, decisions } = play({ task, off });
  const logits = decisions.map((decision) => decision.logits);
  return JSON.stringify({ logits, actions, outcome, attention: decisions.at(-1).attention });
}"""
STORED_DONORS = """(off) => JSON.stringify(
  weights.donors[off].map((layer) => layer.slice(0, 4).map((donor) => donor.map((head) => [...head]))))"""


def worker_of(page):
    """A worker of the page, once it has read its weights."""
    while len(page.workers) < 2:
        page.wait_for_timeout(20)
    return page.workers[0]


def take_lowest_child(page):
    worker_of(page)
    for worker in page.workers:
        worker.evaluate("Math.random = () => 0.01")


def whole_game_logits(lab, game, heads, donors):
    """From one plain forward pass, with the heads replaced at every decision."""
    probes = decisions(lab.format, game)
    ends = torch.tensor([len(probe.ids) - 1 for probe in probes])
    source = donors[:, torch.arange(len(ends)) % 4, 0]
    with intervening(lab.anatomy, lab.anatomy.mask(heads), lambda: (ends * 0, ends), source.__getitem__):
        return lab.model(torch.tensor([probes[-1].ids])).logits[0, ends][:, lab.trie.branches[0].options]


@pytest.mark.parametrize(("model", "depth"), [("bundled", 4), ("paper", 2), ("with positions", 2)])
def test_logits_and_outcomes_are_pythons_with_and_without_ablation(page, request, tmp_path, model, depth):
    if model == "paper":
        model = request.getfixturevalue("paper_run")
    elif model != "bundled":
        model = shutil.copytree(BUNDLED, tmp_path / "agent")
        weights = load_file(model / "model.safetensors")
        weights["transformer.wpe.weight"].normal_(std=0.05, generator=torch.Generator().manual_seed(0))
        save_file(weights, model / "model.safetensors")
    if model == "bundled":
        page.goto(request.getfixturevalue("demo").as_uri())
    else:
        assert main(["demo", "--model", str(model), "--output_dir", str(tmp_path / "demo")]) == 0
        page.goto((tmp_path / "demo" / "index.html").as_uri())
    played(page)
    worker = worker_of(page)
    lab, roles = Lab(model, depth=depth), page.evaluate("roles")
    lab.family = type(lab.family)(depth, name_pool=page.evaluate("pool"))
    wins = []
    for off in ("", "history", "failure"):
        donors = torch.tensor(json.loads(worker.evaluate(STORED_DONORS, off or "history")))[:, :, None]
        games, heads = lab.games(8), [tuple(head) for head in roles.get(off, ())]
        lab._play_patched(games, lab.anatomy.mask(heads), donors, torch.arange(2000).expand(8, -1) % 4)
        for game, unplayed in zip(games, lab.games(8), strict=True):
            task = task_record(game.task) | {"parents": list(game.task.parents)}
            draws = [unplayed.stream.random() for _ in game.steps]
            in_page = json.loads(worker.evaluate(PLAY, [task, off, draws]))
            assert in_page["actions"] == [step.move.action for step in game.steps]
            assert in_page["outcome"] == game.outcome
            expected = whole_game_logits(lab, game, heads, donors)
            torch.testing.assert_close(torch.tensor(in_page["logits"]), expected, atol=2e-3, rtol=0)
        if not off:
            attention = lab.run(decisions(lab.format, game)[-1:]).attention[:, 0, 0, :, :-1].flatten(0, 1)
            found = torch.tensor(in_page["attention"])
            torch.testing.assert_close(
                found[:, 1 - found.shape[1] :], attention[:, 1 - found.shape[1] :], atol=1e-3, rtol=0
            )
        wins.append(sum(game.reward for game in games))
    assert wins[0] >= 6
    assert max(wins[1:]) <= 4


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
    page.wait_for_function("() => state.decisions.length > 0")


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
    assert "tree of depth 2," in page.inner_text(".story:not([hidden])")
    page.press("#chapters [value=you]", "Enter")
    page.reload()
    assert page.evaluate("state.chapter") == "you"
    page.press("#moves button", "Enter")  # Up from the root ends the game, and hides this button.
    assert page.evaluate("document.activeElement.id") == "rival"
    page.keyboard.press("Enter")
    assert page.evaluate("document.activeElement.id") == "play"


def test_the_model_runs_off_the_main_thread(page, demo):
    page.goto(demo.as_uri())
    chapter(page, "heads")
    page.wait_for_function("() => total(tallyOf('failure')) > 1")
    assert (page.evaluate("typeof smallModel"), len(page.workers)) == ("undefined", 2)


def test_on_a_phone_the_tree_and_play_share_the_first_screen_in_dark_mode_too(page, demo):
    assert demo.stat().st_size < 3_000_000
    page.set_viewport_size({"width": 375, "height": 667})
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
    page.click("#depths [value='1']")
    played(page)
    take_lowest_child(page)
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
    assert (page.locator("#tree .mistake").count(), "✕" in page.text_content("#rows .bad")) == (1, True)
    page.get_by_role("button", name="L0H0 · failure").click()
    assert ("switched off" in page.text_content("#looking"), page.locator("#tree .heat").count()) == (True, 0)


def test_a_person_gets_an_unseen_goal_and_then_watches_the_agent_on_that_tree(page, demo):
    page.goto(demo.as_uri())
    place = "state.game.task.names.indexOf(state.game.task.goal)"
    places = page.evaluate(f"Array.from({{ length: 150 }}, () => (choices.chapters('you'), {place}))")
    assert any(earlier == later for earlier, later in pairwise(places))  # The last goal gives nothing away.
    page.locator("#moves button").nth(1).dblclick()
    assert page.evaluate("state.game.actions") == [1]
    page.click("#new")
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
