from functools import partial
from itertools import pairwise
from statistics import fmean

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from agents.rollouts import SearcherAgent, rollout
from tests.support.models import make_trainer, random_agent
from training.rl.advantages import GameLayout
from training.rl.curriculum import SharedContext, success_rate
from tree_tasks import Episode, Move, Stream, TaskFamily, randomized_dfs
from tree_tasks.errors import InputWarning


@given(st.integers(0, 1000), st.integers(1, 120))
def test_each_game_sees_its_own_tree_under_names_that_no_other_has(seed, actions):
    context = SharedContext(lambda i: Episode(TaskFamily(2).task(seed, i)), actions, 128, Stream(seed))
    while context.outcome is None:
        context.step(Move(context.stream.below(4)))
    assert sorted(step for steps in context.steps_by_episode.values() for step in steps) == list(
        range(actions)
    )
    owners = {}
    for game, steps in context.steps_by_episode.items():
        for own, step in zip(game.observations, steps, strict=False):
            shown = context.observations[step]
            assert shown.status == own.status
            assert owners.setdefault(shown.name, (game, own.name)) == (game, own.name)
    assert len(set(owners.values())) == len(owners)


def test_credit_stays_within_a_game_and_a_cut_game_is_bootstrapped(tmp_path):
    trainer = make_trainer(tmp_path, *random_agent(), depths=[1], context_actions=[40], lam=0.6, gamma=0.9)
    torch.nn.init.normal_(trainer.model.value_head.weight, std=0.1)
    trajectories = trainer.policy.sample(trainer._next_rows())
    games = GameLayout.of(trajectories, "cpu")
    rollout = trainer.assign_credit(trajectories, games, trainer.rewards(games.finished))
    values, expected, cut_long = (
        trainer.actor_critic(rollout).values.detach(),
        torch.zeros_like(rollout.returns),
        0,
    )
    for row, trajectory in enumerate(trajectories):
        for game, steps in trajectory.episode.steps_by_episode.items():
            expected[row, steps[-1]] = game.reward if game.outcome else values[row, steps[-1]]
            for step, later in reversed(list(pairwise(steps))):
                expected[row, step] = 0.9 * (0.4 * values[row, later] + 0.6 * expected[row, later])
            assert game.outcome or rollout.advantages[row, steps[-1]] == 0
            cut_long += not game.outcome and len(steps) > 1
    assert cut_long
    torch.testing.assert_close(rollout.returns, expected, atol=1e-4, rtol=0)


def test_success_in_short_contexts_is_that_of_whole_games():
    """A player that often errs late loses the long games, which contexts cut most."""

    def move(game):
        return (
            game.stream.below(4)
            if len(game.steps) > 5 and game.stream.random() < 0.3
            else randomized_dfs(game)
        )

    def new_game(*key):
        return Episode(TaskFamily(2).task(0, Stream(*key).below(10**6)), Stream(*key))

    whole, shared = rollout(SearcherAgent("", move), [new_game(index) for index in range(6000)]), []
    for index in range(3000):
        context = SharedContext(partial(new_game, "context", index), 24, 128, Stream(index))
        while context.outcome is None:
            context.step(move(context._running[context._turn]))
        shared += context.steps_by_episode
    truth = fmean(game.reward for game in whole)
    assert fmean(game.reward for game in shared if game.outcome) > truth + 0.04
    assert success_rate([(len(game.steps), game.outcome) for game in shared]) == pytest.approx(
        truth, abs=0.02
    )


def test_a_context_that_fills_the_model_trains(tmp_path):
    model, tokenizer = random_agent(architecture="gpt2", max_positions=96)
    trainer = make_trainer(tmp_path, model, tokenizer, depths=[1], context_actions=[60], save_strategy="no")
    assert trainer.collect_rollout().input_ids.shape[1] == 96
    assert trainer.train().global_step == 4


def test_contexts_grow_only_once_every_stage_is_passed(tmp_path):
    trainer = make_trainer(
        tmp_path, *random_agent(), thresholds=[0.0], context_actions=[5, 9, 13], max_steps=16
    )
    lengths = []
    for trainer.state.global_step in range(0, 16, 4):
        lengths.append(trainer.collect_rollout().step_mask.shape[1])
    assert lengths == [5, 9, 13, 13]


def test_lambda_and_the_entropy_bonus_move_to_their_final_values(tmp_path):
    options = {
        "lam": 0.0,
        "final_lam": 1.0,
        "entropy_coef": 0.4,
        "final_entropy_coef": 0.0,
        "logging_steps": 1,
    }
    trainer = make_trainer(tmp_path, *random_agent(), save_strategy="no", head_lr_scale=7.0, **options)
    trainer.train()
    logged = [
        round(entry["entropy_coef"], 6) for entry in trainer.state.log_history if "entropy_coef" in entry
    ]
    assert logged == [0.4, 0.3, 0.2, 0.1]
    rates = {
        weight: group["initial_lr"] for group in trainer.optimizer.param_groups for weight in group["params"]
    }
    assert rates[trainer.model.value_head.weight] == rates[trainer.model.lm_head.weight] == 7e-3
    rollout = trainer.collect_rollout()  # With lambda 1, a return is the reward.
    returns = rollout.returns[rollout.step_mask]
    torch.testing.assert_close(returns, returns.round().clamp(0, 1))


def test_a_context_uses_only_names_that_the_model_has(tmp_path):
    with pytest.warns(InputWarning, match="end after 128 actions"):
        trainer = make_trainer(tmp_path, *random_agent(), name_pool=2048, context_actions=[150])
    assert trainer.collect_rollout().step_mask.shape[1] == 128
