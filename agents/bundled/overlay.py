"""An agent stored as its trained weights alone, in half precision, and laid over its base on first use.

`python -m agents.bundled.overlay RUN FOLDER [STEP]` writes one. With a step, each matrix's change is rounded
to multiples of so many times its typical size, and compressed. A step of 1.5 takes about two bits a weight.
The agent is then another, and must be measured again.
"""

import hashlib
import shutil
import sys
import zlib
from pathlib import Path

import torch
from huggingface_hub import cached_assets_path
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from agents.run_folder import RUN_FILE
from tree_tasks.errors import library_errors
from tree_tasks.storage.files import FORMAT_VERSION, atomic, read_json, write_json
from tree_tasks.storage.folders import cached, file_hashes

OVERLAY_FILE = "overlay.safetensors"
_COPIED = (
    "config.json generation_config.json tokenizer.json tokenizer_config.json chat_template.jinja "
    f"{RUN_FILE} recipe.yaml"
).split()


def _base_weights(name: str, revision: str | None) -> dict[str, Tensor]:
    """Load the pretrained model under an overlay, downloading it if need be, and return float32 weights."""
    with library_errors(f"this agent is laid over {name}, which must be downloaded once, and cannot be now"):
        model = AutoModelForCausalLM.from_pretrained(
            name, revision=revision, use_safetensors=True, use_kernels=False
        )
    return dict(model.float().state_dict())


def write_overlay(run: Path, folder: Path, step: float | None = None) -> None:
    """Store the weights that a run changed, with its config and tokenizer, in a new folder.

    With a `step`, the changes are rounded, and tokenizer.json is left out, so it must be the base's.
    """
    recipe = read_json(run / RUN_FILE)["recipe"]
    origin = {"base": recipe["model_name_or_path"], "revision": recipe.get("model_revision", "")}
    base = _base_weights(origin["base"], origin["revision"] or None)
    weights = load_file(run / "model.safetensors")
    trained = [name for name, weight in weights.items() if not weight.equal(base[name])]
    rounded = _rounded({name: weights[name] - base[name] for name in trained}, step) if step else {}
    stored = rounded | {name: weights[name].half() for name in trained if f"{name}.units" not in rounded}
    with atomic(folder) as partial:
        partial.mkdir()
        save_file(stored, partial / OVERLAY_FILE, origin)
        for name in _COPIED:
            if not (step and name == "tokenizer.json"):
                shutil.copy(run / name, partial)


def _rounded(changes: dict[str, Tensor], step: float) -> dict[str, Tensor]:
    """Round each matrix's change to multiples of a unit, and return `NAME.unit` and the zipped `NAME.units`.

    It leaves out vectors, and all of a module in which some change is too large for a byte. The MLP with the
    switch neurons is such a module, and their tiny inputs would be lost in rounding.
    """
    units = {name: step * change.abs().median() for name, change in changes.items() if change.dim() == 2}
    modules = {name: name.rsplit(".", 2)[0] for name in units}
    whole = {modules[name] for name, unit in units.items() if changes[name].abs().max() >= 127 * unit}
    stored = {}
    for name, unit in units.items():
        if modules[name] not in whole:
            multiples = (changes[name] / unit).round().to(torch.int8)
            coder = zlib.compressobj(memLevel=9, strategy=zlib.Z_HUFFMAN_ONLY)
            data = coder.compress(multiples.numpy().tobytes()) + coder.flush()
            stored[f"{name}.unit"] = unit
            stored[f"{name}.units"] = torch.frombuffer(bytearray(data), dtype=torch.uint8)
    return stored


def _laid_over(base: dict[str, Tensor], stored: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the base's weights, with the stored ones in their place and the rounded changes added."""
    weights = base | stored
    for name in (key.removesuffix(".units") for key in stored if key.endswith(".units")):
        data = zlib.decompress(stored[f"{name}.units"].numpy().tobytes())
        units = torch.frombuffer(bytearray(data), dtype=torch.int8).view_as(base[name])
        weights[name] = base[name] + stored[f"{name}.unit"] * units
    return weights


def assembled(overlay: Path) -> Path:
    """Return the folder of the whole, stock model that the overlay and its pretrained base make together.

    It is built on first use, which may download the base, and is then kept under `HF_HOME/assets`.
    """

    def build(folder: Path) -> None:
        """Save the base with the overlay laid over it, and copy the overlay's other files beside it."""
        with safe_open(overlay / OVERLAY_FILE, "pt") as file:
            origin = file.metadata()
        base = origin["base"]
        revision = origin["revision"] or None
        weights = _laid_over(_base_weights(base, revision), load_file(overlay / OVERLAY_FILE))
        with torch.random.fork_rng(devices=[]):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(overlay))
        model.load_state_dict({name: weights[name] for name in model.state_dict()})
        model.save_pretrained(folder)
        if not (overlay / "tokenizer.json").exists():
            AutoTokenizer.from_pretrained(base, revision=revision).save_pretrained(folder)
        shutil.copytree(overlay, folder, ignore=shutil.ignore_patterns(OVERLAY_FILE), dirs_exist_ok=True)
        write_json(folder / RUN_FILE, read_json(folder / RUN_FILE) | {"rounded": True})

    key = hashlib.sha256(repr([FORMAT_VERSION, file_hashes(overlay)]).encode()).hexdigest()[:16]
    return cached(cached_assets_path("tree-tasks", "agents") / key, build)


if __name__ == "__main__":
    write_overlay(Path(sys.argv[1]), Path(sys.argv[2]), *map(float, sys.argv[3:]))
