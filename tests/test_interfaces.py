"""The built-in interfaces and the example's, through every command that shows a game to a model."""

import inspect
import json
from pathlib import Path

import pytest
import torch
from datasets import load_dataset
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st

from agents import evaluate, load_agent, rollout
from agents.decoding.decoder import Decoder
from agents.families.loading import load_model
from agents.policies.likelihood import action_log_likelihoods
from agents.policies.writing import ReplyReader
from agents.rendering.encoding import ChatTemplate
from agents.trajectory import Batch
from tests.agents.test_chat_templates import SHIPPED, tokenizer_with
from tests.support.models import episodes, teach_syntax
from tests.support.scripted import FORMATS, ScriptedEndpoint, hermes, perfect_call, perfect_cd, perfect_move
from training import PPOConfig, PPOTrainer
from tree_tasks import (
    Call,
    Episode,
    InputError,
    Outcome,
    TaskFamily,
    TreeSearchEnv,
    TreeToolEnvironment,
    View,
    compact_transcript,
    task_from_record,
)
from tree_tasks.interfaces import FILES
from tree_tasks.interfaces.base import UpDown
from tree_tasks.interfaces.loading import load_interface
from tree_tasks.text.prompts import conversation, sample_episode
from tree_tasks.text.replies import read_reply

EXAMPLE = Path(__file__).parents[1] / "examples" / "move_interface.py"
MOVE = f"{EXAMPLE}:Move"
PLAYERS = {"updown": perfect_call, "files": perfect_cd, MOVE: perfect_move}
each_interface = pytest.mark.parametrize("interface", PLAYERS, ids=["updown", "files", "Move"])


def tree(*names):
    children = [{"name": name} for name in names]
    return task_from_record({"tree": {"name": "top", "children": children}, "goal": names[-1]})


@pytest.fixture
def server():
    server = ScriptedEndpoint()
    yield server
    server.close()


def test_the_example_is_short():
    assert len(EXAMPLE.read_text().splitlines()) < 50


@each_interface
def test_a_perfect_player_wins_in_every_call_syntax(server, tmp_path, interface):
    server.player, name = PLAYERS[interface], load_interface(interface).name
    options = {"base_url": server.base_url, "interface": interface}
    (row,) = evaluate("scripted", tmp_path, depths=[2], episodes=2, quiet=True, **options)["rows"]
    assert (row["success_rate"], row["interface"]) == (1.0, name)
    agent, task = load_agent("scripted", **options), TaskFamily(1).task(0, 0)
    assert server.requests[-1]["tools"] == load_interface(interface).tools(3)
    for server.style in FORMATS:  # The goal is the second leaf, so the player goes both down and up.
        (game,) = rollout(agent, [Episode(task.with_goal(2), interface=load_interface(interface))])
        assert game.outcome is Outcome.GOAL, server.style


@pytest.mark.parametrize("interface", ["files", MOVE], ids=["files", "Move"])
def test_every_call_that_a_shipped_template_shows_is_read_back(interface):
    tokenizer, interface, shown = tokenizer_with(None), load_interface(interface), 0
    for name, tokenizer.chat_template in list(SHIPPED.items())[::2]:
        chat, tokenizer.response_template = ChatTemplate(tokenizer, plain=False), None
        if chat.problem(interface):
            continue
        shown, reader = shown + 1, ReplyReader(tokenizer, None, tools=True)
        for action in (0, 2):
            game, before = sample_episode(0, interface), sample_episode(0, interface)
            game.step(action)
            *start, call, _ = conversation(game, plain=False)
            prompt, whole = (
                chat.apply(start, game.rules),
                chat.apply([*start, call], game.rules, prompt=False),
            )
            while not whole.startswith(prompt):
                prompt = prompt.rpartition("<")[0]
            reply, view = whole[len(prompt) :], game.view(0)
            moves = reader.read(prompt, reply, "", before), read_reply(reply, interface, view)
            assert [move.action for move in moves] == [action] * 2, (name, reply)
    assert shown > 50


ODD = [
    "..",
    ".",
    "a b.txt",
    "a, b",
    "a/b",
    'say "hi"',
    "it's",
    "f(1).md",
    "[id]",
    "{x}",
    "7",
    "é😀",
    "a\\b",
    "k=v",
]


@given(
    st.lists(st.sampled_from(ODD), min_size=2, max_size=4, unique=True),
    st.sampled_from(["bare", "pythonic", "hermes", "xml", "mistral", "gemma", "react"]),
)
def test_any_entry_can_be_entered(names, style):
    view = Episode(tree(*names)).view()
    for action, call in enumerate(FILES.calls(view)):
        assert read_reply(FORMATS[style](*call), FILES, view).action == action


@pytest.mark.parametrize(
    ("path", "read"),
    [
        ("b", 2),
        ("./b/", 2),
        ("root/here/b", 2),
        ("../", 0),
        ("root", 0),
        ("../..", None),
        ("c", None),
        ("", None),
    ],
)
def test_paths_are_read_as_people_type_them(path, read):
    view = View(2, "open", "here", ("root",), ("a", "b"), ("here", "c"))
    move = read_reply(hermes("cd", {"path": path}), FILES, view)
    assert (move.action, move.error) == (read, Outcome.NO_SUCH_ACTION if read is None else None)


def test_a_listing_shows_neither_the_goal_nor_the_leaves():
    game = Episode(tree("a", "b, c", "d"), lenient=True)
    for action in (1, 3, 0, 3):
        game.step(action)
    assert compact_transcript(game, interface="files") == (
        'open top: a, "b, c", d cd("a") dead_end top/a cd("d") error: a dead end has no children. '
        'dead_end top/a cd("..") open top: a, "b, c", d cd("d") goal top/d'
    )


def test_a_tool_may_have_several_parameters():
    class Twofold(UpDown):
        name = "twofold"

        def tools(self, k):
            return [self.tool("go", "Move.", at={"type": "string"}, to={"type": "integer"})]

        def call(self, action, view):
            return Call("go", {"at": view.name, "to": action})

        def action(self, call, view):
            return call.arguments["to"] if call.arguments["at"] == view.name else None

    interface, view = load_interface(Twofold), View.sample(3)
    assert {
        read_reply(write(*interface.call(2, view)), interface, view).action for write in FORMATS.values()
    } == {2}
    assert read_reply('go("here")', interface, view).error is Outcome.UNREADABLE_REPLY


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"name": "updown"}, "another `name`"),
        ({"action": lambda *_: 1}, "but reads that as 1"),
        ({"call": lambda *_: Call("jump", {})}, "lacks a tool"),
    ],
)
def test_an_interface_that_would_wrong_the_model_is_refused(changes, cause):
    with pytest.raises(InputError, match=cause):
        load_interface(type("Mine", (UpDown,), {"name": "mine"} | changes))


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("evaluate --model bundled --interface files", "reads only the interface updown"),
        ("analyze --model bundled --interface files", "reads only the interface updown"),
        ("train --interface files", "reads only the interface updown"),
        ("evaluate --model dfs --interface file", "choose from updown, files"),
        ("evaluate --model dfs --interface none.py:Mine", "cannot load the interface"),
    ],
)
def test_refusals(cli, tiny_lm, tmp_path, command, cause):
    status, _, error = cli(*command.replace("LM", tiny_lm("gpt2")).split(), "--output_dir", tmp_path / "out")
    assert (status, error.count("\n"), cause in error, (tmp_path / "out").exists()) == (2, 1, True, False)


def test_results_datasets_and_pages_are_in_the_interface_that_was_played(cli, page, tmp_path):
    command = ["evaluate", "--model", "dfs", "--depths", 2, "--episodes", 3, "--output_dir", tmp_path]
    assert "in files" in cli(*command, "--interface", "files")[1]
    assert "interface files, not updown" in cli(*command)[2]
    page.goto((tmp_path / "report.html").as_uri())
    page.click("#next")
    assert 'cd("n' in page.text_content("#log")
    flags = "--model dfs --interface files --depths 1 --train 0 --validation 0 --test 2".split()
    assert cli("dataset", *flags, "--output_dir", tmp_path / "data")[0] == 0
    row = load_dataset(str(tmp_path / "data"))["test"][0]
    assert (row["tools"], row["messages"][0]["content"]) == (FILES.tools(3), FILES.rules(3, False, False))
    assert "in the interface files" in (tmp_path / "data" / "README.md").read_text()
    assert " -> goal n" in cli("play", "--model", "dfs", "--interface", MOVE)[1].rpartition('move("')[2]


@each_interface
def test_the_environments_take_an_interface(interface):
    shown, task = load_interface(interface), TaskFamily(2).task(0, 0)
    check_env(env := TreeSearchEnv(interface=interface), skip_render_check=True)
    assert env.reset(seed=0)[0] == shown.show(Episode(task).view())
    tools = TreeToolEnvironment.of(interface)()
    functions = [name for name, _ in inspect.getmembers(type(tools), inspect.isfunction) if name[0] != "_"]
    assert [getattr(tools, name) for name in functions if name not in ("reset", "get_reward")] == shown.tools(
        3
    )
    tools.reset(**(row := tools.row(task)))
    seen = row["prompt"][-1]["content"]
    for _ in range(24):
        if not tools.get_reward():
            name, arguments = PLAYERS[interface](seen)
            seen += " " + getattr(tools, name)(**arguments)
    assert tools.get_reward() == 1


@pytest.mark.parametrize("template", [None, "qwen"])
@torch.no_grad()
def test_likelihoods_follow_each_nodes_own_calls(tiny_lm, template):
    agent, games = (
        load_agent(tiny_lm("llama", template), mode="likelihood", interface="files"),
        [game.default_to(FILES) for game in episodes(2, 3)],
    )
    games[1].step(2)
    form = agent.format
    prompts, actions = (
        {row: of(game) for row, game in enumerate(games)}
        for of in (lambda game: form.render(game).ids, lambda game: form.render(game).calls)
    )
    scores = action_log_likelihoods(Decoder(agent.model), prompts, actions)
    for row, game in enumerate(games):
        for action, call in enumerate(FILES.calls(game.view())):
            ids = torch.tensor([*prompts[row], *actions[row][action]])
            assert form.tokenizer.decode(ids).endswith(str(call))
            each = agent.model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
            assert scores[row, action] == pytest.approx(float(each[len(prompts[row]) - 1 :].sum()), abs=1e-3)
    assert all(game.outcome for game in rollout(agent, games))


def test_a_chat_model_trains_in_files_and_plays_in_it_by_default(tiny_lm, tmp_path):
    model, tokenizer, _ = load_model(tiny_lm("llama", "drops_calls"))
    options = {
        "name_pool": 5,
        "depths": [1],
        "max_steps": 4,
        "per_device_train_batch_size": 4,
        "max_new_tokens": 24,
    }
    args = PPOConfig(str(tmp_path), format="chat", train_embeddings=True, use_cpu=True, **options)
    trainer = PPOTrainer(teach_syntax(model, tokenizer, args, 100, (1, 150), ["files"]), args, tokenizer)
    games = episodes(1, 64, name_pool=5)
    trajectories = trainer.policy.sample(games)
    batch, table = Batch.of(trajectories, "cpu"), trainer.policy.table
    entering = [row for row, game in enumerate(games) if game.steps[0].move.action]
    is_fork = (table.leaves > 0).sum(1) > 1
    first_turns = [batch.branches[row, batch.steps[row] == 0] for row in entering]
    assert len({tuple(turn[is_fork[turn]].tolist()) for turn in first_turns}) > 1  # Each has its own names.
    sampled = trainer.actor_critic.scores(
        batch, *(torch.cat([getattr(each, part) for each in trajectories]) for part in ("logits", "states"))
    )
    torch.testing.assert_close(trainer.actor_critic(batch), sampled, atol=1e-3, rtol=0)
    assert 1 < sampled.entropies[entering, 0].mean() < torch.tensor(4.0).log() + 0.5
    trainer.train()
    trainer.save_model()
    assert "cd(path)" in load_agent(tmp_path).first_prompt(games[0])
    assert load_agent(tmp_path, interface="updown").describe()["notes"] == [
        "It was trained in the interface files."
    ]


def test_the_example_is_trained_analysed_and_declared(cli, caller, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("training.chat_warmup.RATE", 1e-2)
    monkeypatch.setattr("training.chat_warmup.sampler.SYNTAX_GROUPS", [(1, 1), (200, 1)])
    run, flags = (
        tmp_path / "run",
        "--format chat --call_steps 50 --train_embeddings --max_new_tokens 24 "
        "--max_steps 4 --depths 1 --eval_depths 1 --eval_episodes 4",
    )
    start = ["--model_name_or_path", caller]
    status, out, _ = cli("train", *start, *flags.split(), "--interface", MOVE, "--output_dir", run)
    assert (status, f"--interface {MOVE}" in out) == (0, True)
    assert 'move(\\"' in (run / "evaluation" / "transcripts.jsonl").read_text()
    analysis = ["analyze", "--model", run, "--output_dir", tmp_path / "heads"]
    analysis += "--depth 1 --probes 4 --episodes 4".split()
    assert "--interface FILE.py:Move" in cli(*analysis)[2]
    status, _, error = cli(*analysis, "--interface", MOVE)
    assert status == 0, error
    assert json.loads((tmp_path / "heads" / "circuit.json").read_text())["interface"] == "Move"
    assert "give it yourself" in cli("train", "--config", run / "recipe.yaml")[2]
    card = (run / "README.md").read_text()
    assert ("interface Move" in card, "down(" in card, str(EXAMPLE) in card) == (True, False, False)
    code = "import torch; torch.manual_seed(0)\n" + card.partition("```python\n")[2].partition("```")[0]
    monkeypatch.chdir(run)
    exec(code, {})
    assert json.loads(capsys.readouterr().out)["tool_calls"][0]["function"]["name"] == "move"
