"""A whole run: check the input, get the model, train, evaluate, analyse, save and publish."""

import os
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import torch
from transformers import PrinterCallback, ProgressCallback
from transformers.utils import logging
from trl import get_peft_config

from agents import run_folder
from agents.compact import CompactFormat
from agents.decoder import context_length
from agents.models import load_model
from agents.options import AgentOptions
from agents.vocabulary import agent_mark, build_tokenizer
from hub_cards.cards import write_model_card
from hub_cards.publishing import Target, push
from training import output_folder, summary
from training.agent_files import check_context, check_model
from training.base import base_model, save_base
from training.callbacks import Interrupted
from training.curriculum import TaskSource
from training.monitoring import ProgressBar, Snapshots
from training.recipe import Settings, build_settings, given_values, recipe_text
from training.trainer import PPOTrainer
from tree_tasks.commands import say, usable_cores
from tree_tasks.errors import InputError, first_line
from tree_tasks.files import claim, library_versions, write_json, write_text
from tree_tasks.task_files import read_tasks
from tree_tasks.tasks import Task

DEEPEST_DEFAULT = {False: 5, True: 3}
"""The final evaluation's deepest trees, for the small model and for pretrained ones."""


def train(argv: list[str]) -> int:
    """Run the command line, and return its exit status."""
    logging.disable_progress_bar()
    given, checkpoint = output_folder.plan(given_values(argv))
    settings = build_settings(given)
    args, folder = settings.args, Path(given["output_dir"])
    if checkpoint:
        output_folder.check_unchanged(
            settings.recipe, checkpoint, may_extend="resume_from_checkpoint" in given
        )
    cores = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    torch.set_num_threads(settings.run.threads or (max(cores, 1) if settings.pretrained else 1))
    start = _load_named_model(settings)
    tasks, eval_depths = _check_tasks(settings, start)
    if checkpoint:
        output_folder.check_same_tasks(TaskSource(args, tasks).fingerprint, checkpoint)
    main = args.process_index == 0
    hub: dict[str, Any] = {
        "private": bool(args.hub_private_repo),
        "revision": args.hub_revision,
        "token": given.get("hub_token"),
    }
    repo_id = args.hub_model_id or folder.resolve().name
    if given.get("push_to_hub") and main:
        Target(repo_id, **hub).check_access()
    args.distributed_state.wait_for_everyone()

    with ExitStack() as held:
        began = time.monotonic()
        with args.main_process_first(local=True):
            if main:
                held.enter_context(claim(folder))
            model, tokenizer = start or _base(settings, checkpoint)
            if main:
                output_folder.prepare(folder, checkpoint)
                write_text(folder / run_folder.RECIPE_FILE, recipe_text(settings.recipe))
                if not start and not (folder / run_folder.BASE).exists():
                    save_base(model, tokenizer, folder / run_folder.BASE)
        trainer = _build_trainer(settings, model, tokenizer, tasks)
        try:
            _fit(trainer, checkpoint)
        except Interrupted as stop:
            say(
                f"Stopped at step {trainer.state.global_step}, with a checkpoint. To continue:\n  "
                f"{summary.resume_command(folder)}",
                quiet=not main,
            )
            return 128 + stop.signal_number
        finally:
            args.distributed_state.destroy_process_group()
        if main:
            _finish(
                trainer,
                settings,
                eval_depths,
                {"training_seconds": round(time.monotonic() - began), "resumed": checkpoint is not None},
            )
    if given.get("push_to_hub") and main:
        say(f"Published at {push(folder, repo_id, **hub).url}")
    return 0


def _load_named_model(settings: Settings) -> tuple[Any, Any] | None:
    config = settings.model
    if not config.model_name_or_path:
        return None
    options = AgentOptions(
        revision=config.model_revision, trust_remote_code=settings.args.trust_remote_code, device="cpu"
    )
    overrides = {"attn_implementation": config.attn_implementation} if config.attn_implementation else {}
    model, tokenizer, _ = load_model(config.model_name_or_path, options, **overrides)
    check_model(model, settings.args)  # The trainer checks too, but by then the folder has been cleared.
    return model, tokenizer


def _base(settings: Settings, checkpoint: Path | None) -> tuple[Any, Any]:
    args = settings.args
    if checkpoint and (checkpoint.parent / run_folder.BASE).exists():
        model, tokenizer, _ = load_model(str(checkpoint.parent / run_folder.BASE), AgentOptions(device="cpu"))
        return model, tokenizer
    return base_model(
        settings.small, k=args.k, name_pool=args.name_pool, seed=args.seed, quiet=args.process_index != 0
    )


def _check_tasks(settings: Settings, start: tuple[Any, Any] | None) -> tuple[list[Task] | None, list[int]]:
    """Make sure that every tree fits the model. Returns the user's own tasks, and the depths to evaluate."""
    args, run = settings.args, settings.run
    if start:
        mark = agent_mark(start[0]) or {}
        compact, context = (
            CompactFormat(start[1], args.k, name_pool=mark.get("name_pool")),
            context_length(start[0]),
        )
    else:
        context = settings.small.max_positions
        compact = CompactFormat(
            build_tokenizer(args.k, args.name_pool, context), args.k, name_pool=args.name_pool
        )

    def check(task: Task) -> None:
        if task.depth in args.depths:
            compact.check(task)
            check_context(compact, context, nodes=len(task.names), depth=task.depth)

    def check_depth(depth: int) -> int:
        check_context(compact, context, nodes=args.family(depth).max_nodes, depth=depth)
        return depth

    tasks = None
    if run.tasks:
        found = read_tasks(
            run.tasks, split="train", config=run.dataset_config, revision=run.dataset_revision, check=check
        )
        tasks = [task for task in found if task.depth in args.depths]
        TaskSource(args, tasks)
    for depth in [*(() if tasks else args.depths), *(run.eval_depths or ())]:
        check_depth(depth)
    depths = sorted(set(run.eval_depths or ()))
    with suppress(InputError):
        for depth in () if depths else range(1, DEEPEST_DEFAULT[settings.pretrained] + 1):
            depths.append(check_depth(depth))
    return tasks, depths


def _build_trainer(settings: Settings, model: Any, tokenizer: Any, tasks: list[Task] | None) -> PPOTrainer:
    try:
        return PPOTrainer(
            model, settings.args, tokenizer, tasks, [Snapshots()], get_peft_config(settings.model)
        )
    except ValueError as error:
        # How TRL and peft refuse a setting, such as a LoRA target that does not exist.
        raise InputError(first_line(error)) from error


def _fit(trainer: PPOTrainer, checkpoint: Path | None) -> None:
    progress = ProgressBar(trainer)
    for stock in (PrinterCallback, ProgressCallback):
        trainer.remove_callback(stock)
    trainer.add_callback(progress)
    if checkpoint:
        say(f"Continuing from {checkpoint}.", quiet=progress.bar.disable)
    with progress.bar:
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))


def _finish(
    trainer: PPOTrainer,
    settings: Settings,
    depths: list[int],
    timing: dict[str, Any],
) -> None:
    args, folder = settings.args, Path(settings.args.output_dir)
    trainer.save_model()
    stages = summary.write_metrics(trainer, folder)
    first_moves = summary.final_evaluation(settings, depths, folder) if settings.run.eval_episodes else None
    if settings.run.analyze:
        summary.final_analysis(settings, folder, max(depths))
    record = {
        "curriculum_complete": trainer.curriculum.complete,
        "stages": stages,
        "steps": trainer.state.global_step,
        "episodes": trainer.curriculum.episodes,
        "first_moves": first_moves,
        "task_fingerprint": trainer.tasks.fingerprint,
        "recipe": settings.recipe,
        "processes": args.world_size,
        "threads": torch.get_num_threads(),
        "device": args.device.type,
        **timing,
        "versions": library_versions(),
    }
    write_json(folder / run_folder.RUN_FILE, record)
    write_model_card(folder)
    (folder / output_folder.UNFINISHED).unlink()
    summary.report_stages(stages, trainer, folder)
    summary.next_steps(folder, args.k)
