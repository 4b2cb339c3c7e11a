"""Datasets, cards, and publishing on the Hugging Face Hub."""

from hub_cards.dataset import build_dataset
from hub_cards.publishing import push

__all__ = ["build_dataset", "push"]
