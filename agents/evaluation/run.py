"""An evaluation run: check everything, play what is missing, and write the results."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from agents.evaluation import journal
from agents.evaluation.playing import play_tasks
from agents.evaluation.report import REPORT_FILE, write_report
from agents.evaluation.tally import Tally, cell_of
from agents.evaluation.task_set import TaskSet
from agents.loading import load_agent
from agents.options import AgentOptions
from agents.rollouts import Agent
from tree_tasks.benchmark import Cell, Fingerprints
from tree_tasks.commands import progress_bar, say
from tree_tasks.errors import InputError, require_at_least
from tree_tasks.files import claim, library_versions, read_json, remove, write_json
from tree_tasks.task_files import TaskInput
from tree_tasks.tasks import NAME_POOL

RESULTS_FILE = "results.json"
SETTINGS_FILE = "settings.json"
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
    split: str = "test",
    dataset_config: str | None = None,
    dataset_revision: str | None = None,
    lenient: bool = False,
    step_limit: int | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Play every model on the same tasks, and return what is written to `results.json`.

    Calling it again with the same arguments continues the run. `options` are the fields of
    `AgentOptions`. docs/evaluation.md describes the arguments and the results.
    """
    AgentOptions(**options)
    require_at_least(1, step_limit=step_limit)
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

    def load(source: Model) -> Agent:
        return (
            source
            if isinstance(source, Agent)
            else load_agent(source, k=next(iter(fingerprints.counts)).k, **options)
        )

    # Every model is checked before any plays, but only one is held in memory at a time.
    described = {}
    agent: Agent | None
    for name, source in reversed(list(zip(names, sources, strict=True))):
        agent = None
        agent = load(source)
        described[name] = json.loads(json.dumps(agent.describe()))  # As it will be read back.
        if type(agent).check is not Agent.check:
            _check_tasks(agent, task_set)
    settings = {
        "seed": seed,
        "lenient": lenient,
        "step_limit": step_limit,
        "task_fingerprint": fingerprints.overall(),
        "models": {name: described[name] for name in names},
    }

    folder = Path(output_dir)
    with claim(folder):
        run = _Run(folder, settings, sum(fingerprints.counts.values()), overwrite)
        for name, source in zip(names, sources, strict=True):
            if run.missing(name):
                run.play(name, agent or load(source), task_set, quiet)
            agent = None
        rows = [
            {
                "model": name,
                **cell._asdict(),
                **run.tallies[name, cell].row(),
                "task_fingerprint": fingerprints.of(cell),
                "benchmark": fingerprints.benchmark(cell),
            }
            for name in names
            for cell in sorted(
                fingerprints.counts,
                key=lambda cell: (cell.k, cell.goal_prior or (), cell.shape != "perfect", cell.depth),
            )
        ]
        origin = {"drawn": tasks is None, "split": split, "name_pool": name_pool if tasks is None else None}
        write_json(
            folder / RESULTS_FILE, {"rows": rows, **settings, "tasks": origin, "versions": library_versions()}
        )
        results = read_json(folder / RESULTS_FILE)
        write_report(folder / REPORT_FILE, results, journal.read_records(folder / journal.FILE))
    return results


def _check_tasks(agent: Agent, task_set: TaskSet) -> None:
    try:
        for _ in task_set.read(agent.check):
            pass
    except InputError as error:
        raise InputError(f"{agent.name}: {error}") from None


class _Run:
    """The state of an output folder: its settings, and the episodes that it holds."""

    def __init__(self, folder: Path, settings: dict[str, Any], size: int, overwrite: bool) -> None:
        self._folder, self._settings, self._size = folder, settings, size
        outputs = [folder / name for name in (RESULTS_FILE, REPORT_FILE, journal.FILE, SETTINGS_FILE)]
        if overwrite:
            for path in outputs:
                remove(path)
        if (folder / SETTINGS_FILE).exists():
            _reconcile(settings, read_json(folder / SETTINGS_FILE), folder)
        elif any(path.exists() for path in outputs):
            raise InputError(f"{folder} holds other results; choose another output_dir, or pass --overwrite.")
        write_json(folder / SETTINGS_FILE, settings)
        self.tallies: dict[tuple[str, Cell], Tally] = defaultdict(Tally)
        self._done = {name: bytearray(size) for name in settings["models"]}
        for record in journal.keep_finished(folder / journal.FILE):
            if record["model"] not in self._done or record["index"] not in range(size):
                raise InputError(f"{folder / journal.FILE} holds episodes of another run; pass --overwrite.")
            self._count(record)

    def missing(self, name: str) -> int:
        return self._done[name].count(0)

    def _count(self, record: journal.Record) -> None:
        self._done[record["model"]][record["index"]] = 1
        self.tallies[record["model"], cell_of(record)].add(record)

    def play(self, name: str, agent: Agent, task_set: TaskSet, quiet: bool) -> None:
        settings, done = self._settings, self._done[name]
        for note in settings["models"][name].get("notes") or ():
            say(f"{name}: {note}", quiet=quiet)
        todo = ((index, task) for index, task in enumerate(task_set.read()) if not done[index])
        played = play_tasks(
            agent, todo, seed=settings["seed"], lenient=settings["lenient"], step_limit=settings["step_limit"]
        )
        tokens = [0, 0]
        with (
            progress_bar(quiet=quiet) as bar,
            (self._folder / journal.FILE).open("a", encoding="utf-8") as file,
        ):
            line = bar.add_task(name, total=self._size, completed=self._size - self.missing(name))
            for index, episode in played:
                if None in settings["models"][name].values():  # An endpoint that was down at first.
                    current = {"models": settings["models"] | {name: agent.describe()}}
                    _reconcile(current, {"models": settings["models"]}, self._folder)
                    if current["models"] != settings["models"]:
                        settings.update(current)
                        write_json(self._folder / SETTINGS_FILE, settings)
                record = journal.episode_record(name, index, episode)
                file.write(journal.line_of(record))
                file.flush()
                self._count(record)
                tokens = [tokens[0] + episode.prompt_tokens, tokens[1] + episode.reply_tokens]
                usage = f" (tokens: {tokens[0]:,} in, {tokens[1]:,} out)" if tokens[0] else ""
                bar.update(line, advance=1, description=name + usage)


def _reconcile(settings: dict[str, Any], stored: dict[str, Any], folder: Path) -> None:
    """Refuse changed settings. What an endpoint has not told one run is taken from the other."""

    def refuse(what: str, old: Any, new: Any) -> None:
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
        for key, old in stored["models"][name].items():
            if key in ("prompt", "notes") and None in (old, new.get(key)):
                new[key] = new.get(key) if old is None else old
            elif key != "notes" and old != new.get(key):
                refuse(f"{name}'s {key}", old, new.get(key))
