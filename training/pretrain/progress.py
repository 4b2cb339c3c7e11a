"""How far a long warm-up has got, kept under `HF_HOME/assets`. A run that was stopped goes on from there,
and runs that share a warm-up do it once."""

import hashlib
from collections.abc import Sequence

import torch
from huggingface_hub import cached_assets_path
from torch import nn
from torch.optim.lr_scheduler import LRScheduler

from tree_tasks.storage.files import atomic


class Progress:
    def __init__(
        self,
        model: nn.Module,
        job: object,
        parts: Sequence[nn.Module | LRScheduler],
        optimizer: torch.optim.Optimizer,
    ) -> None:
        """The model's weights as they are now, and the text of `job`, tell one warm-up from another."""
        digest = hashlib.sha256(repr((job, torch.__version__)).encode())
        for weight in model.parameters():
            digest.update(weight.detach().float().cpu().numpy().tobytes())
        self._file = cached_assets_path("tree-tasks", "warm-ups") / f"{digest.hexdigest()[:16]}.pt"
        self._parts: list[nn.Module | LRScheduler | torch.optim.Optimizer] = [*parts, optimizer]

    def load(self) -> int:
        """Returns the number of steps that are done."""
        if not self._file.exists():
            return 0
        done, states = torch.load(self._file, map_location="cpu", weights_only=True)
        for part, state in zip(self._parts, states, strict=False):
            part.load_state_dict(state)
        return int(done)

    def save(self, done: int, *, is_last: bool) -> None:
        """After the last step, the optimizer's state is of no more use."""
        with atomic(self._file) as partial:
            torch.save(
                (done, [part.state_dict() for part in self._parts[: -1 if is_last else None]]), partial
            )
