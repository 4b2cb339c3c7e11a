"""Our own settings and their defaults, which are the default recipe. Imports no torch.

A stored recipe lacks the settings that came after it, so a new setting's default must change nothing.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from training.conditions import (
    FRACTION,
    NOT_NEGATIVE,
    POSITIVE,
    NoEffect,
    Range,
    always,
    check_ranges,
    option,
    unless,
    with_,
    without,
)
from tree_tasks.errors import InputError, require_at_most, require_one_of
from tree_tasks.game.tasks import MAX_NODES, NAME_POOL
from tree_tasks.sources.benchmark import MAX_TASKS

LIMITS = {
    "name_pool": MAX_NODES,
    "hidden_size": 4096,
    "mlp_size": 16_384,
    "num_layers": 96,
    "max_positions": 32_768,
    "per_device_train_batch_size": 100_000,
    "generation_batch_size": 1_000_000,
    "steps_per_generation": 10_000,
    "gradient_accumulation_steps": 10_000,
    "lora_r": 4096,
    "eval_episodes": MAX_TASKS,
    "threads": 1024,
}
MAX_MODEL_BYTES = 8 * 10**9


def check_limits(values: Mapping[str, Any]) -> None:
    keeps_vocabulary = values.get("model_name_or_path") and not values.get("single_tokens")
    for name, limit in LIMITS.items():
        if name != "name_pool" or not keeps_vocabulary:
            require_at_most(limit, **{name: values.get(name)})


ON_OURS = NoEffect("on the small model", lambda values: values["tiny"])
ON_PAPERS = NoEffect("on the paper's model", lambda values: values["architecture"] == "paper")
ON_PRETRAINED = NoEffect("on a pretrained model", lambda values: not values["tiny"])
ON_PERFECT_TREES = NoEffect(
    "on perfect trees", lambda values: not re.search("full|ragged", str([values["shape"], values["stages"]]))
)
WITH_ONE_STAGE = NoEffect(
    "with a single stage", lambda values: len(values["stages"] or values["depths"]) == 1
)
NOT_IN_A_CHAT = unless("format", "chat")
NO_BASE = (without("base_steps"), ON_PAPERS)


@dataclass
class PPOOptions:
    """What `PPOConfig` adds to TRL's settings, and those of TRL's that have another default here."""

    k: int = option(3, "Children of every inner node, or the most in a ragged tree.")
    depths: list[int] = option([1, 2], "The tree depth of each stage.")
    stages: list[str] | None = option(None, "In place of depths: mixtures such as 1:0.1+2:0.6+2full:0.3.")
    thresholds: list[float] | None = option(
        None,
        "Running success that passes each stage: one value, or one a stage. Default 0.85.",
        FRACTION,
        with_("stage_episodes"),
    )
    stage_episodes: list[int] | None = option(
        None, "In place of thresholds: each stage's length in episodes.", POSITIVE
    )
    frozen_later: list[str] | None = option(
        None, "Weights that train in the first stage only, by name.", WITH_ONE_STAGE
    )
    shape: str = option("perfect", "Training trees: perfect, full (irregular) or ragged.", with_("tasks"))
    branch_probability: float = option(
        0.7, "In irregular trees, the chance that a node has children.", with_("tasks"), ON_PERFECT_TREES
    )
    goal_prior: list[float] | None = option(
        None, "The chance that the goal lies under each child.", with_("tasks")
    )
    name_pool: int = option(NAME_POOL, "How many node names there are.")
    cut: list[int] | None = option(
        None, "Cut each of your tasks down to LEVELS SIBLINGS, anew each time.", without("tasks")
    )

    format: str | None = option(None, "compact, or chat: real tool calls. Default: the model's, or compact.")
    interface_shares: list[float] | None = option(
        None, "The share of episodes in each interface. Default: equal.", Range(0.001, 1)
    )
    max_new_tokens: int = option(64, "The longest reply in the chat format.", POSITIVE, NOT_IN_A_CHAT)
    decisions_only: bool = option(
        False, "Train on the tokens that decide a move, by a cheaper, approximate gradient.", NOT_IN_A_CHAT
    )

    initial_value: float = option(
        0.0, "The critic's first guess. Against a high one, a lost game stands out."
    )
    syntax_coef: float = option(
        0.0, "A loss on replies that are no call of their turn, legal or not.", NOT_NEGATIVE, NOT_IN_A_CHAT
    )

    gamma: float = option(1.0, "The discount per action.", FRACTION)
    lam: float = option(0.5, "GAE's lambda.", FRACTION)
    final_lam: float | None = option(None, "Move lambda to this, linearly over the run.", FRACTION)
    lam_fraction: float = option(
        1.0, "The part of the run over which lambda moves.", FRACTION, without("final_lam")
    )
    final_entropy_coef: float | None = option(
        None, "Move the entropy bonus to this, linearly over the run.", NOT_NEGATIVE
    )
    vf_coef: float = option(
        1.0, "The weight of the value loss, which is half the squared error.", NOT_NEGATIVE
    )
    detach_critic: bool = option(False, "Let the value loss train the critic's own layer, and not the model.")
    reinforce: bool = option(False, "Do not centre or scale advantages, and sum an episode's loss.")
    advantage_std_floor: float = option(
        0.2, "Advantages are divided by at least this.", NOT_NEGATIVE, with_("reinforce")
    )
    exploration_coef: float = option(
        0.02, "A bonus on the mean log-probability of all actions.", NOT_NEGATIVE
    )
    later_exploration_coef: float | None = option(
        None, "That bonus once the first stage is passed.", NOT_NEGATIVE, WITH_ONE_STAGE
    )
    exploration_fraction: float = option(
        0.4,
        "The part of the run over which the bonus falls to zero.",
        FRACTION,
        without("exploration_coef", "later_exploration_coef"),
    )
    attention_lr_scale: float = option(
        0.03,
        "The relative learning rate of what decides where the small model's heads look.",
        NOT_NEGATIVE,
        ON_PRETRAINED,
    )
    head_lr_scale: float = option(
        1.0, "The relative learning rate of the output layer and the critic.", NOT_NEGATIVE
    )
    train_embeddings: bool = option(
        False, "Also train a pretrained model's token embeddings and output layer.", ON_OURS
    )

    train_layers: int | None = option(
        None,
        "Train only this many of a pretrained model's top layers; 0 is all.",
        NOT_NEGATIVE,
        ON_OURS,
        with_("use_peft"),
    )
    context_actions: list[int] | None = option(
        None,
        "Let games share contexts of so many actions: one length a phase.",
        Range(0, 10_000),
    )

    output_dir: str = option("runs/default", "The run folder.")
    seed: int = option(0, "Fixes the weights, tasks and samples. Default 0.", Range(0, 2**31 - 1))
    max_steps: int = option(
        2000, "Optimizer steps. By default a rollout of 256 episodes gives four.", POSITIVE
    )
    per_device_train_batch_size: int = option(
        0, "Episodes a minibatch in each process. Default: 64 over all processes.", NOT_NEGATIVE
    )
    learning_rate: float = option(1e-3, "The peak learning rate.", NOT_NEGATIVE)
    lr_scheduler_type: str = option(
        "warmup_stable_decay", "By default constant, then falling over the second half."
    )
    adam_beta2: float = option(0.98, "AdamW's second beta.")
    entropy_coef: float = option(0.04, "A bonus on the entropy over actions.", NOT_NEGATIVE)
    loss_type: str = option(
        "bnpo", "TRL's name for the clipped loss averaged over a minibatch's actions.", with_("reinforce")
    )
    logging_steps: float = option(20, "Steps between logged metrics.")
    save_steps: float = option(
        200,
        "Steps between checkpoints, rounded up to the end of a rollout.",
        unless("save_strategy", "steps"),
    )
    save_total_limit: int | None = option(2, "How many checkpoints to keep.")
    bf16: bool | None = option(False, "Mixed precision in bfloat16.")
    activation_checkpointing: bool | None = option(False, "Trade time for memory in the update.")
    ddp_find_unused_parameters: bool | None = option(False, "Passed to DistributedDataParallel.")
    ddp_broadcast_buffers: bool | None = option(False, "Off: GPT-Neo's constant masks are 64 MiB a layer.")
    dataloader_pin_memory: bool = option(
        False, "Unused: episodes come from rollouts.", always("in PPOTrainer")
    )
    disable_dropout: bool = option(True, "Always on: sampling and the loss must use one distribution.")
    num_generations: int = option(1, "Always 1: the critic is the baseline.")


@dataclass
class ModelRecipe:
    """The small model and its recall base. Unused with `--model_name_or_path`."""

    architecture: str = option("gpt_neo", "gpt_neo (a local first layer), gpt2, or paper (two zeroed heads).")
    hidden_size: int = option(64, "The model's width.", Range(16), ON_PAPERS)
    num_layers: int = option(2, "Transformer layers.", POSITIVE, ON_PAPERS)
    num_heads: int = option(2, "Attention heads a layer.", POSITIVE, ON_PAPERS)
    mlp_size: int = option(64, "The width of each MLP.", POSITIVE, ON_PAPERS)
    name_size: int = option(24, "Embedding dimensions in which names differ.", Range(4), ON_PAPERS)
    copy_init: bool = option(
        True,
        "Start GPT-Neo's first attention layer as a copy of what it attends to.",
        unless("architecture", "gpt_neo"),
    )
    max_positions: int = option(8192, "The context, in tokens. An action takes three.", Range(16), ON_PAPERS)
    base_steps: int = option(
        2000, "Steps of recall training before PPO; 0 starts from random weights.", NOT_NEGATIVE, ON_PAPERS
    )
    base_lengths: list[int] = option(
        [8, 48, 256, 768, 1024], "Triples a sequence, in equal phases of recall training.", POSITIVE, *NO_BASE
    )
    base_weight_decay: float = option(
        0.1, "Weight decay on the matrices in recall training.", NOT_NEGATIVE, *NO_BASE
    )
    base_echo: float = option(
        0.25, "The weight of echoing the word before each name in recall training.", NOT_NEGATIVE, *NO_BASE
    )
    base_sharpening: float = option(
        2.0,
        "Multiplies attention scores above the first layer, after recall training.",
        NOT_NEGATIVE,
        *NO_BASE,
    )
    base_learning_rate: float = option(
        4e-3, "The peak learning rate of recall training.", NOT_NEGATIVE, *NO_BASE
    )
    learned_positions: bool = option(
        False, "Let GPT-Neo's position embeddings train, from zero.", unless("architecture", "gpt_neo")
    )
    train_up_row: bool = option(
        False, "Let the paper's model train P's row for up.", unless("architecture", "paper")
    )

    def __post_init__(self) -> None:
        require_one_of(("gpt_neo", "gpt2", "paper"), architecture=self.architecture)
        check_ranges(self)
        if not self.base_lengths:
            raise InputError("base_lengths is empty; give at least one length.")
        if self.hidden_size % self.num_heads:
            raise InputError(
                f"hidden_size {self.hidden_size} must be a multiple of num_heads {self.num_heads}."
            )
        if self.name_size > self.hidden_size - self.hidden_size // 4:
            raise InputError(
                f"name_size {self.name_size} must be at most three quarters of hidden_size "
                f"{self.hidden_size}."
            )
        check_limits(vars(self))
        weights = self.hidden_size * (4 * self.hidden_size + 2 * self.mlp_size)
        if (
            self.num_layers * (4 * weights + self.max_positions**2) > MAX_MODEL_BYTES
        ):  # A mask is that square.
            raise InputError(
                f"the model passes the limit of {MAX_MODEL_BYTES // 10**9} GB; lower num_layers, hidden_size "
                "or max_positions."
            )
        if self.base_steps and 3 * max(self.base_lengths) + 1 > self.max_positions:
            raise InputError(
                f"base_lengths of {max(self.base_lengths)} triples do not fit in a context of "
                f"{self.max_positions}; raise max_positions or lower base_lengths."
            )


@dataclass
class RunOptions:
    """What the command does around the trainer."""

    single_tokens: bool = option(
        False, "Give a pretrained model a vocabulary with one token a word.", ON_OURS
    )
    keep_layers: str = option(
        "all", "Its lowest layers to keep: a number, all, or auto (through its induction heads).", ON_OURS
    )
    call_steps: int = option(
        0, "Steps of warm-up on random calls, for a chat model that writes none.", NOT_NEGATIVE, NOT_IN_A_CHAT
    )
    call_layers: int | None = option(
        None,
        "The top layers that this trains. Default: train_layers.",
        POSITIVE,
        NOT_IN_A_CHAT,
        without("call_steps"),
    )
    recall_steps: int = option(
        0,
        "Steps of warm-up on recalling which calls followed a name, in random chats.",
        NOT_NEGATIVE,
        NOT_IN_A_CHAT,
    )
    recall_layers: int | None = option(
        None,
        "The top layers that this trains. Default: train_layers.",
        POSITIVE,
        NOT_IN_A_CHAT,
        without("recall_steps"),
    )
    recall_tokens: int = option(
        800,
        "About how many tokens the long chats of each such step have.",
        POSITIVE,
        NOT_IN_A_CHAT,
        without("recall_steps"),
    )
    warm_up_seed: int | None = option(
        None,
        "Fixes a chat model's warm-up. Default: seed.",
        NOT_NEGATIVE,
        NOT_IN_A_CHAT,
        without("call_steps", "recall_steps"),
    )
    imitation: bool = option(False, "The baseline: in place of PPO, SFTTrainer on games of DFS.")
    overwrite: bool = option(False, "Replace the run in output_dir.")
    tasks: str | None = option(
        None, "Train on the train split of a file, Python source, or a dataset's folder or Hub id."
    )
    queries: str | None = option(None, "A table of queries and goals in the tree of tasks.", without("tasks"))
    dataset_config: str | None = option(None, "The configuration of that dataset.", without("tasks"))
    dataset_revision: str | None = option(None, "The revision of that dataset.", without("tasks"))
    environment: str | None = option(None, "Train in a variant: FILE.py:CLASS. The file is run.")
    interface: list[str] | None = option(
        None, "How the game is shown: updown, files, varied or FILE.py:CLASS. Several are mixed."
    )
    eval_depths: list[int] | None = option(
        None,
        "Depths of the final evaluation. Default: those up to 5 that fit.",
        without("eval_episodes", "analyze"),
    )
    eval_episodes: int = option(500, "Episodes a depth in the final evaluation; 0 skips it.", NOT_NEGATIVE)
    analyze: bool = option(True, "End by looking for the search circuit.")
    threads: int | None = option(
        None, "CPU threads a process. Default: 1 for the small model, otherwise all.", POSITIVE
    )

    def __post_init__(self) -> None:
        check_ranges(self)
        if not re.fullmatch(r"all|auto|0*[1-9]\d{0,3}", self.keep_layers):
            raise InputError(f"keep_layers is {self.keep_layers!r}; give a number, all or auto.")
