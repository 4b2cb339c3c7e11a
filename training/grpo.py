"""Train a chat model with TRL's stock `GRPOTrainer`, for FSDP and vLLM. docs/training.md has the commands."""

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from peft import PeftModel
from transformers import set_seed
from trl import GRPOConfig, GRPOTrainer, ModelConfig, TrlParser, get_peft_config

from agents.families.config import AgentConfig
from agents.families.loading import LoadedModel, locate, with_adapter
from agents.rendering.stock import equip_chat
from hub_cards.cards import model_card
from training.config import changed_from_defaults
from training.preparing import add_to_history, copy_processor, load_named_model, save_agent, turn_off_dropout
from training.rl.checkpoints import StopIfNotFinite
from training.rl.grpo_rollouts import chat_rollouts, success, task_prompts
from training.rl.trl_seam import FiniteLoss, reference_from
from training.tasks import Stage, StageTasks
from tree_tasks.cli.flags import check_values, flag
from tree_tasks.cli.terminal import exit_status
from tree_tasks.errors import InputError, require_at_least, warn
from tree_tasks.game.tasks import RAGGED, TaskFamily
from tree_tasks.interfaces import FILES, UPDOWN
from tree_tasks.interfaces.loading import INTERFACE_HELP
from tree_tasks.sources.benchmark import FIND
from tree_tasks.sources.find import FindTasks
from tree_tasks.sources.picking import DrawnTasks
from tree_tasks.storage.files import naming_full_disk, write_text
from tree_tasks.storage.folders import CARD_FILE, OutputFolder

REFUSED = "model_init_kwargs load_in_4bit load_in_8bit use_liger_kernel eval_strategy eval_on_start".split()
REFUSED_WITH_VLLM = "top_p top_k min_p repetition_penalty generation_kwargs".split()
"""vLLM reports log-probabilities after these have acted, and the loss takes them before."""


@dataclass
class StageOptions:
    """The settings that this script adds to TRL's."""

    k: int = flag(3, "Children of every inner node.")
    stage: str = flag("1", "A depth, or a mixture such as 1:0.1+2:0.9. Run again for the next stage.")
    task_count: int = flag(10_000, "How many tasks to draw from the train split.", 1, 1_000_000)
    interface: str | None = flag(None, INTERFACE_HELP)


class ChatGRPOTrainer(FiniteLoss, GRPOTrainer):
    """The stock trainer, but for what it saves: a whole agent, also where an adapter was trained."""

    load_start: Callable[[], LoadedModel]
    """Loads the model that training began with."""

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the agent as a stock model, with its card. An adapter is merged in, and also saved beside it.

        A checkpoint is saved as TRL does, without merging. With `push_to_hub`, the final agent is uploaded.
        """
        folder = Path(output_dir or self.args.output_dir)
        merges = isinstance(self.model, PeftModel) and not _internal_call
        super().save_model(str(folder / "adapter" if merges else folder), True)  # It gathers FSDP's weights.
        if self.args.should_save and merges:
            start = self.load_start().model
            start.config = copy.deepcopy(self.model.config)
            start.generation_config = self.model.generation_config
            save_agent(with_adapter(start, folder / "adapter"), self.processing_class, folder)
        elif self.args.should_save:
            copy_processor(self.model, folder)
        if _internal_call:
            return
        if self.args.should_save:
            with OutputFolder(folder, "train").writing() as staging:
                write_text(staging / CARD_FILE, model_card(folder))
        if self.args.push_to_hub:
            self.push_to_hub()


def check_flags(argv: list[str]) -> tuple[StageOptions, GRPOConfig, ModelConfig]:
    """Return the settings in a command line. Refuse those that cannot work."""
    options, args, config = TrlParser((StageOptions, GRPOConfig, ModelConfig)).parse_args_and_config(argv)
    if ":" in (options.interface or "") and not any(word.startswith("--interface") for word in argv):
        raise InputError(
            "the recipe names an interface in a file. That runs code, so give --interface yourself."
        )
    check_values(options)
    require_at_least(1, max_completion_length=args.max_completion_length or 0)
    if not config.model_name_or_path:
        raise InputError("give a chat model as model_name_or_path.")
    for name in changed_from_defaults(vars(args) | vars(config), GRPOConfig, ModelConfig):
        if name in REFUSED:
            raise InputError(f"{name} is a TRL option that training/grpo.py does not support; leave it out.")
        if args.use_vllm and name in REFUSED_WITH_VLLM:
            raise InputError(f"with vLLM, {name} would bias TRL's importance ratio; leave it out.")
    if config.lora_dropout != ModelConfig.lora_dropout:
        warn("lora_dropout has no effect here: dropout is always off.")
    return options, args, config


def build_trainer(argv: list[str]) -> GRPOTrainer:
    """Load the chat model, draw the tasks, and return the GRPO trainer that a command line describes.

    The model is marked as an agent, with dropout off. An agent of another format or k is refused.
    """
    options, args, config = check_flags(argv)
    k, stage = options.k, Stage.parse(str(options.stage))
    sources = {
        kind: FindTasks(tiers=[f"cut{kind.depth}"], split="train")
        if kind.shape == FIND
        else DrawnTasks([TaskFamily(kind.depth, k, kind.shape or "perfect")], "train")
        for kind in stage.trees
    }
    tasks = map(partial(StageTasks([stage], sources, args.seed).draw, 0), range(options.task_count))

    config.model_revision = locate(config.model_name_or_path, config.model_revision)[1]
    load_start = partial(load_named_model, config, args.trust_remote_code)
    model, tokenizer, _ = load_start()
    agent = AgentConfig.of(model) or AgentConfig(k, format="chat")
    if (agent.format, agent.k) != ("chat", k):
        raise InputError(
            f"the model is an agent for the {agent.format} format with k = {agent.k}; use another."
        )
    shapes = {kind.shape for kind in stage.trees}
    interface = agent.interface_to_play(options.interface)
    if FIND in shapes and interface is UPDOWN and not options.interface:
        interface = FILES  # A query needs the names of the children.
    agent = agent.trained_in([interface], ragged=RAGGED in shapes)
    agent.environment, agent.reward_funcs = None, []
    hub_id = config.model_name_or_path if config.model_revision else None
    add_to_history(agent, "GRPO", [kind.depth for kind in stage.trees], hub_id)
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
    """Train and save as the command line says."""
    trainer = build_trainer(sys.argv[1:])
    with naming_full_disk(Path(trainer.args.output_dir)):
        trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint)
        trainer.save_model()
    return 0


if __name__ == "__main__":
    sys.exit(exit_status(main))
