import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.models import make_trainer, random_agent
from training.rl.batch import Games
from training.rl.shared_context import SharedContext
from tree_tasks import Episode, Move, Stream, TaskFamily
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
    trainer = make_trainer(tmp_path, *random_agent(), depths=[1], context_actions=[40], lam=1.0)
    torch.nn.init.constant_(trainer.model.value_head.bias, 0.3)
    trajectories = trainer.policy.sample(trainer._next_rows())
    games = Games.of(trajectories, "cpu")
    rollout = trainer.assign_credit(trajectories, games, trainer.rewards(games.finished))
    expected = torch.zeros_like(rollout.returns)
    for row, trajectory in enumerate(trajectories):
        for game, steps in trajectory.episode.steps_by_episode.items():
            expected[row, steps] = game.reward if game.outcome else 0.3
            assert game.outcome or rollout.advantages[row, steps[-1]] == 0
    assert len(expected.unique()) == 3
    torch.testing.assert_close(rollout.returns, expected)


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
