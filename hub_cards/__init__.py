"""Datasets, cards, and publishing on the Hugging Face Hub."""

from typing import TYPE_CHECKING

from tree_tasks.lazy import on_first_use

if TYPE_CHECKING:
    from hub_cards.dataset import build_dataset
    from hub_cards.publishing import push

__all__ = ["build_dataset", "push"]
__getattr__ = on_first_use(build_dataset="hub_cards.dataset", push="hub_cards.publishing")
