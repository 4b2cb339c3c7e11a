"""PPO under a limited memory, and the base of the agent that forgets."""

import pytest
import torch
from peft import LoraConfig

from agents import load_agent, rollout
from agents.families import fast_path
from agents.families.config import AgentConfig
from agents.families.loading import load_model
from tests.support.models import make_trainer, random_agent
from tests.training.test_chat import chat_trainer
from training import ModelRecipe, PPOConfig, base_model
from training.pretrain.adapt import with_single_tokens
from training.pretrain.recall import recall_batch
from training.rl.advantages import GameLayout
from training.runs.settings import build_settings, given_values
from tree_tasks import FORGET, Episode, InputError, Move, Stream, TaskFamily, randomized_dfs
from tree_tasks.game.memory import Memory
from tree_tasks.game.searchers import should_forget

SMALL = {
    "small": {},
    "window-4": {"window": 4},
    "positions": {"window": 3, "learned_positions": True},
    "small-gpt2": {"architecture": "gpt2"},
}


class Guided(Episode):
    """Goes on as DFS would, whatever the model chose, so that an untrained model meets long games."""

    def step(self, move):
        super().step(FORGET if should_forget(self) else randomized_dfs(self))


@pytest.fixture
def trainer_for(tiny_lm, tmp_path):
    def build(kind, memory):
        adapter = None
        if kind in SMALL:
            model, tokenizer = random_agent(**SMALL[kind])
            if kind == "positions":
                torch.nn.init.normal_(model.transformer.wpe.weight)
        elif kind == "paper":
            model, tokenizer = base_model(ModelRecipe("paper"), name_pool=128)
        else:
            name, _, variant = kind.partition("+")
            model, tokenizer, _ = load_model(tiny_lm(name))
            if variant == "words":
                model, tokenizer = with_single_tokens(model, tokenizer, k=3, name_pool=128)
            adapter = LoraConfig(target_modules="all-linear", r=2) if variant == "lora" else None
        trainer = make_trainer(tmp_path, model, tokenizer, memory=memory, peft_config=adapter)
        for weight in trainer.model.parameters():
            if weight.requires_grad and not weight.any():
                torch.nn.init.normal_(weight, std=0.2)
        return trainer

    return build


def guided_games(memory, count=2):
    tasks = TaskFamily(2, name_pool=128)
    return [Guided(tasks.task(3, n), Stream(n), memory=memory, step_limit=9 - n) for n in range(count)]


def plain_log_probs(trainer, trajectory):
    """Each action's log-probability, from stock forward passes on a new rendering of the turns shown."""
    played, policy = trajectory.episode, trainer.policy
    replay = Episode(played.task, memory=played.memory, step_limit=played.step_limit)
    totals = []
    for number, step in enumerate(played.steps):
        prompt, calls = policy.format.render(replay).latest()
        trie, branch, total = policy.table.trie_of(calls)[0], 0, 0
        for choice in (choice for choice in trajectory.choices if choice.step == number):
            stem, options = trie.branches[branch]
            logits = trainer.model(input_ids=torch.tensor([prompt + stem])).logits[0, -1, options]
            total += logits.log_softmax(0)[choice.option]
            branch = trie.branch_after.get((branch, choice.option))
        totals.append(total)
        replay.step(step.move)
    return torch.stack(totals)


def assert_same_values_and_gradients(model, ours, plain):
    torch.testing.assert_close(ours, plain, atol=2e-4, rtol=1e-4)
    mix = torch.randn(len(ours), generator=torch.Generator().manual_seed(0))
    weights = [w for name, w in model.named_parameters() if w.requires_grad and "value_head" not in name]
    gradients = [
        torch.autograd.grad(values @ mix, weights, materialize_grads=True) for values in (ours, plain)
    ]
    assert any(gradient.any() for gradient in gradients[0])
    torch.testing.assert_close(*gradients, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize(
    ("kind", "memory"),
    [(kind, memory) for kind in [*SMALL, "paper"] for memory in ("last:2", "folded", "own:8")]
    + [("window-4", "all"), ("window-4", "last:0"), ("gpt2+words", "own:8"), ("gpt_neo", "own:8")]
    + [("llama+lora", "folded"), ("lfm2", "last:2")],
)
def test_each_action_has_the_score_and_gradient_of_a_plain_pass_on_the_shown_turns(trainer_for, kind, memory):
    trainer = trainer_for(kind, memory)
    trajectories = trainer.policy.sample(guided_games(memory))
    batch = trainer.assign_credit(trajectories, GameLayout.of(trajectories, "cpu"), torch.zeros(2))
    assert bool(batch.starts.any()) == (memory != "all")
    plain = torch.cat([plain_log_probs(trainer, trajectory) for trajectory in trajectories])
    torch.testing.assert_close(batch.log_probs[batch.step_mask], plain, atol=2e-4, rtol=1e-4)
    ours = trainer.actor_critic(batch).log_probs[batch.step_mask]
    assert_same_values_and_gradients(trainer.model, ours, plain)


@pytest.mark.parametrize("memory", ["last:1", "own:8"])
def test_a_chat_model_is_scored_on_the_prompts_that_it_was_given(caller, tmp_path, memory, monkeypatch):
    trainer = chat_trainer(tmp_path, caller, memory=memory, depths=[2])
    policy, replies = trainer.policy, []

    def read_move(prompt, reply, episode):
        if len(reply) == 3:
            replies.append((list(prompt), reply))
            return Move(1)

    monkeypatch.setattr(policy, "read_move", read_move)
    trajectories = policy.sample(guided_games(memory, 1))
    batch = trainer.assign_credit(trajectories, GameLayout.of(trajectories, "cpu"), torch.zeros(1))
    plain = []
    for prompt, reply in replies:
        logits = trainer.model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        plain.append(logits.log_softmax(-1)[range(3), reply].sum())
    assert batch.starts.any()
    assert_same_values_and_gradients(
        trainer.model, trainer.actor_critic(batch).log_probs[0], torch.stack(plain)
    )


@pytest.mark.parametrize("kind", ["window-4", "paper"])
def test_a_saved_agent_keeps_its_word_for_forgetting_and_plays_without_it_too(trainer_for, tmp_path, kind):
    trainer = trainer_for(kind, "own:8")
    trainer.train()
    trainer.save_model(tmp_path / "agent")
    agent = load_agent(tmp_path / "agent", temperature=5.0)
    config = AgentConfig.of(agent.model)
    assert config.memory == config.history[-1]["memory"] == "own:8"
    tasks = TaskFamily(2, name_pool=128)
    for memory in ("own:8", "all"):
        games = rollout(agent, [Episode(tasks.task(0, n), Stream(n), memory=memory) for n in range(100)])
        forgets = any(step.is_forget for game in games for step in game.steps)
        assert forgets == (memory == "own:8")


def test_the_window_decoder_gives_the_same_states_after_it_starts_afresh(monkeypatch):
    model, _ = random_agent(window=4)
    monkeypatch.setattr(fast_path, "MOST_WINDOWS", 10)
    decoder, stream = fast_path.WindowDecoder(model), Stream("windows")
    for _ in range(5):
        rows = {row: [1, *(2 + stream.below(3) for _ in range(stream.below(9)))] for row in range(3)}
        plain = [model.transformer(torch.tensor([ids]))[0][0, -1] for ids in rows.values()]
        torch.testing.assert_close(decoder.hidden(rows), torch.stack(plain), atol=1e-4, rtol=1e-4)


def test_drawn_limits_run_from_the_fewest_turns_that_reach_any_goal():
    task = TaskFamily(2).task(0, 0)
    assert {Memory.of("own:9").drawn(task, Stream(n)).limit for n in range(99)} == {6, 7, 8, 9}
    assert Memory.of("last:2").drawn(task, Stream(0)) == Memory.of("last:2")
    for limit, always_wins in ((6, True), (5, False)):
        games = [Guided(TaskFamily(2).task(0, n), Stream(n), memory=f"own:{limit}") for n in range(99)]
        for game in games:
            while not game.outcome:
                game.step(0)
        assert all(game.reward for game in games) == always_wins


def test_the_recipe_pays_only_for_the_goal_and_its_base_never_sees_the_word():
    settings = build_settings(given_values(["--config", "forget", "--base_steps", "4"]), None)
    assert settings.args.trained_depths == {1, 2}
    assert settings.args.gamma == 1
    assert settings.environment is Episode
    _, tokenizer = base_model(settings.small, name_pool=settings.args.name_pool, quiet=True)
    assert "forget()" not in tokenizer.get_vocab()


def test_a_name_is_repeated_as_often_as_asked_and_recall_counts_the_repeats():
    generator = torch.Generator().manual_seed(0)
    ids, recalled = recall_batch(generator, rows=40, triples=200, k=3, name_pool=2048, repeats=0.2)
    names, actions = ids[:, 2::3], ids[:, 3::3] - 5
    is_repeat = names[:, 1:] == names[:, :-1]
    assert is_repeat.float().mean() == pytest.approx(0.21, abs=0.02)
    assert (recalled[:, 1:].gather(2, actions[:, :-1, None])[..., 0][is_repeat] > 0.01).all()


def test_settings_that_cannot_work_are_refused(tmp_path):
    with pytest.raises(InputError, match="memory is 'own'"):
        PPOConfig(output_dir=str(tmp_path), memory="own")
    with pytest.raises(InputError, match="window of at least 4"):
        ModelRecipe(base_same_name=1)
    with pytest.warns(UserWarning, match="memory has no effect with imitation"):
        assert build_settings(given_values(["--imitation", "--memory", "folded"]), None).args.memory == "all"
