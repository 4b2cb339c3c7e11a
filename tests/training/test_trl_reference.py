"""Our advantages and losses beside those that TRL 1.12.0's own `PPOTrainer` computed, epoch by epoch.

That trainer has one turn, a step for each token, a second model as its critic, a clipped value loss, and
its KL penalty in the reward. Its recording is of a task of one move, with our actions and shared trunk, and
without clipping of values, our floor, the penalty or the bonuses. GAE's recursion has its own test.
"""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from trl import GRPOTrainer

from agents.rendering.words import keywords
from agents.trajectory import Choice, Trajectory
from tests.support.models import episodes, make_trainer, random_agent
from training.rl.advantages import GameLayout


@torch.no_grad()
def test_advantages_and_losses_are_those_of_trls_ppo(tmp_path):
    epochs = [load_file(path) for path in sorted(Path(__file__).with_name("trl_1_12").glob("*.safetensors"))]
    model, tokenizer = random_agent(hidden_size=16, mlp_size=8, name_size=8, max_positions=32)
    plain = {"entropy_coef": 0, "exploration_coef": 0, "advantage_std_floor": 0, "gamma": 0.9, "lam": 0.8}
    trainer = make_trainer(tmp_path, model, tokenizer, depths=[1], **plain)
    trainer.policy.table.trie_of(trainer.policy.format.actions)
    (game,) = episodes(1, 1)
    game.step(0)  # Any game of one move will do.
    up = keywords(3).index("up()")
    for number, theirs in enumerate(epochs):
        model.load_state_dict({name: theirs[name] for name in model.state_dict()})
        if number == 0:
            states = model.transformer(theirs["ids"][:, :-1])[0][:, -1:]
            trajectories = [
                Trajectory(
                    game,
                    ids[:-1],
                    [Choice(0, 2, 0, ids[-1] - up)],
                    model.lm_head(state)[:, up : up + 4],
                    state,
                )
                for ids, state in zip(theirs["ids"].tolist(), states, strict=True)
            ]
            rollout = trainer.assign_credit(
                trajectories, GameLayout.of(trajectories, "cpu"), theirs["rewards"]
            )
        policy_loss, total = (
            trainer.loss(trainer.actor_critic, rollout) for trainer.args.vf_coef in (0.0, 1.0)
        )
        ours = {
            "advantages": rollout.advantages,
            "policy_loss": policy_loss,
            "value_loss": total - policy_loss,
        }
        torch.testing.assert_close(ours, {name: theirs[name] for name in ours}, atol=1e-5, rtol=0)
    assert len(epochs) == 4
    assert epochs[-1]["clipped"] > 0.3


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss_type": "grpo", "beta": 0.2, "epsilon": 0.1, "epsilon_high": 0.3},
        {"beta": 0.2, "use_bias_correction_kl": False, "delta": 1.4},
        {"importance_sampling_level": "sequence", "epsilon": 0.05},
        {"off_policy_mask_threshold": 0.05},
    ],
    ids=str,
)
def test_the_policy_loss_and_its_metrics_are_those_of_grpotrainer(tmp_path, options):
    trainer = make_trainer(tmp_path, *random_agent(), depths=[1], **options)
    trainer.policy.table.trie_of(trainer.policy.format.actions)
    rollout, head = trainer.collect_rollout(), trainer.model.lm_head.weight
    reference = trainer.actor_critic(rollout).log_probs.detach()
    head.data += 0.08 * torch.randn_like(head)
    trainer.args.vf_coef = trainer.args.exploration_coef = 0
    ours = trainer.loss(trainer.actor_critic, rollout)

    scores, mask = trainer.actor_critic(rollout), rollout.step_mask.long()
    trainer._get_per_token_logps_and_entropies = lambda *_, **__: (scores.log_probs, scores.entropies, None)
    trainer.current_gradient_accumulation_steps = 1
    inputs = dict.fromkeys(["prompt_ids", "prompt_mask"], mask[:, :0])
    inputs |= dict.fromkeys(["completion_ids", "completion_mask"], mask)
    inputs |= {"advantages": rollout.advantages, "old_per_token_logps": rollout.log_probs}
    theirs = GRPOTrainer._compute_loss(trainer, None, inputs | {"ref_per_token_logps": reference})
    torch.testing.assert_close(*[(loss, *torch.autograd.grad(loss, head)) for loss in (ours, theirs)])
    both = {name: values for name, values in trainer._metrics["train"].items() if len(values) == 2}
    assert both["clip_ratio/region_mean"][0] > 0
    for name, (our_value, their_value) in both.items():
        assert our_value == pytest.approx(their_value, abs=1e-5), name
