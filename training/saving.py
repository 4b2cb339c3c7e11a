"""Saving what was trained as a stock model, with no second copy of it on the device."""

import copy
import shutil
from itertools import chain
from pathlib import Path

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file

from agents.families.adapters import merged
from agents.run_folder import PROCESSOR_FILES


def trained_weights(model: PreTrainedModel) -> dict[str, Tensor]:
    return {
        name: weight.detach().cpu().contiguous()
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }


@torch.no_grad()
def copy_on_cpu(model: PreTrainedModel) -> PreTrainedModel:
    copies: dict[int, Tensor] = {}
    for tensor in chain(model.parameters(), model.buffers()):
        moved = tensor.detach().to("cpu", copy=True)
        copies[id(tensor)] = (
            nn.Parameter(moved, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else moved
        )
    return copy.deepcopy(model, copies)


def save_agent(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, folder: Path) -> None:
    """Write the model without its critic, any adapter merged in."""
    if isinstance(model, PeftModel):
        model = merged(copy_on_cpu(model))
    weights = {name: weight for name, weight in model.state_dict().items() if "value_head" not in name}
    model.config.use_cache = True  # `Trainer` turns it off.
    model.save_pretrained(folder, state_dict=weights)
    tokenizer.save_pretrained(folder)
    copy_processor(model, folder)


def copy_processor(model: PreTrainedModel, folder: Path) -> None:
    """Stock tools open a multimodal model by `AutoProcessor`, which needs the starting model's files."""
    for name in processor_names(model):
        commit = getattr(model.config, "_commit_hash", None)
        if found := cached_file(
            model.name_or_path, name, revision=commit, _raise_exceptions_for_missing_entries=False
        ):
            shutil.copyfile(found, folder / name)


def processor_names(model: PreTrainedModel) -> tuple[str, ...]:
    is_multimodal = model.config.get_text_config() is not model.config
    return PROCESSOR_FILES if is_multimodal and model.name_or_path else ()
