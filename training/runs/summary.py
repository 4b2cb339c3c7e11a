"""The end of a run: its learning curve, evaluation, analysis and card, and what it prints about them."""

import gc
import shlex
from contextlib import suppress
from pathlib import Path

from agents import evaluate, load_agent, run_folder
from agents.circuits import analyze
from agents.circuits.report import print_summary
from agents.evaluation.report import success_label, trees_label
from agents.reporting.plotting import BLUE, GREEN, episode_axis, panels, save
from agents.reporting.tables import Table
from agents.run_folder import AGENT, RunRecord, StageRecord
from hub_cards.cards import model_card
from training.config import PPOConfig
from training.options import Values
from training.rl.checkpoints import checkpoints_in
from training.rl.curriculum import Curriculum
from training.runs.recipes import recipe_flags
from training.runs.settings import GIVEN_AGAIN, RunSettings, code_settings, task_reader
from tree_tasks import InputError, Interface
from tree_tasks.cli.terminal import console, program, say
from tree_tasks.errors import first_line
from tree_tasks.game.memory import ALL
from tree_tasks.game.tasks import RAGGED
from tree_tasks.sources.picking import OwnTasks
from tree_tasks.sources.task_files import TaskReader
from tree_tasks.storage.files import write_json, write_text
from tree_tasks.storage.folders import CARD_FILE, OutputFolder


def stage_records(curriculum: Curriculum, args: PPOConfig) -> list[StageRecord]:
    """Return what run.json says about each stage: its depth, its threshold, and when it was passed.

    An unpassed stage whose latest games did reach its threshold also gets their `recent_success`.
    """
    stages = []
    for number, depth in enumerate(curriculum.depths):
        stage: StageRecord = {
            "depth": depth,
            "threshold": None if args.stage_episodes else curriculum.thresholds[number],
            "passed_at": curriculum.passed_at[number] if number < len(curriculum.passed_at) else None,
        }
        if args.stages:
            stage["mixture"] = args.stages[number]
        stages.append(stage)
    last = stages[curriculum.stage]
    recent_success = curriculum.running_success / (curriculum.weight or 1)
    if not curriculum.complete and last["threshold"] and recent_success >= last["threshold"]:
        last["recent_success"] = recent_success
    return stages


def write_metrics(log: list[dict[str, float]], stages: list[StageRecord], folder: Path) -> None:
    """Write the logged metrics and the learning curve. Imitation has no stages, and only a loss to show."""
    curves = {"success": "success in training", "episode_length": "actions an episode"}
    if not stages:
        curves = {"loss": "loss on the moves of DFS"}
    history = [entry for entry in log if entry.keys() >= curves.keys()]
    write_json(folder / run_folder.METRICS_FILE, {"stages": stages, "history": history})
    figure, axes = panels(1, len(curves), (5 * len(curves), 3.3))
    episodes = [entry["episodes"] for entry in history]
    marker = "." if len(history) < 20 else ""
    for axis, key, colour in zip(axes, curves, (GREEN, BLUE), strict=False):
        axis.plot(episodes, [entry[key] for entry in history], color=colour, marker=marker)
        axis.set(ylabel=curves[key], ylim=(0, 1.02 if key == "success" else None))
        episode_axis(axis, stages)
    save(figure, folder / run_folder.CURVE_FILE)


def finish_run(
    folder: OutputFolder,
    record: RunRecord,
    settings: RunSettings,
    interfaces: list[Interface],
    eval_depths: list[int],
) -> None:
    """Evaluate and analyse the saved agent. Then write its card, and run.json, which marks a run as done.

    The settings may skip either of the first two. `record` gains the trees on which the agent was scored.
    """
    if settings.run.eval_episodes:
        record["scored_on"] = _evaluate_agent(folder.path, settings, interfaces, eval_depths)
    if settings.run.analyze and eval_depths:
        gc.collect()
        _analyze_agent(folder.path, settings, interfaces[0], max(eval_depths))
    with folder.writing() as staging:
        write_text(staging / CARD_FILE, model_card(folder.path, record))
        write_json(staging / run_folder.RUN_FILE, record)


def _evaluate_agent(
    folder: Path, settings: RunSettings, interfaces: list[Interface], depths: list[int]
) -> str:
    """Evaluate the saved agent beside DFS and random, and then alone in any further interface.

    It prints the results, and returns the trees that were scored, in words.
    """
    args, output_dir = settings.args, folder / run_folder.EVALUATION
    first, *others = interfaces
    agent = load_agent(
        folder,
        temperature=args.temperature,
        interface=first,
        device=str(args.device),
        dtype="bfloat16" if args.bf16 and args.decisions_only else "auto",  # As it was sampled in training.
        trust_remote_code=args.trust_remote_code,
    )
    agent.name = AGENT
    keywords, scored_on = _trees_to_score(settings, depths)
    keywords |= {"output_dir": output_dir, "seed": args.seed, "environment": settings.environment}
    keywords["memory"] = args.memory
    quiet = settings.family.from_scratch and not console().is_terminal
    results = evaluate([agent, "dfs", "random"], **keywords, interface=first, quiet=quiet)

    lines = []
    by_model = [[row for row in results["rows"] if row["model"] == name] for name in results["models"]]
    for rows in zip(*by_model, strict=True):
        label = trees_label(rows[0])
        if rows[0]["depth"] in args.trained_depths and "task_group" not in rows[0]:
            label += " (trained)"
        lines.append([label, rows[0]["episodes"], *map(success_label, rows)])
    for interface in others:
        name = f"{AGENT} in {interface.name}"
        for row in evaluate(agent, **keywords, names=[name], interface=interface, quiet=True)["rows"]:
            if row["model"] == name:
                lines.append([trees_label(row), row["episodes"], success_label(row)])
    say(f"Success on {scored_on} [95% interval]:")
    Table(["Trees", "Games", "Agent", "DFS", "Random"], lines).print()
    return scored_on


def evaluation_shape(args: PPOConfig) -> str:
    """Return the shape of the final evaluation's trees: ragged if the run's `shape` is, and else perfect."""
    return RAGGED if args.shape == RAGGED else "perfect"


def _trees_to_score(settings: RunSettings, depths: list[int]) -> tuple[Values, str]:
    """Return the keywords of `evaluate` that pick the final evaluation's trees, and those trees in words.

    They are freshly drawn, unless the run has the user's tasks and no `eval_depths`. Then they are the test
    split of those tasks, or the training trees if there is none.
    """
    args, run = settings.args, settings.run
    if run.tasks and "eval_depths" not in settings.operational:
        reader, held_out = task_reader(vars(run)), []
        if {"train", "test"} <= set(reader.splits):
            with suppress(InputError):  # A few queries may leave the test split empty.
                held_out = list(task_reader(vars(run), "test").trees())
        trained_depths = args.trained_depths
        trees = [tree for tree in held_out or reader.trees() if args.cut or tree.depth in trained_depths]
        if trees:
            trees.sort(key=lambda tree: tree.digest)  # If only some are played, those are a fair sample.
            tasks = list(OwnTasks(TaskReader(trees)).fixed(run.eval_episodes, args.seed))
            words = "the test split of its own tasks" if held_out else run_folder.TRAINING_TREES
            return {"tasks": tasks, "cut": args.cut}, words
    shape = evaluation_shape(args)
    drawn = {"depths": depths, "k": args.k, "goal_prior": args.goal_prior, "name_pool": args.name_pool}
    return drawn | {"shape": shape, "episodes": run.eval_episodes}, f"fresh {shape} trees"


def _analyze_agent(folder: Path, settings: RunSettings, interface: Interface, deepest: int) -> None:
    """Look for the saved agent's circuit in trees no deeper than `deepest`, save it and print the verdict.

    A pretrained model is not given deeper trees than it was trained on. Any error is printed, not raised.
    """
    args, output_dir = settings.args, folder / run_folder.ANALYSIS
    if not settings.family.from_scratch:
        deepest = min(deepest, max(args.depths))
    try:
        circuit = analyze(
            folder,
            output_dir,
            depth=min(deepest, settings.family.analysis.depth),
            seed=args.seed,
            environment=settings.environment,
            interface=interface,
            device=str(args.device),
            trust_remote_code=args.trust_remote_code,
            quiet=not console().is_terminal,
        )
    except Exception as error:  # The run's card and records must not be lost over this.
        say(f"The analysis was skipped: {first_line(error)}")
    else:
        print_summary(circuit, output_dir)


def print_stages(stages: list[StageRecord], curriculum: Curriculum, settings: RunSettings) -> None:
    """Print how each stage ended, and how to train on if one was not passed."""
    for number, stage in enumerate(stages):
        threshold, passed_at = stage["threshold"], stage["passed_at"]
        if passed_at is not None:
            ended = "ended" if threshold is None else f"passed {threshold}"
            outcome = f"{ended} after {passed_at:,} episodes"
        elif threshold is None:
            outcome = "did not reach its end"
        elif "recent_success" in stage:
            success = stage["recent_success"]
            outcome = f"won {success:.3f} of its recent games, but the run ended too soon to pass it"
        elif number == curriculum.stage:
            success = curriculum.running_success
            outcome = f"never passed its threshold of {threshold}: running success ended at {success:.3f}"
        else:
            outcome = "was never reached"
        say(f"Stage {number + 1} (depth {stage['depth']}) {outcome}.")
    if not curriculum.complete and checkpoints_in(Path(settings.args.output_dir)):
        command = f"{resume_command(settings)} --max_steps {2 * settings.args.max_steps}"
        say(f"The checkpoint is kept. To train on:\n  {command}")


def resume_command(settings: RunSettings) -> str:
    """Return the command that continues the run, with the flags that no stored file may supply."""
    values = {key: settings.operational.get(key) for key in GIVEN_AGAIN} | code_settings(vars(settings.run))
    flags = ["--resume_from_checkpoint", settings.args.output_dir, *recipe_flags(values)]
    return f"{program()} train {shlex.join(flags)}"


def print_next_steps(settings: RunSettings) -> None:
    """Print where the agent is, and the commands that play, evaluate and publish it."""
    folder, k = settings.args.output_dir, settings.args.k
    model = shlex.quote(folder)
    flags = "" if k == 3 else f" --k {k}"
    if settings.args.memory != ALL:
        flags += f" --memory {settings.args.memory}"
    for key, names in code_settings(vars(settings.run)).items():
        flags += f" --{key} {shlex.quote(names[0])}"
    say(
        f"\nThe agent is in {folder}, with {run_folder.CURVE_FILE}. Next:\n"
        f"  {program()} play --model {model}{flags}\n"
        f"  {program()} evaluate --model {model} dfs{flags} --shape full --output_dir "
        f"{shlex.quote(f'{folder}-irregular')}\n"
        f"  {program()} push {model} --repo_id USER/NAME --dry_run"
    )
