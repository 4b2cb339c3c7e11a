"""Loading a model and its tokenizer by name, from safetensors only, and finding the format that it reads.

A PEFT adapter is merged into its base model, so that all other code sees a stock model.
"""

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from safetensors import safe_open
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import logging

from agents.bundled import REVISIONS, folder_of
from agents.families import paper  # noqa: F401 - importing it lets the Auto classes load that model
from agents.families.config import PAPER, AgentConfig, Family, family_of_agent
from agents.families.constructed import constructed_model
from agents.options import BUILT_IN, AgentOptions
from agents.rendering.base import Format
from agents.rendering.encoding import stop_tokens
from agents.rendering.text import ChatFormat, CompactFormat
from agents.rendering.words import TransitionFormat, WordFormat
from agents.run_folder import folder_digest
from tree_tasks.errors import InputError, did_you_mean, first_line, library_errors
from tree_tasks.storage.files import read_json

if TYPE_CHECKING:
    from peft import PeftModel

_HUB_ID = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_ADAPTER_CONFIG = "adapter_config.json"


class LoadedModel(NamedTuple):
    """A model with its tokenizer, and what results record about its weights."""

    model: PreTrainedModel
    tokenizer: PreTrainedTokenizerBase
    identity: dict[str, str]
    """Its `source`, its `dtype`, and its `revision`, which is a Hub commit or a hash of the files."""

    @property
    def config(self) -> AgentConfig | None:
        """What it says about itself, if it was trained here."""
        return AgentConfig.of(self.model)

    @property
    def family(self) -> Family:
        """Its row in the table of families."""
        return family_of_agent(self.config)


def load_model(
    name: str, options: AgentOptions | None = None, *, k: int = 3, **overrides: object
) -> LoadedModel:
    """Load a bundled agent, `constructed` (built for `k`), a folder or a Hub id, with its tokenizer.

    The model is on the options' device and in evaluation mode. A PEFT adapter is merged into its base model.
    `overrides` go to `from_pretrained`.
    """
    options = options or AgentOptions()
    logging.disable_progress_bar()
    if name == "constructed":
        model, tokenizer = constructed_model(k)
        model.to(getattr(torch, options.dtype.replace("auto", "float32")))
        identity = {"source": "built-in", "revision": f"k={k}"}
    elif adapter := _find_adapter(name, options.revision):
        base_options = replace(options, revision=adapter.base_revision)
        model, tokenizer, base = load_model(adapter.base, base_options, k=k, **overrides)
        model = with_adapter(model, adapter.folder)
        identity = {
            "source": "hub" if adapter.commit else "folder",
            "revision": f"{adapter.commit or folder_digest(adapter.folder)} on {base['revision']}",
        }
        if (adapter.folder / "tokenizer_config.json").is_file():
            tokenizer = AutoTokenizer.from_pretrained(
                adapter.folder, trust_remote_code=options.trust_remote_code
            )
    else:
        model, tokenizer, identity = _load_whole_model(name, options, **overrides)
    model.to(_device(options.device, AgentConfig.of(model))).eval()
    return LoadedModel(model, tokenizer, identity | {"dtype": str(model.dtype).removeprefix("torch.")})


def format_of(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, agent: AgentConfig) -> Format:
    """Return the format in which an agent with this config is trained, and plays."""
    if agent.family.writes_calls:
        return ChatFormat(tokenizer, stop_tokens(model, tokenizer))
    if agent.name_pool is None:
        return CompactFormat(tokenizer)
    format_class = TransitionFormat if agent.family is PAPER else WordFormat
    return format_class(tokenizer, agent.k, agent.name_pool)


def locate(name: str, revision: str | None = None) -> tuple[Path, str | None]:
    """Return the folder that holds a model's config.json, and the model's commit if it is on the Hub.

    A Hub model's config is downloaded. For an adapter, the folder is its base model's, and the commit its
    own. Raise `InputError` if there is no such model.
    """
    if adapter := _find_adapter(name, revision):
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


def kernels_asked_for() -> bool:
    """Return whether `USE_HUB_KERNELS` is switched on, which lets transformers fetch kernels and run them.

    Unset, it counts as off here, although on a GPU transformers would do so unless it is told not to.
    """
    return os.environ.get("USE_HUB_KERNELS", "").upper() in ("1", "ON", "YES", "TRUE")


def _load_whole_model(name: str, options: AgentOptions, **overrides: object) -> LoadedModel:
    """Load a model that is no adapter, from safetensors, and refuse one that lacks weights or a tokenizer.

    The dtype `auto` means float32 on a CPU, and for the models that this package builds.
    """
    folder, commit = locate(name, options.revision)
    place = name if commit else str(folder)
    shared = {"revision": commit, "trust_remote_code": options.trust_remote_code}
    agent = AgentConfig.saved_in(folder)
    needs_float32 = family_of_agent(agent).from_scratch or _device(options.device, agent).type == "cpu"
    with library_errors(f"cannot load the model {name}"):
        model, report = AutoModelForCausalLM.from_pretrained(
            place,
            # It is loaded in its precision, since a cast would round the rotary frequencies too.
            dtype="float32" if options.dtype == "auto" and needs_float32 else options.dtype,
            use_safetensors=True,
            output_loading_info=True,
            use_kernels=kernels_asked_for(),
            **shared,
            **overrides,
        )
        tokenizer = AutoTokenizer.from_pretrained(place, **shared)
    if missing := report["missing_keys"]:
        raise InputError(f"{name} lacks weights that a causal language model needs, such as {min(missing)}.")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{name} has no tokenizer files; save the tokenizer beside the model.")
    source = "built-in" if name in BUILT_IN else "folder"
    revision = commit or REVISIONS.get(name) or folder_digest(folder)
    return LoadedModel(model, tokenizer, {"source": "hub" if commit else source, "revision": revision})


def _device(name: str, agent: AgentConfig | None) -> torch.device:
    """Return the device of that name, or raise `InputError` if it is not available.

    `auto` is the CPU for a model that this package builds, and for any other an accelerator if there is one.
    """
    if name == "auto" and family_of_agent(agent).from_scratch:
        return torch.device("cpu")
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    with library_errors(f"device {name} is not available"):
        return torch.empty(0, device=name).device


class _Adapter(NamedTuple):
    """Where a PEFT adapter's files are, and the model that it was trained on."""

    folder: Path
    commit: str | None
    base: str
    base_revision: str | None


def _find_adapter(name: str, revision: str | None) -> _Adapter | None:
    """Return the PEFT adapter in that folder or Hub repository, or None if it holds anything else.

    One on the Hub is downloaded. Raise `InputError` if it names no base model, or another adapter as its
    base.
    """
    folder = folder_of(name)
    commit = None
    if not folder.exists() and "/" in name and _HUB_ID.fullmatch(name):
        with suppress(Exception):  # If it cannot be read at all, `locate` says why.
            folder = Path(hf_hub_download(name, _ADAPTER_CONFIG, revision=revision)).parent
            commit = folder.name
        if commit:
            files = ["*.json", "*.jinja", "adapter*.safetensors", "tokenizer.model"]
            snapshot_download(name, revision=commit, allow_patterns=files)
    has_own_weights = (folder / "config.json").is_file() and any(folder.glob("model*.safetensors"))
    if has_own_weights or not (folder / _ADAPTER_CONFIG).is_file():
        return None
    config = read_json(folder / _ADAPTER_CONFIG)
    base = config.get("base_model_name_or_path")
    if not isinstance(base, str) or (folder_of(base) / _ADAPTER_CONFIG).is_file():
        raise InputError(f"{folder / _ADAPTER_CONFIG} must name a whole model as base_model_name_or_path.")
    return _Adapter(folder, commit, base, config.get("revision"))


def with_adapter(model: PreTrainedModel, folder: Path) -> PreTrainedModel:
    """Merge the adapter in that folder into the model, in place, and return it with all weights trainable.

    The embeddings are resized if the adapter added tokens. One whose weights do not all fit is refused.
    """
    from peft import PeftModel  # Only now, since peft is slow to import.

    weights = folder / "adapter_model.safetensors"
    if not weights.is_file():
        raise InputError(f"{folder} has no {weights.name}; save the adapter as safetensors.")
    layers = {module: name for name, module in model.named_modules()}
    embeddings, head = layers[model.get_input_embeddings()], layers[model.get_output_embeddings()]
    with library_errors(f"cannot merge the adapter {folder} into its base model"):
        with safe_open(weights, "pt") as file:  # An adapter that added tokens holds larger tables.
            for key in file.keys():  # noqa: SIM118 - it is no dictionary
                if embeddings in key and key.endswith(".weight"):
                    model.resize_token_embeddings(file.get_slice(key).get_shape()[0], mean_resizing=False)
        adapted = PeftModel.from_pretrained(model, folder, torch_device="cpu")
        # Only this call says which keys found no place. PEFT saves spare copies of the two tables.
        report = adapted.load_adapter(folder, adapted.active_adapter, torch_device="cpu")
        for key in sorted(report.unexpected_keys):
            if embeddings not in key and head not in key:
                raise ValueError(f"its weight {key} matches no layer.")
        if report.missing_keys:
            raise ValueError(f"it lacks the weight {min(report.missing_keys)}.")
        return merge_adapter(adapted).requires_grad_(True)


def merge_adapter(adapted: "PeftModel") -> PreTrainedModel:
    """Merge a PEFT model's adapter into its weights, in place, and return the stock model.

    Tied embeddings and output layer are merged apart, and are tied again only if they are still equal.
    """
    head = adapted.get_output_embeddings()
    head = getattr(head, "base_layer", head)
    if "weight" in head._parameters:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())
    model = adapted.merge_and_unload()
    embeddings = model.get_input_embeddings()
    head = model.get_output_embeddings()
    if model.config.tie_word_embeddings and torch.equal(embeddings.weight, head.weight):
        head.weight = embeddings.weight
    else:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model
