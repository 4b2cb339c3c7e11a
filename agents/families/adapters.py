"""PEFT adapters, which become part of a stock model before anything plays it."""

from pathlib import Path

import torch
from peft import PeftModel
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
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if model.config.tie_word_embeddings and torch.equal(embeddings.weight, head.weight):
        head.weight = embeddings.weight
    else:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
    return model


def with_adapter(model: PreTrainedModel, folder: Path) -> PreTrainedModel:
    """The model with the adapter in that folder merged in."""
    if not (folder / ADAPTER_WEIGHTS).is_file():
        raise InputError(f"{folder} has no {ADAPTER_WEIGHTS}; save the adapter as safetensors.")
    try:
        return merged(PeftModel.from_pretrained(model, folder, torch_device="cpu")).requires_grad_(True)
    except Exception as error:  # PEFT and safetensors share no base class.
        raise InputError(
            f"cannot merge the adapter {folder} into its base model: {first_line(error)}"
        ) from error
