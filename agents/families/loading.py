"""Loading a model and its tokenizer by name, from safetensors only."""

import hashlib
import os
import re
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from agents.bundled import BUNDLED, OVERLAYS, REVISIONS
from agents.bundled.overlay import assembled
from agents.families import paper  # noqa: F401 - importing it lets the Auto classes load that model
from agents.families.config import AgentConfig, ModelKind, kind_of
from agents.families.constructed import constructed_model
from agents.options import BUILT_IN, AgentOptions
from agents.rendering.base import TrainedFormat
from agents.rendering.compact import CompactFormat
from agents.rendering.encoding import stop_tokens
from agents.rendering.tool_calls import ChatFormat
from agents.rendering.transitions import TransitionFormat
from tree_tasks.errors import InputError, did_you_mean, first_line
from tree_tasks.interfaces import InterfaceInput
from tree_tasks.storage.cache import file_hash
from tree_tasks.storage.files import read_json

_IDENTIFYING = ("*.safetensors", "config.json", "tokenizer*", "*.jinja", "adapter_config.json")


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
    def kind(self) -> ModelKind:
        return kind_of(self.config)

    def trained_format(self, interface: InterfaceInput = None) -> TrainedFormat | None:
        """The format this model was trained on, if it is an agent of ours."""
        return format_of(self.model, self.tokenizer, agent, interface) if (agent := self.config) else None


def format_of(
    model: PreTrainedModel,
    tokenizer: PreTrainedTokenizerBase,
    agent: AgentConfig,
    interface: InterfaceInput = None,
) -> TrainedFormat:
    """In the agent's own interface, unless another is given."""
    interface = agent.interface_to_play(interface)
    if agent.format == "chat":
        return ChatFormat(tokenizer, agent.k, stop_tokens(model, tokenizer), interface)
    if agent.format == TransitionFormat.name:
        return TransitionFormat(tokenizer, agent.k, name_pool=model.config.name_pool)
    return CompactFormat(tokenizer, agent.k, name_pool=agent.name_pool)


def load_model(name: str, options: AgentOptions | None = None, *, k: int = 3, **overrides: Any) -> Loaded:
    """Load a bundled agent, `constructed` (built for `k`), a folder or a Hub id."""
    options = options or AgentOptions()
    logging.disable_progress_bar()
    if name == "constructed":
        model, tokenizer = constructed_model(k)
        model.to(getattr(torch, options.dtype.replace("auto", "float32")))
        source, revision = "built-in", f"k={k}"
    elif base := _base_of_adapter(name):
        from agents.families.adapters import with_adapter  # Only now, since peft is slow to import.

        model, tokenizer, start = load_model(base[0], replace(options, revision=base[1]), **overrides)
        model, source = with_adapter(model, folder_of(name)), "folder"
        revision = f"{folder_digest(folder_of(name))} on {start['revision']}"
        if (folder_of(name) / "tokenizer_config.json").is_file():
            tokenizer = AutoTokenizer.from_pretrained(
                folder_of(name), trust_remote_code=options.trust_remote_code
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
        return assembled(overlay, folder_digest(overlay).removeprefix("sha256:"))
    return BUNDLED if name == "bundled" else Path(name).expanduser()


def _base_of_adapter(name: str) -> tuple[str, str | None] | None:
    """If the folder holds a PEFT adapter and no model: the name and revision of its base."""
    folder = folder_of(name)
    if (folder / "config.json").is_file() or not (folder / "adapter_config.json").is_file():
        return None
    config = read_json(folder / "adapter_config.json")
    base = config.get("base_model_name_or_path")
    if not isinstance(base, str) or (folder_of(base) / "adapter_config.json").is_file():
        raise InputError(
            f"{folder / 'adapter_config.json'} must name a whole model as base_model_name_or_path."
        )
    return base, config.get("revision")


def kernels_asked_for() -> bool:
    """On a GPU, transformers fetches kernels from the Hub and runs them unless it is told not to."""
    return os.environ.get("USE_HUB_KERNELS", "").upper() in ("1", "ON", "YES", "TRUE")


def locate(name: str, revision: str | None = None) -> tuple[Path, str | None]:
    """The folder that holds a model's config.json, and its commit if it is on the Hub."""
    folder = folder_of(name)
    if (folder / "config.json").is_file():
        return folder, None
    if base := _base_of_adapter(name):
        return locate(*base)[0], None
    if folder.exists():
        raise InputError(f"{name} holds no config.json; give the folder of a saved model or a finished run.")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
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
    agent = AgentConfig.read(read_json(folder / "config.json").get("tree_tasks"))
    exact = kind_of(agent).tiny or _device(options.device, agent).type == "cpu"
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


def folder_digest(folder: Path) -> str:
    digest = hashlib.sha256()
    for pattern in _IDENTIFYING:
        for path in sorted(folder.glob(pattern)):
            digest.update(bytes.fromhex(file_hash(path)))
    return f"sha256:{digest.hexdigest()[:16]}"


def _device(name: str, agent: AgentConfig | None) -> torch.device:
    if name == "auto" and kind_of(agent).tiny:
        return torch.device("cpu")
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"device {name} is not available: {first_line(error)}") from None
