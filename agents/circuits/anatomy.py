"""Where a model's heads are, and hooks that read them.

`head_mask` is ignored in transformers 5, so a head is reached at the input of its layer's output
projection. That input has a slice for each query head, also under grouped-query attention.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from tree_tasks.errors import InputError

Head = tuple[int, int]

_LLAMA = ("model.layers", "self_attn", "o_proj", "model.norm")
LAYOUTS = {
    "gpt2": ("transformer.h", "attn", "c_proj", "transformer.ln_f"),
    "gpt_neo": ("transformer.h", "attn.attention", "out_proj", "transformer.ln_f"),
    "gpt_neox": ("gpt_neox.layers", "attention", "dense", "gpt_neox.final_layer_norm"),
    "tree_tasks_paper": ("model.layers", "attention", "output", "model.norm"),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "smollm3"), _LLAMA),
}


def head_name(head: Iterable[int]) -> str:
    return "L{}H{}".format(*head)


class Anatomy:
    def __init__(self, model: PreTrainedModel) -> None:
        config = model.config
        if config.model_type not in LAYOUTS:
            raise InputError(
                f"the analysis does not support {config.model_type} models, only {', '.join(LAYOUTS)}."
            )
        blocks, attention, projection, norm = LAYOUTS[config.model_type]
        self.model = model
        self.attentions = [attrgetter(attention)(block) for block in attrgetter(blocks)(model)]
        self.projections = [getattr(module, projection) for module in self.attentions]
        self.mlps = [block.mlp for block in attrgetter(blocks)(model) if hasattr(block, "mlp")]
        self.final_norm = attrgetter(norm)(model)
        self.layers = len(self.attentions)
        self.heads_per_layer = config.num_attention_heads
        self.heads = [(layer, head) for layer in range(self.layers) for head in range(self.heads_per_layer)]

    def window(self, layer: int) -> int | None:
        """How many tokens the layer can see, if not all."""
        config = self.model.config
        if config.model_type == "gpt_neo":
            return config.window_size if config.attention_layers[layer] == "local" else None
        kinds = getattr(config, "layer_types", None)
        return (
            getattr(config, "sliding_window", None)
            if not kinds or kinds[layer] == "sliding_attention"
            else None
        )

    def output_weights(self, layer: int) -> Float[Tensor, "head head_width width"]:
        projection = self.projections[layer]
        weight = projection.weight if isinstance(projection, Conv1D) else projection.weight.T
        return weight.unflatten(0, (self.heads_per_layer, -1))

    def through_final_norm(self, directions: Float[Tensor, "*any width"]) -> Float[Tensor, "*any width"]:
        """Pull output directions back through the final norm, all but its division."""
        directions = directions * getattr(self.final_norm, "weight", torch.ones(())).float()
        return directions - directions.mean(-1, keepdim=True) if self._centres else directions

    def final_scale(self, stream: Float[Tensor, "*any width"]) -> Float[Tensor, "*any"]:
        if isinstance(self.final_norm, torch.nn.Identity):
            return torch.ones_like(stream[..., 0])
        centred = stream - stream.mean(-1, keepdim=True) if self._centres else stream
        epsilon = self.final_norm.eps if self._centres else self.final_norm.variance_epsilon
        return (centred.square().mean(-1) + epsilon).sqrt()

    @property
    def _centres(self) -> bool:
        return isinstance(self.final_norm, torch.nn.LayerNorm)

    def by_head(self, outputs: Tensor) -> Tensor:
        return outputs.unflatten(-1, (self.heads_per_layer, -1))

    def mask(self, heads: Iterable[Head]) -> Float[Tensor, "layer head"]:
        chosen = torch.zeros(self.layers, self.heads_per_layer)
        for head in heads:
            if tuple(head) not in self.heads:
                raise InputError(f"the model has no head {head}; its last is {self.heads[-1]}.")
            chosen[tuple(head)] = 1
        return chosen

    @contextmanager
    def showing_attention(self) -> Iterator[None]:
        """Only the slow implementation returns its weights."""
        fast = self.model.config._attn_implementation
        self.model.set_attn_implementation("eager")
        try:
            yield
        finally:
            self.model.set_attn_implementation(fast)


@contextmanager
def recording(
    modules: Iterable[torch.nn.Module], pick: Callable[[Any, Any], Tensor]
) -> Iterator[list[Tensor]]:
    """Collect `pick(inputs, output)` of each module, in the order in which they run."""
    found: list[Tensor] = []
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(
                module.register_forward_hook(lambda _, inputs, output: found.append(pick(inputs, output)))
            )
        yield found
