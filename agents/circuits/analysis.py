"""The whole analysis of one model, from loading it to the files written."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import torch

from agents.circuits.chat import analysis as chat
from agents.circuits.chat.reading import ROTARY
from agents.circuits.chat.study import STAGES as CHAT_STAGES
from agents.circuits.lab import Lab, load_to_analyze
from agents.circuits.limits import check_sizes
from agents.circuits.report import (
    CIRCUIT_FILE,
    REPORT_FILE,
    example_episode,
    figure_names,
    heads_to_show,
    write_outputs,
)
from agents.circuits.study import STAGES, Study
from agents.circuits.timeline import has_timeline, timeline
from agents.circuits.verdict import THRESHOLDS
from tree_tasks.cli.terminal import progress_bar, say
from tree_tasks.errors import InputError
from tree_tasks.game.tasks import Task, TaskFamily
from tree_tasks.game.variants import Environment, variant_name
from tree_tasks.interfaces.base import Interface
from tree_tasks.interfaces.loading import InterfaceInput
from tree_tasks.sources.task_files import FilePath, TaskInput, read_tasks
from tree_tasks.storage.files import JsonObject, library_versions, read_json
from tree_tasks.storage.folders import OutputFolder


@torch.no_grad()
def analyze(
    model: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    depth: int | None = None,
    k: int | None = None,
    probes: int | None = None,
    episodes: int | None = None,
    top_heads: int = 6,
    seed: int = 0,
    environment: Environment | str | None = None,
    interface: InterfaceInput = None,
    tasks: TaskInput | None = None,
    queries: FilePath | None = None,
    overwrite: bool = False,
    quiet: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    device: str = "auto",
    dtype: str = "auto",
) -> JsonObject:
    """Look for the history and failure heads, and return what is written to `circuit.json`.

    `probes` counts the pairs for each role, and `episodes` the games played in each condition. Their
    defaults, and `depth`'s, are 64, 200 and 3 for small agents, and 32, 48 and 2 otherwise. A chat agent
    is also searched for heads that rank by the queries of `tasks`, or else by the benchmark's.
    """
    name = os.fspath(model)
    folder = OutputFolder(output_dir, "analyze")
    check_sizes(depth, probes, episodes, top_heads)
    if folder.ours(CIRCUIT_FILE) and not overwrite:
        raise InputError(
            f"{folder.path} holds a finished analysis; choose another output_dir, or pass --overwrite."
        )
    run = Path(name).expanduser()
    folder.require_free(CIRCUIT_FILE, REPORT_FILE, *figure_names(has_timeline(run)))
    options = {"revision": revision, "trust_remote_code": trust_remote_code, "device": device, "dtype": dtype}
    sought = _sought(tasks, queries)
    loaded = load_to_analyze(name, k, options)
    is_chat = chat.applies_to(loaded)
    if sought and not is_chat:
        raise InputError(f"queries are analysed only in chat agents of the families {', '.join(ROTARY)}.")
    probes = probes or loaded.family.analysis.probes
    episodes = episodes or loaded.family.analysis.episodes

    def header(trees: TaskFamily, variant: Environment, shown: Interface) -> JsonObject:
        setting = {"seed": seed, "depth": trees.depth, "k": trees.k, "environment": variant_name(variant)}
        return {"model": name, **loaded.identity, **setting, "interface": shown.name}

    if is_chat:
        analysis = chat.ChatAnalysis(loaded, depth, k, seed, environment, interface, sought)
        contrasts = analysis.contrasts
        with folder.claim(), _stages(CHAT_STAGES + 1, quiet) as stage:
            circuit = header(contrasts.family, contrasts.environment, contrasts.interface)
            circuit |= analysis.run(probes, episodes, stage) | {"versions": library_versions()}
            stage("Writing the report")
            with folder.writing("*") as staging:
                analysis.write(staging, circuit)
        return read_json(folder.path / CIRCUIT_FILE)

    lab = Lab(loaded, depth=depth, k=k, seed=seed, environment=environment, interface=interface)
    with folder.claim(), _stages(STAGES, quiet) as stage:
        study = Study(lab, probes, episodes, top_heads, stage)
        circuit = header(lab.family, lab.environment, lab.interface) | study.run()
        stage("Writing the report")
        tested = {role: pick.heads or pick.candidates[:1] for role, pick in study.picks.items()}
        followed = loaded.identity["source"] == "folder" and has_timeline(run)
        circuit["timeline"] = timeline(run, lab, tested) if followed else None
        circuit |= {"thresholds": asdict(THRESHOLDS), "versions": library_versions()}
        example = example_episode(lab, heads_to_show(circuit))
        with folder.writing("*") as staging:
            write_outputs(staging, circuit, example)
    return read_json(folder.path / CIRCUIT_FILE)


def _sought(tasks: TaskInput | None, queries: FilePath | None) -> list[Task] | None:
    if tasks is None and queries is not None:
        raise InputError("queries applies to a hierarchy of your own; give that as tasks.")
    if tasks is None:
        return None
    if not (found := [task for task in read_tasks(tasks, queries=queries, draws=1) if task.query]):
        raise InputError("the tasks have no queries; give a table of them as queries.")
    return found


@contextmanager
def _stages(count: int, quiet: bool) -> Iterator[Callable[[str], None]]:
    """Gives the function that announces the next stage."""
    with progress_bar(quiet=quiet) as bar:
        line = bar.add_task("Analysis", total=count + 1)

        def stage(text: str) -> None:
            bar.update(line, advance=1, description=text)
            say(f"{text}...", quiet=quiet or bar.console.is_terminal)

        yield stage
        bar.update(line, completed=count + 1, description="Analysis")
