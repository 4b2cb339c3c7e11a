"""Train a chat model with TRL's stock `GRPOTrainer`, for FSDP and vLLM. docs/training.md has the commands."""

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from pathlib import Path

from peft import PeftModel
from transformers import set_seed
from trl import GRPOConfig, GRPOTrainer, ModelConfig, TrlParser, get_peft_config

from agents.families.adapters import with_adapter
from agents.families.config import AgentConfig
from agents.families.loading import Loaded, load_model, locate
from agents.options import AgentOptions
from agents.rendering.stock import equip_chat
from training.conditions import always, defaults_of, idle_settings, option, unless, without
from training.history import add_stage
from training.preparing import turn_off_dropout
from training.rl.callbacks import StopIfNotFinite
from training.rl.grpo_rollouts import chat_rollouts, success, task_prompts
from training.rl.trl_seam import FiniteLoss, reference_from
from training.saving import copy_processor, save_agent
from training.stages import Stage
from training.tasks import StageTasks
from tree_tasks.cli.terminal import exit_status
from tree_tasks.errors import InputError, require_at_least, require_at_most, warn
from tree_tasks.game.tasks import RAGGED, TaskFamily
from tree_tasks.interfaces.loading import INTERFACE_HELP
from tree_tasks.sources.picking import DrawnTasks
from tree_tasks.storage.files import naming_full_disk

MAX_TASKS = 1_000_000
UNSUPPORTED = (
    "model_init_kwargs load_in_4bit load_in_8bit use_liger_kernel eval_strategy eval_on_start".split()
)
_TRUNCATING = ("top_p", "top_k", "min_p", "repetition_penalty", "generation_kwargs")
"""vLLM reports log-probabilities after these have acted, and the loss takes them before."""
# When TRL's settings have no effect here, by the start of their names.
IDLE = {
    without("use_vllm"): ("vllm_",),
    without("use_peft"): ("lora_", "use_rslora", "use_dora"),
    without("beta"): ("sync_ref_model", "use_bias_correction_kl"),
    without("sync_ref_model"): ("ref_model_",),
    without("use_adaptive_entropy"): ("entropy_coef_", "entropy_target"),
    without("log_completions"): ("num_completions_to_print", "log_unique_prompts", "log_completions_"),
    without("use_transformers_continuous_batching"): ("transformers_continuous",),
    unless("loss_type", "sapo"): ("sapo_",),
    unless("loss_type", "vespo"): ("vespo_",),
    always("here: dropout is always off"): ("lora_dropout",),
    always("here: the rules end a game"): ("max_tool_calling_iterations",),
    always("here: there is one reward"): ("multi_objective_aggregation",),
    always("here: nothing is evaluated"): ("num_generations_eval", "eval_", "per_device_eval", "do_eval"),
    always("here: games are text"): ("log_multimodal",),
    always("without quantization"): ("bnb_", "use_bnb"),
}


@dataclass
class StageOptions:
    k: int = option(3, "Children of every inner node.")
    stage: str = option("1", "A depth, or a mixture such as 1:0.1+2:0.9. Run again for the next stage.")
    task_count: int = option(10_000, "How many tasks to draw from the train split.")
    interface: str | None = option(None, INTERFACE_HELP)


class ChatGRPOTrainer(FiniteLoss, GRPOTrainer):
    """Stock but for what it saves: a whole agent, also where an adapter was trained."""

    load_start: Callable[[], Loaded]

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        folder = Path(output_dir or self.args.output_dir)
        if _internal_call or not isinstance(self.model, PeftModel):
            super().save_model(str(folder), _internal_call)
            if self.args.should_save:
                copy_processor(self.model, folder)
            return
        super().save_model(str(folder / "adapter"), _internal_call=True)  # It gathers the weights under FSDP.
        if self.args.should_save:
            start = self.load_start().model
            start.config = copy.deepcopy(self.model.config)
            start.generation_config = self.model.generation_config
            save_agent(with_adapter(start, folder / "adapter"), self.processing_class, folder)
        if self.args.push_to_hub:
            self.push_to_hub()


def check_flags(argv: list[str]) -> tuple[StageOptions, GRPOConfig, ModelConfig]:
    trees, args, config = TrlParser((StageOptions, GRPOConfig, ModelConfig)).parse_args_and_config(argv)
    if ":" in (trees.interface or "") and not any(word.startswith("--interface") for word in argv):
        raise InputError(
            "the recipe names an interface in a file. That runs code, so give --interface yourself."
        )
    require_at_least(1, task_count=trees.task_count, max_completion_length=args.max_completion_length or 0)
    require_at_most(MAX_TASKS, task_count=trees.task_count)
    if not config.model_name_or_path:
        raise InputError("give a chat model as model_name_or_path.")
    values = vars(args) | vars(config)
    defaults = defaults_of(GRPOConfig, ModelConfig)
    chosen = [
        spec
        for group in (GRPOConfig, ModelConfig)
        for spec in fields(group)
        if spec.init and values[spec.name] != defaults[spec.name]
    ]
    for name in (spec.name for spec in chosen if spec.name in UNSUPPORTED):
        raise InputError(f"{name} is a TRL option that training/grpo.py does not support; leave it out.")
    for name in (spec.name for spec in chosen if args.use_vllm and spec.name in _TRUNCATING):
        raise InputError(f"with vLLM, {name} would bias TRL's importance ratio; leave it out.")
    conditions = {
        spec.name: [idle for idle, starts in IDLE.items() if spec.name.startswith(starts)] for spec in chosen
    }
    for name, when in idle_settings(chosen, conditions, values).items():
        warn(f"{name} has no effect {when}.")
    if args.loss_type == "bnpo" and args.gradient_accumulation_steps * args.world_size > 1:
        warn("with loss_type bnpo, TRL's gradient depends on how a step is split; dapo's does not.")
    return trees, args, config


def build_trainer(argv: list[str]) -> GRPOTrainer:
    trees, args, config = check_flags(argv)
    stage = Stage.parse(str(trees.stage))
    families = {kind: TaskFamily(kind.depth, trees.k, kind.shape or "perfect") for kind in stage.trees}
    source = StageTasks(
        [stage], {kind: DrawnTasks([family], "train") for kind, family in families.items()}, args.seed
    )
    tasks = (source.draw(0, index) for index in range(trees.task_count))

    name = config.model_name_or_path
    commit = locate(config.model_name_or_path, config.model_revision)[1]
    if config.model_revision and not commit:
        warn("model_revision has no effect unless model_name_or_path is on the Hub.")
    options = AgentOptions(
        revision=commit, trust_remote_code=args.trust_remote_code, device="cpu", dtype=config.dtype
    )
    overrides = {"attn_implementation": config.attn_implementation} if config.attn_implementation else {}
    load_start = partial(load_model, name, options, **overrides)
    model, tokenizer, _ = load_start()
    agent = AgentConfig.of(model) or AgentConfig(trees.k, format="chat")
    if (agent.format, agent.k) != ("chat", trees.k):
        raise InputError(
            f"the model is an agent for the {agent.format} format with k = {agent.k}; use another."
        )
    interface = agent.interface_to_play(trees.interface)
    agent = replace(
        agent.trained_in([interface], ragged=any(kind.shape == RAGGED for kind in families)),
        environment=None,
        reward_funcs=[],
    )
    add_stage(agent, "GRPO", [kind.depth for kind in families], name if commit else None)
    agent.attach(model)
    equip_chat(model, tokenizer, args.temperature, args.max_completion_length, args.chat_template_kwargs)
    turn_off_dropout(model)
    args.disable_dropout = True
    set_seed(args.seed)
    with reference_from(lambda: load_start().model):
        trainer = ChatGRPOTrainer(
            model,
            success,
            args,
            task_prompts(tasks),
            processing_class=tokenizer,
            callbacks=[StopIfNotFinite()],
            peft_config=get_peft_config(config),
            rollout_func=partial(chat_rollouts, interface=interface),
        )
    trainer.load_start = load_start
    return trainer


def main() -> int:
    trainer = build_trainer(sys.argv[1:])
    with naming_full_disk(Path(trainer.args.output_dir)):
        trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint)
        trainer.save_model()
    return 0


if __name__ == "__main__":
    sys.exit(exit_status(main))
