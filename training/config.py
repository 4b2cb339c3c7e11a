"""`PPOConfig`: our settings joined to TRL's, and which of TRL's have an effect here."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env
from transformers.integrations import get_reporting_integration_callbacks
from trl import GRPOConfig, ModelConfig

from agents.families.config import FORMATS
from training.conditions import (
    NoEffect,
    Values,
    always,
    check_ranges,
    defaults_of,
    idle_settings,
    unless,
    with_,
    without,
)
from training.options import LIMITS, PPOOptions, check_limits
from training.stages import Stage, stages_of
from tree_tasks.errors import (
    InputError,
    first_line,
    require_at_least,
    require_at_most,
    require_one_of,
    warn,
)
from tree_tasks.game.tasks import RAGGED, TaskFamily
from tree_tasks.sources.benchmark import FIND
from tree_tasks.sources.cuts import Cut

MINIBATCH_EPISODES = 64

# GRPOConfig options that our rollouts and checkpoints would silently ignore or be broken by.
UNSUPPORTED = (
    "top_k top_p min_p repetition_penalty generation_kwargs cache_implementation use_vllm "
    "use_transformers_continuous_batching max_completion_length "
    "max_tool_calling_iterations log_completions mask_truncated_completions scale_rewards "
    "sync_ref_model cast_lm_head_to_fp32 use_liger_kernel neftune_noise_alpha model_init_kwargs "
    "eval_strategy eval_on_start load_best_model_at_end save_only_model ignore_data_skip fsdp deepspeed "
    "use_adaptive_entropy enable_jit_checkpoint num_train_epochs num_generations disable_dropout"
).split()
# Those that work as in TRL. Any other is accepted with a warning.
SUPPORTED = frozenset(
    "lr_scheduler_kwargs warmup_steps optim optim_args optim_target_modules weight_decay adam_beta1 "
    "adam_epsilon gradient_accumulation_steps max_grad_norm fp16 tf32 activation_checkpointing_kwargs "
    "gradient_checkpointing gradient_checkpointing_kwargs torch_compile torch_compile_backend "
    "torch_compile_mode torch_empty_cache_steps logging_strategy logging_first_step log_on_each_node "
    "logging_nan_inf_filter log_level log_level_replica disable_tqdm report_to run_name project "
    "trackio_space_id trackio_bucket_id trackio_static_space_id save_strategy push_to_hub hub_token "
    "hub_private_repo hub_model_id hub_revision restore_callback_states_from_checkpoint full_determinism "
    "use_cpu accelerator_config ddp_bucket_cap_mb ddp_static_graph ddp_backend ddp_timeout debug "
    "skip_memory_metrics resume_from_checkpoint local_rank trust_remote_code generation_batch_size "
    "steps_per_generation temperature beta num_iterations epsilon epsilon_high delta "
    "importance_sampling_level top_entropy_quantile off_policy_mask_threshold use_bias_correction_kl "
    "reward_weights chat_template_kwargs".split()
)
IGNORED = {spec.name for spec in fields(GRPOConfig) if spec.init}.difference(
    UNSUPPORTED, SUPPORTED, PPOOptions.__annotations__
)
# The imitation baseline hands these to `SFTTrainer`, and also reads those below.
IMITATION_USES = (
    "seed max_steps per_device_train_batch_size gradient_accumulation_steps learning_rate lr_scheduler_type "
    "lr_scheduler_kwargs warmup_steps optim weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm "
    "logging_steps use_cpu bf16"
).split()
_IMITATION_READS = (
    "output_dir k depths stages shape branch_probability goal_prior name_pool attention_lr_scale "
    "head_lr_scale temperature push_to_hub hub_model_id hub_token hub_private_repo hub_revision"
).split()


def trl_conditions() -> dict[str, list[NoEffect]]:
    """When TRL's settings have no effect here. Ours say so themselves, in options.py."""
    model, trainer = ([spec.name for spec in fields(group)] for group in (ModelConfig, PPOConfig))
    groups = {
        with_("imitation"): set(trainer) - {*IMITATION_USES, *_IMITATION_READS},
        always("in PPOTrainer"): IGNORED,
        without("use_peft"): [name for name in model if "lora" in name or "dora" in name],
        always("here: dropout is always off"): ["lora_dropout"],
        always("without quantization"): [name for name in model if "bnb" in name],
        without("model_name_or_path"): ["attn_implementation", "trust_remote_code"],
        NoEffect("unless model_name_or_path is on the Hub", lambda values: not values["on_hub"]): [
            "model_revision"
        ],
        without("push_to_hub"): ["hub_model_id", "hub_token", "hub_private_repo", "hub_revision"],
        without("reward_funcs"): ["reward_weights"],
        unless("format", "chat"): ["chat_template_kwargs"],
        without("activation_checkpointing", "gradient_checkpointing"): [
            "activation_checkpointing_kwargs",
            "gradient_checkpointing_kwargs",
        ],
        NoEffect("in a single process", lambda _: int(os.environ.get("WORLD_SIZE", 1)) == 1): [
            *(name for name in trainer if name.startswith("ddp_")),
            *("local_rank", "log_level_replica", "log_on_each_node"),
        ],
        NoEffect("without report_to", lambda values: values["report_to"] in ("none", ["none"], [], None)): [
            *("run_name", "project"),
            *(name for name in trainer if name.startswith("trackio_")),
        ],
        NoEffect(
            "with this optimizer", lambda values: not re.search("galore|apollo", str(values["optim"]))
        ): ["optim_target_modules"],
        NoEffect("in PPOConfig; give it to train()", lambda values: "analyze" not in values): [
            "resume_from_checkpoint"
        ],
        NoEffect("on a model that is loaded already", lambda values: "analyze" not in values): [
            "trust_remote_code"
        ],
        NoEffect("with a constant rate", lambda values: values["lr_scheduler_type"] == "constant"): [
            "warmup_steps"
        ],
        without("beta"): ["use_bias_correction_kl"],
        NoEffect("on this command's progress bar", lambda values: "analyze" in values): ["disable_tqdm"],
    }
    return {name: [idle for idle, names in groups.items() if name in names] for name in (*model, *trainer)}


def idle_in(groups: Iterable[type], values: Values) -> dict[str, str]:
    """The settings of these dataclasses that have no effect in such a run, each with the reason."""
    return idle_settings((spec for group in groups for spec in fields(group)), trl_conditions(), values)


@dataclass
class PPOConfig(PPOOptions, GRPOConfig):
    """`GRPOConfig` plus a critic, a task and a curriculum."""

    def __post_init__(self: Any) -> None:
        self.activation_checkpointing = self.activation_checkpointing or bool(self.gradient_checkpointing)
        self.chosen = {
            name for name, default in defaults_of(PPOConfig).items() if getattr(self, name) != default
        }
        """The settings that were given another value than their default."""
        self._validate()
        if not self.per_device_train_batch_size:
            self.per_device_train_batch_size = max(
                MINIBATCH_EPISODES // int(os.environ.get("WORLD_SIZE", 1)), 1
            )
        if self.steps_per_generation is None and self.generation_batch_size is None:
            self.steps_per_generation = 4 * self.gradient_accumulation_steps
        if self.lr_scheduler_type == "warmup_stable_decay" and not self.lr_scheduler_kwargs:
            self.lr_scheduler_kwargs = {"num_decay_steps": self.max_steps // 2, "decay_type": "linear"}
        self.use_cpu = self.use_cpu or not torch.accelerator.is_available()
        self.num_generations = 2  # GRPOConfig refuses 1. Nothing that we call reads it.
        try:
            super().__post_init__()
        except ValueError as error:
            raise InputError(str(error).replace("num_generations (2)", "2")) from None
        self.num_generations = 1
        precision = "fp16" if self.fp16 else "bf16" if self.bf16 else "no"
        if self.mixed_precision != precision:
            warn(f"accelerate's mixed_precision has no effect here; give --{self.mixed_precision} for that.")
        self.mixed_precision = precision
        try:
            for reporter in get_reporting_integration_callbacks(self.report_to):
                reporter()  # It raises if its library is missing.
        except (ValueError, RuntimeError, ImportError) as error:
            raise InputError(f"report_to: {first_line(error)}") from None
        self._n_gpu = min(self.n_gpu, 1)  # A process uses one GPU, however many it sees.
        require_at_most(LIMITS["generation_batch_size"], generation_batch_size=self.generation_batch_size)
        if self.steps_per_generation % self.gradient_accumulation_steps:
            raise InputError("steps_per_generation must be a multiple of gradient_accumulation_steps.")

    def _validate(self) -> None:
        for name in UNSUPPORTED:
            if name in self.chosen:
                raise InputError(f"{name} is a TRL option that PPOTrainer does not support; leave it out.")
        if chosen := [
            name
            for name in ("DEEPSPEED", "FSDP", "MEGATRON_LM")
            if parse_flag_from_env(f"ACCELERATE_USE_{name}")
        ]:
            raise InputError(
                f"accelerate is set up for {chosen[0]}, which PPOTrainer does not support; use DDP."
            )
        for name in sorted(IGNORED & self.chosen):
            warn(f"{name} is a TRL option that has no effect in PPOTrainer.")
        check_limits(vars(self) | {"name_pool": None})
        check_ranges(self)
        for name in ("adam_beta1", "adam_beta2"):
            if not 0 <= getattr(self, name) < 1:
                raise InputError(f"{name} is {getattr(self, name)}; it must be at least 0, and below 1.")
        if not (mixtures := self.mixtures):
            raise InputError("depths is empty; give the depth of at least one stage.")
        self.depths = [stage.depth for stage in mixtures]
        for depth, shape in {trees for stage in mixtures for trees in stage.trees}:
            if shape == FIND:
                require_at_most(3, **{"the depth of find in a stage": depth})
            elif self.shape != RAGGED and not self.cut:  # A user's tree may be larger than any that we draw.
                self.family(depth, shape)
        if self.cut:
            Cut.of(self.cut)
        thresholds = self.thresholds or [0.85]
        self.thresholds = thresholds * len(self.depths) if len(thresholds) == 1 else thresholds
        if len(self.thresholds) != len(self.depths):
            raise InputError(
                f"thresholds has {len(thresholds)} entries for {len(self.depths)} depths; give one, or one "
                "a stage."
            )
        if self.stage_episodes and len(self.stage_episodes) != len(self.depths):
            raise InputError(f"stage_episodes needs an entry for each of the {len(self.depths)} stages.")
        require_at_least(
            1,
            num_iterations=self.num_iterations,
            steps_per_generation=self.steps_per_generation,
            generation_batch_size=self.generation_batch_size,
            gradient_accumulation_steps=self.gradient_accumulation_steps,
        )
        require_at_least(1e-3, temperature=self.temperature)
        require_at_least(
            0,
            beta=self.beta,
            epsilon=self.epsilon,
            adam_epsilon=self.adam_epsilon,
            weight_decay=self.weight_decay,
        )
        require_one_of(FORMATS, format=self.format or FORMATS[0])
        require_one_of(("bnpo", "grpo"), loss_type=self.loss_type)

    @property
    def mixtures(self) -> list[Stage]:
        return stages_of(self.stages, self.depths)

    def family(self, depth: int, shape: str | None = None) -> TaskFamily:
        return TaskFamily(
            depth, self.k, shape or self.shape, self.goal_prior, self.branch_probability, self.name_pool
        )

    @property
    def steps_per_rollout(self) -> int:
        steps: int = self.steps_per_generation * self.num_iterations // self.gradient_accumulation_steps
        return steps
