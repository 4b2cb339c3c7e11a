"""The end of a run: its metrics, learning curve, evaluation and analysis."""

import shlex
from collections import Counter
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from agents import evaluate, load_agent, run_folder
from agents.circuits import analyze
from agents.circuits.report import print_summary
from agents.evaluation import journal
from agents.evaluation.report import success_label
from agents.reporting.plotting import BLUE, GREEN, episode_axis, panels, save
from agents.run_folder import AGENT, StageRecord
from training.rl.checkpoints import checkpoints_in
from training.rl.curriculum import Curriculum
from training.rl.trainer import PPOTrainer
from training.runs.settings import Settings
from tree_tasks.commands import console, program, say
from tree_tasks.errors import InputError
from tree_tasks.interfaces import Interface
from tree_tasks.storage.files import write_json
from tree_tasks.variants import Environment


def stages_of(trainer: PPOTrainer) -> list[StageRecord]:
    progress = trainer.curriculum
    passed = [*progress.passed_at, *[None] * len(progress.depths)]
    stages: list[StageRecord] = [
        {"depth": depth, "threshold": None if trainer.args.stage_episodes else threshold, "passed_at": at}
        for depth, threshold, at in zip(progress.depths, progress.thresholds, passed, strict=False)
    ]
    for stage, mixture in zip(stages, trainer.args.stages or (), strict=False):
        stage["mixture"] = mixture
    recent, last = progress.running_success / (progress.weight or 1), stages[progress.stage]
    if last["passed_at"] is None and last["threshold"] and recent >= last["threshold"]:
        last["recent_success"] = recent
    return stages


def write_metrics(log: list[dict[str, Any]], stages: list[StageRecord], folder: Path) -> None:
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
    return f"{program()} train --resume_from_checkpoint {shlex.quote(str(folder))}{_code_flags(settings)}"


def _code_flags(settings: Settings) -> str:
    """The flags that run the user's code, which no stored file may set."""
    named = {
        key: value
        for key in ("environment", "interface")
        if ":" in (value := getattr(settings.run, key) or "")
    }
    return "".join(f" --{key} {shlex.quote(value)}" for key, value in named.items())


def final_evaluation(
    environment: Environment, interface: Interface, settings: Settings, depths: list[int], folder: Path
) -> list[float]:
    """Evaluate the saved files beside DFS and random. Returns how often each child is tried first."""
    args, where = settings.args, folder / run_folder.EVALUATION
    agent = load_agent(
        folder,
        temperature=args.temperature,
        interface=interface,
        device=str(args.device),
        trust_remote_code=args.trust_remote_code,
    )
    agent.name = AGENT
    results = evaluate(
        [agent, "dfs", "random"],
        where,
        depths=depths,
        k=args.k,
        goal_prior=args.goal_prior,
        name_pool=args.name_pool,
        episodes=settings.run.eval_episodes,
        seed=args.seed,
        environment=environment,
        interface=interface,
        quiet=not console().is_terminal,
    )
    title = f"Success on {settings.run.eval_episodes} fresh perfect trees a depth [95% interval]"
    table = Table("Depth", "Agent", "DFS", "Random", title=title, box=box.SIMPLE_HEAD)
    for depth in depths:
        trained = (
            " (trained)"
            if any(trees.depth == depth for stage in args.mixtures for trees in stage.trees)
            else ""
        )
        table.add_row(
            f"{depth}{trained}", *(success_label(row) for row in results["rows"] if row["depth"] == depth)
        )
    console().print(table)
    first = Counter(
        record["actions"][0]
        for record in journal.read_records(where / journal.FILE)
        if record["model"] == AGENT
    )
    shares = [first[child] / first.total() for child in range(1, args.k + 1)]
    say(f"Each child is tried first: {', '.join(f'{share:.1%}' for share in shares)}.")
    return shares


def final_analysis(
    environment: Environment, interface: Interface, settings: Settings, folder: Path, deepest: int
) -> None:
    args, where = settings.args, folder / run_folder.ANALYSIS
    depth = min(
        deepest,
        settings.kind.analysis[0],
        deepest if settings.kind.tiny else max(args.depths),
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
    except InputError as error:  # The agent is saved and evaluated; that must not be lost over this.
        say(f"The analysis was skipped: {error}")
    else:
        print_summary(circuit, where)


def next_steps(folder: Path, settings: Settings) -> None:
    model, k = shlex.quote(str(folder)), settings.args.k
    flags = ("" if k == 3 else f" --k {k}") + _code_flags(settings)
    say(
        f"\nThe agent is in {folder}, with {run_folder.CURVE_FILE}. Next:\n"
        f"  {program()} play --model {model}{flags}\n"
        f"  {program()} evaluate --model {model} dfs{flags} --shape full --output_dir "
        f"{shlex.quote(f'{folder}-irregular')}\n"
        f"  {program()} push {model} --repo_id USER/NAME --dry_run"
    )
