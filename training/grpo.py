"""Train a chat model with TRL's stock `GRPOTrainer`, for FSDP and vLLM. docs/training.md has the commands."""

import sys
from dataclasses import dataclass
from functools import partial

from trl import GRPOConfig, GRPOTrainer, ModelConfig, TrlParser, get_peft_config

from agents.formats.stock import equip_chat
from agents.inference.models import load_model
from agents.kinds import AgentConfig
from agents.options import AgentOptions
from training.conditions import option
from training.rl.grpo_rollouts import chat_rollouts, success, task_prompts
from training.stages import Stage
from tree_tasks.commands import exit_status
from tree_tasks.errors import InputError, require_at_least
from tree_tasks.interfaces import INTERFACE_HELP
from tree_tasks.streams import Stream
from tree_tasks.tasks import TaskFamily


@dataclass
class TaskOptions:
    k: int = option(3, "Children of every inner node.")
    stage: str = option("1", "A depth, or a mixture such as 1:0.1+2:0.9. Run again for the next stage.")
    task_count: int = option(10_000, "How many tasks to draw from the train split.")
    interface: str | None = option(None, INTERFACE_HELP)


def build_trainer(argv: list[str]) -> GRPOTrainer:
    trees, args, config = TrlParser((TaskOptions, GRPOConfig, ModelConfig)).parse_args_and_config(argv)
    if ":" in (trees.interface or "") and not any(word.startswith("--interface") for word in argv):
        raise InputError(
            "the recipe names an interface in a file. That runs code, so give --interface yourself."
        )
    require_at_least(1, task_count=trees.task_count, max_completion_length=args.max_completion_length or 0)
    if not config.model_name_or_path:
        raise InputError("give a chat model as model_name_or_path.")
    mixture, weights = Stage.parse(str(trees.stage))
    families = [TaskFamily(depth, trees.k, shape or "perfect") for depth, shape in mixture]
    tasks = (
        families[Stream("mixture", args.seed, index).weighted(weights)].task(args.seed, index, "train")
        for index in range(trees.task_count)
    )
    options = AgentOptions(
        revision=config.model_revision,
        trust_remote_code=args.trust_remote_code,
        device="cpu",
        dtype=config.dtype,
    )
    model, tokenizer, _ = load_model(config.model_name_or_path, options)
    agent = AgentConfig.of(model) or AgentConfig(trees.k, format="chat")
    if (agent.format, agent.k) != ("chat", trees.k):
        raise InputError(
            f"the model is an agent for the {agent.format} format with k = {agent.k}; use another."
        )
    interface = agent.interface_to_play(trees.interface)
    agent.trained_in(interface).attach(model)
    equip_chat(model, tokenizer, args.temperature, args.max_completion_length)
    return GRPOTrainer(
        model,
        success,
        args,
        task_prompts(tasks),
        processing_class=tokenizer,
        peft_config=get_peft_config(config),
        rollout_func=partial(chat_rollouts, interface=interface),
    )


def main() -> int:
    trainer = build_trainer(sys.argv[1:])
    trainer.train(resume_from_checkpoint=trainer.args.resume_from_checkpoint)
    trainer.save_model()
    return 0


if __name__ == "__main__":
    sys.exit(exit_status(main))
