"""What goes up for each kind of folder: a fixed list of files, cleaned of local paths."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import yaml
from huggingface_hub import SpaceCard
from transformers.dynamic_module_utils import get_relative_import_files

from agents import run_folder
from agents.circuits.report import CIRCUIT_FILE, FIGURES
from agents.evaluation import journal
from agents.evaluation.played import Played
from agents.evaluation.report import REPORT_FILE, write_report
from agents.evaluation.schema import RESULTS_FILE, read_results
from agents.families.loading import load_model
from agents.options import AgentOptions
from hub_cards import cards
from hub_cards.leaderboard import SCORES_FILE, benchmark_files
from hub_cards.local_paths import public_name, public_names, public_recipe, public_results, without_paths
from hub_cards.manifest import MANIFEST_FILE
from tree_tasks.errors import InputError
from tree_tasks.storage.files import damage, read_json
from tree_tasks.storage.folders import CARD_FILE, SPARE_CARD_FILE, OutputFolder

AGENT_FILES = (
    "model.safetensors",
    "model-[0-9]*-of-[0-9]*.safetensors",
    "model.safetensors.index.json",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "chat_template.jinja",
    *run_folder.PROCESSOR_FILES,
    run_folder.RUN_FILE,
    run_folder.RECIPE_FILE,
    run_folder.METRICS_FILE,
    run_folder.CURVE_FILE,
    f"{run_folder.EVALUATION}/{RESULTS_FILE}",
    *(f"{run_folder.ANALYSIS}/{name}" for name in (CIRCUIT_FILE, *FIGURES)),
)
PAGE_FILE, ANIMATION_FILE = "index.html", "search.svg"
PAGE_MARKER = '<meta name="generator" content="tree-tasks demo">'


class Contents(NamedTuple):
    kind: str
    """`agent`, `dataset`, `results` or `playground`."""
    files: dict[str, Path | bytes]
    replaces: tuple[str, ...] = ()
    """Patterns of files in the repository that are out of date unless they are in `files`."""

    @property
    def repo_type(self) -> str:
        return {"agent": "model", "playground": "space"}.get(self.kind, "dataset")


def gather(folder: Path, scratch: Path) -> Contents:
    """Large files that must be rewritten go into `scratch`."""
    if (folder / "config.json").is_file():
        return agent_contents(folder)
    if manifests := cards.local_configs(OutputFolder(folder, "dataset")):
        names = [manifest["config_name"] for manifest in manifests]
        paths = [
            f"{m['config_name']}/{name}"
            for m in manifests
            for name in (MANIFEST_FILE, *(f"{split}.parquet" for split in m["splits"]))
        ]
        for path in paths:
            require_intact(folder / path, "delete it, and build the dataset again")
        files: dict[str, Path | bytes] = {path: folder / path for path in paths}
        edited = cards.edited_dataset_card(OutputFolder(folder, "dataset"))
        return Contents(
            "dataset",
            files
            | benchmark_files(manifests)
            | {CARD_FILE: cards.dataset_card(manifests, edited=edited).encode()},
            tuple(f"{name}/*.parquet" for name in names),
        )
    if (folder / RESULTS_FILE).is_file() and (folder / journal.FILE).is_file():
        return _results(folder, scratch)
    if (folder / PAGE_FILE).is_file() and PAGE_MARKER.encode() in (folder / PAGE_FILE).read_bytes():
        return _playground(folder)
    raise InputError(
        f"{folder} is not an agent, a dataset, results or a playground; give a command's output_dir."
    )


def _playground(folder: Path) -> Contents:
    """Where README.md is the user's own, ours lies beside it."""
    for path in (folder / CARD_FILE, folder / SPARE_CARD_FILE):
        if path.is_file() and SpaceCard(card := cards.read_card(path)).data.get("sdk") == "static":
            files = {name: folder / name for name in (PAGE_FILE, ANIMATION_FILE) if (folder / name).is_file()}
            return Contents("playground", {**files, CARD_FILE: card.encode()})
    raise InputError(
        f"{folder / CARD_FILE} needs `sdk: static` in its header; add that, or make the demo again."
    )


def agent_contents(folder: Path) -> Contents:
    if "tree_tasks" not in read_json(folder / "config.json") or not any(folder.glob("model*.safetensors")):
        raise InputError(f"{folder} holds no agent trained by tree-tasks, saved as safetensors.")
    _check_weights(folder)
    parts = cards.current_parts(folder)
    files: dict[str, Path | bytes] = {
        path.relative_to(folder).as_posix(): path
        for pattern in AGENT_FILES
        for path in sorted(folder.glob(pattern))
        if path.parent == folder or path.parent.name in parts
    }
    files |= {path.name: path for path in _own_code(folder)}
    cleaners: dict[str, Callable[[Any], object]] = {
        "config.json": without_paths,
        "tokenizer_config.json": without_paths,
        run_folder.RUN_FILE: lambda run: run | {"recipe": public_recipe(run["recipe"])},
        f"{run_folder.EVALUATION}/{RESULTS_FILE}": public_results,
        f"{run_folder.ANALYSIS}/{CIRCUIT_FILE}": lambda circuit: (
            circuit | {"model": public_name(circuit["model"], circuit)}
        ),
    }
    files |= {
        name: _json(clean(read_json(folder / name))) for name, clean in cleaners.items() if name in files
    }
    if run_folder.RECIPE_FILE in files:
        recipe = public_recipe(yaml.safe_load((folder / run_folder.RECIPE_FILE).read_bytes()))
        files[run_folder.RECIPE_FILE] = run_folder.recipe_yaml(recipe).encode()
    run = OutputFolder(folder, "train")
    edited = (folder / CARD_FILE).is_file() and not run.ours(CARD_FILE)
    if edited and run.ours(SPARE_CARD_FILE):
        raise InputError(
            f"{folder} was trained again after its {CARD_FILE} was written, and {SPARE_CARD_FILE} has "
            "the new figures; delete the one of them that should not go up."
        )
    files[CARD_FILE] = (cards.read_card(folder / CARD_FILE) if edited else cards.model_card(folder)).encode()
    return Contents("agent", files, (*AGENT_FILES, SCORES_FILE))


def _own_code(folder: Path) -> list[Path]:
    """The modules that a model or tokenizer with remote code needs. No other Python file goes up."""
    configs = (
        read_json(path) for name in ("config.json", "tokenizer_config.json") for path in folder.glob(name)
    )
    names = re.findall(r'"(\w+)\.\w+"', json.dumps([config.get("auto_map") for config in configs]))
    modules = {folder / f"{name}.py" for name in names}
    return sorted(modules | {Path(other) for path in modules for other in get_relative_import_files(path)})


def _check_weights(folder: Path) -> None:
    """What is published must load, and hold numbers."""
    for path in sorted(path for pattern in AGENT_FILES[:2] for path in folder.glob(pattern)):
        require_intact(path, "restore it, or train again")
    if "auto_map" not in read_json(
        folder / "config.json"
    ):  # Code that comes with a model is not run unasked.
        model = load_model(str(folder), AgentOptions(device="cpu")).model
        if broken := [name for name, weight in model.named_parameters() if not weight.isfinite().all()]:
            raise InputError(f"{folder} has weights that are not finite, in {broken[0]}; train again.")


def _results(folder: Path, scratch: Path) -> Contents:
    stored = read_results(folder)
    results = public_results(stored)
    names = public_names(stored["models"])

    def public(played: Played) -> Played:  # A server's error text can hold its paths.
        return Played(played.record | {"model": names[played.model], "detail": None}, played.task)

    journal.write_episodes(scratch, map(public, journal.read_episodes(folder)))
    write_report(scratch / REPORT_FILE, results, journal.read_episodes(scratch))
    files: dict[str, Path | bytes] = {name: scratch / name for name in (*journal.FILES, REPORT_FILE)}
    return Contents(
        "results", files | {RESULTS_FILE: _json(results), CARD_FILE: cards.results_card(results).encode()}
    )


def _json(data: object) -> bytes:
    return (json.dumps(data, indent=1) + "\n").encode()


def require_intact(path: Path, remedy: str) -> None:
    if problem := damage(path):
        raise InputError(f"{path} is {problem}; {remedy}.")
