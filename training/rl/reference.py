"""The reference of the KL penalty: the policy as training found it, whatever part of it trains."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn


class StartingWeights:
    """A copy of the weights that train. Turning an adapter off would not do: PiSSA moves weights into it."""

    def __init__(self, model: nn.Module) -> None:
        self._kept = {
            weight: weight.detach().clone() for weight in model.parameters() if weight.requires_grad
        }

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Enter it outside autocast, which keeps its own copy of each weight."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for weight, other in self._kept.items():
            weight.data, self._kept[weight] = other, weight.data
