"""An agent as a stock model: the files that `export` writes and `push` publishes.

It imports torch and transformers only where it needs them, since that takes seconds.
"""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import cast

import yaml

from agents import AgentOptions, run_folder
from agents.bundled import BUNDLED, folder_of
from agents.evaluation.results import RESULTS_FILE, Results
from agents.families.config import AgentConfig, family_of_agent
from agents.run_folder import ANALYSIS, EVALUATION, RECIPE_FILE, RUN_FILE
from hub_cards.cards import NOTICES, model_card, read_card
from hub_cards.local_paths import public_name, public_recipe, public_results, without_paths
from tree_tasks import InputError
from tree_tasks.storage.files import damage, file_hash, read_json
from tree_tasks.storage.folders import CARD_FILE, SPARE_CARD_FILE, OutputFolder

Files = dict[str, Path | bytes]
"""Files by their path in a repository. Each is a local file, or else its content."""
_RESULTS, _CIRCUIT = f"{EVALUATION}/{RESULTS_FILE}", f"{ANALYSIS}/{run_folder.CIRCUIT_FILE}"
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
    RUN_FILE,
    RECIPE_FILE,
    run_folder.METRICS_FILE,
    run_folder.CURVE_FILE,
    _RESULTS,
    _CIRCUIT,
    *(f"{ANALYSIS}/{name}" for name in run_folder.CIRCUIT_FIGURES),
)
"""The patterns of all that may be published of a run. So no checkpoint, pickle or file of the user's is."""


def export(model: str, folder: str, overwrite: bool = False) -> Path:
    """Write the files that would be published of an agent to a folder, and return its path.

    Without `overwrite`, a folder that holds other weights is refused.
    """
    source, output = folder_of(model), OutputFolder(folder, "export")
    if not (source / "config.json").is_file():
        raise InputError(f"{model} holds no config.json; give a finished run, or a bundled agent.")
    if not overwrite and _weight_hashes(output.path) not in (set(), _weight_hashes(source)):
        raise InputError(
            f"{output.path} holds other weights; choose another folder, or pass --overwrite if they are "
            "those of an earlier export."
        )
    files = agent_files(source)
    with output.claim(), output.writing("*") as staging:
        for name, data in files.items():
            (staging / name).parent.mkdir(exist_ok=True)
            if isinstance(data, Path):
                shutil.copyfile(data, staging / name)
            else:
                (staging / name).write_bytes(data)
    return output.path


def _weight_hashes(folder: Path) -> set[str]:
    """Return the hashes of the weight files at the top of a folder."""
    return set(map(file_hash, folder.glob("*.safetensors")))


def agent_files(folder: Path) -> Files:
    """Return what is published of an agent: its weights, card and records, cleaned of local paths.

    It first checks the weights, which may load the model, and refuses damaged or non-finite ones.
    """
    paths = [
        path
        for pattern in AGENT_FILES
        for path in sorted(folder.glob(pattern))
        if path.parent == folder or run_folder.is_current(folder, path.parent.name)
    ]
    _check_weights(folder, [path for path in paths if path.suffix == ".safetensors"])
    names = [path.relative_to(folder).as_posix() for path in paths] + _remote_code(folder)
    files = {name: _without_local_paths(folder, name) for name in names}
    if family_of_agent(AgentConfig.saved_in(folder)).reads_text:
        files[NOTICES.name] = NOTICES
    return files | {CARD_FILE: _card(folder).encode()}


def json_bytes(data: Mapping[str, object]) -> bytes:
    """Serialize the data as indented JSON with a final newline, and return it as bytes."""
    return (json.dumps(data, indent=1) + "\n").encode()


def _without_local_paths(folder: Path, name: str) -> Path | bytes:
    """Return a run's config, recipe or record as bytes, cleaned of local paths, and any other file's path."""
    path = folder / name
    if name == RECIPE_FILE:
        return run_folder.recipe_yaml(public_recipe(yaml.safe_load(path.read_bytes()))).encode()
    if name == _RESULTS:
        return json_bytes(public_results(cast(Results, read_json(path))))
    if name in ("config.json", "tokenizer_config.json"):
        return json_bytes(without_paths(read_json(path)))
    if name == RUN_FILE:
        run = read_json(path)
        return json_bytes(run | {"recipe": public_recipe(run["recipe"])})
    if name == _CIRCUIT:
        circuit = read_json(path)
        return json_bytes(circuit | {"model": public_name(circuit["model"], circuit)})
    return path


def _card(folder: Path) -> str:
    """Return the text of the agent's README.md if the user has edited it, and otherwise of a new card.

    An edited card is refused if later training has left a README.new.md beside it.
    """
    run = OutputFolder(folder, "train")
    if run.ours(CARD_FILE) or not (folder / CARD_FILE).is_file():
        return model_card(folder)
    if (folder / SPARE_CARD_FILE).is_file():
        raise InputError(
            f"{folder} was trained again after its {CARD_FILE} was written, and {SPARE_CARD_FILE} has "
            "the new figures; delete the one of them that should not go up."
        )
    return read_card(folder / CARD_FILE)


def _remote_code(folder: Path) -> list[str]:
    """Return the names of the files that a model's or tokenizer's `auto_map` needs, with their imports."""
    configs = [folder / "config.json", *folder.glob("tokenizer_config.json")]
    classes = json.dumps([read_json(path).get("auto_map") for path in configs])
    modules = {folder / f"{name}.py" for name in re.findall(r'"(\w+)\.\w+"', classes)}
    if not modules:
        return []
    from transformers.dynamic_module_utils import get_relative_import_files

    return sorted({Path(file).name for path in modules for file in (path, *get_relative_import_files(path))})


def _check_weights(folder: Path, weight_files: list[Path]) -> None:
    """Refuse a folder unless it holds an agent of ours whose weights load and are finite.

    The bundled agent and a model with its own code are not loaded, but only checked for damaged files.
    """
    config = read_json(folder / "config.json")
    if "tree_tasks" not in config or not weight_files:
        raise InputError(f"{folder} holds no agent trained by tree-tasks, saved as safetensors.")
    for path in weight_files:
        if damage(path):
            raise InputError(f"{path} is damaged; restore it, or train again.")
    if "auto_map" in config or folder == BUNDLED:  # A model's own code is not run unasked; ours is tested.
        return
    from agents.families.loading import load_model

    for name, weight in load_model(str(folder), AgentOptions(device="cpu")).model.named_parameters():
        if not weight.isfinite().all():
            raise InputError(f"{folder} has weights that are not finite, in {name}; train again.")
