"""Every setting that `PPOTrainer` lists as supported acts, or the user is told."""

import copy
import sys
import warnings
from dataclasses import fields

import pytest
import torch
from trl import GRPOConfig

from agents.families.loading import load_model
from tests.support.gradients import first_gradient
from tests.support.models import make_trainer, random_agent
from training import PPOConfig
from training.config import SUPPORTED
from training.options import PPOOptions
from training.runs.settings import build_settings
from tree_tasks import InputError
from tree_tasks.errors import InputWarning

# Each row: what both runs share, and the values that must each change the trained weights.
CHANGE_WEIGHTS = [
    (
        {},
        {"depths": [2], "stages": ["1:0.5+2:0.5"], "shape": "full", "goal_prior": [1, 0, 0], "name_pool": 50}
        | {
            "gamma": 0.5,
            "lam": 0.9,
            "final_lam": 1.0,
            "vf_coef": 0.1,
            "initial_value": 0.5,
            "detach_critic": True,
            "reinforce": True,
            "seed": 1,
        }
        | {
            "entropy_coef": 1.0,
            "final_entropy_coef": 1.0,
            "exploration_coef": 1.0,
            "exploration_fraction": 1.0,
        }
        | {
            "advantage_std_floor": 9.0,
            "attention_lr_scale": 1.0,
            "head_lr_scale": 2.0,
            "context_actions": [9],
        }
        | {"max_steps": 3, "per_device_train_batch_size": 5, "learning_rate": 0.5, "loss_type": "grpo"}
        | {"lr_scheduler_type": "constant", "lr_scheduler_kwargs": {"num_decay_steps": 4}, "warmup_steps": 2}
        | {"optim": "sgd", "weight_decay": 0.5, "adam_beta1": 0.1, "adam_beta2": 0.1, "adam_epsilon": 0.1}
        | {
            "fp16": True,
            "gradient_accumulation_steps": 2,
            "max_grad_norm": 1e-3,
            "steps_per_generation": 1,
            "bf16": True,
        }
        | {
            "temperature": 2.0,
            "beta": 1.0,
            "num_iterations": 2,
            "epsilon": 0.9,
            "epsilon_high": 0.9,
            "delta": 0.5,
        }
        | {
            "importance_sampling_level": "sequence",
            "top_entropy_quantile": 0.5,
            "off_policy_mask_threshold": 0.0,
        },
    ),
    ({"steps_per_generation": None}, {"generation_batch_size": 8}),
    ({"memory": "last:9"}, {"memory": "last:0"}),
    ({"memory": "last:4", "per_device_train_batch_size": 200}, {"draw_memory": True}),
    ({"final_lam": 1.0}, {"lam_fraction": 0.1}),
    ({"beta": 1.0}, {"use_bias_correction_kl": False}),
    ({"entropy_coef": 0.0}, {"final_entropy_coef": 5.0}),
    ({"stages": ["2full"]}, {"branch_probability": 0.1}),
    ({"depths": [1, 2]}, {"thresholds": [0.0], "stage_episodes": [1, 99]}),
    (
        {"depths": [1, 2], "thresholds": [0.0], "exploration_fraction": 1.0},
        {"later_exploration_coef": 1.0, "frozen_later": ["lm_head"]},
    ),
    (
        {"depths": [1, 2], "thresholds": [0.0], "exploration_coef": 0.0, "later_exploration_coef": 1.0},
        {"exploration_fraction": 0.9},
    ),
    (
        {"reward_funcs": [lambda outcome, **_: [float(len(name)) for name in outcome]]},
        {"reward_weights": [-1.0]},
    ),
]
GET_A_WARNING = {
    "train_layers": 1,
    "cut": [1, 2],
    "train_embeddings": True,
    "max_new_tokens": 5,
    "decisions_only": True,
    "syntax_coef": 0.5,
    "chat_template_kwargs": {"a": 1},
    "dataloader_num_workers": 2,
    "hub_model_id": "a/b",
    "hub_token": "x",
    "hub_private_repo": True,
    "hub_revision": "v",
    "resume_from_checkpoint": "x",
    "trust_remote_code": True,
}
# TRL reads these only with several processes, a logger, checkpointing or another optimizer.
LEFT_TO_TRL = (
    "activation_checkpointing_kwargs gradient_checkpointing_kwargs ddp_bucket_cap_mb ddp_static_graph "
    "ddp_timeout ddp_find_unused_parameters ddp_broadcast_buffers run_name project trackio_space_id "
    "trackio_bucket_id trackio_static_space_id optim_target_modules log_level_replica log_on_each_node "
    "local_rank"
).split()
REFUSED = {
    "k": 2,
    "format": "chat",
    "interface_shares": [0.5, 0.5],
    "push_to_hub": True,
    "top_p": 0.5,
}
CHECKPOINTING = ("activation_checkpointing", "gradient_checkpointing")


def weights_after(folder, **options):
    model, tokenizer = random_agent(hidden_size=16, mlp_size=8, name_size=8, max_positions=96)
    shared = {"depths": [1], "learning_rate": 0.05, "steps_per_generation": 2, "save_strategy": "no"}
    make_trainer(folder, model, tokenizer, **shared | options).train()
    return torch.cat([weight.flatten() for weight in model.parameters()])


@pytest.mark.filterwarnings("error::tree_tasks.errors.InputWarning")
@pytest.mark.parametrize(
    ("shared", "changes"), CHANGE_WEIGHTS, ids=[next(iter(row[1])) for row in CHANGE_WEIGHTS]
)
def test_settings_that_change_what_is_learned(tmp_path, shared, changes):
    usual = weights_after(tmp_path, **shared)
    assert torch.equal(usual, weights_after(tmp_path, **shared))
    assert [
        name
        for name in changes
        if torch.equal(usual, weights_after(tmp_path, **shared | {name: changes[name]}))
    ] == []


def test_settings_with_no_effect_are_named_and_unsupported_ones_refused(tmp_path):
    with warnings.catch_warnings(record=True, action="always") as warned:
        make_trainer(tmp_path, *random_agent(), **GET_A_WARNING)
    assert sorted(
        str(warning.message).split()[0] for warning in warned if warning.category is InputWarning
    ) == sorted(GET_A_WARNING)
    for name, value in REFUSED.items():
        with pytest.raises(InputError):
            make_trainer(tmp_path, *random_agent(), **{name: value})


def test_the_settings_that_are_fixed_reach_trl(tmp_path):
    args = make_trainer(tmp_path, *random_agent()).args
    assert (args.num_generations, args.disable_dropout, args.dataloader_pin_memory) == (1, True, False)
    with pytest.raises(TypeError, match="num_generations"):
        PPOConfig(num_generations=4)


def test_every_other_setting_is_read_by_the_library_that_it_belongs_to(tmp_path, monkeypatch):
    """These steer logs, checkpoints and hardware, in code of transformers and TRL that we do not replace."""
    read, names = set(), {spec.name for spec in fields(PPOConfig)}

    def noting(self, name):
        caller = sys._getframe(1).f_code
        in_library = caller.co_filename.split("site-packages")[-1].startswith(("/transformers", "/trl"))
        if name in names and in_library and caller.co_name not in ("to_dict", "<dictcomp>"):
            read.add(name)
        return object.__getattribute__(self, name)

    monkeypatch.setattr(PPOConfig, "__getattribute__", noting, raising=False)
    weights_after(tmp_path, save_strategy="steps", logging_steps=1)
    make_trainer(
        tmp_path,
        *random_agent(hidden_size=16, mlp_size=8, name_size=8, max_positions=96),
        depths=[1],
        max_steps=8,
    ).train(str(tmp_path / "checkpoint-4"))
    covered = {name for _, changes in CHANGE_WEIGHTS for name in changes} | {
        *GET_A_WARNING,
        *REFUSED,
        *CHECKPOINTING,
        *LEFT_TO_TRL,
    }
    assert {*SUPPORTED, *PPOOptions.__annotations__} - covered - read == set()


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("small", [True, False])
def test_checkpointing_by_either_name_runs_a_block_again(tiny_lm, tmp_path, small):
    def passes(**options):
        model, tokenizer = random_agent() if small else load_model(tiny_lm("gpt2"))[:2]
        seen, mlp = [], model.transformer.h[0].mlp
        mlp.register_forward_pre_hook(lambda *_: seen.append(torch.is_grad_enabled()))
        make_trainer(
            tmp_path,
            model,
            tokenizer,
            max_steps=1,
            per_device_train_batch_size=1,
            save_strategy="no",
            **options,
        ).train()
        return sum(seen)

    assert [passes(**{name: True}) for name in CHECKPOINTING] == [2 * passes()] * 2


@pytest.fixture(scope="module")
def bundled():
    return load_model("bundled")


@pytest.mark.parametrize(
    "options",
    [{}, {"loss_type": "grpo", "beta": 0.1}, {"reinforce": True}, {"top_entropy_quantile": 0.4}],
    ids=str,
)
def test_a_steps_gradient_does_not_depend_on_how_it_is_split(bundled, tmp_path, monkeypatch, options):
    monkeypatch.setattr("tests.support.gradients.load_model", lambda _: copy.deepcopy(bundled))
    whole = first_gradient(tmp_path, 4, 1, **options)
    for size, parts in ((2, 2), (1, 4)):
        assert (first_gradient(tmp_path, size, parts, **options) - whole).norm() < 1e-4 * whole.norm()


@pytest.mark.filterwarnings("error::tree_tasks.errors.InputWarning")
def test_the_command_keeps_a_setting_that_acts():
    chosen = {"exploration_coef": 0.0, "later_exploration_coef": 0.15, "exploration_fraction": 0.9}
    chosen |= {"entropy_coef": 0.0, "final_entropy_coef": 5.0}
    assert build_settings(chosen).recipe.items() >= chosen.items()
    assert build_settings({"gradient_checkpointing": True}).recipe["activation_checkpointing"]


def test_the_recipe_and_not_accelerate_decides_the_precision(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "bf16")
    with pytest.warns(InputWarning, match="give --bf16"):
        assert make_trainer(tmp_path, *random_agent()).accelerator.mixed_precision == "no"


def test_a_machine_with_several_gpus(monkeypatch):
    """transformers would put the model on all of them, and multiply the batch by their number."""
    set_up = GRPOConfig.__post_init__

    def finding_two(config):
        set_up(config)
        config._n_gpu = 2

    monkeypatch.setattr(GRPOConfig, "__post_init__", finding_two)
    assert GRPOConfig(use_cpu=True, bf16=False, per_device_train_batch_size=64).train_batch_size == 128
    assert (PPOConfig().n_gpu, PPOConfig().train_batch_size) == (1, 64)
