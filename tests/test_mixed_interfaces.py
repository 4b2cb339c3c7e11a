"""Each episode carries its interface: in batches, in training, in every mode, and in the analysis."""

import json

import pytest
import torch

from agents import evaluate, load_agent, rollout
from agents.circuits import Lab, analyze
from agents.families.config import AgentConfig
from agents.families.loading import load_model
from agents.policies.action_trie import ActionTrie
from agents.trajectory import Batch
from tests.support.models import at_root, episodes, teach_syntax
from tests.test_interfaces import MOVE
from training import PPOConfig, PPOTrainer
from tree_tasks import Episode, InputError, task_from_record
from tree_tasks.interfaces import FILES, UPDOWN
from tree_tasks.interfaces.loading import load_interface
from tree_tasks.text.prompts import conversation

MIX = ["updown", "files", MOVE]


@pytest.fixture(scope="module")
def polyglot(tiny_lm, tmp_path_factory):
    """A tiny chat model that mostly writes calls in all three."""
    folder = tmp_path_factory.mktemp("polyglot")
    model, tokenizer, _ = load_model(tiny_lm("llama", "drops_calls"))
    args = PPOConfig(
        str(folder), format="chat", train_embeddings=True, use_cpu=True, name_pool=13, max_new_tokens=24
    )
    interfaces = list(map(load_interface, MIX))
    teach_syntax(model, tokenizer, args, 80, (1, 2, 120), interfaces).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("options", [{}, {"train_layers": 1}])
def test_each_episode_of_a_mixed_batch_has_the_log_probs_of_a_plain_pass_on_its_own_chat(
    polyglot, tmp_path, options
):
    model, tokenizer, _ = load_model(polyglot)
    settings = {
        "name_pool": 13,
        "depths": [2],
        "max_steps": 1,
        "per_device_train_batch_size": 12,
        "max_new_tokens": 24,
    }
    trainer = PPOTrainer(
        model, PPOConfig(str(tmp_path), use_cpu=True, **settings | options), tokenizer, interface=MIX
    )
    trainer.train()
    played = trainer._next_rows()
    with torch.no_grad():
        trajectories = trainer.policy.sample(played)
        scores = trainer.actor_critic(Batch.of(trajectories, "cpu"))
    compared = set()
    for row, (episode, trajectory) in enumerate(zip(played, trajectories, strict=True)):
        steps, positions, _, tokens, _ = torch.tensor(trajectory.choices).T
        plain = trainer.model(torch.tensor([trajectory.ids])).logits[0, positions].log_softmax(-1)
        expected = torch.zeros(len(episode.steps)).index_add(0, steps, plain.gather(1, tokens[:, None])[:, 0])
        torch.testing.assert_close(scores.log_probs[row, : len(expected)], expected, atol=1e-3, rtol=1e-4)
        if episode.canonical_replies == len(episode.steps) or len(episode.steps) == 1:
            chat, tools = conversation(episode, plain=False)[:-2], episode.interface.tools(3)
            served = tokenizer.apply_chat_template(chat, tools=tools, add_generation_prompt=True)["input_ids"]
            assert trajectory.ids[: len(served)] == served
            compared.add(episode.interface.name)
    assert compared == {"updown", "files", "Move"}


@pytest.mark.parametrize("interface", MIX)
def test_a_whole_episode_is_rendered_as_a_server_renders_its_chat(polyglot, interface):
    format = load_agent(polyglot).format
    (game,) = rollout(load_agent("dfs", interface=interface), episodes(2, 1))
    chat, tools = conversation(game, plain=False), game.interface.tools(3)
    served = format.tokenizer.apply_chat_template(chat, tools=tools, add_generation_prompt=True)
    assert format.render(game).ids == served["input_ids"]


def test_the_command_trains_in_several_and_scores_each(cli, polyglot, tmp_path):
    flags = (
        "--max_steps 1 --depths 1 --per_device_train_batch_size 3 "
        "--max_new_tokens 24 --eval_depths 1 --eval_episodes 1 --analyze false"
    )
    status, out, _ = cli(
        "train",
        "--model_name_or_path",
        polyglot,
        "--interface",
        *MIX,
        *flags.split(),
        "--output_dir",
        tmp_path,
    )
    rows = json.loads((tmp_path / "evaluation" / "results.json").read_text())["rows"]
    assert (status, "depth 1, in Move" in out) == (0, True)
    assert [row["interface"] for row in rows if "agent" in row["model"]] == ["updown", "files", "Move"]
    assert not load_agent(tmp_path, interface="files").describe()["notes"]
    assert "updown and files and Move" in (tmp_path / "README.md").read_text()


@pytest.mark.parametrize("mode", ["constrained", "likelihood"])
def test_a_mixed_batch_plays_as_each_episode_does_alone(tiny_lm, mode):
    def mixed():
        interfaces = [UPDOWN, FILES, load_interface(MOVE)] * 2
        games = [*episodes(2, 3), *episodes(2, 3, k=4, shape="ragged")]
        return [game.default_to(interface) for game, interface in zip(games, interfaces, strict=True)]

    agent = load_agent(tiny_lm("gpt2"), mode=mode)
    together = rollout(agent, mixed())
    assert [game.steps for game in together] == [rollout(agent, [game])[0].steps for game in mixed()]
    assert not {game.outcome for game in together} & {"no_such_action", "unreadable_reply"}


def test_a_model_in_its_own_tokens_trains_and_plays_in_files(cli, tiny_lm, tmp_path):
    flags = "--interface files --max_steps 1 --depths 1 --eval_episodes 0 --analyze false"
    flags += " --per_device_train_batch_size 2"
    assert (
        cli("train", "--model_name_or_path", tiny_lm("gpt2"), *flags.split(), "--output_dir", tmp_path)[0]
        == 0
    )
    (row,) = evaluate(tmp_path, tmp_path / "again", depths=[1], episodes=4, quiet=True)["rows"]
    assert (row["interface"], "```python" in (tmp_path / "README.md").read_text()) == ("files", False)


def test_a_model_with_one_token_a_word_refuses_an_episode_in_another_interface():
    with pytest.raises(InputError, match="reads only the interface updown"):
        rollout(load_agent("bundled"), [at_root(interface="files")])


@pytest.mark.parametrize("name", ["base", "chat"])
def test_the_analysis_reads_listings_and_renders_counterfactuals_again(tiny_lm, polyglot, name, tmp_path):
    model = polyglot if name == "chat" else tiny_lm("gpt2")
    lab = Lab(model, interface="files")
    pairs, decode = lab.pairs("history", 4), lab.format.tokenizer.decode
    for probe in pairs.counterfactuals.probes:
        assert [token for span in probe.spans for token in span.tokens] == probe.ids
        assert all(
            decode(span.tokens).strip() == span.text
            for span in probe.spans
            if span.kind in ("status", "name", "entry")
        )
        for turn, action in enumerate(probe.actions):
            assert not action or probe.views[turn + 1].name == probe.views[turn].children[action - 1]
    for row, probe in enumerate(pairs.probes.probes):
        trie = ActionTrie(probe.rendering.calls)
        plain = lab.model(torch.tensor([probe.ids + trie.stem])).logits[0, -1, trie.branches[-1].options]
        actions = [trie.action_after[len(trie.branches) - 1, option] for option in range(len(plain))]
        cached = pairs.probes.log_probs[row, actions].log_softmax(-1)
        torch.testing.assert_close(cached, plain.double().log_softmax(-1), atol=1e-3, rtol=1e-4)
    torch.testing.assert_close(pairs.moved(lab.heads), pairs.gap.expand(2, -1), atol=1e-3, rtol=1e-3)
    circuit = analyze(
        model, tmp_path, interface="files", depth=1, probes=4, episodes=4, top_heads=1, quiet=True
    )
    assert (circuit["interface"], circuit["verdict"]) == ("files", "absent")


@pytest.mark.parametrize(
    ("trained_in", "chosen", "expected"),
    [
        ("varied", None, ["varied", "files", "files"]),
        ("updown", None, ["updown", "updown", "files"]),
        ("shop", None, ["shop"] * 3),
        ("varied", "varied", ["varied"] * 3),
        ("varied", "updown", ["updown"] * 3),
    ],
)
def test_a_chat_agent_plays_your_tree_or_query_in_files_unless_you_choose(
    tiny_lm, tmp_path, trained_in, chosen, expected
):
    model, tokenizer, _ = load_model(tiny_lm("llama", "qwen"))
    AgentConfig(3, format="chat", interface=trained_in).attach(model)
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "agent")
    own = task_from_record(
        {"tree": {"name": "shop", "children": [{"name": "a"}, {"name": "b"}]}, "goal": "b"}
    )
    options = {"interface": chosen, "max_new_tokens": 1}
    tasks, agent = [at_root().task, own, own.with_goal(2, "a bee")], load_agent(tmp_path / "agent", **options)
    for number, (task, name) in enumerate(zip(tasks, expected, strict=True)):
        results = evaluate(
            tmp_path / "agent",
            tmp_path / str(number),
            tasks=[task],
            quiet=True,
            **options,
        )
        (game,) = rollout(agent, [Episode(task)])
        assert results["rows"][0]["interface"] == name
        assert game.interface.tools(3) == Episode(task, interface=name).interface.tools(3)
