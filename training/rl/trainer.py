"""PPO for tree search: play a rollout, compute its advantages, and take steps on the loss.

It departs from textbook PPO in three ways. A time step is an action, not a token. Advantages are
divided by at least a floor. And a bonus on the log-probability of every action keeps it explored.
"""

import copy
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor
from transformers import PreTrainedTokenizerBase, TrainerCallback

from agents.policies.calling import CallingPolicy
from agents.policies.constrained import ConstrainedPolicy
from agents.policies.trained import TrainedPolicy
from agents.trajectory import Trajectory
from training.config import PPOConfig
from training.rl import checkpoints
from training.rl.actor_critic import ActorCritic
from training.rl.advantages import generalized_advantages, moments, variance, whitened
from training.rl.agent_files import prepare_agent, save_agent
from training.rl.batch import Batch, Games, Rollout
from training.rl.curriculum import Curriculum, TaskSource
from training.rl.rates import set_rates
from training.rl.shared_context import SharedContext
from training.rl.trl_seam import ActionLevelTrainer
from tree_tasks.errors import InputError, warn
from tree_tasks.rules import UNREAD, Episode, Outcome
from tree_tasks.storage.folders import OutputFolder
from tree_tasks.streams import Stream
from tree_tasks.tasks import Task
from tree_tasks.variants import Environment, load_environment, variant_name


class PPOTrainer(ActionLevelTrainer):
    """Trains a causal language model to search, by default from success reward alone.

    Args:
        model: Any causal language model. It gains a `value_head`, which saved agents leave out.
        args: The task, the curriculum and the optimizer.
        processing_class: The model's tokenizer.
        train_dataset: Tasks to draw from, instead of fresh ones. A stage takes those of its depths.
        callbacks: As in `transformers.Trainer`.
        peft_config: As in TRL. `save_model` merges the adapter.
        reward_funcs: As in TRL. Their weighted sum is paid at an episode's end, in place of its reward.
        environment: A subclass of `Episode` to play.
    """

    _name = "PPO"
    _stage_played = 0
    args: PPOConfig

    def __init__(
        self,
        model: Any,
        args: PPOConfig,
        processing_class: PreTrainedTokenizerBase,
        train_dataset: Iterable[Task] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        peft_config: Any = None,
        *,
        reward_funcs: Callable[..., Any] | Sequence[Callable[..., Any]] = (),
        environment: Environment | str | None = None,
    ) -> None:
        if args.push_to_hub:
            raise InputError("PPOTrainer does not upload; save the agent and call hub_cards.push on it.")
        if reward_funcs and args.context_actions and args.world_size > 1:
            raise InputError("reward_funcs with context_actions needs a single process.")
        self.environment = load_environment(environment)
        self.tasks = TaskSource(args, train_dataset)
        self.curriculum = Curriculum(list(args.depths), list(args.thresholds or ()))
        format, agent = prepare_agent(
            model, processing_class, args, self.tasks.samples(), self.environment, peft_config
        )
        self._names = min(args.name_pool, agent.name_pool or args.name_pool)
        if max(args.context_actions or [0]) > self._names:
            warn(f"contexts end after {self._names} actions, since there are no more names; raise name_pool.")
        reference = (
            copy.deepcopy(model).requires_grad_(False).eval() if args.beta and not peft_config else None
        )
        super().__init__(model, args, processing_class, callbacks, peft_config, reward_funcs)
        agent.environment, agent.reward_funcs = variant_name(self.environment), self.reward_names
        agent.attach(self.model)
        self.ref_model = reference and reference.to(self.model.device)
        self.policy: TrainedPolicy = (
            CallingPolicy(
                self.model, format, temperature=args.temperature, max_new_tokens=args.max_new_tokens
            )
            if agent.format == "chat"
            else ConstrainedPolicy(self.model, format, temperature=args.temperature)
        )
        self.actor_critic = ActorCritic(self.policy)
        self.began = time.monotonic()

    @property
    def episodes(self) -> int:
        return self.curriculum.episodes

    @torch.no_grad()
    def collect_rollout(self) -> Rollout:
        """Play this process's share of a rollout, and let the curriculum know how it went."""
        rows, self._stage_played = self._next_rows(), self.curriculum.stage
        self.model.eval()
        with self.accelerator.autocast():
            trajectories = self.policy.sample(rows, for_training=True)
            games = Games.of(trajectories, self.model.device)
            rollout = self.assign_credit(trajectories, games, self.rewards(games.finished))
        self.model.train()

        won = sum(game.outcome is Outcome.GOAL for game in games.finished)
        count, wins, actions = self.total(len(games.finished), won, sum(len(g.steps) for g in games.finished))
        if isinstance(self.policy, CallingPolicy):
            unread, canonical = self.total(
                sum(game.outcome in UNREAD for game in games.finished),
                sum(game.canonical_replies or 0 for game in games.finished),
            )
            self.record(unreadable_share=unread / actions, not_canonical_share=1 - canonical / actions)
        if count:
            self.record(depth=self.curriculum.depth, success=wins / count, episode_length=actions / count)
            self.curriculum.record(int(count), wins, self.args.stage_episodes)
        return rollout

    def _next_rows(self) -> list[Any]:
        """Episodes, or contexts that several share.

        The first length serves until every stage is passed. The others each have an equal part of the run.
        """
        args, stage = self.args, self.curriculum.stage
        number, size = self.state.global_step // args.steps_per_rollout, args.generation_batch_size
        first, *later = args.context_actions or [0]
        phase = min(len(later) * self.state.global_step // args.max_steps, len(later) - 1)
        length = later[phase] if later and self.curriculum.complete else first

        def game(index: int) -> Episode:
            return self.environment(self.tasks.draw(stage, index), Stream("train", args.seed, index))

        def context(index: int) -> SharedContext:
            stream = Stream("context", args.seed, index)
            return SharedContext(lambda own: game((index + 1 << 32) + own), length, self._names, stream)

        start = number * size if args.context_actions else self.curriculum.episodes
        share = size // self.accelerator.num_processes
        start += self.accelerator.process_index * share
        return [context(index) if length else game(index) for index in range(start, start + share)]

    @torch.no_grad()
    def assign_credit(
        self, trajectories: Sequence[Trajectory], games: Games, rewards: Float[Tensor, " finished"]
    ) -> Rollout:
        """GAE on the critic's values, game by game, with each reward paid at its game's last action."""
        args, batch = self.args, Batch.of(trajectories, self.model.device)
        logits = torch.cat([trajectory.logits for trajectory in trajectories])
        states = torch.cat([trajectory.states for trajectory in trajectories])
        old = self.actor_critic.scores(batch, logits, states)
        values, last = games.gather(old.values), torch.nn.functional.one_hot(games.active.sum(1) - 1).bool()
        # A game that its context cut off is worth what the critic says, and its last action teaches nothing.
        paid = last * values[last].masked_scatter(games.is_finished, rewards)[:, None]
        known = games.active & (games.is_finished[:, None] | ~last)
        lam = self._annealed(args.lam, args.final_lam)
        advantages = generalized_advantages(paid, values, games.active, discount=args.gamma, trace_decay=lam)
        returns = advantages + values

        of_advantages, of_returns = (self.total(*moments(each[known])) for each in (advantages, returns))
        if spread := variance(*of_returns):
            self.record(explained_variance=1 - variance(*of_advantages) / spread)
        if not args.reinforce:
            advantages = whitened(advantages, of_advantages, std_floor=args.advantage_std_floor)
        return Rollout(
            **vars(batch),
            log_probs=old.log_probs,
            advantages=games.scatter(advantages * known, old.values),
            returns=games.scatter(returns, old.values),
            ref_log_probs=self._reference_log_probs(batch) if args.beta else None,
        )

    def loss(self, actor_critic: Any, minibatch: Rollout) -> Float[Tensor, ""]:
        args, active = self.args, minibatch.step_mask
        new = actor_critic(minibatch)
        value_loss = 0.5 * (new.values - minibatch.returns)[active].square().mean()
        # Entropy has no gradient left once an action is nearly ruled out; its log-probability has.
        later = args.later_exploration_coef if self._stage_played else None
        weight = self._annealed(
            args.exploration_coef if later is None else later, 0.0, args.exploration_fraction
        )
        exploration = weight * new.mean_log_probs[active].mean()
        if args.final_entropy_coef is not None:
            self.entropy_coef = self._annealed(args.entropy_coef, args.final_entropy_coef)
        # TRL's: the mean of -min(ratio * advantage, clip(ratio, 1 - epsilon, 1 + epsilon) * advantage)
        # + beta * KL(policy, reference) - entropy_coef * entropy, with ratio = exp(new - old log_probs).
        policy_loss = self.clipped_surrogate(actor_critic, minibatch, new)
        if args.reinforce:
            policy_loss = policy_loss * active.sum() / len(active)

        log_ratio = (new.log_probs.detach() - minibatch.log_probs)[active]
        change = log_ratio.expm1()
        clipped = (change < -self.epsilon_low) | (change > self.epsilon_high)
        count, kl, clips = self.total(len(change), (change - log_ratio).sum(), clipped.sum())
        self.record(value_loss=value_loss.item(), approx_kl=kl / count, clip_fraction=clips / count)
        return (
            policy_loss + (args.vf_coef * value_loss - exploration) / self.current_gradient_accumulation_steps
        )

    def _annealed(self, start: float, end: float | None, fraction: float = 1.0) -> float:
        """Linearly, over that fraction of the run."""
        left = max(1 - self.state.global_step / max(fraction * self.args.max_steps, 1e-9), 0.0)
        return start if end is None else end + (start - end) * left

    def _reference_log_probs(self, batch: Batch) -> Float[Tensor, "row step"]:
        log_probs, size = (
            torch.zeros_like(batch.step_mask, dtype=torch.float),
            self.args.per_device_train_batch_size,
        )
        with self.model.disable_adapter() if self.ref_model is None else nullcontext():
            for rows in (slice(start, start + size) for start in range(0, len(log_probs), size)):
                found = self.actor_critic(batch.trimmed(rows), self.ref_model).log_probs
                log_probs[rows, : found.shape[1]] = found
        return log_probs

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        progress = {"episodes": self.curriculum.episodes, "stage": self.curriculum.stage + 1}
        super().log(logs | progress, start_time)

    def create_optimizer(self, model: Any = None) -> Any:
        if self.optimizer is None:
            set_rates(super().create_optimizer(model), self.model, self.args, lambda: self._stage_played)
        return self.optimizer

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the agent alone, for `AutoModelForCausalLM` and `AutoTokenizer`."""
        if _internal_call:
            super().save_model(output_dir, _internal_call)
        elif self.args.should_save:
            with OutputFolder(output_dir or self.args.output_dir, "train").writing(over_any=True) as staging:
                save_agent(self.model, self.policy.format.tokenizer, staging)

    def write_state(self, folder: Path) -> None:
        progress = checkpoints.Progress(
            asdict(self.curriculum),
            self.accelerator.num_processes,
            self.tasks.fingerprint,
            self.tasks.holds_out,
            round(time.monotonic() - self.began, 1),
        )
        checkpoints.save(folder, self.policy, progress)

    def read_state(self, folder: Path) -> None:
        progress = checkpoints.load(folder, self.model, self.accelerator.num_processes)
        self.curriculum, self.tasks.holds_out = Curriculum(**progress.curriculum), progress.holds_out
        self.began -= progress.seconds
