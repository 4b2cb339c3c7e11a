"""Every private method of TRL and `Trainer` that we override, so that an upgrade has one place to look.

TRL supplies the clipped loss, KL penalty, entropy bonus, minibatches, logging and distribution.
It thinks in tokens; here each of its "completion tokens" is one action.
"""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import broadcast_object_list
from torch import Tensor
from trl import GRPOTrainer

from training.rl.batch import Batch, Scores
from training.rl.checkpoints import checkpoints_in
from tree_tasks.folders import OutputFolder


class ActionLevelTrainer(GRPOTrainer, ABC):
    """`GRPOTrainer` with its rollouts, log-probabilities and weight files left to a subclass."""

    _staging: Path | None = None

    @abstractmethod
    def collect_rollout(self) -> Batch:
        """This process's share of a rollout, with advantages."""

    @abstractmethod
    def write_state(self, folder: Path) -> None:
        """Write the weights, and all else that TRL does not know of, into a checkpoint."""

    @abstractmethod
    def read_state(self, folder: Path) -> None: ...

    def clipped_loss(self, model: Any, batch: Batch, scores: Scores) -> Tensor:
        """TRL's loss on scores that are already computed."""
        self._scores = scores
        mask = batch["step_mask"].long()
        inputs = {
            "prompt_ids": mask[:, :0],
            "prompt_mask": mask[:, :0],
            "completion_ids": mask,
            "completion_mask": mask,
            "advantages": batch["advantages"],
            "old_per_token_logps": batch["log_probs"],
            "ref_per_token_logps": batch.get("ref_log_probs"),
        }
        loss: Tensor = super().compute_loss(model, inputs)
        del self._scores
        return loss

    def record(self, metrics: dict[str, float]) -> None:
        """Add to the metrics that TRL averages and logs."""
        for name, value in metrics.items():
            self._metrics["train"][name].append(value)

    def _generate_and_score_completions(self, inputs: Any) -> Batch:
        batch = self.collect_rollout()
        return batch | {"completion_ids": batch["step_mask"], "completion_mask": batch["step_mask"]}

    def _get_per_token_logps_and_entropies(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, None]:
        return self._scores.log_probs, self._scores.entropies, None

    def get_train_dataloader(self) -> Any:
        """Only a clock: episodes come from rollouts. Its own generator keeps resuming exact."""
        ticks = range(self.args.max_steps * self.args.gradient_accumulation_steps)
        return torch.utils.data.DataLoader(ticks, collate_fn=lambda _: {}, generator=torch.Generator())  # type: ignore[arg-type]

    def _send_telemetry(self) -> None:
        """Training needs no network, and this is not one of TRL's own trainers."""

    def create_model_card(self, *args: Any, **kwargs: Any) -> None:
        """TRL would rewrite README.md at every checkpoint. `hub_cards` writes ours."""

    def _get_output_dir(self, trial: Any) -> str:
        return str(self._staging or self.args.output_dir)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        """Let TRL write into a hidden folder, which moves into place once every process is done."""
        folder, main = OutputFolder(self.args.output_dir, "train"), self.args.should_save
        with folder.writing() if main else nullcontext() as staging:
            (self._staging,) = broadcast_object_list([staging])
            Path(self._get_output_dir(trial), f"checkpoint-{self.state.global_step}").mkdir(exist_ok=True)
            try:
                super()._save_checkpoint(model, trial)
            finally:
                self._staging = None
            self.accelerator.wait_for_everyone()
        if main and (keep := self.args.save_total_limit or 0) > 0:
            for old in list(checkpoints_in(folder.path).values())[:-keep]:
                folder.remove(f"{old.name}/*")

    def _save(self, output_dir: str | None = None, state_dict: Any = None) -> None:
        """Unlike `Trainer`, write no `training_args.bin`: it is a pickle, and may hold a token."""
        if self.args.should_save:
            self.write_state(Path(output_dir or self.args.output_dir))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        self.read_state(Path(resume_from_checkpoint))
