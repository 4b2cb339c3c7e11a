"""Every private method of TRL and `Trainer` that we override, so that an upgrade has one place to look.

TRL supplies the loop, minibatches, reward functions, adapters, checkpoints, logging and distribution.
"""

import gc
import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest.mock import patch

import torch
from accelerate.utils import broadcast_object_list, gather_object
from datasets import Dataset
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, Trainer, TrainerCallback, set_seed
from trl import GRPOTrainer

from training.config import PPOConfig
from training.rl.actor_critic import ActorCritic
from training.rl.advantages import Rollout
from training.rl.checkpoints import (
    Interrupted,
    RolloutBoundaries,
    StopIfNotFinite,
    checkpoints_in,
    require_finite,
)
from training.rl.loss import StepSize
from tree_tasks import Episode, InputError, chat_messages, task_record
from tree_tasks.storage.folders import OutputFolder

RewardFunction = Callable[..., Any]


class FiniteLoss(Trainer):
    """A `Trainer` that stops on a loss that is not finite. It writes no card and sends no telemetry."""

    def training_step(self, *args: object, **kwargs: object) -> Tensor:
        """Run `Trainer`'s forward and backward pass, and refuse a loss that is not finite."""
        loss: Tensor = super().training_step(*args, **kwargs)
        require_finite("the loss", self.state.global_step + 1, loss)
        return loss

    def create_model_card(self, *args: object, **kwargs: object) -> None:
        """Write no card. TRL would rewrite README.md at every checkpoint, and `hub_cards` writes ours."""

    def _send_telemetry(self) -> None:
        """Send nothing: training needs no network, and this is not one of TRL's own trainers."""


class ActionLevelTrainer(FiniteLoss, GRPOTrainer, ABC):
    """`GRPOTrainer` with its rollouts, loss and weight files left to a subclass."""

    actor_critic: ActorCritic
    _step_size: StepSize | None = None

    def __init__(
        self,
        model: PreTrainedModel,
        args: PPOConfig,
        tokenizer: PreTrainedTokenizerBase,
        callbacks: Sequence[TrainerCallback] | None,
        peft_config: PeftConfig | None,
        reward_funcs: RewardFunction | Sequence[RewardFunction] | None,
    ) -> None:
        """Set up `GRPOTrainer` without the dataset, reference model and fused head that it would want.

        It also seeds the global generators, and adds callbacks that save only at the end of a rollout and
        stop on weights that are not finite. It refuses `reward_weights` without `reward_funcs`.
        """
        functions = list(reward_funcs) if isinstance(reward_funcs, list | tuple) else [reward_funcs]
        functions = [function for function in functions if function is not None]
        if args.reward_weights is not None and not functions:
            raise InputError("reward_weights needs reward_funcs; leave it out.")
        self._boundaries = RolloutBoundaries(self)
        stock = model.get_base_model() if isinstance(model, PeftModel) else model
        own_forward = {"forward": stock.forward} if "forward" in vars(stock) else {}
        beta, args.beta = args.beta, 0.0  # Or TRL makes a reference model of its own.
        set_seed(args.seed)  # A new adapter must start alike in every process, and on resuming.
        try:
            super().__init__(
                model=model,
                reward_funcs=functions or [lambda **_: None],  # It demands one.
                args=args,
                train_dataset=Dataset.from_dict({"prompt": [""]}),
                processing_class=tokenizer,
                callbacks=[self._boundaries, StopIfNotFinite(), *(callbacks or [])],
                peft_config=peft_config,
            )
        finally:
            self.beta = args.beta = beta
        del stock.forward  # TRL's fused head is not used here, and would count as a hook on the model.
        vars(stock).update(own_forward)
        self.aux_loss_enabled = False  # A mixture of experts trains without its load-balancing loss.
        self.reward_names: list[str] = self.reward_func_names if functions else []
        self.reward_funcs: list[RewardFunction] = list(map(_with_nan_as_infinity, self.reward_funcs))

    @abstractmethod
    def collect_rollout(self) -> Rollout:
        """Play this process's share of a rollout."""

    @abstractmethod
    def loss(self, actor_critic: nn.Module, minibatch: Rollout) -> Tensor:
        """Return this minibatch's part of the loss of an optimizer step."""

    @abstractmethod
    def write_state(self, folder: Path) -> None:
        """Write the weights, and all else that TRL does not know of, into a checkpoint."""

    @abstractmethod
    def read_state(self, folder: Path) -> None:
        """Restore what `write_state` wrote."""

    def rewards(self, episodes: list[Episode]) -> Tensor:
        """Return each episode's reward: its own, or the weighted sum of `reward_funcs` if there are any.

        It logs each function's mean, and stops training if a reward is not finite.
        """
        self.environments = episodes
        if not (self.reward_names and episodes):
            own = torch.tensor([float(episode.reward) for episode in episodes], device=self.model.device)
            require_finite("an episode's reward", self.state.global_step + 1, own)
            return own
        chats = [chat_messages(episode) for episode in episodes]
        rows = [{**task_record(episode.task), "outcome": str(episode.outcome)} for episode in episodes]
        renderings = map(self.actor_critic.policy.format.render, episodes)
        ids = [rendering.ids[len(rendering.turns[0].seen) :] for rendering in renderings]
        paid = self._calculate_rewards(rows, [chat[:1] for chat in chats], [chat[1:] for chat in chats], ids)
        totals: Tensor = (paid * self.reward_weights.to(paid.device)).nansum(1)
        require_finite("a reward function's value", self.state.global_step + 1, paid[~paid.isnan()])
        means = zip(self.reward_names, paid.nanmean(0).tolist(), strict=True)
        logged = {name: fmean(values) for name, values in self._pending_metrics.items()}
        self.record(
            {f"rewards/{name}/mean": mean for name, mean in means} | logged, reward=float(totals.mean())
        )
        self._pending_metrics.clear()
        self._pending_extra_logs.clear()
        return totals.view(-1, len(episodes))[self.accelerator.process_index]

    def step_size(self, minibatch: Rollout) -> StepSize:
        """Return the size of the optimizer step under way, or outside training that of this minibatch."""
        return self._step_size or self._size_of([minibatch])

    def _size_of(self, parts: Sequence[Rollout]) -> StepSize:
        """Count the rows and actions in these micro-batches, as a mean over the processes."""
        sizes = [(len(part.step_mask), part.step_mask.sum(), part.trained.sum()) for part in parts]
        totals = self.total(*map(sum, zip(*sizes, strict=True)))
        return StepSize(*(max(total, 1) / self.accelerator.num_processes for total in totals))

    def total(self, *values: float | Tensor) -> list[float]:
        """Return each value summed over the processes. All of them must call it."""
        return [sum(column) for column in zip(*gather_object([list(map(float, values))]), strict=True)]

    def record(self, metrics: Mapping[str, float] | None = None, **named: float) -> None:
        """Add to the metrics that TRL averages and logs."""
        for name, value in {**(metrics or {}), **named}.items():
            self.unlogged[name].append(value)

    @property
    def unlogged(self) -> dict[str, list[float]]:
        """The values of each metric that were recorded since the last logged point."""
        metrics: dict[str, list[float]] = self._metrics["train"]
        return metrics

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """Train as `Trainer` does. Ctrl-C or SIGTERM writes a checkpoint, and then raises `Interrupted`."""
        gc.freeze()  # Otherwise each full collection walks all of torch and transformers again.
        try:
            with self._boundaries.catching_signals():
                output = super().train(*args, **kwargs)
        finally:
            gc.unfreeze()
            self._step_size = None
        if self._boundaries.stopped_by:
            raise Interrupted(self._boundaries.stopped_by)
        return output

    def compute_loss(
        self, model: PreTrainedModel, inputs: dict[str, Tensor], *_: object, **__: object
    ) -> Tensor:
        """Return `loss` of the micro-batch that TRL hands over, and first note the size of its step.

        In mixed precision, a new rollout's log-probabilities are first computed again by the loss's own pass.
        """
        first = self._step % self.args.steps_per_generation
        count = self.args.gradient_accumulation_steps
        is_new_rollout = self._step % (self.args.steps_per_generation * self.num_iterations) == 0
        if is_new_rollout and self.args.mixed_precision != "no":
            for part in self._buffered_inputs:
                self._score_again(part)
        if first % count == 0:
            parts = self._buffered_inputs[first : first + count]
            self._step_size = self._size_of(list(map(_as_rollout, parts)))
        return self.loss(model, _as_rollout(inputs).trimmed())

    @torch.no_grad()
    def _score_again(self, inputs: dict[str, Tensor]) -> None:
        """Replace the log-probabilities from sampling by those of the loss's own pass.

        In half precision, the two round differently enough to clip before any update.
        """
        with self.accelerator.autocast():
            log_probs = self.actor_critic(_as_rollout(inputs).trimmed()).log_probs
        inputs["log_probs"][:, : log_probs.shape[1]] = log_probs

    def _wrap_model(self, model: PreTrainedModel, *_: object, **__: object) -> nn.Module:
        """Put DDP and mixed precision around the actor-critic. `self.model` stays a plain language model."""
        return self.accelerator.prepare(self.actor_critic) if model is self.model else model

    def _generate_and_score_completions(self, inputs: object) -> dict[str, Tensor]:
        """Return a new rollout as a dictionary, whose rows TRL shuffles and splits into minibatches."""
        tensors = vars(self.collect_rollout())
        return tensors | dict.fromkeys(("completion_ids", "completion_mask"), tensors["step_mask"])

    def get_train_dataloader(self) -> torch.utils.data.DataLoader:
        """Return empty batches, one for each micro-batch of the run, since episodes come from rollouts.

        Its own generator keeps resuming exact.
        """
        ticks = range(self.args.max_steps * self.args.gradient_accumulation_steps)
        return torch.utils.data.DataLoader(ticks, collate_fn=lambda _: {}, generator=torch.Generator())  # type: ignore[arg-type]

    def _save_checkpoint(self, model: PreTrainedModel, trial: object) -> None:
        """Write a checkpoint atomically, and remove the oldest beyond `save_total_limit`.

        TRL writes into a hidden folder, which moves into place once every process is done.
        """
        folder = OutputFolder(self.args.output_dir, "train")
        main = self.args.should_save
        with folder.writing() if main else nullcontext() as staging:
            (hidden,) = broadcast_object_list([staging])
            (hidden / f"checkpoint-{self.state.global_step}").mkdir(exist_ok=True)
            with patch.object(self.args, "output_dir", str(hidden)):
                super()._save_checkpoint(model, trial)
            self.accelerator.wait_for_everyone()
        if main and (keep := self.args.save_total_limit or 0) > 0:
            for old in list(checkpoints_in(folder.path).values())[:-keep]:
                folder.remove(f"{old.name}/*")

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Call `write_state`. `Trainer` would add training_args.bin, a pickle that may hold a token."""
        if self.args.should_save:
            self.write_state(Path(output_dir or self.args.output_dir))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: PreTrainedModel = None) -> None:
        """Call `read_state` in place of `Trainer`'s own loading of weights."""
        self.read_state(Path(resume_from_checkpoint))


def _with_nan_as_infinity(function: RewardFunction) -> RewardFunction:
    """Wrap a reward function so that it gives infinity for NaN, which then stops the run.

    TRL would take a NaN for None, which means that the function does not apply. A reward model is returned as
    it is.
    """

    def marked(rewards: Iterable[float | None]) -> list[float | None]:
        """Return the rewards with infinity in place of each NaN."""
        return [math.inf if reward is not None and math.isnan(reward) else reward for reward in rewards]

    async def awaited(**inputs: object) -> list[float | None]:
        """Await the reward function, and return its rewards with infinity in place of each NaN."""
        return marked(await function(**inputs))

    if isinstance(function, nn.Module):
        return function
    is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(function.__call__)  # type: ignore[operator]
    return awaited if is_async else lambda **inputs: marked(function(**inputs))


def _as_rollout(inputs: dict[str, Tensor]) -> Rollout:
    """Turn TRL's dictionary back into a `Rollout`, without the keys that were added for TRL."""
    return Rollout(**{name: tensor for name, tensor in inputs.items() if not name.startswith("completion_")})


def reference_from(load: Callable[[], PreTrainedModel]) -> AbstractContextManager[object]:
    """Return a context in which a new `GRPOTrainer` gets its KL reference from `load`.

    Its own way of loading one would lose the revision.
    """
    return patch("trl.trainer.grpo_trainer.create_model_from_path", lambda *_, **__: load())


def generate_turn(
    trainer: GRPOTrainer, prompts: list[list[int]]
) -> tuple[list[list[int]], list[list[float]] | None]:
    """Return a reply to each prompt from the trainer's own engine, with log-probabilities if it is vLLM."""
    replies, log_probs, *_ = trainer._generate_single_turn(prompts, images=None, num_generations=1)
    return replies, log_probs
