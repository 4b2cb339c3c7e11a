"""The settings of a run. The defaults are the default recipe."""

import os
from dataclasses import dataclass, field, fields
from typing import Any

import torch
from transformers.integrations import get_reporting_integration_callbacks
from trl import GRPOConfig

from tree_tasks.errors import InputError, first_line, require_at_least, require_fraction, require_one_of
from tree_tasks.tasks import NAME_POOL, TaskFamily

MINIBATCH_EPISODES = 64

# GRPOConfig options that our rollouts and checkpoints would silently ignore or be broken by.
UNSUPPORTED = (
    "top_k top_p min_p repetition_penalty generation_kwargs cache_implementation use_vllm "
    "use_transformers_continuous_batching chat_template_kwargs max_completion_length "
    "max_tool_calling_iterations log_completions mask_truncated_completions reward_weights scale_rewards "
    "sync_ref_model cast_lm_head_to_fp32 use_liger_kernel neftune_noise_alpha model_init_kwargs "
    "eval_strategy eval_on_start load_best_model_at_end save_only_model ignore_data_skip fsdp deepspeed "
    "use_adaptive_entropy enable_jit_checkpoint num_train_epochs num_generations disable_dropout"
).split()


def option(default: Any, text: str) -> Any:
    if isinstance(default, list):
        return field(default_factory=default.copy, metadata={"help": text})
    return field(default=default, metadata={"help": text})


@dataclass
class PPOConfig(GRPOConfig):
    """`GRPOConfig` plus a critic, a task and a curriculum. docs/training.md lists the options."""

    k: int = option(3, "Children of every inner node.")
    depths: list[int] = option([1, 2], "The tree depth of each stage.")
    thresholds: list[float] | None = option(
        None, "Running success that passes each stage: one value, or one a stage. Default 0.85."
    )
    shape: str = option("perfect", "Training trees: perfect, or full (irregular).")
    branch_probability: float = option(0.7, "In full trees, the chance that a node has children.")
    goal_prior: list[float] | None = option(None, "The chance that the goal lies under each child.")
    name_pool: int = option(NAME_POOL, "How many node names there are.")

    gamma: float = option(1.0, "The discount per action.")
    lam: float = option(0.5, "GAE's lambda.")
    vf_coef: float = option(1.0, "The weight of the value loss, which is half the squared error.")
    advantage_std_floor: float = option(0.2, "Advantages are divided by at least this.")
    exploration_coef: float = option(0.02, "A bonus on the mean log-probability of all actions.")
    exploration_fraction: float = option(0.4, "The part of the run over which that bonus falls to zero.")
    attention_lr_scale: float = option(
        0.03, "The relative learning rate of what decides where the small model's heads look."
    )
    train_embeddings: bool = option(
        False, "Also train a pretrained model's token embeddings and output layer."
    )

    output_dir: str = option("runs/default", "The run folder.")
    seed: int = option(0, "Fixes the weights, tasks and samples.")
    max_steps: int = option(2000, "Optimizer steps. By default a rollout of 256 episodes gives four.")
    per_device_train_batch_size: int = option(
        0, "Episodes a minibatch in each process. Default: 64 over all processes."
    )
    learning_rate: float = option(1e-3, "The peak learning rate.")
    lr_scheduler_type: str = option(
        "warmup_stable_decay", "By default constant, then falling over the second half."
    )
    adam_beta2: float = option(0.98, "AdamW's second beta.")
    entropy_coef: float = option(0.04, "A constant bonus on the entropy over actions.")
    loss_type: str = option("bnpo", "TRL's name for the clipped loss averaged over a minibatch's actions.")
    logging_steps: float = option(20, "Steps between logged metrics.")
    save_steps: float = option(200, "Steps between checkpoints, rounded up to the end of a rollout.")
    save_total_limit: int | None = option(2, "How many checkpoints to keep.")
    bf16: bool | None = option(False, "Mixed precision in bfloat16.")
    activation_checkpointing: bool | None = option(False, "Trade time for memory in the update.")
    ddp_find_unused_parameters: bool | None = option(False, "Passed to DistributedDataParallel.")
    ddp_broadcast_buffers: bool | None = option(False, "Off: GPT-Neo's constant masks are 64 MiB a layer.")
    dataloader_pin_memory: bool = option(False, "Unused: episodes come from rollouts.")
    disable_dropout: bool = option(True, "Always on: sampling and the loss must use one distribution.")
    num_generations: int = option(1, "Always 1: the critic is the baseline.")

    def __post_init__(self: Any) -> None:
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
        try:
            for reporter in get_reporting_integration_callbacks(self.report_to):
                reporter()  # It raises if its library is missing.
        except (ValueError, RuntimeError, ImportError) as error:
            raise InputError(f"report_to: {first_line(error)}") from None
        if self.n_gpu > 1:
            raise InputError(
                "one process sees several GPUs; use accelerate launch, or set CUDA_VISIBLE_DEVICES."
            )
        if self.steps_per_generation % self.gradient_accumulation_steps:
            raise InputError("steps_per_generation must be a multiple of gradient_accumulation_steps.")

    def _validate(self) -> None:
        defaults = {spec.name: spec.default for spec in fields(self)}
        for name in UNSUPPORTED:
            if getattr(self, name) != defaults[name]:
                raise InputError(f"{name} is a TRL option that PPOTrainer does not support; leave it out.")
        if not self.depths:
            raise InputError("depths is empty; give the depth of at least one stage.")
        for depth in self.depths:
            self.family(depth)
        thresholds = self.thresholds or [0.85]
        self.thresholds = thresholds * len(self.depths) if len(thresholds) == 1 else thresholds
        if len(self.thresholds) != len(self.depths):
            raise InputError(
                f"thresholds has {len(thresholds)} entries for {len(self.depths)} depths; give one, or one "
                "a stage."
            )
        for threshold in thresholds:
            require_fraction(thresholds=threshold)
        require_fraction(gamma=self.gamma, lam=self.lam, exploration_fraction=self.exploration_fraction)
        require_at_least(
            1,
            max_steps=self.max_steps,
            num_iterations=self.num_iterations,
            steps_per_generation=self.steps_per_generation,
            generation_batch_size=self.generation_batch_size,
            gradient_accumulation_steps=self.gradient_accumulation_steps,
        )
        require_at_least(1e-3, temperature=self.temperature)
        require_at_least(
            0,
            seed=self.seed,
            learning_rate=self.learning_rate,
            vf_coef=self.vf_coef,
            beta=self.beta,
            advantage_std_floor=self.advantage_std_floor,
            exploration_coef=self.exploration_coef,
            attention_lr_scale=self.attention_lr_scale,
            entropy_coef=self.entropy_coef,
            epsilon=self.epsilon,
            per_device_train_batch_size=self.per_device_train_batch_size,
        )
        if self.seed >= 2**31:
            raise InputError(f"seed is {self.seed}; it must be below 2**31.")
        require_one_of(("bnpo", "grpo"), loss_type=self.loss_type)

    def family(self, depth: int) -> TaskFamily:
        return TaskFamily(depth, self.k, self.shape, self.goal_prior, self.branch_probability, self.name_pool)

    @property
    def steps_per_rollout(self) -> int:
        steps: int = self.steps_per_generation * self.num_iterations // self.gradient_accumulation_steps
        return steps


@dataclass
class ModelRecipe:
    """The small model and its recall base. Unused with `--model_name_or_path`."""

    architecture: str = option(
        "gpt_neo", "gpt_neo (a local first layer, no positions) or gpt2 (learned positions)."
    )
    hidden_size: int = option(64, "The model's width.")
    num_layers: int = option(2, "Transformer layers.")
    num_heads: int = option(2, "Attention heads a layer.")
    mlp_size: int = option(64, "The width of each MLP.")
    name_size: int = option(24, "Embedding dimensions in which names differ.")
    copy_init: bool = option(True, "Start GPT-Neo's first attention layer as a copy of what it attends to.")
    max_positions: int = option(8192, "The context, in tokens. An action takes three.")
    base_steps: int = option(2000, "Steps of recall training before PPO; 0 starts from random weights.")
    base_lengths: list[int] = option(
        [8, 48, 256, 768, 1024], "Triples a sequence, in equal phases of recall training."
    )
    base_weight_decay: float = option(0.1, "Weight decay on the matrices in recall training.")
    base_echo: float = option(0.25, "The weight of echoing the word before each name in recall training.")
    base_sharpening: float = option(
        2.0, "Multiplies attention scores above the first layer, after recall training."
    )
    base_learning_rate: float = option(4e-3, "The peak learning rate of recall training.")

    def __post_init__(self) -> None:
        require_one_of(("gpt_neo", "gpt2"), architecture=self.architecture)
        require_at_least(
            1,
            num_layers=self.num_layers,
            num_heads=self.num_heads,
            mlp_size=self.mlp_size,
            base_lengths=min(self.base_lengths, default=0),
        )
        require_at_least(16, hidden_size=self.hidden_size, max_positions=self.max_positions)
        require_at_least(4, name_size=self.name_size)
        require_at_least(
            0,
            base_echo=self.base_echo,
            base_sharpening=self.base_sharpening,
            base_weight_decay=self.base_weight_decay,
            base_steps=self.base_steps,
            base_learning_rate=self.base_learning_rate,
        )
        if self.hidden_size % self.num_heads:
            raise InputError(
                f"hidden_size {self.hidden_size} must be a multiple of num_heads {self.num_heads}."
            )
        if self.name_size > self.hidden_size - self.hidden_size // 4:
            raise InputError(
                f"name_size {self.name_size} must be at most three quarters of hidden_size "
                f"{self.hidden_size}."
            )
        if self.max_positions > 32768:
            raise InputError("max_positions is limited to 32,768: each layer keeps a mask of its square.")
        if self.base_steps and 3 * max(self.base_lengths) + 1 > self.max_positions:
            raise InputError(
                f"base_lengths of {max(self.base_lengths)} triples do not fit in a context of "
                f"{self.max_positions}; raise max_positions or lower base_lengths."
            )
