"""A whole run: check the input, make the base model, train, evaluate, analyse and publish.

`train` has those steps in order, and the functions below it follow in the order of their use.
"""

import copy
import gc
import math
import os
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import torch
from transformers import (
    PreTrainedModel,
    PreTrainedTokenizerBase,
    PrinterCallback,
    ProgressCallback,
    TrainerCallback,
)
from transformers.utils import logging
from trl import get_peft_config

from agents.decoding.decoder import context_length
from agents.families.config import AgentConfig
from agents.families.loading import load_model
from agents.options import AgentOptions
from agents.run_folder import BASE, RunRecord
from hub_cards.publishing import Repository, push
from training.imitation import ImitationTrainer
from training.preparing import (
    adopt_format,
    check_fits,
    check_model,
    interfaces_to_train_in,
    load_named_model,
    save_agent,
)
from training.pretrain import adapt
from training.pretrain.recall import base_model
from training.rl.checkpoints import Interrupted
from training.rl.trainer import PPOTrainer
from training.runs import summary
from training.runs.folder import RunFolder
from training.runs.settings import RunSettings, build_settings, given_values, task_reader, with_task_defaults
from training.tasks import StageTasks
from tree_tasks import Episode, InputError, Interface, Task
from tree_tasks.cli.terminal import progress_bar, say, usable_cores
from tree_tasks.errors import first_line
from tree_tasks.game.episode import variant_name
from tree_tasks.storage.files import library_versions
from tree_tasks.storage.migrations import PREPARATION

Trainer = PPOTrainer | ImitationTrainer
ModelAndTokenizer = tuple[PreTrainedModel, PreTrainedTokenizerBase]

SNAPSHOT_PERCENTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 80, 100)
"""When in a run the weights are kept for the analysis: most often early on, when they change fastest."""
SNAPSHOT_PARAMETERS = 5_000_000
"""Snapshots of a larger model would fill the disk."""


def train(argv: list[str]) -> int:
    """Carry out the run that these flags describe: train, save, evaluate, analyse and, if asked, publish.

    It continues an unfinished run in the folder. It returns 0, or 128 plus the number of a signal that
    stopped the training.
    """
    logging.disable_progress_bar()

    # Settings: a continued run takes its own from the folder.
    chosen = given_values(argv)
    folder = RunFolder(chosen)
    chosen = with_task_defaults(folder.kept | chosen | {"output_dir": str(folder.path)})
    settings = build_settings(chosen, folder.stored if chosen.get("resume_from_checkpoint") else None)
    args = settings.args
    is_main = args.process_index == 0
    cores = max(usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)), 1)
    torch.set_num_threads(settings.run.threads or (1 if settings.family.from_scratch else cores))

    # All that can be refused is refused now, before any slow work.
    if not settings.run.tasks:
        StageTasks.of(args)  # It refuses trees that cannot be drawn.
    model, tokenizer = _load_model(settings)
    interfaces = interfaces_to_train_in(model, settings.run.interface)
    tasks, eval_depths = _check_trees(model, tokenizer, settings, interfaces)
    folder.check_unchanged(settings, StageTasks.of(args, tasks).fingerprint)
    folder.check_room(settings.run)
    publishes = is_main and chosen.get("push_to_hub")
    hub = {
        "repo_id": args.hub_model_id or folder.path.resolve().name,
        "private": bool(args.hub_private_repo),
        "revision": args.hub_revision,
        "token": chosen.get("hub_token"),
    }
    if publishes:
        Repository(**hub).check_access()
    args.distributed_state.wait_for_everyone()

    # Train. Every process takes part, and the main one alone writes.
    with folder.claim() if is_main else nullcontext():
        began = time.monotonic()
        if settings.run.warms_up or not settings.model.model_name_or_path:
            model, tokenizer = _make_base(model, tokenizer, settings, folder, interfaces)
            folder.base = copy.deepcopy((model, tokenizer))
        try:
            trainer = _build_trainer(model, tokenizer, settings, tasks, interfaces)
            trainer.began = began  # The base counts too. Reading a checkpoint moves this back.
            _fit(trainer, settings, folder)
        except Interrupted as stop:
            command = summary.resume_command(settings)
            step = trainer.state.global_step
            say(f"Stopped at step {step}, with a checkpoint. To continue:\n  {command}", quiet=not is_main)
            return 128 + stop.signal_number
        except (ValueError, TypeError, ImportError) as error:  # How torch, TRL and peft refuse a setting.
            if folder.has_begun or isinstance(error, InputError):
                raise
            cause = f"{first_line(error)} ({folder.path} is unchanged)"
            raise InputError(f"training cannot start: {cause}") from error
        finally:
            args.distributed_state.destroy_process_group()
        if not is_main:
            return 0

        # Save, evaluate and analyse.
        record = _save(trainer, settings, folder, interfaces[0])
        curriculum = getattr(trainer, "curriculum", None)
        trainer.accelerator.free_memory()
        del trainer, model  # The evaluation loads the saved agent, and needs the device's memory.
        gc.collect()
        summary.finish_run(folder, record, settings, interfaces, eval_depths)
    if curriculum:
        summary.print_stages(record["stages"], curriculum, settings)
    summary.print_next_steps(settings)
    if publishes:
        say(f"Published at {push(folder.path, **hub).url}")
    return 0


def _load_model(settings: RunSettings) -> ModelAndTokenizer:
    """Return the model that `model_name_or_path` names, with `single_tokens` and `keep_layers` applied.

    The number of layers kept is written into `settings.recipe`. Without a name, it returns an untrained small
    model, which stands in for the slowly made base while the input is checked.
    """
    args, run, config = settings.args, settings.run, settings.model
    if not config.model_name_or_path:
        return base_model(replace(settings.small, base_steps=0), k=args.k, name_pool=args.name_pool)
    model, tokenizer, _ = load_named_model(config, args.trust_remote_code)
    check_model(model, args)
    if run.single_tokens and not getattr(AgentConfig.of(model), "name_pool", None):
        model, tokenizer = adapt.with_single_tokens(model, tokenizer, k=args.k, name_pool=args.name_pool)
    if run.keep_layers != "all":
        total = model.config.num_hidden_layers
        count = adapt.layers_through_induction(model) if run.keep_layers == "auto" else int(run.keep_layers)
        model = adapt.with_layers(model, count)
        settings.recipe["keep_layers"] = str(count)
        say(f"Keeping the lowest {count} of the model's {total} layers.", quiet=args.process_index != 0)
    return model, tokenizer


def _check_trees(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    settings: RunSettings,
    interfaces: list[Interface],
) -> tuple[list[Task] | None, list[int]]:
    """Refuse trees that do not fit the model. Return the user's own tasks, and the depths to evaluate.

    By default, those depths go as deep as fits. It also equips the model and tokenizer for their format.
    """
    args, run = settings.args, settings.run
    format, _ = adopt_format(model, tokenizer, args, interfaces)
    context = context_length(model)
    check = partial(
        check_fits, format, context, environment=Episode, interfaces=interfaces, memory=args.memory
    )
    tasks = list(task_reader(vars(run)).trees()) if run.tasks else None
    for trees in StageTasks.of(args, tasks).kinds:
        check(trees)
    eval_depths = []
    try:
        for depth in sorted(set(run.eval_depths or range(1, settings.family.max_eval_depth + 1))):
            check(args.family(depth, summary.evaluation_shape(args)))
            eval_depths.append(depth)
    except InputError:
        if run.eval_depths:  # By default, the evaluation goes as deep as fits.
            raise
    return tasks, eval_depths


def _make_base(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    settings: RunSettings,
    folder: RunFolder,
    interfaces: list[Interface],
) -> ModelAndTokenizer:
    """Return the model that PPO starts from: the small one after recall, or a chat model after its warm-up.

    A continued run loads the one that it stored.
    """
    args = settings.args
    if folder.checkpoint and (stored := folder.checkpoint.parent / BASE).exists():
        return load_model(str(stored), AgentOptions(device="cpu"))[:2]
    if settings.run.warms_up:
        from training.chat_warmup import warm_up

        adapter = get_peft_config(settings.model)
        return warm_up(model, tokenizer, args, settings.run, adapter, interfaces), tokenizer
    with args.main_process_first(local=True):
        return base_model(
            settings.small, k=args.k, name_pool=args.name_pool, seed=args.seed, quiet=args.process_index != 0
        )


def _build_trainer(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    settings: RunSettings,
    tasks: list[Task] | None,
    interfaces: list[Interface],
) -> Trainer:
    """Return the run's trainer, for imitation or for PPO.

    It also notes in the agent's history which Hub model it started from, and how that was prepared.
    """
    if settings.run.imitation:
        trainer: Trainer = ImitationTrainer(model, settings.args, tokenizer, tasks)
    else:
        trainer = PPOTrainer(
            model,
            settings.args,
            tokenizer,
            tasks,
            peft_config=get_peft_config(settings.model),
            environment=settings.environment,
            interface=interfaces,
        )
    recipe = settings.recipe
    trainer.model.config.tree_tasks["history"][-1] |= {
        # A model with a revision came from the Hub, so its name is no local path.
        "base_model": recipe["model_name_or_path"] if "model_revision" in recipe else None,
        "preparation": {key: recipe[key] for key in PREPARATION if key in recipe},
    }
    return trainer


def _fit(trainer: Trainer, settings: RunSettings, folder: RunFolder) -> None:
    """Train to the last step, from the folder's checkpoint if any, with a progress bar and snapshots.

    After the first step, it begins the folder, which replaces any earlier run. Only small models get
    snapshots.
    """
    args, model = settings.args, trainer.model
    rollouts = args.max_steps // args.steps_per_rollout
    snapshot_rollouts = [math.ceil(rollouts * percent / 100) for percent in SNAPSHOT_PERCENTS]
    is_small = model.num_parameters() < SNAPSHOT_PARAMETERS and not hasattr(model, "peft_config")
    bar = progress_bar(quiet=args.process_index != 0)
    line = bar.add_task("Training", total=args.max_steps)

    class AfterEachStep(TrainerCallback):
        """What the command does between the trainer's steps."""

        def on_step_end(self, *_: object, **__: object) -> None:
            """Begin the folder if need be, save a snapshot if one is due, and move the bar."""
            step = trainer.state.global_step
            folder.begin(settings)  # Not before, since only a whole step tests all the settings.
            if is_small and args.should_save and step / args.steps_per_rollout in snapshot_rollouts:
                folder.save_snapshot(model, trainer.episodes)
            bar.update(line, completed=step, description=_describe_progress(trainer))

    trainer.remove_callback(PrinterCallback)
    trainer.remove_callback(ProgressCallback)
    trainer.add_callback(AfterEachStep)
    if folder.checkpoint:
        say(f"Continuing from {folder.checkpoint}.", quiet=bar.disable)
    with bar:
        trainer.train(resume_from_checkpoint=str(folder.checkpoint) if folder.checkpoint else None)
    folder.begin(settings)  # A run that was stopped after its last step takes none.


def _describe_progress(trainer: Trainer) -> str:
    """Return the text of the progress bar."""
    if not isinstance(trainer, PPOTrainer):
        return f"Imitation, {trainer.episodes:,} games"
    curriculum = trainer.curriculum
    return (
        f"PPO stage {curriculum.stage + 1}/{len(curriculum.depths)} (depth {curriculum.depth}), "
        f"{curriculum.episodes:,} episodes, running success {curriculum.running_success:.3f}"
    )


def _save(trainer: Trainer, settings: RunSettings, folder: RunFolder, interface: Interface) -> RunRecord:
    """Write the agent and its metrics, and return the record of its training, for run.json."""
    args = settings.args
    seconds = round(time.monotonic() - trainer.began)
    stages = summary.stage_records(trainer.curriculum, args) if isinstance(trainer, PPOTrainer) else []
    with folder.writing() as staging:
        save_agent(trainer.model, trainer.processing_class, staging)
        summary.write_metrics(trainer.state.log_history, stages, staging)
    return {
        "curriculum_complete": all(stage["passed_at"] is not None for stage in stages),
        "stages": stages,
        "steps": trainer.state.global_step,
        "episodes": trainer.episodes,
        "task_fingerprint": trainer.tasks.fingerprint,
        "environment": variant_name(settings.environment),
        "recipe": settings.recipe,
        "processes": args.world_size,
        "threads": torch.get_num_threads(),
        "device": args.device.type,
        "processor": torch.cpu.get_capabilities().get("cpu_name"),
        "training_seconds": seconds,
        "versions": library_versions(),
        "interface": interface.name,
    }
