"""`tree-tasks analyze` and `analyze`: their settings, and the way from a model's name to its files."""

import os
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agents.bundled import OVERLAYS, folder_of
from agents.circuits.schema import REPORT_FILE
from agents.options import LOADING, AgentOptions
from agents.run_folder import ANALYSIS, CIRCUIT_FIGURES, CIRCUIT_FILE, is_current, snapshots
from tree_tasks import InputError, read_tasks
from tree_tasks.cli.flags import Options, Parser, flag
from tree_tasks.game.episode import ENVIRONMENT_HELP, Environment
from tree_tasks.interfaces.loading import INTERFACE_HELP, InterfaceInput
from tree_tasks.sources.task_files import FilePath, TaskInput
from tree_tasks.storage.files import JsonObject, read_json
from tree_tasks.storage.folders import OutputFolder

if TYPE_CHECKING:
    from agents.circuits.analysis import Analysis

MAX_GAMES = 100_000


@dataclass(frozen=True)
class LabOptions(Options):
    """The games on which a model is analysed."""

    depth: int | None = flag(None, "default: 3 for small agents, otherwise 2", 1, 4)
    k: int | None = flag(None, "default: the agent's, or 3")
    seed: int = flag(0, "fixes the games and probes")
    environment: Environment | str | None = flag(None, ENVIRONMENT_HELP)
    interface: InterfaceInput = flag(None, INTERFACE_HELP)
    chat_template_kwargs: JsonObject | None = None


@dataclass(frozen=True)
class AnalysisOptions(Options):
    """What is analysed, how thoroughly, and where the results go."""

    model: FilePath = flag(MISSING, "a run or model folder, a Hub id, a built-in name, or a circuit.json")
    output_dir: FilePath = flag(MISSING, "where the results go")
    stored: bool = flag(False, "show the analysis that is stored with the model, and run nothing")
    probes: int | None = flag(
        None, "pairs for each role (default: 64 for small agents, otherwise 32)", 4, MAX_GAMES
    )
    episodes: int | None = flag(
        None, "games in each condition (default: 200 for small agents, otherwise 48)", 4, MAX_GAMES
    )
    top_heads: int = flag(6, "heads of each role that are also tested alone", 1)
    tasks: TaskInput | None = flag(
        None, "for a chat agent: a hierarchy with queries (default: the benchmark's)"
    )
    queries: FilePath | None = flag(None, "a table of queries and goals in that hierarchy")
    overwrite: bool = flag(False, "replace the analysis in --output_dir")
    quiet: bool = False


def analyze(model: FilePath, output_dir: FilePath, **keywords: Any) -> JsonObject:
    """Look for the history and failure heads, and return what is written to `circuit.json`.

    The keywords are the flags of `tree-tasks analyze`, and `quiet`. It writes a report to `output_dir`, and
    replaces one only with `overwrite`. A chat agent is also searched for heads that rank by queries.
    With `stored`, or given a circuit.json, it only draws the report of that analysis.
    """
    keywords |= {"model": model, "output_dir": output_dir}
    options, games = AnalysisOptions.take(keywords), LabOptions.take(keywords)
    folder = OutputFolder(output_dir, "analyze")
    if folder.finished(CIRCUIT_FILE) and not options.overwrite:
        raise InputError(
            f"{folder.path} holds a finished analysis; choose another output_dir, or pass --overwrite."
        )
    from agents.circuits.report import write_report  # Only now, since matplotlib is slow to import.

    figures = CIRCUIT_FIGURES if snapshots(Path(model).expanduser()) else CIRCUIT_FIGURES[:-1]
    folder.require_free(CIRCUIT_FILE, REPORT_FILE, *figures)
    if options.stored or Path(model).suffix == ".json":
        if games != LabOptions() or options.probes or options.episodes or options.tasks:
            raise InputError("a stored analysis is shown as it is; leave out the settings of a new one.")
        circuit = _stored_analysis(os.fspath(model))
    else:
        analysis = _new_analysis(options, games, keywords)
        with folder.claim():
            circuit = analysis.run(os.fspath(model))
    with folder.claim(), folder.writing("*") as staging:
        write_report(staging, circuit)
    return read_json(folder.path / CIRCUIT_FILE)


def _stored_analysis(model: str) -> JsonObject:
    """Return the contents of a circuit.json, or of the one that lies with a bundled agent or a run."""
    path = OVERLAYS.get(model) or folder_of(model)
    if is_current(path, ANALYSIS):
        path = path / ANALYSIS / CIRCUIT_FILE
    circuit = read_json(path) if path.is_file() else {}
    if "verdict" not in circuit:
        raise InputError(
            f"{model} holds no stored analysis; give a {CIRCUIT_FILE}, or analyse the model anew."
        )
    return circuit


def _new_analysis(options: AnalysisOptions, games: LabOptions, loading: JsonObject) -> "Analysis":
    """Load the model, and return the analysis that suits it, not yet run. Refuse what it cannot analyse."""
    queried = None
    if options.tasks is not None:
        queried = [task for task in read_tasks(options.tasks, queries=options.queries, draws=1) if task.query]
        if not queried:
            raise InputError("the tasks have no queries; give a table of them as queries.")
    elif options.queries is not None:
        raise InputError("queries applies to a hierarchy of your own; give that as tasks.")

    # Only now, since torch takes seconds to import.
    from agents.circuits.analysis import PatchingAnalysis
    from agents.circuits.chat_agents import ChatAnalysis, ChatLab
    from agents.circuits.heads import ROTARY
    from agents.circuits.lab import Lab, load_to_analyze
    from agents.policies import ends_its_turns

    loaded = load_to_analyze(options.model, games.k, loading)
    usual = loaded.family.analysis
    sizes = options.probes or usual.probes, options.episodes or usual.episodes, options.top_heads
    is_chat = loaded.family.writes_calls if loaded.config else ends_its_turns(loaded)
    if is_chat and loaded.model.config.model_type in ROTARY:
        return ChatAnalysis(ChatLab(loaded, queried, **vars(games)), *sizes, options.quiet)
    if queried:
        raise InputError(f"queries are analysed only in chat agents of the families {', '.join(ROTARY)}.")
    return PatchingAnalysis(Lab(loaded, **vars(games)), *sizes, options.quiet)


def main(argv: list[str]) -> None:
    """Run `tree-tasks analyze` with these flags, which writes the report and prints the verdict."""
    parser = Parser("tree-tasks analyze", example="--model bundled --output_dir runs/circuit")
    parser.add_flags(AnalysisOptions).add_flags(LabOptions, "games")
    keywords = parser.add_flags(AgentOptions, "model", only=(*LOADING, "chat_template_kwargs")).keywords(argv)
    circuit = analyze(**keywords)
    from agents.circuits.report import print_summary  # Only now, since matplotlib is slow to import.

    print_summary(circuit, Path(keywords["output_dir"]).expanduser())
