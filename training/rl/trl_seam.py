"""Every private method of TRL and `Trainer` that we override, so that an upgrade has one place to look.

TRL supplies the clipped loss, KL penalty, entropy bonus, minibatches, logging and distribution.
It thinks in tokens; here each of its "completion tokens" is one action.
"""

from abc import ABC, abstractmethod
from contextlib import nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from accelerate.utils import broadcast_object_list, gather_object
from datasets import Dataset
from torch import Tensor
from trl import GRPOTrainer

from training.rl.actor_critic import ActorCritic, Scores
from training.rl.batch import Rollout
from training.rl.callbacks import Interrupted, RolloutBoundaries
from training.rl.checkpoints import checkpoints_in
from tree_tasks import Episode, InputError, chat_messages, task_record
from tree_tasks.storage.folders import OutputFolder


class ActionLevelTrainer(GRPOTrainer, ABC):
    """`GRPOTrainer` with its rollouts, loss and weight files left to a subclass."""

    actor_critic: ActorCritic
    _staging: Path | None = None

    def __init__(
        self, model: Any, args: Any, tokenizer: Any, callbacks: Any, peft_config: Any, reward_funcs: Any
    ) -> None:
        functions = (
            list(reward_funcs)
            if isinstance(reward_funcs, list | tuple)
            else [reward_funcs] * bool(reward_funcs)
        )
        if args.reward_weights is not None and not functions:
            raise InputError("reward_weights needs reward_funcs; leave it out.")
        self._boundaries = RolloutBoundaries(self)
        own_forward = {"forward": model.forward} if "forward" in vars(model) else {}
        beta, args.beta = args.beta, 0.0  # Or TRL reloads the reference by name, which ours may lack.
        try:
            super().__init__(
                model=model,
                reward_funcs=functions or [lambda **_: None],  # It demands one.
                args=args,
                train_dataset=Dataset.from_dict({"prompt": [""]}),
                processing_class=tokenizer,
                callbacks=[self._boundaries, *(callbacks or [])],
                peft_config=peft_config,
            )
        finally:
            self.beta = args.beta = beta
        del model.forward  # TRL's fused head is not used here, and would count as a hook on the model.
        vars(model).update(own_forward)
        self.aux_loss_enabled = False  # A mixture of experts trains without its load-balancing loss.
        self.reward_names: list[str] = self.reward_func_names if functions else []

    @abstractmethod
    def collect_rollout(self) -> Rollout: ...

    @abstractmethod
    def loss(self, actor_critic: Any, minibatch: Rollout) -> Tensor: ...

    @abstractmethod
    def write_state(self, folder: Path) -> None:
        """Write the weights, and all else that TRL does not know of, into a checkpoint."""

    @abstractmethod
    def read_state(self, folder: Path) -> None: ...

    def rewards(self, episodes: list[Episode]) -> Tensor:
        """What each episode pays, or else what `reward_funcs` do. TRL calls them, with a chat for each."""
        self.environments = episodes
        if not (self.reward_names and episodes):
            return torch.tensor([float(episode.reward) for episode in episodes], device=self.model.device)
        chats = [chat_messages(episode) for episode in episodes]
        rows = [task_record(episode.task) | {"outcome": str(episode.outcome)} for episode in episodes]
        transcript = self.actor_critic.policy.format.transcript
        ids = [transcript(each)()[len(transcript(type(each)(each.task))()) :] for each in episodes]
        paid = self._calculate_rewards(rows, [chat[:1] for chat in chats], [chat[1:] for chat in chats], ids)
        totals: Tensor = (paid * self.reward_weights.to(paid.device)).nansum(1)
        if paid.isinf().any():
            raise InputError("a reward function returned an infinite reward.")
        means = zip(self.reward_names, paid.nanmean(0).tolist(), strict=True)
        logged = {name: fmean(values) for name, values in self._pending_metrics.items()}
        self.record(
            reward=float(totals.mean()), **{f"rewards/{name}/mean": mean for name, mean in means} | logged
        )
        self._pending_metrics.clear()
        self._pending_extra_logs.clear()
        return totals.view(-1, len(episodes))[self.accelerator.process_index]

    def clipped_surrogate(self, actor_critic: Any, minibatch: Rollout, scores: Scores) -> Tensor:
        """TRL's loss, on scores that are already computed."""
        self._scores = scores
        mask = minibatch.step_mask.long()
        inputs = {
            "prompt_ids": mask[:, :0],
            "prompt_mask": mask[:, :0],
            "completion_ids": mask,
            "completion_mask": mask,
            "advantages": minibatch.advantages,
            "old_per_token_logps": minibatch.log_probs,
            "ref_per_token_logps": minibatch.ref_log_probs,
        }
        loss: Tensor = super().compute_loss(actor_critic, inputs)
        del self._scores
        return loss

    def total(self, *values: float | Tensor) -> list[float]:
        """Each value, summed over the processes."""
        return [sum(column) for column in zip(*gather_object([list(map(float, values))]), strict=True)]

    def record(self, **metrics: float) -> None:
        """Add to the metrics that TRL averages and logs."""
        for name, value in metrics.items():
            self._metrics["train"][name].append(value)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """As in `Trainer`. Ctrl-C or SIGTERM checkpoints, and then raises `Interrupted`."""
        with self._boundaries.catching_signals():
            output = super().train(*args, **kwargs)
        if self._boundaries.stopped_by:
            raise Interrupted(self._boundaries.stopped_by)
        return output

    def compute_loss(self, model: Any, inputs: dict[str, Tensor], *_: Any, **__: Any) -> Tensor:
        tensors = {name: tensor for name, tensor in inputs.items() if not name.startswith("completion_")}
        return self.loss(model, Rollout(**tensors).trimmed())

    def _wrap_model(self, model: Any, *_: Any, **__: Any) -> Any:
        """DDP and mixed precision go around the actor-critic. `self.model` stays a plain language model."""
        return self.accelerator.prepare(self.actor_critic) if model is self.model else model

    def _generate_and_score_completions(self, inputs: Any) -> dict[str, Tensor]:
        """TRL shuffles these rows, and splits them into minibatches."""
        tensors = {
            name: tensor for name, tensor in vars(self.collect_rollout()).items() if tensor is not None
        }
        return tensors | dict.fromkeys(("completion_ids", "completion_mask"), tensors["step_mask"])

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


def generate_turn(trainer: Any, prompts: list[list[int]]) -> tuple[list[list[int]], list[list[float]] | None]:
    """One reply for each prompt, from whichever engine a stock `GRPOTrainer` was set up with."""
    replies, log_probs, *_ = trainer._generate_single_turn(prompts, None, {}, 1)
    return replies, log_probs
