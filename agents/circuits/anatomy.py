"""Where a model's heads are, and hooks that read or change them.

`head_mask` is ignored in transformers 5, so a head is reached at the input of its layer's output
projection. That input has a slice for each query head, also under grouped-query attention.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from tree_tasks.errors import InputError

Head = tuple[int, int]
Where = Callable[[], tuple[Tensor, Tensor]]
"""The rows and columns to act on in the forward pass under way."""
Replacement = Callable[[Head], Tensor]
"""A head's new output at those positions."""

_LLAMA = ("model.layers", "self_attn", "o_proj", "model.norm")
LAYOUTS = {
    "gpt2": ("transformer.h", "attn", "c_proj", "transformer.ln_f"),
    "gpt_neo": ("transformer.h", "attn.attention", "out_proj", "transformer.ln_f"),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "smollm3"), _LLAMA),
}


def head_name(head: Iterable[int]) -> str:
    return "L{}H{}".format(*head)


class Anatomy:
    def __init__(self, model: Any) -> None:
        config = model.config
        if config.model_type not in LAYOUTS:
            raise InputError(
                f"the analysis does not support {config.model_type} models, only {', '.join(LAYOUTS)}."
            )
        blocks, attention, projection, norm = LAYOUTS[config.model_type]
        self.model = model
        self.attentions = [attrgetter(attention)(block) for block in attrgetter(blocks)(model)]
        self.projections = [getattr(module, projection) for module in self.attentions]
        self.mlps = [block.mlp for block in attrgetter(blocks)(model)]
        self.final_norm = attrgetter(norm)(model)
        self.layers, self.heads_per_layer = len(self.attentions), config.num_attention_heads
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
        directions = directions * self.final_norm.weight.float()
        return directions - directions.mean(-1, keepdim=True) if self._centres else directions

    def final_scale(self, stream: Float[Tensor, "*any width"]) -> Float[Tensor, "*any"]:
        centred = stream - stream.mean(-1, keepdim=True) if self._centres else stream
        epsilon = self.final_norm.eps if self._centres else self.final_norm.variance_epsilon
        return (centred.square().mean(-1) + epsilon).sqrt()

    @property
    def _centres(self) -> bool:
        return isinstance(self.final_norm, torch.nn.LayerNorm)

    def by_head(self, outputs: Tensor) -> Tensor:
        return outputs.unflatten(-1, (self.heads_per_layer, -1))

    @contextmanager
    def replacing(self, heads: Iterable[Head], where: Where, replacement: Replacement) -> Iterator[None]:
        """Overwrite the heads' outputs: with a mean to ablate, or with another run's to patch."""

        def hook(head: Head, _: Any, inputs: tuple[Tensor]) -> tuple[Tensor]:
            outputs, (rows, columns) = self.by_head(inputs[0].clone()), where()
            outputs[rows, columns, head[1]] = replacement(head).to(outputs.dtype)
            return (outputs.flatten(-2),)

        with ExitStack() as hooks:
            for head in heads:
                hooks.enter_context(self.projections[head[0]].register_forward_pre_hook(partial(hook, head)))
            yield

    def ablating(
        self, heads: Iterable[Head], where: Where, means: Replacement, *, control_seed: int | None
    ) -> AbstractContextManager[None]:
        """Set the heads to their means or, given a seed, apply the matched control."""
        if control_seed is None:
            return self.replacing(heads, where, means)
        return self._disturbing(heads, where, means, seed=control_seed)

    @contextmanager
    def _disturbing(
        self, heads: Iterable[Head], where: Where, replacement: Replacement, *, seed: int
    ) -> Iterator[None]:
        """The control for `replacing`: move the residual stream just as far, in a random direction."""
        generator = torch.Generator().manual_seed(seed)
        heads = list(heads)

        def hook(layer: int, _: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            positions, weights = where(), self.output_weights(layer).float()
            current = self.by_head(inputs[0])[positions].float()
            changes = [
                (replacement(head) - current[:, head[1]]) @ weights[head[1]]
                for head in heads
                if head[0] == layer
            ]
            change = torch.stack(changes).sum(0)
            noise = torch.nn.functional.normalize(torch.randn(change.shape, generator=generator), dim=-1)
            push = noise.to(output.device) * change.norm(dim=-1, keepdim=True)
            return output.index_put(positions, push.to(output.dtype), accumulate=True)

        with ExitStack() as hooks:
            for layer in sorted({head[0] for head in heads}):
                hooks.enter_context(self.projections[layer].register_forward_hook(partial(hook, layer)))
            yield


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
