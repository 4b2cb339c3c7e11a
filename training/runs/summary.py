"""The end of a run: its metrics, learning curve, evaluation and analysis."""

import shlex
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from rich import box
from rich.table import Table

from agents import evaluate, load_agent, run_folder
from agents.circuits import analyze
from agents.circuits.report import print_summary
from agents.evaluation import journal
from agents.evaluation.report import success_label, trees_label
from agents.reporting.plotting import BLUE, GREEN, episode_axis, panels, save
from agents.run_folder import AGENT, RunRecord, StageRecord
from training.conditions import Values
from training.rl.checkpoints import checkpoints_in
from training.rl.curriculum import Curriculum
from training.rl.trainer import PPOTrainer
from training.runs.recipes import recipe_flags
from training.runs.settings import PUBLISHING, Settings, code_flags, quiet_reader
from tree_tasks.cli.terminal import console, program, say
from tree_tasks.errors import InputError, first_line
from tree_tasks.game.tasks import RAGGED
from tree_tasks.game.variants import Environment
from tree_tasks.interfaces import Interface
from tree_tasks.sources.picking import OwnTasks
from tree_tasks.sources.task_files import TaskReader
from tree_tasks.storage.files import write_json


def stages_of(trainer: PPOTrainer) -> list[StageRecord]:
    progress = trainer.curriculum
    passed = [*progress.passed_at, *[None] * len(progress.depths)]
    stages: list[StageRecord] = [
        {"depth": depth, "threshold": None if trainer.args.stage_episodes else threshold, "passed_at": at}
        for depth, threshold, at in zip(progress.depths, progress.thresholds, passed, strict=False)
    ]
    for stage, mixture in zip(stages, trainer.args.stages or (), strict=False):
        stage["mixture"] = mixture
    recent = progress.running_success / (progress.weight or 1)
    last = stages[progress.stage]
    if last["passed_at"] is None and last["threshold"] and recent >= last["threshold"]:
        last["recent_success"] = recent
    return stages


def write_metrics(log: list[dict[str, float]], stages: list[StageRecord], folder: Path) -> None:
    """Write the logged history and its figure. Imitation plays no games, so it has only a loss."""
    curves = {"success": "success in training", "episode_length": "actions an episode"}
    curves = curves if stages else {"loss": "loss on the moves of DFS"}
    history = [entry for entry in log if entry.keys() >= curves.keys()]
    write_json(folder / run_folder.METRICS_FILE, {"stages": stages, "history": history})
    figure, axes = panels(1, len(curves), (5 * len(curves), 3.3))
    for axis, (key, label), colour in zip(axes, curves.items(), (GREEN, BLUE), strict=False):
        axis.plot(
            [entry["episodes"] for entry in history],
            [entry[key] for entry in history],
            color=colour,
            marker="." if len(history) < 20 else "",
        )
        axis.set_ylabel(label)
        axis.set_ylim(0, 1.02 if key == "success" else None)
        episode_axis(axis, stages)
    save(figure, folder / run_folder.CURVE_FILE)


def report_stages(stages: list[StageRecord], progress: Curriculum, folder: Path, settings: Settings) -> None:
    for number, stage in enumerate(stages, 1):
        title = f"Stage {number} (depth {stage['depth']})"
        if stage["passed_at"] is not None:
            ended = "ended" if stage["threshold"] is None else f"passed {stage['threshold']}"
            say(f"{title} {ended} after {stage['passed_at']:,} episodes.")
        elif stage["threshold"] is None:
            say(f"{title} did not reach its end.")
        elif "recent_success" in stage:
            say(
                f"{title} won {stage['recent_success']:.3f} of its recent games, but the run ended "
                "too soon to pass it."
            )
        elif number - 1 == progress.stage:
            say(
                f"{title} never passed its threshold of {stage['threshold']}: running success ended at "
                f"{progress.running_success:.3f}."
            )
        else:
            say(f"{title} was never reached.")
    if not progress.complete and checkpoints_in(folder):
        say(
            f"The checkpoint is kept. To train on:\n  {resume_command(folder, settings)} --max_steps "
            f"{2 * settings.args.max_steps}"
        )


def resume_command(folder: Path, settings: Settings) -> str:
    asked = {key: settings.operational.get(key) for key in (*PUBLISHING, "trust_remote_code")}
    flags = shlex.join(["--resume_from_checkpoint", str(folder), *recipe_flags(asked)])
    return f"{program()} train {flags}{_code_flags(settings)}"


def _code_flags(settings: Settings, most: int | None = None) -> str:
    """The flags that run the user's code, each with up to `most` values."""
    return "".join(
        f" --{key} {shlex.join(names[:most])}" for key, names in code_flags(vars(settings.run)).items()
    )


def final_evaluation(
    environment: Environment, interfaces: list[Interface], settings: Settings, depths: list[int], folder: Path
) -> RunRecord:
    """Evaluate the saved files beside DFS and random, and then in any further interface."""
    interface, *others = interfaces
    args = settings.args
    where = folder / run_folder.EVALUATION
    agent = load_agent(
        folder,
        temperature=args.temperature,
        interface=interface,
        device=str(args.device),
        dtype="bfloat16" if args.bf16 and args.decisions_only else "auto",  # As it was sampled in training.
        trust_remote_code=args.trust_remote_code,
    )
    agent.name = AGENT
    trees, scored_on = _trees_to_score(settings, depths)
    results = evaluate(
        [agent, "dfs", "random"],
        where,
        **trees,
        seed=args.seed,
        environment=environment,
        interface=interface,
        quiet=settings.family.tiny and not console().is_terminal,
    )
    table = Table("Trees", "Games", "Agent", "DFS", "Random", box=box.SIMPLE_HEAD)
    by_model = [[row for row in results["rows"] if row["model"] == name] for name in results["models"]]
    for rows in zip(*by_model, strict=True):
        trained = " (trained)" * (
            rows[0]["depth"] in _trained_depths(settings) and "task_group" not in rows[0]
        )
        table.add_row(trees_label(rows[0]) + trained, str(rows[0]["episodes"]), *map(success_label, rows))
    for other in others:
        name = f"{AGENT} in {other.name}"
        more = evaluate(
            agent,
            where,
            **trees,
            names=[name],
            seed=args.seed,
            environment=environment,
            interface=other,
            quiet=True,
        )
        for row in (row for row in more["rows"] if row["model"] == name):
            table.add_row(trees_label(row), str(row["episodes"]), success_label(row))
    say(f"Success on {scored_on} [95% interval]:")
    console().print(table)
    own = (played.record["actions"] for played in journal.read_episodes(where) if played.model == AGENT)
    first = Counter(actions[0] for actions in own if actions)

    shares = [first[child] / max(first.total(), 1) for child in range(1, args.k + 1)]
    say(f"Each child is tried first: {', '.join(f'{share:.1%}' for share in shares)}.")
    return {"first_moves": shares, "scored_on": scored_on}


def drawn_shape(settings: Settings) -> str:
    """Of the trees that are drawn for the final evaluation."""
    return RAGGED if settings.args.shape == RAGGED and not settings.run.tasks else "perfect"


def _trained_depths(settings: Settings) -> set[int]:
    return {trees.depth for stage in settings.args.mixtures for trees in stage.trees}


def _trees_to_score(settings: Settings, depths: list[int]) -> tuple[Values, str]:
    """Arguments for `evaluate`, and the same in words. A run on the user's tasks is scored on those."""
    args, run = settings.args, settings.run
    if not run.tasks or "eval_depths" in settings.operational:
        drawn = {"depths": depths, "k": args.k, "goal_prior": args.goal_prior, "name_pool": args.name_pool}
        shape = drawn_shape(settings)
        return drawn | {"shape": shape, "episodes": run.eval_episodes}, f"fresh {shape} trees"
    reader = quiet_reader(vars(run), "train")
    trained = list(reader.trees())
    unseen = []
    if {"train", "test"} <= set(reader.splits):
        with suppress(InputError):  # A few queries may leave the test split empty.
            unseen = list(quiet_reader(vars(run), "test").trees())
    held_out = bool(unseen)
    trees = [tree for tree in unseen or trained if args.cut or tree.depth in _trained_depths(settings)]
    if not trees:
        return _trees_to_score(replace(settings, run=replace(run, tasks=None)), depths)
    trees.sort(key=lambda tree: tree.digest)  # If there are more than are played, those are a fair sample.
    tasks = list(OwnTasks(TaskReader(trees)).fixed(run.eval_episodes, args.seed))
    return {
        "tasks": tasks,
        "cut": args.cut,
    }, "the test split of its own tasks" if held_out else run_folder.TRAINING_TREES


def final_analysis(
    environment: Environment, interface: Interface, settings: Settings, folder: Path, deepest: int
) -> None:
    args = settings.args
    where = folder / run_folder.ANALYSIS
    depth = min(
        deepest,
        settings.family.analysis.depth,
        deepest if settings.family.tiny else max(args.depths),
    )
    try:
        circuit = analyze(
            folder,
            where,
            depth=depth,
            seed=args.seed,
            environment=environment,
            interface=interface,
            device=str(args.device),
            trust_remote_code=args.trust_remote_code,
            quiet=not console().is_terminal,
        )
    except Exception as error:  # The run's card and records must not be lost over this.
        say(f"The analysis was skipped: {first_line(error)}")
    else:
        print_summary(circuit, where)


def next_steps(folder: Path, settings: Settings) -> None:
    model = shlex.quote(str(folder))
    k = settings.args.k
    flags = ("" if k == 3 else f" --k {k}") + _code_flags(settings, 1)
    say(
        f"\nThe agent is in {folder}, with {run_folder.CURVE_FILE}. Next:\n"
        f"  {program()} play --model {model}{flags}\n"
        f"  {program()} evaluate --model {model} dfs{flags} --shape full --output_dir "
        f"{shlex.quote(f'{folder}-irregular')}\n"
        f"  {program()} push {model} --repo_id USER/NAME --dry_run"
    )
