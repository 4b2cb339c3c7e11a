"""`PPOConfig`, which joins our settings to TRL's, and which settings are refused or have no effect."""

import fnmatch
import os
import re
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env
from transformers.integrations import get_reporting_integration_callbacks
from trl import GRPOConfig, ModelConfig

from training.options import ModelRecipe, PPOOptions, RunOptions, Values, check_limits, defaults_of
from training.tasks import Stage, TreeKind
from tree_tasks import InputError, TaskFamily
from tree_tasks.cli.flags import check_values
from tree_tasks.errors import library_errors, require_at_least, warn
from tree_tasks.game.memory import ALL, Memory
from tree_tasks.sources.records import require_listed

MINIBATCH_EPISODES = 64

# TRL's settings that would change how moves are sampled, or break our rollouts or checkpoints.
REFUSED = (
    "top_k top_p min_p repetition_penalty generation_kwargs cache_implementation use_vllm "
    "use_transformers_continuous_batching max_completion_length max_tool_calling_iterations log_completions "
    "mask_truncated_completions scale_rewards sync_ref_model cast_lm_head_to_fp32 use_liger_kernel "
    "neftune_noise_alpha model_init_kwargs eval_strategy eval_on_start load_best_model_at_end "
    "save_only_model ignore_data_skip fsdp deepspeed use_adaptive_entropy enable_jit_checkpoint "
    "num_train_epochs"
).split()
# Those that work as in TRL. Any other has no effect, and gets a warning.
SUPPORTED = (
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
    "reward_weights chat_template_kwargs"
).split()
# The imitation baseline hands these to `SFTTrainer`, reads the next ones itself, and ignores the rest.
SFT_SETTINGS = (
    "seed max_steps per_device_train_batch_size gradient_accumulation_steps learning_rate lr_scheduler_type "
    "lr_scheduler_kwargs warmup_steps optim weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm "
    "logging_steps use_cpu bf16"
).split()
_IMITATION_SETTINGS = (
    "output_dir k depths stages shape branch_probability goal_prior name_pool attention_lr_scale "
    "head_lr_scale temperature push_to_hub hub_model_id hub_token hub_private_repo hub_revision"
).split()


def process_count() -> int:
    """Return how many processes the launcher has started. It is known before accelerate is set up."""
    return int(os.environ.get("WORLD_SIZE", 1))


@dataclass
class PPOConfig(PPOOptions, GRPOConfig):
    """`GRPOConfig` plus a critic, a task and a curriculum."""

    # These three of TRL's are fixed, and so are no settings here.
    num_generations: int = field(default=1, init=False)  # The critic is the baseline, not a group of games.
    disable_dropout: bool = field(default=True, init=False)  # Sampling and the loss use one distribution.
    dataloader_pin_memory: bool = field(default=False, init=False)  # Episodes come from rollouts.

    def __post_init__(self: Any) -> None:
        """Check the settings, and fill in the stages, batch sizes, decay of the rate, device and precision.

        It refuses values out of range and TRL's options that PPO does not support. A process uses one GPU at
        most.
        """
        self.activation_checkpointing = self.activation_checkpointing or bool(self.gradient_checkpointing)
        self.chosen = set(changed_from_defaults(vars(self), PPOConfig))
        """The settings that were given another value than their default."""
        self._check_values()
        self._settle_stages()
        self.memory = str(Memory.of(self.memory))
        if self.memory != ALL:
            self.context_actions = None
        if not self.per_device_train_batch_size:
            self.per_device_train_batch_size = max(MINIBATCH_EPISODES // process_count(), 1)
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

        precision = "bf16" if self.bf16 else "no"
        if self.fp16:
            precision = "fp16"
        if self.mixed_precision != precision:
            warn(f"accelerate's mixed_precision has no effect here; give --{self.mixed_precision} for that.")
        self.mixed_precision = precision
        self._n_gpu = min(self.n_gpu, 1)  # A process uses one GPU, however many it sees.
        with library_errors("report_to"):
            for reporter in get_reporting_integration_callbacks(self.report_to):
                reporter()  # It raises if its library is missing.
        check_limits(vars(self) | {"name_pool": None})  # That limit depends on the model.
        if self.steps_per_generation % self.gradient_accumulation_steps:
            raise InputError("steps_per_generation must be a multiple of gradient_accumulation_steps.")

    def _check_values(self) -> None:
        """Refuse settings that are not supported, and values that are out of range."""
        for name in REFUSED:
            if name in self.chosen:
                raise InputError(f"{name} is a TRL option that PPOTrainer does not support; leave it out.")
        for name in ("DEEPSPEED", "FSDP", "MEGATRON_LM"):
            if parse_flag_from_env(f"ACCELERATE_USE_{name}"):
                raise InputError(
                    f"accelerate is set up for {name}, which PPOTrainer does not support; use DDP."
                )
        check_values(self)
        require_at_least(0, beta=self.beta, epsilon=self.epsilon)
        require_at_least(1e-3, temperature=self.temperature)
        counts = "num_iterations steps_per_generation generation_batch_size gradient_accumulation_steps"
        require_at_least(1, **{name: getattr(self, name) for name in counts.split()})

    def _settle_stages(self) -> None:
        """Set `depths` to the depth of each stage's deepest trees, and `thresholds` to one for each stage.

        The default threshold is 0.85. It refuses no stages at all, and lists that do not match their number.
        """
        self.depths = [max(kind.depth for kind in stage.trees) for stage in self.mixtures]
        count = len(self.depths)
        if not count:
            raise InputError("depths is empty; give the depth of at least one stage.")
        thresholds = self.thresholds or [0.85]
        if len(thresholds) not in (1, count):
            raise InputError(
                f"thresholds has {len(thresholds)} entries for {count} depths; give one, or one a stage."
            )
        self.thresholds = thresholds * count if len(thresholds) == 1 else thresholds
        if self.stage_episodes and len(self.stage_episodes) != count:
            raise InputError(f"stage_episodes needs an entry for each of the {count} stages.")

    def warn_of_unused(self, **facts: object) -> None:
        """Warn of each chosen setting that has no effect.

        `facts` are what only the trainer knows: `from_scratch`, `format`, `tasks` and `use_peft`.
        """
        for name, reason in unused_settings(vars(self) | facts).items():
            if name in self.chosen:
                warn(f"{name} has no effect {reason}.")

    @property
    def mixtures(self) -> list[Stage]:
        """The stages of the curriculum, from `stages` or else from `depths`."""
        return [Stage.parse(str(text)) for text in self.stages or self.depths]

    @property
    def tree_kinds(self) -> list[TreeKind]:
        """Each depth and shape that some stage draws, once."""
        return list(dict.fromkeys(kind for stage in self.mixtures for kind in stage.trees))

    @property
    def trained_depths(self) -> set[int]:
        """The depths of all trees that some stage draws."""
        return {kind.depth for kind in self.tree_kinds}

    @property
    def steps_per_rollout(self) -> int:
        """How many optimizer steps are taken on each rollout."""
        return int(self.steps_per_generation * self.num_iterations // self.gradient_accumulation_steps)

    def family(self, depth: int, shape: str | None = None) -> TaskFamily:
        """Return this run's family of drawn trees at a depth, in its own shape unless another is given.

        It refuses a family whose trees are too large to list.
        """
        family = TaskFamily(
            depth, self.k, shape or self.shape, self.goal_prior, self.branch_probability, self.name_pool
        )
        require_listed(family)
        return family


GROUPS = (PPOConfig, ModelRecipe, ModelConfig, RunOptions)
"""The dataclasses that hold all settings of `tree-tasks train`."""
DEFAULTS = defaults_of(*GROUPS)
IGNORED = defaults_of(PPOConfig).keys() - {*REFUSED, *SUPPORTED, *defaults_of(PPOOptions)}


def changed_from_defaults(values: Values, *groups: type) -> Values:
    """Return those `values` that are settings of these dataclasses, and differ from their defaults."""
    return {name: values[name] for name, default in defaults_of(*groups).items() if values[name] != default}


def unused_settings(values: Values) -> dict[str, str]:
    """Return each setting that has no effect in a run with these values, and the reason.

    Such a setting gets a warning if the user chose it, and stays out of recipes and cards. Where one of
    TRL's own flags depends on another, that is left to TRL. `values` also has `from_scratch`, which says
    that the model is one of ours, and it may have `on_hub` and `in_command`.
    """
    run = SimpleNamespace(**DEFAULTS | {"on_hub": False, "in_command": False} | values)
    is_paper = run.architecture == "paper"
    cases = [  # Whether it holds, the reason, and the settings, in whose names `*` stands for any text.
        # Tasks and stages.
        (run.tasks, "with tasks", "shape branch_probability goal_prior"),
        (not run.tasks, "without tasks", "cut queries dataset_*"),
        (not re.search("full|ragged", f"{run.shape} {run.stages}"), "on perfect trees", "branch_probability"),
        (run.stage_episodes, "with stage_episodes", "thresholds"),
        (len(run.stages or run.depths) == 1, "with a single stage", "frozen_later later_exploration_coef"),
        (run.memory != ALL, "under a limited memory", "context_actions"),
        (not Memory.of(run.memory).limit, "unless memory is last:N or own:N", "draw_memory"),
        # The loss.
        (not run.final_lam, "without final_lam", "lam_fraction"),
        (run.reinforce, "with reinforce", "advantage_std_floor loss_type"),
        (not (run.exploration_coef or run.later_exploration_coef), "without a bonus", "exploration_fraction"),
        # The small model.
        (run.from_scratch, "on the small model", "train_embeddings train_layers single_tokens keep_layers"),
        (not run.base_steps, "without base_steps", "base_l* base_weight_decay base_[en]* base_s[ah]*"),
        (
            is_paper,
            "on the paper's model",
            "hidden_size num_layers num_heads mlp_size name_size max_positions base_*",
        ),
        (not is_paper, "unless architecture is paper", "train_up_row"),
        (
            run.architecture != "gpt_neo",
            "unless architecture is gpt_neo",
            "window copy_init learned_positions",
        ),
        # Pretrained models.
        (not run.from_scratch, "on a pretrained model", "attention_lr_scale"),
        (not run.model_name_or_path, "without model_name_or_path", "attn_implementation trust_remote_code"),
        (not run.on_hub, "unless model_name_or_path is on the Hub", "model_revision"),
        (run.use_peft, "with use_peft", "train_layers"),
        (not run.use_peft, "without use_peft", "lora_* use_rslora use_dora"),
        (True, "here: dropout is always off, and nothing is quantized", "lora_dropout *bnb*"),
        # Chat models.
        (not run.call_steps, "without call_steps", "call_layers"),
        (not run.recall_steps, "without recall_steps", "recall_layers recall_tokens switches"),
        (not (run.call_steps or run.recall_steps), "without call_steps or recall_steps", "warm_up_seed"),
        (
            run.format != "chat",
            "unless format is chat",
            "max_new_tokens decisions_only syntax_coef chat_template_kwargs call_* recall_* warm_up_seed "
            "switches",
        ),
        # The end of a run.
        (not (run.eval_episodes or run.analyze), "without eval_episodes or analyze", "eval_depths"),
        (not run.push_to_hub, "without push_to_hub", "hub_model_id hub_token hub_private_repo hub_revision"),
        (run.in_command, "in this command", "reward_weights disable_tqdm"),
        (not run.in_command, "in PPOConfig; give it to train()", "resume_from_checkpoint"),
    ]
    reasons = {
        name: reason
        for holds, reason, patterns in cases
        if holds
        for pattern in patterns.split()
        for name in fnmatch.filter(DEFAULTS, pattern)
    }
    reasons |= dict.fromkeys(IGNORED, "in PPOTrainer")
    if run.imitation:
        of_ppo_alone = defaults_of(PPOConfig).keys() - {*SFT_SETTINGS, *_IMITATION_SETTINGS}
        reasons |= dict.fromkeys(of_ppo_alone, "with imitation")
    return reasons
