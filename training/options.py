"""Our own training settings. Each field is a flag, a keyword and a key of recipes. Imports no torch.

Their defaults are the default recipe. A stored recipe lacks the settings that came after it, so a new
setting's default must change nothing.
"""

import re
from dataclasses import MISSING, dataclass, fields
from typing import Any

from tree_tasks.cli.flags import check_values, flag
from tree_tasks.errors import InputError, require_at_most
from tree_tasks.game.memory import ALL
from tree_tasks.game.tasks import MAX_NODES, NAME_POOL
from tree_tasks.sources.benchmark import MAX_TASKS

Values = dict[str, Any]
"""Settings by name. Most are TRL's, so their types are known only to the parser."""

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
"""The largest value of each size, ours or TRL's. A larger one is taken for a typing mistake."""
MAX_MODEL_BYTES = 8 * 10**9
NAME_WINDOW = 4
"""The narrowest window that reaches from a name to the one before: name, move, status, name."""


def check_limits(values: Values) -> None:
    """Refuse any size that is past its limit in `LIMITS`.

    `name_pool` has no limit for a pretrained model that keeps its own vocabulary.
    """
    keeps_vocabulary = values.get("model_name_or_path") and not values.get("single_tokens")
    for name, limit in LIMITS.items():
        if name != "name_pool" or not keeps_vocabulary:
            require_at_most(limit, **{name: values.get(name)})


def defaults_of(*groups: type) -> Values:
    """Return the default of every setting of these dataclasses."""
    return {
        spec.name: spec.default if spec.default_factory is MISSING else spec.default_factory()
        for group in groups
        for spec in fields(group)
        if spec.init
    }


@dataclass
class PPOOptions:
    """What `PPOConfig` adds to TRL's settings, and those of TRL's that have another default here."""

    k: int = flag(3, "Children of every inner node, or the most in a ragged tree.")
    depths: list[int] = flag([1, 2], "The tree depth of each stage.")
    stages: list[str] | None = flag(None, "In place of depths: mixtures such as 1:0.1+2:0.6+2full:0.3.")
    thresholds: list[float] | None = flag(
        None, "Running success that passes each stage: one value, or one a stage. Default 0.85.", 0, 1
    )
    stage_episodes: list[int] | None = flag(None, "In place of thresholds: each stage's episodes.", 1)
    frozen_later: list[str] | None = flag(None, "Weights that train in the first stage only, by name.")
    shape: str = flag("perfect", "Training trees: perfect, full (irregular) or ragged.")
    branch_probability: float = flag(0.7, "In irregular trees, the chance that a node has children.")
    goal_prior: list[float] | None = flag(None, "The chance that the goal lies under each child.")
    name_pool: int = flag(NAME_POOL, "How many node names there are.")
    cut: list[int] | None = flag(None, "Cut each of your tasks down to LEVELS SIBLINGS, anew each time.")
    memory: str = flag(ALL, "Which past turns are shown: all, last:N, folded, or own:N with forget().")
    draw_memory: bool = flag(False, "Draw each episode's limit, from k times its depth up to that N.")

    format: str | None = flag(
        None,
        "compact, or chat: real tool calls. Default: the model's, or compact.",
        choices=("compact", "chat"),
    )
    interface_shares: list[float] | None = flag(
        None, "The share of episodes in each interface. Default: equal.", 0.001, 1
    )
    max_new_tokens: int = flag(64, "The longest reply in the chat format.", 1)
    decisions_only: bool = flag(False, "Give no loss to tokens that are only syntax and all but certain.")
    initial_value: float = flag(0.0, "The critic's first guess. Against a high one, a lost game stands out.")
    syntax_coef: float = flag(0.0, "A loss on replies that are no call of their turn, legal or not.", 0)

    gamma: float = flag(1.0, "The discount per action.", 0, 1)
    lam: float = flag(0.5, "GAE's lambda.", 0, 1)
    final_lam: float | None = flag(None, "Move lambda to this, linearly over the run.", 0, 1)
    lam_fraction: float = flag(1.0, "The part of the run over which lambda moves.", 0, 1)
    final_entropy_coef: float | None = flag(None, "Move the entropy bonus to this, linearly over the run.", 0)
    vf_coef: float = flag(1.0, "The weight of the value loss, which is half the squared error.", 0)
    detach_critic: bool = flag(False, "Let the value loss train the critic's own layer, and not the model.")
    reinforce: bool = flag(False, "Do not centre or scale advantages, and sum an episode's loss.")
    advantage_std_floor: float = flag(0.2, "Advantages are divided by at least this.", 0)
    exploration_coef: float = flag(0.02, "A bonus on the mean log-probability of all actions.", 0)
    later_exploration_coef: float | None = flag(None, "That bonus once the first stage is passed.", 0)
    exploration_fraction: float = flag(0.4, "The part of the run over which the bonus falls to zero.", 0, 1)

    attention_lr_scale: float = flag(
        0.03, "The relative learning rate of what decides where the small model's heads look.", 0
    )
    head_lr_scale: float = flag(1.0, "The relative learning rate of the output layer and the critic.", 0)
    train_embeddings: bool = flag(False, "Also train a pretrained model's token embeddings and output layer.")
    train_layers: int | None = flag(None, "Train only so many top layers of a pretrained model; 0 is all.", 0)
    context_actions: list[int] | None = flag(
        None, "Let games share contexts of so many actions: one length a phase.", 0, 10_000
    )

    # The rest are TRL's.
    output_dir: str = flag("runs/default", "The run folder.")
    seed: int = flag(0, "Fixes the weights, tasks and samples. Default 0.", 0, 2**31 - 1)
    max_steps: int = flag(2000, "Optimizer steps. By default a rollout of 256 episodes gives four.", 1)
    per_device_train_batch_size: int = flag(
        0, "Episodes a minibatch in each process. Default: 64 over all processes.", 0
    )
    learning_rate: float = flag(1e-3, "The peak learning rate.", 0)
    lr_scheduler_type: str = flag(
        "warmup_stable_decay", "By default constant, then falling over the second half."
    )
    adam_beta2: float = flag(0.98, "AdamW's second beta.", 0, 1)
    entropy_coef: float = flag(0.04, "A bonus on the entropy over actions.", 0)
    loss_type: str = flag(
        "bnpo",
        "TRL's name for the clipped loss averaged over a minibatch's actions.",
        choices=("bnpo", "grpo"),
    )
    logging_steps: float = flag(20, "Steps between logged metrics.")
    save_steps: float = flag(200, "Steps between checkpoints, rounded up to the end of a rollout.")
    save_total_limit: int | None = flag(2, "How many checkpoints to keep.")
    bf16: bool | None = flag(False, "Mixed precision in bfloat16.")
    activation_checkpointing: bool | None = flag(False, "Trade time for memory in the update.")
    ddp_find_unused_parameters: bool | None = flag(False, "Passed to DistributedDataParallel.")
    ddp_broadcast_buffers: bool | None = flag(False, "Off: GPT-Neo's constant masks are 64 MiB a layer.")


@dataclass
class ModelRecipe:
    """The small model and its recall base. It cannot go with `--model_name_or_path`."""

    architecture: str = flag(
        "gpt_neo",
        "gpt_neo (a local first layer), gpt2, or paper (two zeroed heads).",
        choices=("gpt_neo", "gpt2", "paper"),
    )
    hidden_size: int = flag(64, "The model's width.", 16)
    num_layers: int = flag(2, "Transformer layers.", 1)
    num_heads: int = flag(2, "Attention heads a layer.", 1)
    mlp_size: int = flag(64, "The width of each MLP.", 1)
    name_size: int = flag(24, "Embedding dimensions in which names differ.", 4)
    window: int = flag(2, "How many tokens GPT-Neo's first layer sees, with the current one.", 2, 256)
    copy_init: bool = flag(True, "Start GPT-Neo's first attention layer as a copy of what it attends to.")
    max_positions: int = flag(8192, "The context, in tokens. An action takes three.", 16)
    base_steps: int = flag(2000, "Steps of recall training before PPO; 0 starts from random weights.", 0)
    base_lengths: list[int] = flag(
        [8, 48, 256, 768, 1024], "Triples a sequence, in equal phases of recall training.", 1
    )
    base_weight_decay: float = flag(0.1, "Weight decay on the matrices in recall training.", 0)
    base_echo: float = flag(0.25, "The weight of echoing the word before each name in recall training.", 0)
    base_same_name: float = flag(
        0.0, "The weight of telling there if a name equals the last, or any before.", 0
    )
    base_name_noise: float = flag(0.0, "Noise on names' embeddings there, so that look-alikes meet.", 0)
    base_sharpening: float = flag(
        2.0, "Multiplies attention scores above the first layer, after recall training.", 0
    )
    base_learning_rate: float = flag(4e-3, "The peak learning rate of recall training.", 0)
    learned_positions: bool = flag(False, "Let GPT-Neo's position embeddings train, from zero.")
    train_up_row: bool = flag(False, "Let the paper's model train P's row for up.")

    def __post_init__(self) -> None:
        """Refuse sizes that do not fit together, or that would fill memory."""
        check_values(self)
        check_limits(vars(self))
        width = self.hidden_size
        if not self.base_lengths:
            raise InputError("base_lengths is empty; give at least one length.")
        if width % self.num_heads:
            raise InputError(f"hidden_size {width} must be a multiple of num_heads {self.num_heads}.")
        if self.name_size > width - width // 4:
            raise InputError(
                f"name_size {self.name_size} must be at most three quarters of hidden_size {width}."
            )
        if self.base_same_name and self.window < NAME_WINDOW:
            raise InputError(
                f"base_same_name needs a window of at least {NAME_WINDOW}, which holds two names."
            )
        weight_bytes = 4 * width * (4 * width + 2 * self.mlp_size)
        mask_bytes = self.max_positions**2
        if self.num_layers * (weight_bytes + mask_bytes) > MAX_MODEL_BYTES:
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
    """What the command does before and after the trainer."""

    overwrite: bool = flag(False, "Replace the run in output_dir.")
    threads: int | None = flag(None, "CPU threads a process. Default: 1 for the small model, or else all.", 1)
    imitation: bool = flag(False, "The baseline: in place of PPO, SFTTrainer on games of DFS.")

    tasks: str | None = flag(None, "Train on a file, Python source, or a dataset's folder or Hub id.")
    queries: str | None = flag(None, "A table of queries and goals in the tree of tasks.")
    dataset_config: str | None = flag(None, "The configuration of that dataset.")
    dataset_revision: str | None = flag(None, "The revision of that dataset.")
    environment: str | None = flag(None, "Train in a variant: FILE.py:CLASS. The file is run.")
    interface: list[str] | None = flag(
        None, "How the game is shown: updown, files, varied or FILE.py:CLASS. Several are mixed."
    )

    single_tokens: bool = flag(False, "Give a pretrained model a vocabulary with one token a word.")
    keep_layers: str = flag(
        "all", "Its lowest layers to keep: a number, all, or auto (through its induction heads)."
    )
    call_steps: int = flag(0, "Steps of warm-up on random calls, for a chat model that writes none.", 0)
    call_layers: int | None = flag(None, "The top layers that this trains. Default: train_layers.", 1)
    recall_steps: int = flag(0, "Steps of warm-up on recalling which calls followed a name.", 0)
    recall_layers: int | None = flag(None, "The top layers that this trains. Default: train_layers.", 1)
    recall_tokens: int = flag(800, "About how many tokens the long chats of each such step have.", 1)
    switches: bool = flag(True, "Let it teach steering vectors, and add neurons by which PPO turns them on.")
    warm_up_seed: int | None = flag(None, "Fixes a chat model's warm-up. Default: seed.", 0)

    eval_depths: list[int] | None = flag(
        None, "Depths of the final evaluation. Default: up to 5, if they fit."
    )
    eval_episodes: int = flag(500, "Episodes a depth in the final evaluation; 0 skips it.", 0)
    analyze: bool = flag(True, "End by looking for the search circuit.")

    def __post_init__(self) -> None:
        """Refuse values that are out of range."""
        check_values(self)
        if not re.fullmatch(r"all|auto|0*[1-9]\d{0,3}", self.keep_layers):
            raise InputError(f"keep_layers is {self.keep_layers!r}; give a number, all or auto.")

    @property
    def warms_up(self) -> bool:
        """Whether a chat model gets a warm-up before PPO."""
        return bool(self.call_steps or self.recall_steps)
