"""An evaluation run: check everything, play what is missing, and write the results."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, cast

from agents.evaluation import journal
from agents.evaluation.cost import Cost, cost_text, perfect_cost
from agents.evaluation.journal import Journal
from agents.evaluation.ledger import SETTINGS_FILE, Ledger
from agents.evaluation.plan import Plan
from agents.evaluation.played import Played, Slot
from agents.evaluation.playing import Numbered, play_episodes
from agents.evaluation.report import MISTAKES_FILE, PLOT_FILE, REPORT_FILE
from agents.evaluation.results import write_results
from agents.evaluation.roster import Model, Roster, by_name
from agents.evaluation.schema import RESULTS_FILE, Results
from agents.options import AgentOptions
from tree_tasks.cli.terminal import progress_bar, say
from tree_tasks.errors import require_at_least, require_at_most
from tree_tasks.game.episode import Episode
from tree_tasks.game.tasks import NAME_POOL
from tree_tasks.game.variants import Environment, load_environment
from tree_tasks.interfaces.loading import load_interface
from tree_tasks.sources.benchmark import HORIZON, HORIZON_GAMES, HORIZON_STEPS, MAX_TASKS
from tree_tasks.sources.named import source_of
from tree_tasks.sources.picking import ShuffledQueries, TaskOptions
from tree_tasks.sources.records import task_from_record
from tree_tasks.sources.task_files import FilePath, TaskInput
from tree_tasks.storage.folders import OutputFolder

EVALUATION_FILES = (RESULTS_FILE, REPORT_FILE, PLOT_FILE, MISTAKES_FILE, SETTINGS_FILE, *journal.FILES)
MAX_STEPS = 10_000_000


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
    queries: FilePath | None = None,
    cut: Sequence[int] | None = None,
    shuffle_queries: bool = False,
    hierarchies: Sequence[str] | None = None,
    tiers: Sequence[str] | None = None,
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
    agent_options = AgentOptions(**options)
    folder = OutputFolder(output_dir, "evaluate")
    require_at_most(MAX_TASKS, episodes=episodes)
    require_at_least(1, episodes=episodes, step_limit=step_limit, token_budget=token_budget)
    require_at_most(MAX_STEPS, step_limit=step_limit)
    folder.require_free(*EVALUATION_FILES)
    sources = by_name(models, names)
    shapes = [shape] if isinstance(shape, str) else shape
    trees = TaskOptions(
        tasks, depths, shapes, k, goal_prior, name_pool, split, dataset_config, dataset_revision, queries, cut
    )
    if benchmark == HORIZON:
        episodes = episodes or HORIZON_GAMES
        step_limit = step_limit or HORIZON_STEPS
    source = source_of(
        benchmark,
        trees,
        lenient=lenient,
        has_interface=bool(agent_options.interface),
        hierarchies=hierarchies,
        tiers=tiers,
    )
    source = ShuffledQueries(source) if shuffle_queries else source
    plan = Plan(
        source, episodes, seed, lenient, step_limit, load_environment(environment), benchmark == HORIZON
    )
    trees.check_found(plan.fingerprints.counts, episodes)
    ledger = Ledger(folder, plan, afresh=overwrite)
    if dry_run:
        costs = {name: _cost(ledger, name, agent_options) for name in sources}
        say("\n".join(cost_text(*each, queries=plan.has_queries) for each in costs.items()), quiet=quiet)
        return cast(Results, {"cost": costs})
    roster = Roster(sources, agent_options, plan, task_from_record(ledger.first_task))
    if token_budget:
        roster.require_token_counts()
    with folder.claim():
        ledger = Ledger(folder, plan, afresh=overwrite)  # As it is now that the folder is ours.
        for name in sources:
            ledger.admit(name, roster.descriptions[name], roster.interfaces[name])
        ledger.begin(list(sources))
        for name in sources:
            if next(_episodes_left(ledger, name), None):
                if roster.is_endpoint(name):
                    say(
                        cost_text(name, _cost(ledger, name, agent_options), queries=plan.has_queries),
                        quiet=quiet,
                    )
                _play(ledger, roster, name, token_budget, quiet)
        return write_results(ledger)


def _episodes_left(ledger: Ledger, name: str) -> Iterator[tuple[int, Slot, Episode]]:
    finished = ledger.finished(name)
    return (
        (index, slot, episode) for index, slot, episode in ledger.plan.new_episodes() if slot not in finished
    )


def _cost(ledger: Ledger, name: str, options: AgentOptions) -> Cost:
    interface = load_interface(options.interface) if options.interface else None
    episodes = (episode.default_to(interface) for _, _, episode in _episodes_left(ledger, name))
    return perfect_cost(episodes, options.briefing())


def _play(ledger: Ledger, roster: Roster, name: str, budget: int | None, quiet: bool) -> None:
    """No episode begins once the budget is spent. Those under way are finished."""
    agent = roster.agent(name)
    counts = ledger.plan.fingerprints.counts
    slots: dict[int, Slot] = {}
    said: set[str] = set()
    tokens = Counter[str]()

    def episodes() -> Iterator[Numbered]:
        for index, slot, episode in _episodes_left(ledger, name):
            if budget and roster.spent() >= budget:
                ledger.ask(name, {slot.cell: slot.number})  # The episodes before this one make a row.
                return ledger.save()
            slots[index] = slot
            yield index, episode.default_to(roster.interfaces[name])

    def say_new_notes() -> None:
        for note in ledger.models[name].get("notes") or ():
            say(f"{name}: {note}", quiet=quiet or note in said)
            said.add(note)

    say_new_notes()
    done = sum(slot.number < counts.get(slot.cell, 0) for slot in ledger.finished(name))
    with progress_bar(quiet=quiet) as bar, Journal.continuing(ledger.folder) as record:
        line = bar.add_task(name, total=sum(counts.values()), completed=done)
        for index, episode in play_episodes(agent, episodes()):
            if roster.is_endpoint(name):  # It learns about its server as it plays.
                known = ledger.models[name]
                ledger.update(name, roster.describe(name, agent))
                if ledger.models[name] != known:
                    ledger.save()
                    say_new_notes()
            record.add(Played.of(episode, name, index, slots.pop(index).number))
            roster.count(name, episode)
            if budget:
                roster.require_token_counts()
            tokens.update(read=episode.prompt_tokens, written=episode.reply_tokens)
            usage = f" (tokens: {tokens['read']:,} in, {tokens['written']:,} out)" if tokens["read"] else ""
            bar.update(line, advance=1, description=name + usage)
