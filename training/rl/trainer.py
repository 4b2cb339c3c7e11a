"""PPO for tree search: episodes, a critic and GAE on top of TRL's clipped objective."""

import copy
import re
from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedTokenizerBase, TrainerCallback

from agents.policies.constrained import ConstrainedPolicy
from training.config import PPOConfig
from training.rl import batch as experience
from training.rl.advantages import generalized_advantages, moments, whitened
from training.rl.agent_files import prepare_agent, save_agent, trained_weights
from training.rl.batch import Batch, Scores
from training.rl.callbacks import Interrupted, RolloutBoundaries
from training.rl.checkpoints import STATE_FILE, WEIGHTS_FILE, check_checkpoint, weight_hashes
from training.rl.curriculum import Curriculum, TaskSource
from training.rl.trl_seam import ActionLevelTrainer
from tree_tasks.errors import InputError
from tree_tasks.files import read_json, write_json
from tree_tasks.folders import OutputFolder
from tree_tasks.rules import Episode
from tree_tasks.streams import Stream
from tree_tasks.tasks import Task

MATCHING_WEIGHTS = r"\.h\.0\.|\.h\.\d+\.(ln_1|attn\.attention\.[qk]_proj)"
"""The small model's weights that decide where its heads look: layer 0, and later queries and keys."""


class PPOTrainer(ActionLevelTrainer):
    """Trains a causal language model to search, from success reward alone.

    Args:
        model: Any causal language model. It gains a `value_head`, which saved agents leave out.
        args: The task, the curriculum and the optimizer.
        processing_class: The model's tokenizer.
        train_dataset: Tasks to draw from, instead of fresh ones. A stage takes those of its depth.
        callbacks: As in `transformers.Trainer`.
        peft_config: As in TRL. `save_model` merges the adapter.
    """

    _name = "PPO"
    args: PPOConfig

    def __init__(
        self,
        model: Any,
        args: PPOConfig,
        processing_class: PreTrainedTokenizerBase,
        train_dataset: Iterable[Task] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        peft_config: Any = None,
    ) -> None:
        if args.push_to_hub:
            raise InputError("PPOTrainer does not upload; save the agent and call hub_cards.push on it.")
        self.tasks = TaskSource(args, train_dataset)
        self.curriculum = Curriculum(list(args.depths), list(args.thresholds or ()))
        compact = prepare_agent(model, processing_class, args, self.tasks.samples())
        reference = (
            copy.deepcopy(model).requires_grad_(False).eval() if args.beta and peft_config is None else None
        )
        self.boundaries = RolloutBoundaries(self)
        beta, args.beta = args.beta, 0.0  # Or TRL reloads the reference by name, which ours may lack.
        try:
            super().__init__(
                model=model,
                reward_funcs=_paid_by_the_episode,
                args=args,
                train_dataset=Dataset.from_dict({"prompt": [""]}),
                processing_class=processing_class,
                callbacks=[self.boundaries, *(callbacks or [])],
                peft_config=peft_config,
            )
        finally:
            self.beta = args.beta = beta
        self.ref_model = None if reference is None else reference.to(self.model.device)
        self.policy = ConstrainedPolicy(self.model, compact, temperature=args.temperature)
        self._add_critic()

    def _add_critic(self) -> None:
        """Scoring has to pass through `forward`, where DDP and mixed precision hook in."""
        model, stock_forward = self.model, self.model.forward
        model.value_head = torch.nn.Linear(model.get_output_embeddings().in_features, 1, device=model.device)
        torch.nn.init.zeros_(model.value_head.weight)
        torch.nn.init.zeros_(model.value_head.bias)

        def forward(*args: Any, ppo_batch: Batch | None = None, **kwargs: Any) -> Any:
            if ppo_batch is None:
                return stock_forward(*args, **kwargs)
            return tuple(experience.score(self.policy, model, ppo_batch))

        forward.__wrapped__ = stock_forward  # type: ignore[attr-defined]  # `generate` reads the signature.
        model.forward = forward

    def collect_rollout(self) -> Batch:
        args, curriculum, accelerator = self.args, self.curriculum, self.accelerator
        size = args.generation_batch_size // accelerator.num_processes
        first = curriculum.episodes + accelerator.process_index * size
        tasks = self.tasks.draw(curriculum.depth, range(first, first + size))
        episodes = [Episode(task, Stream("train", args.seed, first + i)) for i, task in enumerate(tasks)]
        self.model.eval()
        with accelerator.autocast():
            batch = experience.collect(self.policy, episodes)
            if self.beta:
                batch["ref_log_probs"] = self._reference_log_probs(batch)
        self.model.train()
        self.assign_credit(batch)

        totals = torch.stack([batch["rewards"].sum(), batch["step_mask"].sum().float()])
        successes, actions = accelerator.reduce(totals, "sum").tolist()
        count = args.generation_batch_size
        self.record(
            {"depth": curriculum.depth, "success": successes / count, "episode_length": actions / count}
        )
        curriculum.record(count, successes)
        return batch

    def assign_credit(self, batch: Batch) -> None:
        """Add the critic's targets, and advantages whitened over the whole rollout."""
        active, args = batch["step_mask"], self.args
        advantages = generalized_advantages(
            batch["rewards"], batch["values"], active, discount=args.gamma, trace_decay=args.lam
        )
        totals = self.accelerator.reduce(moments(advantages[active]), "sum")
        batch["returns"] = advantages + batch["values"]
        batch["advantages"] = whitened(advantages, totals, std_floor=args.advantage_std_floor) * active

    @torch.no_grad()
    def _reference_log_probs(self, batch: Batch) -> Tensor:
        size = self.args.per_device_train_batch_size
        parts = [
            {name: rows[i : i + size] for name, rows in batch.items()}
            for i in range(0, len(batch["rewards"]), size)
        ]
        with self.model.disable_adapter() if self.ref_model is None else nullcontext():
            model = self.ref_model or self.model
            return torch.cat([experience.score(self.policy, model, part).log_probs for part in parts])

    def compute_loss(
        self, model: Any, inputs: Batch, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Tensor:
        args, batch = self.args, experience.trimmed(inputs)
        scores, active = Scores(*model(ppo_batch=batch)), batch["step_mask"]
        value_loss = 0.5 * (scores.values - batch["returns"])[active].square().mean()
        # Entropy has no gradient left once an action is nearly ruled out; its log-probability has.
        left = 1 - self.state.global_step / max(args.exploration_fraction * args.max_steps, 1e-9)
        bonus = args.exploration_coef * max(left, 0.0) * scores.mean_log_probs[active].mean()
        self.record({"value_loss": value_loss.item()})
        ours = (args.vf_coef * value_loss - bonus) / self.current_gradient_accumulation_steps
        return self.clipped_loss(model, batch, scores) + ours

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """As in `Trainer`. Ctrl-C or SIGTERM checkpoints, and then raises `Interrupted`."""
        with self.boundaries.catching_signals():
            output = super().train(*args, **kwargs)
        if self.boundaries.stopped_by:
            raise Interrupted(self.boundaries.stopped_by)
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        super().log(
            logs | {"episodes": self.curriculum.episodes, "stage": self.curriculum.stage + 1}, start_time
        )

    def create_optimizer(self, model: Any = None) -> Any:
        """Slow the matching of names: short episodes would undo what long recall contexts taught."""
        if self.optimizer is None:
            optimizer = super().create_optimizer(model)
            slow = {
                id(weight)
                for name, weight in self.model.named_parameters()
                if self.policy.compact.pool is not None and re.search(MATCHING_WEIGHTS, name)
            }
            for group in list(optimizer.param_groups):
                moved = [weight for weight in group["params"] if id(weight) in slow]
                group["params"] = [weight for weight in group["params"] if id(weight) not in slow]
                if moved:
                    optimizer.add_param_group(
                        group | {"params": moved, "lr": group["lr"] * self.args.attention_lr_scale}
                    )
        return self.optimizer

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the agent alone, for `AutoModelForCausalLM` and `AutoTokenizer`."""
        if _internal_call:
            super().save_model(output_dir, _internal_call)
        elif self.args.should_save:
            with OutputFolder(output_dir or self.args.output_dir, "train").writing(over_any=True) as staging:
                save_agent(self.policy, staging)

    def write_state(self, folder: Path) -> None:
        save_file(trained_weights(self.model), folder / WEIGHTS_FILE)
        if not hasattr(self.model, "peft_config"):  # An adapter's checkpoint would double in size.
            save_agent(self.policy, folder)
        write_json(
            folder / STATE_FILE,
            {
                "curriculum": asdict(self.curriculum),
                "processes": self.accelerator.num_processes,
                "task_fingerprint": self.tasks.fingerprint,
                "holds_out": self.tasks.holds_out,
                "sha256": weight_hashes(folder),
            },
        )

    def read_state(self, folder: Path) -> None:
        check_checkpoint(folder)
        state = read_json(folder / STATE_FILE)
        self.tasks.holds_out = state.get("holds_out", False)
        if state["processes"] != self.accelerator.num_processes:
            raise InputError(f"{folder} was written by {state['processes']} processes; resume with as many.")
        weights = load_file(folder / WEIGHTS_FILE)
        shapes = [
            {name: weight.shape for name, weight in found.items()}
            for found in (weights, trained_weights(self.model))
        ]
        if shapes[0] != shapes[1]:
            raise InputError(f"{folder} belongs to another model; resume with the settings that made it.")
        if (folder / "model.safetensors").is_file():  # It has the frozen weights too.
            weights = load_file(folder / "model.safetensors") | weights
        self.model.load_state_dict(weights, strict=False)
        self.curriculum = Curriculum(**state["curriculum"])


def _paid_by_the_episode(**_: Any) -> list[float]:
    raise RuntimeError("GRPOTrainer demands a reward function, but rewards come from the episodes.")
