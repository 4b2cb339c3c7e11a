"""Finding the paper's search circuit in a model's attention heads, and testing it by intervention."""

from agents.circuits.analysis import analyze

__all__ = ["analyze"]
