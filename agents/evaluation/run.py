"""An evaluation run: check everything, play what is missing, and write the results."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from agents.evaluation import journal
from agents.evaluation.cost import Cost, cost_text, perfect_cost
from agents.evaluation.ledger import SETTINGS_FILE, Ledger
from agents.evaluation.plan import Plan, Slot
from agents.evaluation.playing import Numbered, play_episodes
from agents.evaluation.report import MISTAKES_FILE, PLOT_FILE, REPORT_FILE, write_plots, write_report
from agents.evaluation.schema import Description, Results
from agents.evaluation.task_set import TaskSet
from agents.families.config import warn_of_other_environment
from agents.loading import open_agent
from agents.options import BUILT_IN, AgentOptions
from agents.rollouts import Agent
from tree_tasks.cli.terminal import progress_bar, say
from tree_tasks.errors import InputError, require_at_least, require_at_most, require_one_of
from tree_tasks.game.episode import Episode
from tree_tasks.game.tasks import NAME_POOL, TaskFamily
from tree_tasks.game.variants import Environment, load_environment, variant_name
from tree_tasks.sources.benchmark import HORIZON, HORIZON_DEPTH, HORIZON_GAMES, HORIZON_STEPS
from tree_tasks.sources.records import task_from_record
from tree_tasks.sources.task_files import TaskInput
from tree_tasks.storage.files import NEWEST_FORMAT, library_versions, read_json, write_json
from tree_tasks.storage.folders import OutputFolder

RESULTS_FILE = "results.json"
EVALUATION_FILES = (RESULTS_FILE, REPORT_FILE, PLOT_FILE, MISTAKES_FILE, SETTINGS_FILE, journal.FILE)
MAX_STEPS = 10_000_000
Model = str | os.PathLike[str] | Agent


def evaluate(
    models: Model | Sequence[Model],
    output_dir: str | os.PathLike[str],
    *,
    depths: Sequence[int] | None = None,
    shape: str | Sequence[str] | None = None,
    k: int | None = None,
    goal_prior: Sequence[float] | None = None,
    name_pool: int = NAME_POOL,
    episodes: int | None = None,
    seed: int = 0,
    tasks: TaskInput | None = None,
    split: str | None = None,
    dataset_config: str | None = None,
    dataset_revision: str | None = None,
    lenient: bool = False,
    step_limit: int | None = None,
    environment: Environment | str | None = None,
    benchmark: str | None = None,
    names: Sequence[str] | None = None,
    token_budget: int | None = None,
    dry_run: bool = False,
    overwrite: bool = False,
    quiet: bool = False,
    **options: Any,
) -> Results:
    """Play every model on the same tasks, and return what is written to `results.json`.

    Calling it again continues the run, or adds to it. With `dry_run`, it returns only `cost`, by model.
    `options` are the fields of `AgentOptions`. docs/evaluation.md describes the arguments and the results.
    """
    agent_options, folder = AgentOptions(**options), OutputFolder(output_dir, "evaluate")
    require_at_least(1, step_limit=step_limit, token_budget=token_budget)
    require_at_most(MAX_STEPS, step_limit=step_limit)
    folder.require_free(*EVALUATION_FILES)
    sources = _by_name(models, names)
    if benchmark:
        require_one_of((HORIZON,), benchmark=benchmark)
        fixed = {
            "depths": depths,
            "shape": shape,
            "k": k,
            "goal_prior": goal_prior,
            "tasks": tasks,
            "split": split,
        }
        for name in filter(fixed.get, fixed) if not lenient else ["lenient"]:
            raise InputError(f"the benchmark {benchmark} has its own trees and rules; leave out {name}.")
        depths, episodes, step_limit = [HORIZON_DEPTH], episodes or HORIZON_GAMES, step_limit or HORIZON_STEPS
    shapes = [shape] if isinstance(shape, str) else shape
    task_set = TaskSet(
        tasks,
        depths,
        shapes,
        episodes,
        k,
        goal_prior,
        seed,
        split,
        dataset_config,
        dataset_revision,
        name_pool,
    )
    plan = Plan(task_set, seed, lenient, step_limit, load_environment(environment), horizon=bool(benchmark))
    ledger = Ledger(folder, plan, afresh=overwrite)
    if dry_run:
        costs = {name: _cost(ledger, name, agent_options) for name in sources}
        say("\n".join(cost_text(*each) for each in costs.items()), quiet=quiet)
        return cast(Results, {"cost": costs})
    first, used = plan.environment(task_from_record(ledger.first_task), lenient=lenient), set[str]()

    def load(source: Model) -> Agent:
        if isinstance(source, Agent):
            return source
        agent, its_options = open_agent(
            os.fspath(source), next(iter(plan.fingerprints.counts)).k, agent_options
        )
        used.update(its_options)
        return agent

    # Every model is checked before any plays, but only one is held in memory at a time.
    described = {}
    agent: Agent | None
    for name, source in reversed(sources.items()):
        agent = None
        agent = load(source)
        _check_tasks(agent, plan)
        described[name] = (_describe(agent, name, first), agent.interface)
        warn_of_other_environment(name, described[name][0].get("trained_in"), variant_name(plan.environment))
    agent_options.warn_unused(used, " or ".join(sources))

    with folder.claim():
        ledger, spent = (
            Ledger(folder, plan, afresh=overwrite),
            Counter[str](),
        )  # As it is now that it is ours.
        for name in sources:
            ledger.admit(name, *described[name])
        ledger.begin(list(sources))
        for name, source in sources.items():
            if next(_games_left(ledger, name), None):
                if agent_options.base_url and source not in BUILT_IN and not quiet:
                    say(cost_text(name, _cost(ledger, name, agent_options)))
                _play(ledger, name, agent or load(source), first, spent, token_budget, quiet)
            agent = None
        return _write_results(ledger)


def read_results(folder: Path) -> Results:
    return cast(Results, read_json(folder / RESULTS_FILE))


def _by_name(models: Model | Sequence[Model], names: Sequence[str] | None) -> dict[str, Model]:
    sources = [models] if isinstance(models, str | os.PathLike | Agent) else list(models)
    names = [names] if isinstance(names, str) else names
    names = names or [source.name if isinstance(source, Agent) else os.fspath(source) for source in sources]
    if len(names) != len(sources):
        raise InputError(f"there are {len(names)} names for {len(sources)} models; give one for each.")
    if not names or len(set(names)) < len(names):
        raise InputError("give at least one model, and each only once.")
    return dict(zip(names, sources, strict=True))


def _describe(agent: Agent, name: str, first: Episode) -> Description:
    """As it will be read back."""
    described = {**agent.describe(), "interface": agent.interface.name}
    if prompt := agent.first_prompt(first):
        described["first_prompt"] = prompt
    return dict(json.loads(json.dumps(described | ({} if name == agent.name else {"model": agent.name}))))


def _check_tasks(agent: Agent, plan: Plan) -> None:
    """A game of the horizon sees little of its tree, so the tree's size is no obstacle."""
    try:
        if plan.horizon:
            agent.check(TaskFamily(1).task(0, 0))
        elif type(agent).check is not Agent.check:
            for _ in plan.tasks.read(agent.check):
                pass
    except InputError as error:
        raise InputError(f"{agent.name}: {error}") from None


def _games_left(ledger: Ledger, name: str) -> Iterator[tuple[int, Slot, Episode]]:
    finished = ledger.finished(name)
    return (game for game in ledger.plan.games(by_place=ledger.is_early) if game[1] not in finished)


def _cost(ledger: Ledger, name: str, options: AgentOptions) -> Cost:
    return perfect_cost((episode for _, _, episode in _games_left(ledger, name)), options.briefing())


def _play(
    ledger: Ledger,
    name: str,
    agent: Agent,
    first: Episode,
    spent: Counter[str],
    budget: int | None,
    quiet: bool,
) -> None:
    """No game begins once the budget is spent. Those under way are finished."""
    slots: dict[int, Slot] = {}
    counts, said = ledger.plan.fingerprints.counts, 0

    def games() -> Iterator[Numbered]:
        for index, slot, episode in _games_left(ledger, name):
            if budget and spent.total() >= budget:
                ledger.ask(name, {slot.cell: slot.number})  # The games before this one make a row.
                return ledger.save()
            slots[index] = slot
            yield index, episode

    def say_notes() -> int:
        notes = ledger.models[name].get("notes") or ()
        for note in notes[said:]:
            say(f"{name}: {note}", quiet=quiet)
        return len(notes)

    said, done = say_notes(), sum(slot.number < counts.get(slot.cell, 0) for slot in ledger.finished(name))
    with progress_bar(quiet=quiet) as bar, ledger.folder.append(journal.FILE) as file:
        line = bar.add_task(name, total=sum(counts.values()), completed=done)
        for index, episode in play_episodes(agent, games()):
            if (known := ledger.models[name]).get("source") == "endpoint":  # It learns as it plays.
                ledger.update(name, _describe(agent, name, first))
                if ledger.models[name] != known:
                    ledger.save()
                    said = say_notes()
            record = journal.episode_record(name, index, episode, agent.interface)
            if not ledger.is_early:
                record["number"] = slots.pop(index).number
            file.write(journal.line_of(record))
            file.flush()
            spent.update(read=episode.prompt_tokens, written=episode.reply_tokens)
            usage = (
                f" (tokens: {spent['read']:,} in, {spent['written']:,} out)" if episode.prompt_tokens else ""
            )
            bar.update(line, advance=1, description=name + usage)


def _write_results(ledger: Ledger) -> Results:
    (rows, fingerprints, unfinished), tasks = ledger.rows(), ledger.plan.tasks
    drawn = tasks.source is None
    results = {
        "rows": rows,
        **ledger.rules,
        "task_fingerprint": fingerprints.overall(),
        "models": ledger.models,
    }
    results |= {"unfinished": unfinished, "versions": library_versions()}
    results["tasks"] = {"drawn": drawn, "split": tasks.split, "name_pool": tasks.name_pool if drawn else None}
    if ledger.plan.horizon:  # A reader of format 1 would take these rows for whole games.
        results |= {"format_version": NEWEST_FORMAT, "step_limit": ledger.plan.step_limit}
    with ledger.folder.writing() as staging:
        write_json(staging / RESULTS_FILE, results)
        stored = read_results(staging)
        write_plots(staging, stored)
        write_report(staging / REPORT_FILE, stored, journal.read_records(ledger.folder.path / journal.FILE))
    return stored
