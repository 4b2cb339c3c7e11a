import math
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig
from transformers import AutoModelForCausalLM, TrainerCallback

from agents import load_agent, rollout
from agents.decoding import passes
from agents.families import fast_path
from agents.families.loading import load_model
from agents.policies.action_trie import ActionTrie
from agents.trajectory import Batch
from tests.support.models import episodes, make_trainer, random_agent, save_tiny_lm
from training import PPOConfig
from training.pretrain.adapt import with_single_tokens
from training.pretrain.recall import recall_batch
from training.rl.advantages import GameLayout, generalized_advantages
from training.rl.curriculum import Curriculum
from training.tasks import StageTasks
from tree_tasks import InputError, TaskFamily, View, chat_messages
from tree_tasks.interfaces.base import UPDOWN

MODELS = ["small", "small-3-layers", "small-gpt2", "gpt2", "gpt_neo", "llama"]


@pytest.fixture
def trainer_for(tiny_lm, tmp_path):
    def build(kind, **options):
        recipes = {"small": {}, "small-3-layers": {"num_layers": 3}, "small-gpt2": {"architecture": "gpt2"}}
        model, tokenizer = random_agent(**recipes[kind]) if kind in recipes else load_model(tiny_lm(kind))[:2]
        trainer = make_trainer(tmp_path, model, tokenizer, **options)
        torch.nn.init.normal_(trainer.model.value_head.weight, std=0.1)
        return trainer

    return build


def test_gae_matches_values_worked_by_hand():
    rewards, values = torch.tensor([[0, 0, 1.0], [0, 0, 0]]), torch.tensor([[0.5, 0.2, 0.6], [0.4, 9.0, 9.0]])
    active = torch.tensor([[True, True, True], [True, False, False]])
    # The errors are -0.32, 0.34 and 0.4, and each step back multiplies by 0.45.
    expected = torch.tensor([[-0.086, 0.52, 0.4], [-0.4, 0, 0]])
    torch.testing.assert_close(
        generalized_advantages(rewards, values, active, discount=0.9, trace_decay=0.5), expected
    )


@given(st.lists(st.floats(-2, 2), min_size=1, max_size=9), st.floats(0, 1))
def test_with_lambda_one_advantages_are_returns_minus_values(values, discount):
    values, rewards = torch.tensor([values]), torch.eye(len(values))[-1:]
    returns = torch.tensor([[discount**left for left in reversed(range(values.shape[1]))]])
    found = generalized_advantages(rewards, values, rewards >= 0, discount=discount, trace_decay=1)
    torch.testing.assert_close(found, returns - values, atol=1e-5, rtol=0)


@given(st.lists(st.integers(1, 400), min_size=1, max_size=20))
def test_length_groups_hold_each_row_once_and_never_cost_more(lengths):
    groups = passes.length_groups(lengths)
    assert sorted(row for rows in groups for row in rows) == list(range(len(lengths)))
    cost = sum(passes.PASS_TOKENS + len(rows) * max(lengths[row] for row in rows) for rows in groups)
    assert cost <= passes.PASS_TOKENS + len(lengths) * max(lengths)
    assert cost <= passes.PASS_TOKENS * len(lengths) + sum(lengths)


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_grouping_by_length_changes_no_score_or_gradient(trainer_for, kind, monkeypatch):
    trainer = trainer_for(kind)
    batch, found = trainer.collect_rollout(), []
    for pass_tokens in (0, 10**6):
        monkeypatch.setattr(passes, "PASS_TOKENS", pass_tokens)
        scores = trainer.actor_critic(batch)
        weights = [weight for weight in trainer.model.parameters() if weight.requires_grad]
        found.append([*scores, *torch.autograd.grad((scores.log_probs + scores.values).mean(), weights)])
    assert len(set(batch.token_mask.sum(1).tolist())) > 1
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "llama"])
@pytest.mark.parametrize("single_tokens", [True, False])
def test_skipping_frozen_blocks_changes_no_score_or_gradient(tmp_path, kind, single_tokens):
    model, tokenizer, _ = load_model(save_tiny_lm(tmp_path / "start", kind, num_hidden_layers=3))
    if single_tokens:
        model, tokenizer = with_single_tokens(model, tokenizer, k=3, name_pool=128)
    options = {"train_layers": 2, "context_actions": [12], "steps_per_generation": 1}
    trainer = make_trainer(tmp_path, model, tokenizer, **options)
    for head in (trainer.model.get_output_embeddings(), trainer.model.value_head):
        torch.nn.init.normal_(head.weight, std=0.2)
    batch, results = trainer.collect_rollout(), []
    weights = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    assert batch.frozen_states.shape[:2] == batch.input_ids.shape
    for inputs in (batch, replace(batch, frozen_states=None)):
        scores = trainer.actor_critic(inputs)
        results.append([*scores, *torch.autograd.grad((scores.log_probs + scores.values).mean(), weights)])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
    torch.testing.assert_close(scores.log_probs, batch.log_probs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", MODELS)
def test_before_any_update_the_ratio_is_one(trainer_for, kind):
    trainer, seen = trainer_for(kind, temperature=1.7, max_steps=1, save_strategy="no"), []
    clipped_surrogate = trainer.clipped_surrogate
    trainer.clipped_surrogate = lambda model, batch, scores: (
        seen.append((batch, scores)) or clipped_surrogate(model, batch, scores)
    )
    trainer.train()
    batch, scores = seen[0]
    assert len(set(batch.step_mask.sum(1).tolist())) > 1
    assert ((scores.log_probs - batch.log_probs).exp() - 1).abs().max() < 1e-4
    assert batch.log_probs.min() < -0.5  # The saved top_k of 1 played no part.


@pytest.mark.parametrize("kind", MODELS)
def test_the_critic_reads_the_same_states_in_sampling_and_in_the_loss(trainer_for, kind):
    trainer = trainer_for(kind, gamma=0.0)  # With no reward either, an advantage is minus the value.
    trajectories = trainer.policy.sample(episodes(2, 16, name_pool=128))
    rollout = trainer.assign_credit(trajectories, GameLayout.of(trajectories, "cpu"), torch.zeros(16))
    values = trainer.actor_critic(rollout).values[rollout.step_mask]
    expected = (values.mean() - values) / values.std().clamp(min=0.2)
    torch.testing.assert_close(rollout.advantages[rollout.step_mask], expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("kind", ["small", "gpt2"])
def test_the_ids_trained_on_are_the_ids_sampled(trainer_for, kind):
    policy, games = trainer_for(kind).policy, episodes(2, 16, name_pool=128)
    batch = Batch.of(policy.sample(games), "cpu")
    for row, game in enumerate(games):
        ids, trained = (
            policy.format.render(game).ids,
            batch.input_ids[row][batch.token_mask[row]].tolist(),
        )
        choices = [
            getattr(batch, name)[row][batch.choice_mask[row]].tolist()
            for name in ("positions", "branches", "options")
        ]
        assert trained == ids[: len(trained)]
        assert [ids[position + 1] for position in choices[0]] == [
            policy.table.tokens[f, o] for f, o in zip(*choices[1:], strict=True)
        ]
        assert list(zip(*choices[1:], strict=True)) == [
            choice
            for step in game.steps
            for choice in ActionTrie(policy.format.calls(UPDOWN, View(3))).paths[step.move.action]
        ]
        assert batch.step_mask[row].sum() == len(game.steps)


def test_tool_results_are_read_but_carry_no_loss(trainer_for, monkeypatch):
    # One pass, so that the hooks see the batch's own rows. Grouping has its own test.
    monkeypatch.setattr(passes, "length_groups", lambda lengths, _: [list(range(len(lengths)))])
    trainer, seen = trainer_for("gpt2"), {}
    batch = trainer.collect_rollout()

    def watch(name):
        def hook(_, __, output):
            output.requires_grad_().retain_grad()
            seen[name] = output

        return hook

    trainer.model.transformer.wte.register_forward_hook(watch("in"))
    trainer.model.transformer.ln_f.register_forward_hook(watch("out"))
    trainer.loss(trainer.actor_critic, batch).backward()
    assert torch.equal(seen["in"].grad.abs().sum(-1) > 0, batch.token_mask)
    scored = torch.zeros_like(batch.token_mask)
    scored[batch.choice_mask.nonzero()[:, 0], batch.positions[batch.choice_mask]] = True
    assert torch.equal(seen["out"].grad.abs().sum(-1) > 0, scored)
    assert scored.sum() < batch.token_mask.sum() / 3


def test_longer_results_leave_advantages_unchanged(trainer_for):
    tasks = [TaskFamily(1).task(0, index) for index in range(20)]
    wordy = [replace(task, names=tuple(f"{name} with a long tail" for name in task.names)) for task in tasks]
    batches = []
    for own in (tasks, wordy):
        trainer = trainer_for("gpt2", tasks=own, depths=[1], gamma=0.9)
        for weight in (trainer.model.lm_head.weight, trainer.model.value_head.weight):
            torch.nn.init.zeros_(weight)
        batches.append(trainer.collect_rollout())
    assert batches[1].token_mask.sum() > 1.5 * batches[0].token_mask.sum()
    assert torch.equal(batches[0].advantages, batches[1].advantages)
    assert batches[0].advantages.abs().max() > 0


def test_the_loss_matches_one_worked_out_independently(trainer_for):
    options = {
        "gamma": 0.9,
        "lam": 0.7,
        "entropy_coef": 0.1,
        "exploration_coef": 0.05,
        "vf_coef": 0.8,
        "beta": 0.3,
        "advantage_std_floor": 0.0,
    }
    trainer = trainer_for("small", depths=[1], use_bias_correction_kl=False, **options)
    model, games = trainer.model, episodes(1, 32, name_pool=128)
    trajectories = trainer.policy.sample(games)
    batch = trainer.assign_credit(trajectories, GameLayout.of(trajectories, "cpu"), trainer.rewards(games))
    with torch.no_grad():
        model.lm_head.weight += 0.05 * torch.randn_like(model.lm_head.weight)
    steps = []
    for row, length in enumerate(batch.step_mask.sum(1).tolist()):
        hidden = model.transformer(batch.input_ids[row : row + 1])[0][0, 2::3].detach()
        values, later = [*model.value_head(hidden)[:length, 0].tolist(), 0.0], 0.0
        for step in reversed(range(length)):
            later = (
                games[row].reward * (step == length - 1)
                + 0.9 * values[step + 1]
                - values[step]
                + 0.9 * 0.7 * later
            )
            log_probs = model.lm_head(hidden[step])[5:9].log_softmax(0).tolist()
            change = log_probs[batch.options[row, step]] - float(batch.log_probs[row, step])
            steps.append(
                (later, change, log_probs, model.value_head(hidden[step]).item() - later - values[step])
            )
    raw = torch.tensor([step[0] for step in steps])
    total = clipped = 0
    for advantage, (_, change, log_probs, miss) in zip(
        ((raw - raw.mean()) / raw.std()).tolist(), steps, strict=True
    ):
        ratio = math.exp(change)
        clipped += not 0.8 < ratio < 1.2
        total -= min(ratio * advantage, min(max(ratio, 0.8), 1.2) * advantage)
        total += 0.3 * (math.exp(-change) + change - 1) + 0.8 * 0.5 * miss**2
        total += 0.1 * sum(math.exp(p) * p for p in log_probs) - 0.05 * sum(log_probs) / 4
    assert 0 < clipped < len(steps)
    assert trainer.loss(trainer.actor_critic, batch).item() == pytest.approx(total / len(steps), abs=1e-5)
    changes, errors = torch.tensor([step[1] for step in steps]), raw
    expected = {
        "approx_kl": float((changes.exp() - 1 - changes).mean()),
        "clip_fraction": clipped / len(steps),
        "explained_variance": float(1 - errors.var() / batch.returns[batch.step_mask].var()),
    }
    assert {name: trainer._metrics["train"][name][-1] for name in expected} == pytest.approx(
        expected, abs=1e-4
    )


@pytest.mark.parametrize(("passed_at", "acting"), [([], 0.05), ([64], 0.3)])
def test_the_later_exploration_bonus_acts_once_a_stage_is_passed(trainer_for, passed_at, acting):
    def loss(**bonuses):
        trainer = trainer_for("small", depths=[1, 2], **bonuses)
        trainer.curriculum.passed_at = list(passed_at)
        return trainer.loss(trainer.actor_critic, trainer.collect_rollout()).item()

    found = loss(exploration_coef=0.05, later_exploration_coef=0.3)
    assert found == pytest.approx(loss(exploration_coef=acting))
    assert found != pytest.approx(loss(exploration_coef=0.35 - acting))


def test_reward_functions_get_what_trl_gives_them_and_replace_the_goal(trainer_for):
    given = {}

    async def constant(prompts, **others):
        given.update(others, prompts=prompts)
        return [2.0, None] * (len(prompts) // 2)

    def logged(completions, log_metric, **_):
        log_metric("mine", 7.0)
        return [1.0] * len(completions)

    trainer = trainer_for("small", reward_funcs=[constant, logged], reward_weights=[1, -0.5])
    games = episodes(2, 4, name_pool=128)
    assert trainer.rewards(rollout(trainer.policy, games)).tolist() == [1.5, -0.5] * 2
    assert trainer._metrics["train"]["mine"] == [7.0]
    assert [p + c for p, c in zip(given["prompts"], given["completions"], strict=True)] == list(
        map(chat_messages, games)
    )
    assert trainer.policy.format.tokenizer.decode(given["completion_ids"][0]).split()[0] in (
        "up()",
        "down(1)",
        "down(2)",
        "down(3)",
    )
    assert (given["depth"], given["environments"], given["trainer_state"]) == ([2] * 4, games, trainer.state)


def test_a_stage_is_drawn_from_in_its_shares_and_depths_keep_their_meaning():
    config = PPOConfig(stages=["1", "1:0.2 + 2:0.5 + 2full:0.3"])
    drawn = Counter(
        (task.depth, task.shape) for task in map(partial(StageTasks.of(config).draw, 1), range(2000))
    )
    shares = {(1, "perfect"): 400, (2, "perfect"): 1000, (2, "full"): 600}
    assert (config.depths, dict(drawn)) == ([1, 2], pytest.approx(shares, abs=60))
    assert StageTasks.of(PPOConfig(depths=[1, 2], seed=3)).draw(1, 7) == TaskFamily(2).task(3, 7)
    own = [TaskFamily(depth, shape=shape).task(0, 0) for depth, shape in shares]
    assert set(map(partial(StageTasks.of(config, own).draw, 1), range(50))) == set(own)


def test_lora_with_a_kl_penalty_trains_and_saves_a_stock_model(trainer_for, tmp_path):
    lora = LoraConfig(r=2, lora_dropout=0.5, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = trainer_for(
        "llama",
        peft_config=lora,
        beta=0.1,
        max_steps=8,
        logging_steps=1,
        learning_rate=1e-2,
        gradient_accumulation_steps=2,
    )
    trainer.train()
    penalties = [entry["kl"] for entry in trainer.state.log_history if "kl" in entry]
    assert penalties[0] < 1e-8 < 1e-4 < penalties[-1]
    trainer.save_model()
    _, report = AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    played = [
        [game.steps for game in rollout(agent, episodes(2, 20))]
        for agent in (trainer.policy, load_agent(tmp_path))
    ]
    assert played[0] == played[1]


def test_training_keeps_the_fast_path_until_a_forward_is_replaced(trainer_for):
    trainer = trainer_for("small", save_strategy="no")
    trainer.train()
    assert fast_path.applies_to(trainer.model)
    trainer.model.lm_head.forward = torch.zeros_like
    assert not fast_path.applies_to(trainer.model)


def test_frozen_weights_stay_frozen_after_a_reload(short_run, tmp_path):
    model, tokenizer, _ = load_model(str(short_run))
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    make_trainer(tmp_path, model, tokenizer, max_steps=8).train()
    unchanged = {
        name
        for name, weight in model.named_parameters()
        if name in before and torch.equal(weight, before[name])
    }
    assert unchanged == {"transformer.wte.weight", "transformer.wpe.weight"}


def test_metrics_reach_reporting_callbacks(trainer_for):
    logged = []

    class Reporter(TrainerCallback):
        def on_log(self, *_, logs, **__):
            logged.append(logs)

    trainer_for("small", callbacks=[Reporter()], logging_steps=4).train()
    assert {
        "success",
        "depth",
        "stage",
        "episodes",
        "value_loss",
        "approx_kl",
        "clip_fraction",
        "explained_variance",
        "policy_loss",
        "entropy",
        "clip_ratio/region_mean",
    } <= set(logged[0])


def test_one_lucky_rollout_does_not_pass_a_stage():
    curriculum = Curriculum([1, 2], [0.85, 0.85])
    depths = [curriculum.record(10, 10) or curriculum.depth for _ in range(18)]
    assert (depths, curriculum.passed_at, curriculum.complete) == ([1] * 8 + [2] * 10, [90, 180], True)


def test_recall_text_holds_no_rule():
    ids, recalled = recall_batch(torch.Generator().manual_seed(0), rows=400, triples=12, k=3, name_pool=50)
    statuses, names, actions = (ids[:, start::3] for start in (1, 2, 3))
    for status in (2, 3):
        assert (
            (actions[statuses == status] - 5).bincount() / (statuses == status).sum()
        ).tolist() == pytest.approx([0.25] * 4, abs=0.03)
    for triple in range(12):
        earlier = (actions[0, :triple][names[0, :triple] == names[0, triple]] - 5).tolist() or [0, 1, 2, 3]
        assert recalled[0, triple].tolist() == pytest.approx(
            [earlier.count(action) / len(earlier) for action in range(4)], abs=1e-6
        )


def test_what_would_train_wrongly_is_refused(trainer_for):
    with pytest.raises(InputError, match="scale or cap"):
        trainer_for("cohere")
    with pytest.raises(InputError, match="top_k"):
        PPOConfig(top_k=5)
    with pytest.raises(InputError, match="built for k = 3"):
        trainer_for("small", k=2)
