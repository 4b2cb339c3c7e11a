"""What a policy hands the trainer."""

from dataclasses import dataclass
from typing import NamedTuple

from jaxtyping import Float
from torch import Tensor

from tree_tasks.rules import Episode


class Choice(NamedTuple):
    """One sampled token. An action takes one at each branch of the `ActionTrie` on its way."""

    step: int
    position: int
    """Of the last token that was read before choosing."""
    branch: int
    option: int


@dataclass
class Trajectory:
    """An episode as the model played it. Everything here comes from the sampling itself."""

    episode: Episode
    ids: list[int]
    """Up to the last choice."""
    choices: list[Choice]
    logits: Float[Tensor, "choice option"]
    states: Float[Tensor, "choice width"]
    """Final hidden states, which the critic reads."""
    frozen_states: Float[Tensor, "token width"] | None = None
    """What the frozen lower layers gave, if there are any, so that the loss need not run them again."""
