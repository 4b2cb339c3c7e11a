"""The whole analysis of one model, from loading it to the files written."""

import os
from dataclasses import asdict
from pathlib import Path

import torch

from agents.circuits.lab import Lab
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
from tree_tasks.game.variants import Environment, variant_name
from tree_tasks.interfaces.loading import InterfaceInput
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
    overwrite: bool = False,
    quiet: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    device: str = "auto",
    dtype: str = "auto",
) -> JsonObject:
    """Look for the history and failure heads, and return what is written to `circuit.json`.

    `probes` counts the pairs for each role, and `episodes` the games played in each condition. Their
    defaults, and `depth`'s, are 64, 200 and 3 for small agents, and 32, 48 and 2 otherwise.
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
    lab = Lab(name, depth=depth, k=k, seed=seed, environment=environment, interface=interface, **options)
    identity, defaults = lab.loaded.identity, lab.loaded.family.analysis

    with folder.claim(), progress_bar(quiet=quiet) as bar:
        line = bar.add_task("Analysis", total=STAGES + 1)

        def stage(text: str) -> None:
            bar.update(line, advance=1, description=text)
            say(f"{text}...", quiet=quiet or bar.console.is_terminal)

        study = Study(lab, probes or defaults.probes, episodes or defaults.episodes, top_heads, stage)
        found = study.run()
        stage("Writing the report")
        tested = {role: pick.heads or pick.candidates[:1] for role, pick in study.picks.items()}
        followed = identity["source"] == "folder" and has_timeline(run)
        found["timeline"] = timeline(run, lab, tested) if followed else None
        example = example_episode(lab, heads_to_show(found))
        header = {"model": name, **identity, "seed": seed, "depth": lab.family.depth, "k": lab.family.k}
        header |= {"environment": variant_name(lab.environment), "interface": lab.interface.name}
        circuit = header | found | {"thresholds": asdict(THRESHOLDS), "versions": library_versions()}
        with folder.writing("*") as staging:
            write_outputs(staging, circuit, example)
        bar.update(line, advance=1, description="Analysis")
    return read_json(folder.path / CIRCUIT_FILE)
