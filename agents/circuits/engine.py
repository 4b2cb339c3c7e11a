"""The one intervention: move some heads' outputs, at some positions, towards values from a source.

Ablation, patching and attribution differ only in the source, the gates and what is then measured.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from agents.circuits.anatomy import Anatomy

Gates = Float[Tensor, "layer head"]
"""1 replaces a head's output, and 0 leaves it."""
Where = Callable[[], tuple[Tensor, Tensor]]
"""The rows and columns to act on in the forward pass under way."""
Source = Callable[[int], Float[Tensor, "position head head_width"]]
"""A layer's new outputs at those positions."""

STEPS = 4
"""Of the integral in `attributions`."""


@contextmanager
def intervening(anatomy: Anatomy, gates: Gates, where: Where, source: Source) -> Iterator[None]:
    """A pass that goes round the hooks would report the intact model as ablated, so that is an error."""
    waiting = set(gates.any(1).nonzero().flatten().tolist())

    def hook(layer: int, _: object, inputs: tuple[Tensor]) -> tuple[Tensor]:
        waiting.discard(layer)
        outputs = anatomy.by_head(inputs[0])
        positions = where()
        moved = torch.lerp(outputs[positions], source(layer).to(outputs), gates[layer, :, None].to(outputs))
        return (outputs.index_put(positions, moved).flatten(-2),)

    with ExitStack() as hooks:
        for layer, projection in enumerate(anatomy.projections):
            if layer in waiting:
                hooks.enter_context(projection.register_forward_pre_hook(partial(hook, layer)))
        yield
    if waiting:
        raise RuntimeError(f"the heads of layer {min(waiting)} were never run, so they were not changed.")


def attributions(measure: Callable[[Gates], Tensor], gates: Gates) -> Float[Tensor, "layer head"]:
    """Each head's part in what the gates do to a measure, by integrated gradients as they open together.

    The parts sum to the whole effect, also where heads stand in for each other or only work together.
    """
    total = torch.zeros_like(gates)
    for step in range(STEPS if gates.any() else 0):
        with torch.enable_grad():
            partly = (gates * (step + 0.5) / STEPS).requires_grad_()
            total += torch.autograd.grad(measure(partly).mean(), partly)[0]
    return total * gates / STEPS
