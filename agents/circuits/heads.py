"""Where a model's attention heads are, and the hooks that read and replace their outputs.

`head_mask` is ignored in transformers 5, so a head is reached at the input of its layer's output
projection. That input has a slice for each query head, also under grouped-query attention.
"""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from operator import attrgetter

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import PreTrainedModel

from agents.circuits.schema import Head
from tree_tasks import InputError

Gates = Float[Tensor, "layer head"]
"""How far an intervention acts on each head: 1 replaces what it gives, and 0 leaves it."""

ROTARY = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
"""The model types that are built like Llama. Their attention knows only distances between tokens."""
LAYOUTS = {
    "gpt2": "transformer.h attn c_proj",
    "gpt_neo": "transformer.h attn.attention out_proj",
    "gpt_neox": "gpt_neox.layers attention dense",
    "tree_tasks_paper": "model.layers attention output",
    **dict.fromkeys(ROTARY, "model.layers self_attn o_proj"),
}
"""The names of a model's blocks, a block's attention, and its output projection."""
INTEGRATION_STEPS = 4


class Anatomy:
    """A model's attention modules, their output projections and its heads, whatever its architecture."""

    directions: Float[Tensor, "layer head head_width"] | None = None
    """If they are set, an intervention changes each head's output only along its unit vector here."""

    def __init__(self, model: PreTrainedModel) -> None:
        """Find each layer's attention and output projection, and list the heads. Refuse an unknown model."""
        kind = model.config.model_type
        if kind not in LAYOUTS:
            raise InputError(f"the analysis does not support {kind} models, only {', '.join(LAYOUTS)}.")
        blocks, attention, projection = map(attrgetter, LAYOUTS[kind].split())
        self.model = model
        self._blocks = blocks(model)
        self.attentions = list(map(attention, self._blocks))
        self.projections = list(map(projection, self.attentions))
        self.layers = len(self.attentions)
        self.heads_per_layer = model.config.num_attention_heads
        self.heads = list(product(range(self.layers), range(self.heads_per_layer)))

    def of_mlps(self) -> "Anatomy":
        """Return a copy in which each layer's only head is its MLP. Its outputs are the MLP's neurons."""
        mlps = copy.copy(self)
        mlps.projections = [
            [part for part in block.mlp.children() if hasattr(part, "weight")][-1] for block in self._blocks
        ]
        mlps.heads_per_layer, mlps.heads = 1, [(layer, 0) for layer in range(self.layers)]
        return mlps

    def window(self, layer: int) -> int | None:
        """Return how many tokens the layer can see, or None if it sees all."""
        config = self.model.config
        if config.model_type == "gpt_neo":
            return config.window_size if config.attention_layers[layer] == "local" else None
        kinds = getattr(config, "layer_types", None)
        if kinds and kinds[layer] != "sliding_attention":
            return None
        return getattr(config, "sliding_window", None)

    def by_head(self, outputs: Tensor) -> Float[Tensor, "*any head head_width"]:
        """Split the input of an output projection into the outputs of its heads."""
        return outputs.unflatten(-1, (self.heads_per_layer, -1))

    def mask(self, heads: Iterable[Head]) -> Gates:
        """Return gates that are 1 for these heads and 0 for all others. Refuse an unknown head."""
        gates = torch.zeros(self.layers, self.heads_per_layer)
        for head in map(tuple, heads):
            if head not in self.heads:
                raise InputError(f"the model has no head {head}; its last is {self.heads[-1]}.")
            gates[head] = 1
        return gates

    @contextmanager
    def using_attention(self, implementation: str) -> Iterator[None]:
        """Run the model with another implementation of attention meanwhile. Only `eager` returns weights."""
        usual = self.model.config._attn_implementation
        self.model.set_attn_implementation(implementation)
        try:
            yield
        finally:
            self.model.set_attn_implementation(usual)


@contextmanager
def intervening(
    anatomy: Anatomy,
    gates: Gates,
    where: Callable[[], tuple[Tensor, Tensor]],
    source: Callable[[int], Float[Tensor, "position head head_width"]],
) -> Iterator[None]:
    """Move the gated heads' outputs towards other values, in every forward pass meanwhile.

    `where()` gives the rows and columns to act on in the pass under way, and `source(layer)` the values for
    them. A pass that goes round the hooks would report the intact model as ablated, so that is an error.
    """
    unchanged = set(gates.any(1).nonzero().flatten().tolist())

    def replace_outputs(layer: int, _: object, inputs: tuple[Tensor]) -> Tensor:
        """Return the input of the layer's output projection, with the gated heads' part changed."""
        unchanged.discard(layer)
        outputs, positions = anatomy.by_head(inputs[0]), where()
        own, target = outputs[positions], source(layer).to(outputs)
        if anatomy.directions is not None:
            direction = anatomy.directions[layer].to(outputs)
            target = own + ((target - own) * direction).sum(-1, keepdim=True) * direction
        moved = torch.lerp(own, target, gates[layer, :, None].to(outputs))
        return outputs.index_put(positions, moved).flatten(-2)

    with ExitStack() as hooks:
        for layer in unchanged:
            hook = partial(replace_outputs, layer)
            hooks.enter_context(anatomy.projections[layer].register_forward_pre_hook(hook))
        yield
    if unchanged:
        raise RuntimeError(f"the heads of layer {min(unchanged)} were never run, so they were not changed.")


@torch.enable_grad()
def integrated_gradients(measure: Callable[[Gates], Tensor], gates: Gates) -> Float[Tensor, "layer head"]:
    """Return each head's part in how `measure(gates).mean()` changes as the gates go from 0 to `gates`.

    The parts sum to about the whole change, also where heads stand in for each other or only work together.
    """
    total = torch.zeros_like(gates)
    if gates.any():
        for step in range(INTEGRATION_STEPS):
            partly = (gates * (step + 0.5) / INTEGRATION_STEPS).requires_grad_()
            total += torch.autograd.grad(measure(partly).mean(), partly)[0]
    return total * gates / INTEGRATION_STEPS
