"""PEFT adapters, which become part of a stock model before anything plays it."""

import re
from pathlib import Path

import torch
from peft import PeftModel
from safetensors import safe_open
from transformers import PreTrainedModel

from tree_tasks.errors import InputError, first_line

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def merged(adapted: PeftModel) -> PreTrainedModel:
    """In place. An adapter may have changed only one of two tied layers, so they are merged apart."""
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


def with_adapter(model: PreTrainedModel, folder: Path) -> PreTrainedModel:
    """The model with the adapter in that folder merged in. Every weight of the adapter must be used."""
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(f"{folder} has no {ADAPTER_WEIGHTS}; save the adapter as safetensors.")
    try:
        _fit_vocabulary(model, folder / ADAPTER_WEIGHTS)
        adapted = PeftModel.from_pretrained(model, folder, torch_device="cpu")
        # Only this call says which keys found no place.
        report = adapted.load_adapter(folder, adapted.active_adapter, torch_device="cpu")
        if report.unexpected_keys:
            raise ValueError(f"its weight {min(report.unexpected_keys)} matches no layer.")
        if report.missing_keys:
            raise ValueError(f"it lacks the weight {min(report.missing_keys)}.")
        return merged(adapted).requires_grad_(True)
    except Exception as error:  # PEFT and safetensors share no base class.
        raise InputError(
            f"cannot merge the adapter {folder} into its base model: {first_line(error)}"
        ) from error


def _fit_vocabulary(model: PreTrainedModel, weights: Path) -> None:
    """An adapter that was trained with added tokens holds the whole, larger embedding table."""
    table = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
    with safe_open(weights, "pt") as file:
        for key in file.keys():  # noqa: SIM118 - it is no dictionary
            if re.search(rf"{re.escape(table)}(\.\w+)*\.weight$", key):
                model.resize_token_embeddings(file.get_slice(key).get_shape()[0], mean_resizing=False)
