"""Loading a model and its tokenizer by name, from safetensors only."""

import os
import re
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from agents.bundled import BUNDLED, OVERLAYS, REVISIONS
from agents.bundled.overlay import assembled
from agents.families import paper  # noqa: F401 - importing it lets the Auto classes load that model
from agents.families.config import AgentConfig, family_of_agent
from agents.families.constructed import constructed_model
from agents.families.family import Family
from agents.options import BUILT_IN, AgentOptions
from agents.run_folder import folder_digest
from tree_tasks.errors import InputError, did_you_mean, first_line
from tree_tasks.storage.files import read_json

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_ADAPTER_CONFIG = "adapter_config.json"


class Identity(TypedDict):
    source: str
    revision: str
    """A Hub commit, or a hash of the files."""
    dtype: str


class Loaded(NamedTuple):
    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    identity: Identity

    @property
    def config(self) -> AgentConfig | None:
        return AgentConfig.of(self.model)

    @property
    def family(self) -> Family:
        return family_of_agent(self.config)


def load_model(name: str, options: AgentOptions | None = None, *, k: int = 3, **overrides: Any) -> Loaded:
    """Load a bundled agent, `constructed` (built for `k`), a folder or a Hub id."""
    options = options or AgentOptions()
    logging.disable_progress_bar()
    if name == "constructed":
        model, tokenizer = constructed_model(k)
        model.to(getattr(torch, options.dtype.replace("auto", "float32")))
        source = "built-in"
        revision = f"k={k}"
    elif adapter := _adapter_of(name, options.revision):
        from agents.families.adapters import with_adapter  # Only now, since peft is slow to import.

        model, tokenizer, start = load_model(
            adapter.base, replace(options, revision=adapter.base_revision), **overrides
        )
        model = with_adapter(model, adapter.folder)
        source = "hub" if adapter.commit else "folder"
        revision = f"{adapter.commit or folder_digest(adapter.folder)} on {start['revision']}"
        if (adapter.folder / "tokenizer_config.json").is_file():
            tokenizer = AutoTokenizer.from_pretrained(
                adapter.folder, trust_remote_code=options.trust_remote_code
            )
    else:
        model, tokenizer, source, revision = _from_pretrained(name, options, overrides)
    model.to(_device(options.device, AgentConfig.of(model))).eval()
    return Loaded(
        model,
        tokenizer,
        Identity(source=source, revision=revision, dtype=str(model.dtype).removeprefix("torch.")),
    )


def folder_of(name: str | PathLike[str]) -> Path:
    if overlay := OVERLAYS.get(str(name)):
        return assembled(overlay)
    return BUNDLED if name == "bundled" else Path(name).expanduser()


class _Adapter(NamedTuple):
    folder: Path
    commit: str | None
    base: str
    base_revision: str | None


def _adapter_of(name: str, revision: str | None) -> _Adapter | None:
    """If the folder or the Hub repository holds a PEFT adapter."""
    folder = folder_of(name)
    commit = None
    if not folder.exists() and "/" in name and _HUB_ID.fullmatch(name):
        with suppress(Exception):  # If it cannot be read at all, `locate` says why.
            folder = Path(hf_hub_download(name, _ADAPTER_CONFIG, revision=revision)).parent
            commit = folder.name
        if commit:
            snapshot_download(
                name,
                revision=commit,
                allow_patterns=["*.json", "*.jinja", "adapter*.safetensors", "tokenizer.model"],
            )
    has_own_weights = (folder / "config.json").is_file() and any(folder.glob("model*.safetensors"))
    if has_own_weights or not (folder / _ADAPTER_CONFIG).is_file():
        return None
    config = read_json(folder / _ADAPTER_CONFIG)
    base = config.get("base_model_name_or_path")
    if not isinstance(base, str) or (folder_of(base) / _ADAPTER_CONFIG).is_file():
        raise InputError(f"{folder / _ADAPTER_CONFIG} must name a whole model as base_model_name_or_path.")
    return _Adapter(folder, commit, base, config.get("revision"))


def kernels_asked_for() -> bool:
    """On a GPU, transformers fetches kernels from the Hub and runs them unless it is told not to."""
    return os.environ.get("USE_HUB_KERNELS", "").upper() in ("1", "ON", "YES", "TRUE")


def locate(name: str, revision: str | None = None) -> tuple[Path, str | None]:
    """The folder that holds a model's config.json, and its commit if it is on the Hub."""
    if adapter := _adapter_of(name, revision):
        return locate(adapter.base, adapter.base_revision)[0], adapter.commit
    folder = folder_of(name)
    if (folder / "config.json").is_file():
        return folder, None

    if folder.exists():
        raise InputError(f"{name} holds no config.json; give the folder of a saved model or a finished run.")
    if not _HUB_ID.fullmatch(name):
        raise InputError(f"the folder {name} does not exist.")
    try:
        snapshot = Path(hf_hub_download(name, "config.json", revision=revision)).parent
    except Exception as error:  # The Hub client's errors share no base class.
        cause = did_you_mean(name, BUILT_IN) or first_line(error)
        raise InputError(f"{name} is neither a folder nor a Hub model that can be read: {cause}") from error
    return snapshot, snapshot.name


def _from_pretrained(
    name: str, options: AgentOptions, overrides: dict[str, Any]
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase, str, str]:
    folder, commit = locate(name, options.revision)
    source = "hub" if commit else "built-in" if name in BUILT_IN else "folder"
    where = name if commit else str(folder)
    shared = {"revision": commit, "trust_remote_code": options.trust_remote_code}
    agent = AgentConfig.saved_in(folder)
    exact = family_of_agent(agent).tiny or _device(options.device, agent).type == "cpu"
    # Loaded in its precision, not cast to it: a cast would round the rotary frequencies too.
    dtype = "float32" if options.dtype == "auto" and exact else options.dtype
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            where,
            dtype=dtype,
            use_safetensors=True,
            output_loading_info=True,
            use_kernels=kernels_asked_for(),
            **shared,
            **overrides,
        )
        tokenizer = AutoTokenizer.from_pretrained(where, **shared)
    except Exception as error:  # The Hub client, safetensors and transformers share no base class.
        raise InputError(f"cannot load the model {name}: {first_line(error)}") from error
    if report["missing_keys"]:
        raise InputError(
            f"{name} lacks weights that a causal language model needs, such as {min(report['missing_keys'])}."
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name} has no tokenizer files; save the tokenizer beside the model.")
    return model, tokenizer, source, commit or REVISIONS.get(name) or folder_digest(folder)


def _device(name: str, agent: AgentConfig | None) -> torch.device:
    if name == "auto" and family_of_agent(agent).tiny:
        return torch.device("cpu")
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"device {name} is not available: {first_line(error)}") from None
