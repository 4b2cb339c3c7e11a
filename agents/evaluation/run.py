"""`evaluate` and its command: check everything, play what is missing, and write the results."""

import json
import os
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any, cast

from agents.evaluation.folder import SETTINGS_FILE, EvaluationFolder
from agents.evaluation.playing import perfect_cost, play_episodes
from agents.evaluation.report import (
    MISTAKES_FILE,
    PLOT_FILE,
    REPORT_FILE,
    mistakes_table,
    results_table,
    write_report,
)
from agents.evaluation.results import RESULTS_FILE, Results, Row, compute_results, read_results
from agents.evaluation.transcripts import EPISODE_FILES, StoredEpisode, read_episodes, write_episodes
from agents.families.config import AgentConfig, warn_of_other_environment
from agents.loading import open_agent
from agents.options import MODEL_HELP, AgentOptions
from agents.rollouts import Agent, Description, check_playable
from tree_tasks import Episode, InputError, Outcome, task_from_record
from tree_tasks.cli.flags import Options, Parser, as_list, flag
from tree_tasks.cli.terminal import progress_bar, say
from tree_tasks.errors import errors_at
from tree_tasks.game.memory import ALL
from tree_tasks.game.tasks import RAGGED
from tree_tasks.interfaces.loading import load_interface, require_counts
from tree_tasks.sources.benchmark import Cell
from tree_tasks.sources.options import TaskOptions
from tree_tasks.sources.requested import RequestedEpisodes
from tree_tasks.storage.files import write_json
from tree_tasks.storage.folders import OutputFolder

EVALUATION_FILES = (RESULTS_FILE, REPORT_FILE, PLOT_FILE, MISTAKES_FILE, SETTINGS_FILE, *EPISODE_FILES)
ModelInput = str | os.PathLike[str] | Agent


@dataclass(frozen=True)
class EvaluationOptions(Options):
    """The settings of `evaluate`, beside those of `TaskOptions` and `AgentOptions`."""

    models: ModelInput | Sequence[ModelInput] = flag(MISSING, MODEL_HELP, name="--model", metavar="M")
    output_dir: str | os.PathLike[str] = flag(MISSING, "where the results go")
    names: Sequence[str] | None = flag(None, "what the results call each model", name="--name")
    dry_run: bool = flag(False, "say what it would cost, and send nothing")
    token_budget: int | None = flag(None, "begin no game after this many tokens", 1)
    overwrite: bool = flag(False, "discard the results in --output_dir")
    quiet: bool = False

    def models_by_name(self) -> dict[str, ModelInput]:
        """Return each model under its name from `names`, or else its own name or path.

        Raise `InputError` if there is no model, if a name repeats, or if the two lists differ in length.
        """
        models = [self.models] if isinstance(self.models, str | os.PathLike | Agent) else list(self.models)
        own_names = [model.name if isinstance(model, Agent) else os.fspath(model) for model in models]
        names = as_list(self.names) or own_names
        if len(names) != len(models):
            raise InputError(f"there are {len(names)} names for {len(models)} models; give one for each.")
        if not names or len(set(names)) < len(names):
            raise InputError("give at least one model, and each only once.")
        return dict(zip(names, models, strict=True))


class EvaluatedModel:
    """One model of a command. Making it loads the model, and refuses one that cannot play the tasks."""

    def __init__(
        self, name: str, source: ModelInput, options: AgentOptions, folder: EvaluationFolder
    ) -> None:
        """Load the model, choose its interface and describe it. Refuse one that cannot play the tasks.

        It warns if the model was trained in a variant of the environment that it will not play in.
        """
        self.name = name
        self.used_options = {"interface"}
        self.tokens = 0
        """The tokens that it has read and written in this command's episodes."""
        self._source, self._options, self._requested = source, options, folder.requested
        self._first_task = task_from_record(folder.first_task)
        self._agent: Agent | None = None
        agent = self.agent()
        self.interface = agent.interface_for(self._first_task)
        if options.interface and agent is source:
            self.interface = load_interface(options.interface)
        self._check(agent)
        self.description = self.describe()
        self.is_endpoint = self.description.get("source") == "endpoint"
        warn_of_other_environment(name, self.description.get("trained_in"), folder.rules["environment"])

    def agent(self) -> Agent:
        """Return its agent, which is loaded if it is not in memory."""
        if isinstance(self._source, Agent):
            return self._source
        if self._agent is None:
            k = next(iter(self._requested.counts)).k or self._first_task.k
            self._agent, self.used_options = open_agent(os.fspath(self._source), k, self._options)
        return self._agent

    def unload(self) -> None:
        """Drop a model that was loaded by name, to free its memory. An endpoint keeps what it has learned."""
        if not self.is_endpoint:
            self._agent = None

    def _check(self, agent: Agent) -> None:
        """Raise `InputError` if the agent cannot play every requested task in its interface."""
        requested = self._requested
        if any(cell.shape == RAGGED for cell in requested.counts) and not requested.interfaces:
            require_counts(self.interface)
        with errors_at(agent.name):
            for interface in requested.interfaces:
                agent.check_interface(interface)
            for (cell, _), task in requested.tasks():
                with errors_at(task.place):
                    check_playable(agent, requested.new_episode(task, cell.memory))

    def describe(self) -> Description:
        """Return the agent's description, with its interface and first prompt, as JSON would give it back.

        If the results give it another name, `model` holds its own.
        """
        agent = self.agent()
        description = {**agent.describe(), "interface": self.interface.name}
        task = self._first_task  # Without its group, which may name an interface.
        episode = self._requested.new_episode(task.with_goal(task.goal, task.query))
        if prompt := agent.first_prompt(episode.default_to(self.interface)):
            description["first_prompt"] = prompt
        if self.name != agent.name:
            description["model"] = agent.name
        return dict(json.loads(json.dumps(description)))

    def tokens_spent(self) -> int:
        """Return the tokens of its episodes in this command or, for an endpoint, all that it has billed.

        Raise `InputError` if the endpoint does not count them.
        """
        spent = self.agent().billed_tokens if self.is_endpoint else self.tokens
        if spent is None:
            raise InputError(
                f"the endpoint of {self.name} does not say how many tokens it used, so token_budget cannot "
                "hold; leave it out, and limit episodes instead."
            )
        return spent


def evaluate(
    models: ModelInput | Sequence[ModelInput], output_dir: str | os.PathLike[str], **keywords: Any
) -> Results:
    """Play every model on the same tasks, and return what is written to `results.json`.

    If any model was trained here, all play only the test goals of a user's queries, unless `split` is given.
    Calling it again continues the run, or adds to it. With `dry_run`, it returns only `cost`, by model.
    The keywords are the fields of `EvaluationOptions`, `TaskOptions` and `AgentOptions`, which are also the
    command's flags. docs/evaluation.md describes them and the results.
    """
    agent_options = AgentOptions.take(keywords)
    task_options = TaskOptions.take(keywords)
    options = EvaluationOptions(models, output_dir, **keywords)
    output = OutputFolder(output_dir, "evaluate")
    output.require_free(*EVALUATION_FILES)
    sources = options.models_by_name()
    held_out = bool(task_options.tasks) and any(
        _is_trained(model, agent_options) for model in sources.values()
    )
    requested = RequestedEpisodes(
        task_options, has_interface=bool(agent_options.interface), held_out=held_out
    )
    if held_out and requested.source.origin["split"] == "test" and requested.has_queries:
        say(
            "A model was trained here, so all play only the test goals; --split chooses others.",
            quiet=options.quiet,
        )
    folder = EvaluationFolder(output, requested, overwrite=options.overwrite)
    if options.dry_run:
        costs = {name: _say_cost(name, folder, agent_options, options.quiet) for name in sources}
        return cast(Results, {"cost": costs})
    players = _check_models(sources, agent_options, folder)

    def is_over_budget() -> bool:
        """Return whether the models together have spent the token budget, if there is one."""
        budget = options.token_budget
        return budget is not None and sum(model.tokens_spent() for model in players) >= budget

    is_over_budget()  # It refuses an endpoint that counts no tokens, before anything is written.
    with output.claim():
        # It is read again, since another process may have written to it meanwhile.
        folder = EvaluationFolder(output, requested, overwrite=options.overwrite)
        for model in players:
            folder.add_model(model.name, model.description, model.interface, agent_options.briefing().rules)
        folder.begin(sources)
        for model in players:
            finished = folder.finished(model.name)
            if len(finished) < sum(requested.counts.values()):
                if model.is_endpoint:
                    _say_cost(model.name, folder, agent_options, options.quiet)
                with closing(_play(model, folder, finished, is_over_budget, options.quiet)) as episodes:
                    write_episodes(output.path, episodes)
            model.unload()
        with output.writing(PLOT_FILE, MISTAKES_FILE) as staging:
            write_json(staging / RESULTS_FILE, compute_results(folder))
            results = read_results(staging)
            write_report(staging / REPORT_FILE, results, folder.episodes())
    return results


def _is_trained(model: ModelInput, options: AgentOptions) -> bool:
    """Return whether a model is an adapter or was trained by this package, so that it may know some goals.

    It reads no weights, but may download a Hub model's config. A served model is known by its name, if that
    is a folder or in the Hub's cache.
    """
    if isinstance(model, Agent):
        return getattr(model, "is_trained", False)
    name, folder = os.fspath(model), Path(model).expanduser()
    if "/" in name and not folder.exists():
        from huggingface_hub import snapshot_download

        with suppress(Exception):  # Loading the model will say what is wrong with it.
            offline = bool(options.base_url)
            folder = Path(
                snapshot_download(
                    name, revision=options.revision, allow_patterns="*config.json", local_files_only=offline
                )
            )
    if (folder / "config.json").is_file():
        return AgentConfig.saved_in(folder) is not None
    return name.startswith("bundled") or (folder / "adapter_config.json").is_file()


def _check_models(
    sources: dict[str, ModelInput], options: AgentOptions, folder: EvaluationFolder
) -> list[EvaluatedModel]:
    """Load and check each model, with only one in memory at a time, and return them in the order given.

    It raises `InputError` if one cannot play the tasks, and warns of options that none of them uses.
    """
    models: list[EvaluatedModel] = []
    for name, source in reversed(sources.items()):  # The first is then still loaded when it plays.
        if models:
            models[0].unload()
        models.insert(0, EvaluatedModel(name, source, options, folder))
    options.warn_unused({name for model in models for name in model.used_options}, " or ".join(sources))
    return models


def _say_cost(name: str, folder: EvaluationFolder, options: AgentOptions, quiet: bool) -> dict[str, int]:
    """Print and return what the episodes that a model has left would cost if it searched perfectly."""
    interface = load_interface(options.interface) if options.interface else None
    episodes = folder.requested.episodes(folder.finished(name))
    cost = perfect_cost((episode.default_to(interface) for _, episode in episodes), options.briefing())
    how = "with no help from the queries" if folder.requested.has_queries else "perfectly"
    say(
        f"Games for {name} to play: {cost['games']:,}. Searching {how}, it would make {cost['requests']:,} "
        f"requests, with about {cost['prompt_tokens']:,} prompt tokens and {cost['reply_tokens']:,} reply "
        f"tokens, and its reasoning on top. The dearest game would take {cost['dearest_game']:,}.",
        quiet=quiet,
    )
    return cost


def _play(
    model: EvaluatedModel,
    folder: EvaluationFolder,
    finished: set[tuple[Cell, int]],
    is_over_budget: Callable[[], bool],
    quiet: bool,
) -> Generator[StoredEpisode, None, None]:
    """Play the episodes that are not `finished`, with a progress bar, and yield each one's record as it ends.

    Over the budget none begins, and those before it are noted as a row. That note, and whatever an endpoint
    learns about its server, is saved in the folder's settings.
    """
    name = model.name

    def episodes_within_budget() -> Iterator[tuple[tuple[int, int], Episode]]:
        """Yield the episodes to play until the budget is spent, and then save how many were begun."""
        for (index, number), episode in folder.requested.episodes(finished):
            if is_over_budget():  # Those before this one make a row.
                folder.note_asked(name, Cell.of(episode.task, str(episode.memory)), number)
                folder.save_settings()
                return
            yield (index, number), episode.default_to(model.interface)

    agent = model.agent()
    with progress_bar(quiet=quiet) as bar:
        line = bar.add_task(name, total=sum(folder.requested.counts.values()), completed=len(finished))

        def show_length(moves: int) -> None:
            bar.update(line, description=f"{name}, move {moves:,} of a game")

        for (index, number), episode in play_episodes(agent, episodes_within_budget(), show_length):
            if model.is_endpoint:  # It learns about its server as it plays.
                known = folder.models[name]
                folder.update_model(name, model.describe())
                if folder.models[name] != known:
                    folder.save_settings()
            yield StoredEpisode.of(episode, name, index, number)
            model.tokens += episode.prompt_tokens + episode.reply_tokens
            bar.advance(line)


def main(argv: list[str]) -> int:
    """Run `tree-tasks evaluate`, and print its tables and notes.

    Return 1 if one of the command's models has no row with a scored episode, and otherwise 0.
    """
    parser = Parser(
        "tree-tasks evaluate", example="--model bundled dfs --depths 2 3 --output_dir runs/compare"
    )
    parser.add_flags(EvaluationOptions).add_flags(TaskOptions, "tasks").add_flags(AgentOptions, "model")
    keywords = parser.keywords(argv)
    results = evaluate(**keywords)
    if keywords["dry_run"]:
        return 0
    folder = Path(keywords["output_dir"]).expanduser()
    results_table(results).print()
    if any(row["memory"] != ALL for row in results["rows"]):
        mistakes_table(results["rows"]).print()
    say(f"Task fingerprint {results['task_fingerprint']}. Open {folder / REPORT_FILE} to replay episodes.")
    for name, model in results["models"].items():
        for note in model.get("notes") or ():
            say(f"{name}: {note}")
    for name, count in results["unfinished"].items():
        say(f"{name} has {count:,} episodes left to play. Run its command again to continue.")
    names = keywords["names"] or keywords["models"]
    rows = [row for row in results["rows"] if row["model"] in names]
    _say_troubles(rows, folder)
    scored = {row["model"] for row in rows if row["scored_episodes"]}
    return 0 if scored == set(names) else 1


def _say_troubles(rows: list[Row], folder: Path) -> None:
    """Print how many episodes an endpoint's errors or a limit on replies ended, and what to do about it."""
    if errors := sum(row["outcomes"][Outcome.ENDPOINT_ERROR] for row in rows):
        say(f"{errors} episodes ended in an endpoint error. Run the same command again to retry them.")
        reasons = Counter(
            f"{episode.model}: {episode.record['detail']}"
            for episode in read_episodes(folder)
            if episode.outcome is Outcome.ENDPOINT_ERROR
        )
        for reason, count in reasons.most_common(5):
            say(f"  {count} of {reason}")
    cut_off = [row["model"] for row in rows if 2 * row["outcomes"][Outcome.REPLY_CUT_OFF] > row["episodes"]]
    for name in dict.fromkeys(cut_off):
        say(f"{name} mostly ran out of tokens before it made a call; --max_new_tokens gives it more.")
    if cut_short := sum(row["outcomes"][Outcome.CUT_SHORT] for row in rows):
        say(
            f"{cut_short} episodes met a default limit on replies, and count towards no rate. "
            "--max_new_tokens sets a limit of your own."
        )
