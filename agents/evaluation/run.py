"""An evaluation run: check everything, play what is missing, and write the results."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from agents.evaluation import journal
from agents.evaluation.playing import play_tasks
from agents.evaluation.report import PLOT_FILE, REPORT_FILE, write_plot, write_report
from agents.evaluation.schema import Description, Record, Results
from agents.evaluation.tally import Tally, cell_of
from agents.evaluation.task_set import TaskSet
from agents.kinds import warn_of_other_environment
from agents.loading import open_agent
from agents.options import PROMPT, AgentOptions
from agents.rollouts import Agent
from tree_tasks.benchmark import Cell, Fingerprints
from tree_tasks.commands import progress_bar, say
from tree_tasks.errors import InputError, require_at_least, require_at_most
from tree_tasks.interfaces import UPDOWN
from tree_tasks.rules import Episode
from tree_tasks.sources.task_files import TaskInput
from tree_tasks.storage.files import library_versions, read_json, write_json
from tree_tasks.storage.folders import OutputFolder
from tree_tasks.tasks import NAME_POOL
from tree_tasks.variants import Environment, load_environment, variant_name

RESULTS_FILE = "results.json"
SETTINGS_FILE = "settings.json"
EVALUATION_FILES = (RESULTS_FILE, REPORT_FILE, PLOT_FILE, SETTINGS_FILE, journal.FILE)
_LEARNED = ("prompt", "first_prompt", "temperature", "sent_fields", "refused_fields")
"""Known only once an endpoint has answered."""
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
    overwrite: bool = False,
    quiet: bool = False,
    **options: Any,
) -> Results:
    """Play every model on the same tasks, and return what is written to `results.json`.

    Calling it again with the same arguments continues the run. `options` are the fields of
    `AgentOptions`. docs/evaluation.md describes the arguments and the results.
    """
    agent_options, folder = AgentOptions(**options), OutputFolder(output_dir, "evaluate")
    require_at_least(1, step_limit=step_limit)
    require_at_most(MAX_STEPS, step_limit=step_limit)
    folder.require_free(*EVALUATION_FILES)
    environment = load_environment(environment)
    variant = variant_name(environment)
    sources = [models] if isinstance(models, str | os.PathLike | Agent) else list(models)
    names = [source.name if isinstance(source, Agent) else os.fspath(source) for source in sources]
    if not names or len(set(names)) < len(names):
        raise InputError("give at least one model, and each only once.")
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
    fingerprints = Fingerprints(task_set.read())
    task_set.warn_of_gaps(fingerprints.counts)
    first = environment(next(task_set.read()), lenient=lenient)
    used: set[str] = set()

    def load(source: Model) -> Agent:
        if isinstance(source, Agent):
            return source
        agent, its_options = open_agent(os.fspath(source), next(iter(fingerprints.counts)).k, agent_options)
        used.update(its_options)
        return agent

    # Every model is checked before any plays, but only one is held in memory at a time.
    described = {}
    agent: Agent | None
    for name, source in reversed(list(zip(names, sources, strict=True))):
        agent = None
        agent = load(source)
        described[name] = _describe(agent, first)
        warn_of_other_environment(name, described[name].get("trained_in"), variant)
        if type(agent).check is not Agent.check:
            _check_tasks(agent, task_set)
    agent_options.warn_unused(used, " or ".join(names))
    settings = {
        "seed": seed,
        "lenient": lenient,
        "step_limit": step_limit,
        "environment": variant,
        "task_fingerprint": fingerprints.overall(),
        "models": {name: described[name] for name in names},
    }

    with folder.claim():
        run = _Run(folder, settings, sum(fingerprints.counts.values()), overwrite)
        for name, source in zip(names, sources, strict=True):
            if run.missing(name):
                run.play(name, agent or load(source), task_set, first, quiet)
            agent = None
        rows = [
            {
                "model": name,
                "interface": described[name]["interface"],
                **cell._asdict(),
                **run.tallies[name, cell].row(),
                "task_fingerprint": fingerprints.of(cell),
                "benchmark": None if variant else fingerprints.benchmark(cell),
            }
            for name in names
            for cell in sorted(
                fingerprints.counts,
                key=lambda cell: (cell.k, cell.goal_prior or (), cell.shape != "perfect", cell.depth),
            )
        ]
        origin = {
            "drawn": tasks is None,
            "split": task_set.split,
            "name_pool": name_pool if tasks is None else None,
        }
        with folder.writing() as staging:
            write_json(
                staging / RESULTS_FILE,
                {"rows": rows, **settings, "tasks": origin, "versions": library_versions()},
            )
            results = read_results(staging)
            write_plot(staging / PLOT_FILE, results)
            write_report(staging / REPORT_FILE, results, journal.read_records(folder.path / journal.FILE))
    return results


def read_results(folder: Path) -> Results:
    return cast(Results, read_json(folder / RESULTS_FILE))


def _describe(agent: Agent, first: Episode) -> Description:
    """As it will be read back."""
    prompt = agent.first_prompt(first)
    described = {**agent.describe(), "interface": agent.interface.name}
    return dict(json.loads(json.dumps(described | ({"first_prompt": prompt} if prompt else {}))))


def _check_tasks(agent: Agent, task_set: TaskSet) -> None:
    try:
        for _ in task_set.read(agent.check):
            pass
    except InputError as error:
        raise InputError(f"{agent.name}: {error}") from None


class _Run:
    """The state of an output folder: its settings, and the episodes that it holds."""

    def __init__(self, folder: OutputFolder, settings: dict[str, Any], size: int, overwrite: bool) -> None:
        self._folder, self._settings, self._size = folder, settings, size
        if overwrite:
            folder.remove()
        if folder.ours(SETTINGS_FILE):
            _reconcile(settings, read_json(folder.path / SETTINGS_FILE), folder.path)
        elif folder.ours():
            raise InputError(
                f"{folder.path} holds other results; choose another output_dir, or pass --overwrite."
            )
        self._save_settings()
        self.tallies: dict[tuple[str, Cell], Tally] = defaultdict(Tally)
        self._done = {name: bytearray(size) for name in settings["models"]}
        for record in journal.keep_finished(folder):
            if record["model"] not in self._done or record["index"] not in range(size):
                raise InputError(
                    f"{folder.path / journal.FILE} holds episodes of another run; pass --overwrite."
                )
            self._count(record)

    def missing(self, name: str) -> int:
        return self._done[name].count(0)

    def _save_settings(self) -> None:
        with self._folder.writing() as staging:
            write_json(staging / SETTINGS_FILE, self._settings)

    def _count(self, record: Record) -> None:
        self._done[record["model"]][record["index"]] = 1
        self.tallies[record["model"], cell_of(record)].add(record)

    def _update(self, name: str, current: Description, quiet: bool) -> None:
        known = self._settings["models"]
        _reconcile({"models": {name: current}}, {"models": {name: known[name]}}, self._folder.path)
        if current != known[name]:
            for note in current["notes"][len(known[name]["notes"] or ()) :]:
                say(f"{name}: {note}", quiet=quiet)
            known[name] = current
            self._save_settings()

    def play(self, name: str, agent: Agent, task_set: TaskSet, first: Episode, quiet: bool) -> None:
        settings, done = self._settings, self._done[name]
        for note in settings["models"][name].get("notes") or ():
            say(f"{name}: {note}", quiet=quiet)
        todo = ((index, task) for index, task in enumerate(task_set.read()) if not done[index])
        rules = {key: settings[key] for key in ("seed", "lenient", "step_limit")}
        played = play_tasks(agent, todo, environment=type(first), **rules)
        tokens = [0, 0]
        with (
            progress_bar(quiet=quiet) as bar,
            self._folder.append(journal.FILE) as file,
        ):
            line = bar.add_task(name, total=self._size, completed=self._size - self.missing(name))
            for index, episode in played:
                if settings["models"][name].get("source") == "endpoint":  # It learns as it plays.
                    self._update(name, _describe(agent, first), quiet)
                record = journal.episode_record(name, index, episode, agent.interface)
                file.write(journal.line_of(record))
                file.flush()
                self._count(record)
                tokens = [tokens[0] + episode.prompt_tokens, tokens[1] + episode.reply_tokens]
                usage = f" (tokens: {tokens[0]:,} in, {tokens[1]:,} out)" if tokens[0] else ""
                bar.update(line, advance=1, description=name + usage)


def _reconcile(settings: dict[str, Any], stored: dict[str, Any], folder: Path) -> None:
    """Refuse changed settings. What an endpoint has not told one run is taken from the other."""

    def refuse(what: str, old: object, new: object) -> None:
        raise InputError(
            f"{folder} holds a run with {what} {old}, not {new}; repeat its command to continue it, "
            "choose another output_dir, or pass --overwrite."
        )

    if set(stored["models"]) != set(settings["models"]):
        refuse("the models", list(stored["models"]), list(settings["models"]))
    for key, value in settings.items():
        if key != "models" and stored.get(key) != value:
            refuse(key, stored.get(key), value)
    for name, new in settings["models"].items():
        old = {"interface": UPDOWN.name} | stored["models"][name]
        if old.get("prompt") and "first_prompt" not in old and new.get("first_prompt"):
            new["notes"] = [
                *new["notes"],
                "An earlier release began this run, perhaps with other prompts or sampling.",
            ]
        for key in [*old, *(key for key in PROMPT if key in new)]:
            if key == "notes":
                new[key] = list(dict.fromkeys([*(old[key] or ()), *(new.get(key) or ())])) or new.get(key)
            elif key in _LEARNED and None in (old.get("prompt"), new.get("prompt")):
                new[key] = old[key] if new.get("prompt") is None else new.get(key)
            elif key == "first_prompt" and old[key] != new.get(key):
                refuse(f"{name}'s prompt", f"as in {SETTINGS_FILE}", "this one")
            elif old.get(key) != new.get(key):
                refuse(f"{name}'s {key}", old.get(key), new.get(key))
