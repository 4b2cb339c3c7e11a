"""The agents in the playground, held to Python's in a real browser."""

import json
import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from agents.bundled import BUNDLED
from agents.circuits import Lab
from agents.circuits.heads import intervening
from agents.circuits.probes import decisions
from agents.circuits.schema import head_name
from agents.families.config import PAPER
from agents.families.loading import load_model
from hub_cards.demo.page import _base64, page_agent
from tree_tasks import Episode, TaskFamily, task_record
from tree_tasks.cli import main
from tree_tasks.game.moves import FORGET

PLAY = """([task, off, draws]) => {
  const [agent] = agents;
  // With heads switched off, a turn draws its probe and then its move.
  const probes = agent.donors[off]?.length;
  const numbers = draws.flatMap((draw, turn) => (off ? [(turn % 4 + 0.5) / probes, draw] : draw));
  Math.random = () => numbers.shift();
  const game = new Game(task, agent, off);
  game.playTo(Infinity);
  const { actions, outcome } = game, turns = actions.map((_, move) => game.contexts[move].at(-1));
  const logits = turns.map((turn) => [...turn.logits]);
  return JSON.stringify({ logits, actions, outcome, attention: turns.at(-1).attention });
}"""
STORED_DONORS = """(off) => agents[0].donors[off].slice(0, 4).map(
  (probe) => Object.values(probe).map((output) => [...output]))"""
FOLLOW = """([packed, games]) => {
  const agent = unpack(packed);
  return games.map(([task, actions]) => {
    const game = new Game(task, agent);
    const logits = actions.map((action) => {
      const { logits } = game.decide(game.contexts.at(-1));
      game.step(action);
      return [...logits];
    });
    return { logits, outcome: game.outcome };
  });
}"""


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
    page.wait_for_function("() => state.game.outcome")  # Its own game must draw no more numbers.
    lab, roles = Lab(model, depth=depth), page.evaluate("roles")
    lab.family = type(lab.family)(depth, name_pool=page.evaluate("agents[0].pool"))
    wins = []
    for off in ("", "history", "failure"):
        games, heads = lab.games(8), [head for head in lab.heads if head_name(head) in roles.get(off, ())]
        donors = lab.without_fact("history")[:, :4].clone()
        for probe, outputs in enumerate(page.evaluate(STORED_DONORS, off) if off else ()):
            for (layer, head), output in zip(heads, outputs, strict=True):
                donors[layer, probe, 0, head] = torch.tensor(output)
        lab._play_patched(games, lab.anatomy.mask(heads), donors, torch.arange(2000).expand(8, -1) % 4)
        for game, unplayed in zip(games, lab.games(8), strict=True):
            task = task_record(game.task) | {"parents": list(game.task.parents)}
            draws = [unplayed.stream.random() for _ in game.steps]
            in_page = json.loads(page.evaluate(PLAY, [task, off, draws]))
            assert in_page["actions"] == [step.move.action for step in game.steps]
            assert in_page["outcome"] == game.outcome
            expected = whole_game_logits(lab, game, heads, donors)
            torch.testing.assert_close(torch.tensor(in_page["logits"]), expected, atol=2e-3, rtol=0)
        if not off:
            last = decisions(lab.format, game)[-1]
            attention = lab.run(last).attention[:, 0, 0, :, :-1].flatten(0, 1)[:, -len(last.ids) :]
            if lab.loaded.family is PAPER:  # One head's weights go on the moves, the other's on the statuses.
                history, failure = in_page["attention"]
                found, expected = history[2::3] + failure[::3], torch.cat([attention[0, 1:], attention[1]])
            else:
                found, expected = in_page["attention"], attention[:, 1:]
            torch.testing.assert_close(torch.tensor(found), expected, atol=1e-3, rtol=0)
        wins.append(sum(game.reward for game in games))
    assert wins[0] >= 6
    assert max(wins[1:]) <= 4


def forgetting_copy(window, memory="own:9"):
    """The bundled model with another window, positions and the word forget(), which it never learned."""
    torch.manual_seed(0)
    model, tokenizer, _ = loaded = load_model("bundled", window_size=window)
    tokenizer.add_tokens("forget()")
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    model.transformer.wpe.weight.data.normal_(std=0.05)
    model.config.tree_tasks |= {"memory": memory}
    return loaded


@torch.no_grad()
@pytest.mark.parametrize("window", [1, 4, 7])
def test_a_cropped_context_gives_the_logits_of_a_plain_pass_on_the_shown_turns(page, demo, window):
    model, tokenizer, _ = loaded = forgetting_copy(window)
    calls, chance = ["up()", "down(1)", "down(2)", "down(3)", "forget()"], random.Random(window)
    episodes, games, expected = [], [], []
    for index in range(24):
        episode, actions = Episode(TaskFamily(3, name_pool=512).task(0, index), memory="own:9"), []
        while not episode.outcome:
            shown = episode.shown
            moves = [calls[step.move.action] for step in shown.steps]
            text = " ".join(
                f"{seen} {move}" for seen, move in zip(shown.observations, [*moves, ""], strict=True)
            )
            logits = model(torch.tensor([tokenizer.encode(text)])).logits[0, -1]
            expected.append(logits[tokenizer.convert_tokens_to_ids(calls)])
            forgets = chance.random() < 0.04 * (1 + len(moves))
            actions.append(4 if forgets else chance.choice(episode.right_moves()))
            episode.step(FORGET if forgets else actions[-1])
        episodes.append(episode)
        games.append([task_record(episode.task) | {"parents": list(episode.task.parents)}, actions])
    page.goto(demo.as_uri())
    in_page = page.evaluate(FOLLOW, [json.dumps(page_agent(loaded), default=_base64), games])
    outcomes = [episode.outcome for episode in episodes]
    assert [game["outcome"] for game in in_page] == outcomes
    assert {"goal", "memory_full", "no_such_action"} <= set(outcomes)
    found = torch.tensor([logits for game in in_page for logits in game["logits"]])
    torch.testing.assert_close(found, torch.stack(expected), atol=2e-3, rtol=0)


@pytest.mark.parametrize(("memory", "deepest"), [("own:5", 1), ("own:9", 3), ("own:12", 4), ("own:9999", 4)])
def test_no_tree_is_offered_that_needs_more_turns_than_the_agent_may_hold(memory, deepest):
    assert page_agent(forgetting_copy(4, memory))["deepest"] == deepest


def test_a_users_agent_that_forgets_plays_every_step_and_no_other_agent_comes_along(cli, page, tmp_path):
    model, tokenizer, _ = forgetting_copy(2)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "mine")
    assert cli("demo", "--model", tmp_path / "mine", "--output_dir", tmp_path / "demo")[0] == 0
    page.goto((tmp_path / "demo" / "index.html").as_uri())
    for name in ("watch", "forget"):
        page.click(f"#chapters [value={name}]")
        assert page.text_content("#held") == "Turns in the context: 0 of 9"
    assert "Your browser runs mine." in page.inner_text("main")
    model.config.tree_tasks |= {"memory": "last:9"}
    model.config.save_pretrained(tmp_path / "mine")
    assert (
        "has the memory last:9"
        in cli("demo", "--model", tmp_path / "mine", "--output_dir", tmp_path / "no")[2]
    )
