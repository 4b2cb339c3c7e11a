"""An agent as a stock model: the files that `export` writes and `push` publishes.

It imports torch and transformers only where it needs them, since that takes seconds.
"""

import json
import re
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import cast

import yaml

from agents import AgentOptions, run_folder
from agents.bundled import SMALL_AGENTS, folder_of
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
_RUN_FILES = (RUN_FILE, RECIPE_FILE, run_folder.METRICS_FILE, run_folder.CURVE_FILE)
"""Beside a model that was trained elsewhere, files of these names are the user's."""
AGENT_FILES = (
    "model.safetensors",
    "model-[0-9]*-of-[0-9]*.safetensors",
    "model.safetensors.index.json",
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    *run_folder.PROCESSOR_FILES,
    *_RUN_FILES,
    _RESULTS,
    _CIRCUIT,
    *(f"{ANALYSIS}/{name}" for name in run_folder.CIRCUIT_FIGURES),
)
"""The patterns of all that may be published of a run. So no checkpoint, pickle or file of the user's is."""


def export(model: str, folder: str, overwrite: bool = False) -> Path:
    """Write the files that would be published of an agent to a folder, and return its path.

    Without `overwrite`, a folder that holds other weights is refused.
    """
    output = OutputFolder(folder, "export")
    with tempfile.TemporaryDirectory() as scratch:
        source = merged(folder_of(model), Path(scratch))
        files = agent_files(source)
        if not overwrite and _weight_hashes(output.path) not in (set(), _weight_hashes(source)):
            raise InputError(
                f"{output.path} holds other weights; choose another folder, or pass --overwrite if they are "
                "those of an earlier export."
            )
        with output.claim(), output.writing("*") as staging:
            for name, data in files.items():
                (staging / name).parent.mkdir(exist_ok=True)
                if isinstance(data, Path):
                    shutil.copyfile(data, staging / name)
                else:
                    (staging / name).write_bytes(data)
    return output.path


def merged(folder: Path, scratch: Path) -> Path:
    """Return `scratch` with the whole model that a PEFT adapter makes, or else the folder as it is.

    The adapter's current results and analysis are copied too. Its card is not, since that is of an adapter.
    """
    if not (folder / "adapter_config.json").is_file() or any(folder.glob("model*.safetensors")):
        return folder
    from agents.families.loading import load_model

    model, tokenizer, _ = load_model(str(folder), AgentOptions(device="cpu"))
    model.save_pretrained(scratch)
    tokenizer.save_pretrained(scratch)
    for part in (EVALUATION, ANALYSIS):
        if run_folder.is_current(folder, part):
            shutil.copytree(folder / part, scratch / part, ignore=shutil.ignore_patterns(".*"))
    return scratch


def _weight_hashes(folder: Path) -> set[str]:
    """Return the hashes of the weight files at the top of a folder."""
    return set(map(file_hash, folder.glob("*.safetensors")))


def agent_files(folder: Path) -> Files:
    """Return what is published of an agent: its weights, card and records, cleaned of local paths.

    It first checks the weights, which may load the model, and refuses damaged or non-finite ones.
    """
    agent = AgentConfig.saved_in(folder)
    paths = [
        path
        for pattern in AGENT_FILES
        if agent or pattern not in _RUN_FILES
        for path in sorted(folder.glob(pattern))
        if path.parent == folder or run_folder.is_current(folder, path.parent.name)
    ]
    _check_weights(folder, [path for path in paths if path.suffix == ".safetensors"])
    names = [path.relative_to(folder).as_posix() for path in paths] + _remote_code(folder)
    files = {name: _without_local_paths(folder, name) for name in names}
    if family_of_agent(agent).reads_text:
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
    """Return the text of the agent's README.md if it is the user's, and otherwise of a new card.

    A stock trainer's card is known by its tag. The user's is refused if later training has left a
    README.new.md beside it.
    """
    path = folder / CARD_FILE
    if not path.is_file() or OutputFolder(folder, "train").ours(CARD_FILE):
        return model_card(folder)
    card = read_card(path)
    if "\n- generated_from_trainer" in card:
        return model_card(folder)
    if (folder / SPARE_CARD_FILE).is_file():
        raise InputError(
            f"{folder} was trained again after its {CARD_FILE} was written, and {SPARE_CARD_FILE} has "
            "the new figures; delete the one of them that should not go up."
        )
    return card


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
    """Refuse a folder unless it holds a language model whose weights load and are finite.

    The small bundled agents and a model with its own code are not loaded, but only checked for damaged files.
    """
    if not weight_files:
        raise InputError(f"{folder} holds no weights; save the model there as safetensors.")
    for path in weight_files:
        if damage(path):
            raise InputError(f"{path} is damaged; restore it, or train again.")
    if "auto_map" in read_json(folder / "config.json") or folder in SMALL_AGENTS.values():
        return  # A model's own code is not run unasked, and our agents are tested.
    from agents.families.loading import load_model

    for name, weight in load_model(str(folder), AgentOptions(device="cpu")).model.named_parameters():
        if not weight.isfinite().all():
            raise InputError(f"{folder} has weights that are not finite, in {name}; train again.")
