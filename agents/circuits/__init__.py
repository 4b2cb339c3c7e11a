"""Finding the paper's search circuit in a model's attention heads, and testing it by intervention.

`analyze` runs the whole analysis, and `Lab` offers its tools for other experiments. To follow the way from a
game to a patched head, read `probes`, `roles`, `heads`, `patching`, `lab` and `analysis`, in that order.
`forgetting` has the third role, of an agent that manages its own memory.
"""

from typing import TYPE_CHECKING

from agents.circuits.command import analyze
from tree_tasks.lazy import on_first_use

if TYPE_CHECKING:
    from agents.circuits.lab import Lab

__all__ = ["Lab", "analyze"]
__getattr__ = on_first_use(Lab="agents.circuits.lab")
