"""`tree-tasks train --help`: our settings and the common ones of TRL, without importing either."""

import textwrap
from dataclasses import MISSING, fields

from training.options import ModelRecipe, PPOOptions, RunOptions

_GROUPS = {
    "the run": "config output_dir seed overwrite resume_from_checkpoint threads",
    "tasks and curriculum": "k depths stages thresholds shape branch_probability goal_prior name_pool tasks "
    "queries cut dataset_config dataset_revision environment context_actions",
    "PPO": "max_steps per_device_train_batch_size learning_rate lr_scheduler_type gamma lam vf_coef "
    "epsilon beta entropy_coef exploration_coef exploration_fraction advantage_std_floor attention_lr_scale",
    "a pretrained model": "model_name_or_path model_revision single_tokens keep_layers train_layers "
    "train_embeddings use_peft "
    "lora_target_modules bf16",
    "a chat model": "format interface call_steps recall_steps max_new_tokens chat_template_kwargs",
    "the small model": " ".join(spec.name for spec in fields(ModelRecipe)),
    "logs, checkpoints and the end": "logging_steps report_to save_steps save_total_limit eval_depths "
    "eval_episodes analyze push_to_hub hub_model_id",
}
_OTHERS = {
    "config": "A YAML recipe, or the name of one in training/recipes. Flags override it.",
    "resume_from_checkpoint": "Continue this run folder or checkpoint, with its own recipe.",
    "epsilon": "How far the probability ratio may move before it is clipped. (0.2)",
    "beta": "The weight of the KL penalty against the starting model. (0)",
    "model_name_or_path": "A folder or Hub id to fine-tune. It has other defaults: see docs/training.md.",
    "model_revision": "Its branch, tag or commit.",
    "use_peft": "Train a LoRA adapter, which is merged when the agent is saved.",
    "lora_target_modules": "Where LoRA goes, such as all-linear.",
    "chat_template_kwargs": 'For its chat template, as JSON, such as {"enable_thinking": false}.',
    "report_to": "A logger, such as wandb or tensorboard.",
    "push_to_hub": "Publish the agent when the run ends.",
    "hub_model_id": "USER/NAME. By default, the folder's name.",
}


def short_help() -> str:
    texts = dict(_OTHERS)
    for spec in (spec for group in (PPOOptions, ModelRecipe, RunOptions) for spec in fields(group)):
        default = (
            spec.default if spec.default_factory is MISSING else " ".join(map(str, spec.default_factory()))
        )
        texts[spec.name] = spec.metadata["help"] + (f" ({default})" if default else "")
    lines = [
        "usage: tree-tasks train [flags]",
        "",
        "Train an agent to search, by PPO. Defaults are in brackets.",
    ]
    for title, names in _GROUPS.items():
        lines += ["", f"{title}:", *(f"  --{name:<28}{texts.pop(name)}" for name in names.split())]
    rest = (
        f"--help_all explains these, and the rest of TRL's flags: {' '.join(f'--{name}' for name in texts)}"
    )
    example = "Example: tree-tasks train --config ranked --seed 1 --output_dir runs/ranked"
    return "\n".join([*lines, "", *textwrap.wrap(rest, 120, break_on_hyphens=False), "", example])
