"""PPO for tree search: play a rollout, compute its advantages, and take steps on the loss.

It departs from textbook PPO in three ways. A time step is an action, not a token. Advantages are
divided by at least a floor. And a bonus on the log-probability of every action keeps it explored.
"""

import time
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

import torch
from accelerate.utils import gather_object
from jaxtyping import Float
from peft import PeftConfig, PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase, TrainerCallback

from agents.decoding.passes import sample_with_frozen_states
from agents.policies import trained_policy
from agents.trajectory import Batch, Trajectory
from training.config import PPOConfig
from training.preparing import add_to_history, interfaces_to_train_in, prepare_agent, save_agent
from training.rl import checkpoints
from training.rl.actor_critic import ActorCritic, Scores, StartingWeights
from training.rl.advantages import GameLayout, Rollout, generalized_advantages, moments, variance, whitened
from training.rl.curriculum import Curriculum, SharedContext, success_rate
from training.rl.loss import PerAction, clipped_surrogate, kl_penalty, metrics_of, policy_weights
from training.rl.rates import set_rates
from training.rl.trl_seam import ActionLevelTrainer, RewardFunction
from training.tasks import StageTasks, draw_interface
from tree_tasks import Episode, InputError, Stream, Task
from tree_tasks.errors import warn
from tree_tasks.game.episode import Environment, Playable, load_environment, variant_name
from tree_tasks.game.memory import ALL, Memory
from tree_tasks.game.moves import UNREAD
from tree_tasks.interfaces.loading import InterfaceInput
from tree_tasks.storage.folders import OutputFolder
from tree_tasks.user_code import code_digest, require_same_code

EPISODES_PER_CONTEXT = 2**32
"""Sets the task numbers of each shared context apart, and past those of single episodes."""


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
        interface: How a model that reads text is shown the game. By default its own, or else `updown`.
            Given a list, each episode draws one.
    """

    _name = "PPO"
    _stage_played = 0
    _reference: PerAction | None = None
    """The starting policy's log-probabilities for the minibatch in hand, if there is a KL penalty."""
    args: PPOConfig

    def __init__(
        self,
        model: PreTrainedModel,
        args: PPOConfig,
        processing_class: PreTrainedTokenizerBase,
        train_dataset: Iterable[Task] | None = None,
        callbacks: list[TrainerCallback] | None = None,
        peft_config: PeftConfig | None = None,
        *,
        reward_funcs: RewardFunction | Sequence[RewardFunction] = (),
        environment: Environment | str | None = None,
        interface: InterfaceInput | Sequence[InterfaceInput] = None,
    ) -> None:
        """Check the settings, prepare the model for the task, and add the policy and its critic."""
        if args.push_to_hub:
            raise InputError("PPOTrainer does not upload; save the agent and call hub_cards.push on it.")
        if reward_funcs and args.context_actions and args.world_size > 1:
            raise InputError("reward_funcs with context_actions needs a single process.")
        self.environment = load_environment(environment)
        self.tasks = StageTasks.of(args, train_dataset)
        self.curriculum = Curriculum(list(args.depths), list(args.thresholds or ()))
        self.interfaces = interfaces_to_train_in(model, interface)
        format, agent = prepare_agent(
            model, processing_class, args, self.tasks.kinds, self.environment, peft_config, self.interfaces
        )
        args.warn_of_unused(
            from_scratch=agent.family.from_scratch,
            format=agent.format,
            tasks=train_dataset is not None,
            use_peft=bool(peft_config) or isinstance(model, PeftModel),
        )
        self._code_digests = {
            "environment": code_digest(self.environment),
            "interface": code_digest(*self.interfaces),
            "rewards": code_digest(reward_funcs),
        }
        self._name_pool = min(args.name_pool, agent.name_pool or args.name_pool)
        if max(args.context_actions or [0]) > self._name_pool:
            warn(
                f"contexts end after {self._name_pool} actions, since there are no more names; "
                "raise name_pool."
            )
        super().__init__(model, args, processing_class, callbacks, peft_config, reward_funcs)
        agent.environment = variant_name(self.environment)
        agent.reward_funcs = self.reward_names
        add_to_history(agent, "PPO", args.trained_depths)
        agent.attach(self.model)
        self._starting_weights = StartingWeights(self.model) if args.beta else None
        self.policy = trained_policy(
            self.model, format, self.interfaces[0], args.temperature, args.max_new_tokens
        )
        self.policy.decisions_only = args.decisions_only
        self.actor_critic = ActorCritic(
            self.policy, detach_critic=args.detach_critic, initial_value=args.initial_value
        )
        self.began = time.monotonic()

    @property
    def episodes(self) -> int:
        """How many episodes all processes have finished so far."""
        return self.curriculum.episodes

    @torch.no_grad()
    def collect_rollout(self) -> Rollout:
        """Play this process's share of a rollout, and return it with its advantages.

        It also logs the outcomes and counts them towards the curriculum, which may begin its next stage.
        """
        rows = self._next_rows()
        self._stage_played = self.curriculum.stage
        self.model.eval()
        with self.accelerator.autocast():
            if self.args.memory == ALL:
                trajectories = sample_with_frozen_states(self.model, partial(self.policy.sample, rows))
            else:
                trajectories = self.policy.sample(rows)
            games = GameLayout.of(trajectories, self.model.device)
            rollout = self.assign_credit(trajectories, games, self.rewards(games.finished))
        self.model.train()
        self._record_outcomes(trajectories, games)
        return rollout

    def _record_outcomes(self, trajectories: Sequence[Trajectory], games: GameLayout) -> None:
        """Log how the games of all processes went, and count them towards the curriculum."""
        count, actions = self.total(len(games.finished), sum(len(game.steps) for game in games.finished))
        played = [
            (len(game.steps), game.outcome) for row in trajectories for game in row.episode.steps_by_episode
        ]
        success = success_rate(gather_object(played))
        if any(game.canonical_replies is not None for game in games.finished):
            unread, canonical = self.total(
                sum(game.outcome in UNREAD for game in games.finished),
                sum(game.canonical_replies or 0 for game in games.finished),
            )
            self.record(unreadable_share=unread / actions, not_canonical_share=1 - canonical / actions)
        if count:
            self.record(depth=self.curriculum.depth, success=success, episode_length=actions / count)
            self.curriculum.record(int(count), success * count, self.args.stage_episodes)

    def _next_rows(self) -> list[Playable]:
        """Return this process's new episodes for a rollout, or with `context_actions` its shared contexts.

        The first length of context serves until every stage is passed. The others each have an equal part
        of the run.
        """
        args, stage = self.args, self.curriculum.stage
        number = self.state.global_step // args.steps_per_rollout
        size = args.generation_batch_size
        length, *later = args.context_actions or [0]
        if later and self.curriculum.complete:
            length = later[min(len(later) * self.state.global_step // args.max_steps, len(later) - 1)]

        def game(index: int) -> Episode:
            """Return the run's episode of that number in the current stage, in a drawn interface."""
            task, memory = self.tasks.draw(stage, index), Memory.of(args.memory)
            if args.draw_memory:
                memory = memory.drawn(task, Stream("memory", args.seed, index))
            episode = self.environment(task, Stream("train", args.seed, index), memory=memory)
            if len(self.interfaces) == 1:
                return episode.default_to(self.interfaces[0])
            stream = Stream("interface", args.seed, index)
            return episode.default_to(draw_interface(task, self.interfaces, args.interface_shares, stream))

        def context(index: int) -> SharedContext:
            """Return the run's shared context of that number, which has games of its own."""
            first_game = (index + 1) * EPISODES_PER_CONTEXT
            stream = Stream("context", args.seed, index)
            return SharedContext(lambda number: game(first_game + number), length, self._name_pool, stream)

        start = number * size if args.context_actions else self.curriculum.episodes
        share = size // self.accelerator.num_processes
        start += self.accelerator.process_index * share
        return [context(index) if length else game(index) for index in range(start, start + share)]

    @torch.no_grad()
    def assign_credit(
        self, trajectories: Sequence[Trajectory], games: GameLayout, rewards: Float[Tensor, " finished"]
    ) -> Rollout:
        """Return the rollout with its advantages: GAE game by game, each paid at its last action.

        Advantages are centred and scaled over all processes, unless `reinforce` is set. A game that its
        context cut off is paid the critic's value. It also logs the explained variance.
        """
        args = self.args
        batch = Batch.of(trajectories, self.model.device)
        logits = torch.cat([trajectory.logits for trajectory in trajectories])
        states = torch.cat([trajectory.states for trajectory in trajectories])
        old = self.actor_critic.scores(batch, logits, states)
        values = games.gather(old.values)
        last = torch.nn.functional.one_hot(games.active.sum(1) - 1).bool()
        # A game that its context cut off is worth what the critic says, and its last action teaches nothing.
        paid = last * values[last].masked_scatter(games.is_finished, rewards)[:, None]
        known = games.active & (games.is_finished[:, None] | ~last)
        lam = self._annealed(args.lam, args.final_lam, args.lam_fraction)
        advantages = generalized_advantages(paid, values, games.active, discount=args.gamma, trace_decay=lam)
        returns = advantages + values

        advantage_moments = self.total(*moments(advantages[known]))
        if spread := variance(*self.total(*moments(returns[known]))):
            self.record(explained_variance=1 - variance(*advantage_moments) / spread)
        if not args.reinforce:
            advantages = whitened(advantages, advantage_moments, std_floor=args.advantage_std_floor)
        trained = batch.step_mask
        if args.top_entropy_quantile < 1:
            trained = self.get_high_entropy_mask(old.entropies, trained, 1 - args.top_entropy_quantile)
        return Rollout(
            **vars(batch),
            log_probs=old.log_probs,
            advantages=games.scatter(advantages * known, old.values),
            returns=games.scatter(returns, old.values),
            trained=trained,
        )

    def loss(self, actor_critic: nn.Module, minibatch: Rollout) -> Float[Tensor, ""]:
        """Return this minibatch's part of the loss of an optimizer step, and record its metrics.

        It is the policy's loss plus the critic's, less the bonuses for exploration and well-formed calls.
        """
        args = self.args
        active = minibatch.step_mask
        step = self.step_size(minibatch)
        self._reference = self._reference_log_probs(minibatch)
        scores = actor_critic(minibatch)

        policy_loss = self.clipped_surrogate(actor_critic, minibatch, scores)
        value_errors = 0.5 * (scores.values - minibatch.returns)[active].square()
        value_loss = value_errors.sum() / step.actions
        # Entropy has no gradient left once an action is nearly ruled out; its log-probability has.
        exploration = scores.mean_log_probs[active].sum() / step.actions

        loss = policy_loss + args.vf_coef * value_loss - self._exploration_coef() * exploration
        loss = loss - args.syntax_coef * scores.well_formed[active].sum() / step.actions
        # `Trainer`'s own mean of the loss would start again when a run is resumed.
        self.record(
            value_loss=value_errors.mean().item(), loss=loss.item() * args.gradient_accumulation_steps
        )
        return loss

    def clipped_surrogate(
        self, actor_critic: nn.Module, minibatch: Rollout, scores: Scores
    ) -> Float[Tensor, ""]:
        """Return the policy's part of the loss: the clipped surrogate, KL penalty and entropy bonus.

        It also updates the annealed `entropy_coef`, and records the policy's metrics.
        """
        args = self.args
        step = self.step_size(minibatch)
        weights = policy_weights(minibatch, step, args)
        self.entropy_coef = self._annealed(args.entropy_coef, args.final_entropy_coef)

        surrogate = clipped_surrogate(scores.log_probs, minibatch, args)
        kl = torch.zeros_like(scores.log_probs)
        if self._reference is not None:
            kl = kl_penalty(scores.log_probs, self._reference, minibatch, args)
        penalised = (weights * (surrogate.loss + self.beta * kl)).sum()
        entropy = scores.entropies[minibatch.trained].sum() / (
            step.rows if args.reinforce else step.trained_actions
        )

        self._record_means(
            minibatch, metrics_of(scores, surrogate, kl if self.beta else None, minibatch, args)
        )
        self.record(
            policy_loss=penalised.item() * args.gradient_accumulation_steps, entropy_coef=self.entropy_coef
        )
        return penalised - self.entropy_coef * entropy

    def _record_means(self, minibatch: Rollout, metrics: dict[str, Tensor]) -> None:
        """Record each metric's mean over the actions of all processes."""
        active = minibatch.step_mask
        sums = (torch.stack([values.float() for values in metrics.values()]) * active).sum((1, 2))
        count, *totals = self.total(active.sum(), *sums.tolist())
        self.record({name: total / count for name, total in zip(metrics, totals, strict=True)})

    def _exploration_coef(self) -> float:
        """Return the current weight of the exploration bonus, which falls to zero during the run.

        After the first stage, it falls from `later_exploration_coef`, if that is set.
        """
        args = self.args
        start = args.exploration_coef
        if self._stage_played > 0 and args.later_exploration_coef is not None:
            start = args.later_exploration_coef
        return self._annealed(start, 0.0, args.exploration_fraction)

    def _annealed(self, start: float, end: float | None, fraction: float = 1.0) -> float:
        """Return the current value on a line from `start` to `end` over that fraction of the run.

        After that it stays at `end`. If `end` is None, it is always `start`.
        """
        left = max(1 - self.state.global_step / max(fraction * self.args.max_steps, 1e-9), 0.0)
        return start if end is None else end + (start - end) * left

    @torch.no_grad()
    def _reference_log_probs(self, minibatch: Batch) -> PerAction | None:
        """Return the starting policy's log-probabilities of the actions, or None without a KL penalty.

        They come from the loss's own pass, so that rounding adds no divergence.
        """
        if self._starting_weights is None:
            return None
        with self._starting_weights.in_place(), self.accelerator.autocast():
            scores: Scores = self.actor_critic(minibatch)
        return scores.log_probs

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        """Log as TRL does, with the count of episodes and the stage added."""
        progress = {"episodes": self.curriculum.episodes, "stage": self.curriculum.stage + 1}
        super().log(logs | progress, start_time)

    def create_optimizer(self, model: nn.Module | None = None) -> torch.optim.Optimizer:
        """Create TRL's optimizer, and give some weights their own rates by `set_rates`."""
        if self.optimizer is None:
            set_rates(
                super().create_optimizer(model), self.policy.backbone, self.args, lambda: self._stage_played
            )
        return self.optimizer

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the agent alone, for `AutoModelForCausalLM` and `AutoTokenizer`.

        It leaves out the critic and merges any adapter. `Trainer`'s internal call writes a checkpoint's
        state.
        """
        if _internal_call:
            super().save_model(output_dir, _internal_call)
        elif self.args.should_save:
            with OutputFolder(output_dir or self.args.output_dir, "train").writing(over_any=True) as staging:
                save_agent(self.model, self.policy.format.tokenizer, staging)

    def write_state(self, folder: Path) -> None:
        """Write the weights, the curriculum and the run's other progress into a checkpoint."""
        progress = checkpoints.Progress(
            asdict(self.curriculum),
            self.accelerator.num_processes,
            self.tasks.fingerprint,
            round(time.monotonic() - self.began, 1),
            self._code_digests,
            dict(self.unlogged),
        )
        checkpoints.save(folder, self.policy, progress)

    def read_state(self, folder: Path) -> None:
        """Restore a checkpoint's weights and progress. Refuse it if the user's code has changed since."""
        progress = checkpoints.load(folder, self.model, self.accelerator.num_processes)
        require_same_code(progress.code, self._code_digests, folder)
        self.curriculum = Curriculum(**progress.curriculum)
        self.began -= progress.seconds
        self.unlogged.update(progress.unlogged)
        self.model.train()  # TRL logs those only in this mode, and no step may be left to set it.
