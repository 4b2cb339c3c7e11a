"""A whole run: check the input, get the model, train, evaluate, analyse, save and publish."""

import copy
import gc
import os
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerBase, PrinterCallback, ProgressCallback
from transformers.utils import logging
from trl import get_peft_config

from agents import run_folder
from agents.decoding.decoder import context_length
from agents.families.config import AgentConfig
from agents.families.loading import load_model
from agents.options import AgentOptions
from agents.rendering.vocabulary import build_tokenizer
from agents.rendering.words import WordFormat
from agents.run_folder import RunRecord
from hub_cards.cards import model_card
from hub_cards.publishing import Target, push
from training.history import facts_of
from training.imitation import ImitationTrainer
from training.preparing import adopt_format, check_fits, check_model, interfaces_to_train_in
from training.pretrain import adapt
from training.pretrain.base import base_model
from training.pretrain.calls import warm_up
from training.rl.callbacks import Interrupted
from training.rl.curriculum import Curriculum
from training.rl.trainer import PPOTrainer
from training.runs import summary
from training.runs.folder import RunFolder
from training.runs.monitoring import FirstStep, ProgressBar, Snapshots
from training.runs.recipes import over
from training.runs.settings import Settings, build_settings, given_values, own_reader, suited_to_tasks
from training.saving import save_agent
from training.tasks import StageTasks
from tree_tasks.cli.terminal import say, usable_cores
from tree_tasks.errors import InputError
from tree_tasks.game.episode import Episode
from tree_tasks.game.tasks import Task
from tree_tasks.game.variants import Environment, load_environment, variant_name
from tree_tasks.interfaces import Interface
from tree_tasks.sources.benchmark import FIND
from tree_tasks.storage.files import JsonObject, library_versions, write_json


def train(argv: list[str]) -> int:
    """Run the command line, and return its exit status."""
    logging.disable_progress_bar()
    given = given_values(argv)
    folder = RunFolder(given)
    resumes = bool(given.get("resume_from_checkpoint"))
    given = folder.kept | given | {"output_dir": str(folder.path)}
    settings = build_settings(over(suited_to_tasks(given), given), folder.stored if resumes else None)
    args, checkpoint = settings.args, folder.checkpoint
    cores = usable_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    torch.set_num_threads(settings.run.threads or (1 if settings.family.tiny else max(cores, 1)))
    environment = load_environment(settings.run.environment)
    start = _base(settings, None) if settings.small.architecture == "paper" else _load_named_model(settings)
    tokenizer = start[1] if start else build_tokenizer(args.k, args.name_pool, settings.small.max_positions)
    interfaces = interfaces_to_train_in(start and start[0], settings.run.interface)
    tasks, eval_depths = _check_tasks(settings, start and start[0], tokenizer, interfaces)
    folder.check_unchanged(settings, StageTasks.of(args, tasks).fingerprint, may_extend=resumes)
    folder.check_room(settings, tokenizer)
    main = args.process_index == 0
    hub: JsonObject = {
        "private": bool(args.hub_private_repo),
        "revision": args.hub_revision,
        "token": given.get("hub_token"),
    }
    repo_id = args.hub_model_id or folder.path.resolve().name
    if given.get("push_to_hub") and main:
        Target(repo_id, **hub).check_access()
    args.distributed_state.wait_for_everyone()

    with ExitStack() as held:
        began = time.monotonic()
        with args.main_process_first(local=True):
            if main:
                held.enter_context(folder.claim())
            model, tokenizer = start or _base(settings, checkpoint)
        if settings.run.call_steps or settings.run.recall_steps:
            model, tokenizer = _stored_base(checkpoint) or _warmed_up(model, tokenizer, settings, interfaces)
        base = copy.deepcopy((model, tokenizer)) if settings.has_base else ()
        del start
        first_step = FirstStep(partial(folder.begin, settings, base))
        del base
        try:
            with first_step.guarding(folder.path):
                callbacks = [first_step, Snapshots(args, lambda: trainer.episodes)]
                adapter = get_peft_config(settings.model)
                trainer: ImitationTrainer | PPOTrainer = (
                    ImitationTrainer(model, args, tokenizer, tasks, callbacks)
                    if settings.run.imitation
                    else PPOTrainer(
                        model,
                        args,
                        tokenizer,
                        tasks,
                        callbacks,
                        adapter,
                        environment=environment,
                        interface=interfaces,
                    )
                )
                trainer.model.config.tree_tasks["history"][-1] |= facts_of(settings.recipe)
                trainer.began = began  # The base counts too. Reading a checkpoint moves this back.
                _fit(trainer, checkpoint)
        except Interrupted as stop:
            say(
                f"Stopped at step {trainer.state.global_step}, with a checkpoint. To continue:\n  "
                f"{summary.resume_command(folder.path, settings)}",
                quiet=not main,
            )
            return 128 + stop.signal_number
        finally:
            args.distributed_state.destroy_process_group()
        if main:
            record = _save(trainer, settings, folder) | {
                "interface": interfaces[0].name,
                "resumed": bool(checkpoint),
            }
            progress = trainer.curriculum if isinstance(trainer, PPOTrainer) else None
            trainer.accelerator.free_memory()
            del (
                trainer,
                model,
                callbacks,
            )  # The evaluation loads the saved agent, and needs the device's memory.
            gc.collect()
            _finish(record, progress, settings, folder, eval_depths, environment, interfaces)
    if given.get("push_to_hub") and main:
        say(f"Published at {push(folder.path, repo_id, **hub).url}")
    return 0


def _load_named_model(settings: Settings) -> tuple[PreTrainedModel, PreTrainedTokenizerBase] | None:
    config = settings.model
    if not config.model_name_or_path:
        return None
    options = AgentOptions(
        revision=config.model_revision, trust_remote_code=settings.args.trust_remote_code, device="cpu"
    )
    overrides = {"attn_implementation": config.attn_implementation} if config.attn_implementation else {}
    model, tokenizer, _ = load_model(config.model_name_or_path, options, **overrides)
    args, run = settings.args, settings.run
    check_model(model, args)
    if run.single_tokens and not getattr(AgentConfig.of(model), "name_pool", None):
        model, tokenizer = adapt.with_single_tokens(model, tokenizer, k=args.k, name_pool=args.name_pool)
    if run.keep_layers != "all":
        had = model.config.num_hidden_layers
        count = adapt.layers_through_induction(model) if run.keep_layers == "auto" else int(run.keep_layers)
        model = adapt.with_layers(model, count)
        settings.recipe["keep_layers"] = str(count)
        say(f"Keeping the lowest {count} of the model's {had} layers.", quiet=args.process_index != 0)
    return model, tokenizer


def _warmed_up(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    settings: Settings,
    interfaces: list[Interface],
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    run = settings.run
    adapter = get_peft_config(settings.model)
    args = copy.copy(settings.args)

    args.seed = args.seed if run.warm_up_seed is None else run.warm_up_seed
    return warm_up(
        model,
        tokenizer,
        args,
        run.call_steps,
        adapter,
        interfaces,
        run.recall_steps,
        run.recall_layers,
        run.call_layers,
        run.recall_tokens,
    ), tokenizer


def _stored_base(checkpoint: Path | None) -> tuple[PreTrainedModel, PreTrainedTokenizerBase] | None:
    if not (checkpoint and (checkpoint.parent / run_folder.BASE).exists()):
        return None
    return load_model(str(checkpoint.parent / run_folder.BASE), AgentOptions(device="cpu"))[:2]


def _base(settings: Settings, checkpoint: Path | None) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    args = settings.args
    return _stored_base(checkpoint) or base_model(
        settings.small, k=args.k, name_pool=args.name_pool, seed=args.seed, quiet=args.process_index != 0
    )


def _check_tasks(
    settings: Settings,
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    interfaces: list[Interface],
) -> tuple[list[Task] | None, list[int]]:
    """Make sure that every tree fits the model. Returns the user's own tasks, and the depths to evaluate."""
    args, run = settings.args, settings.run
    context = context_length(model) if model else settings.small.max_positions
    format = (
        adopt_format(model, tokenizer, args, interfaces)[0]
        if model
        else WordFormat(tokenizer, args.k, args.name_pool)
    )
    trained = {trees.depth for stage in args.mixtures for trees in stage.trees if trees.shape != FIND}
    checked: set[str] = set()

    def check(task: Task) -> None:
        if task.depth in trained and not args.cut and task.tree_id not in checked:
            checked.add(task.tree_id)
            check_fits(format, context, task, Episode, interfaces)

    def check_depth(depth: int) -> int:
        check_fits(format, context, args.family(depth, summary.drawn_shape(settings)), Episode, interfaces)
        return depth

    tasks = None
    if run.tasks:
        tasks = list(own_reader(vars(run), "train").trees(check))
    for trees in StageTasks.of(args, tasks).kinds if args.cut or FIND in str(args.stages) else ():
        check_fits(format, context, trees, Episode, interfaces)
    for depth in [*(() if run.tasks else sorted(trained)), *(run.eval_depths or ())]:
        check_depth(depth)
    depths = sorted(set(run.eval_depths or ()))
    with suppress(InputError):
        for depth in () if depths else range(1, settings.family.deepest_evaluation + 1):
            depths.append(check_depth(depth))
    return tasks, depths


def _fit(trainer: ImitationTrainer | PPOTrainer, checkpoint: Path | None) -> None:
    progress = ProgressBar(trainer)
    for stock in (PrinterCallback, ProgressCallback):
        trainer.remove_callback(stock)
    trainer.add_callback(progress)
    if checkpoint:
        say(f"Continuing from {checkpoint}.", quiet=progress.bar.disable)
    with progress.bar:
        trainer.train(resume_from_checkpoint=checkpoint and str(checkpoint))


def _save(trainer: ImitationTrainer | PPOTrainer, settings: Settings, output: RunFolder) -> RunRecord:
    """Write the agent and its metrics, and return what the trainer knows of the run."""
    args = settings.args
    seconds = round(time.monotonic() - trainer.began)
    stages = summary.stages_of(trainer) if isinstance(trainer, PPOTrainer) else []
    with output.writing() as staging:
        save_agent(trainer.model, trainer.processing_class, staging)
        summary.write_metrics(trainer.state.log_history, stages, staging)
    return {
        "curriculum_complete": all(stage["passed_at"] is not None for stage in stages),
        "stages": stages,
        "steps": trainer.state.global_step,
        "episodes": trainer.episodes,
        "first_moves": None,
        "task_fingerprint": trainer.tasks.fingerprint,
        "environment": variant_name(trainer.environment),
        "recipe": settings.recipe,
        "processes": args.world_size,
        "threads": torch.get_num_threads(),
        "device": args.device.type,
        "processor": torch.cpu.get_capabilities().get("cpu_name"),
        "training_seconds": seconds,
        "versions": library_versions(),
    }


def _finish(
    record: RunRecord,
    progress: Curriculum | None,
    settings: Settings,
    output: RunFolder,
    depths: list[int],
    environment: Environment,
    interfaces: list[Interface],
) -> None:
    folder = output.path
    if settings.run.eval_episodes:
        record |= summary.final_evaluation(environment, interfaces, settings, depths, folder)
    if settings.run.analyze and depths:
        gc.collect()
        summary.final_analysis(environment, interfaces[0], settings, folder, max(depths))
    output.write_card(model_card(folder, record))
    with output.writing() as staging:
        write_json(staging / run_folder.RUN_FILE, record)
    if progress:
        summary.report_stages(record["stages"], progress, folder, settings)
    summary.next_steps(folder, settings)
